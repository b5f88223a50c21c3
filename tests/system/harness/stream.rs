//! A command's session, followed as server-sent events or over a WebSocket.

use std::io::{BufRead, BufReader, Lines};
use std::net::TcpStream;
use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::Method;
use reqwest::blocking::{RequestBuilder, Response};
use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::{self, Message, WebSocket};

use super::{Api, Json, PATIENCE};

pub struct Session {
    pub process_id: String,
    pub token: String,
    pub events_path: String,
    pub socket_url: String,
}

impl Session {
    #[track_caller]
    pub fn new(reply: &Value) -> Self {
        let attach = &reply["attach"];
        Self {
            process_id: reply.text("process_id").into(),
            token: attach.text("token").into(),
            events_path: attach.text("events_url").into(),
            socket_url: attach.text("url").into(),
        }
    }

    pub fn events_request(&self, api: &Api) -> RequestBuilder {
        api.anonymous(Method::GET, &self.events_path)
            .bearer_auth(&self.token)
    }

    #[track_caller]
    pub fn events(&self, api: &Api, last_event_id: Option<u64>) -> Events {
        let mut request = self.events_request(api);
        if let Some(id) = last_event_id {
            request = request.header("last-event-id", id);
        }
        let response = request.send().unwrap();
        assert_eq!(response.status(), 200, "{}", response.text().unwrap());
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        assert_eq!(response.headers()["cache-control"], "no-cache");
        Events(BufReader::new(response).lines())
    }

    /// Opens the WebSocket with the token as a bearer.
    pub fn socket(&self, api: &Api) -> Socket {
        let bearer = format!("Bearer {}", self.token);
        self.socket_with(api, &[("authorization", &bearer)])
            .unwrap()
    }

    /// Opens the WebSocket on this node, or returns the status that refused it.
    pub fn socket_with(&self, api: &Api, headers: &[(&'static str, &str)]) -> Result<Socket, u16> {
        let address = api.url.strip_prefix("http://").unwrap();
        let node = url::Url::parse(&api.url).unwrap();
        let given = node.join(&self.socket_url).unwrap();
        let url = format!("ws://{address}{}", given.path());
        let mut request = url.into_client_request().unwrap();
        for (name, value) in headers {
            request.headers_mut().insert(*name, value.parse().unwrap());
        }
        let stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        match tungstenite::client(request, stream) {
            Ok((socket, _)) => Ok(Socket(socket)),
            Err(tungstenite::HandshakeError::Failure(tungstenite::Error::Http(refusal))) => {
                Err(refusal.status().as_u16())
            }
            Err(error) => panic!("the handshake failed: {error}"),
        }
    }
}

#[derive(Debug)]
pub struct Event {
    /// Absent on a WebSocket.
    pub id: Option<u64>,
    pub data: Value,
}

impl Event {
    pub fn kind(&self) -> &str {
        self.data.text("type")
    }
}

/// The bytes that these events carry for `stdout` or `stderr`.
pub fn output(events: &[Event], stream: &str) -> Vec<u8> {
    let chunks = events.iter().filter(|event| event.kind() == stream);
    let chunks: Vec<_> = chunks
        .map(|event| event.data.decoded("data_base64"))
        .collect();
    chunks.concat()
}

/// Reads up to and with the event that makes `done` true of all that were read.
#[track_caller]
fn read_until(stream: impl Iterator<Item = Event>, done: impl Fn(&[Event]) -> bool) -> Vec<Event> {
    let mut events = Vec::new();
    for event in stream {
        events.push(event);
        if done(&events) {
            return events;
        }
    }
    panic!("the stream ended early: {events:?}")
}

fn ends_with(kind: &str) -> impl Fn(&[Event]) -> bool {
    move |events| events.last().is_some_and(|event| event.kind() == kind)
}

pub struct Events(Lines<BufReader<Response>>);

impl Events {
    /// Reads up to and with the next event of this type.
    #[track_caller]
    pub fn until(&mut self, kind: &str) -> Vec<Event> {
        read_until(self, ends_with(kind))
    }
}

impl Iterator for Events {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        // Keep-alives would hold off the client's own timeout for ever.
        let deadline = Instant::now() + PATIENCE;
        let (mut id, mut data) = (None, None);
        loop {
            assert!(Instant::now() < deadline, "gave up waiting for an event");
            let line = self.0.next()?.unwrap();
            match line.split_once(':') {
                Some(("id", value)) => id = Some(value.trim().parse().unwrap()),
                Some(("data", value)) => data = Some(serde_json::from_str(value).unwrap()),
                None if data.is_some() => return data.map(|data| Event { id, data }),
                _ => {}
            }
        }
    }
}

pub struct Socket(WebSocket<TcpStream>);

impl Socket {
    pub fn send(&mut self, frame: Value) {
        self.0.send(Message::text(frame.to_string())).unwrap();
    }

    pub fn input(&mut self, seq: u64, bytes: impl AsRef<[u8]>) {
        let data = BASE64_STANDARD.encode(bytes);
        self.send(json!({"type": "input", "seq": seq, "data_base64": data}));
    }

    /// Reads up to and with the next event of this type.
    #[track_caller]
    pub fn until(&mut self, kind: &str) -> Vec<Event> {
        read_until(self, ends_with(kind))
    }

    /// Reads until the process has printed `text`.
    #[track_caller]
    pub fn until_printed(&mut self, text: &str) -> Vec<Event> {
        read_until(self, |events| {
            String::from_utf8_lossy(&output(events, "stdout")).contains(text)
        })
    }
}

impl Iterator for Socket {
    type Item = Event;

    fn next(&mut self) -> Option<Event> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            assert!(Instant::now() < deadline, "gave up waiting for a frame");
            match self.0.read().unwrap() {
                Message::Text(text) => {
                    let data = serde_json::from_str(&text).unwrap();
                    return Some(Event { id: None, data });
                }
                Message::Close(_) => return None,
                _ => {}
            }
        }
    }
}
