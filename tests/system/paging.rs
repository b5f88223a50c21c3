//! Every list can be walked a page at a time.

use serde_json::{Value, json};

use crate::harness::{Api, Fleet, Json};

/// Walks a list of three in pages of two. `path` ends where a query parameter may follow.
#[track_caller]
fn walk(api: &Api, path: &str, field: &str) -> Vec<String> {
    let first = api.get(&format!("{path}limit=2")).json(200);
    let cursor = first.text("next_cursor");
    let second = api.get(&format!("{path}limit=2&cursor={cursor}")).json(200);
    assert_eq!(first.items("data").len(), 2);
    assert_eq!(second.get("next_cursor"), Some(&Value::Null));

    let items = [first.items("data"), second.items("data")].concat();
    for limit in [0, 3, 65_535] {
        assert_eq!(api.list(&format!("{path}limit={limit}")), items);
    }
    items.iter().map(|item| item.text(field).into()).collect()
}

#[test]
fn pages_hold_every_item_once_in_the_documented_order() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let sandboxes =
        ["1", "2", "3"].map(|name| node.create_with(json!({"template": "base", "name": name})));
    assert_eq!(walk(&node.api, "/v1/sandboxes?", "name"), ["3", "2", "1"]);

    let sandbox = &sandboxes[0];
    for label in ["1", "2", "3"] {
        sandbox.act_with("checkpoint", json!({"label": label}));
    }
    assert_eq!(walk(&node.api, "/v1/snapshots?", "label"), ["3", "2", "1"]);
    sandboxes[1].act("checkpoint");
    assert_eq!(
        walk(&node.api, &sandbox.path("/snapshots?"), "label"),
        ["3", "2", "1"]
    );

    sandbox.sh("mkdir list; cd list; touch c 'b b' a");
    assert_eq!(
        walk(&node.api, &sandbox.path("/files:list?path=list&"), "name"),
        ["a", "b b", "c"]
    );

    let mut processes = [(); 3].map(|()| sandbox.spawn("echo; exec sleep 1000").process_id);
    processes.sort();
    assert_eq!(
        walk(&node.api, &sandbox.path("/processes?"), "process_id"),
        processes
    );

    // A cursor holds its place when the item that it follows is gone.
    let page = node.api.get("/v1/sandboxes?limit=2").json(200);
    sandboxes[1].delete();
    let rest = node.api.list(&format!(
        "/v1/sandboxes?cursor={}",
        page.text("next_cursor")
    ));
    assert_eq!(rest, [sandbox.info()]);
}
