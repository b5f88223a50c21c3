//! What the collector frees, what it keeps, and when it refuses to run.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::harness::{
    API_KEY, BINARY, Catalog, Fleet, Json, Keeper, MIB, Node, Sandbox, wait_until,
};

/// Overwrites 32 scattered parts of the file `data` in place, 1 MiB in all.
const SCRIBBLE: &str = r#"python3 -S -c '
import os
file = os.open("data", os.O_RDWR)
parts = os.fstat(file).st_size >> 15
for _ in range(32):
    os.pwrite(file, os.urandom(1 << 15), int.from_bytes(os.urandom(2)) % parts << 15)
os.fsync(file)'"#;

#[track_caller]
fn collect(node: &Node) -> Value {
    let report = node
        .api
        .post("/v1/admin/gc", json!({"grace": "0s"}))
        .json(200);
    assert_eq!(report["problems"], json!([]));
    report
}

/// Runs `thawbox admin gc`, which must exit with `code`. Returns its result, or else its complaint.
#[track_caller]
fn admin_gc(node: &Node, options: &str, code: i32) -> String {
    let mut command = Command::new(BINARY);
    command
        .env_clear()
        .args(["admin", "gc"])
        .args(options.split_whitespace());
    command
        .env("THAWBOX_URL", &node.api.url)
        .env("THAWBOX_API_KEY", API_KEY);
    let ended = command.output().unwrap();
    let [result, complaint] =
        [ended.stdout, ended.stderr].map(|text| String::from_utf8(text).unwrap());
    assert_eq!(ended.status.code(), Some(code), "{complaint}");
    if code == 0 { result } else { complaint }
}

#[track_caller]
fn delete_snapshot(node: &Node, saved: &Value) {
    let path = format!("/v1/snapshots/{}", saved.text("snapshot_id"));
    assert_eq!(node.api.delete(&path).status, 204);
}

/// The packs and the roots. Notes come and go by themselves.
fn stored(fleet: &Fleet) -> Vec<(PathBuf, u64)> {
    let notes = fleet.store_dir().join("notes");
    let objects = fleet.objects().into_iter();
    objects
        .filter(|(path, _)| !path.starts_with(&notes))
        .collect()
}

fn empty_the_cache(fleet: &Fleet, node: &Node) {
    for file in fs::read_dir(fleet.data_dir(&node.name).join("cache")).unwrap() {
        fs::remove_file(file.unwrap().path()).unwrap();
    }
}

#[test]
fn the_last_of_fifty_checkpoints_is_left_with_under_one_and_a_half_times_its_data() {
    // Noise, and so less than the snapshot needs however it is stored.
    const DATA: u64 = 32 * MIB;
    let fleet = Fleet::new();
    let node = fleet.start("a");
    collect(&node);
    let template = fleet.objects();
    let added = || -> u64 {
        let objects = fleet.objects().into_iter();
        let new = objects.filter(|(path, _)| !template.contains_key(path));
        new.map(|(_, bytes)| bytes).sum()
    };
    let sandbox = node.create();
    let keeper = Keeper::start(&sandbox);
    sandbox.upload_noise("data", DATA);
    let checkpoint = |_| {
        sandbox.sh(SCRIBBLE);
        sandbox.act("checkpoint")
    };
    let mut checkpoints: Vec<_> = (0..50).map(checkpoint).collect();
    let last = checkpoints.pop().unwrap();
    let data = sandbox.download("data");
    for saved in &checkpoints {
        delete_snapshot(&node, saved);
    }

    let (before, objects) = (added(), stored(&fleet));
    let foreseen = admin_gc(&node, "--dry-run --grace 0s --json", 0);
    let foreseen = serde_json::from_str::<Value>(&foreseen)
        .unwrap()
        .number("freed_bytes");
    assert!(admin_gc(&node, "", 0).ends_with("freed 0 B\n"));
    assert_eq!(
        stored(&fleet),
        objects,
        "a dry run or the grace kept too little"
    );
    let said = admin_gc(&node, "--grace 0s", 0);
    let after = added();
    println!(
        "{said}\n{before} bytes became {after}, for {DATA} of data; foreseen: {foreseen} less"
    );
    assert!(before > 2 * DATA && after < DATA * 3 / 2);
    assert!(foreseen.abs_diff(before - after) < foreseen / 5);
    assert_eq!(collect(&node)["freed_bytes"], 0);
    assert!(node.api.metric("thawbox_gc_deleted_bytes_total", &[]) > before - after);

    empty_the_cache(&fleet, &node);
    sandbox.drop_caches();
    assert!(sandbox.download("data") == data);
    let fork = sandbox.fork(json!({"count": 1})).remove(0);
    fork.act("suspend");
    sandbox.delete();
    delete_snapshot(&node, &last);
    assert!(collect(&node)["roots"].number("count") > 0);
    let other = fleet.start("b");
    let fork = fork.wake_on(&other);
    keeper.assert_alive_in(&fork);
    assert!(fork.download("data") == data);

    fork.delete();
    wait_until("only the template is left", || {
        collect(&other);
        stored(&fleet)
            .iter()
            .all(|(path, _)| template.contains_key(path))
    });
}

/// Copies an object to another name of the same upload, as an attempt that failed leaves one.
fn leave_an_orphan(object: &Path) -> PathBuf {
    let name = object.file_name().unwrap().to_str().unwrap();
    let ordinal = !u32::from_str_radix(&name[32..], 16).unwrap();
    let orphan = object.with_file_name(format!("{}{ordinal:08x}", &name[..32]));
    fs::copy(object, &orphan).unwrap();
    orphan
}

#[test]
fn orphans_and_stale_uploads_go_by_themselves_once_they_are_old_enough() {
    let fleet = Fleet::new();
    let objects = stored(&fleet);
    let smallest = |folder| {
        let inside = objects
            .iter()
            .filter(|(path, _)| path.parent().unwrap().ends_with(folder));
        &inside.min_by_key(|(_, bytes)| bytes).unwrap().0
    };
    let [root, young] = ["roots", "packs"].map(|folder| leave_an_orphan(smallest(folder)));
    let stale = PathBuf::from(format!("{}#1", young.display()));
    let foreign = young.with_file_name("readme");
    for path in [&root, &stale, &foreign] {
        let file = File::options()
            .append(true)
            .create(true)
            .open(path)
            .unwrap();
        file.set_modified(SystemTime::now() - Duration::from_secs(7200))
            .unwrap();
    }
    let node = fleet.node("a").flag("gc-interval", "1s").start();
    let passes = || {
        node.api
            .metric("thawbox_gc_passes_total", &[r#"outcome="done""#])
    };
    wait_until("a pass has run", || passes() > 0);
    let left = || [&root, &stale, &young, &foreign].map(|path| path.exists());
    assert_eq!(left(), [false, false, true, true]);

    assert_eq!(collect(&node)["orphans"]["count"], 1);
    assert_eq!(left(), [false, false, false, true]);
    node.create().sh("true");
    let refusal = node.api.post("/v1/admin/gc", json!({"grace": "soon"}));
    assert!(
        refusal
            .error(400, "invalid_request")
            .to_string()
            .contains("grace")
    );
}

#[test]
fn a_catalog_restored_from_a_backup_stops_the_collector() {
    if !Catalog::sqlite_or_skip() {
        return;
    }
    let fleet = Fleet::new();
    let catalog = fleet.master_key_file().with_file_name("catalog.db");
    let backup = fs::read(&catalog).unwrap();
    let mut node = fleet.start("a");
    node.create().act("suspend");
    assert!(node.stop().success());
    fs::write(&catalog, backup).unwrap();
    for suffix in ["db-wal", "db-shm"] {
        let _ = fs::remove_file(catalog.with_extension(suffix));
    }

    let (objects, node) = (fleet.objects(), fleet.start("a"));
    let refusal = admin_gc(&node, "--grace 0s", 1);
    assert!(refusal.contains("`thawbox admin recover`"), "{refusal}");
    node.api
        .post("/v1/admin/gc", json!({"dry_run": true}))
        .error(409, "failed_precondition");
    assert!(objects.keys().all(|path| path.exists()));
    assert_eq!(node.api.metric("thawbox_gc_catalog_behind", &[]), 1);
    assert!(node.log().contains("behind the bucket"));
}

#[test]
fn passes_with_no_grace_on_two_nodes_fail_no_checkpoint_fork_or_wake() {
    let fleet = Fleet::new();
    let nodes = [fleet.start("a"), fleet.start("b")];
    let work = || {
        let mut sandbox: Sandbox = nodes[0].create();
        let mut keeper = Keeper::start(&sandbox);
        sandbox.upload_noise("data", 2 * MIB);
        for round in 1..=3 {
            for _ in 0..2 {
                sandbox.sh(SCRIBBLE);
                delete_snapshot(&nodes[0], &sandbox.act("checkpoint"));
            }
            keeper.note(&sandbox, &round.to_string());
            let data = sandbox.download("data");
            let fork = sandbox.fork(json!({"count": 1})).remove(0);
            sandbox.delete();
            fork.act("suspend");
            sandbox = fork.wake_on(&nodes[round % 2]);
            sandbox.drop_caches();
            assert!(sandbox.download("data") == data);
        }
        keeper.assert_alive_in(&sandbox);
    };
    let compacted: u64 = thread::scope(|scope| {
        let worker = std::sync::Arc::new(scope.spawn(work));
        let collectors = nodes.each_ref().map(|node| {
            let worker = worker.clone();
            scope.spawn(move || {
                let mut compacted = 0;
                while !worker.is_finished() {
                    compacted += collect(node)["compaction"].number("packs");
                    // Leaves the guests some of the cores.
                    thread::sleep(Duration::from_millis(200));
                }
                compacted
            })
        });
        collectors
            .map(|collector| collector.join().unwrap())
            .iter()
            .sum()
    });
    assert!(compacted > 0);
}
