//! The demo's steps, in order. Each one fails unless what it claims is so.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use serde_json::json;

use super::Demo;
use super::guest::{Guest, MEMORY_BYTES, Report};
use super::ledger::{self, Step, finding};
use super::node::Node;
use super::workspace::Workspace;
use crate::cli::client::replies::{Accepted, Sandbox};
use crate::cli::output;
use crate::ids::SandboxId;
use crate::units::{MIB, format_size};

const DATA_FILE: &str = "work/data.bin";
const NOTE_FILE: &str = "work/note.txt";
const NOTE: &str = "written on node A\n";
const FORKS: [&str; 3] = ["red", "green", "blue"];

/// What went into the sandbox on node A, and so must come out of it on B.
struct Life {
    sandbox: SandboxId,
    report: Report,
    data: Bytes,
}

impl Life {
    fn file_bytes(&self) -> u64 {
        (self.data.len() + NOTE.len()) as u64
    }

    /// Checks that the same process is there, and has been told just `words` since node A.
    async fn expect_process(&self, guest: &Guest<'_>, words: &[&str]) -> Result<()> {
        let mut expected = self.report.clone();
        expected.words.extend(words.iter().map(|&word| word.into()));
        let found = guest.tell("").await?;
        ensure!(found == expected, "expected {expected:?}, found {found:?}");
        Ok(())
    }
}

/// Returns node B, which still runs, and the sandbox that moved there.
pub async fn tell(demo: &Demo, workspace: &Workspace) -> Result<(Node, SandboxId)> {
    output::line(format_args!(
        "Two nodes will share one store and one catalog, in {}.\n\
         LOGICAL is what a step handles. ADDED to the store and FETCHED from it is what it cost.\n",
        workspace.path().display()
    ))?;
    ledger::header()?;
    let a = start("A", demo, workspace).await?;
    if a.emulated {
        finding("this host has no usable KVM, so guests are emulated, and slower")?;
    }
    let b = start("B", demo, workspace).await?;

    let life = live(&a).await?;
    let saved = suspend(&a, life.sandbox).await?;
    retire(a).await?;
    wake(&b, &life, saved).await?;
    let forks = fork(&b, life.sandbox).await?;
    diverge(&b, &life, &forks).await?;
    Ok((b, life.sandbox))
}

pub async fn clear_up(b: Node) -> Result<()> {
    let (step, ()) = Step::time("delete the sandboxes and stop B", async {
        for sandbox in b.client.sandboxes().await? {
            b.client.delete(sandbox.id).await?;
        }
        b.stop().await
    })
    .await?;
    step.print(None)?;
    output::line("")
}

async fn start(name: &'static str, demo: &Demo, workspace: &Workspace) -> Result<Node> {
    let title = format!("start node {name}");
    let (mut step, node) = Step::time(&title, Node::start(name, demo, workspace)).await?;
    step.traffic = Some(node.traffic().await?);
    step.print(None)?;
    Ok(node)
}

async fn describe(node: &Node, sandbox: SandboxId) -> Result<Sandbox> {
    let request = node.client.get(&format!("/v1/sandboxes/{sandbox}"));
    Ok(node.client.call(request).await?.fields)
}

async fn expect_running_on(node: &Node, name: &str, sandbox: SandboxId) -> Result<()> {
    let Sandbox { state, node, .. } = describe(node, sandbox).await?;
    ensure!(
        state == "running" && node.as_deref() == Some(name),
        "{sandbox} should be running on {name}, but is {state} on {node:?}"
    );
    Ok(())
}

async fn live(a: &Node) -> Result<Life> {
    let (step, sandbox) = Step::measure("create a sandbox on A", a, async {
        let body = json!({"template": "base", "name": "demo"});
        let request = a.client.post("/v1/sandboxes", &body);
        let accepted = a.client.call::<Accepted>(request).await?;
        a.client.wait(&accepted).await?;
        Ok(accepted.sandbox_id)
    })
    .await?;
    expect_running_on(a, "A", sandbox).await?;
    let shape = describe(a, sandbox).await?.resources;
    step.print((shape.memory_mib + shape.disk_mib) * MIB)?;
    let guest = Guest::new(&a.client, sandbox);

    let (step, report) = Step::measure("start a Python process", a, async {
        guest.start_keeper().await?;
        guest.tell("hello").await
    })
    .await?;
    step.print(MEMORY_BYTES)?;
    finding(format_args!(
        "pid {} holds random data in memory alone, with SHA-256 {:.16}",
        report.pid, report.digest
    ))?;

    let mut data = vec![0; 2 << 20];
    rand::fill(&mut data[..]);
    let life = Life {
        sandbox,
        report,
        data: data.into(),
    };
    let (step, ()) = Step::measure("write two files", a, async {
        guest.write(DATA_FILE, life.data.clone()).await?;
        guest.write(NOTE_FILE, NOTE).await
    })
    .await?;
    step.print(life.file_bytes())?;
    Ok(life)
}

/// Returns the snapshot's logical size.
async fn suspend(a: &Node, sandbox: SandboxId) -> Result<u64> {
    let request = a.client.verb(sandbox, "suspend", &json!({}));
    let (step, saved) = Step::measure("suspend", a, a.client.operate(request)).await?;
    let logical = saved.outcome().logical_bytes;
    let logical = logical.context("the suspend made no snapshot")?;
    step.print(logical)?;
    Ok(logical)
}

async fn retire(a: Node) -> Result<()> {
    let data_dir = a.data_dir.clone();
    let (step, ()) = Step::time("stop A and delete its data directory", async {
        a.stop().await?;
        Ok(std::fs::remove_dir_all(data_dir)?)
    })
    .await?;
    step.print(None)
}

async fn wake(b: &Node, life: &Life, logical: u64) -> Result<()> {
    let request = b.client.verb(life.sandbox, "wake", &json!({}));
    let (step, _) = Step::measure("wake on B", b, b.client.operate(request)).await?;
    expect_running_on(b, "B", life.sandbox).await?;
    step.print(logical)?;

    let guest = Guest::new(&b.client, life.sandbox);
    let asked = life.expect_process(&guest, &[]);
    let (step, ()) = Step::measure("ask the Python process", b, asked).await?;
    step.print(MEMORY_BYTES)?;
    finding(format_args!(
        "the same pid {} answers with the same data, with SHA-256 {:.16}",
        life.report.pid, life.report.digest
    ))?;

    let (step, ()) = Step::measure("read the files", b, async {
        guest.expect_file(DATA_FILE, &life.data).await?;
        guest.expect_file(NOTE_FILE, NOTE.as_bytes()).await
    })
    .await?;
    step.print(life.file_bytes())?;
    finding("both are as written on A")
}

async fn fork(b: &Node, sandbox: SandboxId) -> Result<Vec<SandboxId>> {
    let body = json!({"count": FORKS.len()});
    let forked = b.client.operate(b.client.verb(sandbox, "fork", &body));
    let (step, forked) = Step::measure("fork into three", b, forked).await?;
    let outcome = forked.outcome();
    let forks = outcome.sandbox_ids;
    ensure!(forks.len() == FORKS.len(), "the fork made {forks:?}");
    let each = outcome.logical_bytes.context("the fork has no size")?;
    step.print(each * forks.len() as u64)?;
    finding(format_args!(
        "each is a whole copy of {}",
        format_size(each)
    ))?;
    Ok(forks)
}

async fn diverge(b: &Node, life: &Life, forks: &[SandboxId]) -> Result<()> {
    let guests = forks.iter().map(|&fork| Guest::new(&b.client, fork));
    let guests: Vec<_> = guests.zip(FORKS).collect();
    let (step, draws) = Step::measure("let the forks diverge", b, async {
        let mut draws = Vec::new();
        for (guest, word) in &guests {
            let draw = guest.run(&["head", "-c8", "/dev/urandom"]).await?;
            draws.push(hex::encode(draw));
            guest.tell(word).await?;
            guest.write(NOTE_FILE, *word).await?;
        }
        let distinct: HashSet<_> = draws.iter().collect();
        ensure!(distinct.len() == draws.len(), "forks drew alike: {draws:?}");
        // Only now that all have written could one see another's writes.
        for (guest, word) in &guests {
            life.expect_process(guest, &[word]).await?;
            guest.expect_file(NOTE_FILE, word.as_bytes()).await?;
            guest.expect_file(DATA_FILE, &life.data).await?;
        }
        let parent = Guest::new(&b.client, life.sandbox);
        life.expect_process(&parent, &[]).await?;
        parent.expect_file(NOTE_FILE, NOTE.as_bytes()).await?;
        Ok(draws)
    })
    .await?;
    step.print((MEMORY_BYTES + life.file_bytes()) * forks.len() as u64)?;
    let pid = life.report.pid;
    for (word, draw) in FORKS.iter().zip(draws) {
        finding(format_args!(
            "pid {pid} and a file hold {:<8} /dev/urandom gave {draw}",
            format!("\"{word}\";")
        ))?;
    }
    finding("no fork sees another's writes, and their parent sees none")
}
