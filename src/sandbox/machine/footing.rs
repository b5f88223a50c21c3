//! What a VM stands on: its network, its volumes and its folder, which all end with it.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::Unsaved;
use crate::catalog::Shape;
use crate::failure::{Code, Failure};
use crate::net::Namespace;
use crate::sandbox::causes::local;
use crate::sandbox::host::Host;
use crate::store::Snapshot;
use crate::units::MIB;
use crate::vmm::VmSpec;
use crate::volume::{Disk, StripedPages, Volume};

/// Covers an emulated boot on a busy host.
const START_DEADLINE: Duration = Duration::from_secs(180);

pub struct Footing {
    pub host: Arc<Host>,
    pub shape: Shape,
    pub network: Arc<Namespace>,
    pub unsaved: Arc<Unsaved>,
    pub disk: Volume,
    /// Absent after a cold boot.
    pub memory: Option<Arc<Volume>>,
    run_dir: PathBuf,
}

impl Footing {
    pub async fn new(
        host: &Arc<Host>,
        shape: Shape,
        base: Arc<Snapshot>,
        memory: Option<Arc<Volume>>,
    ) -> Result<Self, Failure> {
        let network = Namespace::create().await?;
        let space = host.volumes.space();
        let disk = Arc::new(Disk::new(
            base,
            u64::from(shape.disk_mib) * MIB,
            space.clone(),
        ));
        let captured = Arc::new(StripedPages::new(space));
        let run_dir = host.vms_dir.join(uuid::Uuid::now_v7().to_string());
        std::fs::create_dir(&run_dir).map_err(|error| local("make the VM's folder", &error))?;
        Ok(Self {
            host: host.clone(),
            shape,
            network,
            disk: host.volumes.disk(disk.clone()),
            unsaved: Arc::new(Unsaved {
                disk,
                memory: captured,
                warm: Default::default(),
            }),
            memory,
            run_dir,
        })
    }

    pub fn spec(&self) -> VmSpec {
        VmSpec {
            vcpu: self.shape.vcpu,
            memory_mib: self.shape.memory_mib,
            disk: self.disk.path().into(),
            network: self.network.clone(),
            run_dir: self.run_dir.clone(),
        }
    }

    pub fn volumes(&self) -> impl Iterator<Item = &Volume> {
        self.memory.as_deref().into_iter().chain([&self.disk])
    }

    pub async fn within_deadline<T>(
        &self,
        starting: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let late = || {
            Code::OperationFailed.because(format!(
                "the guest did not answer in {} s",
                START_DEADLINE.as_secs()
            ))
        };
        timeout(START_DEADLINE, starting)
            .await
            .unwrap_or_else(|_| Err(late()))
            .map_err(|failure| self.explain(failure))
    }

    /// A hypervisor sees only that a read failed or hangs. The volume knows why.
    pub fn explain(&self, symptom: Failure) -> Failure {
        match self.volumes().find_map(Volume::trouble) {
            Some(trouble) => {
                let cause = Failure::from(&*trouble);
                cause.code.because(format!("{cause}; then {symptom}"))
            }
            None => symptom,
        }
    }
}

impl Drop for Footing {
    fn drop(&mut self) {
        self.network.sever();
        if let Err(error) = std::fs::remove_dir_all(&self.run_dir)
            && error.kind() != io::ErrorKind::NotFound
        {
            tracing::warn!(%error, "cannot remove a VM's folder");
        }
    }
}
