//! Log format and level.

use std::io::{self, IsTerminal};

use tracing::Level;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

#[derive(clap::Args)]
#[command(next_help_heading = "Logs")]
pub struct Logging {
    /// How log lines are written to standard error
    #[arg(long, env = "TIDEGATE_LOG_FORMAT", value_name = "FORMAT", default_value = "text", ignore_case = true)]
    log_format: Format,

    /// error, warn, info, or debug, which logs every decision
    #[arg(long, env = "TIDEGATE_LOG_LEVEL", value_name = "LEVEL", default_value = "info")]
    log_level: Level,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Logging {
    pub fn new(log_level: Level, is_json: bool) -> Self {
        Self { log_format: if is_json { Format::Json } else { Format::Text }, log_level }
    }

    pub fn install(&self) {
        // Libraries log requests' contents at their lower levels.
        let filter =
            Targets::new().with_default(self.log_level.min(Level::WARN)).with_target("tidegate", self.log_level);
        let lines = fmt::layer().with_writer(io::stderr).with_target(false).log_internal_errors(false);
        let lines = match self.log_format {
            Format::Text => lines.with_ansi(io::stderr().is_terminal()).boxed(),
            Format::Json => lines.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(lines).with(filter).init();
    }
}
