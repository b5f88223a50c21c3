//! `thawbox admin node`.
//!
//! A node drains by itself, so `drain` only watches, and to stop it changes nothing.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use reqwest::StatusCode;
use serde_json::json;

use super::Action;
use super::client::replies::{self, Node, Reply};
use super::client::{Client, is_not_found, refused_with};
use super::output::{self, Output, Progress};
use super::values::{NodeName, Timeout};
use crate::units::{MIB, format_size};

const ROUTE: &str = "/v1/admin/nodes";
const LOOK_EVERY: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Nodes {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the fleet's nodes
    Ls,
    /// Keep new sandboxes off a node
    Cordon { name: NodeName },
    /// Move a node's sandboxes away, and wait until it is empty
    Drain {
        name: NodeName,
        /// Fail if it is not empty after this long, such as 30s or 5m [default: no limit]
        #[arg(long, value_name = "DURATION")]
        timeout: Option<Timeout>,
    },
    /// Undo a cordon or a drain
    Uncordon { name: NodeName },
}

impl Action for Nodes {
    async fn perform(self, client: &Client, output: Output) -> Result<ExitCode> {
        let node = match self.command {
            Command::Ls => {
                let nodes = client.list(|| client.get(ROUTE)).await?;
                output.either(&replies::one_page(&nodes), table(&nodes))?;
                return Ok(ExitCode::SUCCESS);
            }
            Command::Cordon { name } => order(client, &name.0, "cordon").await?,
            Command::Uncordon { name } => order(client, &name.0, "uncordon").await?,
            Command::Drain { name, timeout } => {
                let patience = timeout.map_or(Duration::MAX, |timeout| timeout.0);
                drain(client, &name.0, patience).await?
            }
        };
        if node.status == "down" {
            let (name, seen) = (&node.name, output::age(node.last_seen_at));
            output::note(format_args!(
                "node {name} is down, and holds no sandbox; it was last seen {seen}"
            ));
        }
        output.either(&node.json, table(std::slice::from_ref(&node)))?;
        Ok(ExitCode::SUCCESS)
    }
}

async fn order(client: &Client, name: &str, verb: &str) -> Result<Reply<Node>> {
    let request = client.post(&format!("{ROUTE}/{name}:{verb}"), &json!({}));
    match client.call(request).await {
        Err(error) if is_not_found(&error) => {
            bail!("{error}\n  `thawbox admin node ls` lists the nodes")
        }
        node => node.with_context(|| format!("cannot {verb} {name}")),
    }
}

async fn drain(client: &Client, name: &str, patience: Duration) -> Result<Reply<Node>> {
    let mut node = order(client, name, "drain").await?;
    let progress = Progress::start();
    let watching = async {
        while node.sandboxes > 0 {
            if node.mode != "draining" {
                bail!("someone has made it {}, with {}", node.mode, left(&node));
            }
            progress.report(&left(&node));
            tokio::time::sleep(LOOK_EVERY).await;
            match client.call(client.get(&format!("{ROUTE}/{name}"))).await {
                // The drain outlasts a catalog that is briefly away.
                Err(error) if refused_with(&error, StatusCode::SERVICE_UNAVAILABLE) => {}
                fresh => node = fresh?,
            }
        }
        Ok(())
    };
    let Ok(watched) = tokio::time::timeout(patience, watching).await else {
        bail!(
            "--timeout ran out, with {}\n  \
             it goes on draining until `thawbox admin node uncordon {name}`",
            left(&node)
        );
    };
    watched.with_context(|| format!("cannot see the drain of {name} to its end"))?;
    Ok(node)
}

fn left(node: &Node) -> String {
    let sandboxes = match node.sandboxes {
        1 => "1 sandbox".into(),
        count => format!("{count} sandboxes"),
    };
    let trouble = match node.status.as_str() {
        "up" => "",
        _ => ", which is not renewing its lease",
    };
    format!("{sandboxes} left on {}{trouble}", node.name)
}

fn table(nodes: &[Reply<Node>]) -> String {
    let row = |node: &Reply<Node>| {
        let size = |mib: u64| format_size(mib.saturating_mul(MIB));
        [
            node.name.clone(),
            node.status.clone(),
            node.mode.clone(),
            node.sandboxes.to_string(),
            size(node.memory_reserved_mib),
            size(node.memory_capacity_mib),
            node.version.clone(),
            output::age(node.last_seen_at),
            node.url.clone(),
        ]
    };
    let header = [
        "NAME",
        "STATUS",
        "MODE",
        "SANDBOXES",
        "RESERVED",
        "CAPACITY",
        "VERSION",
        "SEEN",
        "URL",
    ];
    output::table(header, &nodes.iter().map(row).collect::<Vec<_>>())
}
