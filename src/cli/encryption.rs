//! `thawbox admin encryption`.
//!
//! Credentials come from variables, since any user can read a command's arguments.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Action;
use super::client::Client;
use super::output::{self, Output};

#[derive(clap::Args)]
pub struct Encryption {
    /// Another tenant than the API key's, by name or id; for operators
    #[arg(long, global = true)]
    tenant: Option<String>,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show what wraps the data key; exits with 1 unless that is available
    Show,
    /// Use a transit key of Vault or OpenBao, with the token in THAWBOX_VAULT_TOKEN
    Vault {
        #[command(flatten)]
        place: Place,
        /// Where the transit engine is mounted [default: transit]
        #[arg(long, value_name = "PATH")]
        mount: Option<String>,
        /// The namespace of the mount and the token
        #[arg(long, value_name = "PATH")]
        namespace: Option<String>,
    },
    /// Use a key of AWS KMS, with THAWBOX_KMS_ACCESS_KEY_ID, THAWBOX_KMS_SECRET_ACCESS_KEY and perhaps THAWBOX_KMS_SESSION_TOKEN
    AwsKms {
        #[command(flatten)]
        place: Place,
        /// The key's region
        #[arg(long)]
        region: String,
    },
    /// Wrap the data key anew, with the newest version of the same key
    Rotate,
    /// Go back to the platform's key
    Reset,
}

#[derive(clap::Args)]
struct Place {
    /// The key service's URL, which the nodes' --key-service must list
    endpoint: String,
    /// The key's name there
    key: String,
    /// The certificates to trust for the service [default: the nodes' roots]
    #[arg(long, value_name = "PEM")]
    service_ca_file: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Shown {
    provider: String,
    endpoint: Option<String>,
    key: Option<String>,
    state: String,
    message: Option<String>,
    wrapped_at: jiff::Timestamp,
}

impl Action for Encryption {
    async fn perform(self, client: &Client, output: Output) -> Result<ExitCode> {
        let route = match &self.tenant {
            Some(tenant) => {
                let tenant = utf8_percent_encode(tenant, NON_ALPHANUMERIC);
                format!("/v1/admin/tenants/{tenant}/encryption")
            }
            None => "/v1/tenant/encryption".into(),
        };
        let put = |body| client.request(Method::PUT, &route).json(&body);
        let request = match self.command {
            Command::Show => client.get(&route),
            Command::Vault {
                place,
                mount,
                namespace,
            } => put(place.with(json!({
                "provider": "vault",
                "mount": mount,
                "namespace": namespace,
                "token": required("THAWBOX_VAULT_TOKEN")?,
            }))?),
            Command::AwsKms { place, region } => put(place.with(json!({
                "provider": "aws_kms",
                "region": region,
                "access_key_id": required("THAWBOX_KMS_ACCESS_KEY_ID")?,
                "secret_access_key": required("THAWBOX_KMS_SECRET_ACCESS_KEY")?,
                "session_token": variable("THAWBOX_KMS_SESSION_TOKEN"),
            }))?),
            Command::Rotate => client.post(&format!("{route}:rotate"), &json!({})),
            Command::Reset => client.request(Method::DELETE, &route),
        };
        let shown = client.call::<Shown>(request).await?;
        let row = [
            shown.provider.clone(),
            shown.endpoint.clone().unwrap_or_default(),
            shown.key.clone().unwrap_or_default(),
            shown.state.clone(),
            output::local_time(shown.wrapped_at),
        ];
        let header = ["PROVIDER", "ENDPOINT", "KEY", "STATE", "WRAPPED"];
        output.either(&shown.json, output::table(header, &[row]))?;
        if let Some(message) = &shown.message {
            output::note(format_args!("error: the key is {}: {message}", shown.state));
        }
        Ok(u8::from(shown.state != "available").into())
    }
}

impl Place {
    fn with(self, mut body: Value) -> Result<Value> {
        let read = |file: PathBuf| {
            std::fs::read_to_string(&file)
                .with_context(|| format!("cannot read {}", file.display()))
        };
        body["ca_certificate"] = json!(self.service_ca_file.map(read).transpose()?);
        body["endpoint"] = json!(self.endpoint);
        body["key"] = json!(self.key);
        Ok(body)
    }
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?;
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn required(name: &str) -> Result<String> {
    variable(name).with_context(|| format!("{name} is not set"))
}
