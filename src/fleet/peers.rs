//! What nodes ask of each other: to look at their queues, and for a tunnel to a guest's agent.

use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use reqwest::{Method, RequestBuilder, StatusCode, header};
use tokio::sync::Notify;

use super::Fleet;
use super::tokens::Tokens;
use crate::failure::{Code, Failure};
use crate::guest::protocol::AGENT_PORT;
use crate::guest::{AgentError, Link};
use crate::ids::SandboxId;
use crate::keys::MasterKey;
use crate::sandbox::Host;

pub const CALL_ROUTE: &str = "/internal/v1/call";
pub const AGENT_ROUTE: &str = "/internal/v1/agents/{id}";
/// What the connection to [`AGENT_ROUTE`] is upgraded to.
pub const AGENT_PROTOCOL: &str = "thawbox-agent";

const TOKEN_LIFE: SignedDuration = SignedDuration::from_secs(60);
const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
/// The owner itself waits for a guest that is stopped for a capture.
const TUNNEL_DEADLINE: Duration = Duration::from_secs(150);

pub struct Peers {
    host: Arc<Host>,
    http: reqwest::Client,
    tokens: Tokens,
    /// Rung when operations may wait for this node.
    pub bell: Notify,
}

impl Peers {
    pub fn new(host: Arc<Host>, master: &MasterKey) -> reqwest::Result<Self> {
        let builder = || {
            reqwest::Client::builder()
                .no_proxy()
                .http1_only()
                .connect_timeout(CONNECT_DEADLINE)
        };
        // A host with no root certificates can still reach peers over plain HTTP.
        let http = builder()
            .build()
            .or_else(|_| builder().tls_certs_only([]).build())?;
        Ok(Self {
            host,
            http,
            tokens: Tokens::new(master, "thawbox 2026-12 peer tokens"),
            bell: Notify::new(),
        })
    }

    /// Only saves `node` the wait until it next looks unasked, so it may fail unnoticed.
    pub fn call_on(self: &Arc<Self>, node: &str) {
        if node == self.host.node {
            return self.bell.notify_one();
        }
        let (peers, node) = (self.clone(), node.to_owned());
        tokio::spawn(async move {
            if let Ok(request) = peers.request(&node, Method::POST, CALL_ROUTE, &node).await {
                let _ = request.timeout(CONNECT_DEADLINE).send().await;
            }
        });
    }

    pub async fn tunnel(&self, node: &str, sandbox: SandboxId) -> Result<Box<dyn Link>, Failure> {
        let away = |why: &dyn std::fmt::Display| {
            Code::ServiceUnavailable
                .because(format!("cannot reach {sandbox} on node {node}: {why}"))
        };
        let id = sandbox.to_string();
        let request = self
            .request(node, Method::GET, &AGENT_ROUTE.replace("{id}", &id), &id)
            .await?;
        let sending = request
            .header(header::CONNECTION, "upgrade")
            .header(header::UPGRADE, AGENT_PROTOCOL)
            .send();
        let reply = tokio::time::timeout(TUNNEL_DEADLINE, sending)
            .await
            .map_err(|late| away(&late))?;
        let reply = reply.map_err(|error| away(&error.without_url()))?;
        if reply.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Err(away(&format!("it answered {}", reply.status())));
        }
        Ok(Box::new(
            reply.upgrade().await.map_err(|error| away(&error))?,
        ))
    }

    async fn request(
        &self,
        node: &str,
        method: Method,
        path: &str,
        subject: &str,
    ) -> Result<RequestBuilder, Failure> {
        let found = self
            .host
            .catalog
            .node(node)
            .await?
            .filter(|found| found.alive);
        let url = found
            .ok_or_else(|| Code::ServiceUnavailable.because(format!("node {node} is down")))?
            .url;
        let token = self.tokens.mint(subject, Timestamp::now() + TOKEN_LIFE);
        Ok(self
            .http
            .request(method, format!("{}{path}", url.trim_end_matches('/')))
            .bearer_auth(token))
    }
}

/// The other end of each.
impl Fleet {
    pub fn answer_call(&self, token: &str) -> Result<(), Failure> {
        self.peers.tokens.check(token, self.node())?;
        self.peers.bell.notify_one();
        Ok(())
    }

    pub async fn answer_tunnel(
        &self,
        token: &str,
        sandbox: SandboxId,
    ) -> Result<Box<dyn Link>, Failure> {
        self.peers.tokens.check(token, &sandbox.to_string())?;
        self.local_link(sandbox).await
    }

    pub(super) async fn local_link(&self, sandbox: SandboxId) -> Result<Box<dyn Link>, Failure> {
        let network = self.sandboxes.network(sandbox);
        let network = network.ok_or_else(|| {
            Code::ServiceUnavailable.because(format!("{sandbox} has just left this node"))
        })?;
        Ok(Box::new(
            network
                .connect(AGENT_PORT)
                .await
                .map_err(AgentError::from)?,
        ))
    }
}
