//! One VM's limits on CPU, memory and threads.
//!
//! Its cgroups are recorded in the VM's folder before they are made, so that a
//! node's next start finds any that a crash left.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::hierarchy::{Controller, Hierarchy};
use crate::units::MIB;
use crate::vmm::{VmSpec, memory_overhead_mib};

pub const PREFIX: &str = "thawbox-vm-";
const RECORD: &str = "cgroups";

/// The kernel's default period, in microseconds.
const CPU_PERIOD: u32 = 100_000;
/// QEMU alone keeps up to 64 for its disk.
const THREADS_BESIDE_VCPUS: u32 = 128;

/// A folder in each hierarchy. Dropping it removes them, so its process must have ended.
#[derive(Default)]
pub struct Cgroup {
    folders: Vec<PathBuf>,
    entrances: Vec<PathBuf>,
}

impl Cgroup {
    pub(super) fn create(
        hierarchies: &[Hierarchy],
        spec: &VmSpec,
        extra_mib: u32,
    ) -> io::Result<Self> {
        let name = format!("{PREFIX}{}", uuid::Uuid::now_v7());
        let mut cgroup = Self::default();
        cgroup.folders = hierarchies.iter().map(|h| h.home.join(&name)).collect();
        fs::write(
            spec.run_dir.join(RECORD),
            serde_json::to_vec(&cgroup.folders)?,
        )?;

        let memory_mib = spec.memory_mib + memory_overhead_mib(spec.memory_mib, spec.vcpu);
        let memory = u64::from(memory_mib + extra_mib) * MIB;
        // One core more is for the devices.
        let cpu = (spec.vcpu + 1) * CPU_PERIOD;
        for (hierarchy, folder) in hierarchies.iter().zip(&cgroup.folders) {
            fs::create_dir(folder).map_err(about(folder))?;
            let set = |file: &str, value: u64| write(&folder.join(file), value);
            // Swap would lift the limit, and put a guest's memory on the host's disk in clear.
            let set_if_there = |file: &str, value| {
                if folder.join(file).exists() {
                    set(file, value)
                } else {
                    Ok(())
                }
            };
            for controller in &hierarchy.controllers {
                match (controller, hierarchy.unified) {
                    (Controller::Cpu, true) => set("cpu.max", cpu.into()),
                    (Controller::Cpu, false) => match set("cpu.cfs_quota_us", cpu.into()) {
                        // Version 1 refuses more than the parent has, whose limit then holds.
                        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
                        other => other,
                    },
                    (Controller::Memory, true) => {
                        set("memory.max", memory).and_then(|()| set_if_there("memory.swap.max", 0))
                    }
                    (Controller::Memory, false) => set("memory.limit_in_bytes", memory)
                        .and_then(|()| set_if_there("memory.swappiness", 0)),
                    (Controller::Pids, _) => {
                        set("pids.max", (spec.vcpu + THREADS_BESIDE_VCPUS).into())
                    }
                }?;
            }
            // Moving one thread, where that is allowed, spares a lock that takes milliseconds.
            let entrance = if hierarchy.unified {
                "cgroup.procs"
            } else {
                "tasks"
            };
            cgroup.entrances.push(folder.join(entrance));
        }
        Ok(cgroup)
    }

    /// What an earlier run of the node made for the VM of `run_dir`.
    pub fn recorded(run_dir: &Path) -> Self {
        let record = fs::read(run_dir.join(RECORD)).unwrap_or_default();
        Self {
            folders: serde_json::from_slice(&record).unwrap_or_default(),
            entrances: Vec::new(),
        }
    }

    /// The files to which a process of one thread writes `0` to join.
    pub(super) fn entrances(&self) -> &[PathBuf] {
        &self.entrances
    }

    /// Whether the kernel killed its process, at its own limit or at the host's.
    pub fn ran_out_of_memory(&self) -> bool {
        let files =
            |folder: &PathBuf| ["memory.events", "memory.oom_control"].map(|f| folder.join(f));
        let mut reports = self
            .folders
            .iter()
            .flat_map(files)
            .flat_map(fs::read_to_string);
        reports.any(|report| {
            let mut counts = report
                .lines()
                .filter_map(|line| line.strip_prefix("oom_kill "));
            counts.any(|count| count != "0")
        })
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        for folder in &self.folders {
            let mut removed = fs::remove_dir(folder);
            // A process leaves its cgroup a moment after it is reported to have ended.
            for _ in 0..50 {
                if !matches!(&removed, Err(error) if error.kind() == io::ErrorKind::ResourceBusy) {
                    break;
                }
                std::thread::sleep(Duration::from_millis(2));
                removed = fs::remove_dir(folder);
            }
            if let Err(error) = removed
                && error.kind() != io::ErrorKind::NotFound
            {
                tracing::warn!(%error, folder = %folder.display(), "cannot remove a VM's cgroup");
            }
        }
    }
}

pub(super) fn read(file: &Path) -> io::Result<String> {
    fs::read_to_string(file).map_err(about(file))
}

/// The kernel takes each write as one whole value.
pub(super) fn write(file: &Path, value: impl Display) -> io::Result<()> {
    let opened = File::options().write(true).open(file);
    let written = opened.and_then(|mut file| file.write_all(value.to_string().as_bytes()));
    written.map_err(about(file))
}

pub(super) fn about(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
