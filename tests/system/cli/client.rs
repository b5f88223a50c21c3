//! Sandboxes and snapshots from the command line, and what it says when it cannot reach them.

use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};

use super::{Run, at, holds, names_in, thawbox};
use crate::harness::{Fleet, MIB, Sandbox, free_address};

#[test]
fn a_sandbox_goes_through_its_life_by_name() {
    let fleet = Fleet::new();
    let (a, _b) = (fleet.start("a"), fleet.start("b"));
    let id = at(
        &a,
        "create --name box --node a -e COLOR=red --metadata team=x=y",
    )
    .prints();
    let sandbox = Sandbox::new(&a.api, &id);
    assert_eq!(sandbox.info()["metadata"], json!({"team": "x=y"}));
    let expect_row = |state: &str, node: &str| {
        let table = at(&a, "ls").prints();
        let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().collect();
        assert_eq!(row[..4], [&id, "box", state, node]);
    };
    expect_row("running", "a");

    assert_eq!(at(&a, "pause box").prints(), "");
    expect_row("paused", "a");
    at(&a, "exec box true").exits(125).complains("paused");
    let saved = at(&a, "suspend box").prints();
    assert_eq!(sandbox.info()["snapshot_id"], saved);
    at(&a, &format!("snapshot rm {saved}")).exits(1);
    at(&a, "wake box --node b").prints();
    expect_row("running", "b");

    let forks = at(&a, "fork box --count 2 --node a").prints();
    assert_eq!(forks.lines().count(), 2);
    for fork in forks.lines() {
        assert_eq!(
            at(&a, &format!("exec {fork} printenv COLOR")).prints(),
            "red"
        );
    }
    let listed: Value = at(&a, "ls --json").prints().parse().unwrap();
    assert_eq!(listed["data"], json!(a.api.list("/v1/sandboxes")));

    let twin = at(&a, "create --name box").prints();
    at(&a, "rm box").exits(1).complains(&id).complains(&twin);
    let everything = format!("rm nobody {}", at(&a, "ls --quiet").prints());
    at(&a, &everything).exits(1).complains("`nobody`");
    assert_eq!(at(&a, "ls --quiet").prints(), "");
}

#[test]
fn a_snapshot_exports_as_sparse_images_and_a_failed_export_leaves_no_file() {
    const TEXT: &str = "a line that no template holds";
    let fleet = Fleet::new();
    let mut node = fleet.start("a");
    let sandbox = node.create();
    sandbox.sh(&format!("echo {TEXT} > note && sync"));
    let before = fleet.objects();
    let id = at(&node, &format!("checkpoint {} --label first", sandbox.id)).prints();
    let table = at(&node, &format!("snapshot ls {}", sandbox.id)).prints();
    let row = table.lines().nth(1).unwrap();
    assert!(row.starts_with(&id) && row.ends_with("first"), "{table}");

    let whole = fleet.dir().join("whole");
    let export = format!("snapshot export {id}");
    at(&node, &export).arg(&whole).prints();
    assert_eq!(names_in(&whole), ["disk.img", "memory.img"]);
    for (name, size) in [("memory.img", 512 * MIB), ("disk.img", 4096 * MIB)] {
        let metadata = fs::metadata(whole.join(name)).unwrap();
        assert_eq!(metadata.len(), size);
        assert!(metadata.blocks() * 512 < size / 2, "{name} is not sparse");
        assert!(holds(&whole.join(name), TEXT), "{name} lacks the file");
    }

    sandbox.delete();
    assert!(node.stop().success());
    let mut added = fleet.objects();
    added.retain(|path, _| !before.contains_key(path));
    let (pack, _) = added.iter().max_by_key(|(_, size)| **size).unwrap();
    fs::remove_file(pack).unwrap();
    let node = fleet.start("b");
    let broken = fleet.dir().join("broken");
    fs::create_dir(&broken).unwrap();
    at(&node, &export).arg(&broken).exits(1).complains(&id);
    assert_eq!(names_in(&broken), [""; 0]);

    at(&node, &format!("snapshot rm {id}")).prints();
    assert_eq!(at(&node, "snapshot ls --quiet").prints(), "");
}

#[test]
fn a_missing_key_a_wrong_key_and_an_absent_node_are_each_explained() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let nowhere = format!("http://{}", free_address());
    let no_key = at(&node, "ls").env_remove("THAWBOX_API_KEY").exits(1);
    no_key.complains("error: THAWBOX_API_KEY is not set");
    let wrong_key = at(&node, "ls").env("THAWBOX_API_KEY", "wrong").exits(1);
    wrong_key.complains("check THAWBOX_API_KEY");
    let absent = at(&node, "ls --url").arg(&nowhere).exits(1);
    absent.complains(&format!("cannot reach a node at {nowhere}"));
    at(&node, "ls").env("http_proxy", &nowhere).exits(0);
    at(&node, "create --template none")
        .exits(1)
        .complains("none");
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = thawbox("completions bash").stdout(writer).output().unwrap();
    assert_eq!((output.status.code(), output.stderr), (Some(141), vec![]));
    assert!(thawbox("completions bash").prints().contains("--no-stdin"));
}
