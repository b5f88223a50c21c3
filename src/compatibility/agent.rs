//! The agent that stays frozen in snapshots, as the messages in `tests/fixtures/agent-1`.
//!
//! Each line there is a message as some released agent reads or sends it. Lines are only ever added.

use std::collections::BTreeSet;
use std::fmt::Debug;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::fixtures;
use super::likeness::assert_keeps;
use crate::guest::Agent;
use crate::guest::protocol::{self, FileAction, Kind, Reply, Request, Unpacking};

fn recorded(name: &str) -> Vec<Value> {
    let lines = std::fs::read_to_string(fixtures().join("agent-1").join(name)).unwrap();
    lines.lines().map(|line| line.parse().unwrap()).collect()
}

/// An agent ignores fields that it does not know, so this build may add some.
fn assert_all_survive<T: Serialize + DeserializeOwned>(name: &str) {
    for message in recorded(name) {
        let read = serde_json::from_str::<T>(&message.to_string());
        let read = read.unwrap_or_else(|error| panic!("{message}: {error}"));
        assert_keeps(&json!(read), &message);
    }
}

#[track_caller]
fn assert_has_every_type<'a, T: DeserializeOwned + Debug>(
    messages: impl Iterator<Item = &'a Value>,
) {
    // Serde's refusal is the only list of an enum's variants.
    let refusal = serde_json::from_value::<T>(json!({"type": ""})).unwrap_err();
    let refusal = refusal.to_string();
    let known: BTreeSet<_> = refusal.split('`').skip(3).step_by(2).collect();
    let recorded = messages.filter_map(|message| message["type"].as_str());
    assert_eq!(known, recorded.collect());
}

#[test]
fn every_request_is_sent_as_a_frozen_agent_reads_it() {
    assert_all_survive::<Request>("requests.jsonl");
}

#[test]
fn every_reply_of_a_frozen_agent_is_understood() {
    assert_all_survive::<Reply>("replies.jsonl");
}

/// A new one is frozen too, by the release that first has it.
#[test]
fn every_type_of_message_is_recorded() {
    let requests = recorded("requests.jsonl");
    assert_has_every_type::<Request>(requests.iter());
    assert_has_every_type::<FileAction>(requests.iter().map(|request| &request["action"]));
    assert_has_every_type::<Unpacking>(requests.iter().map(|request| &request["what"]));
    assert_has_every_type::<Reply>(recorded("replies.jsonl").iter());
}

#[test]
fn addresses_frames_and_limits_are_those_of_a_frozen_agent() {
    let agent = (protocol::GUEST_ADDRESS.octets(), protocol::AGENT_PORT);
    assert_eq!(agent, ([192, 0, 0, 2], 1023));
    let gateway = (protocol::GATEWAY_ADDRESS.octets(), protocol::PREFIX_LENGTH);
    assert_eq!(gateway, ([192, 0, 0, 1], 29));
    for (code, kind) in (0..).zip([Kind::Message, Kind::Data, Kind::Stdout, Kind::Stderr]) {
        let header = [code, 0, 1, 2, 3];
        assert_eq!(protocol::encode_header(kind, 0x01_0203), Some(header));
        assert_eq!(protocol::decode_header(header), Some((kind, 0x01_0203)));
    }
    let sizes = (protocol::MAX_PAYLOAD_BYTES, protocol::CHUNK_BYTES);
    assert_eq!(sizes, (4 << 20, 64 << 10));
    let unused = (protocol::MAX_UNUSED_RANGES, protocol::UNUSED_ALIGNMENT);
    assert_eq!(unused, (32 << 10, 4096));
}

#[tokio::test]
async fn a_hand_over_accepts_an_agent_of_version_1() {
    let (node, mut guest) = tokio::io::duplex(4096);
    // A slow hand-over also sets the clock.
    let replies = b"\0\0\0\0\x1c{\"type\":\"hello\",\"version\":1}\0\0\0\0\x0f{\"type\":\"done\"}";
    guest.write_all(replies).await.unwrap();
    let mut agent = Agent::new(Box::new(node));
    agent.hand_over("sandbox".into(), None).await.unwrap();

    assert_eq!(guest.read_u8().await.unwrap(), 0);
    let mut request = vec![0; guest.read_u32().await.unwrap() as usize];
    guest.read_exact(&mut request).await.unwrap();
    let request = serde_json::from_slice(&request).unwrap();
    assert_keeps(
        &request,
        &json!({"type": "hand_over", "hostname": "sandbox"}),
    );
}
