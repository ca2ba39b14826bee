//! Reads logs, and gives their entries as one stream in the order of their times.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, BufRead, BufReader, Read},
    sync::Arc,
    time::Duration,
};

use flate2::bufread::MultiGzDecoder;
use serde::Serialize;

use super::{
    entry::{Entry, TimeReader, Vocabulary},
    json_line::JsonReader,
    text_line,
};
use crate::limit::Time;

/// Envoy logs a request at its end, with the time of its start. So lines wait this long for
/// earlier ones, unless too many lines or bytes are waiting.
const DISORDER: Duration = Duration::from_mins(1);
const MAX_WAITING: usize = 50_000;
const MAX_WAITING_BYTES: usize = 32 << 20;
const MAX_LINE_BYTES: u64 = 1 << 20;
const SHOWN_BYTES: usize = 200;

pub struct Log {
    name: String,
    lines: Box<dyn BufRead + Send>,
    line_number: u64,
}

impl Log {
    /// It may be gzip.
    pub fn open(name: String, source: impl Read + Send + 'static) -> io::Result<Self> {
        let mut source = BufReader::with_capacity(64 << 10, source);
        let lines: Box<dyn BufRead + Send> = match source.fill_buf()? {
            [0x1f, 0x8b, ..] => Box::new(BufReader::new(MultiGzDecoder::new(source))),
            _ => Box::new(source),
        };
        Ok(Self { name, lines, line_number: 0 })
    }

    /// Tells whether there was one. A very long one cannot be read.
    fn read_line(&mut self, line: &mut Vec<u8>) -> io::Result<bool> {
        line.clear();
        self.line_number += 1;
        if (&mut self.lines).take(MAX_LINE_BYTES).read_until(b'\n', line)? as u64 == MAX_LINE_BYTES
            && !line.ends_with(b"\n")
        {
            self.lines.skip_until(b'\n')?;
            *line = b"(a line of over 1 MiB)".into();
        }
        Ok(!line.is_empty())
    }
}

#[derive(Default, Serialize)]
pub struct Troubles {
    pub unreadable: u64,
    /// `FILE:LINE: TEXT`.
    pub first_unreadable: Option<String>,
    /// Why logs could not be read to their ends.
    pub errors: Vec<String>,
}

pub struct Merge {
    logs: Vec<Log>,
    /// The logs that have not ended, each with the time of its latest line.
    open: BTreeSet<(Time, usize)>,
    /// By time, and then in the order that they were read.
    waiting: BTreeMap<(Time, u64), Box<Entry>>,
    waiting_bytes: usize,
    lines_read: u64,
    line: Vec<u8>,
    vocabulary: Arc<Vocabulary>,
    times: TimeReader,
    json: JsonReader,
    troubles: Troubles,
}

impl Merge {
    pub fn new(logs: Vec<Log>, vocabulary: Arc<Vocabulary>) -> Self {
        let (waiting, line, times, json, troubles) = Default::default();
        let open = (0..logs.len()).map(|index| (Time(0), index)).collect();
        Self { logs, open, waiting, waiting_bytes: 0, lines_read: 0, line, vocabulary, times, json, troubles }
    }

    /// The next entries, up to `most` of them or until they take `most_bytes`. Empty only at the end.
    pub fn batch(&mut self, most: usize, most_bytes: usize) -> Vec<Entry> {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while batch.len() < most
            && bytes < most_bytes
            && let Some(entry) = self.next()
        {
            bytes += entry.size();
            batch.push(entry);
        }
        batch
    }

    pub fn into_troubles(self) -> Troubles {
        self.troubles
    }

    fn read_entry(&mut self, index: usize) -> Option<Entry> {
        let log = &mut self.logs[index];
        loop {
            let read = log
                .read_line(&mut self.line)
                .map_err(|error| self.troubles.errors.push(format!("{}: {error}", log.name)));
            read.ok().filter(|&has_line| has_line)?;
            let line = self.line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&self.line).trim_ascii();
            let entry = match line {
                [] => continue,
                // Many lines that end in CR alone would be taken for the first of them.
                _ if line.contains(&b'\r') => None,
                [b'{', ..] => self.json.read(line, &self.vocabulary, &mut self.times),
                [b'[', ..] => text_line::envoy(line, &self.vocabulary, &mut self.times),
                _ => text_line::combined(line, &self.vocabulary, &mut self.times),
            };
            if entry.is_some() {
                return entry;
            }
            self.troubles.unreadable += 1;
            let shown = line[..line.len().min(SHOWN_BYTES)].escape_ascii();
            self.troubles.first_unreadable.get_or_insert_with(|| format!("{}:{}: {shown}", log.name, log.line_number));
        }
    }
}

impl Iterator for Merge {
    type Item = Entry;

    fn next(&mut self) -> Option<Entry> {
        // Of the logs, the one that is furthest behind is read.
        while let Some(&(behind, index)) = self.open.first()
            && self.waiting.len() < MAX_WAITING
            && self.waiting_bytes < MAX_WAITING_BYTES
            && self.waiting.first_key_value().is_none_or(|(&(earliest, _), _)| behind < earliest + DISORDER)
        {
            self.open.pop_first();
            if let Some(entry) = self.read_entry(index) {
                self.open.insert((entry.time, index));
                self.lines_read += 1;
                self.waiting_bytes += entry.size();
                self.waiting.insert((entry.time, self.lines_read), entry.into());
            }
        }
        let (_, entry) = self.waiting.pop_first()?;
        self.waiting_bytes -= entry.size();
        Some(*entry)
    }
}
