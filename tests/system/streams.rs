//! A command's session: server-sent events, the WebSocket, and the token that opens them.

use reqwest::Method;
use serde_json::json;

use crate::harness::{
    API_KEY, Call, Event, Fleet, Json, MIB, Reply, noise_bytes, output, wait_until,
};

fn kinds(events: &[Event]) -> Vec<&str> {
    events.iter().map(Event::kind).collect()
}

#[test]
fn a_command_starts_at_its_first_attach_and_its_events_replay_from_any_id() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let sandbox = node.create();
    let script = "echo run >> runs; printf out; read go < gate; printf err >&2; exit 4";
    let session = sandbox.command(json!({"command": ["sh", "-c", script]}));
    assert_eq!(sandbox.sh("mkfifo gate; ls"), "gate");

    let mut stream = session.events(&node.api, None);
    let mut events = stream.until("stdout");
    sandbox.sh("echo > gate");
    events.extend(stream);
    let all = [
        "attached",
        "process_started",
        "stdout",
        "stderr",
        "process_exited",
        "closed",
    ];
    assert_eq!(kinds(&events), all);
    let ids: Vec<_> = events.iter().map(|event| event.id).collect();
    assert_eq!(ids, [None, Some(0), Some(1), Some(2), None, None]);
    assert_eq!(events[4].data["exit_code"], 4);

    for (last_id, stdout, stderr) in [(0, "out", "err"), (1, "", "err"), (2, "", "")] {
        let replay: Vec<_> = session.events(&node.api, Some(last_id)).collect();
        assert_eq!(output(&replay, "stdout"), stdout.as_bytes());
        assert_eq!(output(&replay, "stderr"), stderr.as_bytes());
        assert!(kinds(&replay).ends_with(&["process_exited", "closed"]));
    }
    assert_eq!(sandbox.sh("cat runs"), "run");
}

#[test]
fn a_flood_of_output_is_neither_lost_nor_repeated_across_suspends() {
    let fleet = Fleet::new();
    let nodes = [fleet.start("a"), fleet.start("b")];
    let mut sandbox = nodes[0].create();
    sandbox.upload_noise("flood", 40 * MIB);
    let session = sandbox.command(json!({"command": ["cat", "flood"]}));
    let mut heard: Vec<Event> = Vec::new();
    let last_id = |heard: &[Event]| heard.iter().rev().find_map(|event| event.id);

    // The reader lags, so every buffer on the way is full at the suspend. It is
    // always on `b`, which has to forward the first time.
    for _ in 0..2 {
        let mut stream = session.events(&nodes[1].api, last_id(&heard));
        heard.extend(stream.by_ref().take(20));
        sandbox.act("suspend");
        heard.extend(stream);
        assert!(!kinds(&heard).contains(&"process_exited"));
        sandbox = sandbox.wake_on(&nodes[1]);
    }
    heard.extend(session.events(&nodes[0].api, last_id(&heard)));
    assert!(!kinds(&heard).contains(&"resync_required"));
    assert!(output(&heard, "stdout") == noise_bytes("flood", 40 * MIB));
}

#[test]
fn a_reader_that_missed_output_is_told_so() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let sandbox = node.create();
    // Far more than the guest keeps of what was already read.
    let script = "head -c 24M /dev/zero; printf end";
    let ended = sandbox.exec(json!({"command": ["sh", "-c", script]}));

    let session = sandbox.attach(ended.text("process_id"));
    let mut stream = session.events(&node.api, Some(1));
    assert!(output(&stream.until("resync_required"), "stdout").is_empty());
    assert!(output(&stream.until("closed"), "stdout").ends_with(b"end"));
}

#[test]
fn a_websocket_carries_input_signals_and_a_terminal() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let sandbox = node.create();

    let session = sandbox.command(json!({"command": ["sh", "-c", "cat > typed"], "stdin": true}));
    let mut socket = session.socket(&node.api);
    for (seq, piece) in (1..).zip(noise_bytes("typed", 6 * MIB).chunks(1 << 20)) {
        socket.input(seq, piece);
    }
    socket.send(json!({"type": "close_stdin", "seq": 7}));
    let events = socket.until("closed");
    let accepted = events
        .iter()
        .filter(|event| event.kind() == "input_accepted");
    assert!(accepted.map(|event| event.data.number("seq")).eq(1..=6));
    sandbox.assert_noise("typed", 6 * MIB);

    let session = sandbox.command(json!({"command": ["sh"], "pty": {"cols": 80, "rows": 24}}));
    let mut socket = session.socket(&node.api);
    socket.input(1, "stty size\n");
    socket.until_printed("24 80");
    socket.send(json!({"type": "resize", "cols": 132, "rows": 43}));
    socket.input(2, "stty size; sh -c 'echo $((6 * 7)); exec sleep 1000'\n");
    let printed = output(&socket.until_printed("42\r\n"), "stdout");
    assert!(String::from_utf8_lossy(&printed).contains("43 132"));
    socket.input(3, "\x03");
    wait_until("Ctrl-C to end the job", || {
        sandbox.sh("pgrep -cx sleep || true") == "0"
    });
    socket.send(json!({"type": "heartbeat", "seq": 4}));
    assert_eq!(
        socket.until("control_accepted").pop().unwrap().data["seq"],
        4
    );
    socket.send(json!({"type": "signal", "seq": 5, "signal": 9}));
    let exit = socket.until("process_exited").pop().unwrap().data;
    assert_eq!(
        (exit.text("status"), exit.number("exit_code")),
        ("signaled", 137)
    );
}

#[test]
fn a_closed_websocket_leaves_its_process_running_and_resumes_after_a_wake() {
    let fleet = Fleet::new();
    let (a, b) = (fleet.start("a"), fleet.start("b"));
    let sandbox = a.create();
    let session = sandbox.command(json!({"command": ["cat"], "stdin": true}));

    let mut socket = session.socket(&a.api);
    socket.input(1, "one");
    let after = socket.until("stdout").pop().unwrap().data.number("seq");
    socket.send(json!({"type": "close"}));
    assert_eq!(
        socket.until("closed").pop().unwrap().data["reason"],
        "client_closed"
    );

    sandbox.act("suspend");
    sandbox.wake_on(&b);
    let mut socket = session.socket_with(&b.api, &[]).unwrap();
    socket.send(json!({"type": "attach", "token": session.token, "after": after}));
    socket.input(2, "two");
    socket.send(json!({"type": "close_stdin", "seq": 3}));
    assert_eq!(output(&socket.until("closed"), "stdout"), b"two");
}

#[test]
fn an_attach_token_opens_its_own_session_and_nothing_else() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let sandbox = node.create();
    let [own, other] =
        ["own", "other"].map(|name| sandbox.command(json!({"command": ["touch", name]})));
    let events = || node.api.anonymous(Method::GET, &other.events_path);
    let refusal = |reply: Reply, status| reply.json(status)["error"].text("code").to_owned();

    let mut forged = other.token.clone().into_bytes();
    let middle = forged.len() / 2;
    forged[middle] = if forged[middle] == b'A' { b'B' } else { b'A' };
    let forged = String::from_utf8(forged).unwrap();

    assert_eq!(refusal(events().reply(), 401), "unauthorized");
    assert_eq!(
        refusal(events().bearer_auth(&forged).reply(), 401),
        "unauthorized"
    );
    assert_eq!(
        refusal(events().bearer_auth(API_KEY).reply(), 401),
        "unauthorized"
    );
    assert_eq!(
        refusal(events().bearer_auth(&own.token).reply(), 403),
        "forbidden"
    );
    let bad_id = other
        .events_request(&node.api)
        .header("last-event-id", "soon");
    assert_eq!(refusal(bad_id.reply(), 400), "invalid_request");
    let as_key = node
        .api
        .anonymous(Method::GET, &sandbox.path(""))
        .bearer_auth(&own.token);
    as_key.reply().error(401, "unauthorized");

    let in_header = other.socket_with(&node.api, &[("sec-websocket-protocol", &forged)]);
    assert_eq!(in_header.err(), Some(401));
    for first_frame in [
        json!({"type": "attach", "token": own.token}),
        json!({"type": "heartbeat", "seq": 1}),
    ] {
        let mut socket = other.socket_with(&node.api, &[]).unwrap();
        socket.send(first_frame);
        assert_eq!(kinds(&socket.until("closed")), ["error", "closed"]);
    }

    let socket = own.socket_with(&node.api, &[("sec-websocket-protocol", &own.token)]);
    socket.unwrap().until("process_exited");
    assert_eq!(sandbox.sh("ls"), "own");
    assert!(!node.log().contains(&own.token));
}
