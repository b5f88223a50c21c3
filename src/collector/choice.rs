//! Which packs are worth rewriting.
//!
//! Nothing is rewritten until a fifth of the bytes are waste, and then enough that it takes a while
//! to get there again. So a tenant's packs hold at most about 1.25 times what its snapshots need.

use crate::store::{PackId, PackUsage};
use crate::units::MIB;

/// What one more object costs, in requests and in the roots that list it, as if it were bytes.
const OBJECT_COST: u64 = 32 << 10;

const TINY_PACK: u64 = 256 << 10;
const SWARM: usize = 32;

/// These bound the memory of one rewrite: it remembers each item that it moves, and holds runs.
const MOST_LIVE_BYTES: u64 = 2048 * MIB;
const MOST_RUN_BYTES: u64 = 128 * MIB;
/// This bounds the transaction that commits it.
const MOST_ROOTS: u64 = 2000;

#[derive(Debug, Default, PartialEq)]
pub struct Choice {
    pub packs: Vec<PackId>,
    pub bytes: u64,
    /// About what the new packs and roots will take.
    pub live_bytes: u64,
    pub root_bytes: u64,
    /// Whether it stopped at the bounds of one rewrite.
    pub cut_short: bool,
    /// Whether the waste stays too high until some packs are old enough.
    pub too_soon: bool,
}

/// `roots_needing` says how many roots need any of some packs, and their bytes. An `eager`
/// choice is for an operator, who wants room: a replacement then costs only its bytes.
pub fn choose(
    usage: &[PackUsage],
    eager: bool,
    old_enough: impl Fn(PackId) -> bool,
    roots_needing: impl Fn(&[PackId]) -> (u64, u64),
) -> Choice {
    let waste_of = |pack: &PackUsage| pack.bytes - pack.live_bytes;
    let live: u64 = usage.iter().map(|pack| pack.live_bytes).sum();
    let mut waste: u64 = usage.iter().map(waste_of).sum();
    let mut rest: Vec<_> = usage.iter().filter(|pack| old_enough(pack.pack)).collect();
    let too_soon = waste - rest.iter().copied().map(waste_of).sum::<u64>() > live / 4;
    // The sparsest last.
    rest.sort_by_key(|pack| u128::from(waste_of(pack)) * 1000 / u128::from(pack.bytes.max(1)));

    let mut sparse = Vec::new();
    let wasteful = waste > live / 4;
    // A pack that is nearly full costs more to move than it frees.
    while let Some(pack) =
        rest.pop_if(|pack| wasteful && waste > live / 10 && waste_of(pack) > pack.live_bytes / 10)
    {
        waste -= waste_of(pack);
        sparse.push(pack);
    }
    // A hot run gets a pack of its own again, so merging does nothing for it.
    rest.retain(|pack| pack.bytes < TINY_PACK && pack.run_bytes == 0);
    let with_swarm = (rest.len() >= SWARM).then(|| [sparse.clone(), rest].concat());

    let mut options = with_swarm.into_iter().chain([sparse]);
    let choice = options.find_map(|packs| if_it_pays(&packs, eager, &roots_needing));
    Choice {
        too_soon,
        ..choice.unwrap_or_default()
    }
}

fn if_it_pays(
    wanted: &[&PackUsage],
    eager: bool,
    roots_needing: &impl Fn(&[PackId]) -> (u64, u64),
) -> Option<Choice> {
    let (mut choice, mut run_bytes, mut merged) = (Choice::default(), 0, 0_u64);
    for pack in wanted {
        choice.cut_short = choice.live_bytes >= MOST_LIVE_BYTES || run_bytes >= MOST_RUN_BYTES;
        if choice.cut_short {
            break;
        }
        choice.packs.push(pack.pack);
        choice.bytes += pack.bytes;
        choice.live_bytes += pack.live_bytes;
        run_bytes += pack.run_bytes;
        merged += u64::from(pack.run_bytes == 0);
    }
    let (roots, root_bytes) = roots_needing(&choice.packs);
    if roots > MOST_ROOTS {
        // A pack that so many share costs each of them little, so it stays.
        let mut fewer = wanted[..choice.packs.len()].to_vec();
        fewer.retain(|pack| roots_needing(&[pack.pack]).0 <= MOST_ROOTS);
        if fewer.len() == choice.packs.len() {
            fewer.truncate(fewer.len() / 2);
        }
        let part = if_it_pays(&fewer, eager, roots_needing)?;
        return Some(Choice {
            cut_short: true,
            ..part
        });
    }
    choice.root_bytes = root_bytes;
    let gain = choice.bytes - choice.live_bytes + merged.saturating_sub(1) * OBJECT_COST;
    let requests = if eager { 0 } else { roots * OBJECT_COST };
    (gain > root_bytes + requests).then_some(choice)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Packs of these sizes in KiB, with these percentages live.
    fn packs(sizes: impl IntoIterator<Item = (u64, u64)>) -> Vec<PackUsage> {
        let pack = |(n, (kib, percent)): (usize, (u64, u64))| PackUsage {
            pack: format!("{n:040}").parse().unwrap(),
            bytes: kib << 10,
            live_bytes: (kib << 10) * percent / 100,
            run_bytes: 0,
        };
        sizes.into_iter().enumerate().map(pack).collect()
    }

    fn chosen(usage: &[PackUsage], roots: u64) -> Vec<usize> {
        let choice = choose(usage, false, |_| true, |_| (roots, roots * 20_000));
        let position = |id: &PackId| usage.iter().position(|pack| pack.pack == *id).unwrap();
        choice.packs.iter().map(position).collect()
    }

    #[test]
    fn a_little_waste_is_left_alone_and_more_loses_its_sparsest_packs() {
        assert!(chosen(&packs([(30_000, 95), (4000, 10)]), 1).is_empty());
        let usage = packs([(8000, 50), (30_000, 98), (8000, 10), (4000, 70)]);
        assert_eq!(chosen(&usage, 1), [2, 0]);
    }

    #[test]
    fn a_rewrite_must_free_more_than_its_roots_cost() {
        let usage = packs([(1000, 50)]);
        assert_eq!(chosen(&usage, 5), [0]);
        assert!(chosen(&usage, 15).is_empty());
        let eagerly = |roots| {
            choose(&usage, true, |_| true, |_| (roots, roots * 20_000))
                .packs
                .len()
        };
        assert_eq!([15, 50].map(eagerly), [1, 0]);
    }

    #[test]
    fn a_swarm_is_merged_once_it_outnumbers_its_roots() {
        let usage = packs([(100, 100); 40]);
        assert_eq!(chosen(&usage, 10).len(), 40);
        assert!(chosen(&usage, 40).is_empty());
        assert!(chosen(&usage[..20], 1).is_empty());
    }

    #[test]
    fn a_rewrite_replaces_a_bounded_number_of_roots() {
        let usage = packs([(32 << 10, 10); 9]);
        let roots_of = |pack: &PackId| if *pack == usage[8].pack { 9000 } else { 600 };
        let choice = choose(
            &usage,
            true,
            |_| true,
            |packs| (packs.iter().map(roots_of).sum(), 0),
        );
        assert!(choice.cut_short && !choice.packs.contains(&usage[8].pack));
        assert_eq!(choice.packs.len(), 2);
    }

    #[test]
    fn young_packs_wait_and_a_large_rewrite_goes_in_parts() {
        let usage = packs([(32 << 10, 50); 200]);
        let young = choose(&usage, false, |_| false, |_| (0, 0));
        assert!(young.too_soon && young.packs.is_empty());
        let part = choose(&usage, false, |_| true, |_| (1, 20_000));
        assert!(part.cut_short && !part.too_soon);
        assert_eq!(part.live_bytes, MOST_LIVE_BYTES);
    }
}
