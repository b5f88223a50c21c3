//! `thawbox snapshot`: lists, exports and deletes snapshots.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use reqwest::Method;

use super::client::Client;
use super::client::replies::{self, Snapshot};
use super::output::{self, Output};
use super::signals::Signals;
use super::{Action, export};
use crate::ids::SnapshotId;
use crate::units::format_size;

#[derive(clap::Args)]
pub struct Snapshots {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List snapshots, newest first
    Ls {
        /// Only those of the sandbox with this id or name
        sandbox: Option<String>,
        /// Print only ids
        #[arg(short, long, conflicts_with = "json")]
        quiet: bool,
    },
    /// Write a snapshot's raw images, memory.img and disk.img, into a folder
    Export {
        /// The snapshot
        id: SnapshotId,
        /// Made if it is missing
        dir: PathBuf,
    },
    /// Delete snapshots
    Rm {
        /// The snapshots
        #[arg(required = true, value_name = "ID")]
        ids: Vec<SnapshotId>,
    },
}

impl Action for Snapshots {
    async fn perform(self, client: &Client, output: Output) -> Result<ExitCode> {
        match self.command {
            Command::Ls { sandbox, quiet } => list(client, sandbox, quiet, output).await?,
            Command::Export { id, dir } => {
                let snapshot = client.call::<Snapshot>(client.get(&route(id))).await?;
                let mut signals = Signals::catch()?;
                let exported = signals.race(export::export(client, id, &dir)).await;
                exported.with_context(|| format!("cannot export {id} to {}", dir.display()))?;
                output.json_only(&snapshot.json)?;
            }
            Command::Rm { ids } => return Ok(remove(client, &ids).await),
        }
        Ok(ExitCode::SUCCESS)
    }
}

async fn list(client: &Client, sandbox: Option<String>, quiet: bool, output: Output) -> Result<()> {
    let path = match sandbox {
        Some(sandbox) => format!("/v1/sandboxes/{}/snapshots", client.find(&sandbox).await?),
        None => "/v1/snapshots".into(),
    };
    let snapshots = client.list::<Snapshot>(|| client.get(&path)).await?;
    if quiet {
        return snapshots.iter().try_for_each(|s| output::line(s.id));
    }
    let rows = snapshots.iter().map(|snapshot| {
        [
            snapshot.id.to_string(),
            snapshot.sandbox_id.map(String::from).unwrap_or_default(),
            snapshot.reason.clone(),
            format_size(snapshot.logical_bytes),
            format_size(snapshot.added_bytes),
            output::local_time(snapshot.created_at),
            snapshot.label.clone().unwrap_or_default(),
        ]
    });
    let header = [
        "ID", "SANDBOX", "REASON", "LOGICAL", "ADDED", "CREATED", "LABEL",
    ];
    let table = output::table(header, &rows.collect::<Vec<_>>());
    output.either(&replies::one_page(&snapshots), table)
}

async fn remove(client: &Client, ids: &[SnapshotId]) -> ExitCode {
    let mut code = ExitCode::SUCCESS;
    for &id in ids {
        if let Err(error) = client
            .send(client.request(Method::DELETE, &route(id)))
            .await
        {
            output::error(&error.context(format!("cannot delete {id}")));
            code = ExitCode::FAILURE;
        }
    }
    code
}

fn route(id: SnapshotId) -> String {
    format!("/v1/snapshots/{id}")
}
