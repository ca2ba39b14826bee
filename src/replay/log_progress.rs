//! Tracks the time that a log has reached, in a way that lines with a wrong date cannot move forward.

use tidegate_engine::limit::Time;

use super::logged_request::LoggedRequest;

/// The blocks of all logs together take this much memory, which is a few thousand ordinary lines.
const BYTES_IN_ALL_BLOCKS: usize = 1 << 20;

/// Divides a log's lines into blocks. The log has reached a time only once half of a block has.
pub struct LogProgress {
    bytes_per_block: usize,
    bytes_in_block: usize,
    times_in_block: Vec<Time>,
    last_median: Time,
}

impl LogProgress {
    pub fn new(log_count: usize) -> Self {
        Self {
            bytes_per_block: BYTES_IN_ALL_BLOCKS / log_count.max(1),
            bytes_in_block: 0,
            times_in_block: Vec::new(),
            last_median: Time(0),
        }
    }

    /// Takes the log's next line, and returns the time that the log has reached.
    pub fn advance(&mut self, entry: &LoggedRequest) -> Time {
        self.times_in_block.push(entry.time);
        self.bytes_in_block += entry.memory_bytes();
        if self.bytes_in_block >= self.bytes_per_block {
            let middle = (self.times_in_block.len() - 1) / 2;
            self.last_median = *self.times_in_block.select_nth_unstable(middle).1;
            self.times_in_block.clear();
            self.bytes_in_block = 0;
        }
        // A log that runs backwards has reached only its latest line.
        self.last_median.min(entry.time)
    }
}
