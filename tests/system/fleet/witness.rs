//! A client that never gives up, and a sandbox's history as such a client knows it.
//!
//! Each write adds a new word to a list in the guest's memory and on its disk,
//! and is answered with the list. Only words whose answer arrived are judged:
//! the others may have been written, or may yet be.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use reqwest::Method;
use reqwest::blocking::RequestBuilder;
use serde_json::{Value, json};

use crate::harness::{Api, Json, Node, wait_for};

/// After this long a node is taken for frozen, and the next is asked.
const IMPATIENCE: Duration = Duration::from_secs(20);

/// Also replaces one of two blobs, which leaves garbage for the collector.
const WRITE: &str = "
    echo $1 | tee -a /dev/shm/words >> words
    head -c 256K /dev/urandom | tee /dev/shm/blob-$2 > blob-$2
    cat /dev/shm/words";

/// Compares memory with what the disk itself holds.
const AUDIT: &str = "
    sync; sudo sh -c 'echo 3 > /proc/sys/vm/drop_caches'
    for file in words blob-*; do cmp $file /dev/shm/$file; done
    cat /dev/shm/words";

/// Asks each node in turn, whatever has become of it.
pub struct Client {
    apis: Vec<Api>,
    turn: AtomicUsize,
}

impl Client {
    pub fn new(nodes: &[Node]) -> Self {
        Self {
            apis: nodes.iter().map(|node| node.api.clone()).collect(),
            turn: AtomicUsize::new(0),
        }
    }

    /// The status and body, unless the node did not answer or said to try again.
    fn once(&self, request: impl Fn(&Api) -> RequestBuilder) -> Option<(u16, Value)> {
        let api = &self.apis[self.turn.fetch_add(1, Ordering::Relaxed) % self.apis.len()];
        let response = request(api).timeout(IMPATIENCE).send().ok()?;
        let status = response.status().as_u16();
        let body = serde_json::from_slice(&response.bytes().ok()?).unwrap_or(Value::Null);
        assert!(status < 500 || status == 503, "{status}: {body}");
        (status != 503).then_some((status, body))
    }

    #[track_caller]
    pub fn insist(&self, method: Method, path: &str, body: &Value) -> (u16, Value) {
        let key = uuid::Uuid::now_v7().to_string();
        wait_for(&format!("an answer to {method} {path}"), || {
            self.once(|api| match api.request(method.clone(), path) {
                request if body.is_null() => request.header("idempotency-key", &key),
                request => request.header("idempotency-key", &key).json(body),
            })
        })
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        let (status, body) = self.insist(Method::GET, path, &Value::Null);
        assert_eq!(status, 200, "{path}: {body}");
        body
    }

    /// The result of a lifecycle call, or else its refusal or its failed operation.
    #[track_caller]
    pub fn operate(&self, method: Method, path: &str, body: &Value) -> Result<Value, Value> {
        let (status, accepted) = self.insist(method, path, body);
        if status != 202 {
            return Err(accepted);
        }
        let path = format!("/v1/operations/{}", accepted.text("operation_id"));
        wait_for(&format!("the end of {accepted}"), || {
            let (status, mut operation) =
                self.once(|api| api.request(Method::GET, &path).header("prefer", "wait=10"))?;
            assert_eq!(status, 200, "{operation}");
            match operation.text("state") {
                "queued" | "running" => None,
                "succeeded" => Some(Ok(operation["result"].take())),
                _ => Some(Err(operation)),
            }
        })
    }
}

/// What one sandbox must remember. Nothing else may write to it.
#[derive(Clone)]
pub struct Witness<'a> {
    client: &'a Client,
    pub id: String,
    /// The words that it has, in order.
    history: Vec<String>,
    /// With those that a failover has lost, and that only a stale copy could show again.
    acknowledged: HashSet<String>,
    /// Its `last_failover` before the newest acknowledged call was sent.
    failover: Value,
}

/// The sandbox's node died before it had any snapshot.
#[derive(Debug)]
pub struct Failed;

impl<'a> Witness<'a> {
    pub fn of_new(client: &'a Client, id: &str) -> Self {
        Self {
            client,
            id: id.into(),
            history: Vec::new(),
            acknowledged: HashSet::new(),
            failover: Value::Null,
        }
    }

    /// Follows a sandbox that was made from this one as it is now.
    pub fn of_copy(&self, id: &str) -> Self {
        Self {
            id: id.into(),
            failover: Value::Null,
            ..self.clone()
        }
    }

    pub fn path(&self, rest: &str) -> String {
        format!("/v1/sandboxes/{}{rest}", self.id)
    }

    pub fn info(&self) -> Value {
        self.client.get(&self.path(""))
    }

    pub fn snapshots(&self) -> Value {
        self.client.get(&self.path("/snapshots?limit=1000"))
    }

    pub fn act(&self, action: &str, request: &Value) -> Result<Value, Value> {
        let path = self.path(&format!(":{action}"));
        self.client.operate(Method::POST, &path, request)
    }

    pub fn delete(&self) {
        let deleted = (self.client).operate(Method::DELETE, &self.path(""), &Value::Null);
        deleted.unwrap();
    }

    pub fn words(&self) -> usize {
        self.history.len()
    }

    /// Forgets the words after the first `count`.
    pub fn rewind(&mut self, count: usize) {
        self.history.truncate(count);
    }

    /// Writes a word, and returns how many earlier ones a failover has lost.
    pub fn write(&mut self) -> Result<usize, Failed> {
        let failover_before = self.info()["last_failover"].take();
        let (word, mut words) = self.run(WRITE)?;
        self.acknowledged.insert(word.clone());
        words.retain(|word| self.acknowledged.contains(word));
        let (id, history) = (&self.id, &self.history);
        assert!(
            words.last() == Some(&word) && history.starts_with(&words[..words.len() - 1]),
            "two copies of {id} have answered: one had {history:?}, and one has {words:?}"
        );
        let lost = history.len() + 1 - words.len();
        if lost > 0 {
            let info = self.info();
            assert_ne!(
                info["last_failover"], self.failover,
                "{id} lost {lost} writes and reports no new failover: {info}"
            );
        }
        (self.history, self.failover) = (words, failover_before);
        Ok(lost)
    }

    /// Checks that memory and disk agree, and hold exactly the history.
    pub fn audit(&self) {
        let (_, mut words) = self.run(AUDIT).unwrap();
        words.retain(|word| self.acknowledged.contains(word));
        assert_eq!(words, self.history, "in {}", self.id);
    }

    /// Runs a script, with a new word at each try, until one is answered. Returns that word and the output.
    fn run(&self, script: &str) -> Result<(String, Vec<String>), Failed> {
        wait_for(&format!("{} to answer", self.id), || {
            let word = format!("{:016x}", rand::random::<u64>());
            let blob = (self.history.len() % 2).to_string();
            let command = ["flock", "/dev/shm", "sh", "-ec", script, "sh", &word, &blob];
            let request = json!({"command": command});
            let exec = |api: &Api| {
                api.request(Method::POST, &self.path(":exec"))
                    .json(&request)
            };
            let (status, reply) = self.client.once(exec)?;
            if status == 200 {
                let [said, complaint] = ["stdout_base64", "stderr_base64"]
                    .map(|stream| String::from_utf8_lossy(&reply.decoded(stream)).into_owned());
                assert_eq!(reply["exit_code"], 0, "in {}: {said}{complaint}", self.id);
                return Some(Ok((word, said.lines().map(String::from).collect())));
            }
            // A failover takes the process away, and a wake that the bucket failed must be asked for again.
            assert!(matches!(status, 404 | 409), "{status}: {reply}");
            let info = self.info();
            match info.text("state") {
                "failed" => return Some(Err(Failed)),
                "suspended" => drop(self.act("wake", &json!({}))),
                _ => {}
            }
            None
        })
    }
}
