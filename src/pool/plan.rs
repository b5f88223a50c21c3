//! Shares the memory that sandboxes leave free among the pools.

#[derive(Clone, Copy, Debug)]
pub struct Want {
    pub min: u32,
    /// At least `min`.
    pub target: u32,
    pub mib_each: u64,
}

/// How many VMs each pool may hold. Every minimum comes before any demand, and pools take turns.
pub fn allot(wants: &[Want], mut spare_mib: u64, mut spare_vms: u32) -> Vec<u32> {
    let mut allotted = vec![0; wants.len()];
    for goal in [|want: &Want| want.min, |want: &Want| want.target] {
        loop {
            let before = spare_vms;
            for (want, count) in wants.iter().zip(&mut allotted) {
                if *count < goal(want) && spare_vms > 0 && spare_mib >= want.mib_each {
                    *count += 1;
                    spare_vms -= 1;
                    spare_mib -= want.mib_each;
                }
            }
            if spare_vms == before {
                break;
            }
        }
    }
    allotted
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn want() -> impl Strategy<Value = Want> {
        (0..4_u32, 0..6_u32, 1..8_u64).prop_map(|(min, more, mib_each)| Want {
            min,
            target: min + more,
            mib_each,
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn pools_get_all_that_fits_and_minimums_first(
            wants in prop::collection::vec(want(), 0..5),
            spare_mib in 0..80_u64,
            spare_vms in 0..20_u32,
        ) {
            let allotted = allot(&wants, spare_mib, spare_vms);
            let cost = |counts: &[u32]| -> (u64, u32) {
                let mib = wants.iter().zip(counts).map(|(want, count)| want.mib_each * u64::from(*count));
                (mib.sum(), counts.iter().sum())
            };
            let fits = |(mib, vms)| mib <= spare_mib && vms <= spare_vms;
            let (mib, vms) = cost(&allotted);
            prop_assert!(fits((mib, vms)));
            let minimums_fit = fits(cost(&wants.iter().map(|want| want.min).collect::<Vec<_>>()));
            for (want, &count) in wants.iter().zip(&allotted) {
                prop_assert!(count <= want.target);
                prop_assert!(count == want.target || !fits((mib + want.mib_each, vms + 1)));
                prop_assert!(count >= want.min || !minimums_fit);
            }
        }
    }
}
