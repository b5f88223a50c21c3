//! Tenants whose data keys are wrapped by keys of their own.

mod search;
pub mod services;

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::process::{Command, Output};

use nix::sys::signal::Signal;
use reqwest::Method;
use serde_json::{Value, json};

use crate::harness::{
    API_KEY, Api, BINARY, Call, Fleet, Json, Launch, MIB, Node, Reply, Sandbox, failure, succeeded,
    vms_under, wait_until,
};
use services::{Kms, Vault};

const ROUTE: &str = "/v1/tenant/encryption";
const ROTATE: &str = "/v1/tenant/encryption:rotate";
const PURGES: &str = "thawbox_key_purges_total";
/// Only the guest puts it together, so that it is in no request.
const MARKER: &[u8] = b"PLAINTEXT-OF-ACME";
const WRITE_MARKERS: &str =
    "yes $(printf 'PLAINTEXT%s-ACME' -OF) | head -c 3000000 | tee marked > /dev/shm/marked";

/// The node must open the file's frames for this, and keeps them until it has opened 32 MiB of others.
const READ_MARKERS: &str = "dd if=marked iflag=direct bs=1M of=/dev/null";

fn node(fleet: &Fleet, name: &str, services: &str) -> Launch {
    let launch = fleet.node(name).flag("key-service", services);
    launch.flag("key-check-interval", "0.5s")
}

fn key_of(node: &Node, tenant: &str, role: &str) -> String {
    let route = format!("/v1/admin/tenants/{tenant}/keys");
    let created = node.api.post(&route, json!({"role": role})).json(201);
    created.text("key").into()
}

fn put(api: &Api, body: &Value) -> Reply {
    api.request(Method::PUT, ROUTE).json(body).reply()
}

fn create(api: &Api, node: &str) -> Sandbox {
    let created = api.operate("/v1/sandboxes", json!({"template": "base", "node": node}));
    Sandbox::new(api, succeeded(created).text("sandbox_id"))
}

#[track_caller]
fn fails(operation: Value, code: &str, words: &str) {
    let (found, message) = failure(operation);
    assert!(
        found == code && message.contains(words),
        "{found}: {message}"
    );
}

#[track_caller]
fn refused(reply: &Reply, status: u16, words: &str) {
    assert!(
        reply.status == status && reply.text().contains(words),
        "{}",
        reply.text()
    );
}

fn thawbox(node: &Node, line: &str, variables: &[(&str, &str)]) -> Output {
    let mut command = Command::new(BINARY);
    command.env_clear().args(line.split_whitespace());
    command.envs([
        ("THAWBOX_URL", &*node.api.url),
        ("THAWBOX_API_KEY", API_KEY),
    ]);
    command.envs(variables.iter().copied()).output().unwrap()
}

#[track_caller]
fn printed(ended: Output, code: i32) -> String {
    let text = String::from_utf8([ended.stdout, ended.stderr].concat()).unwrap();
    assert_eq!(ended.status.code(), Some(code), "{text}");
    text
}

#[test]
fn a_revocation_suspends_sandboxes_and_leaves_no_plaintext_and_restoring_the_key_restores_all() {
    let fleet = Fleet::new();
    let vault = Vault::start(fleet.dir());
    let a = node(&fleet, "a", &vault.url).start();
    // It learns of the revocation only from the other node.
    let b = node(&fleet, "b", &vault.url)
        .flag("key-check-interval", "1h")
        .start();
    let earlier = search::wrappings(&fleet);
    a.api
        .post("/v1/admin/tenants", json!({"name": "acme"}))
        .json(201);
    let wrapping = search::wrappings(&fleet)
        .into_iter()
        .find(|new| !earlier.contains(new));
    let data_key = search::data_key(&fleet, &wrapping.unwrap());
    let admin = key_of(&a, "acme", "admin");
    let acme = Api::new(&a.api.url, &admin);
    let token = vault.token();
    put(&acme, &vault.access(&token)).json(200);

    let (running, paused) = (create(&acme, "a"), create(&acme, "b"));
    paused.act("pause");
    running.sh(WRITE_MARKERS);
    running.upload_noise("/home/user/noise", 16 * MIB);
    let snapshot = running.act("suspend").text("snapshot_id").to_owned();
    running.act_with("wake", json!({"node": "a"}));
    let sums = running.sh("cp marked unsaved; sync; cksum marked unsaved /dev/shm/marked");
    assert!(running.download("/dev/shm/marked").starts_with(MARKER));
    // Shows that the searches below could find both. The export comes later, since it reads the whole disk.
    let secrets = [("the marker", MARKER), ("the data key", &data_key)];
    running.sh(READ_MARKERS);
    for (name, secret) in secrets {
        let found = search::in_memory(&a, secret);
        assert!(!found.is_empty(), "{name} is not in the node's memory");
    }

    let disk = format!("/v1/snapshots/{snapshot}/images/disk");
    let mut export = acme.request(Method::GET, &disk).send().unwrap();
    let numbers = (2..20).map(|number| fleet.data_dir("a").join(format!("mnt/{number}")));
    let memory_len = running.info()["resources"].number("memory_mib") * MIB;
    let mut files = numbers.filter_map(|path| File::open(path).ok());
    let memory_file = files
        .rfind(|file| file.metadata().unwrap().len() == memory_len)
        .unwrap();
    memory_file.read_exact_at(&mut [0], 0).unwrap();
    assert!(!search::nameless_files(&a).is_empty());
    // So that the purge has them to drop.
    running.sh(READ_MARKERS);

    let file = format!("/v1/snapshots/{snapshot}/files?path=/home/user/marked");
    std::thread::scope(|scope| {
        let viewing = scope.spawn(|| acme.get(&file).status);
        wait_until("a VM to read the snapshot", || {
            vms_under(&fleet.data_dir("a")).len() == 2
        });
        vault.grant(false);
        // Unless it has booted sooner than the key was checked.
        assert!([409, 200].contains(&viewing.join().unwrap()));
    });
    for node in [&a, &b] {
        wait_until("the purge", || node.api.metric(PURGES, &[]) > 0);
        assert_eq!(vms_under(&fleet.data_dir(&node.name)), []);
        assert_eq!(
            fs::read_dir(fleet.data_dir(&node.name).join("vms"))
                .unwrap()
                .count(),
            0
        );
        assert_eq!(
            search::nameless_files(node),
            [""; 0].map(std::path::PathBuf::from)
        );
        assert_eq!(
            node.api.metric("thawbox_key_revocation_kills_total", &[]),
            0
        );
    }
    assert!(export.read_to_end(&mut Vec::new()).is_err());
    wait_until("the kernel to drop the memory's pages", || {
        memory_file.read_exact_at(&mut [0], 0).is_err()
    });
    for (name, secret) in secrets {
        assert_eq!(search::in_memory(&a, secret), [""; 0], "{name}, on a");
        assert_eq!(search::in_memory(&b, secret), [""; 0], "{name}, on b");
    }
    // The bucket, the catalog, the logs and both data directories.
    for secret in [MARKER, &data_key, token.as_bytes()] {
        assert_eq!(search::in_files(fleet.dir(), secret).first(), None);
    }
    for sandbox in [&running, &paused] {
        assert_eq!(sandbox.condition(), ["suspended", "key_revoked"]);
    }

    // This one never saw the revocation.
    drop(b);
    let c = node(&fleet, "c", &vault.url).start();
    for node in [&a, &c] {
        let acme = Api::new(&node.api.url, &admin);
        for (path, mut body) in [
            ("/v1/sandboxes".into(), json!({"template": "base"})),
            ("/v1/sandboxes".into(), json!({"snapshot": snapshot})),
            (running.path(":wake"), json!({})),
            (running.path(":fork"), json!({})),
        ] {
            body["node"] = json!(node.name);
            fails(
                acme.operate(&path, body),
                "failed_precondition",
                "key is revoked",
            );
        }
        let rollback = acme.operate(&running.path(":rollback"), json!({"snapshot": snapshot}));
        fails(rollback, "failed_precondition", "key is revoked");
        for reply in [acme.get(&disk), acme.get(&file), acme.delete(ROUTE)] {
            refused(&reply, 409, "key is revoked");
        }
        assert_eq!(acme.get(ROUTE).json(200)["state"], "revoked");
    }
    let exec = running.post(":exec", json!({"command": ["true"]}));
    refused(&exec, 409, "key is revoked");
    assert_eq!(acme.list("/v1/sandboxes").len(), 2);
    paused.delete();

    let others = a.create();
    others.act("suspend");
    let pass = a.api.post("/v1/admin/gc", json!({"grace": "0s"})).json(200);
    assert!(
        pass["problems"].to_string().contains("key is revoked"),
        "{pass}"
    );
    let verified = printed(thawbox(&a, "admin verify", &[]), 0);
    assert!(
        verified.contains("key is revoked") && verified.contains("read 1 snapshot "),
        "{verified}"
    );

    vault.grant(true);
    for node in [&a, &c] {
        let shown = Api::new(&node.api.url, &admin).get(ROUTE).json(200);
        assert_eq!(shown["state"], "available");
    }
    assert_eq!(running.sh("cksum marked unsaved /dev/shm/marked"), sums);
    running.assert_noise("/home/user/noise", 16 * MIB);
}

#[test]
fn a_vault_that_is_away_destroys_nothing_and_a_rotation_rewrites_no_pack() {
    let fleet = Fleet::new();
    let vault = Vault::start(fleet.dir());
    let mut a = node(&fleet, "a", &vault.url)
        .flag("key-revocation-timeout", "1h")
        .start();
    let sandbox = a.create();
    sandbox.upload_noise("/home/user/noise", 4 * MIB);
    let snapshot = sandbox.act("suspend").text("snapshot_id").to_owned();

    let first_token = vault.token();
    let with = |field: &str, value: Value| {
        let mut body = vault.access(&first_token);
        body[field] = value;
        put(&a.api, &body)
    };
    let unchanged = fleet.objects();
    refused(&with("endpoint", json!(a.api.url)), 400, "--key-service");
    refused(&with("key", json!("other")), 409, "permission denied");
    refused(&with("token", json!("wrong")), 409, "nothing was changed");
    refused(&with("ca_certificate", Value::Null), 503, "certificate");
    let member = Api::new(&a.api.url, &key_of(&a, "default", "member"));
    put(&member, &vault.access(&first_token)).error(403, "forbidden");
    assert_eq!(fleet.objects(), unchanged);

    let line = format!(
        "admin encryption vault {} key --mount keys/acme --service-ca-file {}",
        vault.url,
        vault.ca_file.display()
    );
    printed(
        thawbox(&a, &line, &[("THAWBOX_VAULT_TOKEN", &first_token)]),
        0,
    );
    vault.post("keys/acme/keys/key/rotate", json!({}));
    let rotated = a.api.post(ROTATE, json!({})).json(200);
    assert!(rotated["version"] == 2 && !rotated.to_string().contains(&first_token));
    vault.post(
        "keys/acme/keys/key/config",
        json!({"min_decryption_version": 2}),
    );
    // A token that is gone is a revocation, which a new one undoes.
    vault.post("auth/token/revoke", json!({"token": first_token}));
    assert!(printed(thawbox(&a, "admin encryption show", &[]), 1).contains("revoked"));
    let token = vault.token();
    assert_eq!(
        put(&a.api, &vault.access(&token)).json(200)["state"],
        "available"
    );
    let mut changed = fleet.objects();
    changed.retain(|path, _| !unchanged.contains_key(path));
    assert_eq!((changed.len(), fleet.objects().len()), (1, unchanged.len()));

    // A key that comes back before its sandboxes could be suspended is found with nobody asking.
    sandbox.act("wake");
    let away = fleet.dir().join("away");
    fs::rename(fleet.store_dir(), &away).unwrap();
    vault.grant(false);
    wait_until("a suspend to fail", || {
        a.log().contains("cannot suspend for a revoked key")
    });
    let unwrapped = || {
        a.api
            .metric("thawbox_key_service_requests_total", &["succeeded"])
    };
    let before = unwrapped();
    vault.grant(true);
    wait_until("the key to be found again", || unwrapped() > before + 1);
    fs::rename(&away, fleet.store_dir()).unwrap();
    sandbox.act("wake");

    let mut b = node(&fleet, "b", &vault.url).start();
    vault.seal();
    let unreachable = || {
        a.api
            .metric("thawbox_key_service_requests_total", &["unreachable"])
    };
    let before = unreachable();
    wait_until("two checks to fail", || unreachable() > before + 1);
    let create = json!({"template": "base", "node": "b"});
    fails(
        b.api.operate("/v1/sandboxes", create),
        "service_unavailable",
        "Vault is sealed",
    );
    let export = b.api.get(&format!("/v1/snapshots/{snapshot}/images/disk"));
    assert_eq!(export.error(503, "service_unavailable")["retryable"], true);
    a.api
        .post(ROTATE, json!({}))
        .error(503, "service_unavailable");
    assert_eq!(a.api.list("/v1/sandboxes").len(), 1);

    vault.signal(Signal::SIGSTOP);
    sandbox.drop_caches();
    sandbox.assert_noise("/home/user/noise", 4 * MIB);
    sandbox.act("suspend");
    vault.signal(Signal::SIGCONT);
    let wake = sandbox
        .api
        .operate(&sandbox.path(":wake"), json!({"node": "b"}));
    fails(wake, "service_unavailable", "unreachable");
    assert_eq!(sandbox.condition(), ["suspended", "suspended"]);
    b.api.post("/v1/admin/gc", json!({"grace": "0s"})).json(200);

    vault.unseal();
    wait_until("the token's renewal", || {
        let found = vault.post("auth/token/lookup", json!({"token": token}));
        found["data"]["last_renewal_time"].is_number()
    });
    assert!(b.stop().success() && a.stop().success());
    // From the bucket and the master key alone.
    let catalog = format!("sqlite://{}", fleet.dir().join("new.db").display());
    let recovery = fleet.node("a").flag("catalog", &catalog);
    let report = printed(recovery.run(&["admin", "recover"]), 0);
    assert!(
        report.contains("holds 1 sandbox") && !report.contains("NOT RESTORED"),
        "{report}"
    );
    let c = node(&fleet, "c", &vault.url)
        .flag("catalog", catalog)
        .start();
    sandbox
        .wake_on(&c)
        .assert_noise("/home/user/noise", 4 * MIB);
}

#[test]
fn a_tenant_moves_between_kms_keys_and_a_sandbox_that_cannot_be_suspended_is_killed() {
    let fleet = Fleet::new();
    let kms = Kms::start(fleet.dir());
    let start = |name| {
        node(&fleet, name, &kms.api.url)
            .flag("key-revocation-timeout", "2s")
            .start()
    };
    let (a, b) = (start("a"), start("b"));
    let sandbox = a.create();
    sandbox.sh("echo kept > file");
    sandbox.act("checkpoint");

    let keys = [kms.create_key(), kms.create_key()];
    kms.call(
        "CreateAlias",
        json!({"AliasName": "alias/acme", "TargetKeyId": keys[0]}),
    );
    let credentials = [
        ("THAWBOX_KMS_ACCESS_KEY_ID", "acme"),
        ("THAWBOX_KMS_SECRET_ACCESS_KEY", "the-secret-of-acme"),
    ];
    let line = format!(
        "admin encryption aws-kms {} alias/acme --region {} --tenant default",
        kms.api.url,
        Kms::REGION
    );
    assert!(printed(thawbox(&a, &line, &[]), 1).contains("THAWBOX_KMS_ACCESS_KEY_ID is not set"));
    assert!(printed(thawbox(&a, &line, &credentials), 0).contains("available"));
    kms.call(
        "UpdateAlias",
        json!({"AliasName": "alias/acme", "TargetKeyId": keys[1]}),
    );
    let statuses = std::thread::scope(|scope| {
        let rotations = [&a.api, &b.api, &a.api, &b.api]
            .map(|api| scope.spawn(|| api.post(ROTATE, json!({})).status));
        rotations.map(|rotation| rotation.join().unwrap())
    });
    assert!(
        statuses.contains(&200) && statuses.iter().all(|s| [200, 409].contains(s)),
        "{statuses:?}"
    );
    // The platform's, and the tenant's one.
    assert_eq!(search::wrappings(&fleet).len(), 2);
    kms.call("DisableKey", json!({"KeyId": keys[0]}));
    assert_eq!(a.api.get(ROUTE).json(200)["state"], "available");
    sandbox.sh("echo lost > file");

    let away = fleet.dir().join("away");
    fs::rename(fleet.store_dir(), &away).unwrap();
    kms.call("DisableKey", json!({"KeyId": keys[1]}));
    wait_until("the purge", || a.api.metric(PURGES, &[]) > 0);
    assert_eq!(vms_under(fleet.dir()), []);
    assert_eq!(a.api.metric("thawbox_key_revocation_kills_total", &[]), 1);
    wait_until("the catalog to say so", || {
        sandbox.condition() == ["suspended", "key_revoked"]
    });
    fs::rename(&away, fleet.store_dir()).unwrap();
    fails(
        sandbox.attempt("wake"),
        "failed_precondition",
        "DisabledException",
    );

    kms.call("EnableKey", json!({"KeyId": keys[1]}));
    assert!(printed(thawbox(&b, "admin encryption reset", &[]), 0).contains("platform"));
    drop(kms);
    assert_eq!(sandbox.sh("cat file"), "kept");
    assert_eq!(
        search::in_files(fleet.dir(), b"the-secret-of-acme").first(),
        None
    );
}
