//! The command line: one file per command.

mod broker;
mod build;
mod check;
mod cluster;
mod demo;
mod deploy;
mod dev;
mod dlq;
mod fleet;
mod lines;
mod new;
mod offsets;
mod page;
mod pause;
mod promote;
mod remote_grants;
mod rollback;
mod run;
mod send;
mod status;
mod tail;
mod test;

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::Context;
use clap::{CommandFactory, Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};

use crate::{logging, state::StateDir};

const DEFAULT_CONFIG: &str = "fairing.toml";

/// Consume from Apache RocketMQ with sandboxed WebAssembly handlers
#[derive(Parser)]
#[command(name = "fairing", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// How the log on standard error is written
    #[arg(long, global = true, value_enum, ignore_case = true, env = "FAIRING_LOG_FORMAT", default_value_t = logging::Format::Text)]
    log_format: logging::Format,
}

#[derive(Subcommand)]
enum Command {
    /// See it work: an embedded broker, traffic, a plugin and a live swap
    Demo,
    /// Make a plugin project
    New(new::Args),
    /// Build a project's plugin, and check that this host can run it
    Build(build::Args),
    /// Run a plugin in the sandbox on a file of messages, with no broker
    Test(test::Args),
    /// Run a project on the embedded broker, and swap its plugin on every save
    Dev(dev::Args),
    /// Run the consumers of a configuration
    Run(run::Args),
    /// Validate a configuration and its plugins
    Check(check::Args),
    /// Show the consumers of running hosts
    Status(status::Args),
    /// Print a link that signs a browser in to a running host's page
    Page(fleet::Args),
    /// Replace a consumer's handler, with no restart
    Deploy(deploy::Args),
    /// Give a canary all messages, or end a probation
    Promote(fleet::Target),
    /// Go back to the version before
    Rollback(rollback::Args),
    /// Stop calling a consumer's handler, and keep its queues
    Pause(fleet::Target),
    /// Go on after a pause
    Resume(fleet::Target),
    /// Print a topic's messages, joining no group and moving no offset
    Tail(tail::Args),
    /// Show or change where a consumer's group is
    #[command(subcommand)]
    Offsets(offsets::Command),
    /// List, show and redrive a consumer's dead letters
    #[command(subcommand)]
    Dlq(dlq::Command),
    /// Run the embedded broker, for development
    Broker(broker::Args),
    /// Publish messages
    Send(send::Args),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

/// Which host is meant.
#[derive(Debug, clap::Args)]
struct Location {
    /// The configuration
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_CONFIG)]
    config: PathBuf,
    /// The state folder [default: .fairing/<configuration's name> beside the configuration]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
}

impl Location {
    fn state_dir(&self) -> PathBuf {
        self.state_dir.clone().unwrap_or_else(|| StateDir::default_path(&self.config))
    }
}

pub fn main() -> ExitCode {
    let Cli { command, log_format } = Cli::parse();
    // Only for a command that changes nothing is a reader who has seen enough, as `head` has, no failure.
    let only_shows = matches!(
        command,
        Command::Status(_)
            | Command::Tail(_)
            | Command::Completions { .. }
            | Command::Offsets(offsets::Command::Show(_))
            | Command::Dlq(dlq::Command::List { .. } | dlq::Command::Show { .. })
    );
    let is_closed_pipe = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    match logging::install(log_format).and_then(|_flushed_at_the_end| execute(command)) {
        Err(error) if !(only_shows && error.downcast_ref().is_some_and(is_closed_pipe)) => {
            let _ = io::stderr().write_all(log_format.last_words(&format!("{error:#}")).as_bytes());
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

fn execute(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Demo => block_on(demo::run()),
        Command::New(args) => new::run(args),
        Command::Build(args) => block_on(build::run(args)),
        Command::Test(args) => block_on(test::run(args)),
        Command::Dev(args) => block_on(dev::run(args)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "fairing", &mut script);
            print(script)
        }
        Command::Run(args) => block_on(run::run(args)),
        Command::Check(args) => block_on(check::run(args)),
        Command::Status(args) => status::run(args),
        Command::Page(args) => page::run(args),
        Command::Deploy(args) => deploy::run(args),
        Command::Promote(args) => promote::run(args),
        Command::Rollback(args) => rollback::run(args),
        Command::Pause(args) => pause::run(args, "pause"),
        Command::Resume(args) => pause::run(args, "resume"),
        Command::Tail(args) => block_on(tail::run(args)).map_err(cluster::advised),
        Command::Offsets(command) => block_on(offsets::run(command)).map_err(cluster::advised),
        Command::Dlq(command) => block_on(dlq::run(command)).map_err(cluster::advised),
        Command::Broker(args) => block_on(broker::run(args)),
        Command::Send(args) => block_on(send::run(args)),
    }
}

/// The consumers' network work is on this one thread. Guest code runs here only at the start of a brief call.
fn block_on(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A read of standard input or a download may never end.
    runtime.shutdown_background();
    outcome
}

/// Listens from now on, for SIGTERM and Ctrl-C.
fn shutdown_signal() -> io::Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

fn print(text: impl AsRef<[u8]>) -> anyhow::Result<()> {
    io::stdout().write_all(text.as_ref()).context("cannot write to standard output")
}
