//! Any node answers for any sandbox.

use reqwest::Method;
use serde_json::json;

use crate::harness::{Call, Fleet, Json, MIB, output, vms_under};

#[test]
fn commands_streams_and_files_work_through_a_node_that_does_not_run_the_sandbox() {
    let fleet = Fleet::new();
    let (a, b) = (fleet.start("a"), fleet.start("b"));
    let sandbox = a.create().via(&b);
    assert_eq!(sandbox.info()["node"], "a");
    assert_eq!(sandbox.sh("echo far"), "far");

    sandbox.upload_noise("a folder/ä & b?", 3 * MIB);
    sandbox.assert_noise("a folder/ä & b?", 3 * MIB);
    sandbox
        .file(Method::GET, "", "absent")
        .reply()
        .error(404, "not_found");

    // Its first output must come through while it still runs.
    let sleeper = sandbox.spawn("echo started; exec sleep 1000");
    let mut stream = sleeper.events(&b.api, None);
    assert_eq!(stream.until("attached")[0].data["current_node_id"], "a");
    let kill = format!("/processes/{}:kill", sleeper.process_id);
    sandbox.post(&kill, json!({})).json(200);
    assert_eq!(
        stream.until("process_exited").pop().unwrap().data["exit_code"],
        137
    );

    let cat = sandbox.command(json!({"command": ["cat"], "stdin": true}));
    let mut socket = cat.socket_with(&b.api, &[]).unwrap();
    socket.send(json!({"type": "attach", "token": cat.token}));
    socket.input(1, "there and back");
    socket.send(json!({"type": "close_stdin", "seq": 2}));
    assert_eq!(output(&socket.until("closed"), "stdout"), b"there and back");
}

#[test]
fn lifecycle_calls_work_through_any_node_and_place_the_sandbox_as_asked() {
    let fleet = Fleet::new();
    let (a, b) = (fleet.start("a"), fleet.start("b"));
    let sandbox = b.create_with(json!({"template": "base", "node": "a"}));
    let assert_on = |node| {
        assert_eq!(sandbox.info().text("node"), node);
        assert_eq!(vms_under(&fleet.data_dir(node)).len(), 1);
        assert_eq!(vms_under(fleet.dir()).len(), 1);
    };
    assert_on("a");

    // A paused sandbox is in its node's memory, so it wakes there.
    for action in ["checkpoint", "pause", "wake"] {
        sandbox.act(action);
        assert_on("a");
    }

    let suspending = sandbox.post(":suspend", json!({}));
    assert_eq!(a.api.finish(&suspending), b.api.finish(&suspending));
    sandbox
        .post(":wake", json!({"node": "nowhere"}))
        .error(404, "not_found");
    sandbox.via(&a).act_with("wake", json!({"node": "b"}));
    assert_on("b");
    assert_eq!(a.api.list("/v1/sandboxes"), [sandbox.info()]);

    sandbox.via(&a).delete();
    sandbox.get("").error(404, "not_found");
    assert_eq!(vms_under(fleet.dir()), []);
}
