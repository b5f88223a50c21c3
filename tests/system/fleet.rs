//! Three nodes on PostgreSQL and MinIO, each in a network namespace of its own, and what befalls them.
//!
//! Only a node that a test means to lose has a short lease, so that a loaded
//! machine cannot make another one lapse.

mod cost;
mod draining;
mod failover;
mod migration;
mod outages;
mod placement;
mod soak;
mod starting;
mod upgrading;
mod witness;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::harness::{Fleet, Json, Launch, MIB, Node, Reply, Sandbox, failure};
use crate::harness::{vms_under, wait_for, wait_until};

const NODES: &str = "/v1/admin/nodes";
const SHORT_LEASE: Duration = Duration::from_secs(6);

/// Starts `a`, `b` and `c` side by side, each with what `options` adds for its name.
fn start_three(fleet: &Fleet, options: impl Fn(&str, Launch) -> Launch) -> [Node; 3] {
    let launches = ["a", "b", "c"].map(|name| options(name, fleet.node(name)));
    std::thread::scope(|scope| {
        let starting = launches.map(|launch| scope.spawn(|| launch.start()));
        starting.map(|node| node.join().unwrap())
    })
}

fn as_usual(_: &str, launch: Launch) -> Launch {
    launch
}

/// Makes `a` the node that can be lost soon.
fn a_is_mortal(name: &str, launch: Launch) -> Launch {
    match name {
        "a" => mortal(launch),
        _ => launch,
    }
}

fn mortal(launch: Launch) -> Launch {
    launch.flag("lease", format!("{}s", SHORT_LEASE.as_secs()))
}

/// Gives it the memory for so many guests of 512 MiB with their hypervisors, if they are few.
fn room_for(guests: u64, launch: Launch) -> Launch {
    launch.flag("guest-memory", (guests * 850 * MIB).to_string())
}

fn vms_on(fleet: &Fleet, node: &Node) -> Vec<Pid> {
    vms_under(&fleet.data_dir(&node.name))
}

fn lapses(node: &Node) -> u64 {
    let name = "thawbox_lease_lapses_total";
    assert!(node.api.get("/metrics").text().contains(name));
    node.api.metric(name, &[])
}

/// What `asked` says of the node `name`.
#[track_caller]
fn listed(asked: &Node, name: &str) -> Value {
    let mut nodes = asked.api.list(NODES).into_iter();
    nodes.find(|node| node["name"] == name).unwrap()
}

/// Gives the node `name` an order such as `cordon`.
#[track_caller]
fn order(asked: &Node, name: &str, verb: &str) {
    let path = format!("{NODES}/{name}:{verb}");
    asked.api.post(&path, json!({})).json(200);
}

#[track_caller]
fn wait_for_status(asked: &Node, name: &str, status: &str) {
    wait_until(&format!("node {name} to be {status}"), || {
        listed(asked, name)["status"] == status
    });
}

/// Waits for the sandbox to run on another node than `left`, and returns its record.
#[track_caller]
fn wait_to_leave(sandbox: &Sandbox, left: &Node) -> Value {
    wait_for("the sandbox to run elsewhere", || {
        let info = sandbox.info();
        assert_ne!(info["state"], "failed", "{info}");
        (info["state"] == "running" && info["node"] != left.name).then_some(info)
    })
}

/// The code of a lifecycle call that must not work, whether it is refused at once or its operation fails.
#[track_caller]
fn refusal(sandbox: &Sandbox, reply: &Reply) -> String {
    match reply.status {
        202 => failure(sandbox.api.finish(reply)).0,
        status => reply.json(status).text("code").into(),
    }
}

/// How many uploads of packs the bucket has been asked for, held or not.
fn pack_uploads(fleet: &Fleet) -> usize {
    let heads = fleet.proxy().heads();
    let lines = heads.iter().filter_map(|head| head.lines().next());
    let uploads = lines.filter(|line| line.starts_with("put ") && line.contains("/packs/"));
    uploads.count()
}

/// Deletes every sandbox, and checks that the nodes then hold nothing.
#[track_caller]
fn clear_out<'a>(fleet: &Fleet, nodes: impl IntoIterator<Item = &'a Node>) {
    let nodes: Vec<_> = nodes.into_iter().collect();
    let api = &nodes[0].api;
    for sandbox in api.list("/v1/sandboxes") {
        Sandbox::new(api, sandbox.text("id")).delete();
    }
    for node in &nodes {
        wait_until("all memory to be given back", || {
            node.api.metric("thawbox_memory_reserved_bytes", &[]) == 0
        });
    }
    fleet.assert_nothing_leaked(nodes);
}

/// Raises the flag that ends a test's workers, also when the test itself fails.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}
