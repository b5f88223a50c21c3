//! What a cluster's nodes still hold once they have no sandbox, as the host's kernel reports it.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use parking_lot::Mutex;

use super::{Fleet, Node, PATIENCE, mounts_under, vms_under};

/// More than its pools for the database, the bucket and two peers hold together.
const MOST_IDLE_CONNECTIONS: usize = 150;

/// The cgroups that a fleet's VMs have had. Other tests' lie in the same
/// folders, so only a note made while the VM lived tells whose one is.
pub(super) struct Cgroups(Arc<Mutex<BTreeSet<PathBuf>>>);

impl Cgroups {
    pub fn watch(fleet_dir: &Path) -> Self {
        let seen = Arc::<Mutex<BTreeSet<_>>>::default();
        let (dir, notes) = (fleet_dir.to_owned(), Arc::downgrade(&seen));
        std::thread::spawn(move || {
            while let Some(notes) = notes.upgrade() {
                let vms = entries(&dir).flat_map(|node| entries(&node.join("vms")));
                let records = vms.flat_map(|vm| fs::read(vm.join("cgroups")));
                let lists = records.flat_map(|it| serde_json::from_slice::<Vec<PathBuf>>(&it));
                notes.lock().extend(lists.flatten());
                std::thread::sleep(Duration::from_millis(100));
            }
        });
        Self(seen)
    }
}

impl Fleet {
    /// Waits until nothing is left but `nodes` themselves, which must have run a VM and have none now.
    #[track_caller]
    pub fn assert_nothing_leaked<'a>(&self, nodes: impl IntoIterator<Item = &'a Node>) {
        let nodes: Vec<_> = nodes.into_iter().collect();
        assert!(
            !self.cluster_parts().1.0.lock().is_empty(),
            "no VM was seen"
        );
        let deadline = Instant::now() + PATIENCE;
        loop {
            let left = self.leftovers(&nodes);
            if left.is_empty() {
                return;
            }
            assert!(Instant::now() < deadline, "leaked: {left:#?}");
            std::thread::sleep(Duration::from_millis(200));
        }
    }

    /// A line for each process, mount, cgroup, namespace, descriptor and file that `nodes` do not need when idle.
    pub fn leftovers(&self, nodes: &[&Node]) -> Vec<String> {
        let (network, cgroups) = self.cluster_parts();
        let hosts = network.hosts();
        let hosts: Vec<_> = hosts.iter().map(|it| inode(&it.namespace())).collect();
        let on_hosts = entries(Path::new("/proc"))
            .filter(|process| hosts.contains(&inode(&process.join("ns/net"))))
            .filter_map(|process| process.file_name()?.to_str()?.parse().ok());
        let processes = (on_hosts.map(Pid::from_raw))
            .chain(vms_under(self.dir()))
            .chain(nodes.iter().flat_map(|node| children(node.pid())))
            .filter(|process| nodes.iter().all(|node| node.pid() != *process));
        let mut left: Vec<_> = processes.map(|it| format!("process {it}")).collect();

        let mut mounts = mounts_under(self.dir());
        for node in nodes {
            let data_dir = self.data_dir(&node.name);
            if let Some(own) = mounts.iter().position(|it| *it == data_dir.join("mnt")) {
                mounts.remove(own);
            }
            let files = ["vms", "volumes"].map(|folder| entries(&data_dir.join(folder)));
            left.extend(files.into_iter().flatten().map(|it| format!("file {it:?}")));
            let held = (foreign_threads(node.pid())).chain(stray_descriptors(node, &data_dir));
            left.extend(held.map(|what| format!("node {}: {what}", node.name)));
        }
        left.extend(mounts.iter().map(|it| format!("mount {it:?}")));
        let cgroups = cgroups.0.lock();
        let cgroups = cgroups.iter().filter(|folder| folder.exists());
        left.extend(cgroups.map(|it| format!("cgroup {it:?}")));
        left
    }
}

/// What each of a process's descriptors leads to.
pub(super) fn descriptors(process: Pid) -> Vec<String> {
    let links = entries(format!("/proc/{process}/fd").as_ref()).flat_map(fs::read_link);
    links.map(|it| it.display().to_string()).collect()
}

/// Those that it did not start with, but for its cache and its pools of connections.
/// A VM's network namespace has no name, so it lives only by one of these, a thread or a process.
fn stray_descriptors(node: &Node, data_dir: &Path) -> Vec<String> {
    const ESTABLISHED: &str = "01";
    let mut held = descriptors(node.pid());
    for first in &node.first_descriptors {
        if let Some(at) = held.iter().position(|it| it == first) {
            held.swap_remove(at);
        }
    }
    held.retain(|it| !Path::new(it).starts_with(data_dir.join("cache")));
    let table = fs::read_to_string(format!("/proc/{}/net/tcp", node.pid())).unwrap();
    let connections: Vec<_> = (table.lines())
        .map(|line| line.split_whitespace().collect::<Vec<_>>())
        .filter(|fields| fields[3] == ESTABLISHED)
        .map(|fields| format!("socket:[{}]", fields[9]))
        .collect();
    if connections.len() <= MOST_IDLE_CONNECTIONS {
        held.retain(|it| !connections.contains(it));
    }
    held
}

fn foreign_threads(process: Pid) -> impl Iterator<Item = String> {
    let own = inode(format!("/proc/{process}/ns/net").as_ref());
    threads(process)
        .filter(move |thread| inode(&thread.join("ns/net")).is_some_and(|it| Some(it) != own))
        .map(|thread| format!("{thread:?} is in another namespace"))
}

/// With those that have ended and were never waited for.
fn children(parent: Pid) -> impl Iterator<Item = Pid> {
    let line = format!("\nPPid:\t{parent}\n");
    entries(Path::new("/proc"))
        .filter(move |it| fs::read_to_string(it.join("status")).is_ok_and(|it| it.contains(&line)))
        .filter_map(|process| process.file_name()?.to_str()?.parse().ok())
        .map(Pid::from_raw)
}

fn threads(process: Pid) -> impl Iterator<Item = PathBuf> {
    entries(format!("/proc/{process}/task").as_ref())
}

fn inode(path: &Path) -> Option<u64> {
    Some(path.metadata().ok()?.ino())
}

fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}
