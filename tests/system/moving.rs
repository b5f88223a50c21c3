//! Streams and calls go on while a sandbox moves, and end clearly when its history breaks.

use std::io::{Read, Write};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use reqwest::Method;
use reqwest::blocking::Body;
use serde_json::{Value, json};

use crate::harness::{Call, Event, Fleet, Json, MIB, Sandbox, noise_bytes, output, wait_until};

const COUNTER: &str = r#"
import itertools, os, time
for n in itertools.takewhile(lambda _: not os.path.exists("stop"), itertools.count(1)):
    print(n, flush=True)
    time.sleep(0.02)
"#;

fn counter() -> Value {
    json!({"command": ["python3", "-S", "-c", COUNTER]})
}

fn lines(numbers: impl Iterator<Item = u64>) -> String {
    numbers.map(|n| format!("{n}\n")).collect()
}

#[track_caller]
fn assert_counts(printed: &[u8]) {
    let printed = String::from_utf8_lossy(printed);
    let count = printed.lines().count() as u64;
    assert!(count > 0);
    assert_eq!(printed, lines(1..=count));
}

fn kinds(events: &[Event]) -> Vec<&str> {
    events.iter().map(Event::kind).collect()
}

#[track_caller]
fn assert_unbroken(events: &[Event]) {
    let usual = ["stdout", "input_accepted", "control_accepted"];
    let others: Vec<_> = events
        .iter()
        .filter(|event| !usual.contains(&event.kind()))
        .collect();
    let found: Vec<_> = others.iter().map(|event| event.kind()).collect();
    let once = ["attached", "process_started", "process_exited", "closed"];
    assert_eq!(found, once, "{others:?}");
}

/// The error that ends a stream.
#[track_caller]
fn last_words(stream: impl Iterator<Item = Event>) -> Value {
    let mut events: Vec<_> = stream.collect();
    assert!(kinds(&events).ends_with(&["error", "closed"]), "{events:?}");
    events.swap_remove(events.len() - 2).data
}

#[track_caller]
fn migrate(sandbox: &Sandbox, node: &str) {
    sandbox.act_with("migrate", json!({"node": node}));
    assert_eq!(sandbox.info()["node"], node);
}

/// Ends the other threads of a test, even of one that fails.
struct Finish<'a>(&'a AtomicBool, &'a Sandbox);

impl Drop for Finish<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::SeqCst);
        let stop = json!({"command": ["touch", "stop"]});
        self.1.post(":exec", stop);
    }
}

#[test]
fn streams_input_and_commands_run_through_migrations_with_no_gap_or_repeat() {
    let fleet = Fleet::new();
    let [a, b, c] = ["a", "b", "c"].map(|name| fleet.start(name));
    let sandbox = c.create_with(json!({"template": "base", "node": "a"}));

    let counting = sandbox.command(counter());
    let afar = counting.events(&c.api, None);
    let nearby = sandbox.attach(&counting.process_id).events(&a.api, None);
    let cat = sandbox.command(json!({"command": ["cat"], "stdin": true}));
    let mut echo = cat.socket(&b.api);

    // More than its pipe holds, so that a write is half done at every move.
    sandbox.sh("mkfifo gate");
    let script = "read go < gate; cat > typed";
    let deaf = sandbox.command(json!({"command": ["sh", "-c", script], "stdin": true}));
    let mut deaf = deaf.socket(&c.api);
    for (seq, piece) in (1..).zip(noise_bytes("typed", 300_000).chunks(50_000)) {
        deaf.input(seq, piece);
    }
    deaf.send(json!({"type": "close_stdin", "seq": 7}));

    let script = "trap 'stty size' USR1; echo ready; while :; do read line; done";
    let terminal = json!({"command": ["sh", "-c", script], "pty": {"cols": 80, "rows": 24}});
    let mut terminal = sandbox.command(terminal).socket(&c.api);
    terminal.until_printed("ready");

    let (finished, commands) = (AtomicBool::new(false), AtomicU64::new(0));
    let unfinished = || (1..).take_while(|_| !finished.load(Ordering::SeqCst));
    thread::scope(|scope| {
        let finish = Finish(&finished, &sandbox);
        for stream in [afar, nearby] {
            scope.spawn(|| {
                let events: Vec<_> = stream.collect();
                assert_unbroken(&events);
                assert_counts(&output(&events, "stdout"));
            });
        }
        scope.spawn(|| {
            let ended = sandbox.via(&b).exec(counter());
            assert_eq!(ended["truncated"], false);
            assert_counts(&ended.decoded("stdout_base64"));
        });
        scope.spawn(|| {
            let (mut events, mut typed) = (Vec::new(), 0);
            for seq in unfinished() {
                echo.input(seq, format!("{seq}\n"));
                events.extend(echo.until("input_accepted"));
                assert_eq!(events.last().unwrap().data["seq"], seq);
                typed = seq;
                thread::sleep(Duration::from_millis(10));
            }
            echo.send(json!({"type": "close_stdin"}));
            events.extend(echo.until("closed"));
            assert_unbroken(&events);
            assert!(output(&events, "stdout") == lines(1..=typed).as_bytes());
        });
        let commanding = scope.spawn(|| {
            for n in unfinished() {
                let sandbox = sandbox.via([&a, &b, &c][usize::try_from(n % 3).unwrap()]);
                // One can go on after a move, and the other must be over before it.
                sandbox.sh(&format!("echo {n} >> log"));
                let made = json!({"path": format!("made/{n}")});
                sandbox.post("/files:mkdir", made).json(200);
                commands.store(n, Ordering::SeqCst);
            }
        });

        wait_until("the long command to start", || {
            sandbox.sh("pgrep -cx python3") == "2"
        });
        for (rows, node) in (30..).zip(["b", "a", "b", "a"]) {
            migrate(&sandbox, node);
            terminal.send(json!({"type": "resize", "cols": 100, "rows": rows}));
            terminal.send(json!({"type": "signal", "signal": 10}));
            terminal.until_printed(&format!("{rows} 100"));
            let before = commands.load(Ordering::SeqCst);
            wait_until("another command", || {
                commands.load(Ordering::SeqCst) > before || commanding.is_finished()
            });
        }
        drop(finish);
    });
    let log = lines(1..=commands.into_inner());
    assert_eq!(sandbox.sh("cat log"), log.trim_end());

    sandbox.sh("echo > gate");
    assert_unbroken(&deaf.until("closed"));
    sandbox.assert_noise("typed", 300_000);
}

#[test]
fn a_download_goes_on_after_a_migration_and_a_stalled_upload_fails_whole() {
    // More than the sockets on the way can hold.
    const SIZE: u64 = 24 * MIB;
    let fleet = Fleet::new();
    let (a, _b) = (fleet.start("a"), fleet.start("b"));
    let sandbox = a.create();
    sandbox.upload_noise("steady", SIZE);
    sandbox.sh("truncate -s 100M changing; mkdir in; echo old > in/file");
    let [mut steady, mut changing] =
        ["steady", "changing"].map(|path| sandbox.file(Method::GET, "", path).send().unwrap());
    let mut bytes = vec![0; 1000];
    changing.read_exact(&mut bytes).unwrap();
    steady.read_exact(&mut bytes).unwrap();
    sandbox.sh("printf x | dd of=changing conv=notrunc");

    let (body, mut feed) = std::io::pipe().unwrap();
    let upload = sandbox.file(Method::PUT, "", "in/file");
    let uploading = thread::spawn(|| upload.body(Body::new(body)).reply());
    feed.write_all(&vec![0; 1 << 20]).unwrap();
    wait_until("the upload to begin", || sandbox.sh("ls -A in") != "file");

    migrate(&sandbox, "b");
    steady.read_to_end(&mut bytes).unwrap();
    assert!(bytes == noise_bytes("steady", SIZE));
    assert!(changing.read_to_end(&mut Vec::new()).is_err());

    drop(feed);
    let refusal = uploading.join().unwrap().error(503, "service_unavailable");
    assert_eq!(refusal["retryable"], true);
    assert_eq!(sandbox.sh("ls -A in; cat in/file"), "file\nold");
}

#[test]
fn a_stream_ends_at_a_rollback_or_a_delete_and_an_id_from_the_lost_future_is_told_so() {
    let fleet = Fleet::new();
    let (_a, b) = (fleet.start("a"), fleet.start("b"));
    let sandbox = b.create_with(json!({"template": "base", "node": "a"}));
    let cat = sandbox.command(json!({"command": ["cat"], "stdin": true}));
    let mut socket = cat.socket(&b.api);
    socket.input(1, "kept ");
    socket.until_printed("kept");
    let snapshot = sandbox.act("checkpoint")["snapshot_id"].take();
    socket.input(2, "undone ");
    let last_id = socket.until("stdout").pop().unwrap().data.number("seq");

    thread::scope(|scope| {
        let sleep = json!({"command": ["sleep", "1000"]});
        let sleeping = scope.spawn(|| sandbox.post(":exec", sleep));
        wait_until("the command to start", || {
            sandbox.sh("pgrep -cx sleep || true") == "1"
        });
        sandbox.act_with("rollback", json!({"snapshot": snapshot}));
        sleeping.join().unwrap().error(409, "failed_precondition");
    });
    let error = last_words(socket);
    assert!(error.text("message").contains("rolled back"), "{error}");
    assert_eq!(error["retryable"], false);

    let mut stream = cat.events(&b.api, Some(last_id));
    assert_eq!(
        kinds(&stream.until("resync_required")),
        ["attached", "resync_required"]
    );
    let mut socket = cat.socket(&b.api);
    socket.input(3, "anew");
    assert_eq!(
        output(&socket.until_printed("anew"), "stdout"),
        b"kept anew"
    );
    assert_eq!(output(&stream.until("stdout"), "stdout"), b"anew");

    sandbox.delete();
    assert!(last_words(stream).text("message").contains("deleted"));
}

#[test]
fn an_owner_lets_go_of_a_stream_whose_node_is_frozen_and_the_stream_goes_on_after_a_thaw() {
    let fleet = Fleet::new();
    let (a, b) = (fleet.start("a"), fleet.start("b"));
    let sandbox = a.create();
    let mut stream = sandbox.command(counter()).events(&b.api, None);
    let mut events = stream.until("stdout");

    // The established connections to the agent's port, 1023.
    let script = "grep -cE ':03FF [0-9A-F:]+ 01 ' /proc/net/tcp";
    let links = || sandbox.sh(script).parse::<u32>().unwrap();
    let before = links();
    b.freeze();
    wait_until("the owner to let go", || links() < before);
    b.thaw();
    sandbox.sh("touch stop");
    events.extend(stream);
    assert_unbroken(&events);
    assert_counts(&output(&events, "stdout"));
}

#[test]
fn a_stream_outlasts_a_lapsed_lease_but_ends_once_its_frozen_node_is_written_off() {
    const LEASE: Duration = Duration::from_secs(3);
    let fleet = Fleet::new();
    let lease = format!("{}s", LEASE.as_secs());
    let start = |name| fleet.node(name).flag("lease", &lease).start();
    let a = start("a");
    let sandbox = a.create();
    let cat = sandbox.command(json!({"command": ["cat"], "stdin": true}));
    let mut socket = cat.socket(&a.api);
    socket.input(1, "one ");
    let mut events = socket.until_printed("one");

    // With no other node, nobody writes it off.
    a.freeze();
    socket.input(2, "two ");
    thread::sleep(LEASE + Duration::from_millis(500));
    a.thaw();
    socket.input(3, "three");
    events.extend(socket.until_printed("three"));
    assert_eq!(output(&events, "stdout"), b"one two three");
    assert!(!kinds(&events).contains(&"error"), "{events:?}");

    sandbox.act("checkpoint");
    let b = start("b");
    let mut stream = cat.events(&b.api, None);
    stream.until("stdout");
    a.freeze();
    let error = last_words(stream);
    assert!(error.text("message").contains("lost"), "{error}");
    assert_eq!(error["retryable"], false);
}
