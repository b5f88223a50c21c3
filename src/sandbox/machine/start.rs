//! The ways in which a machine starts. Each ends with a hand-over, before which no command reaches the guest.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::memfd::{MFdFlags, memfd_create};
use tokio::time::timeout;

use super::footing::Footing;
use super::{Brake, Machine};
use crate::catalog::Shape;
use crate::failure::{Code, Failure};
use crate::guest::AgentError;
use crate::guest::protocol::Authority;
use crate::sandbox::host::Host;
use crate::store::{Image, Snapshot};
use crate::vault::{Author, blocking};
use crate::vmm::{Hypervisor, Vm};

impl Machine {
    /// Boots the kernel of `snapshot`, a release or a sandbox's, over its disk and with this node's agent.
    pub async fn boot(
        host: &Arc<Host>,
        author: Author,
        shape: Shape,
        snapshot: Arc<Snapshot>,
    ) -> Result<Self, Failure> {
        let hypervisor = host.hypervisors.preferred();
        let kernel = in_memory(&snapshot, Image::Kernel, Vec::new()).await?;
        let initramfs = in_memory(&snapshot, Image::Modules, host.agent.cpio.clone()).await?;
        let old_memory = snapshot.image_len(Image::Memory).unwrap_or(0);
        let on = Footing::new(host, shape, snapshot, None).await?;
        // A capture reports only what differs from zeroed memory, and its snapshot inherits the rest.
        tokio::task::block_in_place(|| on.unsaved.memory.put_zeros(old_memory));
        let booting = async {
            Ok(hypervisor
                .boot(on.spec(), &path_of(&kernel), &path_of(&initramfs))
                .await?)
        };
        let vm = on.within_deadline(booting).await?;
        Self::new(vm, &**hypervisor, on, author).greet().await
    }

    /// Runs `snapshot`, fetching only the pages that it touches.
    pub async fn restore(
        host: &Arc<Host>,
        hypervisor: &dyn Hypervisor,
        author: Author,
        shape: Shape,
        snapshot: Arc<Snapshot>,
    ) -> Result<Self, Failure> {
        let hot = snapshot.clone();
        let mut fetching = pin!(blocking(move || hot.prefetch_hot()));
        let load = || async {
            let memory = host.volumes.memory(&snapshot);
            let on = Footing::new(host, shape, snapshot.clone(), Some(memory.clone())).await?;
            let loading = async {
                Ok(hypervisor
                    .restore(on.spec(), memory.path(), &snapshot.device_state())
                    .await?)
            };
            Ok::<_, Failure>((on.within_deadline(loading).await?, on))
        };
        let mut loading = pin!(load());
        let (vm, on) = tokio::select! {
            // So that the hypervisor's first reads wait for the fetch, and do not repeat it.
            biased;
            fetched = &mut fetching => {
                fetched?;
                loading.await?
            }
            loaded = &mut loading => {
                fetching.await?;
                match loaded {
                    Ok(loaded) => loaded,
                    // Its time may have run out while it waited for that fetch.
                    Err(_) => load().await?,
                }
            }
        };
        Self::new(vm, hypervisor, on, author.clone())
            .assign(author)
            .await
    }

    /// Gives a paused machine to `author`, and runs it.
    pub async fn assign(self, author: Author) -> Result<Self, Failure> {
        let machine = Self { author, ..self };
        match machine.vm.resume().await {
            Ok(()) => machine.greet().await,
            Err(error) => machine.give_up(error.into()).await,
        }
    }

    /// Gives a running machine to `author`.
    pub async fn rename(&mut self, author: Author) -> Result<(), Failure> {
        self.author = author;
        self.on.within_deadline(self.hand_over()).await
    }

    fn new(vm: Box<dyn Vm>, hypervisor: &dyn Hypervisor, on: Footing, author: Author) -> Self {
        let fingerprint = hypervisor.fingerprint().clone();
        let vm = Arc::from(vm);
        Self {
            brake: Brake::new(&vm),
            vm,
            synced: false,
            fingerprint,
            on,
            author,
            standby: Default::default(),
            roots_written: 0,
            spilled_bytes: 0,
        }
    }

    async fn greet(self) -> Result<Self, Failure> {
        let greeting = async {
            tokio::select! {
                greeted = self.hand_over() => greeted,
                how = self.vm.ended() => Err(Code::OperationFailed.because(how)),
            }
        };
        match self.on.within_deadline(greeting).await {
            Ok(()) => Ok(self),
            Err(failure) => self.give_up(failure).await,
        }
    }

    async fn give_up(self, symptom: Failure) -> Result<Self, Failure> {
        let failure = self.on.explain(symptom);
        self.stop().await;
        Err(failure)
    }

    async fn hand_over(&self) -> Result<(), Failure> {
        let hostname = self.author.sandbox.replace('_', "-");
        let mut connection = self.standby.lock().take();
        loop {
            if connection.is_none() {
                // A new attempt is quicker than TCP's own back-off to notice that the guest is up.
                connection = timeout(Duration::from_millis(500), self.agent())
                    .await
                    .ok()
                    .and_then(Result::ok);
            }
            if let Some(mut agent) = connection.take() {
                match agent.hand_over(hostname.clone(), self.authority()).await {
                    Err(AgentError::Lost(_)) => {}
                    answer => {
                        *self.standby.lock() = Some(agent);
                        return Ok(answer?);
                    }
                }
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// A machine with no name only shows a snapshot's files, which must stay as they were.
    fn authority(&self) -> Option<Authority> {
        let authority = &self.on.host.authority;
        (!self.author.sandbox.is_empty()).then(|| Authority {
            id: authority.id().into(),
            pem: authority.pem().into(),
        })
    }
}

/// One image of `snapshot` and then `suffix`, in a file that needs no disk space and no cleaning up.
async fn in_memory(
    snapshot: &Arc<Snapshot>,
    image: Image,
    suffix: Vec<u8>,
) -> Result<File, Failure> {
    let snapshot = snapshot.clone();
    blocking(move || {
        let mut bytes = vec![
            0;
            snapshot
                .image_len(image)
                .and_then(|len| len.try_into().ok())
                .unwrap_or(0)
        ];
        snapshot.read(image, 0, &mut bytes)?;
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
