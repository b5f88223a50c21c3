//! Tells whether a guest's vCPUs could stop now.
//!
//! One that waits for a page from the bucket cannot, and Firecracker never recovers
//! from a pause that it gave up on. So it is asked only when none is stuck.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use nix::unistd::Pid;

/// Returns once each vCPU has been seen outside the wait that it was first found in.
pub async fn unstuck(firecracker: Pid) {
    let mut stuck = waiting(firecracker);
    let mut interval = Duration::from_millis(1);
    while !stuck.is_empty() {
        tokio::time::sleep(interval).await;
        interval = Duration::from_millis(100).min(interval * 2);
        let now = waiting(firecracker);
        stuck.retain(|thread, wait| now.get(thread) == Some(wait));
    }
}

fn waiting(firecracker: Pid) -> HashMap<PathBuf, u64> {
    let threads = fs::read_dir(format!("/proc/{firecracker}/task"))
        .into_iter()
        .flatten();
    let waits = threads.flatten().filter_map(|thread| {
        let status = fs::read_to_string(thread.path().join("status")).ok()?;
        Some((thread.path(), wait_number(&status)?))
    });
    waits.collect()
}

/// If this is a vCPU in a wait that no signal ends, how many waits it has begun.
fn wait_number(status: &str) -> Option<u64> {
    let field = |name| {
        status
            .lines()
            .find_map(|line| line.strip_prefix(name))
            .map(str::trim)
    };
    let waits = field("Name:")?.starts_with("fc_vcpu") && field("State:")?.starts_with('D');
    field("voluntary_ctxt_switches:")?
        .parse()
        .ok()
        .filter(|_| waits)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_vcpu_that_waits_for_io_counts() {
        let of = |name, state| {
            wait_number(&format!(
                "Name:\t{name}\nState:\t{state}\nvoluntary_ctxt_switches:\t7\n"
            ))
        };
        assert_eq!(of("fc_vcpu 1", "D (disk sleep)"), Some(7));
        assert_eq!(of("fc_vcpu 1", "S (sleeping)"), None);
        assert_eq!(of("firecracker", "D (disk sleep)"), None);
    }
}
