//! The command line.

mod logging;
mod validate;

use std::{
    env,
    fmt::Display,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use clap::{Parser, Subcommand};

use crate::{
    compat,
    server::{self, ServeError, Settings},
};

/// Exact, shared rate limits for Envoy, NGINX and applications.
#[derive(Parser)]
#[command(name = "tidegate", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Answer proxies and applications
    Serve(Box<Serve>),
    /// Take the place of envoyproxy/ratelimit, with its variables, files, ports and Redis keys
    Ratelimit,
    /// Check policy files, and say how to mend them
    Validate {
        /// Policy files, or folders of them
        #[arg(value_name = "PATH", required = true)]
        paths: Vec<PathBuf>,
    },
}

#[derive(clap::Args)]
struct Serve {
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    logging: logging::Logging,
}

/// Runs the command that the process's arguments name.
#[must_use]
pub fn run() -> ExitCode {
    let program = env::args_os().next().map(PathBuf::from).unwrap_or_default();
    let command = if program.ends_with("ratelimit") { Command::Ratelimit } else { Cli::parse().command };
    let succeeded = match command {
        Command::Ratelimit => serve_as_ratelimit().map_err(complain).is_ok(),
        Command::Serve(serve) => {
            serve.logging.install();
            server::serve(&serve.settings).map_err(complain).is_ok()
        }
        Command::Validate { paths } => validate::validate(&paths),
    };
    if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn serve_as_ratelimit() -> Result<(), ServeError> {
    let settings = compat::Settings::from_environment()?;
    logging::Logging::new(settings.log_level, settings.logs_json).install();
    for warning in &settings.warnings {
        tracing::warn!("{warning}");
    }
    server::serve_as_ratelimit(settings)
}

/// Unlike `println!`, these do not panic when the reader has gone.
fn say(line: impl Display) {
    writeln!(io::stdout(), "{line}").ok();
}

fn complain(line: impl Display) {
    writeln!(io::stderr(), "{line}").ok();
}
