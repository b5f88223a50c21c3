//! Stands between nodes and the bucket, to watch their requests and to take the bucket away.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use parking_lot::{Condvar, Mutex};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Link {
    #[default]
    Up,
    /// Every request has its connection closed.
    Down,
    /// Reads pass, and writes wait for the link to change.
    HoldingWrites,
    /// Every request names an unknown key, so the bucket refuses it.
    Denying,
    /// Every request is answered with `503 SlowDown`.
    Throttling,
    /// Every other request is.
    ThrottlingHalf,
}

#[derive(Default)]
struct State {
    link: Link,
    closed: bool,
    heads: Vec<String>,
    downloaded: u64,
    hindered: u64,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    link_changed: Condvar,
}

pub struct Proxy {
    pub address: SocketAddr,
    shared: Arc<Shared>,
}

impl Proxy {
    pub fn start(host: std::net::Ipv4Addr, bucket: SocketAddr) -> Self {
        let listener = TcpListener::bind((host, 0)).unwrap();
        let proxy = Self {
            address: listener.local_addr().unwrap(),
            shared: Arc::default(),
        };
        let shared = proxy.shared.clone();
        thread::spawn(move || {
            for node in listener.incoming().flatten() {
                if shared.state.lock().closed {
                    return;
                }
                let shared = shared.clone();
                thread::spawn(move || shared.relay(&node, bucket));
            }
        });
        proxy
    }

    pub fn set(&self, link: Link) {
        self.shared.state.lock().link = link;
        self.shared.link_changed.notify_all();
    }

    /// The line and headers of each request so far, in lower case.
    pub fn heads(&self) -> Vec<String> {
        self.shared.state.lock().heads.clone()
    }

    /// The bytes of all replies so far, with their headers.
    pub fn downloaded(&self) -> u64 {
        self.shared.state.lock().downloaded
    }

    /// How many requests were dropped, held or throttled so far. Notes, which come unasked, do not count.
    pub fn hindered(&self) -> u64 {
        self.shared.state.lock().hindered
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.state.lock().closed = true;
        self.set(Link::Down);
        // Wakes the listener, which then sees that it is closed.
        let _ = TcpStream::connect(self.address);
    }
}

impl Shared {
    fn relay(&self, node: &TcpStream, bucket: SocketAddr) -> io::Result<()> {
        let bucket = &TcpStream::connect(bucket)?;
        node.set_nodelay(true)?;
        bucket.set_nodelay(true)?;
        thread::scope(|scope| {
            scope.spawn(|| {
                let _ = self.relay_replies(bucket, node);
                node.shutdown(Shutdown::Both)
            });
            let _ = self.relay_requests(node, bucket);
            bucket.shutdown(Shutdown::Both)
        })
    }

    fn relay_requests(&self, node: &TcpStream, mut bucket: &TcpStream) -> io::Result<()> {
        let mut node = BufReader::new(node);
        loop {
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") {
                if node.read_line(&mut head)? == 0 {
                    return Ok(());
                }
            }
            let lowered = head.to_lowercase();
            if !self.admit(&lowered) {
                return Ok(());
            }
            let length = lowered
                .lines()
                .find_map(|line| line.strip_prefix("content-length: "));
            let length = length.map_or(0, |length| length.parse().unwrap());
            if self.throttles(&lowered) {
                io::copy(&mut node.by_ref().take(length), &mut io::sink())?;
                slow_down(node.get_ref(), &lowered)?;
                continue;
            }
            if self.state.lock().link == Link::Denying {
                head = head.replace("Credential=", "Credential=x");
            }
            bucket.write_all(head.as_bytes())?;
            io::copy(&mut node.by_ref().take(length), &mut bucket)?;
        }
    }

    fn admit(&self, head: &str) -> bool {
        let is_write = !head.starts_with("get ") && !head.starts_with("head ");
        let held = |state: &mut State| is_write && state.link == Link::HoldingWrites;
        let mut state = self.state.lock();
        state.heads.push(head.into());
        if held(&mut state) || state.link == Link::Down {
            state.hindered += u64::from(!head.contains("/notes/"));
        }
        self.link_changed.wait_while(&mut state, held);
        state.link != Link::Down
    }

    fn throttles(&self, head: &str) -> bool {
        let mut state = self.state.lock();
        let throttles = state.link == Link::Throttling
            || state.link == Link::ThrottlingHalf && state.heads.len().is_multiple_of(2);
        state.hindered += u64::from(throttles && !head.contains("/notes/"));
        throttles
    }

    fn relay_replies(&self, mut bucket: &TcpStream, mut node: &TcpStream) -> io::Result<()> {
        let mut buffer = vec![0; 64 << 10];
        loop {
            let length = bucket.read(&mut buffer)?;
            if length == 0 {
                return Ok(());
            }
            self.state.lock().downloaded += length as u64;
            node.write_all(&buffer[..length])?;
        }
    }
}

fn slow_down(mut node: &TcpStream, request: &str) -> io::Result<()> {
    let body = "<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>";
    let head = format!(
        "HTTP/1.1 503 Slow Down\r\ncontent-length: {}\r\n\r\n",
        body.len()
    );
    let body = if request.starts_with("head ") {
        ""
    } else {
        body
    };
    node.write_all((head + body).as_bytes())
}
