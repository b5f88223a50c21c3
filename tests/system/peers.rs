//! What nodes say to each other is private, and reaches only the node that it is meant for.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use serde_json::json;

use crate::harness::{Fleet, Json, Node, noise_bytes, output};

/// Passes connections on, and keeps every byte that crosses it.
#[derive(Default)]
struct Relay {
    target: Mutex<Option<SocketAddr>>,
    seen: Mutex<Vec<u8>>,
    callers: Mutex<Vec<TcpStream>>,
}

impl Relay {
    fn start() -> (Arc<Self>, String) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let relay = Arc::new(Self::default());
        let serving = relay.clone();
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let target = *serving.target.lock();
                let Some(Ok(far)) = target.map(TcpStream::connect) else {
                    continue;
                };
                serving.callers.lock().push(near.try_clone().unwrap());
                for ends in [[&near, &far], [&far, &near]] {
                    let [from, to] = ends.map(|end| end.try_clone().unwrap());
                    let relay = serving.clone();
                    thread::spawn(move || relay.copy(from, to));
                }
            }
        });
        (relay, url)
    }

    fn copy(&self, mut from: TcpStream, mut to: TcpStream) {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            self.seen.lock().extend(&buffer[..length]);
            if to.write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Write);
    }

    /// Cuts the connections that are open, without touching the node that they lead to.
    fn cut(&self) {
        for caller in self.callers.lock().drain(..) {
            let _ = caller.shutdown(Shutdown::Both);
        }
    }

    fn lead_to(&self, node: &Node) {
        let address = node.api.url.strip_prefix("http://").unwrap();
        *self.target.lock() = Some(address.parse().unwrap());
    }
}

#[test]
fn a_command_crosses_between_nodes_encrypted_only_to_its_owner_and_past_cuts() {
    let fleet = Fleet::new();
    let (relay, url) = Relay::start();
    let owner = fleet.node("rack_1.a").flag("advertise-url", url).start();
    relay.lead_to(&owner);
    let other = fleet.start("b");
    let sandbox = other.create_with(json!({"template": "base", "node": "rack_1.a"}));

    let script = "yes a-secret-command | tr a-z A-Z | head -n 10000";
    let printed = sandbox.sh(script);
    assert!(printed.starts_with("A-SECRET-COMMAND"));
    let seen = String::from_utf8_lossy(&relay.seen.lock()).into_owned();
    assert!(relay.seen.lock().len() > printed.len());
    assert!(seen.contains("/internal/v1/peer"));
    let encoded = BASE64_STANDARD.encode(&printed[..15]);
    for secret in ["secret-command", "SECRET-COMMAND", &encoded, &sandbox.id] {
        assert!(!seen.contains(secret), "`{secret}` crossed in the clear");
    }

    relay.lead_to(&other);
    let misled = sandbox.post(":exec", json!({"command": ["touch", "ran"]}));
    let error = misled.error(503, "service_unavailable");
    assert!(error.text("message").contains("another node answers"));
    relay.lead_to(&owner);
    assert_eq!(sandbox.sh("ls"), "");

    // Its input is under way, or its answer is, at most of the cuts.
    let cat = sandbox.command(json!({"command": ["cat"], "stdin": true}));
    let mut socket = cat.socket(&other.api);
    let typed = noise_bytes("typed", 2_000_000);
    let mut events = Vec::new();
    for (seq, piece) in (1..).zip(typed.chunks(200_000)) {
        socket.input(seq, piece);
        events.extend(socket.until("stdout"));
        relay.cut();
    }
    socket.send(json!({"type": "close_stdin"}));
    events.extend(socket.until("closed"));
    assert!(events.iter().all(|event| event.kind() != "error"));
    assert!(output(&events, "stdout") == typed);

    other
        .api
        .get("/internal/v1/peer")
        .error(400, "invalid_request");
}
