//! Plain HTTP calls to one node, and assertions on their replies.

use std::sync::LazyLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use reqwest::Method;
use reqwest::blocking::{Client, RequestBuilder, Response};
use reqwest::header::HeaderMap;
use serde_json::Value;

use super::PATIENCE;

/// Keeps no idle connection, since a later node may get an earlier one's port.
static CLIENT: LazyLock<Client> = LazyLock::new(|| {
    let builder = Client::builder().no_proxy().tls_certs_only([]);
    builder
        .pool_max_idle_per_host(0)
        .timeout(PATIENCE)
        .build()
        .unwrap()
});

#[derive(Clone)]
pub struct Api {
    pub url: String,
    key: String,
}

impl Api {
    pub fn new(url: &str, key: &str) -> Self {
        Self {
            url: url.into(),
            key: key.into(),
        }
    }

    pub fn anonymous(&self, method: Method, path: &str) -> RequestBuilder {
        CLIENT.request(method, format!("{}{path}", self.url))
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.anonymous(method, path).bearer_auth(&self.key)
    }

    pub fn get(&self, path: &str) -> Reply {
        self.request(Method::GET, path).reply()
    }

    pub fn post(&self, path: &str, body: Value) -> Reply {
        self.request(Method::POST, path).json(&body).reply()
    }

    pub fn delete(&self, path: &str) -> Reply {
        self.request(Method::DELETE, path).reply()
    }

    /// Makes a lifecycle call, and returns its operation once that has ended.
    #[track_caller]
    pub fn operate(&self, path: &str, body: Value) -> Value {
        self.finish(&self.post(path, body))
    }

    /// Waits for the operation that a lifecycle call began.
    #[track_caller]
    pub fn finish(&self, accepted: &Reply) -> Value {
        let path = format!("/v1/operations/{}", accepted.json(202).text("operation_id"));
        let wait = format!("wait={}", PATIENCE.as_secs() - 10);
        let request = self.request(Method::GET, &path).header("prefer", wait);
        let operation = request.reply().json(200);
        let ended = !matches!(operation.text("state"), "queued" | "running");
        assert!(ended, "the operation hangs: {operation}");
        operation
    }

    /// The code of a lifecycle call that cannot be served now. A node that
    /// knows so at once refuses the call; otherwise the operation fails.
    #[track_caller]
    pub fn unavailable(&self, path: &str, body: Value) -> String {
        let reply = self.post(path, body);
        if reply.status == 202 {
            return failure(self.finish(&reply)).0;
        }
        let error = reply.json(503);
        assert_eq!(error["retryable"], true);
        reply.header("retry-after").parse::<u32>().unwrap();
        error.text("code").into()
    }

    /// The items on the first page of a list.
    #[track_caller]
    pub fn list(&self, path: &str) -> Vec<Value> {
        self.get(path).json(200).items("data").to_vec()
    }

    /// The sum of the samples of a metric that have all these labels, such as `state="paused"`.
    #[track_caller]
    pub fn metric(&self, name: &str, labels: &[&str]) -> u64 {
        let page = self.get("/metrics");
        assert_eq!(page.status, 200, "{}", page.text());
        page.text()
            .lines()
            .filter(|line| line.split(['{', ' ']).next() == Some(name))
            .filter(|line| labels.iter().all(|label| line.contains(label)))
            .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
            .sum()
    }
}

pub trait Call {
    /// Sends the request and reads the whole reply.
    fn reply(self) -> Reply;
}

impl Call for RequestBuilder {
    fn reply(self) -> Reply {
        self.send().unwrap().into()
    }
}

pub struct Reply {
    pub status: u16,
    pub body: Bytes,
    headers: HeaderMap,
}

impl From<Response> for Reply {
    fn from(response: Response) -> Self {
        Self {
            status: response.status().as_u16(),
            headers: response.headers().clone(),
            body: response.bytes().unwrap(),
        }
    }
}

impl Reply {
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn header(&self, name: &str) -> &str {
        let Some(value) = self.headers.get(name) else {
            panic!("no {name} in {:?}", self.headers)
        };
        value.to_str().unwrap()
    }

    /// The body of a reply that must have this status.
    #[track_caller]
    pub fn json(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.text());
        assert_eq!(self.header("content-type"), "application/json");
        serde_json::from_slice(&self.body).unwrap()
    }

    /// The body of a reply that must be this error.
    #[track_caller]
    pub fn error(&self, status: u16, code: &str) -> Value {
        let error = self.json(status);
        assert_eq!(error["code"], code, "{error}");
        assert_eq!(error["request_id"], self.header("x-request-id"));
        error
    }
}

/// Fields that must be there.
pub trait Json {
    fn text(&self, field: &str) -> &str;
    fn number(&self, field: &str) -> u64;
    fn items(&self, field: &str) -> &[Value];
    fn decoded(&self, field: &str) -> Vec<u8>;
}

impl Json for Value {
    #[track_caller]
    fn text(&self, field: &str) -> &str {
        required(self[field].as_str(), field, self)
    }

    #[track_caller]
    fn number(&self, field: &str) -> u64 {
        required(self[field].as_u64(), field, self)
    }

    #[track_caller]
    fn items(&self, field: &str) -> &[Value] {
        required(self[field].as_array(), field, self).as_slice()
    }

    #[track_caller]
    fn decoded(&self, field: &str) -> Vec<u8> {
        BASE64_STANDARD.decode(self.text(field)).unwrap()
    }
}

#[track_caller]
fn required<T>(found: Option<T>, field: &str, object: &Value) -> T {
    let Some(found) = found else {
        panic!("`{field}` is missing or of another type in {object}")
    };
    found
}

/// The result of an operation that must have succeeded.
#[track_caller]
pub fn succeeded(mut operation: Value) -> Value {
    assert_eq!(operation["state"], "succeeded", "{operation}");
    operation["result"].take()
}

/// The code and the error of an operation that must have failed.
#[track_caller]
pub fn failure(operation: Value) -> (String, String) {
    assert_eq!(operation["state"], "failed", "{operation}");
    let code = operation.text("terminal_error_code").into();
    (code, operation["terminal_error"].to_string())
}
