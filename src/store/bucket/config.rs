//! Turns the operator's settings into a client for a directory or for S3.
//!
//! Credentials come only from where the environment points. Left to itself, the S3 client would
//! ask the cloud's metadata service, an address that nobody configured.

use std::path::PathBuf;
use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Setting};
use object_store::{ClientOptions, RetryConfig};
use url::Url;

use crate::store::StoreError;

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Of a client that has no sender. A server may close an idle connection just as it is used again.
const RETRIES: usize = 3;
const LONGEST_REQUEST: Duration = Duration::from_secs(300);

/// Each way to give credentials. The first whose variables are all set is used.
const CREDENTIALS: [[(&str, Setting); 2]; 3] = [
    [
        ("AWS_ACCESS_KEY_ID", Setting::AccessKeyId),
        ("AWS_SECRET_ACCESS_KEY", Setting::SecretAccessKey),
    ],
    [
        ("AWS_WEB_IDENTITY_TOKEN_FILE", Setting::WebIdentityTokenFile),
        ("AWS_ROLE_ARN", Setting::RoleArn),
    ],
    [
        (
            "AWS_CONTAINER_CREDENTIALS_FULL_URI",
            Setting::ContainerCredentialsFullUri,
        ),
        (
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
            Setting::ContainerAuthorizationTokenFile,
        ),
    ],
];

const CREDENTIAL_OPTIONS: [(&str, Setting); 3] = [
    ("AWS_SESSION_TOKEN", Setting::Token),
    ("AWS_ROLE_SESSION_NAME", Setting::RoleSessionName),
    ("AWS_ENDPOINT_URL_STS", Setting::StsEndpoint),
];

/// Unset values, and credentials, come from the usual `AWS_*` variables.
#[derive(Clone, Debug, Default)]
pub struct BucketConfig {
    /// `file:///DIR` or `s3://BUCKET/PREFIX`.
    pub url: String,
    /// Never includes the bucket's name.
    pub s3_endpoint: Option<String>,
    pub s3_region: Option<String>,
    pub s3_virtual_hosted: bool,
}

pub enum Target {
    Directory(PathBuf),
    S3(S3Target),
}

pub struct S3Target {
    pub bucket: String,
    pub prefix: object_store::path::Path,
    pub endpoint: Option<Url>,
    pub region: String,
    pub virtual_hosted: bool,
    credentials: Vec<(Setting, String)>,
}

/// Looks up an environment variable.
type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

impl BucketConfig {
    pub(super) fn target(&self) -> Result<Target, StoreError> {
        self.target_in(&|name| std::env::var(name).ok().filter(|value| !value.is_empty()))
    }

    fn target_in(&self, env: Environment<'_>) -> Result<Target, StoreError> {
        let invalid = || {
            StoreError::Config(format!(
                "the store `{}` is neither file:///ABSOLUTE/DIR nor s3://BUCKET/PREFIX",
                self.url
            ))
        };
        let url = Url::parse(&self.url).map_err(|_| invalid())?;
        if url.query().is_some() || url.fragment().is_some() || url.port().is_some() {
            return Err(invalid());
        }
        match (url.scheme(), url.host_str()) {
            ("file", None) if self.url.starts_with("file://") => {
                let dir = url.to_file_path().map_err(|()| invalid())?;
                Ok(Target::Directory(dir))
            }
            ("s3", Some(bucket)) => Ok(Target::S3(S3Target {
                bucket: bucket.into(),
                prefix: object_store::path::Path::from_url_path(url.path())
                    .map_err(|_| invalid())?,
                endpoint: self.endpoint(env)?,
                region: (self.s3_region.clone())
                    .or_else(|| env("AWS_REGION"))
                    .or_else(|| env("AWS_DEFAULT_REGION"))
                    .unwrap_or_else(|| "us-east-1".into()),
                virtual_hosted: self.s3_virtual_hosted,
                credentials: credentials(env)?,
            })),
            _ => Err(invalid()),
        }
    }

    fn endpoint(&self, env: Environment<'_>) -> Result<Option<Url>, StoreError> {
        let names = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"];
        let configured = self.s3_endpoint.clone();
        let Some(text) = configured.or_else(|| names.into_iter().find_map(env)) else {
            return Ok(None);
        };
        let problem = |what| StoreError::Config(format!("the S3 endpoint `{text}` {what}"));
        let url = Url::parse(&text)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .ok_or_else(|| problem("is not an http:// or https:// URL"))?;
        if self.s3_virtual_hosted && url.domain().is_none() {
            return Err(problem(
                "is an IP address, but virtual-hosted addressing needs a host name",
            ));
        }
        Ok(Some(url))
    }
}

fn credentials(env: Environment<'_>) -> Result<Vec<(Setting, String)>, StoreError> {
    let lookup = |&(name, setting): &(&str, Setting)| Some((setting, env(name)?));
    let mut settings: Vec<_> = CREDENTIALS
        .iter()
        .find_map(|way| way.iter().map(lookup).collect())
        .ok_or_else(|| {
            let message = "no S3 credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
            StoreError::Config(message.into())
        })?;
    settings.extend(CREDENTIAL_OPTIONS.iter().filter_map(lookup));
    Ok(settings)
}

impl S3Target {
    /// For a sender, which bounds each request by its size, and does the retrying.
    pub fn client(&self) -> Result<AmazonS3, StoreError> {
        self.build(ClientOptions::new().with_timeout_disabled(), 0)
    }

    /// For use with no sender.
    pub fn patient_client(&self) -> Result<AmazonS3, StoreError> {
        self.build(ClientOptions::new().with_timeout(LONGEST_REQUEST), RETRIES)
    }

    fn build(&self, options: ClientOptions, max_retries: usize) -> Result<AmazonS3, StoreError> {
        let options = options
            .with_allow_http(true)
            .with_connect_timeout(CONNECT_TIMEOUT);
        let retry = RetryConfig {
            max_retries,
            ..RetryConfig::default()
        };
        let mut builder = AmazonS3Builder::new()
            .with_bucket_name(&self.bucket)
            .with_region(&self.region)
            .with_virtual_hosted_style_request(self.virtual_hosted)
            .with_client_options(options)
            .with_disable_bulk_delete(true)
            .with_retry(retry);
        if let Some(endpoint) = self.client_endpoint() {
            builder = builder.with_endpoint(endpoint);
        }
        for (setting, value) in &self.credentials {
            builder = builder.with_config(*setting, value);
        }
        builder
            .build()
            .map_err(|error| StoreError::Config(format!("cannot set up the S3 client: {error}")))
    }

    /// `object_store` expects a virtual-hosted endpoint to name the bucket already.
    fn client_endpoint(&self) -> Option<String> {
        let endpoint = self.endpoint.as_ref()?.as_str().trim_end_matches('/');
        Some(if self.virtual_hosted {
            endpoint.replacen("://", &format!("://{}.", self.bucket), 1)
        } else {
            endpoint.into()
        })
    }
}

#[cfg(test)]
mod tests {
    use object_store::ObjectStoreExt;
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
    use tokio::net::TcpListener;

    use super::*;

    const KEYS: [(&str, &str); 2] = [("AWS_ACCESS_KEY_ID", "a"), ("AWS_SECRET_ACCESS_KEY", "b")];

    fn config(url: &str) -> BucketConfig {
        BucketConfig {
            url: url.into(),
            ..BucketConfig::default()
        }
    }

    fn s3(config: &BucketConfig, variables: &[(&str, &str)]) -> Result<S3Target, String> {
        let env = |name: &str| Some(variables.iter().find(|v| v.0 == name)?.1.to_owned());
        match config.target_in(&env).map_err(|error| error.to_string())? {
            Target::S3(target) => Ok(target),
            Target::Directory(dir) => panic!("{} is a directory", dir.display()),
        }
    }

    #[test]
    fn without_whole_credentials_no_client_is_made() {
        let partial = [KEYS[0], ("AWS_ROLE_ARN", "role")];
        for variables in [&[][..], &partial] {
            let refusal = s3(&config("s3://pages"), variables).err().unwrap();
            assert!(refusal.starts_with("no S3 credentials"));
        }
    }

    /// Hangs up on its first request, and answers the second.
    async fn fickle_server(listener: TcpListener) {
        for reply in [
            "",
            "HTTP/1.1 200 OK\r\netag: 1\r\ncontent-length: 0\r\n\r\n",
        ] {
            let mut lines = BufReader::new(listener.accept().await.unwrap().0).lines();
            while !lines.next_line().await.unwrap().unwrap().is_empty() {}
            lines.get_mut().write_all(reply.as_bytes()).await.unwrap();
        }
    }

    #[tokio::test]
    async fn only_the_patient_client_asks_again_after_a_lost_connection() {
        for (client, succeeds) in [
            (S3Target::client as fn(&_) -> _, false),
            (S3Target::patient_client, true),
        ] {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let config = BucketConfig {
                s3_endpoint: Some(format!("http://{}", listener.local_addr().unwrap())),
                ..config("s3://pages")
            };
            tokio::spawn(fickle_server(listener));
            let client = client(&s3(&config, &KEYS).unwrap()).unwrap();
            let put = client.put(&"part".into(), Vec::new().into()).await;
            assert_eq!(put.is_ok(), succeeds, "{put:?}");
        }
    }

    #[test]
    fn settings_win_over_variables() {
        let endpoint = ("AWS_ENDPOINT_URL", "http://localhost:1");
        let variables = [KEYS[0], KEYS[1], endpoint, ("AWS_REGION", "north")];
        let mut config = config("s3://pages/a/b/");
        let target = s3(&config, &variables).unwrap();
        assert_eq!(target.prefix.as_ref(), "a/b");
        assert_eq!(target.client_endpoint().unwrap(), "http://localhost:1");
        assert_eq!(target.region, "north");

        config.s3_endpoint = Some("http://localhost:2/".into());
        config.s3_region = Some("south".into());
        let target = s3(&config, &variables).unwrap();
        assert_eq!(target.client_endpoint().unwrap(), "http://localhost:2");
        assert_eq!(target.region, "south");
    }

    #[test]
    fn a_virtual_hosted_endpoint_gains_the_bucket_and_must_be_a_name() {
        let endpoint = |text: &str| {
            let config = BucketConfig {
                s3_endpoint: Some(text.into()),
                s3_virtual_hosted: true,
                ..config("s3://pages")
            };
            s3(&config, &KEYS).map(|target| target.client_endpoint().unwrap())
        };
        let named = endpoint("http://localhost:9000").unwrap();
        assert_eq!(named, "http://pages.localhost:9000");
        assert!(
            endpoint("http://127.0.0.1")
                .unwrap_err()
                .contains("host name")
        );
        assert!(endpoint("localhost:9000").unwrap_err().contains("http://"));
    }

    #[test]
    fn a_store_that_is_neither_a_directory_nor_a_bucket_is_refused() {
        for url in [
            "/srv",
            "file://srv/x",
            "file:x",
            "s3://",
            "gs://b",
            "s3://b?x",
        ] {
            let refusal = s3(&config(url), &KEYS).err().unwrap();
            assert!(refusal.contains("is neither"), "{url}: {refusal}");
        }
    }
}
