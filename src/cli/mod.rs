//! The command line.

mod logging;
mod validate;

use std::{
    fmt::Display,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use clap::{Parser, Subcommand};

use crate::server::{self, Settings};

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
    let succeeded = match Cli::parse().command {
        Command::Serve(serve) => {
            serve.logging.install();
            server::serve(&serve.settings).map_err(complain).is_ok()
        }
        Command::Validate { paths } => validate::validate(&paths),
    };
    if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Unlike `println!`, these do not panic when the reader has gone.
fn say(line: impl Display) {
    writeln!(io::stdout(), "{line}").ok();
}

fn complain(line: impl Display) {
    writeln!(io::stderr(), "{line}").ok();
}
