//! `cp`, in both directions.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use serde_json::json;
use walkdir::WalkDir;

use super::{Run, at, names_in};
use crate::harness::{Fleet, MIB, noise_bytes};

/// Each entry's type and mode, and what it holds or points to.
fn tree(root: &Path) -> BTreeMap<PathBuf, (u32, String)> {
    let entries = WalkDir::new(root).into_iter().map(Result::unwrap);
    let described = entries.map(|entry| {
        let (path, metadata) = (entry.path(), entry.metadata().unwrap());
        let content = match fs::read_link(path) {
            Ok(target) => target.display().to_string(),
            Err(_) => blake3::hash(&fs::read(path).unwrap_or_default()).to_string(),
        };
        let name = path.strip_prefix(root).unwrap().to_owned();
        (name, (metadata.mode(), content))
    });
    described.collect()
}

fn make_project(root: &Path) {
    for folder in ["empty", "a b/ünï & co", "sealed"] {
        fs::create_dir_all(root.join(folder)).unwrap();
    }
    fs::write(root.join("large"), noise_bytes("large", 3 * MIB)).unwrap();
    fs::write(root.join("a b/ünï & co/100%+?#"), "odd").unwrap();
    fs::write(root.join(".hidden"), "").unwrap();
    fs::write(root.join("sealed/run"), "#!/bin/sh\necho ran\n").unwrap();
    symlink("sealed/run", root.join("link")).unwrap();
    symlink("/nowhere", root.join("dangling")).unwrap();
    for (path, mode) in [("sealed/run", 0o750), ("sealed", 0o555), ("empty", 0o700)] {
        fs::set_permissions(root.join(path), Permissions::from_mode(mode)).unwrap();
    }
}

#[test]
fn cp_keeps_a_tree_whole_and_inside_its_target() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let sandbox = node.create_with(json!({"template": "base", "name": "box"}));
    let here = fleet.dir().join("here");
    make_project(&here.join("project"));
    let cp = |rest: &str| {
        let mut command = at(&node, &format!("cp {rest}"));
        command.current_dir(&here);
        command
    };
    let read = |path| fs::read_to_string(here.join(path)).unwrap();

    cp("project box:").prints();
    assert_eq!(sandbox.sh("project/link").trim(), "ran");
    cp("box:project back").prints();
    assert_eq!(tree(&here.join("back")), tree(&here.join("project")));
    cp("box:project/. back").prints();
    assert_eq!(tree(&here.join("back")), tree(&here.join("project")));
    cp("box:project/empty box:project/link back/empty").prints();
    assert_eq!(names_in(&here.join("back/empty")), ["empty", "link"]);
    assert_eq!(read("back/empty/link"), read("project/sealed/run"));

    cp("project/link box:/etc/tool")
        .exits(1)
        .complains("/etc/tool");
    cp("--user root project/link box:/etc/tool").prints();
    assert_eq!(sandbox.sh("stat -c '%U %a' /etc/tool").trim(), "root 750");
    cp("box:absent .").exits(1).complains("no such file");
    cp("project back").exits(1).complains("SANDBOX:PATH");

    // A link from one copy must not carry the next one's files out of the target.
    fs::create_dir(here.join("outside")).unwrap();
    fs::write(here.join("outside/file"), "ours").unwrap();
    sandbox
        .sh("mkdir d && ln -s ../outside d/folder && ln -s ../outside/file d/file && mkfifo d/p");
    cp("box:d .").exits(0).complains("skipped d/p");
    sandbox.sh("rm d/* && mkdir d/folder && echo theirs | tee d/file d/folder/file");
    cp("box:d .").exits(1).complains("d/folder");
    assert_eq!([read("d/file"), read("outside/file")], ["theirs\n", "ours"]);
}

#[test]
fn cp_replaces_a_read_only_copy_and_spares_a_linked_file_when_it_fails() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let sandbox = node.create_with(json!({"template": "base", "name": "box"}));
    let cp = |rest: &str| {
        let mut command = at(&node, &format!("cp {rest}"));
        command.current_dir(fleet.dir());
        command
    };
    let object = fleet.dir().join("object");
    for content in ["first", "second"] {
        fs::write(&object, content).unwrap();
        fs::set_permissions(&object, Permissions::from_mode(0o444)).unwrap();
        cp("object box:").prints();
    }
    assert_eq!(sandbox.sh("ls; cat object"), "object\nsecond");

    let link = fleet.dir().join("link");
    symlink("object", &link).unwrap();
    assert!(
        !cp("box:/etc/shadow link")
            .output()
            .unwrap()
            .status
            .success()
    );
    assert_eq!(fs::read_to_string(&object).unwrap(), "second");
    cp("box:/etc/passwd link").prints();
    assert!(link.is_symlink() && fs::read_to_string(&object).unwrap().starts_with("root:"));
}
