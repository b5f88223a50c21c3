//! The files of a sandbox or of a snapshot, as one of its users sees them.

use anyhow::{Result, bail, ensure};
use reqwest::{Body, Method, RequestBuilder, Response};
use serde_json::{Value, json};

use super::replies::{Entry, EntryKind, Executed, Reply};
use super::{Client, is_not_found};
use crate::ids::{SandboxId, SnapshotId};

/// Linux's own limit.
const MAX_LINKS: usize = 40;

#[derive(Clone, Copy)]
pub enum Holder {
    Sandbox(SandboxId),
    /// Its files can only be read.
    Snapshot(SnapshotId),
}

impl Holder {
    pub fn route(self) -> String {
        match self {
            Self::Sandbox(id) => format!("/v1/sandboxes/{id}"),
            Self::Snapshot(id) => format!("/v1/snapshots/{id}"),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Files<'a> {
    pub client: &'a Client,
    pub holder: Holder,
    pub user: Option<&'a str>,
}

impl Files<'_> {
    /// What `path` leads to, through any links, if anything does.
    pub async fn follow(&self, path: &str) -> Result<Option<Reply<Entry>>> {
        let mut path = path.to_owned();
        for _ in 0..MAX_LINKS {
            let request = self.query(Method::GET, ":stat", &path);
            let entry = match self.client.call::<Entry>(request).await {
                Err(error) if is_not_found(&error) => return Ok(None),
                entry => entry?,
            };
            let (EntryKind::Symlink, Some(target)) = (entry.kind, &entry.symlink_target) else {
                return Ok(Some(entry));
            };
            path = match path.rsplit_once('/') {
                Some((folder, _)) if !target.starts_with('/') => format!("{folder}/{target}"),
                _ => target.clone(),
            };
        }
        bail!("too many levels of symbolic links")
    }

    pub async fn list(&self, path: &str) -> Result<Vec<Reply<Entry>>> {
        let request = || self.query(Method::GET, ":list", path);
        self.client.list(request).await
    }

    pub async fn read(&self, path: &str) -> Result<Response> {
        self.client.send(self.query(Method::GET, "", path)).await
    }

    pub async fn write(&self, path: &str, mode: u32, body: Body) -> Result<Reply<Entry>> {
        let mode = [("mode", format!("{mode:03o}"))];
        let request = self.query(Method::PUT, "", path).query(&mode).body(body);
        self.client.call(request).await
    }

    pub async fn make_folder(&self, path: &str, mode: u32) -> Result<Reply<Entry>> {
        let body = json!({"path": path, "user": self.user, "mode": format!("{mode:03o}")});
        self.post(":mkdir", &body).await
    }

    pub async fn make_link(&self, path: &str, target: &str) -> Result<Reply<Entry>> {
        let body = json!({"path": path, "user": self.user, "target": target});
        self.post(":symlink", &body).await
    }

    pub async fn rename(&self, path: &str, to: &str) -> Result<Reply<Entry>> {
        self.post(":move", &json!({"path": path, "user": self.user, "to": to}))
            .await
    }

    /// The API sets a mode only on what it makes, so this takes the guest's own `chmod`.
    pub async fn change_mode(&self, path: &str, mode: u32) -> Result<()> {
        let command = ["chmod", "--", &format!("{mode:03o}"), path];
        let body = json!({"command": command, "user": self.user});
        let request = self
            .client
            .post(&format!("{}:exec", self.holder.route()), &body);
        let done = self.client.call::<Executed>(request).await?;
        let complaint = String::from_utf8_lossy(&done.stderr);
        ensure!(done.exit_code == 0, "{}", complaint.trim_end());
        Ok(())
    }

    fn query(&self, method: Method, verb: &str, path: &str) -> RequestBuilder {
        let request = self.client.request(method, &self.route(verb));
        request.query(&[("path", Some(path)), ("user", self.user)])
    }

    async fn post(&self, verb: &str, body: &Value) -> Result<Reply<Entry>> {
        let request = self.client.post(&self.route(verb), body);
        self.client.call(request).await
    }

    fn route(&self, verb: &str) -> String {
        format!("{}/files{verb}", self.holder.route())
    }
}
