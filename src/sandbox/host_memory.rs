//! How much memory the machine, or the container that the node runs in, really has, and giving back
//! what the node no longer uses.

use std::fs::read_to_string;
use std::path::Path;
use std::time::Duration;

use crate::units::MIB;

const RETURN_EVERY: Duration = Duration::from_secs(10);

/// What guests may have by default. The node, the kernel and the page cache keep 5%, and at least 1 GiB.
pub fn for_guests() -> u64 {
    let total = total();
    total.saturating_sub((total / 20).max(1024 * MIB))
}

/// What the store's cache in memory has by default, out of what guests leave.
pub fn for_cache() -> u64 {
    total() / 64
}

/// The allocator keeps what each of its arenas held at its peak, as during a large checkpoint.
pub async fn keep_returning() {
    loop {
        tokio::time::sleep(RETURN_EVERY).await;
        // SAFETY: it releases only free memory, under the allocator's own locks.
        let _ = tokio::task::spawn_blocking(|| unsafe { libc::malloc_trim(0) }).await;
    }
}

fn total() -> u64 {
    let total = meminfo("MemTotal:").unwrap_or(0);
    let membership = read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_limit(Path::new("/sys/fs/cgroup"), &membership).map_or(total, |limit| limit.min(total))
}

/// Whether less than 5% could be had without killing something.
pub fn is_short() -> bool {
    available_and_total().is_some_and(|(available, total)| available < total / 20)
}

/// The machine's, whatever the node's cgroup allows.
pub fn available_and_total() -> Option<(u64, u64)> {
    meminfo("MemAvailable:").zip(meminfo("MemTotal:"))
}

fn meminfo(name: &str) -> Option<u64> {
    let text = read_to_string("/proc/meminfo").ok()?;
    let kib = text
        .lines()
        .find_map(|line| line.strip_prefix(name))?
        .split_whitespace()
        .next()?;
    Some(kib.parse::<u64>().ok()? * 1024)
}

/// The tightest limit on our cgroup or any above it, under either version of cgroups.
fn cgroup_limit(mount: &Path, membership: &str) -> Option<u64> {
    let files =
        membership
            .lines()
            .filter_map(|line| match line.split_once(':')?.1.split_once(":/")? {
                ("", group) => Some((mount.into(), group, "memory.max")),
                ("memory", group) => Some((mount.join("memory"), group, "memory.limit_in_bytes")),
                _ => None,
            });
    let limits = files.flat_map(|(root, group, file): (std::path::PathBuf, _, _)| {
        let read = move |group: &Path| {
            read_to_string(root.join(group).join(file))
                .ok()?
                .trim()
                .parse()
                .ok()
        };
        Path::new(group).ancestors().filter_map(read)
    });
    limits.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_above_the_node_counts() {
        let mount = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("pod/memory.max", "4096\n"),
            ("pod/node/memory.max", "max\n"),
            ("memory/old/memory.limit_in_bytes", "8192\n"),
        ] {
            let file = mount.path().join(file);
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, limit).unwrap();
        }
        let limit = |membership| cgroup_limit(mount.path(), membership);
        assert_eq!(limit("0::/pod/node\n"), Some(4096));
        assert_eq!(limit("5:cpu:/pod\n4:memory:/old\n0::/\n"), Some(8192));
        assert_eq!(limit("0::/\n"), None);
    }
}
