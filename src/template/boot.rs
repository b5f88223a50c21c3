//! Turns a release into a snapshot that a create can restore.
//!
//! The snapshot is restored once before it is recorded. That proves it, and shows
//! which pages a first command needs.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::{DEFAULT_USER, Templates};
use crate::catalog::{Release, Shape, Upload};
use crate::failure::{Code, Failure};
use crate::guest::Event;
use crate::guest::protocol::ProcessSpec;
use crate::ids::{ProcessId, SandboxId};
use crate::sandbox::{Machine, Purpose};
use crate::store::{RootId, Snapshot};
use crate::vault::{Author, Contents};

/// Leaves the programs that most sandboxes start with in the guest's page cache, which all of them share.
const WARM_UP: &str = "python3 -c 'import json, os'; sync";
const FIRST_COMMAND: &str = "env true";
const COMMAND_DEADLINE: Duration = Duration::from_secs(180);

impl Templates {
    pub(super) async fn boot(
        &self,
        release: &Release,
        shape: Shape,
        variant: &str,
    ) -> Result<RootId, Failure> {
        let (host, author) = (&self.host, self.author(&release.name));
        tracing::info!(template = release.name, ?shape, "booting a template");
        let attributes = json!({
            "kind": "boot",
            "template": release.name,
            "template_digest": release.digest,
            "shape": shape,
            "fingerprint": host.hypervisors.preferred().fingerprint(),
        });
        let disk = host.vault.open_root(release.root).await?;

        let mut machine = Machine::boot(host, author.clone(), shape, disk).await?;
        let saving = async {
            run(&machine, WARM_UP).await?;
            machine.pause().await?;
            let capture = machine.capture().await?;
            let contents = Contents {
                attributes: attributes.clone(),
                ..machine.contents(capture, Purpose::Keep)
            };
            host.vault.write_interim(&author, contents).await
        };
        let saved = saving.await;
        machine.stop().await;
        let booted = saved?;

        let trial = self
            .rehearse(release, shape, booted.snapshot.clone())
            .await?;
        let hot = trial.hot_pages();
        trial.stop().await;
        let contents = Contents {
            device_state: booted.snapshot.device_state(),
            base: Some(booted.snapshot),
            hot,
            gather_hot: true,
            sequence: 2,
            attributes,
            ..Contents::default()
        };
        let commit = |upload: Upload| async move {
            host.catalog
                .add_boot(&release.digest, variant, upload.root, &upload)
                .await
        };
        let written = host.vault.write(&author, contents, commit).await?;
        // Another node's may have come first, and then nothing keeps this one.
        let recorded = host.catalog.boot(&release.digest, variant).await?;
        Ok(recorded.unwrap_or(written.snapshot.root()))
    }

    /// A paused VM of the release that has run one command, so that the next finds its pages in memory.
    pub async fn warm(&self, release: &Release, shape: Shape) -> Result<Machine, Failure> {
        let booted = self
            .host
            .vault
            .open_root(self.booted(release, shape, async {}).await?)
            .await?;
        self.rehearse(release, shape, booted).await
    }

    async fn rehearse(
        &self,
        release: &Release,
        shape: Shape,
        booted: Arc<Snapshot>,
    ) -> Result<Machine, Failure> {
        let hypervisor = self.host.hypervisors.preferred();
        // A new name makes the hand-over do all that a real one will.
        let author = Author {
            sandbox: SandboxId::generate().into(),
            ..self.author(&release.name)
        };
        let machine = Machine::restore(&self.host, &**hypervisor, author, shape, booted).await?;
        let rehearsing = async {
            run(&machine, FIRST_COMMAND).await?;
            machine.pause().await
        };
        match rehearsing.await {
            Ok(()) => Ok(machine),
            Err(failure) => {
                machine.stop().await;
                Err(failure)
            }
        }
    }
}

async fn run(machine: &Machine, script: &str) -> Result<(), Failure> {
    let spec = ProcessSpec {
        command: ["bash", "-lc", script].map(String::from).into(),
        user: DEFAULT_USER.into(),
        cwd: None,
        env: Default::default(),
        timeout_ms: None,
        stdin: false,
        pty: None,
    };
    let running = async {
        let mut agent = machine.agent().await?;
        agent
            .attach(ProcessId::generate().to_string(), Some(spec), 0)
            .await?;
        loop {
            match agent.event().await? {
                Event::Exited(exit) if exit.code == 0 => return Ok(()),
                Event::Exited(exit) => {
                    return Err(Code::OperationFailed.because(format!(
                        "`{script}` exited with {} in the template",
                        exit.code
                    )));
                }
                _ => {}
            }
        }
    };
    tokio::select! {
        ran = tokio::time::timeout(COMMAND_DEADLINE, running) => ran.unwrap_or_else(|_| Err(Code::OperationFailed.because(format!("`{script}` hangs in the template")))),
        how = machine.ended() => Err(Code::OperationFailed.because(how)),
    }
}
