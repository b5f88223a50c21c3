//! A sandbox's files, through the API.

use std::fs;
use std::io::{self, Read};

use reqwest::Method;
use reqwest::blocking::Body;
use serde_json::json;

use crate::harness::{Call, Fleet, Json, MIB, Node, noise, wait_until};

#[test]
fn files_are_written_read_moved_linked_listed_and_removed() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let sandbox = node.create();
    let stat = |path| sandbox.file(Method::GET, ":stat", path).reply();
    let remove = |path| sandbox.file(Method::DELETE, "", path);

    let put = sandbox
        .file(Method::PUT, "", "tools/hello")
        .query(&[("mode", "755")]);
    let entry = put.body("#!/bin/sh\necho hello").reply().json(200);
    assert_eq!(entry["path"], "/home/user/tools/hello");
    assert_eq!((entry.text("name"), entry.text("type")), ("hello", "file"));
    assert_eq!((entry.text("mode"), entry.number("size")), ("755", 20));
    assert_eq!(stat("tools/hello").json(200), entry);
    assert_eq!(
        sandbox.sh("tools/hello; stat -c %U tools tools/hello"),
        "hello\nuser\nuser"
    );

    sandbox.upload("tools/empty", "");
    assert_eq!(sandbox.download("tools/empty"), b"");
    for _ in 0..2 {
        let folder = sandbox.post("/files:mkdir", json!({"path": "tools/a/b", "mode": "700"}));
        assert_eq!(folder.json(200)["mode"], "700");
    }
    sandbox
        .post(
            "/files:move",
            json!({"path": "tools/hello", "to": "tools/moved"}),
        )
        .json(200);
    stat("tools/hello").error(404, "not_found");
    sandbox
        .post(
            "/files:symlink",
            json!({"path": "tools/link", "target": "moved"}),
        )
        .json(200);
    assert_eq!(stat("tools/link").json(200)["symlink_target"], "moved");
    assert_eq!(sandbox.download("tools/link"), b"#!/bin/sh\necho hello");

    let listed = node.api.list(&sandbox.path("/files:list?path=tools"));
    let listed: Vec<_> = listed
        .iter()
        .map(|each| [each.text("name"), each.text("type")])
        .collect();
    let expected = [
        ["a", "directory"],
        ["empty", "file"],
        ["link", "symlink"],
        ["moved", "file"],
    ];
    assert_eq!(listed, expected);

    sandbox
        .file(Method::GET, "", "tools")
        .reply()
        .error(400, "invalid_request");
    remove("tools").reply().error(409, "conflict");
    assert_eq!(remove("tools/link").reply().status, 204);
    stat("tools/moved").json(200);
    assert_eq!(
        remove("tools").query(&[("recursive", true)]).reply().status,
        204
    );
    remove("tools").reply().error(404, "not_found");

    // The rights are those of `user`, unless another is named.
    for (method, path) in [(Method::GET, "/etc/shadow"), (Method::PUT, "/etc/new")] {
        let request = || sandbox.file(method.clone(), "", path);
        request().reply().error(403, "forbidden");
        assert_eq!(request().query(&[("user", "root")]).reply().status, 200);
    }
}

#[test]
fn an_upload_that_breaks_off_or_does_not_fit_leaves_the_old_file() {
    struct Broken;
    impl Read for Broken {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::ErrorKind::Other.into())
        }
    }
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let sandbox = node.create();
    sandbox.sh("sudo mount -t tmpfs -o size=12m,mode=1777 tmpfs /mnt; echo old > /mnt/file");
    let put = |body| sandbox.file(Method::PUT, "", "/mnt/file").body(body);
    let assert_untouched = || {
        wait_until("the partial file to go", || {
            sandbox.sh("ls -A /mnt") == "file"
        });
        assert_eq!(sandbox.download("/mnt/file"), b"old\n");
    };

    assert!(
        put(Body::new(noise("new").take(8 * MIB).chain(Broken)))
            .send()
            .is_err()
    );
    assert_untouched();

    let too_large = put(Body::new(noise("new").take(13 * MIB)));
    too_large.reply().error(409, "failed_precondition");
    assert_untouched();
}

#[test]
fn a_1_gib_upload_streams_with_under_100_mib_of_added_node_memory() {
    const LENGTH: u64 = 1024 * MIB;
    let fleet = Fleet::new();
    let nodes = [fleet.start("owner"), fleet.start("forwarder")];
    let sandbox = nodes[0].create().via(&nodes[1]);
    let before = nodes.each_ref().map(|node| {
        // Resets the high-water mark.
        fs::write(format!("/proc/{}/clear_refs", node.pid()), "5").unwrap();
        peak_memory(node)
    });

    sandbox.upload_noise("large", LENGTH);
    sandbox.sh("sync");
    let added = [0, 1].map(|each| peak_memory(&nodes[each]).saturating_sub(before[each]));
    println!("memory added by a 1 GiB upload, on its node and on one between: {added:?} bytes");
    assert!(added.iter().all(|added| *added < 100 * MIB));

    // Reading it all back would double the test's time. A lost or repeated piece shifts these.
    for offset in [0, 333 * MIB, LENGTH - MIB] {
        let skip = format!("skip={}", offset / MIB);
        let read = sandbox.exec(json!({"command": ["dd", "if=large", "bs=1M", "count=1", skip]}));
        let (mut source, mut expected) = (noise("large"), vec![0; 1 << 20]);
        source.set_position(offset);
        source.fill(&mut expected);
        assert!(read.decoded("stdout_base64") == expected, "at {offset}");
    }
}

fn peak_memory(node: &Node) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", node.pid())).unwrap();
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))
        .unwrap();
    kib.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
}
