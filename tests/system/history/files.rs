//! Files as they were, which a throwaway VM reads.

use std::io::Read;
use std::thread;

use reqwest::Method;
use reqwest::blocking::RequestBuilder;
use serde_json::json;

use super::{assert_blames, checkpoint, patch, route};
use crate::harness::{Api, Call, Fleet, Json, MIB, Node, noise_bytes, vms_under, wait_until};

fn earlier(node: &Node, snapshot: &str, verb: &str, path: &str) -> RequestBuilder {
    let route = format!("{}/files{verb}", route(snapshot));
    let request = node.api.request(Method::GET, &route);
    request.query(&[("path", path)])
}

#[track_caller]
fn fetch(node: &Node, snapshot: &str, path: &str) -> Vec<u8> {
    let reply = earlier(node, snapshot, "", path).reply();
    assert_eq!(reply.status, 200, "{}", reply.text());
    reply.body.into()
}

fn reserved(node: &Node) -> u64 {
    node.api.metric("thawbox_memory_reserved_bytes", &[])
}

#[test]
fn a_fork_into_several_finds_its_parents_files_on_the_disk() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let parent = node.create();
    parent.sh("echo unsynced > file");
    let forked = parent.act_with("fork", json!({"count": 2}));
    assert_eq!(
        fetch(&node, forked.text("snapshot_id"), "file"),
        b"unsynced\n"
    );
}

#[test]
fn an_earlier_file_is_fetched_and_restored_while_a_process_keeps_rewriting_it() {
    let fleet = Fleet::new();
    let (a, b) = (fleet.start("a"), fleet.start("b"));
    let sandbox = a.create_with(json!({"template": "base", "node": "a"}));
    sandbox.upload_noise("large", 24 * MIB);
    sandbox.sh("echo mine > /tmp/note; echo 'echo ran' > tool; chmod 4750 tool; mkdir folder");
    sandbox.sh("ln -s tool link; ln -s /proc kernel");
    sandbox.sh("echo '10.0.0.1 db' | sudo tee /etc/hosts");
    let script =
        "i=0; while :; do i=$((i + 1)); echo $i > next; mv next count; echo; sleep 0.1; done";
    let counter = sandbox.spawn(script);
    let count = |bytes: Vec<u8>| {
        String::from_utf8(bytes)
            .unwrap()
            .trim()
            .parse::<u64>()
            .unwrap()
    };
    let least = count(sandbox.download("count"));
    let snapshot = checkpoint(&sandbox, "full");
    let most = count(sandbox.download("count"));
    sandbox.sh("rm tool; echo spoilt > large");
    let (objects, info) = (fleet.objects(), sandbox.info());

    let fetched = thread::scope(|scope| {
        let readers = ["count", "/tmp/note", "/etc/hosts"];
        let readers = readers.map(|path| scope.spawn(|| fetch(&b, &snapshot, path)));
        readers.map(|reader| reader.join().unwrap())
    });
    // A reader that has stalled keeps the VM for the rest of the test.
    let mut stalled = earlier(&b, &snapshot, "", "large").send().unwrap();
    let [then, note, hosts] = fetched;
    assert!((least..=most).contains(&count(then.clone())));
    assert_eq!([&note[..], &hosts], [&b"mine\n"[..], b"10.0.0.1 db\n"]);
    let viewers = vms_under(&fleet.data_dir("b"));
    assert_eq!(viewers.len(), 1);
    assert!((256 * MIB..reserved(&a)).contains(&reserved(&b)));
    wait_until("the count to go on", || {
        count(sandbox.download("count")) > most
    });
    assert_eq!(fetch(&b, &snapshot, "count"), then);
    assert_eq!(b.api.list("/v1/sandboxes"), [info]);

    let listed = earlier(&b, &snapshot, ":list", ".").reply().json(200);
    assert!(
        listed
            .items("data")
            .iter()
            .any(|entry| entry["name"] == "tool")
    );
    let read = |path| earlier(&b, &snapshot, "", path);
    read("absent").reply().error(404, "not_found");
    read("/etc/shadow").reply().error(403, "forbidden");
    let as_root = read("/etc/shadow").query(&[("user", "root")]).reply();
    assert!(as_root.text().starts_with("root:"));
    for path in ["folder", "/dev/shm/held", "../../proc/version"] {
        assert_blames(&read(path).reply(), 400, "path");
    }
    for (verb, path) in [(":list", "kernel"), (":stat", "kernel/version")] {
        assert_blames(&earlier(&b, &snapshot, verb, path).reply(), 400, "path");
    }

    let restore = |mut body: serde_json::Value| {
        body["snapshot"] = json!(snapshot);
        sandbox.via(&b).post("/files:restore", body)
    };
    assert_eq!(restore(json!({"path": "tool"})).json(200)["mode"], "750");
    for (path, to) in [("link", "copy"), ("count", "link")] {
        let refusal = restore(json!({"path": path, "to": to})).error(409, "conflict");
        assert!(refusal.text("message").contains("link to tool"));
    }
    assert_eq!(sandbox.sh("./tool"), "ran");
    restore(json!({"path": "count", "to": "old/count"})).json(200);
    assert_eq!(sandbox.download("old/count"), then);
    restore(json!({"path": "absent", "to": "large"})).error(404, "not_found");
    restore(json!({"path": "tool", "to": "/etc/tool"})).error(403, "forbidden");
    assert_blames(&restore(json!({"path": "tool", "to": "folder"})), 400, "to");
    sandbox.sh("sudo mount -t tmpfs -o size=1m small folder; echo whole > folder/large");
    restore(json!({"path": "large", "to": "folder/large"})).error(409, "failed_precondition");
    assert_eq!(
        sandbox.sh("ls -A folder; cat folder/large large"),
        "large\nwhole\nspoilt"
    );
    restore(json!({"path": "large"})).json(200);
    sandbox.assert_noise("large", 24 * MIB);
    let process = sandbox.get(&format!("/processes/{}", counter.process_id));
    assert_eq!(process.json(200)["state"], "running");

    assert_eq!(vms_under(&fleet.data_dir("b")), viewers);
    let mut start = [0; 4096];
    stalled.read_exact(&mut start).unwrap();
    assert!(start[..] == noise_bytes("large", 4096));
    drop(stalled);
    wait_until("the VM to end", || reserved(&b) == 0);
    assert_eq!(vms_under(&fleet.data_dir("b")), []);
    assert_eq!(fleet.objects(), objects);
}

#[test]
fn a_snapshot_that_was_not_synced_is_read_with_its_memory_and_only_by_its_tenant() {
    const KEY: &str = "the-key-of-another-tenant";
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let sandbox = node.create();
    sandbox.upload("note", "only in the page cache");
    let hosts = sandbox.download("/etc/hosts");
    let forked = sandbox.act("fork");
    let snapshot = forked.text("snapshot_id");
    sandbox.sh("rm note");
    assert_eq!(fetch(&node, snapshot, "note"), b"only in the page cache");
    assert_eq!(fetch(&node, snapshot, "/etc/hosts"), hosts);

    let (id, digest) = (uuid::Uuid::now_v7(), blake3::hash(KEY.as_bytes()));
    fleet.edit_catalog(&format!(
        "INSERT INTO tenants (id, name, key_id, created_at)
             SELECT 'ten_{id}', 'other', key_id, created_at FROM tenants;
         INSERT INTO api_keys (id, tenant_id, digest, role, created_at)
             VALUES ('key_{id}', 'ten_{id}', '{digest}', 'operator', 0)"
    ));
    let stranger = Api::new(&node.api.url, KEY);
    assert!(stranger.list("/v1/snapshots").is_empty());
    for rest in ["/files", "/files:stat", "/files:list"] {
        let reply = stranger.get(&format!("{}{rest}?path=note", route(snapshot)));
        reply.error(404, "not_found");
    }
    patch(&stranger, snapshot, json!({"label": "mine"})).error(404, "not_found");
}

#[test]
fn a_deleted_sandboxs_file_needs_room_to_be_read_and_its_reader_ends_with_the_node() {
    let fleet = Fleet::new();
    // Room for a sandbox, or for the VM that reads, and not for both.
    let mut node = fleet.node("a").flag("guest-memory", "850MiB").start();
    let sandbox = node.create();
    sandbox.upload_noise("large", 24 * MIB);
    let [deleted, snapshot] = [(); 2].map(|()| checkpoint(&sandbox, "disk"));
    assert_eq!(node.api.delete(&route(&deleted)).status, 204);
    let read = |snapshot| earlier(&node, snapshot, "", "large");
    read(&deleted).reply().error(404, "not_found");
    let body = json!({"snapshot": deleted, "path": "large"});
    sandbox.post("/files:restore", body).error(404, "not_found");
    read(&snapshot).reply().error(503, "capacity_unavailable");

    sandbox.delete();
    assert!(fetch(&node, &snapshot, "large") == noise_bytes("large", 24 * MIB));
    let mut stalled = read(&snapshot).send().unwrap();
    assert_eq!(stalled.status(), 200);
    assert!(node.stop().success());
    assert_eq!(vms_under(&fleet.data_dir("a")), []);
    assert!(stalled.read_to_end(&mut Vec::new()).is_err());
}
