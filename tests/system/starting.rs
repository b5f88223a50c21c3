//! A node's first start, its options, and the starts that it refuses.

use std::fs;
use std::os::unix::fs::MetadataExt;

use serde_json::json;

use crate::harness::{Api, Fleet, Json, free_address, succeeded};

#[test]
fn a_first_start_makes_its_keys_and_its_template_and_a_second_reuses_them() {
    let fleet = Fleet::empty();
    let with_defaults = || {
        (fleet.node("a"))
            .without("THAWBOX_ADMIN_KEY")
            .without("store")
            .without("catalog")
            .without("master-key-file")
    };
    let mut node = with_defaults().listen();
    let progress = node.api.get("/readyz").json(503);
    assert_eq!(progress["ready"], false);
    assert!(!progress.text("reason").is_empty());
    node.api.get("/healthz").json(200);
    node.wait_until_ready();

    let data_dir = fleet.data_dir("a");
    for secret in ["master.key", "admin.key"] {
        let mode = data_dir.join(secret).metadata().unwrap().mode();
        assert_eq!(mode & 0o077, 0, "others may read {secret}");
    }
    assert!(data_dir.join("store").is_dir() && data_dir.join("catalog.db").is_file());
    let key = fs::read_to_string(data_dir.join("admin.key")).unwrap();
    assert!(!node.log().contains(key.trim()));
    node.api.get("/v1/sandboxes").error(401, "unauthorized");
    assert!(node.stop().success());

    // With the template in the store, no node needs the image that it came from.
    let no_mirror = format!("http://{}", free_address());
    let launch = with_defaults().without("base-image-dir");
    let mut node = launch.flag("debian-mirror", no_mirror).start();
    node.api = Api::new(&node.api.url, key.trim());
    assert_eq!(node.create().sh("whoami"), "user");
    let unseen_shape =
        json!({"template": "base", "resources": {"memory_mib": 256, "disk_mib": 1024}});
    succeeded(node.api.operate("/v1/sandboxes", unseen_shape));
}

#[test]
fn a_flag_wins_over_a_variable_and_that_over_a_file_with_a_bom_and_crlf() {
    let fleet = Fleet::new();
    let file = fleet.dir().join("node.toml");
    fs::write(
        &file,
        "\u{feff}node_name = \"filed\"\r\ncache_size = \"1GiB\"\r\n",
    )
    .unwrap();
    let flagged = || fleet.node("flagged").flag("config", &file);
    let varied = || flagged().env("THAWBOX_NODE_NAME", "varied");

    for (launch, name) in [
        (flagged().without("node-name"), "filed"),
        (varied().without("node-name"), "varied"),
        (varied(), "flagged"),
    ] {
        fs::remove_dir_all(fleet.data_dir("flagged")).ok();
        let mut node = launch.start();
        assert_eq!(node.api.get("/readyz").json(200)["node"], name);
        assert!(node.stop().success());
    }
}

#[test]
fn a_mistaken_option_is_named() {
    let fleet = Fleet::new();
    let file = fleet.dir().join("node.toml");
    fs::write(&file, "cache_sise = \"1GiB\"\n").unwrap();
    let node = || fleet.node("a");

    for (launch, named) in [
        (node().flag("config", &file), "cache_sise"),
        (
            node().flag("config", fleet.dir().join("absent.toml")),
            "absent.toml",
        ),
        (node().flag("cache-size", "lots"), "--cache-size"),
        (node().flag("store", "ftp://127.0.0.1/"), "--store"),
        (node().flag("node-name", "a b"), "--node-name"),
        (
            node().env("THAWBOX_ADMIN_KEY", "short"),
            "THAWBOX_ADMIN_KEY",
        ),
    ] {
        let said = launch.refusal();
        assert!(said.contains(named), "{named} is not named: {said}");
    }
}

#[test]
fn a_second_node_cannot_take_a_data_directory_or_a_name_in_use() {
    let fleet = Fleet::new();
    let node = fleet.start("first");
    let sandbox = node.create();

    let data_dir = fleet.data_dir("first");
    let said = fleet.node("second").flag("data-dir", &data_dir).refusal();
    assert!(said.contains(data_dir.to_str().unwrap()), "{said}");
    let said = fleet.node("second").flag("node-name", "first").refusal();
    assert!(said.contains("first"), "{said}");

    // Neither took the first node's VM for a leftover.
    assert_eq!(sandbox.sh("echo alive"), "alive");
    assert_eq!(sandbox.condition(), ["running", "running"]);
}

#[test]
fn an_emulating_node_listens_beyond_loopback_only_when_allowed() {
    let fleet = Fleet::new();
    let mut node = fleet.start("a");
    let emulated = node.api.get("/readyz").json(200)["emulated"] == true;
    assert_eq!(node.create().info()["emulated"], emulated);
    assert!(node.stop().success());

    // The tests' network has loopback alone, so this opens nothing.
    let mut everywhere = fleet.node("a").flag("listen", "0.0.0.0:0");
    if emulated {
        let said = everywhere.refusal();
        assert!(said.contains("--allow-emulation"), "{said}");
        everywhere = fleet.node("a").flag("listen", "0.0.0.0:0");
        everywhere = everywhere.env("THAWBOX_ALLOW_EMULATION", "true");
    }
    assert!(everywhere.start().stop().success());
}
