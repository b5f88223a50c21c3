//! Damage to the store gives an error that names it, never wrong bytes, and mending undoes it.

use std::fs;
use std::path::PathBuf;

use reqwest::Method;
use serde_json::json;

use crate::harness::{Fleet, Keeper, MIB, Sandbox, failure, noise_bytes, wait_until};

/// A pack, and the bytes that it had.
struct Pack(PathBuf, Vec<u8>);

/// Suspends the sandbox, and returns the packs that this added.
fn suspend(fleet: &Fleet, sandbox: &Sandbox) -> Vec<Pack> {
    let before = fleet.objects();
    sandbox.act("suspend");
    let packs: Vec<_> = (fleet.objects().into_keys())
        .filter(|path| !before.contains_key(path))
        .filter(|path| path.iter().any(|folder| folder == "packs"))
        .map(|path| Pack(path.clone(), fs::read(path).unwrap()))
        .collect();
    assert!(!packs.is_empty());
    packs
}

impl Pack {
    fn flip_bits(&self, offsets: impl IntoIterator<Item = usize>) {
        let mut bytes = self.1.clone();
        offsets.into_iter().for_each(|offset| bytes[offset] ^= 1);
        fs::write(&self.0, bytes).unwrap();
    }

    fn mend(&self) {
        fs::write(&self.0, &self.1).unwrap();
    }
}

#[test]
fn a_damaged_pack_fails_the_wake_by_name_and_a_mended_one_wakes() {
    let fleet = Fleet::new();
    let a = fleet.start("a");
    let sandbox = a.create();
    let keeper = Keeper::start(&sandbox);
    let packs = suspend(&fleet, &sandbox);

    // The test does not know which frames a wake reads, so it hits them all.
    let flip: fn(&Pack) = |pack| pack.flip_bits((256..pack.1.len()).step_by(256));
    let truncate: fn(&Pack) = |pack| fs::write(&pack.0, &pack.1[..256]).unwrap();
    let remove: fn(&Pack) = |pack| fs::remove_file(&pack.0).unwrap();

    // This node has none of the packs in its cache.
    let b = fleet.start("b");
    let sandbox = sandbox.via(&b);
    for (damage, cause) in [
        (flip, "corrupt"),
        (truncate, "truncated"),
        (remove, "missing"),
    ] {
        packs.iter().for_each(damage);
        let (_, error) = failure(b.api.operate(&sandbox.path(":wake"), json!({"node": "b"})));
        assert!(error.contains(cause), "not said to be {cause}: {error}");
        let is_named = |pack: &Pack| error.contains(pack.0.file_stem().unwrap().to_str().unwrap());
        assert!(packs.iter().any(is_named), "no pack is named: {error}");
        assert_eq!(sandbox.condition(), ["suspended", "start_failed"]);
        packs.iter().for_each(Pack::mend);
    }
    sandbox.wake_on(&b);
    keeper.assert_alive_in(&sandbox);
}

#[test]
fn one_flipped_bit_in_a_file_never_reaches_its_reader() {
    let fleet = Fleet::new();
    let a = fleet.start("a");
    let sandbox = a.create();
    sandbox.upload_noise("data", 24 * MIB);
    sandbox.drop_caches();
    let packs = suspend(&fleet, &sandbox);
    // The file dwarfs all else, so it lies in the middle of the largest pack.
    let pack = packs.iter().max_by_key(|pack| pack.1.len()).unwrap();
    pack.flip_bits([pack.1.len() / 2]);

    let b = fleet.start("b");
    let sandbox = sandbox.wake_on(&b);
    let mut received = Vec::new();
    let reply = sandbox.file(Method::GET, "", "data").send();
    let read = reply.and_then(|reply| reply.error_for_status()?.copy_to(&mut received));
    assert!(read.is_err(), "the damaged file was read to its end");
    assert!(noise_bytes("data", 24 * MIB).starts_with(&received));
    wait_until("the cause in the log", || b.log().contains("corrupt"));

    pack.mend();
    let snapshot = &b.api.list(&sandbox.path("/snapshots"))[0];
    let mended = b.create_with(json!({"snapshot": snapshot["id"]}));
    mended.assert_noise("data", 24 * MIB);
}

#[test]
fn a_wrong_or_lost_master_key_stops_the_start_and_the_right_one_wakes() {
    let fleet = Fleet::new();
    let mut node = fleet.start("a");
    let sandbox = node.create();
    let keeper = Keeper::start(&sandbox);
    assert!(node.stop().success());

    let (wrong, lost) = (fleet.dir().join("wrong.key"), fleet.dir().join("lost.key"));
    fs::write(&wrong, "0123456789abcdef".repeat(4)).unwrap();
    for (key_file, cause) in [(&wrong, "wrong master key"), (&lost, "lost.key")] {
        let said = fleet.node("a").flag("master-key-file", key_file).refusal();
        assert!(said.contains(cause), "{said}");
    }
    assert!(!lost.exists(), "a key was made for a store that has one");

    let node = fleet.start("a");
    keeper.assert_alive_in(&sandbox.wake_on(&node));
}
