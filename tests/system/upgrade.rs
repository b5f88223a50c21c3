//! A node that holds two versions of Firecracker strands no snapshot.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;

use crate::harness::{Fleet, Hypervisor, Json, vms_under};

/// A copy of the program that `variable` names, which calls itself a later version.
fn later_release(variable: &str, dir: &Path, name: &str) -> PathBuf {
    let program = std::env::var_os(variable).unwrap();
    let said = Command::new(&program).arg("--version").output().unwrap();
    let said = String::from_utf8(said.stdout).unwrap();
    let version = said
        .lines()
        .next()
        .unwrap()
        .split_once(" v")
        .unwrap()
        .1
        .as_bytes();
    let mut bytes = fs::read(program).unwrap();
    for at in 0..bytes.len() {
        if bytes[at..].starts_with(version) {
            bytes[at] = b'9';
        }
    }
    let copy = dir.join(name);
    fs::write(&copy, bytes).unwrap();
    fs::set_permissions(&copy, fs::Permissions::from_mode(0o755)).unwrap();
    copy
}

#[test]
fn old_snapshots_wake_on_the_old_firecracker_and_new_sandboxes_get_the_new() {
    if !Hypervisor::firecracker_or_skip() {
        return;
    }
    let fleet = Fleet::new();
    let mut node = fleet.start("a");
    let sandbox = node.create();
    sandbox.sh("echo kept > /dev/shm/note");
    assert!(node.stop().success());

    let old = std::env::var("THAWBOX_FIRECRACKER").unwrap();
    let new = later_release("THAWBOX_FIRECRACKER", fleet.dir(), "firecracker");
    later_release("THAWBOX_JAILER", fleet.dir(), "jailer");
    let mut node = fleet.node("a").flag("firecracker", &new).start();
    let error = sandbox
        .via(&node)
        .post(":wake", json!({}))
        .error(409, "failed_precondition");
    assert!(error.text("message").contains(", not 9."), "{error}");
    assert!(node.stop().success());

    let node = fleet
        .node("a")
        .flag("firecracker", format!("{old},{}", new.display()))
        .start();
    let only_vm_runs = |program: &Path| {
        let [vm] = vms_under(fleet.dir())[..] else {
            panic!("expected one VM")
        };
        fs::read(format!("/proc/{vm}/exe")).unwrap() == fs::read(program).unwrap()
    };
    let sandbox = sandbox.wake_on(&node);
    assert_eq!(sandbox.sh("cat /dev/shm/note"), "kept");
    assert!(only_vm_runs(old.as_ref()));
    sandbox.delete();
    node.create();
    assert!(only_vm_runs(&new));
}
