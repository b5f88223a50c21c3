//! Turns a release into a snapshot that a create can restore.
//!
//! The snapshot is restored once before it is recorded. That proves it, and shows
//! which pages a first command needs.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::Arc;

use nix::sys::memfd::{MFdFlags, memfd_create};
use serde_json::json;

use super::{DEFAULT_USER, Templates};
use crate::catalog::{Release, Shape};
use crate::failure::{Code, Failure};
use crate::guest::Event;
use crate::guest::protocol::ProcessSpec;
use crate::ids::ProcessId;
use crate::sandbox::{Contents, Machine, Purpose, blocking};
use crate::store::{Image, RootId, Snapshot};

/// Leaves the programs that most sandboxes start with in the guest's page cache, which all of them share.
const WARM_UP: &str = "python3 -c 'import json, os'; sync";
const FIRST_COMMAND: &str = "env true";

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
            "fingerprint": host.hypervisor.fingerprint(),
        });
        let disk = host.open(release.root).await?;
        let kernel = in_memory(&disk, Image::Kernel, Vec::new()).await?;
        let initramfs = in_memory(&disk, Image::Modules, self.agent.cpio.clone()).await?;

        let mut machine = Machine::boot(
            host,
            author.clone(),
            shape,
            disk,
            &path_of(&kernel),
            &path_of(&initramfs),
        )
        .await?;
        let saving = async {
            run(&machine, WARM_UP).await?;
            machine.pause().await?;
            let capture = machine.capture().await?;
            machine
                .upload(capture, Purpose::Keep, attributes.clone())
                .await
        };
        let saved = saving.await;
        machine.stop().await;
        let (booted, upload) = saved?;
        host.catalog.commit_upload(&upload).await?;

        let trial = Machine::restore(host, author.clone(), shape, booted.snapshot.clone()).await?;
        let hot = run(&trial, FIRST_COMMAND).await.map(|()| trial.hot_pages());
        trial.stop().await;
        let contents = Contents {
            device_state: booted.snapshot.device_state().into(),
            base: Some(booted.snapshot),
            hot: hot?,
            gather_hot: true,
            sequence: 2,
            attributes,
            ..Contents::default()
        };
        let (written, upload) = host.write(&author, contents).await?;
        host.catalog
            .add_boot(&release.digest, variant, written.snapshot.root(), &upload)
            .await?;
        Ok(written.snapshot.root())
    }
}

async fn run(machine: &Machine, script: &str) -> Result<(), Failure> {
    let spec = ProcessSpec {
        command: ["bash", "-lc", script].map(String::from).into(),
        user: DEFAULT_USER.into(),
        cwd: None,
        env: Default::default(),
        timeout_ms: Some(120_000),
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
        ran = running => ran,
        how = machine.ended() => Err(Code::OperationFailed.because(how)),
    }
}

/// One image of `release` and then `suffix`, in a file that needs no disk space and no cleaning up.
async fn in_memory(
    release: &Arc<Snapshot>,
    image: Image,
    suffix: Vec<u8>,
) -> Result<File, Failure> {
    let release = release.clone();
    blocking(move || {
        let mut bytes = vec![
            0;
            release
                .image_len(image)
                .and_then(|len| len.try_into().ok())
                .unwrap_or(0)
        ];
        release.read(image, 0, &mut bytes)?;
        let writing = || -> std::io::Result<File> {
            let mut file = File::from(memfd_create("thawbox-boot", MFdFlags::MFD_CLOEXEC)?);
            file.write_all(&bytes)?;
            file.write_all(&suffix)?;
            Ok(file)
        };
        writing().map_err(|error| {
            Code::Internal.because(format!("cannot hold the guest's kernel in memory: {error}"))
        })
    })
    .await
}

fn path_of(file: &File) -> PathBuf {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into()
}
