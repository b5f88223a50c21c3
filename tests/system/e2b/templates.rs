//! Templates, built with the SDKs' `Template`.

use std::process::Command;

use reqwest::Method;
use serde_json::json;

use super::harness::{Python, Rig, passes};
use crate::cli::{Run, at};
use crate::harness::{
    Access, Api, Call, Fleet, Image, Json, Layer, Registry, noise_bytes, wait_until,
};

/// Stands for Alpine's, and makes a bash of the image's own shell.
const APK: &str = r#"#!/bin/sh
echo "$@" > /asked
printf '#!/bin/sh\nexec /bin/sh "$@"\n' > /bin/bash && chmod 755 /bin/bash
"#;

#[test]
fn the_newest_sdk_builds_tags_lists_and_deletes_a_template() {
    Rig::start_in(Fleet::online(), |launch| launch).pytest(Python::Newest, "test_templates.py");
}

#[test]
fn the_javascript_sdk_builds_a_template_whose_id_outlasts_the_record_of_its_build() {
    let rig = Rig::start();
    rig.javascript("templates.mjs");
    let tags = || rig.api.get("/templates/script/tags").json(200);
    let before = tags();
    rig.fleet
        .edit_catalog("DELETE FROM build_log; DELETE FROM builds");
    assert_eq!(tags(), before);
    let by_id = format!("script:{}", before[0].text("buildID"));
    rig.api
        .post("/v2/sandboxes", json!({"templateID": by_id}))
        .json(201);
}

#[test]
fn the_old_sdk_builds_from_an_image_behind_a_password() {
    let fleet = Fleet::new();
    let registry = fleet.registry("owner", Access::Password);
    let packaged = Layer::new().file("bin/apk", 0o755, APK).file(
        "etc/passwd",
        0o644,
        "root:x:0:0::/:/bin/sh\nnode:x:1000:1000::/:/bin/sh",
    );
    let settings = json!({"User": "node", "WorkingDir": "/srv", "Env": ["FROM_IMAGE=yes"]});
    registry.push(
        &Image::busybox().with(packaged).configured(settings),
        "packaged",
        "oci",
    );
    registry.push(&Image::busybox(), "bare", "oci");
    let rig = Rig::start_in(fleet, |launch| {
        launch.flag("egress-open", registry.address())
    });
    passes(beside(
        &registry,
        rig.pytest_command(Python::Old, "test_images.py"),
    ));
}

#[test]
fn a_dockerfile_builds_on_a_debian_image_that_has_no_user() {
    let fleet = Fleet::online();
    let registry = fleet.registry("owner", Access::Open);
    let plain = Layer::new()
        .file(
            "etc/apt/sources.list",
            0o644,
            "deb [trusted=yes] http://apt.test/apt ./\n",
        )
        .file(
            "etc/passwd",
            0o644,
            "root:x:0:0::/root:/bin/bash\n_apt:x:42:65534::/:/bin/false\n",
        )
        .file("etc/shadow", 0o600, "root:*:::::::\n")
        .file("home/.wh.user", 0o644, "");
    registry.push(&Image::debian().with(plain), "debian", "oci");
    let rig = Rig::start_in(fleet, |launch| {
        launch.flag("egress-open", registry.address())
    });
    passes(beside(
        &registry,
        rig.pytest_command(Python::Newest, "test_debian.py"),
    ));
}

fn beside(registry: &Registry, mut command: Command) -> Command {
    command
        .env("REGISTRY", registry.address())
        .env("REGISTRY_USER", Registry::USER)
        .env("REGISTRY_PASSWORD", Registry::PASSWORD);
    command
}

#[test]
fn a_failures_line_is_known_for_one_before_its_build_has_ended() {
    let rig = Rig::start();
    let planned = rig.api.post("/v3/templates", json!({"name": "tool"}));
    let id = planned.json(202).text("buildID").to_owned();
    let build = format!("/templates/tool/builds/{id}");
    let closed = json!({"fromImage": "localhost:1/a", "steps": []});
    assert_eq!(rig.api.post(&format!("/v2{build}"), closed).status, 202);
    let status = || rig.api.get(&format!("{build}/status")).json(200);
    wait_until("the build to fail", || status()["status"] == "error");
    let ended = status();
    let why = ended["reason"].text("message");

    // As it stands between the last line and the end.
    rig.fleet.edit_catalog(
        "UPDATE builds SET state = 'building', failure_json = NULL, completed_at = NULL",
    );
    let before = status();
    let entries = before.items("logEntries").iter();
    let errors = entries.filter(|entry| entry["level"] == "error");
    assert!(errors.map(|entry| entry.text("message")).eq([why]));

    let log = |flag| {
        let mut command = at(&rig.front, &format!("template log bld_{id}{flag}"));
        command.env("THAWBOX_API_KEY", &rig.key);
        command
    };
    assert!(log("").prints().ends_with(why));
    let cancel = format!("/v1/template-builds/bld_{id}:cancel");
    rig.api.post(&cancel, json!({}));
    // A follower leaves the cause to its own error, so as not to print it twice.
    assert!(!log(" --follow").exits(1).stdout().contains(why));
}

#[test]
fn any_node_takes_any_call_of_a_build_and_an_upload_is_worth_no_more_than_its_key() {
    let rig = Rig::start();
    let (front, owner) = (&rig.api, &Api::new(&rig.owner.api.url, &rig.key));
    let planned = front
        .post("/v3/templates", json!({"name": "tool"}))
        .json(202);
    let build = format!("/templates/tool/builds/{}", planned.text("buildID"));
    let status = |api: &Api| api.get(&format!("{build}/status")).json(200);
    assert_eq!(status(owner)["status"], "waiting");

    let files = |digit: &str| format!("/templates/tool/files/{}", digit.repeat(64));
    let link = |api: &Api, digit| {
        let link = api.get(&files(digit)).json(201);
        let path = link.text("url").strip_prefix(&api.url).unwrap();
        (link["present"] == true, path.to_owned())
    };
    let put = |path: &str| {
        let request = owner.anonymous(Method::PUT, path);
        request.body(noise_bytes(path, 100_000)).reply()
    };
    let (present, path) = link(front, "a");
    assert!(!present);
    put(&path.replace(&files("a"), &files("b"))).json(403);
    put(&path[..path.len() - 1]).json(401);
    let with_key = owner.request(Method::PUT, &files("a")).body("tar");
    with_key.reply().json(401);
    assert_eq!(put(&path).status, 200);
    assert!(link(front, "a").0 && !link(front, "b").0);

    let copy = |digit: &str| {
        let step = json!({"type": "COPY", "args": ["a", "b"], "filesHash": digit.repeat(64)});
        json!({"fromTemplate": "base", "steps": [step]})
    };
    let start = format!("/v2{build}");
    owner.post(&start, copy("b")).json(404);
    assert_eq!(owner.post(&start, copy("a")).status, 202);
    front.post(&start, copy("a")).json(409);
    let cancel = format!("/v1/template-builds/bld_{}:cancel", planned.text("buildID"));
    front.post(&cancel, json!({})).json(200);
    assert_eq!(status(front)["reason"]["message"], "the build was canceled");

    let member = front
        .post("/v1/tenant/keys", json!({"role": "member"}))
        .json(201);
    let (_, theirs) = link(&Api::new(&front.url, member.text("key")), "c");
    front.delete(&format!("/v1/tenant/keys/{}", member.text("id")));
    wait_until("the URL to end with its key", || put(&theirs).status == 401);

    let full = json!({"quotas": {"storage_bytes": 1}});
    let limit = rig
        .front
        .api
        .request(Method::PATCH, "/v1/admin/tenants/e2b");
    limit.json(&full).reply().json(200);
    assert_eq!(put(&path).json(429)["code"], 429);
}
