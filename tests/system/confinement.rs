//! What holds a VM in, as the host's kernel reports it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::mount::{MsFlags, mount};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::json;

use crate::harness::{Fleet, MIB, Node, Sandbox, SmallDisk, mounts_under, vms_under, wait_until};

/// A hypervisor's process.
struct Vm(Pid);

impl Vm {
    /// The only one of a node.
    fn of(fleet: &Fleet, node: &str) -> Self {
        let vms = vms_under(&fleet.data_dir(node));
        assert_eq!(vms.len(), 1);
        Self(vms[0])
    }

    fn path(&self, rest: &str) -> PathBuf {
        format!("/proc/{}/{rest}", self.0).into()
    }

    fn status(&self, name: &str) -> String {
        field(&self.path("status"), name)
    }

    fn private_bytes(&self) -> u64 {
        self.status("RssAnon")
            .trim_end_matches(" kB")
            .parse::<u64>()
            .unwrap()
            << 10
    }

    fn cgroups(&self) -> Vec<PathBuf> {
        let memberships = fs::read_to_string(self.path("cgroup")).unwrap();
        let own = memberships
            .lines()
            .filter(|line| line.contains("/thawbox-vm-"));
        let folders = own.map(|line| {
            let (controllers, path) = line.split_once(':').unwrap().1.split_once(':').unwrap();
            PathBuf::from(format!("/sys/fs/cgroup/{controllers}{path}"))
        });
        folders.collect()
    }

    /// The first word of whichever of these files its cgroups have.
    fn limit(&self, names: &[&str]) -> u64 {
        let cgroups = self.cgroups();
        let files = cgroups
            .iter()
            .flat_map(|folder| names.iter().map(|name| folder.join(name)));
        let text = files.flat_map(fs::read_to_string).next().unwrap();
        text.split_whitespace().next().unwrap().parse().unwrap()
    }

    /// Says so if the test must be skipped for want of Firecracker.
    fn is_firecracker(&self) -> bool {
        let is = self.status("Name").starts_with("firecracker");
        if !is {
            // Past the test runner, which would hide it.
            let test = std::thread::current().name().unwrap_or_default().to_owned();
            let note = format!("SKIPPED {test}: it needs Firecracker\n");
            nix::unistd::write(std::io::stderr(), note.as_bytes()).unwrap();
        }
        is
    }
}

fn field(status: &Path, name: &str) -> String {
    let status = fs::read_to_string(status).unwrap();
    let value = status
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.unwrap().trim().into()
}

fn one_sandbox(fleet: &Fleet, name: &str) -> (Node, Sandbox, Vm) {
    let node = fleet.start(name);
    let sandbox = node.create();
    (node, sandbox, Vm::of(fleet, name))
}

#[test]
fn each_vm_is_a_user_of_its_own_without_privileges_and_under_seccomp() {
    let fleet = Fleet::new();
    let running = ["a", "b"].map(|name| one_sandbox(&fleet, name));
    let uids = running.each_ref().map(|(_, _, vm)| {
        let uid = fs::metadata(vm.path("")).unwrap().uid();
        assert!(uid > 65535);
        assert_eq!(
            vm.status("Uid"),
            [uid; 4].map(|id| id.to_string()).join("\t")
        );
        assert_eq!(vm.status("Gid"), vm.status("Uid"));
        assert_eq!(vm.status("Groups"), "");
        assert_eq!(vm.status("CapPrm"), "0000000000000000");
        assert_eq!(vm.status("NoNewPrivs"), "1");
        for thread in fs::read_dir(vm.path("task")).unwrap() {
            let status = thread.unwrap().path().join("status");
            // KVM's own workers run no code of the hypervisor's, and QEMU's may just have ended.
            if fs::read_to_string(&status).is_ok_and(|text| !text.starts_with("Name:\tkvm-")) {
                assert_eq!(field(&status, "Seccomp"), "2");
            }
        }
        uid
    });
    assert_ne!(uids[0], uids[1]);
}

#[test]
fn a_hypervisor_sees_its_jail_and_other_users_see_no_volume() {
    let fleet = Fleet::new();
    let (node, _sandbox, vm) = one_sandbox(&fleet, "a");
    for absent in ["etc/passwd", "proc/1", "sys", "tmp", "var"] {
        assert!(!vm.path("root").join(absent).exists(), "{absent}");
    }
    assert_eq!(fs::read(vm.path("environ")).unwrap(), b"");
    for kind in ["mnt", "net"] {
        let of = |pid| fs::read_link(format!("/proc/{pid}/ns/{kind}")).unwrap();
        assert_ne!(of(vm.0), of(node.pid()));
    }

    let volumes = fleet.data_dir("a").join("mnt");
    assert_eq!(mounts_under(fleet.dir()), [volumes.as_path()]);
    let reads_a_volume = |uid| {
        // The folder is entered as root, so that its parents' modes play no part.
        let script =
            format!("cd \"$0\" && setpriv --reuid {uid} head -qc1 $(seq 2 9) | grep -qa ''");
        let mut shell = Command::new("sh");
        shell
            .args(["-c", &script])
            .arg(&volumes)
            .output()
            .unwrap()
            .status
            .success()
    };
    assert!(reads_a_volume(0));
    assert!(!reads_a_volume(65534));
}

#[test]
fn a_vm_has_limits_that_go_with_it_however_it_ends() {
    let fleet = Fleet::new();
    let mut node = fleet.start("a");
    let limited = |node: &Node| {
        let sandbox = node.create();
        let (vm, resources) = (Vm::of(&fleet, "a"), sandbox.info()["resources"].take());
        let [vcpu, memory_mib] = ["vcpu", "memory_mib"].map(|key| resources[key].as_u64().unwrap());
        let memory = vm.limit(&["memory.max", "memory.limit_in_bytes"]);
        assert!((memory_mib + 1..memory_mib + 512).contains(&(memory / MIB)));
        assert_eq!(
            vm.limit(&["cpu.max", "cpu.cfs_quota_us"]),
            (vcpu + 1) * 100_000
        );
        assert!(vm.limit(&["pids.max"]) < 200);
        (sandbox, vm.cgroups(), vm)
    };
    let gone = |cgroups: &[PathBuf]| !cgroups.iter().any(|folder| folder.exists());

    let (sandbox, cgroups, _) = limited(&node);
    sandbox.delete();
    assert!(gone(&cgroups));

    let (sandbox, cgroups, vm) = limited(&node);
    kill(vm.0, Signal::SIGKILL).unwrap();
    wait_until("the sandbox to fail", || {
        sandbox.info()["state"] == "failed"
    });
    assert!(gone(&cgroups));

    let (_, cgroups, _) = limited(&node);
    node.end(Signal::SIGKILL);
    assert!(!gone(&cgroups));
    let _node = fleet.start("a");
    assert!(gone(&cgroups));
}

#[test]
fn a_guest_that_has_written_nearly_all_its_memory_can_be_saved() {
    let fleet = Fleet::new();
    let (_node, sandbox, vm) = one_sandbox(&fleet, "a");
    let before = vm.private_bytes();
    // Zeros dirty a page as well as anything, and cost the store nothing.
    sandbox.sh("sudo mount -o remount,size=100% /dev/shm; head -c 350M /dev/zero > /dev/shm/a");
    assert!(vm.private_bytes() > before + 300 * MIB);
    sandbox.act("checkpoint");
    assert_eq!(sandbox.sh("stat -c %s /dev/shm/a"), (350 * MIB).to_string());
    assert_eq!(Vm::of(&fleet, "a").0, vm.0);
}

#[test]
fn memory_is_saved_in_parts_from_a_small_inert_data_directory_with_a_long_path() {
    let fleet = Fleet::new();
    let disk = SmallDisk::mount(&fleet, 512 * MIB);
    let point = mounts_under(fleet.dir()).remove(0);
    let inert = MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount(None::<&str>, &point, None::<&str>, inert, None::<&str>).unwrap();
    let node = (fleet.node("a"))
        .flag("data-dir", disk.data_dir().join("long,-".repeat(40)))
        .flag("cache-size", "1MiB")
        .flag("min-free-space", "16MiB")
        .start();
    let sandbox = node.create();
    sandbox.upload_noise("/dev/shm/held", 48 * MIB);

    disk.leave(24 * MIB);
    sandbox.act("suspend");
    disk.release();
    sandbox.act("wake");
    sandbox.assert_noise("/dev/shm/held", 48 * MIB);
}

#[test]
fn however_a_guest_stops_it_is_reported_with_the_end_of_its_console() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    for (key, last_words) in [('c', "Kernel panic"), ('b', "99999"), ('o', "reboot: ")] {
        let sandbox = node.create();
        let logged = node.log().len();
        if key == 'b' {
            sandbox.sh("seq 90000 99999 | sudo tee /dev/ttyS0 > /dev/null");
        }
        let script = format!("echo {key} > /proc/sysrq-trigger; sleep 600");
        sandbox.post(
            ":exec",
            json!({"command": ["sh", "-c", script], "user": "root"}),
        );
        wait_until("the sandbox to fail", || {
            sandbox.info()["state"] == "failed"
        });
        let report = sandbox.info().to_string();
        assert!(report.contains("the guest shut down"), "{report}");
        assert!(report.contains(last_words), "{report}");
        // The flood was 70 KB.
        assert!(report.len() < 24 << 10 && node.log().len() - logged < 48 << 10);
        wait_until("the VM to go", || vms_under(fleet.dir()).is_empty());
    }
}

#[test]
fn firecracker_has_only_its_own_files_and_cannot_write_the_shared_memory() {
    let fleet = Fleet::new();
    let (_node, _sandbox, vm) = one_sandbox(&fleet, "a");
    if !vm.is_firecracker() {
        return;
    }
    let mounts = fs::read_to_string(vm.path("mounts")).unwrap();
    let mounts = mounts.lines().map(|line| {
        let fields: Vec<_> = line.split(' ').collect();
        (fields[1], &fields[3][..2])
    });
    let mut mounts: Vec<_> = mounts.collect();
    mounts.sort_unstable();
    assert_eq!(
        mounts,
        [
            ("/", "rw"),
            ("/diff", "rw"),
            ("/disk", "rw"),
            ("/memory", "ro")
        ]
    );
}

#[test]
fn firecracker_gives_a_woken_guest_entropy() {
    let fleet = Fleet::new();
    let (_node, sandbox, vm) = one_sandbox(&fleet, "a");
    if !vm.is_firecracker() {
        return;
    }
    assert_eq!(
        sandbox.sh("cat /sys/class/misc/hw_random/rng_current"),
        "virtio_rng.0"
    );
    assert_eq!(sandbox.sh("sudo head -c 4096 /dev/hwrng | wc -c"), "4096");
}

#[test]
fn firecracker_gives_freed_memory_back_and_the_guest_can_use_it_again() {
    let fleet = Fleet::new();
    let (_node, sandbox, vm) = one_sandbox(&fleet, "a");
    if !vm.is_firecracker() {
        return;
    }
    sandbox.upload_noise("/dev/shm/kept", MIB);
    sandbox.sh("yes | head -c 100M > /dev/shm/freed");
    sandbox.act("checkpoint");
    let full = vm.private_bytes();
    sandbox.sh("rm /dev/shm/freed");
    wait_until("memory to come back", || {
        vm.private_bytes() < full - 60 * MIB
    });

    // The snapshot still has the old bytes in those pages.
    sandbox.act("suspend");
    sandbox.act("wake");
    sandbox.sh("python3 -c 'assert bytearray(100 << 20).count(0) == 100 << 20'");
    sandbox.assert_noise("/dev/shm/kept", MIB);
}

#[test]
fn firecracker_hides_what_a_cpu_template_masks_and_wakes_only_under_the_same() {
    const HAS_MOVBE: &str = "grep -qw movbe /proc/cpuinfo && echo yes || echo no";
    let fleet = Fleet::new();
    let (plain, sandbox, vm) = one_sandbox(&fleet, "a");
    if !vm.is_firecracker() {
        return;
    }
    assert_eq!(sandbox.sh(HAS_MOVBE), "yes");

    let file = fleet.dir().join("template.json");
    let without_movbe =
        json!({"register": "ecx", "bitmap": format!("0b{}0{}", "x".repeat(9), "x".repeat(22))});
    let leaf = json!({"leaf": "0x1", "subleaf": "0x0", "flags": 0, "modifiers": [without_movbe]});
    fs::write(&file, json!({"cpuid_modifiers": [leaf]}).to_string()).unwrap();
    let mut masking = fleet.node("b").flag("cpu-template", &file).start();
    let masked = masking.create();
    assert_eq!(masked.sh(HAS_MOVBE), "no");

    assert!(masking.stop().success());
    let refusal = masked.via(&plain).post(":wake", json!({}));
    let said = match refusal.status {
        202 => plain.api.finish(&refusal).to_string(),
        _ => refusal.text(),
    };
    assert!(said.contains("with template"), "{said}");
}
