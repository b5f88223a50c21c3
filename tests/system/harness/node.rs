//! One `thawbox serve` process.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use super::leftovers::descriptors;
use super::network::Host;
use super::scratch::{Scratch, run_dir, sweep};
use super::{API_KEY, Api, BINARY, Sandbox, is_stopped, succeeded, wait_for, wait_until};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Runs a command with `$1` as its `/etc/hosts`. The new namespace starts with
/// copies of other tests' mounts under `$2`, which would keep those alive.
const WITH_HOSTS: &str = r#"
    findmnt --raw --output TARGET | grep "^$2/" | xargs -r umount --lazy --no-canonicalize --quiet
    mount --bind "$1" /etc/hosts && shift 2 && exec "$@"
"#;

/// A node that is yet to start. It inherits no variable from the test.
pub struct Launch {
    scratch: Arc<Scratch>,
    name: String,
    data_dir: PathBuf,
    flags: BTreeMap<&'static str, OsString>,
    env: BTreeMap<&'static str, OsString>,
    loopback_name: Option<String>,
    host: Option<Arc<Host>>,
    binary: PathBuf,
}

impl Launch {
    pub(super) fn new(scratch: Arc<Scratch>, name: &str, data_dir: PathBuf) -> Self {
        Self {
            scratch,
            name: name.into(),
            flags: [
                ("node-name", name.into()),
                ("data-dir", data_dir.clone().into()),
            ]
            .into(),
            env: [("PATH", PATH.into())].into(),
            data_dir,
            loopback_name: None,
            host: None,
            binary: BINARY.into(),
        }
    }

    pub fn flag(mut self, name: &'static str, value: impl Into<OsString>) -> Self {
        self.flags.insert(name, value.into());
        self
    }

    pub fn env(mut self, name: &'static str, value: impl Into<OsString>) -> Self {
        self.env.insert(name, value.into());
        self
    }

    /// Leaves out a flag or a variable.
    pub fn without(mut self, name: &str) -> Self {
        self.flags.remove(name);
        self.env.remove(name);
        self
    }

    /// Makes `host` a name of loopback, for this node alone.
    pub(super) fn resolving(mut self, host: String) -> Self {
        self.loopback_name = Some(host);
        self
    }

    /// Runs it in a network namespace, where it has the same URL at every start.
    pub(super) fn on(mut self, host: Arc<Host>) -> Self {
        let listen = format!("{}:7070", host.address);
        self.host = Some(host);
        self.flag("listen", listen)
            .env("THAWBOX_ALLOW_EMULATION", "true")
    }

    /// Runs another build than the one under test.
    pub fn binary(mut self, binary: impl Into<PathBuf>) -> Self {
        self.binary = binary.into();
        self
    }

    /// Waits until the node can create a sandbox.
    pub fn start(self) -> Node {
        let mut node = self.listen();
        node.wait_until_ready();
        node
    }

    /// Waits only until the node has an address.
    pub fn listen(self) -> Node {
        let name = self.name.clone();
        let mut process = self.spawn();
        let url = wait_for("the node to listen", || {
            process.assert_alive();
            let printed = fs::read_to_string(&process.stdout).unwrap();
            let (url, _) = printed.split_once("listening on ")?.1.split_once('\n')?;
            Some(url.to_owned())
        });
        Node {
            name,
            api: Api::new(&url, API_KEY),
            first_descriptors: descriptors(process.pid()),
            process,
        }
    }

    /// Expects the node to exit with an error, and returns what it said.
    pub fn refusal(self) -> String {
        let mut process = self.spawn();
        assert!(!process.wait().success(), "the node exited with 0");
        process.log()
    }

    /// Runs another command that takes a node's options.
    pub fn run(self, words: &[&str]) -> std::process::Output {
        let mut command = Command::new(&self.binary);
        command.args(words).env_clear().envs(&self.env);
        for (name, value) in &self.flags {
            command.arg(format!("--{name}")).arg(value);
        }
        command.output().unwrap()
    }

    fn spawn(self) -> Process {
        let file = |kind| self.scratch.path().join(format!("{}.{kind}", self.name));
        let (stdout, log) = (file("out"), file("log"));
        if let Ok(earlier) = fs::read(&log) {
            let mut options = File::options();
            let all = options.create(true).append(true).open(file("log.earlier"));
            all.unwrap().write_all(&earlier).unwrap();
        }
        let mut command = match &self.host {
            Some(host) => host.command(&self.binary),
            None => Command::new(&self.binary),
        };
        if let Some(host) = &self.loopback_name {
            fs::write(file("hosts"), format!("127.0.0.1 localhost {host}\n")).unwrap();
            command = Command::new("unshare");
            command.args(["--mount", "sh", "-c", WITH_HOSTS, "sh"]);
            command.arg(file("hosts")).arg(run_dir()).arg(&self.binary);
        }
        command.arg("serve").env_clear().envs(&self.env);
        for (name, value) in &self.flags {
            command.arg(format!("--{name}")).arg(value);
        }
        command
            .stdin(Stdio::null())
            .stdout(File::create(&stdout).unwrap())
            .stderr(File::create(&log).unwrap());
        Process {
            child: command.spawn().unwrap(),
            data_dir: self.data_dir,
            stdout,
            log,
            _scratch: self.scratch,
        }
    }
}

pub struct Node {
    pub name: String,
    pub api: Api,
    pub(super) first_descriptors: Vec<String>,
    process: Process,
}

impl Node {
    pub fn wait_until_ready(&mut self) {
        wait_until("the node to be ready", || {
            self.process.assert_alive();
            self.api.get("/readyz").status == 200
        });
    }

    /// A running sandbox of the template `base`, on this node.
    #[track_caller]
    pub fn create(&self) -> Sandbox {
        self.create_with(json!({"template": "base"}))
    }

    /// On this node, unless the request has a `node`. A null one leaves the choice to the fleet.
    #[track_caller]
    pub fn create_with(&self, mut request: Value) -> Sandbox {
        let fields = request.as_object_mut().unwrap();
        fields.entry("node").or_insert(json!(self.name));
        let result = succeeded(self.api.operate("/v1/sandboxes", request));
        Sandbox::new(&self.api, result["sandbox_id"].as_str().unwrap())
    }

    pub fn pid(&self) -> Pid {
        self.process.pid()
    }

    /// Stops the node's process, but not its VMs.
    pub fn freeze(&self) {
        kill(self.pid(), Signal::SIGSTOP).unwrap();
        wait_until("the node to stop", || is_stopped(self.pid()));
    }

    pub fn thaw(&self) {
        kill(self.pid(), Signal::SIGCONT).unwrap();
    }

    /// What this start of the node has logged so far.
    pub fn log(&self) -> String {
        self.process.log()
    }

    /// Sends SIGTERM and waits for the exit.
    pub fn stop(&mut self) -> ExitStatus {
        self.end(Signal::SIGTERM)
    }

    /// Signals the node and waits for the exit. What it leaves behind stays until the test ends.
    pub fn end(&mut self, signal: Signal) -> ExitStatus {
        self.process.assert_alive();
        kill(self.pid(), signal).unwrap();
        self.process.wait()
    }
}

struct Process {
    child: Child,
    data_dir: PathBuf,
    stdout: PathBuf,
    log: PathBuf,
    /// The folder must outlive what runs in it.
    _scratch: Arc<Scratch>,
}

impl Process {
    fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }

    fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    fn wait(&mut self) -> ExitStatus {
        wait_for("the node to exit", || self.child.try_wait().unwrap())
    }

    fn assert_alive(&mut self) {
        assert_eq!(self.child.try_wait().unwrap(), None, "the node exited");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let _ = self.child.kill();
            sweep(&self.data_dir);
            let _ = self.child.wait();
        }
    }
}
