//! Stored texts that no row of a fixture shows, or whose exact spelling matters.

use std::str::FromStr;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::likeness::assert_keeps;
use crate::catalog::{
    Action, AuditOutcome, BuildState, DeadlineAction, IdleAction, LogStream, NodeMode, Role,
    Setback, SetbackReason, Shape, SnapshotKind, SnapshotReason, State, StepState, TenantState,
};
use crate::failure::Code;
use crate::keys::Access;
use crate::net::Verdict;
use crate::net::policy::{NetworkCap, NetworkPolicy, Protocol, Reason};
use crate::template::Source;

fn rewritten<T: Serialize + DeserializeOwned>(stored: &str) -> String {
    serde_json::to_string(&serde_json::from_str::<T>(stored).unwrap()).unwrap()
}

#[track_caller]
fn assert_same<T: Serialize + DeserializeOwned>(stored: &str) {
    assert_eq!(rewritten::<T>(stored), stored);
}

#[track_caller]
fn assert_reads<T: Serialize + DeserializeOwned>(stored: &Value) {
    assert_keeps(
        &rewritten::<T>(&stored.to_string()).parse().unwrap(),
        stored,
    );
}

#[track_caller]
fn assert_knows<T: FromStr<Err = String>>(words: &str) {
    for word in words.split_whitespace() {
        word.parse::<T>().unwrap();
    }
}

#[test]
fn every_word_that_version_1_stores_is_known() {
    assert_knows::<State>("creating running paused suspending suspended restoring failed deleted");
    assert_knows::<SetbackReason>(
        "deadline disk_pressure tenant_frozen idle key_revoked migrating node_lost node_stopped
         rolling_back runtime_lost start_failed",
    );
    assert_knows::<IdleAction>("suspend delete");
    assert_knows::<DeadlineAction>("suspend suspend_disk delete");
    assert_knows::<SnapshotKind>("full disk");
    assert_knows::<SnapshotReason>("checkpoint rolling suspend fork migration rollback");
    assert_knows::<TenantState>("active frozen erasing");
    assert_knows::<Role>("member admin operator");
    assert_knows::<NodeMode>("active cordoned draining");
    assert_knows::<BuildState>("building succeeded failed canceled");
    assert_knows::<StepState>("pending running cached succeeded failed");
    assert_knows::<LogStream>("build stdout stderr failure");
    assert_knows::<AuditOutcome>("accepted refused failed abandoned");
    assert_knows::<Code>(
        "invalid_request unauthorized forbidden not_found conflict failed_precondition
         capacity_unavailable rate_limited quota_exceeded idempotency_conflict operation_failed
         service_unavailable internal",
    );
    assert_knows::<Verdict>("allowed denied failed dropped");
    assert_knows::<Protocol>("dns http https tls tcp");
    assert_knows::<Reason>(
        "not_allowed denied_by_rule tenant_cap closed_address closed_port host_mismatch
         unchecked_protocol too_many_connections log_full no_address unreachable bad_certificate
         secret_unavailable unredactable",
    );
}

/// During an upgrade, a node of version 1 would refuse any other field, and with it the sandbox.
#[test]
fn a_policy_that_uses_nothing_new_is_written_with_nothing_new() {
    assert_same::<NetworkPolicy>(concat!(
        r#"{"allow":["example.com",{"to":"example.org"}],"deny":["*"],"#,
        r#""inject":[{"host":"example.com","header":"a","value":"b","scheme":"https"}]}"#,
    ));
    assert_same::<NetworkCap>(r#"{"allow":["*"],"deny":[]}"#);
}

#[test]
fn json_that_queries_compare_as_text_is_spelt_as_in_version_1() {
    // It is part of a pool's key.
    assert_same::<Shape>(r#"{"vcpu":1,"memory_mib":512,"disk_mib":4096}"#);
    assert_same::<Action>(r#"{"type":"freeze"}"#);
    let setback = rewritten::<Setback>(r#"{"reason":"node_lost","message":"","paused":false}"#);
    assert!(setback.starts_with(r#"{"reason":"node_lost""#));
}

#[test]
fn every_source_of_a_build_reads() {
    let uuid = "01900000-0000-7000-8000-000000000000";
    for source in [
        json!({"share": {"digest": "sha256:0", "owner": format!("ten_{uuid}")}}),
        json!({"image": {"name": "registry.example/tool:1"}}),
        json!({"archive": {"digest": "sha256:0", "tag": "tool:1"}}),
        json!({"snapshot": {"id": format!("snap_{uuid}")}}),
    ] {
        assert_reads::<Source>(&source);
    }
}

#[test]
fn the_way_to_a_key_in_kms_reads() {
    assert_reads::<Access>(&json!({
        "provider": "aws_kms", "endpoint": "https://kms.example", "key": "alias/key", "ca_certificate": null,
        "region": "region", "access_key_id": "id", "secret_access_key": "secret", "session_token": "token",
    }));
}
