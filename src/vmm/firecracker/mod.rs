//! The driver for stock Firecracker, always under its jailer.
//!
//! Firecracker tracks dirty pages itself, and reports each only once: see [`diff`]
//! for why none is lost.

mod api;
mod diff;
#[cfg(test)]
mod frozen;
mod install;
mod instance;
mod kernel;
mod machine;
mod relay;
mod vcpus;

use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;
use std::{fs, io};

use async_trait::async_trait;
use serde_json::{Map, Value};
use tokio::sync::Mutex;

use super::confine::Confinement;
use super::host::Cpu;
use super::waiting::blocking;
use super::{Fingerprint, Hypervisor, PageSink, Vm, VmError, VmSpec};
use crate::net::Namespace;
pub use install::{Release, find};
use instance::{Instance, Start};

pub struct Firecracker {
    release: Release,
    /// Of the binary, when its version was read.
    stamp: Option<(u64, SystemTime)>,
    confinement: Arc<Confinement>,
    cpu_template: Option<Value>,
    fingerprint: Fingerprint,
}

impl Firecracker {
    pub fn new(
        release: Release,
        confinement: Arc<Confinement>,
        cpu: &Cpu,
        cpu_template: Option<Value>,
    ) -> Self {
        Self {
            fingerprint: Fingerprint {
                hypervisor: "firecracker".into(),
                version: release.version.clone(),
                accelerator: "kvm".into(),
                cpu: guest_cpu(cpu, cpu_template.as_ref()),
            },
            stamp: stamp(&release.firecracker),
            release,
            confinement,
            cpu_template,
        }
    }

    async fn start(&self, spec: VmSpec, start: Start) -> Result<Box<dyn Vm>, VmError> {
        // The jailer copies the binary anew for each VM, whose snapshots would name the wrong version.
        if stamp(&self.release.firecracker) != self.stamp {
            return Err(VmError::Unusable { path: self.release.firecracker.clone(), name: "Firecracker", reason: "it has changed since the node started; restart the node, and keep the old version at another path".into() });
        }
        let limits = self.confinement.limits;
        let requests = match start {
            Start::Boot { .. } => machine::boot(&spec, limits, self.cpu_template.as_ref()),
            Start::Restore { .. } => machine::load(limits),
        };
        let starting = Instance::start(&self.release, &self.confinement, &spec, start, requests);
        Ok(Box::new(FirecrackerVm {
            instance: starting.await?,
            capturing: Mutex::new(()),
            _network: spec.network,
        }))
    }
}

fn stamp(program: &Path) -> Option<(u64, SystemTime)> {
    let metadata = program.metadata().ok()?;
    Some((metadata.len(), metadata.modified().ok()?))
}

/// Reads a custom CPU template. Firecracker judges its contents, at the first boot.
pub fn read_cpu_template(path: &Path) -> Result<Value, VmError> {
    let read = || io::Result::Ok(serde_json::from_slice::<Map<_, _>>(&fs::read(path)?)?);
    let mut template = Value::Object(read().map_err(|cause| VmError::CpuTemplate {
        path: path.into(),
        cause,
    })?);
    template.sort_all_objects();
    Ok(template)
}

/// A template is its author's promise that all of a vendor's hosts look alike through it.
fn guest_cpu(host: &Cpu, template: Option<&Value>) -> String {
    match template {
        Some(template) => {
            let digest = blake3::hash(template.to_string().as_bytes());
            format!("{} with template {:.16}", host.vendor, digest.to_hex())
        }
        None => host.model.clone(),
    }
}

#[async_trait]
impl Hypervisor for Firecracker {
    fn fingerprint(&self) -> &Fingerprint {
        &self.fingerprint
    }

    fn boot_settings(&self) -> String {
        format!("machine {}", machine::REVISION)
    }

    fn emulated(&self) -> bool {
        false
    }

    fn programs(&self) -> Vec<&Path> {
        vec![&self.release.firecracker, &self.release.jailer]
    }

    async fn boot(
        &self,
        spec: VmSpec,
        kernel: &Path,
        initramfs: &Path,
    ) -> Result<Box<dyn Vm>, VmError> {
        let (kernel, initramfs) = (kernel.to_owned(), initramfs.to_owned());
        let start = blocking(move || {
            let kernel = fs::read(kernel).and_then(kernel::unpack);
            Ok(Start::Boot {
                kernel: kernel.map_err(VmError::host("unpack the guest's kernel"))?,
                initramfs: fs::read(initramfs).map_err(VmError::host("read the initramfs"))?,
            })
        });
        self.start(spec, start.await?).await
    }

    async fn restore(
        &self,
        spec: VmSpec,
        memory: &Path,
        device_state: &[u8],
    ) -> Result<Box<dyn Vm>, VmError> {
        let start = Start::Restore {
            memory: memory.into(),
            state: zstd::decode_all(device_state).map_err(|_| VmError::ForeignState)?,
        };
        self.start(spec, start).await
    }
}

struct FirecrackerVm {
    instance: Instance,
    capturing: Mutex<()>,
    _network: Arc<Namespace>,
}

#[async_trait]
impl Vm for FirecrackerVm {
    async fn pause(&self) -> Result<(), VmError> {
        self.instance.pause().await
    }

    async fn resume(&self) -> Result<(), VmError> {
        self.instance.resume().await
    }

    async fn capture(&self, sink: Arc<dyn PageSink>) -> Result<Vec<u8>, VmError> {
        let _alone = self.capturing.lock().await;
        let state = self.instance.save(sink).await?;
        zstd::bulk::compress(&state, 1).map_err(VmError::host("compress device state"))
    }

    fn set_frozen(&self, frozen: bool) {
        self.instance.process.set_frozen(frozen);
    }

    async fn ended(&self) -> String {
        self.instance.process.ended().await
    }

    async fn kill(&self) {
        self.instance.process.kill().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn template(text: &str) -> Result<Value, VmError> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        read_cpu_template(file.path())
    }

    #[test]
    fn hosts_fit_each_other_if_they_share_a_model_or_a_vendor_and_a_template() {
        let cpu = |vendor, model, text: Option<&str>| {
            let host = Cpu::parse(&format!("vendor_id: {vendor}\nmodel: {model}\n"));
            guest_cpu(&host, text.map(|text| template(text).unwrap()).as_ref())
        };
        let one = Some(r#"{"a": [], "b": 1}"#);
        assert_ne!(cpu("A", 1, None), cpu("A", 2, None));
        assert_eq!(cpu("A", 1, one), cpu("A", 2, Some(r#"{ "b":1,"a":[] }"#)));
        for other in [cpu("B", 1, one), cpu("A", 1, None), cpu("A", 1, Some("{}"))] {
            assert_ne!(cpu("A", 1, one), other);
        }
    }

    #[test]
    fn a_template_must_be_a_json_object() {
        for text in ["", "T2S", "[]"] {
            assert!(matches!(template(text), Err(VmError::CpuTemplate { .. })));
        }
    }
}
