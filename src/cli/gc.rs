//! `thawbox admin gc`.
//!
//! The pass runs on the node, so to stop this command does not stop it.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::json;

use super::Action;
use super::client::Client;
use super::output::{self, Output, Progress};
use super::values::Period;
use crate::units::{format_duration, format_size};

#[derive(clap::Args)]
pub struct Gc {
    /// Say what would be freed, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Keep what was deleted or orphaned less than this long ago, such as 0s or 30m [default: the node's --gc-grace]
    #[arg(long, value_name = "DURATION")]
    grace: Option<Period>,
}

#[derive(Deserialize)]
struct Collection {
    dry_run: bool,
    grace_seconds: f64,
    freed_bytes: u64,
    roots: Deleted,
    packs: Deleted,
    orphans: Deleted,
    stale_uploads: Deleted,
    compaction: Compaction,
    problems: Vec<String>,
}

#[derive(Deserialize)]
struct Deleted {
    count: u64,
    bytes: u64,
}

#[derive(Deserialize)]
struct Compaction {
    packs: u64,
    written_bytes: u64,
}

impl Action for Gc {
    async fn perform(self, client: &Client, output: Output) -> Result<ExitCode> {
        let grace = self.grace.map(|grace| format_duration(grace.0));
        let request = client.post(
            "/v1/admin/gc",
            &json!({"dry_run": self.dry_run, "grace": grace}),
        );
        let progress = Progress::start();
        progress.report("reading the bucket and the catalog");
        let pass = client.call::<Collection>(request).await;
        drop(progress);
        let pass = pass.context("cannot collect garbage")?;
        output.either(&pass.json, describe(&pass))?;
        if pass.freed_bytes == 0 && pass.grace_seconds > 0.0 && !output.json {
            let grace = format_duration(Duration::from_secs_f64(pass.grace_seconds));
            output::note(format_args!(
                "what was deleted in the last {grace} is kept; `--grace 0s` takes that too"
            ));
        }
        for problem in &pass.problems {
            output::note(format_args!("error: {problem}"));
        }
        Ok(if pass.problems.is_empty() {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        })
    }
}

fn describe(pass: &Collection) -> String {
    let rows = [
        ("roots", &pass.roots),
        ("packs", &pass.packs),
        ("orphans", &pass.orphans),
        ("stale uploads", &pass.stale_uploads),
    ];
    let rows = rows.map(|(kind, deleted)| {
        [
            kind.into(),
            deleted.count.to_string(),
            format_size(deleted.bytes),
        ]
    });
    let [header, compacted, freed] = match pass.dry_run {
        true => ["TO DELETE", "would compact", "would free"],
        false => ["DELETED", "compacted", "freed"],
    };
    let mut lines = vec![output::table([header, "COUNT", "SIZE"], &rows)];
    if pass.compaction.packs > 0 {
        let (packs, written) = (
            pass.compaction.packs,
            format_size(pass.compaction.written_bytes),
        );
        lines.push(format!("{compacted} {packs} of those packs into {written}"));
    }
    lines.push(format!("{freed} {}", format_size(pass.freed_bytes)));
    lines.join("\n")
}
