//! A snapshot goes only where its hypervisor fits, and its disk can boot anywhere.

use serde_json::json;

use crate::harness::{Fleet, Json, failure};

/// SQL for a column of JSON with `prefix` put before the text of `field`.
fn with_prefix(column: &str, field: &str, prefix: &str) -> String {
    format!(r#"replace({column}, '"{field}":"', '"{field}":"{prefix}')"#)
}

fn as_if_older() -> String {
    let older = with_prefix("fingerprint_json", "version", "0.9.");
    format!("UPDATE snapshots SET fingerprint_json = {older}")
}

#[test]
fn a_snapshot_that_fits_nowhere_says_why_and_boots_cold_with_its_files() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let sandbox = node.create();
    sandbox.upload_noise("/dev/shm/in-memory", 8 << 20);
    sandbox.spawn("echo unsynced > note; echo started; exec sleep 1000");
    sandbox
        .post(":wake", json!({"cold_boot": true}))
        .error(409, "failed_precondition");
    let snapshot = sandbox.act("suspend")["snapshot_id"].take();
    fleet.edit_catalog(&as_if_older());

    for reply in [
        sandbox.post(":wake", json!({})),
        sandbox.post(":fork", json!({})),
        node.api
            .post("/v1/sandboxes", json!({"snapshot": snapshot})),
    ] {
        let error = reply.error(409, "failed_precondition");
        for part in ["0.9", "node a", "cold_boot"] {
            assert!(error.text("message").contains(part), "{error}");
        }
    }

    let copy = node.create_with(json!({"snapshot": snapshot, "cold_boot": true}));
    assert_eq!(copy.sh("cat note"), "unsynced");
    copy.delete();

    sandbox.act_with("wake", json!({"cold_boot": true}));
    assert_eq!(
        sandbox.sh("cat note; ls /dev/shm; pgrep sleep || true"),
        "unsynced"
    );
    // Nothing of the old memory may show through in the new guest's snapshots.
    let after = sandbox.act("suspend");
    let image = node.api.get(&format!(
        "/v1/snapshots/{}/images/memory",
        after.text("snapshot_id")
    ));
    let memory = zstd::decode_all(&image.body[..]).unwrap();
    let old = crate::harness::noise_bytes("/dev/shm/in-memory", 8 << 20);
    let old: std::collections::HashSet<_> = old.chunks(4096).map(|page| &page[..32]).collect();
    assert!(!memory.chunks(4096).any(|page| old.contains(&page[..32])));
    sandbox.act("wake");
    assert_eq!(sandbox.sh("cat note"), "unsynced");
}

#[test]
fn a_snapshot_goes_to_a_node_that_fits_unless_another_is_named() {
    let fleet = Fleet::new();
    let (a, b) = (fleet.start("a"), fleet.start("b"));
    // A node says what it has only when it joins, so the catalog now has b on another CPU.
    fleet.edit_catalog(&format!(
        "UPDATE nodes SET fingerprints_json = {} WHERE name = 'b'",
        with_prefix("fingerprints_json", "cpu", "Other")
    ));
    let sandbox = a.create().via(&b);
    sandbox.act("suspend");

    let error = sandbox
        .post(":wake", json!({"node": "b"}))
        .error(409, "failed_precondition");
    for part in ["not Other", "Nodes that fit: a"] {
        assert!(error.text("message").contains(part), "{error}");
    }
    assert_eq!(sandbox.fork(json!({}))[0].info()["node"], "a");
    sandbox.act("wake");
    assert_eq!(sandbox.info()["node"], "a");
}

#[test]
fn a_node_checks_the_fit_itself_when_the_request_could_not() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let sandbox = node.create();
    fleet.edit_catalog_after("INSERT ON snapshots", &as_if_older());
    let (code, error) = failure(sandbox.attempt("fork"));
    assert_eq!(code, "failed_precondition");
    assert!(error.contains("0.9"), "{error}");
    crate::harness::wait_until("the copy to go", || {
        node.api.list("/v1/sandboxes").len() == 1
    });
    assert_eq!(sandbox.sh("echo alive"), "alive");
}
