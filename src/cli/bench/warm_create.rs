//! A create and a first command, against the same command run again.
//!
//! Both are timed while the pool is full, so that a refill slows neither.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::{Row, Timing};
use crate::cli::client::Client;
use crate::cli::client::replies::{Accepted, Pool};
use crate::cli::output::Progress;
use crate::cli::pools;
use crate::ids::SandboxId;
use crate::template::{BASE, DEFAULT_SHAPE, Reference};

/// As E2B's SDKs run every command.
const COMMAND: [&str; 4] = ["/bin/bash", "-l", "-c", "echo hello"];
const REFILL_DEADLINE: Duration = Duration::from_secs(180);

pub async fn measure(client: &Client, samples: u32, progress: &Progress) -> Result<Row> {
    let (mut firsts, mut repeats) = (Vec::new(), Vec::new());
    progress.report("creating sandboxes from the pool");
    for _ in 0..samples {
        let before = full_pool(client).await?;
        let began = Instant::now();
        let create = client.post(
            "/v1/sandboxes",
            &json!({"template": BASE, "name": "thawbox-bench"}),
        );
        let accepted = client
            .call::<Accepted>(create.header("prefer", "wait=60"))
            .await?;
        let timing = async {
            if accepted.json["operation"]["state"] != "succeeded" {
                client.wait(&accepted).await?;
            }
            run(client, accepted.sandbox_id).await?;
            firsts.push(began.elapsed());

            let after = full_pool(client).await?;
            ensure!(
                after.node == before.node,
                "requests reach different nodes: give --url one node's own address"
            );
            ensure!(
                after.misses == before.misses,
                "a create missed the pool: is something else using this node?"
            );
            run(client, accepted.sandbox_id).await?;
            let began = Instant::now();
            run(client, accepted.sandbox_id).await?;
            repeats.push(began.elapsed());
            Ok(())
        };
        let timed = timing.await;
        client.delete(accepted.sandbox_id).await?;
        timed?;
    }
    let measure = Timing::of("create and first command, from a pool", firsts);
    Ok(Row::new(
        "warm_create",
        measure,
        Timing::of("repeat command in a running sandbox", repeats),
        1.5,
    ))
}

async fn run(client: &Client, sandbox: SandboxId) -> Result<()> {
    let ran = client
        .call::<Value>(client.verb(sandbox, "exec", &json!({"command": COMMAND})))
        .await?;
    ensure!(
        ran.json["exit_code"] == 0,
        "the command failed in {sandbox}: {}",
        ran.json
    );
    Ok(())
}

async fn full_pool(client: &Client) -> Result<Pool> {
    let (template, began) = (Reference::latest(BASE).to_string(), Instant::now());
    loop {
        let pools = client.list::<Pool>(|| client.get(pools::ROUTE)).await?;
        let pool = pools.into_iter().find(|pool| {
            pool.template == template && pool.json["resources"] == json!(DEFAULT_SHAPE)
        });
        let pool = pool.context("the node has no pool of `base`")?.fields;
        if pool.target > 0 && pool.depth >= pool.target {
            return Ok(pool);
        }
        if pool.target == 0 || began.elapsed() > REFILL_DEADLINE {
            bail!(
                "the pool of `base` holds {} of {} VMs\n  \
                 it needs a minimum above 0 (`thawbox admin pool set`), a --pool-limit that allows it, and free memory",
                pool.depth,
                pool.target
            );
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
