//! Counts the lines that were left out, and the lines that could be read only by making a guess.

use serde::Serialize;
use tidegate_engine::limit::Time;

use super::{
    log_reader::LogReader,
    parse::LogLineError,
    parse_guess::{LogParseGuess, LogParseGuesses},
};

const MAX_SHOWN_LINE_BYTES: usize = 200;

#[derive(Default, Serialize)]
pub struct LogReadProblems {
    pub unreadable: u64,
    /// The first unreadable line is given as `FILE:LINE: TEXT`.
    pub first_unreadable: Option<String>,
    /// This says why the first unreadable line could not be read.
    pub unreadable_reason: Option<String>,
    pub outdated: Option<OutdatedLines>,
    pub guesses: Vec<ParseGuessSummary>,
    /// Each error says why a log could not be read to its end, or why a flag had no effect.
    pub errors: Vec<String>,
}

/// Describes the lines that were left out because they are dated more than a day before the lines that precede them.
#[derive(Serialize)]
pub struct OutdatedLines {
    pub lines: u64,
    /// The first such line is given as `FILE:LINE`.
    pub first: String,
    /// The first such line has this Unix time, in seconds.
    pub first_time: u64,
}

#[derive(Serialize)]
pub struct ParseGuessSummary {
    pub guess: &'static str,
    pub lines: u64,
    /// The first line that needed the guess is given as `FILE:LINE`.
    pub first: String,
}

impl LogReadProblems {
    /// Counts an unreadable line. `explain` is called only for the first such line, since it may be slow.
    pub(super) fn add_unreadable_line(&mut self, log: &LogReader, line: &[u8], explain: impl FnOnce() -> LogLineError) {
        self.unreadable += 1;
        if self.first_unreadable.is_none() {
            let line = line.trim_ascii();
            let shown = line[..line.len().min(MAX_SHOWN_LINE_BYTES)].escape_ascii();
            self.first_unreadable = Some(format!("{}: {shown}", log.file_and_line()));
            self.unreadable_reason = Some(explain().to_string());
        }
    }

    pub(super) fn add_outdated_line(&mut self, log: &LogReader, time: Time) {
        let first = || OutdatedLines { lines: 0, first: log.file_and_line(), first_time: time.unix_seconds() };
        self.outdated.get_or_insert_with(first).lines += 1;
    }

    pub(super) fn add_guesses(&mut self, log: &LogReader, guesses: LogParseGuesses) {
        for guess in guesses.iter().map(LogParseGuess::describe) {
            match self.guesses.iter_mut().find(|known| known.guess == guess) {
                Some(known) => known.lines += 1,
                None => self.guesses.push(ParseGuessSummary { guess, lines: 1, first: log.file_and_line() }),
            }
        }
    }
}
