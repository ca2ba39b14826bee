//! Parses the command line, and runs the chosen command.

mod admin_client;
mod admin_commands;
mod admin_output;
mod alert_test;
mod budgets;
mod container_entrypoint;
mod credit;
mod csv_output;
mod descriptor_trees;
mod doctor;
mod explain;
mod history;
mod init;
mod inspect;
mod instances;
mod logging;
mod messages;
mod overrides;
mod replay;
mod table;
mod test;
mod usage;
mod validate;

use std::{
    fmt::Display,
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::{CommandFactory, Parser, Subcommand};
use tidegate_engine::policy::{self, Policy};

use crate::{
    compat,
    server::{self, ConfigDocument, ServeError, ServeSettings},
};

const POLICY_JSON_SCHEMA: &str = include_str!("../../docs/policy.schema.json");

/// Exact, shared rate limits for Envoy, NGINX and applications.
#[derive(Parser)]
#[command(name = "tidegate", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the server that answers proxies and applications
    Serve(Box<ServeArgs>),
    /// Run as a drop-in replacement for envoyproxy/ratelimit, with the same environment variables, files, ports and
    /// Redis keys
    Ratelimit,
    /// Run `serve`, or run `ratelimit` if its variables are set and no policy exists. The container image runs this by
    /// default
    #[command(hide = true)]
    Auto(Box<ServeArgs>),
    /// Write a starter policy with its cases and proxy configs
    Init(init::InitArgs),
    /// Check policy files, and say how to fix their errors
    Validate {
        /// Policy files, or folders of policy files
        #[arg(value_name = "PATH", required = true)]
        paths: Vec<PathBuf>,
        /// The currently deployed policies, as files or folders. Lists the counters that the change would restart from
        /// zero
        #[arg(long, value_name = "OLD")]
        against: Vec<PathBuf>,
    },
    /// Run cases written in YAML against their policies. No server, Redis or secret is needed
    Test(test::TestArgs),
    /// Try what Tidegate needs of a store, and say how to fix what is wrong. It is safe on a Redis in production
    Doctor(Box<doctor::DoctorArgs>),
    /// Run a policy over access logs, to see which clients it would refuse
    Replay(replay::ReplayArgs),
    /// Show a request's attributes and the rules that apply to it, without charging any counter
    Explain(explain::ExplainArgs),
    /// Send a test alert to each webhook in the policies. No running instance is needed
    AlertTest(alert_test::AlertTestArgs),
    #[command(flatten)]
    Admin(admin_commands::AdminCommand),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// Print the JSON Schema of a policy, for editors
    Schema,
}

#[derive(clap::Args)]
struct ServeArgs {
    #[command(flatten)]
    settings: ServeSettings,
    #[command(flatten)]
    logging: logging::LogSettings,
}

#[derive(Debug, thiserror::Error)]
enum CliError {
    #[error(transparent)]
    Serve(#[from] ServeError),
    #[error("{}: {source}", file.display())]
    File { file: PathBuf, source: io::Error },
    #[error("{0}")]
    Other(String),
    /// The command has already printed its errors, so only the exit code remains to be set.
    #[error("")]
    AlreadyPrinted,
}

impl CliError {
    fn from_message(cause: impl Display) -> Self {
        Self::Other(cause.to_string())
    }

    fn for_file(file: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::File { file: file.into(), source }
    }
}

/// Runs the command that the process's arguments name.
#[must_use]
pub fn run() -> ExitCode {
    match execute(parse_command()) {
        Ok(()) => return ExitCode::SUCCESS,
        Err(CliError::AlreadyPrinted) => {}
        Err(error) => print_error(error),
    }
    ExitCode::FAILURE
}

fn parse_command() -> Command {
    if container_entrypoint::is_started_as_ratelimit() {
        return Command::Ratelimit;
    }
    match Cli::parse().command {
        Command::Auto(serve) if container_entrypoint::is_configured_as_ratelimit(&serve.settings.config) => {
            Command::Ratelimit
        }
        command => command,
    }
}

fn execute(command: Command) -> Result<(), CliError> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(ServeError::from)?;
    match command {
        Command::Serve(serve) | Command::Auto(serve) => {
            serve.logging.install_logger();
            runtime.block_on(server::serve(&serve.settings))?;
        }
        Command::Ratelimit => {
            let settings = compat::RatelimitSettings::from_environment().map_err(ServeError::from)?;
            logging::LogSettings::new(settings.log_level, settings.logs_json).install_logger();
            for warning in &settings.warnings {
                tracing::warn!("{warning}");
            }
            runtime.block_on(server::serve_as_ratelimit(settings))?;
        }
        Command::Init(init) => init.run()?,
        Command::Validate { paths, against } => {
            validate::validate_policy_files(&paths, &against).then_some(()).ok_or(CliError::AlreadyPrinted)?;
        }
        Command::Test(test) => runtime.block_on(test.run())?,
        Command::Doctor(doctor) => runtime.block_on(doctor.run())?,
        Command::Replay(replay) => runtime.block_on(replay.run())?,
        Command::Explain(explain) => runtime.block_on(explain.run())?,
        Command::AlertTest(test) => runtime.block_on(test.run())?,
        Command::Admin(command) => runtime.block_on(command.run())?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tidegate", &mut script);
            print_line(String::from_utf8_lossy(&script));
        }
        Command::Schema => print_line(POLICY_JSON_SCHEMA.trim_end()),
    }
    Ok(())
}

/// Loads the policies at `paths`, and skips files in envoyproxy/ratelimit's configuration format.
fn load_policies(paths: &[PathBuf]) -> Result<Vec<Policy>, CliError> {
    let mut policies = Vec::new();
    for file in policy::list_policy_files(paths).map_err(CliError::from_message)? {
        let (document, diagnostics) = ConfigDocument::load(&file);
        diagnostics.into_iter().for_each(print_error);
        if let ConfigDocument::Policy(loaded) = document.ok_or(CliError::AlreadyPrinted)? {
            policies.push(loaded.policy);
        }
    }
    Ok(policies)
}

/// Loads the policy for `domain`. If no domain is given, `paths` must hold exactly one policy.
fn load_policy(paths: &[PathBuf], domain: Option<&str>) -> Result<Policy, CliError> {
    let mut policies = load_policies(paths)?;
    let names = policies.iter().map(|policy| policy.domain.as_str()).collect::<Vec<_>>().join(", ");
    policies.retain(|policy| domain.is_none_or(|domain| domain == policy.domain));
    policies.pop().filter(|_| policies.is_empty()).ok_or_else(|| match &*names {
        "" => CliError::from_message("there are only descriptor trees or cases, and this command needs a policy"),
        _ => CliError::from_message(format_args!("name one of the policies' domains: {names}")),
    })
}

/// Prints a line to standard output. Unlike `println!`, this function does not panic on a closed pipe.
fn print_line(line: impl Display) {
    writeln!(io::stdout(), "{line}").ok();
}

fn print_error(line: impl Display) {
    writeln!(io::stderr(), "{line}").ok();
}
