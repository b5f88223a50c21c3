//! The driver for QEMU's `microvm`, on KVM or under emulation.
//!
//! QEMU's own snapshots copy all of memory. This driver asks it only for the
//! state of its devices, and takes the changed pages out of its process.

#[cfg(test)]
mod frozen;
mod instance;
mod jail;
mod machine;
mod memory;
mod qmp;
mod small_pages;
mod state;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};

use async_trait::async_trait;
use tokio::process::Command;
use tokio::sync::Mutex;

use super::confine::{Access, Confinement, Launch};
use super::host::{self, Cpu};
use super::waiting::blocking;
use super::{Fingerprint, Hypervisor, PageSink, Vm, VmError, VmSpec};
use crate::net::Namespace;
use instance::Instance;
use machine::{Accelerator, EMULATED_CPU, FIRMWARE_ADDRESS, FIRMWARE_BYTES, PROGRAM, Start};
use memory::{Region, Tracker};
use state::DeviceState;

const OLDEST_VERSION: (u32, u32) = (7, 2);
/// Before this, QEMU opens a memory file for writing even to map it privately.
const READ_ONLY_MEMORY_SINCE: (u32, u32) = (8, 2);

pub struct Qemu {
    program: PathBuf,
    accelerator: Accelerator,
    memory_access: Access,
    confinement: Arc<Confinement>,
    fingerprint: Fingerprint,
}

impl Qemu {
    /// Emulates, unless it is given a processor on which KVM works.
    pub async fn detect(confinement: Arc<Confinement>, kvm: Option<&Cpu>) -> Result<Self, VmError> {
        let missing = |cause| VmError::NotInstalled {
            program: PROGRAM,
            package: "qemu-system-x86",
            cause,
        };
        let found = host::on_path(PROGRAM).ok_or(io::ErrorKind::NotFound.into());
        let program = found
            .and_then(|path| path.canonicalize())
            .map_err(missing)?;
        let output = Command::new(&program)
            .arg("--version")
            .output()
            .await
            .map_err(missing)?;
        let said = [output.stdout, output.stderr].concat();
        let version @ (major, minor) = version(&String::from_utf8_lossy(&said))?;
        let (accelerator, name, cpu) = match kvm {
            Some(cpu) => (Accelerator::Kvm, "kvm", cpu.model.clone()),
            None => {
                let measure = || host::tsc_khz().map_err(VmError::host("read the host's clock"));
                let tsc_khz = blocking(measure).await?;
                (Accelerator::Tcg { tsc_khz }, "tcg", emulated_cpu(tsc_khz))
            }
        };
        Ok(Self {
            program,
            accelerator,
            memory_access: match version >= READ_ONLY_MEMORY_SINCE {
                true => Access::Read,
                false => Access::Write,
            },
            confinement,
            fingerprint: Fingerprint {
                hypervisor: "qemu".into(),
                version: format!("{major}.{minor}"),
                accelerator: name.into(),
                cpu,
            },
        })
    }

    /// QEMU cannot limit a network's rate itself, so the tap does.
    async fn launch(&self, spec: &VmSpec) -> Result<Launch, VmError> {
        let rate = self.confinement.limits.network_bytes_per_second;
        if rate > 0
            && let Err(error) = spec.network.limit_rate_to_guest(rate).await
        {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                tracing::warn!(%error, "QEMU's guests have no network rate limit: try `modprobe sch_tbf`");
            });
        }
        self.confinement
            .launch(spec, self.accelerator.extra_memory_mib())
    }
}

/// `microvm` has no versioned models, so device state fits one release and its fixes.
fn version(banner: &str) -> Result<(u32, u32), VmError> {
    let parse = || {
        let mut numbers = banner.split_once("version ")?.1.split(['.', ' ', '\n']);
        Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
    };
    let version = parse().filter(|version| *version >= OLDEST_VERSION);
    version.ok_or_else(|| VmError::Version(banner.trim().to_owned()))
}

/// A guest keeps time by the counter's rate at its boot, so the rate is part of
/// the CPU. It is rounded at x70 MHz, away from the rates of real processors, so
/// that every measurement on one host gives the same name.
fn emulated_cpu(tsc_khz: u128) -> String {
    let tenths = (tsc_khz + 30_000) / 100_000;
    format!("{EMULATED_CPU} at {}.{} GHz", tenths / 10, tenths % 10)
}

#[async_trait]
impl Hypervisor for Qemu {
    fn fingerprint(&self) -> &Fingerprint {
        &self.fingerprint
    }

    fn boot_settings(&self) -> String {
        format!("machine {}", machine::REVISION)
    }

    fn extra_memory_mib(&self) -> u32 {
        self.accelerator.extra_memory_mib()
    }

    fn emulated(&self) -> bool {
        matches!(self.accelerator, Accelerator::Tcg { .. })
    }

    fn programs(&self) -> Vec<&Path> {
        vec![&self.program]
    }

    async fn boot(
        &self,
        spec: VmSpec,
        kernel: &Path,
        initramfs: &Path,
    ) -> Result<Box<dyn Vm>, VmError> {
        let start = Start::Boot { kernel, initramfs };
        let instance = Instance::boot(self, &spec, &start).await?;
        let vm = QemuVm::attach(instance, spec, &start).await?;
        vm.resume().await?;
        Ok(Box::new(vm))
    }

    async fn restore(
        &self,
        spec: VmSpec,
        memory: &Path,
        device_state: &[u8],
    ) -> Result<Box<dyn Vm>, VmError> {
        let state = DeviceState::decode(device_state)?;
        let (start, stream) = (Start::Restore { memory }, state.migration_stream());
        let instance = Instance::load(self, &spec, &start, &stream).await?;
        let vm = QemuVm::attach(instance, spec, &start).await?;
        let firmware = vm.firmware;
        blocking(move || {
            let written = firmware.overwrite(&state.firmware);
            written.map_err(VmError::host("restore the guest's firmware"))
        })
        .await?;
        Ok(Box::new(vm))
    }
}

struct QemuVm {
    instance: Instance,
    firmware: Region,
    tracker: Arc<Mutex<Tracker>>,
    _network: Arc<Namespace>,
}

impl QemuVm {
    async fn attach(instance: Instance, spec: VmSpec, start: &Start<'_>) -> Result<Self, VmError> {
        let ram = instance.locate(0, (spec.memory_mib as usize) << 20).await?;
        let tracker = Tracker::new(ram, matches!(start, Start::Boot { .. }))
            .map_err(VmError::host("open the hypervisor's page map"))?;
        Ok(Self {
            firmware: instance.locate(FIRMWARE_ADDRESS, FIRMWARE_BYTES).await?,
            instance,
            tracker: Arc::new(Mutex::new(tracker)),
            _network: spec.network,
        })
    }
}

#[async_trait]
impl Vm for QemuVm {
    async fn pause(&self) -> Result<(), VmError> {
        self.instance.pause().await
    }

    async fn resume(&self) -> Result<(), VmError> {
        self.instance.resume().await
    }

    async fn capture(&self, sink: Arc<dyn PageSink>) -> Result<Vec<u8>, VmError> {
        // The scan owns the lock, so that one whose caller has left still ends
        // before the next begins.
        let mut tracker = Arc::clone(&self.tracker).lock_owned().await;
        let devices = self.instance.save_devices().await?;
        let region = self.firmware;
        blocking(move || {
            let mut firmware = vec![0; region.bytes];
            let read = region.read_at(0, &mut firmware);
            read.map_err(VmError::host("read the guest's firmware"))?;
            tracker.report_changes(&*sink)?;
            let encoded = DeviceState { firmware, devices }.encode();
            encoded.map_err(VmError::host("compress device state"))
        })
        .await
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

    #[test]
    fn a_version_ignores_fixes_and_must_be_new_enough() {
        let of = |number| version(&format!("QEMU emulator version {number} (Debian 1:9.9)\n"));
        assert_eq!(of("7.2.22").unwrap(), (7, 2));
        assert_eq!(of("10.0.2").unwrap(), (10, 0));
        assert!(of("6.2.0").unwrap_err().to_string().contains("6.2.0"));
        assert!(version("").is_err());
    }

    #[test]
    fn measurements_of_one_clock_rate_name_one_cpu() {
        assert_eq!(emulated_cpu(2_245_780), emulated_cpu(2_250_020));
        assert_eq!(emulated_cpu(2_596_120), emulated_cpu(2_600_010));
        assert_ne!(emulated_cpu(2_600_000), emulated_cpu(2_700_000));
    }
}
