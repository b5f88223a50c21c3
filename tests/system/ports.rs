//! A sandbox's ports, through a node that does not own it.

mod forwarding;
mod http;

use std::io::{Read, Write};
use std::net::TcpStream;

use reqwest::Method;
use reqwest::blocking::RequestBuilder;
use reqwest::header::{HeaderMap, HeaderName};
use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{self, WebSocket};

use crate::cli::{Run, at};
use crate::harness::{
    Api, Call, Fleet, Json, Node, PATIENCE, Reply, Sandbox, succeeded, wait_until,
};

const TOKEN: &str = "e2b-traffic-access-token";
const TOKEN_IN_WORDS: &str = "E2B-Traffic-Access-Token";

/// A way to one port.
#[derive(Clone)]
struct Way {
    api: Api,
    headers: HeaderMap,
}

impl Way {
    fn by_headers(sandbox: &Sandbox, port: u16) -> Self {
        let told = sandbox.get(&format!("/ports/{port}")).json(200);
        let headers = told["headers"].as_object().unwrap().iter();
        let bare = Self {
            api: sandbox.api.clone(),
            headers: HeaderMap::new(),
        };
        headers.fold(bare, |way, (name, value)| {
            way.with(name, value.as_str().unwrap())
        })
    }

    fn by_name(sandbox: &Sandbox, port: u16) -> Self {
        let told = sandbox.get(&format!("/ports/{port}")).json(200);
        let way = Self::by_headers(sandbox, port).with("host", told.text("host"));
        way.without("e2b-sandbox-id").without("e2b-sandbox-port")
    }

    fn with(&self, name: &str, value: &str) -> Self {
        let (mut way, name) = (self.clone(), name.parse::<HeaderName>().unwrap());
        way.headers.insert(name, value.parse().unwrap());
        way
    }

    fn without(&self, name: &str) -> Self {
        let mut way = self.clone();
        way.headers.remove(name);
        way
    }

    fn header(&self, name: &str) -> &str {
        self.headers[name].to_str().unwrap()
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.api
            .anonymous(method, path)
            .headers(self.headers.clone())
    }

    fn get(&self, path: &str) -> Reply {
        self.request(Method::GET, path).reply()
    }

    /// What the guest's server saw of a request.
    #[track_caller]
    fn seen(&self) -> Value {
        self.get("/").json(200)
    }

    #[track_caller]
    fn refuses(&self, status: u16, words: &str) -> Value {
        let error = self.get("/").json(status);
        assert_eq!(error["code"], status);
        assert!(error.text("message").contains(words), "{error}");
        error
    }

    /// Sends a request's head, which `start` begins, and nothing more.
    fn begin(&self, start: &str) -> TcpStream {
        let mut stream = connect(self.api.url.strip_prefix("http://").unwrap());
        let lines = self.headers.keys();
        let lines = lines.map(|name| format!("{name}: {}\r\n", self.header(name.as_str())));
        write!(stream, "{start}\r\n{}\r\n", lines.collect::<String>()).unwrap();
        stream
    }

    #[track_caller]
    fn socket(&self, path: &str) -> WebSocket<TcpStream> {
        let address = self.api.url.strip_prefix("http://").unwrap();
        let mut request = format!("ws://{address}{path}")
            .into_client_request()
            .unwrap();
        request.headers_mut().extend(self.headers.clone());
        tungstenite::client(request, connect(address)).unwrap().0
    }
}

fn connect(address: &str) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

#[track_caller]
fn read_until(stream: &mut TcpStream, text: &str) {
    let (mut read, mut byte) = (Vec::new(), [0]);
    while !read.ends_with(text.as_bytes()) {
        let more = stream.read_exact(&mut byte);
        assert!(more.is_ok(), "it ended after {}", read.escape_ascii());
        read.extend(byte);
    }
}

#[track_caller]
fn echoes(socket: &mut WebSocket<TcpStream>) {
    socket.send("are you there".into()).unwrap();
    assert_eq!(socket.read().unwrap(), "are you there".into());
}

#[track_caller]
fn is_cut(socket: &mut WebSocket<TcpStream>) {
    let error = std::iter::repeat_with(|| socket.read())
        .find_map(Result::err)
        .unwrap();
    let is_late = matches!(&error, tungstenite::Error::Io(error) if error.kind() == std::io::ErrorKind::WouldBlock);
    assert!(!is_late, "it is still open");
}

/// The front one, and the one that owns the sandboxes.
fn nodes(fleet: &Fleet) -> [Node; 2] {
    ["front", "owner"].map(|name| fleet.node(name).flag("domain", "sandboxes.test").start())
}

/// A sandbox on `owner` that runs `server.py`.
fn serving(api: &Api, mut request: Value) -> Sandbox {
    (request["template"], request["node"]) = ("base".into(), "owner".into());
    let created = succeeded(api.operate("/v1/sandboxes", request));
    let sandbox = Sandbox::new(api, created.text("sandbox_id"));
    sandbox.upload("server.py", include_str!("ports/server.py"));
    // In the background, since a command that runs keeps its sandbox in use.
    sandbox.sh(
        "python3 server.py >log 2>&1 & until [ -s log ]; do sleep 0.2; done; grep listening log",
    );
    sandbox
}

#[test]
fn a_private_port_takes_http_websockets_and_tcp_through_any_node_and_after_a_move() {
    let fleet = Fleet::new();
    let [front, _owner] = nodes(&fleet);
    let sandbox = serving(&front.api, json!({}));
    http::every_address_of_the_guest_is_reached_but_not_its_agent(&sandbox);
    http::no_token_or_key_reaches_the_guest(&sandbox);
    http::a_reply_leaves_nothing_in_the_shared_origin(&sandbox);
    http::bodies_stream_both_ways(&sandbox);
    http::a_client_that_goes_away_is_noticed(&sandbox);
    forwarding::any_protocol_crosses_a_forwarded_port(&front, &sandbox);
    assert!(
        front
            .api
            .metric("thawbox_http_requests_total", &["\"port\"", "\"2xx\""])
            > 5
    );

    let way = Way::by_name(&sandbox, 8001);
    let mut socket = way.socket("/socket");
    sandbox.act("checkpoint");
    sandbox.act("pause");
    way.refuses(502, "was not found");
    sandbox.act("wake");
    echoes(&mut socket);
    sandbox.act_with("migrate", json!({"node": "front"}));
    is_cut(&mut socket);
    echoes(&mut way.socket("/socket"));

    let fork = sandbox.fork(json!({})).remove(0);
    http::only_its_own_token_opens_a_sandbox(&sandbox, &fork);
    sandbox.act("suspend");
    way.refuses(502, "was not found");
    sandbox.delete();
    way.refuses(502, "was not found");
    way.without(TOKEN).refuses(403, TOKEN_IN_WORDS);
}

#[test]
fn strangers_wake_a_public_sandbox_keep_it_in_use_and_take_nothing_from_its_tenant() {
    let fleet = Fleet::new();
    let [front, _owner] = nodes(&fleet);
    let admin = |path: &str, body| front.api.post(&format!("/v1/admin/tenants{path}"), body);
    admin("", json!({"name": "host", "quotas": {"open_requests": 8}})).json(201);
    let key = admin("/host/keys", json!({"role": "member"})).json(201);
    let api = Api::new(&front.api.url, key.text("key"));
    let sandbox = serving(&api, json!({"public_ports": true, "idle_timeout": "2s"}));
    let (owners, [way, interpreter]) = (
        Way::by_name(&sandbox, 8000),
        [8000, 49999].map(|port| Way::by_name(&sandbox, port).without(TOKEN)),
    );
    interpreter.refuses(403, "never public");
    assert_eq!(sandbox.get("/ports/49999").json(200)["public"], false);
    assert_eq!(sandbox.get("/ports/8000").json(200)["public"], true);

    wait_until("it to be idle", || sandbox.info()["state"] == "suspended");
    let mut sockets: Vec<_> = (0..8).map(|_| way.socket("/socket")).collect();
    way.refuses(429, "too many requests");
    owners.seen();
    // One that was last used after this one, and may be idle for as long, serves as a clock.
    let later = at(&front, "create --public-ports --idle-timeout 2s").prints();
    let later = Sandbox::new(&front.api, &later);
    assert_eq!(later.info()["public_ports"], true);
    wait_until("the other to be idle", || {
        later.info()["state"] == "suspended"
    });
    sockets.iter_mut().for_each(echoes);
    let head = later.info();
    let head = head.text("snapshot_id");
    for (flag, public) in [("", true), (" --public-ports=false", false)] {
        let copy = at(&front, &format!("create --snapshot {head}{flag}")).prints();
        let copy = Sandbox::new(&front.api, &copy);
        assert_eq!(copy.info()["public_ports"], public);
    }

    admin("/host:freeze", json!({})).json(200);
    sockets.iter_mut().for_each(is_cut);
    assert!(
        !way.refuses(502, "was not found")
            .text("message")
            .contains("frozen")
    );
    owners.refuses(403, "frozen");
}
