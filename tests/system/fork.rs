//! Copies of a sandbox start as it was, and then have lives of their own.

use std::collections::BTreeSet;

use serde_json::json;

use crate::harness::{Fleet, Json, Keeper, output};

#[test]
fn forks_keep_processes_share_no_writes_and_draw_different_randomness() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let parent = node.create_with(json!({
        "template": "base", "env": {"FAMILY": "thaw"}, "metadata": {"run": 7},
    }));
    let mut keeper = Keeper::start(&parent);
    keeper.note(&parent, "before");
    // Leaves the kernel's generator warm, which is when copies would repeat it.
    parent.sh("echo before > file; head -c 16 /dev/urandom > /dev/null");

    let mut family = parent.fork(json!({"count": 3}));
    assert_eq!(family.len(), 3);
    family.push(parent);

    let first_reads = family.iter().map(|each| {
        let ended = each.exec(json!({"command": ["head", "-c", "16", "/dev/urandom"]}));
        ended.decoded("stdout_base64")
    });
    assert_eq!(first_reads.collect::<BTreeSet<_>>().len(), 4);

    let mut keepers = vec![keeper; 4];
    for (each, keeper) in family.iter().zip(&mut keepers) {
        keeper.note(each, &each.id);
        each.sh(&format!("echo {0} >> file; touch {0}; sync", each.id));
    }
    for (each, keeper) in family.iter().zip(&keepers) {
        each.drop_caches();
        keeper.assert_alive_in(each);
        let seen = each.sh("echo $FAMILY; cat file; ls -d sbx_*");
        assert_eq!(seen, format!("thaw\nbefore\n{0}\n{0}", each.id));
        assert_eq!(each.info()["metadata"], json!({"run": 7}));
    }

    // A fork needs nothing of its parent, not even to wake.
    family[3].delete();
    family[0].act("suspend");
    family[0].act("wake");
    keepers[0].assert_alive_in(&family[0]);

    let session = family[1].attach(&keepers[1].process_id);
    let events = session.events(&node.api, None).until("stdout");
    assert!(output(&events, "stdout").starts_with(b"ready"));
}

#[test]
fn a_fork_of_a_busy_writer_has_the_disk_and_the_memory_of_one_moment() {
    // Checks each block against its memory and writes it anew, past the guest's cache.
    const WRITER: &str = r#"
import mmap, os, signal
stop, turn, block = [], 0, mmap.mmap(-1, 1 << 16)
signal.signal(signal.SIGUSR1, lambda *_: stop.append(turn + 64))
file = os.open("blocks", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
fill = lambda turn: turn.to_bytes(8) * (1 << 13)
while not stop or turn < stop[0]:
    offset = turn % 64 << 16
    if turn >= 64:
        os.preadv(file, [block], offset)
        assert block[:] == fill(turn - 64), turn
    block[:] = fill(turn)
    os.pwrite(file, block, offset)
    turn += 1
    if turn == 64:
        print("writing", flush=True)
"#;
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let mut sandbox = node.create();
    let writer = sandbox.spawn(&format!("exec python3 -S -c '{WRITER}'"));

    for _ in 0..3 {
        sandbox.act("checkpoint");
        let child = sandbox.fork(json!({})).remove(0);
        sandbox.delete();
        sandbox = child;
    }

    let signal = format!("/processes/{}:signal", writer.process_id);
    sandbox
        .post(&signal, json!({"signal": libc::SIGUSR1}))
        .json(200);
    let mut stream = sandbox.attach(&writer.process_id).events(&node.api, None);
    let events = stream.until("process_exited");
    assert_eq!(String::from_utf8_lossy(&output(&events, "stderr")), "");
    assert_eq!(events.last().unwrap().data["exit_code"], 0);
}

#[test]
fn a_fork_starts_from_the_snapshot_and_on_the_node_that_it_names() {
    let fleet = Fleet::new();
    let (a, b) = (fleet.start("a"), fleet.start("b"));
    let parent = a.create();
    parent.sh("echo then > file");
    let snapshot = parent.act("checkpoint")["snapshot_id"].take();
    parent.sh("echo now > file");

    let past = &parent.fork(json!({"snapshot": snapshot, "node": "b"}))[0];
    assert_eq!(past.info()["node"], "b");
    assert_eq!(past.sh("cat file"), "then");

    let present = &parent.via(&b).fork(json!({}))[0];
    assert_eq!(present.info()["node"], "a");
    assert_eq!(present.sh("cat file"), "now");

    let foreign = past.post(":fork", json!({"snapshot": snapshot}));
    assert!((400..500).contains(&foreign.status), "{}", foreign.text());
    assert!(foreign.text().contains("snapshot"), "{}", foreign.text());
    parent
        .post(":fork", json!({"node": "nowhere"}))
        .error(404, "not_found");
    assert_eq!(a.api.list("/v1/sandboxes").len(), 3);
}
