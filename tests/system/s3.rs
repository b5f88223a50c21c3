//! The bucket: both ways to address it, and what happens while it is away or throttles.

use std::thread;
use std::time::Duration;

use serde_json::json;

use crate::harness::{Fleet, Json, Keeper, Link, MIB, failure, wait_until};

#[test]
fn both_addressing_styles_reach_one_bucket_with_plain_bodies() {
    let fleet = Fleet::on_s3();
    let (by_path, by_host) = (fleet.start("a"), fleet.virtual_hosted_node("b").start());
    let sandbox = by_path.create();
    sandbox.upload_noise("by-path", 8 * MIB);
    sandbox.act("suspend");
    let sandbox = sandbox.wake_on(&by_host);
    sandbox.upload_noise("by-host", 8 * MIB);
    sandbox.act("suspend");
    let sandbox = sandbox.wake_on(&by_path);
    sandbox.assert_noise("by-path", 8 * MIB);
    sandbox.assert_noise("by-host", 8 * MIB);

    let heads = fleet.proxy().heads();
    for method in ["get", "put"] {
        for (path, host) in [
            ("/sessions/fleet/", "127.0.0.1"),
            ("/fleet/", "sessions.minio.test"),
        ] {
            let (line, host) = (format!("{method} {path}"), format!("\nhost: {host}:"));
            let seen = |head: &String| head.starts_with(&line) && head.contains(&host);
            assert!(heads.iter().any(seen), "no `{line}` with `{host}`");
        }
    }
    for head in heads {
        assert!(
            !head.contains("chunked") && !head.contains("streaming-"),
            "{head}"
        );
    }
}

#[test]
fn a_suspend_without_the_bucket_leaves_the_sandbox_whole_and_a_later_one_works() {
    let fleet = Fleet::on_s3();
    let (a, b) = (fleet.start("a"), fleet.start("b"));
    let sandbox = a.create();
    let mut keeper = Keeper::start(&sandbox);
    keeper.note(&sandbox, "before");
    sandbox.upload_noise("before", 4 * MIB);
    sandbox.sh("sync");

    fleet.proxy().set(Link::Down);
    let (code, error) = failure(sandbox.attempt("suspend"));
    assert_eq!(code, "service_unavailable", "{error}");
    assert_eq!(sandbox.info().text("state"), "running");
    assert!(a.api.list(&sandbox.path("/snapshots")).is_empty());
    assert!(a.api.metric("thawbox_store_request_errors_total", &[]) > 0);

    fleet.proxy().set(Link::Up);
    keeper.note(&sandbox, "after");
    sandbox.upload_noise("after", MIB);
    sandbox.act("suspend");

    // The later snapshot must also hold what the failed one had captured.
    let sandbox = sandbox.wake_on(&b);
    keeper.assert_alive_in(&sandbox);
    sandbox.drop_caches();
    sandbox.assert_noise("before", 4 * MIB);
    sandbox.assert_noise("after", MIB);
}

#[test]
fn a_guest_waits_for_a_page_while_the_bucket_is_away_or_refuses_the_node() {
    let fleet = Fleet::on_s3();
    let (a, b) = (fleet.start("a"), fleet.start("b"));
    let sandbox = a.create();
    sandbox.upload_noise("data", 16 * MIB);
    sandbox.drop_caches();
    sandbox.act("suspend");
    let sandbox = sandbox.wake_on(&b);

    fleet.proxy().set(Link::Down);
    thread::scope(|scope| {
        let reader = scope.spawn(|| sandbox.assert_noise("data", 16 * MIB));
        wait_until("the node to give up a request and try again", || {
            b.api.metric("thawbox_store_request_errors_total", &[]) >= 2
        });
        fleet.proxy().set(Link::Denying);
        let errors = || b.api.metric("thawbox_store_request_errors_total", &[]);
        let before = errors();
        wait_until("the bucket to refuse again and again", || {
            errors() >= before + 8 || reader.is_finished()
        });
        assert!(!reader.is_finished());
        fleet.proxy().set(Link::Up);
    });
    assert!(!sandbox.sh("sudo dmesg").contains("I/O error"));
}

#[test]
fn a_suspend_and_a_wake_ride_out_a_bucket_that_throttles() {
    let fleet = Fleet::on_s3();
    let (a, b) = (fleet.start("a"), fleet.start("b"));
    let sandbox = a.create();
    sandbox.upload_noise("data", 4 * MIB);
    sandbox.drop_caches();

    fleet.proxy().set(Link::Throttling);
    thread::scope(|scope| {
        let suspend = scope.spawn(|| sandbox.act("suspend"));
        wait_until("the first refusal", || fleet.proxy().hindered() > 0);
        // Twice as long as a silent bucket is given.
        thread::sleep(Duration::from_secs(20));
        assert!(!suspend.is_finished());
        let refused = fleet.proxy().hindered();
        assert!(refused < 200, "no backoff: {refused} requests");
        assert_eq!(a.api.metric("thawbox_store_request_limit", &[]), 4);
        fleet.proxy().set(Link::ThrottlingHalf);
    });
    let sandbox = sandbox.wake_on(&b);
    sandbox.assert_noise("data", 4 * MIB);
    for node in [&a, &b] {
        assert!(node.api.metric("thawbox_store_throttled_total", &[]) > 0);
        let errors = node.api.metric("thawbox_store_request_errors_total", &[]);
        assert_eq!(errors, 0);
    }
}

#[test]
fn the_collector_sees_past_a_page_of_foreign_objects_and_leaves_young_uploads_alone() {
    let fleet = Fleet::on_s3();
    let file = fleet.dir().join("file");
    std::fs::write(&file, "x").unwrap();
    // A page of a listing has 1,000, and these sort first.
    let foreign = (0..1000).map(|n| format!("packs/!{n}"));
    let ours = [
        format!("packs/{}", "a".repeat(40)),
        format!("probe-{}", "b".repeat(32)),
    ];
    let names = foreign.chain(ours).map(|name| (name.into(), file.clone()));
    fleet.minio().upload(names);
    fleet
        .minio()
        .abandon_upload(&format!("packs/{}", "c".repeat(40)));

    let a = fleet.start("a");
    for orphans in [1, 0] {
        let report = a
            .api
            .post("/v1/admin/gc", json!({ "grace": "0s" }))
            .json(200);
        assert_eq!(report["orphans"]["count"], orphans, "{report}");
        assert_eq!(report["stale_uploads"]["count"], 0, "{report}");
    }
}
