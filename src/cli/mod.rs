//! The command line: parses arguments, wires the parts together, prints.
//!
//! Results go to standard output, and all else to standard error.

mod admin;
mod api_keys;
mod audit;
mod bench;
mod client;
mod commands;
mod config;
mod copy;
mod demo;
mod doctor;
mod encryption;
mod export;
mod gc;
mod network;
mod network_log;
mod nodes;
mod output;
mod pools;
mod port_forward;
mod process;
mod recovery;
mod sandboxes;
mod secrets;
mod serve;
mod signals;
mod snapshots;
mod standby;
mod templates;
mod tenants;
mod terminal;
mod toml_file;
mod usage;
mod values;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::error::{ContextKind, ContextValue};
use clap::{CommandFactory, Parser, Subcommand};

use client::{Client, Connection};
use output::{Output, StdoutClosed};
use signals::Interrupted;

/// How `run`, `exec` and `shell` fail, so that a script can tell it from a command's own 1.
const COMMAND_NOT_RUN: u8 = 125;

/// Sandboxes for AI agents: microVMs that suspend, wake and fork on any node
#[derive(Parser)]
#[command(name = "thawbox", version, max_term_width = 120)]
#[command(after_help = "Commands that call a node read THAWBOX_URL and THAWBOX_API_KEY.")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run one command in a new sandbox, then delete the sandbox
    Run(Remote<commands::Run>),
    /// Create a sandbox and print its id
    Create(Remote<sandboxes::Create>),
    /// List sandboxes, newest first
    Ls(Remote<sandboxes::List>),
    /// Run a command in a sandbox
    Exec(Remote<commands::Exec>),
    /// Open a shell in a sandbox
    Shell(Remote<commands::Shell>),
    /// Copy files and folders into or out of a sandbox, or out of a snapshot
    Cp(Remote<copy::Cp>),
    /// Forward local TCP ports to a sandbox's
    PortForward(Remote<port_forward::PortForward>),
    /// Stop a sandbox's guest, and keep it in its node's memory
    Pause(Remote<sandboxes::Pause>),
    /// Save a sandbox to the store, and free its node
    Suspend(Remote<sandboxes::Suspend>),
    /// Undo a pause or a suspend
    Wake(Remote<sandboxes::Wake>),
    /// Take a snapshot of a sandbox, which goes on as it was
    Checkpoint(Remote<sandboxes::Checkpoint>),
    /// Copy a sandbox, with its running processes
    Fork(Remote<sandboxes::Fork>),
    /// Take a sandbox back to one of its snapshots, and print the checkpoint that undoes that
    Rollback(Remote<sandboxes::Rollback>),
    /// Move a running sandbox to another node
    Migrate(Remote<sandboxes::Migrate>),
    /// Delete sandboxes
    Rm(Remote<sandboxes::Remove>),
    /// List, label, export and delete snapshots, and restore files from them
    Snapshot(Remote<snapshots::Snapshots>),
    /// Build templates from images, and list, tag and delete them
    Template(Remote<templates::Templates>),
    /// Show and change what sandboxes may reach, and list what they did
    Network(Remote<network::Network>),
    /// Run a node
    Serve(config::NodeOptions),
    /// Check that this host and the bucket can serve a node
    Doctor(config::NodeOptions),
    /// Move a live sandbox between two nodes on this machine, and fork it
    Demo(demo::Demo),
    /// Measure a fleet, each figure against a baseline from the same run
    Bench(Remote<bench::Bench>),
    /// An operator's tasks
    #[command(subcommand)]
    Admin(admin::Admin),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

/// A command that does its work through a node's API.
trait Action: clap::Args {
    async fn perform(self, client: &Client, output: Output) -> Result<ExitCode>;
}

#[derive(clap::Args)]
struct Remote<A: Action> {
    #[command(flatten)]
    action: A,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    output: Output,
}

impl<A: Action> Remote<A> {
    fn run(self) -> Result<ExitCode> {
        let client = self.connection.client()?;
        block_on(self.action.perform(&client, self.output))
    }
}

pub fn main() -> ExitCode {
    let command = Arguments::try_parse().map_or_else(|error| refuse(error), |all| all.command);
    let failure = match command {
        Command::Run(_) | Command::Exec(_) | Command::Shell(_) => COMMAND_NOT_RUN.into(),
        _ => ExitCode::FAILURE,
    };
    dispatch(command).unwrap_or_else(|error| {
        if let Some(interrupted) = error.downcast_ref::<Interrupted>() {
            interrupted.exit_code()
        } else if error.is::<StdoutClosed>() {
            Interrupted(nix::sys::signal::Signal::SIGPIPE).exit_code()
        } else {
            output::error(&error);
            failure
        }
    })
}

/// Exits as clap would, but says so if the value that it blames on a flag came from a variable.
fn refuse(mut error: clap::Error) -> ! {
    let context = |kind| error.get(kind).map(ToString::to_string);
    let blamed = context(ContextKind::InvalidArg).zip(context(ContextKind::InvalidValue));
    let variable = blamed.and_then(|(usage, value)| {
        let flag = usage.strip_prefix("--")?.split([' ', '[']).next()?;
        let variable = format!("THAWBOX_{}", flag.replace('-', "_").to_uppercase());
        (std::env::var(&variable).ok()? == value).then_some(variable)
    });
    if let Some(variable) = variable {
        let tip = format!("that value comes from the variable {variable}");
        error.insert(
            ContextKind::Suggested,
            ContextValue::StyledStrs(vec![tip.into()]),
        );
    }
    error.exit()
}

fn dispatch(command: Command) -> Result<ExitCode> {
    match command {
        Command::Run(command) => command.run(),
        Command::Create(command) => command.run(),
        Command::Ls(command) => command.run(),
        Command::Exec(command) => command.run(),
        Command::Shell(command) => command.run(),
        Command::Cp(command) => command.run(),
        Command::PortForward(command) => command.run(),
        Command::Pause(command) => command.run(),
        Command::Suspend(command) => command.run(),
        Command::Wake(command) => command.run(),
        Command::Checkpoint(command) => command.run(),
        Command::Fork(command) => command.run(),
        Command::Rollback(command) => command.run(),
        Command::Migrate(command) => command.run(),
        Command::Rm(command) => command.run(),
        Command::Snapshot(command) => command.run(),
        Command::Template(command) => command.run(),
        Command::Network(command) => command.run(),
        Command::Serve(options) => serve::run(options.resolve()?),
        Command::Doctor(options) => block_on(doctor::run(options.resolve()?)),
        Command::Demo(demo) => block_on(demo.run()),
        Command::Bench(command) => command.run(),
        Command::Admin(admin) => admin.run(),
        Command::Completions { shell } => {
            // The generator panics on a failed write, so it gets memory to write to.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "thawbox", &mut script);
            output::line(String::from_utf8_lossy(&script).trim_end())?;
            Ok(ExitCode::SUCCESS)
        }
    }
}

fn block_on(work: impl Future<Output = Result<ExitCode>>) -> Result<ExitCode> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .context("cannot start the async runtime")?;
    let outcome = runtime.block_on(work);
    // A read of standard input cannot be cancelled, so it must not be waited for.
    runtime.shutdown_background();
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_flags_clash() {
        Arguments::command().debug_assert();
    }

    /// clap would give both the one value.
    #[test]
    fn no_flag_has_the_name_of_a_global_one_above_it() {
        let mut commands = vec![(Arguments::command(), Vec::new())];
        while let Some((command, mut globals)) = commands.pop() {
            for flag in command.get_arguments() {
                let id = flag.get_id().clone();
                assert!(!globals.contains(&id), "{id} of {command}");
                globals.extend(flag.is_global_set().then_some(id));
            }
            let below = command.get_subcommands().cloned();
            commands.extend(below.map(|below| (below, globals.clone())));
        }
    }

    #[test]
    fn every_command_is_documented() {
        let docs = include_str!("../../docs/cli.md");
        for command in Arguments::command().get_subcommands() {
            let name = command.get_name();
            assert!(docs.contains(&format!("`{name}")), "{name}");
        }
    }
}
