//! Commands: their output, their surroundings and their ends.

use serde_json::{Value, json};

use crate::harness::{Fleet, Json, Keeper, MIB, Sandbox, noise_bytes, output, wait_until};

/// Starts three sleepers: a child, an orphan, and one in a session of its own that ignores SIGTERM.
const TREE: &str = r#"sleep 1000 & (sleep 1000 &); (setsid sh -c 'trap "" TERM; exec sleep 1000' &)
    until [ "$(pgrep -cx sleep)" = 3 ]; do :; done; echo grown; wait"#;

fn sleepers(sandbox: &Sandbox) -> String {
    sandbox.sh("pgrep -cx sleep || true")
}

fn ending(process: &Value) -> Value {
    json!([
        process["exit_status"],
        process["exit_code"],
        process["signal"]
    ])
}

#[test]
fn large_and_binary_output_arrives_whole() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let sandbox = node.create();
    sandbox.upload_noise("out", 17 * MIB);
    sandbox.upload_noise("err", MIB);
    let (out, err) = (noise_bytes("out", 17 * MIB), noise_bytes("err", MIB));
    let kept = &out[..16 << 20];

    let script = "cat err >&2 & head -c 16M out; wait";
    let ended = sandbox.exec(json!({"command": ["sh", "-c", script]}));
    assert!(ended.decoded("stdout_base64") == kept);
    assert!(ended.decoded("stderr_base64") == err);
    assert_eq!(ended["truncated"], false);

    let ended = sandbox.exec(json!({"command": ["cat", "out"]}));
    assert!(ended.decoded("stdout_base64") == kept);
    assert_eq!(ended["truncated"], true);
    assert_eq!(ended["exit_code"], 0);

    let session = sandbox.command(json!({"command": ["cat", "out"]}));
    let events = session.events(&node.api, None).until("closed");
    assert!(output(&events, "stdout") == out);
}

#[test]
fn a_command_runs_as_whom_where_and_with_what_it_is_told() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let sandbox = node.create_with(json!({"template": "base", "env": {"A": "box", "B": "box"}}));
    let printed =
        |request| String::from_utf8(sandbox.exec(request).decoded("stdout_base64")).unwrap();

    let command = ["sh", "-c", "echo $(whoami) $PWD $HOME $A $B"];
    assert_eq!(
        printed(json!({"command": command})),
        "user /home/user /home/user box box\n"
    );
    assert_eq!(
        printed(json!({"command": command, "user": "root", "cwd": "/etc", "env": {"B": "own"}})),
        "root /etc /root box own\n"
    );
    assert_eq!(
        printed(json!({"command": ["echo", "$A", "*", "a  b"]})),
        "$A * a  b\n"
    );
    // With no input to wait for, a reader ends at once.
    assert_eq!(printed(json!({"command": ["cat"]})), "");
    let on_terminal = json!({"command": ["stty", "size"], "pty": {"cols": 100, "rows": 30}});
    assert_eq!(printed(on_terminal), "30 100\r\n");

    for (command, expected) in [
        (json!(["sh", "-c", "exit 3"]), json!(["exited", 3, null])),
        (
            json!(["sh", "-c", "kill -TERM $$"]),
            json!(["signaled", 143, 15]),
        ),
        (json!(["no-such-program"]), json!(["exited", 127, null])),
    ] {
        assert_eq!(ending(&sandbox.exec(json!({"command": command}))), expected);
    }
    for (field, value) in [("user", "no-such-user"), ("cwd", "/no/such/folder")] {
        let refusal = sandbox.post(":exec", json!({"command": ["true"], field: value}));
        assert_eq!(refusal.json(400)["details"][0]["value"], field);
        assert!(
            refusal
                .error(400, "invalid_request")
                .text("message")
                .contains(value)
        );
    }
}

#[test]
fn a_background_child_outlives_the_call_but_not_a_kill_or_a_timeout() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let sandbox = node.create();
    let process = |id: &str| sandbox.get(&format!("/processes/{id}")).json(200);
    let kill = |id: &str| {
        let reply = sandbox.post(&format!("/processes/{id}:kill"), json!({}));
        assert_eq!(reply.json(200)["ok"], true);
        wait_until("the whole tree to end", || sleepers(&sandbox) == "0");
    };

    // The child keeps the command's pipes open, and writes to them once it is let go.
    let script = "mkfifo gate; (read line < gate; echo late; exec sleep 1000) & echo early";
    let ended = sandbox.exec(json!({"command": ["sh", "-c", script]}));
    assert_eq!(ended.decoded("stdout_base64"), b"early\n");
    sandbox.sh("echo > gate");
    wait_until("the child to go on", || sleepers(&sandbox) == "1");
    kill(ended.text("process_id"));

    let tree = sandbox.spawn(TREE).process_id;
    kill(&tree);
    assert_eq!(ending(&process(&tree)), json!(["signaled", 137, 9]));

    // A signal, unlike a kill, is for the process alone.
    let tree = sandbox.spawn(TREE).process_id;
    sandbox
        .post(&format!("/processes/{tree}:signal"), json!({"signal": 9}))
        .json(200);
    wait_until("the process to end", || process(&tree)["exit_code"] == 137);
    assert_eq!(sleepers(&sandbox), "3");
    kill(&tree);

    // On a busy machine, a short timeout may strike before there is a tree to end.
    let struck_a_tree = ["4s", "16s", "64s"].iter().any(|timeout| {
        let ended = sandbox.exec(json!({"command": ["sh", "-c", TREE], "timeout": timeout}));
        assert_eq!(ended["exit_status"], "timed_out");
        ended.decoded("stdout_base64") == b"grown\n"
    });
    assert!(struck_a_tree);
    wait_until("the whole tree to end", || sleepers(&sandbox) == "0");
    assert!(sandbox.api.list(&sandbox.path("/processes")).is_empty());
}

#[test]
fn the_agent_answers_after_a_workload_exhausts_memory() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let sandbox = node.create();
    let keeper = Keeper::start(&sandbox);

    // With no end of line in sight, `tail` keeps all that it reads.
    let ended = sandbox.exec(json!({"command": ["tail", "/dev/zero"]}));
    assert_eq!(ending(&ended), json!(["signaled", 137, 9]));
    assert!(sandbox.sh("sudo dmesg").contains("oom-kill"));
    keeper.assert_alive_in(&sandbox);
}

#[test]
fn a_fork_bomb_can_be_killed() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let sandbox = node.create();

    // Every shell forks two more, and says so when it cannot.
    let bomb = "bomb() { bomb | bomb & }; bomb; exec sleep 1000";
    let session = sandbox.command(json!({"command": ["bash", "-c", bomb]}));
    session.events(&node.api, None).until("stderr");

    let kill = format!("/processes/{}:kill", session.process_id);
    sandbox.post(&kill, json!({})).json(200);
    wait_until("the bomb to be gone", || {
        sandbox.sh("pgrep -cx bash || true") == "0"
    });
}
