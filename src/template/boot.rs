//! Turns a release into a snapshot that a create can restore, with its start command running.
//!
//! The snapshot is restored once before it is recorded. That proves it, and shows
//! which pages a first command needs.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use futures::future::OptionFuture;
use serde_json::json;

use super::attending::{attend, unless_ended};
use super::process::{Launch, Process};
use super::transcript::Transcript;
use super::{BASE, Reference, Templates, Turn, startup, unless_revoked};
use crate::catalog::{Command, Owner, Release, ReleaseSettings, Shape, Upload};
use crate::failure::{Code, Failure};
use crate::ids::{SandboxId, TenantId};
use crate::net::StandIn;
use crate::sandbox::{Machine, Purpose};
use crate::store::{KeyHold, PackId, Snapshot};
use crate::usage::{Activity, Tab};
use crate::vault::{Author, Contents};

/// Leaves the programs that most sandboxes start with in the guest's page cache, which all of them share.
const WARM_UP: &str = "bash -lc \"python3 -c 'import json, os'\"";
const FIRST_COMMAND: &str = "bash -lc 'env true'";
/// A shell that ends with a program would become it, and never run its own exit.
const COMMON_USE: &str = "bash -lc 'python3 -c pass; echo'";
const COMMAND_DEADLINE: Duration = Duration::from_secs(180);
const ASK_EVERY: Duration = Duration::from_secs(1);

/// One boot to be made.
pub(super) struct Booting<'a> {
    pub release: &'a Release,
    pub disk: Arc<Snapshot>,
    pub shape: Shape,
    pub author: &'a Author,
    /// What the network log calls its VM.
    pub sandbox: SandboxId,
    pub transcript: &'a Transcript,
    /// Where most of its pages will be found.
    pub kin: Vec<PackId>,
}

impl Templates {
    /// The release, booted for `shape` as this node would, if that has been done.
    pub async fn booted(
        &self,
        release: &Release,
        shape: Shape,
    ) -> Result<Option<Arc<Snapshot>>, Failure> {
        let variant = self.variant(shape);
        self.open(|| self.host.catalog.boot(&release.digest, &variant))
            .await
    }

    /// The same, but if that has yet to be done, it awaits `before_boot` and does it for `sandbox`,
    /// within the share of `asker`.
    pub async fn boot(
        &self,
        release: &Release,
        shape: Shape,
        sandbox: SandboxId,
        asker: Option<TenantId>,
        before_boot: impl Future<Output = ()>,
    ) -> Result<Arc<Snapshot>, Failure> {
        if let Some(booted) = self.booted(release, shape).await? {
            return Ok(booted);
        }
        let asked_at = Instant::now();
        let turn = self.turn(format!("{} {}", release.digest, self.variant(shape)));
        before_boot.await;
        // Before the turn, so that no other tenant waits for this one's share.
        let _share = OptionFuture::from(asker.map(|tenant| self.boots.take(tenant))).await;
        let mut failed = turn.lock().await;
        if let Some(booted) = self.booted(release, shape).await? {
            return Ok(booted);
        }
        if let Some((_, failure)) = failed.as_ref().filter(|(at, _)| *at > asked_at) {
            return Err(failure.clone());
        }
        let booted = self.boot_anew(release, shape, sandbox).await;
        booted.inspect_err(|failure| *failed = Some((Instant::now(), failure.clone())))
    }

    async fn boot_anew(
        &self,
        release: &Release,
        shape: Shape,
        sandbox: SandboxId,
    ) -> Result<Arc<Snapshot>, Failure> {
        let variant = &self.variant(shape);
        let (author, key) = self.author(release.owner).await?;
        let (catalog, transcript) = (&self.host.catalog, Transcript::unread());
        let making = async {
            let booting = Booting {
                release,
                disk: self.open_release(&release.digest).await?,
                shape,
                author: &author,
                sandbox,
                transcript: &transcript,
                kin: self.kin(Some(&release.digest)).await?,
            };
            let (contents, _) = self.capture_boot(booting).await?;
            let commit = |upload: Upload| async move {
                catalog.add_boot(&release.digest, variant, &upload).await
            };
            self.host.vault.write(&author, contents, commit).await
        };
        let written = tokio::select! {
            written = unless_revoked(key.as_ref(), Box::pin(making)) => written,
            why = self.halted(release.owner) => Err(why),
        };
        let written = written.map_err(|failure| {
            let (name, printed) = (&release.name, transcript.last_words());
            let problem = format!("cannot boot the template {name}: {failure}{printed}");
            failure.code.because(problem)
        })?;
        // Another node's may have come first, and then nothing keeps this one.
        let recorded = self.booted(release, shape).await?;
        Ok(recorded.unwrap_or(written.snapshot))
    }

    /// Waits until the owner is frozen or erased, since its start command may run for long.
    async fn halted(&self, owner: Owner) -> Failure {
        loop {
            tokio::time::sleep(ASK_EVERY).await;
            if let Ok(Err(why)) = self.standing(owner).await {
                return why;
            }
        }
    }

    /// The inner failure says why none of the owner's VMs may run.
    pub async fn standing(&self, owner: Owner) -> Result<Result<(), Failure>, Failure> {
        let Some(id) = owner else { return Ok(Ok(())) };
        Ok(match self.host.catalog.tenant(&id.to_string()).await? {
            Some(tenant) => tenant.state.require_active(),
            None => Err(Failure::not_found("tenant", id)),
        })
    }

    /// Returns what to write, and how many bytes it has stored on the way.
    pub(super) async fn capture_boot(
        &self,
        booting: Booting<'_>,
    ) -> Result<(Contents, u64), Failure> {
        let Booting {
            release,
            shape,
            author,
            transcript,
            ..
        } = booting;
        let (host, settings) = (&self.host, &release.settings);
        tracing::info!(template = release.name, ?shape, "booting a template");
        let attributes = json!({
            "kind": "boot",
            "template": release.name,
            "template_digest": release.digest,
            "shape": shape,
            "fingerprint": host.hypervisors.preferred().fingerprint(),
        });
        let mut machine = Machine::boot(host, author.clone(), shape, booting.disk).await?;
        let saving = async {
            // Every tenant restores a shared template's boot, so none may lend it a network.
            let stand_in = StandIn {
                template: release.name.clone(),
                policy: settings.network.clone(),
            };
            let connect = |tenant| self.connect(&machine, shape, tenant, booting.sandbox, stand_in);
            let tab = release.owner.map(connect).transpose()?;
            exercise(&machine, settings, WARM_UP).await?;
            let network = machine.network();
            let starting = startup::start(&network, settings, transcript);
            attend(host, &mut machine, starting).await?;
            machine.make_room_to_capture().await?;
            machine.sync_and_pause().await?;
            drop(tab);
            let capture = machine.capture().await?;
            let contents = Contents {
                attributes: attributes.clone(),
                kin: booting.kin,
                ..machine.contents(capture, Purpose::Keep)
            };
            let warm = contents.warm.clone();
            Ok::<_, Failure>((host.vault.write_interim(author, contents).await?, warm))
        };
        let (saved, spilled_bytes) = (saving.await, machine.spilled_bytes());
        machine.stop().await;
        let (booted, warm) = saved?;

        let mut trial = self
            .rehearse(release, author, shape, booted.snapshot.clone())
            .await?;
        // The copy would double or treble what a small template costs its tenant, to save each node one slow create.
        let gather_hot = release.owner.is_none();
        let used = async {
            if gather_hot {
                use_and_wake(&mut trial, settings).await?;
            }
            Ok::<_, Failure>(trial.hot_pages())
        };
        let hot = used.await;
        trial.stop().await;
        let contents = Contents {
            device_state: booted.snapshot.device_state(),
            base: Some(booted.snapshot),
            hot: hot?,
            warm,
            gather_hot,
            sequence: 2,
            attributes,
            ..Contents::default()
        };
        Ok((contents, spilled_bytes + booted.added_bytes))
    }

    /// A paused VM of the release that has run one command, so that the next finds its pages in memory.
    /// It must end if the key that comes with it is revoked.
    pub async fn warm(
        &self,
        release: &Release,
        shape: Shape,
        booted: Arc<Snapshot>,
    ) -> Result<(Machine, Option<KeyHold>), Failure> {
        let (author, key) = self.author(release.owner).await?;
        let rehearsing = self.rehearse(release, &author, shape, booted);
        Ok((unless_revoked(key.as_ref(), rehearsing).await?, key))
    }

    async fn rehearse(
        &self,
        release: &Release,
        author: &Author,
        shape: Shape,
        booted: Arc<Snapshot>,
    ) -> Result<Machine, Failure> {
        let hypervisor = self.host.hypervisors.preferred();
        // A new name makes the hand-over do all that a real one will.
        let author = Author {
            sandbox: SandboxId::generate().into(),
            ..author.clone()
        };
        let machine = Machine::restore(&self.host, &**hypervisor, author, shape, booted).await?;
        let rehearsing = async {
            exercise(&machine, &release.settings, FIRST_COMMAND).await?;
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

    /// Gives a VM that runs a tenant's commands its gateway, and bills it until the result is dropped.
    pub(super) fn connect(
        &self,
        machine: &Machine,
        shape: Shape,
        tenant: TenantId,
        sandbox: SandboxId,
        stand_in: StandIn,
    ) -> Result<Tab, Failure> {
        let (host, network) = (&self.host, machine.network());
        let (lease, term) = (host.vault.lease.clone(), host.vault.lease.term()?);
        let own = term.clone();
        host.egress
            .serve(&network, tenant, sandbox, Some(stand_in), move || {
                lease.holds(&own)
            });
        let tab = (host.meter).open(tenant, shape, term, move || network.sent_bytes());
        tab.set(Activity::Running);
        Ok(tab)
    }

    /// The packs of a boot of that release, and of `base`, whose kernel it has.
    pub(super) async fn kin(&self, digest: Option<&str>) -> Result<Vec<PackId>, Failure> {
        let base = self.find(None, &Reference::latest(BASE)).await?;
        let base = base.as_ref().map(|base| base.digest.as_str());
        let digests: Vec<_> = base.into_iter().chain(digest).collect();
        Ok(self.host.catalog.packs_of_boots(&digests).await?)
    }

    pub(super) fn variant(&self, shape: Shape) -> String {
        let hypervisor = self.host.hypervisors.preferred();
        let variant = json!([
            shape,
            hypervisor.fingerprint(),
            hypervisor.boot_settings(),
            self.host.agent.digest
        ]);
        blake3::hash(variant.to_string().as_bytes()).to_string()
    }

    fn turn(&self, boot: String) -> Arc<Turn> {
        let mut booting = self.booting.lock();
        booting.retain(|_, turn| turn.strong_count() > 0);
        let turn = booting
            .get(&boot)
            .and_then(Weak::upgrade)
            .unwrap_or_default();
        booting.insert(boot, Arc::downgrade(&turn));
        turn
    }
}

/// Touches what most sandboxes will, and what the wake of a used one does. Those pages are then in the
/// template's hot run, and no suspend has to copy them.
async fn use_and_wake(trial: &mut Machine, settings: &ReleaseSettings) -> Result<(), Failure> {
    trial.resume().await?;
    exercise(trial, settings, COMMON_USE).await?;
    trial.sync().await;
    let renamed = Author {
        sandbox: SandboxId::generate().into(),
        ..trial.author().clone()
    };
    trial.rename(renamed).await
}

/// Runs `script` as a sandbox's command would. The template may lack its programs, but not its user or folder.
async fn exercise(
    machine: &Machine,
    settings: &ReleaseSettings,
    script: &str,
) -> Result<(), Failure> {
    let running = async {
        let (network, command) = (machine.network(), Command::Line(script.into()));
        let mut process = Process::start(&network, Launch::of_sandbox(settings), &command).await?;
        let ending =
            tokio::time::timeout(COMMAND_DEADLINE, process.end(&Transcript::unread())).await;
        ending.map_err(|_| {
            Code::OperationFailed.because(format!("`{script}` hangs in the template"))
        })?
    };
    unless_ended(machine, running).await.map(drop)
}
