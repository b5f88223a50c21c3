//! What an operator relies on: keys, the API's description, metrics and logs.

use reqwest::Method;
use serde_json::{Value, json};

use crate::harness::{API_KEY, Api, Call, Fleet, Json, MIB, free_address, wait_until};

/// The method and path of each operation that a node describes.
fn described(document: &Value) -> Vec<(Method, &str)> {
    let paths = document["paths"].as_object().unwrap();
    let operations = paths.iter().flat_map(|(path, item)| {
        let methods = [
            Method::GET,
            Method::PUT,
            Method::POST,
            Method::PATCH,
            Method::DELETE,
        ]
        .into_iter();
        methods
            .filter(|method| item.get(method.as_str().to_lowercase()).is_some())
            .map(|method| (method, path.as_str()))
    });
    operations.collect()
}

/// Puts well-formed ids in the place of a path's parameters.
fn filled(path: &str) -> String {
    let mut parts = path.split(['{', '}']).step_by(2).peekable();
    let mut filled = String::new();
    while let Some(part) = parts.next() {
        filled += part;
        if parts.peek().is_some() {
            filled += &match part.rsplit('/').nth(1) {
                Some("sandboxes") => format!("sbx_{}", uuid::Uuid::now_v7()),
                Some("operations") => format!("op_{}", uuid::Uuid::now_v7()),
                Some("snapshots") => format!("snap_{}", uuid::Uuid::now_v7()),
                Some("images") => "disk".into(),
                _ => format!("proc_{}", uuid::Uuid::now_v7()),
            };
        }
    }
    filled
}

#[test]
fn openapi_describes_the_routes_and_each_of_them_asks_for_a_key() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let anonymous = |path| node.api.anonymous(Method::GET, path).reply();
    let document = anonymous("/openapi.json").json(200);
    assert!(document.text("openapi").starts_with("3."));
    for reference in document.to_string().split(r##""$ref":"#"##).skip(1) {
        let pointer = reference.split('"').next().unwrap();
        assert!(
            document.pointer(pointer).is_some(),
            "{pointer} is not defined"
        );
    }

    for listed in document.to_string().split(r#""enum":["#).skip(1) {
        let words = listed.split(']').next().unwrap();
        assert_eq!(words, words.to_lowercase(), "these are not on the wire");
    }

    let operations = described(&document);
    for ending in [
        "/v1/sandboxes",
        ":pause",
        ":suspend",
        ":wake",
        ":checkpoint",
        ":fork",
        ":exec",
        "/commands",
        "/processes",
        ":attach",
        ":signal",
        ":kill",
        "/events",
        "/files",
        ":stat",
        ":list",
        ":mkdir",
        ":move",
        ":symlink",
        "/v1/snapshots",
        ":rollback",
        ":migrate",
        ":restore",
        "/v1/admin/nodes",
        ":drain",
    ] {
        let is_described = operations.iter().any(|(_, path)| path.ends_with(ending));
        assert!(is_described, "{ending} is not described");
    }

    // A session has a token of its own.
    let keyed = |path: &str| path.starts_with("/v1/") && !path.starts_with("/v1/sessions/");
    let stranger = Api::new(&node.api.url, "a-key-that-the-fleet-lacks");
    for (method, path) in operations.into_iter().filter(|(_, path)| keyed(path)) {
        let path = filled(path);
        node.api
            .anonymous(method.clone(), &path)
            .reply()
            .error(401, "unauthorized");
        stranger
            .request(method, &format!("/api{path}"))
            .reply()
            .error(401, "unauthorized");
    }
    anonymous("/metrics").error(401, "unauthorized");
    for open in ["/healthz", "/readyz"] {
        assert_eq!(anonymous(open).json(200)["node"], "a");
    }
}

#[test]
fn a_key_given_to_one_node_works_on_all_beside_the_others() {
    const SECOND_KEY: &str = "a-second-key-of-the-fleet";
    let fleet = Fleet::new();
    let a = fleet.start("a");
    let b = fleet.node("b").env("THAWBOX_ADMIN_KEY", SECOND_KEY).start();
    b.api.get("/v1/sandboxes").json(200);
    Api::new(&a.api.url, SECOND_KEY)
        .get("/v1/sandboxes")
        .json(200);
}

#[test]
fn metrics_follow_what_the_node_does() {
    let fleet = Fleet::new();
    let private = free_address();
    let node = fleet
        .node("a")
        .flag("metrics-listen", private.to_string())
        .start();
    let metric = |name: &str, labels: &[&str]| node.api.metric(&format!("thawbox_{name}"), labels);
    let by_state = || [r#""running""#, r#""paused""#].map(|state| metric("sandboxes", &[state]));

    let sandbox = node.create();
    sandbox.upload_noise("data", 2 * MIB);
    sandbox.sh("sync");
    assert_eq!(by_state(), [1, 0]);
    // The node measures its disk from time to time, not at each scrape.
    wait_until("the writes to count", || {
        metric("unsaved_bytes", &[]) >= 2 * MIB
    });
    sandbox.act("pause");
    assert_eq!(by_state(), [0, 1]);

    let uploaded = metric("store_uploaded_bytes_total", &[]);
    let added = sandbox.act("suspend").number("added_bytes");
    assert_eq!(metric("store_uploaded_bytes_total", &[]) - uploaded, added);
    assert_eq!(by_state(), [0, 0]);
    wait_until("nothing to be unsaved", || {
        metric("unsaved_bytes", &[]) == 0
    });
    assert_eq!(
        metric("operations_total", &["suspend_sandbox", "succeeded"]),
        1
    );
    assert_eq!(metric("operation_seconds_count", &["suspend_sandbox"]), 1);
    assert_eq!(
        metric("http_requests_total", &["POST", ":exec", r#""200""#]),
        1
    );
    assert_eq!(metric("http_request_seconds_count", &["POST", ":exec"]), 1);

    sandbox.act("wake");
    for name in [
        "store_fetched_bytes_total",
        "store_requests_total",
        "cache_bytes",
        "cache_hits_total",
        "cache_misses_total",
        "disk_free_bytes",
    ] {
        assert!(metric(name, &[]) > 0, "{name}");
    }

    // A label with an id or a stray path in it would grow without bound.
    node.api.get("/v1/stray-path").error(404, "not_found");
    let private = Api::new(&format!("http://{private}"), API_KEY);
    let page = private.anonymous(Method::GET, "/metrics").reply().text();
    assert!(page.contains("thawbox_sandboxes"), "{page}");
    assert!(
        !page.contains("sbx_") && !page.contains("stray-path"),
        "{page}"
    );
    assert_eq!(private.get("/v1/sandboxes").status, 404);
}

#[test]
fn logs_are_json_with_request_and_sandbox_ids_and_no_secrets() {
    let fleet = Fleet::new();
    let (a, b) = (fleet.start("a"), fleet.start("b"));
    let sandbox = a.create_with(json!({"template": "base", "env": {"TOKEN": "a-private-value"}}));

    for (header, request_id, route, request) in [
        (
            "x-request-id",
            "my-exec",
            ":exec",
            json!({"command": ["printenv", "TOKEN"]}),
        ),
        ("x-correlation-id", "my-suspend", ":suspend", json!({})),
    ] {
        let call = b
            .api
            .request(Method::POST, &sandbox.path(route))
            .header(header, request_id);
        let reply = call.header("prefer", "wait=200").json(&request).reply();
        assert_eq!(reply.header("x-request-id"), request_id);
    }

    let [owner, forwarder] = [a, b].map(|mut node| {
        assert!(node.stop().success());
        let log = node.log();
        assert!(
            !log.contains(API_KEY) && !log.contains("a-private-value"),
            "{log}"
        );
        let lines = log
            .lines()
            .map(|line| serde_json::from_str::<Value>(line).expect(line));
        lines
            .map(|mut line| line["span"].take())
            .collect::<Vec<_>>()
    });
    // An operation's id follows it to the node that does the work.
    for (spans, request_id) in [
        (&forwarder, "my-exec"),
        (&forwarder, "my-suspend"),
        (&owner, "my-suspend"),
    ] {
        let has_both =
            |span: &Value| span["request_id"] == request_id && span["sandbox_id"] == sandbox.id;
        assert!(spans.iter().any(has_both), "no line about {request_id}");
    }
}
