//! What the demo does inside a sandbox, and what it reads back to compare.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::json;

use crate::cli::client::Client;
use crate::cli::client::files::{Files, Holder};
use crate::cli::client::replies::Executed;
use crate::ids::SandboxId;
use crate::units::MIB;

/// Random, so that neither compression nor deduplication can flatter the figures.
pub const MEMORY_BYTES: u64 = 8 * MIB;
const KEEPER: &str = include_str!("keeper.py");
const KEEPER_PORT: &str = "7000";

/// What the Python process says of itself.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Report {
    pub pid: u32,
    /// Of its random bytes.
    pub digest: String,
    /// All that it has been told.
    pub words: Vec<String>,
}

pub struct Guest<'a> {
    files: Files<'a>,
    sandbox: SandboxId,
}

impl<'a> Guest<'a> {
    pub fn new(client: &'a Client, sandbox: SandboxId) -> Self {
        let files = Files {
            client,
            holder: Holder::Sandbox(sandbox),
            user: None,
        };
        Self { files, sandbox }
    }

    pub async fn start_keeper(&self) -> Result<()> {
        let bytes = MEMORY_BYTES.to_string();
        let command = ["python3", "-c", KEEPER, &bytes, KEEPER_PORT];
        self.run(&command).await.map(drop)
    }

    /// Gives the Python process `words` to remember, which may be none.
    pub async fn tell(&self, words: &str) -> Result<Report> {
        let script = r#"exec 3<>"/dev/tcp/127.0.0.1/$0" && echo "$1" >&3 && cat <&3"#;
        let answer = self.run(&["bash", "-c", script, KEEPER_PORT, words]).await;
        let answer = answer.context("the Python process does not answer")?;
        Ok(serde_json::from_slice(&answer)?)
    }

    pub async fn write(&self, path: &str, content: impl Into<reqwest::Body>) -> Result<()> {
        self.files
            .write(path, 0o644, content.into())
            .await
            .map(drop)
    }

    pub async fn expect_file(&self, path: &str, content: &[u8]) -> Result<()> {
        let found = self.files.read(path).await?.bytes().await?;
        let sandbox = self.sandbox;
        ensure!(found == content, "{path} in {sandbox} is not as written");
        Ok(())
    }

    pub async fn run(&self, command: &[&str]) -> Result<Vec<u8>> {
        let (client, sandbox) = (self.files.client, self.sandbox);
        let body = json!({"command": command, "timeout": "5m"});
        let done = client.call::<Executed>(client.verb(sandbox, "exec", &body));
        let done = done.await?.fields;
        ensure!(
            done.exit_code == 0,
            "{} exited with {}: {}",
            command[0],
            done.exit_code,
            String::from_utf8_lossy(&done.stderr).trim_end()
        );
        Ok(done.stdout)
    }
}
