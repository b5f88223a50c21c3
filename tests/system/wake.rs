//! A sandbox leaves one node and goes on, unchanged, on another.

use std::fs;

use jiff::Timestamp;
use serde_json::json;

use crate::harness::{Event, Fleet, Json, Keeper, MIB, Sandbox, output, vms_under};

/// Counts aloud until it is signalled, and then says how far it came.
const COUNTER: &str = r#"
import signal, time
stop, count = [], 0
signal.signal(signal.SIGUSR1, lambda *_: stop.append(True))
while not stop:
    print(count, flush=True)
    count += 1
    time.sleep(0.05)
print("counted", count)
"#;

#[test]
fn ten_rounds_on_alternating_nodes_keep_files_memory_and_the_stream() {
    let fleet = Fleet::on_s3();
    let nodes = [fleet.start("a"), fleet.start("b")];
    let mut sandbox = nodes[0].create();
    let mut keeper = Keeper::start(&sandbox);
    let mut counter = sandbox.command(json!({"command": ["python3", "-S", "-c", COUNTER]}));
    let mut heard: Vec<Event> = Vec::new();
    let last_id = |heard: &[Event]| heard.iter().rev().find_map(|event| event.id);
    let mut written = Vec::new();

    for round in 0..10 {
        let mut stream = counter.events(&sandbox.api, last_id(&heard));
        heard.extend(stream.until("stdout"));
        // In odd rounds the reader is gone, so that output waits in the guest.
        let stream = (round % 2 == 0).then_some(stream);

        keeper.note(&sandbox, &format!("round-{round}"));
        sandbox.upload_noise(&format!("uploaded-{round}"), MIB + round);
        sandbox.sh(&format!(
            "echo synced-{round} > note-{round}a; sync; echo unsynced-{round} > note-{round}b"
        ));
        written.extend([format!("synced-{round}"), format!("unsynced-{round}")]);

        sandbox.act("suspend");
        if let Some(mut stream) = stream {
            heard.extend(stream.until("closed"));
            let error = &heard[heard.len() - 2];
            assert_eq!(error.kind(), "error");
            assert_eq!(error.data["retryable"], true);
        }
        assert_eq!(vms_under(fleet.dir()), []);

        let (next, name) = [(&nodes[1], "b"), (&nodes[0], "a")][usize::from(round % 2 == 1)];
        sandbox = sandbox.wake_on(next);
        assert_eq!(sandbox.info()["node"], name);
        keeper.assert_alive_in(&sandbox);
        assert_eq!(sandbox.sh("cat note-*"), written.join("\n"));
        if round % 2 == 1 {
            // A token outlives a suspend, but maybe not ten.
            counter = sandbox.attach(&counter.process_id);
        }
    }

    sandbox.drop_caches();
    assert_eq!(sandbox.sh("cat note-*"), written.join("\n"));
    for round in 0..10 {
        sandbox.assert_noise(&format!("uploaded-{round}"), MIB + round);
    }

    let signal = format!("/processes/{}:signal", counter.process_id);
    sandbox
        .post(&signal, json!({"signal": libc::SIGUSR1}))
        .json(200);
    heard.extend(
        counter
            .events(&sandbox.api, last_id(&heard))
            .until("closed"),
    );
    let text = String::from_utf8(output(&heard, "stdout")).unwrap();
    let count = text.lines().count() - 1;
    let numbers: String = (0..count).map(|number| format!("{number}\n")).collect();
    assert_eq!(text, format!("{numbers}counted {count}\n"));
    let starts = heard
        .iter()
        .filter(|event| event.kind() == "process_started");
    assert_eq!(starts.count(), 1);
}

#[test]
fn a_node_with_an_empty_cache_wakes_256_mib_after_fetching_under_24() {
    let fleet = Fleet::on_s3();
    let mut a = fleet.start("a");
    let sandbox = a.create();
    // The guest has no swap, so a tmpfs is memory and nothing else.
    sandbox.sh("sudo mount -t tmpfs -o size=300m,mode=1777 tmpfs /mnt");
    sandbox.upload_noise("/mnt/random", 256 * MIB);
    let saved = sandbox.act("suspend");
    assert!(saved.number("added_bytes") > 256 * MIB, "{saved}");
    assert!(a.stop().success());
    fs::remove_dir_all(fleet.data_dir("a")).unwrap();

    let before = fleet.proxy().downloaded();
    // As a node starts by default, so what it fetches for its warm pool counts too.
    let b = fleet.node("b").without("pool-limit").start();
    let sandbox = sandbox.wake_on(&b);
    assert_eq!(sandbox.sh("echo awake"), "awake");
    let reported = b.api.metric("thawbox_store_fetched_bytes_total", &[]);
    let fetched = fleet.proxy().downloaded() - before;
    println!("fetched up to the first command: {fetched} bytes ({reported} by the node's count)");
    assert!(fetched < 24 * MIB);
    assert!((fetched / 2..=fetched).contains(&reported));

    sandbox.assert_noise("/mnt/random", 256 * MIB);
}

#[test]
fn the_first_command_after_a_wake_or_a_fork_sees_the_right_clock() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let sandbox = node.create();
    assert_right_clock(&sandbox);

    // As good as years of sleep.
    let fall_behind = || sandbox.sh("sudo date --set 2001-01-01");
    for rest in ["suspend", "pause"] {
        fall_behind();
        sandbox.act(rest);
        sandbox.act("wake");
        assert_right_clock(&sandbox);
    }
    fall_behind();
    assert_right_clock(&sandbox.fork(json!({}))[0]);
}

#[track_caller]
fn assert_right_clock(sandbox: &Sandbox) {
    // The time that a guest is given is stale by however long it took to get there.
    const SLACK_SECONDS: i64 = 5;
    let earliest = Timestamp::now().as_second() - SLACK_SECONDS;
    let seen: i64 = sandbox.sh("date +%s").parse().unwrap();
    let latest = Timestamp::now().as_second() + 1;
    assert!(
        (earliest..=latest).contains(&seen),
        "{seen} is not near {latest}"
    );
}
