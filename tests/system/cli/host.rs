//! What runs on a node's host: its options, `doctor` and `demo`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;

use super::{Printed, Run, names_in, thawbox};
use crate::harness::{Fleet, free_address, mounts_under};

fn base_image() -> String {
    std::env::var("THAWBOX_TEST_BASE_IMAGE").unwrap()
}

/// The subjects of the checks that failed.
fn failures(doctor: &Printed) -> Vec<String> {
    let report = doctor.stdout();
    let failed = report
        .lines()
        .filter_map(|line| line.strip_prefix("FAIL  "));
    failed.map(|line| line[..16].trim_end().into()).collect()
}

#[test]
fn doctor_passes_a_good_host_and_leaves_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let mut doctor = thawbox("doctor --min-free-space 1MiB --data-dir");
    doctor
        .arg(dir.path().join("data"))
        .env("TMPDIR", dir.path());
    assert!(doctor.prints().ends_with("This host can run a node."));
    assert_eq!(names_in(dir.path()), [""; 0]);
}

#[test]
fn doctor_names_each_fault_and_how_to_mend_it() {
    let fleet = Fleet::new();
    let doctor = |flags: &str| {
        let mut command = thawbox(&format!("doctor --data-dir data {flags}"));
        command.current_dir(fleet.dir());
        command.env("THAWBOX_MIN_FREE_SPACE", "1MiB");
        command.env(
            "THAWBOX_STORE",
            format!("file://{}", fleet.store_dir().display()),
        );
        command.env("THAWBOX_MASTER_KEY_FILE", fleet.master_key_file());
        command.envs([
            ("AWS_ACCESS_KEY_ID", "id"),
            ("AWS_SECRET_ACCESS_KEY", "key"),
        ]);
        command
    };
    assert!(doctor("").prints().contains("opens the store of fleet_"));
    for (mode, warns) in [(0o644, true), (0o600, false)] {
        fs::set_permissions(fleet.master_key_file(), fs::Permissions::from_mode(mode)).unwrap();
        assert_eq!(doctor("").prints().contains("chmod 600"), warns);
    }
    fs::write(fleet.dir().join("other.key"), "ab".repeat(32)).unwrap();
    let no_bucket = format!("--store s3://b --s3-endpoint http://{}", free_address());
    for (flags, subject) in [
        ("--master-key-file absent.key", "master key"),
        ("--master-key-file other.key", "master key"),
        ("--catalog sqlite://other.key", "catalog"),
        ("--min-free-space 9999TiB", "data directory"),
        (&no_bucket, "bucket"),
    ] {
        let report = doctor(flags).exits(1);
        assert_eq!(failures(&report), [subject]);
        let stdout = report.stdout();
        let mut after = stdout.lines().skip_while(|line| !line.starts_with("FAIL"));
        assert!(after.nth(1).unwrap().contains("to mend: "), "{stdout}");
    }
    let report = doctor("").env("PATH", "/nowhere").exits(1);
    assert_eq!(failures(&report), ["hypervisor"]);
    assert!(report.stdout().contains("package qemu-system-x86"));
}

#[test]
fn a_config_file_from_windows_works_and_a_variable_or_flag_wins_over_it() {
    let dir = tempfile::tempdir().unwrap();
    let text = "\u{feff}# A node\r\ndata_dir = 'filed'\r\nmin_free_space = '1MiB'\r\n";
    fs::write(dir.path().join("node.toml"), text).unwrap();
    let mut doctor = thawbox("doctor --config node.toml");
    assert!(doctor.current_dir(&dir).prints().contains("/filed has"));
    doctor.env("THAWBOX_DATA_DIR", "variable");
    assert!(doctor.prints().contains("/variable has"));
    doctor.arg("--data-dir=flag");
    assert!(doctor.prints().contains("/flag has"));
}

#[test]
fn a_mistake_in_a_config_file_is_named_before_a_node_starts() {
    let dir = tempfile::tempdir().unwrap();
    for (line, complaint) in [
        ("cache_sise = '1GiB'", "key `cache_sise`: unknown"),
        ("cache_size = 'lots'", "key `cache_size`: expected a size"),
        (
            "catalog = 'mysql://db'",
            "expected sqlite://FILE or postgres://",
        ),
    ] {
        let text = format!("data_dir = 'data'\n{line}\n");
        fs::write(dir.path().join("node.toml"), text).unwrap();
        let mut serve = thawbox("serve --config node.toml");
        let refusal = serve.current_dir(&dir).env("RUST_BACKTRACE", "1").exits(1);
        refusal.complains("error: cannot use node.toml: line 2");
        assert_eq!(refusal.complains(complaint).stderr.lines().count(), 1);
        assert_eq!(names_in(dir.path()), ["node.toml"]);
    }
}

#[test]
fn a_bad_value_in_a_variable_is_traced_to_it() {
    let refusal = thawbox("doctor").env("THAWBOX_CACHE_SIZE", "lots").exits(2);
    refusal.complains("comes from the variable THAWBOX_CACHE_SIZE");
}

fn demo(dir: &Path, base_image: &str) -> Command {
    let mut command = thawbox("demo --base-image-dir");
    command.arg(base_image).arg("--work-dir").arg(dir);
    command
}

/// Nodes and VMs name the demo's folder in their arguments.
#[track_caller]
fn assert_nothing_left(dir: &Path) {
    let processes = fs::read_dir("/proc").unwrap().flatten();
    let arguments = processes.filter_map(|p| fs::read_to_string(p.path().join("cmdline")).ok());
    let folder = dir.to_str().unwrap();
    let left: Vec<_> = arguments.filter(|line| line.contains(folder)).collect();
    assert_eq!(left, [""; 0]);
    assert!(mounts_under(dir).is_empty());
    assert_eq!(names_in(dir), [""; 0]);
}

#[test]
fn the_demo_moves_and_forks_a_live_sandbox_and_leaves_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let mut demo = demo(dir.path(), &base_image());
    let printed = demo.env("THAWBOX_VMM", "not for the demo").prints();
    for claim in ["answers with the same data", "no fork sees another's"] {
        assert!(printed.contains(claim), "{printed}");
    }
    assert_nothing_left(dir.path());
}

#[test]
fn an_interrupted_demo_leaves_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let mut running = demo(dir.path(), &base_image()).start();
    running.until("booting").signal(Signal::SIGINT);
    running.exits(130);
    assert_nothing_left(dir.path());
}

#[test]
fn a_failed_demo_says_why_and_leaves_nothing() {
    let (dir, image) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let mut demo = demo(dir.path(), image.path().to_str().unwrap());
    let failed = demo.args(["--debian-mirror", "not a mirror"]).exits(1);
    failed.complains("start node A").complains("not a mirror");
    assert_nothing_left(dir.path());
}
