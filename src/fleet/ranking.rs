//! Which nodes suit a VM, the best first.
//!
//! A node scores the percentage of its memory that would stay free, and a bonus for each head start.
//! So work gathers where it starts fastest, until that node is fuller than the others by the bonus.

use std::cmp::Reverse;

use crate::catalog::{Load, Node, NodeMode, NodeStatus};
use crate::sandbox::{Need, footprint_mib};

const CACHED_PAGES: u64 = 50;
const WARM_VM: u64 = 30;
/// Its caller will likely come back to the same node, and then needs no tunnel.
const TOOK_THE_REQUEST: u64 = 5;

pub fn fits_in(load: &Load, need: &Need) -> bool {
    load.open && left_mib(load, need).is_some()
}

fn left_mib(load: &Load, need: &Need) -> Option<u64> {
    load.capacity_mib
        .checked_sub(load.reserved_mib + footprint_mib(need.shape, load.extra_mib))
}

/// Those that seem full come last, since they may have room by now.
pub fn rank<'a>(fleet: &'a [Node], need: &Need, here: &str) -> Vec<&'a Node> {
    let is = |node: &Node, name: &Option<String>| name.as_ref() == Some(&node.name);
    let mut suited: Vec<_> = (fleet.iter())
        .filter(|node| node.status == NodeStatus::Up && node.mode == NodeMode::Active)
        .filter(|node| !is(node, &need.leaving))
        .filter(|node| need.saved.as_ref().is_none_or(|saved| node.fits(saved)))
        .collect();
    suited.sort_by_cached_key(|node| {
        let load = &node.load;
        let warm = |(release, shape): &(String, _)| {
            Some(release) == need.release.as_ref() && *shape == need.shape
        };
        let bonuses = [
            (is(node, &need.cached_on), CACHED_PAGES),
            (load.warm.iter().any(warm), WARM_VM),
            (node.name == here, TOOK_THE_REQUEST),
        ];
        let bonus: u64 = bonuses
            .iter()
            .filter(|(earned, _)| *earned)
            .map(|(_, bonus)| bonus)
            .sum();
        let free = 100 * left_mib(load, need).unwrap_or(0) / load.capacity_mib.max(1);
        // Or every node would send its next sandbox to the same one of many equals.
        let lot = *blake3::hash(format!("{} {}", need.sandbox, node.name).as_bytes()).as_bytes();
        Reverse((
            fits_in(load, need),
            !is(node, &need.shunned),
            free + bonus,
            lot,
        ))
    });
    suited
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ids::SandboxId;
    use crate::template::DEFAULT_SHAPE;
    use crate::vmm::Fingerprint;

    fn cpu(name: &str) -> Fingerprint {
        Fingerprint {
            hypervisor: "firecracker".into(),
            version: "1.16.1".into(),
            accelerator: "kvm".into(),
            cpu: name.into(),
        }
    }

    /// The nodes `a`, `b` and `c`, this full in percent.
    fn fleet(fullness: [u64; 3]) -> Vec<Node> {
        let node = |(name, percent): (&str, u64)| Node {
            name: name.into(),
            url: String::new(),
            version: String::new(),
            fingerprints: vec![cpu("one")],
            status: NodeStatus::Up,
            mode: NodeMode::Active,
            load: Load {
                open: true,
                capacity_mib: 100_000,
                reserved_mib: percent * 1000,
                ..Load::default()
            },
            sandboxes: 0,
            last_seen_at: jiff::Timestamp::UNIX_EPOCH,
        };
        ["a", "b", "c"]
            .into_iter()
            .zip(fullness)
            .map(node)
            .collect()
    }

    fn order(fleet: &[Node], change: impl FnOnce(&mut Need)) -> String {
        let mut need = Need::new(SandboxId::generate(), DEFAULT_SHAPE, None);
        change(&mut need);
        rank(fleet, &need, "a")
            .iter()
            .map(|node| &*node.name)
            .collect()
    }

    #[test]
    fn the_emptiest_node_wins_unless_this_one_is_nearly_as_empty() {
        assert_eq!(order(&fleet([50, 30, 10]), |_| ()), "cba");
        assert_eq!(order(&fleet([12, 30, 10]), |_| ()), "acb");
    }

    #[test]
    fn cached_pages_and_a_warm_vm_outweigh_some_fullness_but_not_all() {
        let cached = |need: &mut Need| need.cached_on = Some("b".into());
        assert_eq!(order(&fleet([20, 50, 10]), cached), "bca");
        assert_eq!(order(&fleet([20, 90, 10]), cached), "cab");

        let mut fleet = fleet([20, 30, 10]);
        fleet[1].load.warm = vec![("sha256:1".into(), DEFAULT_SHAPE)];
        assert_eq!(
            order(&fleet, |need| need.release = Some("sha256:1".into())),
            "bca"
        );
        assert_eq!(
            order(&fleet, |need| need.release = Some("sha256:2".into())),
            "cab"
        );
    }

    #[test]
    fn a_node_that_is_full_or_has_just_failed_comes_last() {
        assert_eq!(
            order(&fleet([100, 99, 98]), |need| need.cached_on =
                Some("a".into())),
            "cba"
        );
        assert_eq!(
            order(&fleet([50, 30, 10]), |need| need.shunned = Some("c".into())),
            "bac"
        );
    }

    #[test]
    fn a_node_that_is_late_cordoned_left_or_of_another_cpu_is_never_chosen() {
        let mut fleet = fleet([10, 20, 30]);
        fleet[0].fingerprints = vec![cpu("another")];
        assert_eq!(order(&fleet, |need| need.saved = Some(cpu("one"))), "bc");
        (fleet[1].status, fleet[2].mode) = (NodeStatus::Late, NodeMode::Cordoned);
        assert_eq!(order(&fleet, |_| ()), "a");
        assert_eq!(order(&fleet, |need| need.leaving = Some("a".into())), "");
    }
}
