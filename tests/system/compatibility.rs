//! The 14 operations that a client of SPACE uses, called as it calls them.

use jiff::Timestamp;
use reqwest::Method;
use serde_json::{Value, json};

use crate::harness::{Call, Fleet, Json, Session};

/// Asserts that `value` has at least the fields of `shape`, even those that are null.
///
/// In a shape, `<text>`, `<number>`, `<time>` and an id's prefix like `<op_>` stand for any
/// value of that kind, and `<any>` for any value at all.
#[track_caller]
fn assert_fits(value: &Value, shape: Value) {
    assert!(fits(value, &shape), "{value}\ndoes not fit\n{shape}");
}

fn fits(value: &Value, shape: &Value) -> bool {
    let text = value.as_str();
    match shape {
        Value::Object(fields) => (fields.iter())
            .all(|(name, shape)| value.get(name).is_some_and(|field| fits(field, shape))),
        Value::Array(shapes) => value.as_array().is_some_and(|items| {
            items.len() == shapes.len() && items.iter().zip(shapes).all(|(a, b)| fits(a, b))
        }),
        Value::String(kind) if kind.starts_with('<') => match kind.trim_matches(['<', '>']) {
            "any" => true,
            "text" => text.is_some(),
            "number" => value.is_u64(),
            "time" => text.is_some_and(|text| text.parse::<Timestamp>().is_ok()),
            prefix => (text.and_then(|id| id.strip_prefix(prefix)))
                .is_some_and(|uuid| uuid.parse::<uuid::fmt::Hyphenated>().is_ok()),
        },
        _ => value == shape,
    }
}

#[test]
fn replies_have_the_fields_and_values_that_such_a_client_reads() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    // It uses the longer root, always sends a key, and sends no body where none is needed.
    let call = |method: Method, path: &str, body: Option<Value>| {
        let mut request = node.api.request(method, &format!("/api/v1{path}"));
        if let Some(body) = body {
            request = request.json(&body);
        }
        let reply = request
            .header("idempotency-key", uuid::Uuid::now_v7().to_string())
            .reply();
        assert!(!reply.header("x-request-id").is_empty());
        reply
    };
    let get = |path: &str| call(Method::GET, path, None).json(200);
    let operate = |method, path: &str, body, kind: &str, action: &str| {
        let reply = call(method, path, body);
        let accepted = reply.json(202);
        assert_fits(
            &accepted,
            json!({"operation_id": "<op_>", "sandbox_id": "<sbx_>"}),
        );
        let (operation, id) = (accepted.text("operation_id"), accepted.text("sandbox_id"));
        node.api.finish(&reply);
        assert_fits(
            &get(&format!("/operations/{operation}")),
            json!({
                "id": operation, "kind": kind, "state": "succeeded", "progress_message": "<text>",
                "target_type": "sandbox", "target_id": id,
                "terminal_error_code": null, "terminal_error": null,
                "created_at": "<time>", "started_at": "<time>",
                "completed_at": "<time>", "updated_at": "<time>",
                "result": {
                    "type": "sandbox", "sandbox_id": id, "state": "<text>", "action": action,
                    "controller_response": "<any>",
                },
            }),
        );
        id.to_owned()
    };

    let metadata = json!({"text": "a", "number": -1, "flag": true});
    let request = json!({
        "template": "base:latest", "runtime": "fc", "name": null, "env": {}, "metadata": metadata,
        "resources": {"vcpu": null, "memory_mib": 512, "disk_mib": null},
        "network_policy": null, "auto_lifecycle": null,
    });
    let id = operate(
        Method::POST,
        "/sandboxes",
        Some(request),
        "create_sandbox",
        "start",
    );
    let sandbox = format!("/sandboxes/{id}");
    let shape = |state, ready| {
        json!({
            "id": id, "name": id, "state": state, "failure_code": null, "metadata": metadata,
            "conditions": [
                {"condition_type": "ready", "status": ready, "reason": state, "message": "<text>"},
            ],
            "template": "<text>", "template_digest": "<text>",
            "resources": {"vcpu": 1, "memory_mib": 512, "disk_mib": 4096},
            "created_at": "<time>", "updated_at": "<time>",
        })
    };
    assert_fits(&get(&sandbox), shape("running", "true"));
    assert_fits(
        &get("/sandboxes"),
        json!({"data": [shape("running", "true")], "next_cursor": null}),
    );

    let command = [
        "sh",
        "-c",
        "trap 'printf b >&2' USR1; printf a; while :; do sleep 0.1; done",
    ];
    let request =
        json!({"command": command, "cwd": null, "timeout": null, "pty": null, "stdin": null});
    let handle = call(Method::POST, &format!("{sandbox}/commands"), Some(request)).json(201);
    assert_fits(
        &handle,
        json!({
            "session_id": "<proc_>", "sandbox_id": id, "state": "pending",
            "created_at": "<time>", "updated_at": "<time>", "expires_at": "<any>",
            "attach": {
                "url": "<text>", "events_url": "<text>", "token": "<text>", "expires_at": "<time>",
                "token_transport": ["<text>", "<text>", "<text>"],
            },
        }),
    );
    let session = Session::new(&handle);
    let mut stream = session.events(&node.api, None);
    let mut events = stream.until("stdout");

    let process = format!("{sandbox}/processes/{}", session.process_id);
    let running = json!({
        "process_id": session.process_id, "pid": "<number>", "command": command,
        "cwd": "/home/user", "user": "user", "tag": null,
    });
    assert_fits(
        &get(&format!("{sandbox}/processes")),
        json!({"data": [running], "next_cursor": null}),
    );
    assert_fits(&get(&process), running);

    let signal = Some(json!({"signal": libc::SIGUSR1}));
    assert_fits(
        &call(Method::POST, &format!("{process}:signal"), signal).json(200),
        json!({"ok": true}),
    );
    events.extend(stream.until("stderr"));
    assert_fits(
        &call(Method::POST, &format!("{process}:kill"), None).json(200),
        json!({"ok": true}),
    );
    events.extend(stream);
    assert_fits(
        &events.into_iter().map(|event| event.data).collect(),
        json!([
            {
                "type": "attached", "session_id": handle["session_id"],
                "current_node_id": "a", "route_generation": "<number>",
            },
            {"type": "process_started", "process_id": session.process_id, "pid": "<number>"},
            {"type": "stdout", "seq": 1, "data_base64": "YQ=="},
            {"type": "stderr", "seq": 2, "data_base64": "Yg=="},
            {
                "type": "process_exited", "process_id": session.process_id,
                "exit_code": 137, "status": "signaled",
            },
            {"type": "closed", "reason": "backend_closed"},
        ]),
    );

    for action in ["pause", "suspend", "wake"] {
        let (path, kind) = (format!("{sandbox}:{action}"), format!("{action}_sandbox"));
        operate(Method::POST, &path, None, &kind, action);
        if action == "suspend" {
            assert_fits(&get(&sandbox), shape("suspended", "false"));
            let refusal = session.events_request(&node.api).reply().json(409);
            let error = json!({"code": "not_ready", "message": "<text>", "retryable": "<any>"});
            assert_fits(&refusal, json!({"error": error}));
        }
    }
    operate(Method::DELETE, &sandbox, None, "delete_sandbox", "delete");
    assert_fits(
        &call(Method::GET, &sandbox, None).json(404),
        json!({
            "code": "not_found", "message": "<text>", "request_id": "<text>",
            "retryable": false, "details": "<any>",
        }),
    );
}

#[test]
fn a_template_may_be_named_by_its_digest_and_a_call_may_wait_for_its_operation() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let digest = node.create().info().text("template_digest").to_owned();
    let create = |digest: &str| {
        let request = node
            .api
            .request(Method::POST, "/v1/sandboxes")
            .header("prefer", "wait=200");
        request
            .json(&json!({"template": format!("base@{digest}")}))
            .reply()
    };

    for digest in [&digest, &digest[.."sha256:".len() + 12]] {
        assert_eq!(create(digest).json(202)["operation"]["state"], "succeeded");
    }
    create(&format!("sha256:{}", "0".repeat(64))).error(404, "not_found");
}
