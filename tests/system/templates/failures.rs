//! Builds that do not succeed, none of which may move a tag.

use nix::sys::signal::Signal;
use reqwest::Method;
use serde_json::json;

use super::{BUILDS, Building, build, create, newest_build, step_states, tags};
use crate::cli::{Run, at};
use crate::harness::{Fleet, Json, free_address, vms_under, wait_until};

const HANG: &str = "echo hanging $((6 * 7)); sleep 999";

#[test]
fn a_failed_build_shows_its_step_its_log_and_what_was_denied_and_leaves_the_tag() {
    let fleet = Fleet::online();
    let node = fleet.start("a");
    let good = build(&node, "app --from base --env STATE=good").built();
    let old_tags = json!({"latest": good["digest"]});

    at(
        &node,
        "admin cap set default --allow *.test --deny capped.test",
    )
    .exits(0);
    let fetch = "for host in site other capped; do curl -fsS http://$host.test; echo; done; exit 3";
    let mut failing = build(&node, "app --from base --allow site.test,capped.test");
    failing.args(["--env", "STATE=bad"]).run_step(fetch);
    let failed = failing.run_step("echo never").exits(1);
    println!("{}", failed.stderr);
    assert_eq!(failed.stdout(), "");
    for words in [
        "hello from site.test",
        "Could not resolve host: other.test",
        "--allow other.test",
        "beyond what the operator allows",
        "error: step 2 (run for host in",
        "exited with 3",
    ] {
        failed.complains(words);
    }
    assert!(!failed.stderr.contains("--allow capped.test"));
    assert_eq!(failed.stderr.matches("exited with 3").count(), 1);
    let record = fleet.internet().record();
    assert!(!record.was_looked_up("other.test") && !record.was_looked_up("capped.test"));

    let ended = newest_build(&node.api);
    assert_eq!(ended["error"]["step"], 2);
    assert_eq!(step_states(&ended)[2..], ["failed", "pending", "pending"]);
    let id = ended.text("id");
    let log = at(&node, &format!("template log {id}")).prints();
    assert!(log.contains("  hello from site.test"), "{log}");
    let followed = at(&node, &format!("template log --follow {id}")).exits(1);
    followed.complains("exited with 3");
    let events = format!("{BUILDS}/{id}/events");
    let events = node.api.request(Method::GET, &events).send().unwrap();
    let events = events.text().unwrap();
    assert!(events.contains("hello from site.test") && events.contains("event: end"));

    let mut running = build(&node, "app --from base").run_step(HANG).start();
    running.until("hanging 42").signal(Signal::SIGINT);
    running.exits(130).complains("canceled bld_");
    assert_eq!(newest_build(&node.api)["state"], "canceled");
    wait_until("the build's VM to end", || {
        vms_under(fleet.dir()).is_empty()
    });

    let listed = at(&node, "template builds app").prints();
    let states = listed
        .lines()
        .map(|row| row.split_whitespace().nth(3).unwrap());
    assert!(
        states.eq(["STATE", "canceled", "failed", "succeeded"]),
        "{listed}"
    );
    assert_eq!(tags(&node.api, "app"), old_tags);
    assert_eq!(create(&node, "app").sh("echo $STATE"), "good");
}

#[test]
fn a_start_that_fails_a_check_that_never_passes_and_a_slow_step_each_say_so() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let from_base = |flags: &str| build(&node, &format!("app --from base {flags}"));
    let mut never_ready = from_base("--ready-timeout 5s --start");
    never_ready.args(["echo serving $((6 * 7)); sleep 999", "--ready"]);
    let failed = never_ready.arg("echo not yet $((6 * 7)); false").exits(1);
    println!("{}", failed.stderr);
    for words in ["serving 42", "not yet 42", "ready check", "5s"] {
        failed.complains(words);
    }

    let mut crashing = from_base("--ready false --start");
    let failed = crashing.arg("echo broken $((6 * 7)) >&2; exit 9").exits(1);
    failed.complains("broken 42").complains("exited with 9");

    let failed = from_base("--timeout 5s").run_step(HANG).exits(1);
    failed.complains("5s");
    node.api.get("/v1/templates/app").error(404, "not_found");
    wait_until("the VMs to end", || vms_under(fleet.dir()).is_empty());
}

#[test]
fn a_log_outlasts_the_node_that_shows_it_and_a_build_fails_with_the_node_that_runs_it() {
    let fleet = Fleet::new();
    let mut a = fleet.node("a").flag("lease", "6s").start();
    let address = free_address().to_string();
    let start_b = || fleet.node("b").flag("listen", &address).start();

    let mut detached = build(&a, "app --from base --detach");
    let count = "for n in $(seq 999); do echo line $n.; sleep 0.2; done";
    let id = detached.run_step(count).prints();
    let mut b = start_b();

    let mut following = at(&b, &format!("template log --follow {id}")).start();
    following.until("line 2.");
    b.end(Signal::SIGKILL);
    following.until("trying again");
    let b = start_b();
    let log = b.api.list(&format!("{BUILDS}/{id}/log?limit=1000"));
    following.until(&format!("line {}.", log.len() + 3));

    a.end(Signal::SIGKILL);
    let failed = following.exits(1);
    println!("{}", failed.stderr);
    failed.complains("node");
    let printed = failed.stdout();
    let counted = printed.lines().filter(|line| line.starts_with("  line "));
    for (line, number) in counted.zip(1..) {
        assert_eq!(line, format!("  line {number}."));
    }
    assert_eq!(newest_build(&b.api)["state"], "failed");

    // A build can be canceled through any node.
    let c = fleet.start("c");
    let mut running = build(&b, "app --from base").run_step(HANG).start();
    running.until("hanging 42");
    let id = newest_build(&c.api).text("id").to_owned();
    at(&c, &format!("template cancel {id}")).exits(0);
    running.exits(1).complains("canceled");
    b.api.get("/v1/templates/app").error(404, "not_found");
}
