//! The commands that create, list and delete sandboxes, and change their state.
//!
//! Each returns only once its operation has ended.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use super::Action;
use super::client::Client;
use super::client::replies::{self, Accepted, Operation, Outcome, Reply, Sandbox};
use super::output::{self, Output};
use super::values::{Assignment, Mebibytes, Variable};
use crate::ids::SnapshotId;
use crate::units::{MIB, format_duration, format_size, parse_period};

/// What a new sandbox is made of.
#[derive(clap::Args)]
pub struct Blueprint {
    /// The template to start from
    #[arg(long, default_value = "base", conflicts_with = "snapshot")]
    template: String,
    /// A snapshot to start from, whose shape the sandbox keeps
    #[arg(long, value_name = "ID", conflicts_with_all = ["vcpu", "memory", "disk"])]
    snapshot: Option<SnapshotId>,
    /// Boot the snapshot's disk, without its memory and processes
    #[arg(long, requires = "snapshot")]
    cold_boot: bool,
    /// A name to use in place of the id
    #[arg(long)]
    name: Option<String>,
    /// A note of your own, kept with the sandbox; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    metadata: Vec<Assignment>,
    #[command(flatten)]
    shape: Shape,
    /// The node to run on [default: the fleet's choice]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Let anyone who knows a port's address send it HTTP, with no token [default: as its snapshot, or no]
    #[arg(long, value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new(), hide_possible_values = true)]
    public_ports: Option<bool>,
    #[command(flatten)]
    habits: Habits,
    #[command(flatten)]
    network: super::network::Policy,
}

/// What a sandbox does unasked.
#[derive(clap::Args)]
struct Habits {
    /// The time between rolling checkpoints, or 0s for none [default: the node's]
    #[arg(long, value_name = "DURATION", value_parser = parse_period)]
    checkpoint_interval: Option<Duration>,
    /// How long the sandbox may go unused, or 0s for ever [default: the node's]
    #[arg(long, value_name = "DURATION", value_parser = parse_period)]
    idle_timeout: Option<Duration>,
    /// What becomes of it then [default: suspend]
    #[arg(long, value_name = "ACTION", value_parser = ["suspend", "delete"])]
    idle_action: Option<String>,
}

impl Habits {
    /// Adds only what was given, since a node of an earlier release refuses these fields.
    fn add_to(self, body: &mut Value) {
        for (field, value) in [
            (
                "checkpoint_interval",
                self.checkpoint_interval.map(format_duration),
            ),
            ("idle_timeout", self.idle_timeout.map(format_duration)),
            ("idle_action", self.idle_action),
        ] {
            if let Some(value) = value {
                body[field] = value.into();
            }
        }
    }
}

#[derive(Default, clap::Args, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Shape {
    /// Virtual CPUs [default: the template's, or 1]
    #[arg(long, value_name = "COUNT")]
    vcpu: Option<u32>,
    /// Memory [default: the template's, or 512MiB]
    #[arg(long, value_name = "SIZE")]
    memory: Option<Mebibytes>,
    /// Disk space [default: the template's, or 4GiB]
    #[arg(long, value_name = "SIZE")]
    disk: Option<Mebibytes>,
}

impl Shape {
    pub fn or(self, other: Self) -> Self {
        Self {
            vcpu: self.vcpu.or(other.vcpu),
            memory: self.memory.or(other.memory),
            disk: self.disk.or(other.disk),
        }
    }

    pub fn resources(self) -> Value {
        json!({
            "vcpu": self.vcpu,
            "memory_mib": self.memory.map(|size| size.0),
            "disk_mib": self.disk.map(|size| size.0),
        })
    }
}

impl Blueprint {
    /// Asks for the sandbox, and does not wait for it.
    pub async fn order(self, client: &Client, env: Vec<Variable>) -> Result<Accepted> {
        let metadata = self.metadata.into_iter().map(|pair| pair.0);
        let mut body = json!({
            "name": self.name,
            "env": object(env.into_iter().map(|variable| variable.0)),
            "metadata": object(metadata),
            "node": self.node,
            "cold_boot": self.cold_boot,
        });
        self.habits.add_to(&mut body);
        if let Some(public) = self.public_ports {
            body["public_ports"] = public.into();
        }
        body["network_policy"] = json!(self.network.given()?);
        match self.snapshot {
            Some(snapshot) => body["snapshot"] = json!(snapshot),
            None => {
                body["template"] = json!(self.template);
                body["resources"] = self.shape.resources();
            }
        }
        let accepted = client.call(client.post("/v1/sandboxes", &body)).await;
        Ok(accepted?.fields)
    }
}

pub fn object(pairs: impl Iterator<Item = (String, String)>) -> Map<String, Value> {
    pairs.map(|(key, value)| (key, value.into())).collect()
}

#[derive(clap::Args)]
pub struct Create {
    #[command(flatten)]
    blueprint: Blueprint,
    /// A variable for every command, or NAME alone to pass on your own; may be repeated
    #[arg(short, long, value_name = "NAME=VALUE")]
    env: Vec<Variable>,
}

impl Action for Create {
    async fn perform(self, client: &Client, output: Output) -> Result<ExitCode> {
        let accepted = self.blueprint.order(client, self.env).await?;
        let id = accepted.sandbox_id;
        let created = client.wait(&accepted).await;
        let created = created.with_context(|| format!("cannot create {id}"))?;
        output.either(&created.json, id)?;
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(clap::Args)]
pub struct List {
    /// Print only ids
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
}

impl Action for List {
    async fn perform(self, client: &Client, output: Output) -> Result<ExitCode> {
        let sandboxes = client.sandboxes().await?;
        if self.quiet {
            sandboxes.iter().try_for_each(|s| output::line(s.id))?;
            return Ok(ExitCode::SUCCESS);
        }
        let rows = sandboxes.iter().map(|sandbox| {
            let id = sandbox.id.to_string();
            // A node names an unnamed sandbox after its id, which the row already shows.
            let name = sandbox.name.clone().filter(|name| *name != id);
            [
                id,
                name.unwrap_or_default(),
                sandbox.state.clone(),
                sandbox.node.clone().unwrap_or_default(),
                sandbox.resources.vcpu.to_string(),
                format_size(sandbox.resources.memory_mib.saturating_mul(MIB)),
                sandbox.last_durable_at.map(output::age).unwrap_or_default(),
                output::local_time(sandbox.created_at),
            ]
        });
        let header = [
            "ID", "NAME", "STATE", "NODE", "VCPU", "MEMORY", "DURABLE", "CREATED",
        ];
        let table = output::table(header, &rows.collect::<Vec<_>>());
        output.either(&replies::one_page(&sandboxes), table)?;
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(clap::Args)]
pub struct Target {
    /// A sandbox's id, or its name
    pub sandbox: String,
}

impl Target {
    async fn operate(&self, client: &Client, verb: &str, body: Value) -> Result<Reply<Operation>> {
        let id = client.find(&self.sandbox).await?;
        let operation = client.operate(client.verb(id, verb, &body)).await;
        operation.with_context(|| format!("cannot {verb} {}", self.sandbox))
    }
}

#[derive(clap::Args)]
pub struct Pause {
    #[command(flatten)]
    target: Target,
}

impl Action for Pause {
    async fn perform(self, client: &Client, output: Output) -> Result<ExitCode> {
        output.json_only(&self.target.operate(client, "pause", json!({})).await?.json)?;
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(clap::Args)]
pub struct Suspend {
    #[command(flatten)]
    target: Target,
}

impl Action for Suspend {
    async fn perform(self, client: &Client, output: Output) -> Result<ExitCode> {
        let saved = self.target.operate(client, "suspend", json!({})).await?;
        report_snapshot(&saved, output)
    }
}

#[derive(clap::Args)]
pub struct Wake {
    #[command(flatten)]
    target: Target,
    /// The node on which a suspended sandbox wakes [default: the fleet's choice]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Boot a suspended sandbox from its disk, without its memory and processes
    #[arg(long)]
    cold_boot: bool,
}

impl Action for Wake {
    async fn perform(self, client: &Client, output: Output) -> Result<ExitCode> {
        let body = json!({"node": self.node, "cold_boot": self.cold_boot});
        output.json_only(&self.target.operate(client, "wake", body).await?.json)?;
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(clap::Args)]
pub struct Checkpoint {
    #[command(flatten)]
    target: Target,
    /// Words to know the snapshot by
    #[arg(long, value_name = "TEXT")]
    label: Option<String>,
    /// What to save: `disk` leaves out memory and processes
    #[arg(long, default_value = "full", value_parser = ["full", "disk"])]
    kind: String,
}

impl Action for Checkpoint {
    async fn perform(self, client: &Client, output: Output) -> Result<ExitCode> {
        let body = json!({"kind": self.kind, "label": self.label});
        let saved = self.target.operate(client, "checkpoint", body).await?;
        report_snapshot(&saved, output)
    }
}

#[derive(clap::Args)]
pub struct Fork {
    #[command(flatten)]
    target: Target,
    /// How many copies to make
    #[arg(long, default_value_t = 1)]
    count: u32,
    /// One of the sandbox's own snapshots to copy [default: a new one]
    #[arg(long, value_name = "ID")]
    snapshot: Option<SnapshotId>,
    /// The node on which the copies run [default: the fleet's choice]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
}

impl Action for Fork {
    async fn perform(self, client: &Client, output: Output) -> Result<ExitCode> {
        let body = json!({"count": self.count, "snapshot": self.snapshot, "node": self.node});
        let forked = self.target.operate(client, "fork", body).await?;
        let ids = forked.outcome().sandbox_ids;
        let ids: Vec<_> = ids.iter().map(ToString::to_string).collect();
        output.either(&forked.json, ids.join("\n"))?;
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(clap::Args)]
pub struct Rollback {
    #[command(flatten)]
    target: Target,
    /// One of its snapshots
    snapshot: SnapshotId,
}

impl Action for Rollback {
    async fn perform(self, client: &Client, output: Output) -> Result<ExitCode> {
        let sandbox = &self.target.sandbox;
        let body = json!({"snapshot": self.snapshot});
        let request = client.verb(client.find(sandbox).await?, "rollback", &body);
        let done = client.operate(request).await;
        let done = done.with_context(|| format!("cannot roll {sandbox} back"))?;
        match done.outcome().snapshot_id {
            Some(undo) if !output.json => {
                output::line(undo)?;
                output::note(format_args!(
                    "undo this with `thawbox rollback {sandbox} {undo}`"
                ));
            }
            _ => output.json_only(&done.json)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(clap::Args)]
pub struct Migrate {
    #[command(flatten)]
    target: Target,
    /// The node to move to [default: the fleet's choice]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
}

impl Action for Migrate {
    async fn perform(self, client: &Client, output: Output) -> Result<ExitCode> {
        let body = json!({"node": self.node});
        let moved = self.target.operate(client, "migrate", body).await?;
        if output.json {
            output::line(&moved.json)?;
        } else {
            let path = format!("/v1/sandboxes/{}", moved.target_id);
            let sandbox = client.call::<Sandbox>(client.get(&path)).await?;
            sandbox.node.iter().try_for_each(output::line)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(clap::Args)]
pub struct Remove {
    /// Ids or names
    #[arg(required = true, value_name = "SANDBOX")]
    sandboxes: Vec<String>,
}

impl Action for Remove {
    async fn perform(self, client: &Client, output: Output) -> Result<ExitCode> {
        let mut code = ExitCode::SUCCESS;
        for sandbox in &self.sandboxes {
            match async { client.delete(client.find(sandbox).await?).await }.await {
                Ok(deleted) => output.json_only(&deleted.json)?,
                Err(error) => {
                    output::error(&error.context(format!("cannot delete {sandbox}")));
                    code = ExitCode::FAILURE;
                }
            }
        }
        Ok(code)
    }
}

fn report_snapshot(saved: &Reply<Operation>, output: Output) -> Result<ExitCode> {
    let Outcome {
        snapshot_id,
        logical_bytes,
        added_bytes,
        ..
    } = saved.outcome();
    match snapshot_id {
        Some(id) => output.either(&saved.json, id)?,
        None => output.json_only(&saved.json)?,
    }
    if let (false, Some(logical), Some(added)) = (output.json, logical_bytes, added_bytes) {
        let (logical, added) = (format_size(logical), format_size(added));
        output::note(format_args!(
            "saved {logical} by adding {added} to the store"
        ));
    }
    Ok(ExitCode::SUCCESS)
}
