//! Reads several logs, and merges their entries into one stream in time order.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use tidegate_engine::limit::Time;

use super::{
    log_progress::LogProgress,
    log_reader::LogReader,
    logged_request::LoggedRequest,
    parse::{AccessLogParser, LineReassembler},
    read_problems::LogReadProblems,
};

/// Envoy logs a request when it ends, but with the time of its start. So entries are buffered for this long to let
/// earlier ones arrive, unless the buffer is full.
const LOG_REORDER_WINDOW: Duration = Duration::from_mins(1);
const MAX_BUFFERED_ENTRIES: usize = 50_000;
const MAX_BUFFERED_BYTES: usize = 32 << 20;
/// A line that is further behind the replay than this is left out. Counting it late would charge its client for a
/// request of another day.
const MAX_LATENESS: Duration = Duration::from_hours(24);

pub struct LogMerger {
    logs: Vec<(LogReader, LineReassembler, LogProgress)>,
    /// Each log that has not ended is listed by the time that it has reached and its index.
    unfinished_logs_by_time: BTreeSet<(Time, usize)>,
    /// The entries are sorted by time, and then by the order in which they were read.
    buffered_entries: BTreeMap<(Time, u64), Box<LoggedRequest>>,
    buffered_bytes: usize,
    latest_returned_time: Time,
    lines_read: u64,
    record_buffer: Vec<u8>,
    parser: AccessLogParser,
    problems: LogReadProblems,
}

impl LogMerger {
    pub fn new(logs: Vec<LogReader>, parser: AccessLogParser) -> Self {
        let (buffered, record, problems) = Default::default();
        let log_count = logs.len();
        let open_logs = (0..log_count).map(|index| (Time(0), index)).collect();
        let logs = logs.into_iter().map(|log| (log, LineReassembler::default(), LogProgress::new(log_count))).collect();
        Self {
            logs,
            unfinished_logs_by_time: open_logs,
            buffered_entries: buffered,
            buffered_bytes: 0,
            latest_returned_time: Time(0),
            lines_read: 0,
            record_buffer: record,
            parser,
            problems,
        }
    }

    /// Returns the next entries, stopping at `max_entries` or `max_bytes`. The result is empty only at the end.
    pub fn next_batch(&mut self, max_entries: usize, max_bytes: usize) -> Vec<LoggedRequest> {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while batch.len() < max_entries
            && bytes < max_bytes
            && let Some(entry) = self.next()
        {
            bytes += entry.memory_bytes();
            batch.push(entry);
        }
        batch
    }

    pub fn into_problems(mut self) -> LogReadProblems {
        if self.lines_read + self.problems.unreadable > 0 {
            self.problems.errors.extend(self.parser.unseen_field_warnings());
        }
        self.problems
    }

    /// Returns a log's next entry, and the time that the log has then reached.
    fn read_entry_from_log(&mut self, index: usize) -> Option<(LoggedRequest, Time)> {
        let (log, split_lines, progress) = &mut self.logs[index];
        loop {
            match log.read_record(&mut self.record_buffer) {
                Ok(true) => {}
                Ok(false) => self.record_buffer = split_lines.take_unfinished()?,
                Err(error) => {
                    self.problems.errors.push(format!("{}: {error}", log.file_name));
                    return None;
                }
            }
            match self.parser.parse(&self.record_buffer, split_lines) {
                Ok(Some(entry)) if entry.time + MAX_LATENESS < self.latest_returned_time => {
                    self.problems.add_outdated_line(log, entry.time);
                }
                Ok(Some(entry)) => {
                    self.problems.add_guesses(log, entry.parse_guesses);
                    let reached = progress.advance(&entry);
                    return Some((entry, reached));
                }
                Ok(None) => {}
                Err(reason) => self
                    .problems
                    .add_unreadable_line(log, &self.record_buffer, || self.parser.add_error_details(reason)),
            }
        }
    }
}

impl Iterator for LogMerger {
    type Item = LoggedRequest;

    fn next(&mut self) -> Option<LoggedRequest> {
        // The next line always comes from the log that is furthest behind in time.
        while let Some(&(slowest_log_time, index)) = self.unfinished_logs_by_time.first()
            && self.buffered_entries.len() < MAX_BUFFERED_ENTRIES
            && self.buffered_bytes < MAX_BUFFERED_BYTES
            && self
                .buffered_entries
                .first_key_value()
                .is_none_or(|(&(earliest, _), _)| slowest_log_time < earliest + LOG_REORDER_WINDOW)
        {
            self.unfinished_logs_by_time.pop_first();
            if let Some((entry, reached)) = self.read_entry_from_log(index) {
                self.unfinished_logs_by_time.insert((reached, index));
                self.lines_read += 1;
                self.buffered_bytes += entry.memory_bytes();
                self.buffered_entries.insert((entry.time, self.lines_read), entry.into());
            }
        }
        let (_, entry) = self.buffered_entries.pop_first()?;
        self.buffered_bytes -= entry.memory_bytes();
        self.latest_returned_time = self.latest_returned_time.max(entry.time);
        Some(*entry)
    }
}
