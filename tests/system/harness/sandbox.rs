//! One sandbox, as one node shows it.

use std::io::Read;

use reqwest::Method;
use reqwest::blocking::{Body, RequestBuilder};
use serde_json::{Value, json};

use super::{Api, Call, Json, Node, Reply, Session, noise, succeeded, wait_for};

pub struct Sandbox {
    pub id: String,
    pub api: Api,
}

impl Sandbox {
    pub fn new(api: &Api, id: &str) -> Self {
        Self {
            id: id.into(),
            api: api.clone(),
        }
    }

    /// The same sandbox, with its calls sent to another node.
    pub fn via(&self, node: &Node) -> Self {
        Self::new(&node.api, &self.id)
    }

    pub fn path(&self, rest: &str) -> String {
        format!("/v1/sandboxes/{}{rest}", self.id)
    }

    pub fn get(&self, rest: &str) -> Reply {
        self.api.get(&self.path(rest))
    }

    pub fn post(&self, rest: &str, body: Value) -> Reply {
        self.api.post(&self.path(rest), body)
    }

    #[track_caller]
    pub fn info(&self) -> Value {
        self.get("").json(200)
    }

    /// The state, and the reason that the condition `ready` gives for it.
    #[track_caller]
    pub fn condition(&self) -> [String; 2] {
        let info = self.info();
        let mut conditions = info.items("conditions").iter();
        let ready = conditions.find(|each| each["condition_type"] == "ready");
        [info.text("state"), ready.unwrap().text("reason")].map(String::from)
    }

    /// Waits for the condition `ready` to give this reason, and returns the state.
    #[track_caller]
    pub fn wait_for_reason(&self, wanted: &str) -> String {
        wait_for(wanted, || {
            let [state, reason] = self.condition();
            (reason == wanted).then_some(state)
        })
    }

    /// Runs an operation such as `suspend` to its end, good or bad.
    #[track_caller]
    pub fn attempt(&self, action: &str) -> Value {
        self.api
            .operate(&self.path(&format!(":{action}")), json!({}))
    }

    /// Runs an operation that must succeed, and returns its result.
    #[track_caller]
    pub fn act(&self, action: &str) -> Value {
        self.act_with(action, json!({}))
    }

    #[track_caller]
    pub fn act_with(&self, action: &str, request: Value) -> Value {
        succeeded(self.api.operate(&self.path(&format!(":{action}")), request))
    }

    #[track_caller]
    pub fn wake_on(&self, node: &Node) -> Self {
        let woken = self.via(node);
        woken.act_with("wake", json!({"node": node.name}));
        woken
    }

    #[track_caller]
    pub fn fork(&self, request: Value) -> Vec<Self> {
        let result = self.act_with("fork", request);
        let ids = result.items("sandbox_ids").iter();
        ids.map(|id| Self::new(&self.api, id.as_str().unwrap()))
            .collect()
    }

    #[track_caller]
    pub fn delete(&self) {
        succeeded(self.api.finish(&self.api.delete(&self.path(""))));
    }

    #[track_caller]
    pub fn exec(&self, request: Value) -> Value {
        self.post(":exec", request).json(200)
    }

    /// Runs a script that must succeed, and returns its output without the last newline.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let ended = self.exec(json!({"command": ["sh", "-ec", script]}));
        let [stdout, stderr] = ["stdout_base64", "stderr_base64"]
            .map(|stream| String::from_utf8_lossy(&ended.decoded(stream)).into_owned());
        assert_eq!(ended["exit_code"], 0, "`{script}` said: {stdout}{stderr}");
        stdout.trim_end().into()
    }

    /// Makes the guest's next read of a file come from its disk.
    #[track_caller]
    pub fn drop_caches(&self) {
        self.sh("sync; sudo sh -c 'echo 3 > /proc/sys/vm/drop_caches'");
    }

    /// Registers a command, which starts when the session is first attached.
    #[track_caller]
    pub fn command(&self, request: Value) -> Session {
        Session::new(&self.post("/commands", request).json(201))
    }

    /// Starts a script, and returns once it has printed something.
    #[track_caller]
    pub fn spawn(&self, script: &str) -> Session {
        let session = self.command(json!({"command": ["sh", "-ec", script]}));
        session.events(&self.api, None).until("stdout");
        session
    }

    /// Opens another session on a process.
    #[track_caller]
    pub fn attach(&self, process_id: &str) -> Session {
        let path = format!("/processes/{process_id}:attach");
        Session::new(&self.post(&path, json!({})).json(201))
    }

    /// A request to a route under `files`, such as `:stat`.
    pub fn file(&self, method: Method, route: &str, path: &str) -> RequestBuilder {
        let route = self.path(&format!("/files{route}"));
        self.api.request(method, &route).query(&[("path", path)])
    }

    #[track_caller]
    pub fn upload(&self, path: &str, body: impl Into<Body>) -> Value {
        self.file(Method::PUT, "", path)
            .body(body)
            .reply()
            .json(200)
    }

    #[track_caller]
    pub fn download(&self, path: &str) -> Vec<u8> {
        let reply = self.file(Method::GET, "", path).reply();
        assert_eq!(reply.status, 200, "{}", reply.text());
        reply.body.into()
    }

    /// Writes a file of [`noise`] seeded with its path, far faster than the guest could make one.
    #[track_caller]
    pub fn upload_noise(&self, path: &str, length: u64) {
        let entry = self.upload(path, Body::sized(noise(path).take(length), length));
        assert_eq!(entry["size"], length);
    }

    #[track_caller]
    pub fn assert_noise(&self, path: &str, length: u64) {
        let bytes = self.download(path);
        assert_eq!(bytes.len() as u64, length, "the length of {path}");
        let whole = bytes == super::noise_bytes(path, length);
        assert!(whole, "{path} has other bytes than were written");
    }
}
