//! Tries everything that a node will ask of its bucket, and says how to mend what fails.
//!
//! It leaves the bucket as it found it.

use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use aws_sdk_s3::config::http::HttpResponse;
use aws_sdk_s3::config::retry::RetryConfig;
use aws_sdk_s3::config::timeout::TimeoutConfig;
use aws_sdk_s3::config::{
    BehaviorVersion, Credentials, Region, RequestChecksumCalculation, ResponseChecksumValidation,
};
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use aws_sdk_s3::primitives::ByteStream;
use aws_sdk_s3::{Client, Config};

use super::backend::describe;
use super::config::{BucketConfig, CONNECT_TIMEOUT, S3Target, Target};
use crate::store::{StoreError, UploadId};

const PROBE: &[u8] = b"thawbox bucket probe";
const TIMEOUT: Duration = Duration::from_secs(8);

#[derive(Debug)]
pub struct BucketProblem {
    pub what: String,
    pub mend: String,
}

impl BucketProblem {
    fn new(what: impl Into<String>, mend: impl Into<String>) -> Self {
        Self {
            what: what.into(),
            mend: mend.into(),
        }
    }
}

impl From<StoreError> for BucketProblem {
    fn from(error: StoreError) -> Self {
        let mend = "correct the store's settings, or the AWS_* variables";
        Self::new(error.to_string(), mend)
    }
}

/// Returns what was verified.
pub async fn check_bucket(config: &BucketConfig) -> Result<String, BucketProblem> {
    match config.target()? {
        Target::Directory(dir) => check_directory(&dir),
        Target::S3(target) => check_s3(&target).await,
    }
}

fn check_directory(dir: &Path) -> Result<String, BucketProblem> {
    let existing = dir.ancestors().find(|dir| dir.exists()).unwrap_or(dir);
    let probe = || -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(existing)?;
        file.write_all(PROBE)?;
        file.as_file().sync_all()?;
        file.close()
    };
    probe().map_err(|error| {
        BucketProblem::new(
            format!("cannot write in {}: {error}", existing.display()),
            "choose a directory that this user can write, on a disk with free space",
        )
    })?;
    Ok(if existing == dir {
        format!("{} takes durable writes", dir.display())
    } else {
        format!("{} can be created", dir.display())
    })
}

async fn check_s3(target: &S3Target) -> Result<String, BucketProblem> {
    let (client, bucket) = (sdk_client(target).await?, &target.bucket);
    let name = format!("probe-{}", UploadId::generate());
    let key = target.prefix.clone().join(name).to_string();

    // Listing comes first: unlike HEAD, its refusal has a body that says why.
    let list = client.list_objects_v2().bucket(bucket).prefix(&key);
    let listed = list.clone().send().await;
    listed.map_err(|error| problem(target, "list", &error))?;

    let put = client.put_object().bucket(bucket).key(&key);
    let stored = put.body(ByteStream::from_static(PROBE)).send().await;
    stored.map_err(|error| problem(target, "write to", &error))?;

    let verified = verify_probe(&client, target, &key).await;
    let deleted = client.delete_object().bucket(bucket).key(&key).send().await;
    verified?;
    deleted.map_err(|error| problem(target, "delete from", &error))?;
    Ok(format!(
        "bucket {bucket} exists, and allows put, range get, list and delete"
    ))
}

async fn verify_probe(client: &Client, target: &S3Target, key: &str) -> Result<(), BucketProblem> {
    let unfit = |what: &str| {
        BucketProblem::new(
            format!("bucket {} {what}", target.bucket),
            "use an S3 service with range reads and read-after-write consistency",
        )
    };
    let get = client.get_object().bucket(&target.bucket).key(key);
    let reply = get.range("bytes=8-13").send().await;
    let reply = reply.map_err(|error| problem(target, "read from", &error))?;
    let body = tokio::time::timeout(TIMEOUT, reply.body.collect()).await;
    let bytes = body.ok().and_then(Result::ok).map(|body| body.to_vec());
    if bytes.as_deref() != Some(&PROBE[8..=13]) {
        return Err(unfit("did not return the range that was asked for"));
    }

    let list = client.list_objects_v2().bucket(&target.bucket).prefix(key);
    let listed = list.send().await;
    let listed = listed.map_err(|error| problem(target, "list", &error))?;
    if listed.contents().is_empty() {
        return Err(unfit("does not list an object that it has just stored"));
    }
    Ok(())
}

pub async fn sdk_client(target: &S3Target) -> Result<Client, BucketProblem> {
    // Borrowed from the data path's client, so that the check is of the node's own credentials.
    let found = target.client()?.credentials().get_credential().await;
    let found = found.map_err(|error| {
        BucketProblem::new(
            format!("cannot get S3 credentials: {}", describe(&error)),
            "check the AWS_* variables that name the token file and its service",
        )
    })?;
    let token = found.token.clone();
    let credentials = Credentials::new(&found.key_id, &found.secret_key, token, None, "thawbox");
    let timeouts = TimeoutConfig::builder()
        .connect_timeout(CONNECT_TIMEOUT)
        .operation_timeout(TIMEOUT);
    let mut config = Config::builder()
        .behavior_version(BehaviorVersion::latest())
        .credentials_provider(credentials)
        .region(Region::new(target.region.clone()))
        .force_path_style(!target.virtual_hosted)
        .timeout_config(timeouts.build())
        .retry_config(RetryConfig::disabled())
        // Checksums by default mean `aws-chunked` bodies, which some providers reject.
        .request_checksum_calculation(RequestChecksumCalculation::WhenRequired)
        .response_checksum_validation(ResponseChecksumValidation::WhenRequired);
    if let Some(endpoint) = &target.endpoint {
        config = config.endpoint_url(endpoint.as_str().trim_end_matches('/'));
    }
    Ok(Client::from_conf(config.build()))
}

fn problem<E>(target: &S3Target, action: &str, error: &SdkError<E, HttpResponse>) -> BucketProblem
where
    E: ProvideErrorMetadata + std::error::Error + 'static,
{
    let bucket = &target.bucket;
    let mend = match error.code() {
        Some("NoSuchBucket") => format!("create the bucket {bucket}, or correct its name"),
        Some("InvalidAccessKeyId" | "SignatureDoesNotMatch" | "ExpiredToken" | "InvalidToken") => {
            "check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN".into()
        }
        Some("AccessDenied") => "allow these credentials s3:GetObject, s3:PutObject, \
                                 s3:DeleteObject and s3:ListBucket"
            .into(),
        Some("AuthorizationHeaderMalformed" | "PermanentRedirect" | "InvalidRegion") => {
            format!(
                "set the S3 region to the bucket's: it is not {}",
                target.region
            )
        }
        Some("RequestTimeTooSkewed") => "set this host's clock".into(),
        _ => "check that the S3 endpoint is right and reachable, and whether the provider \
              wants path-style or virtual-hosted addressing"
            .into(),
    };
    let cause = match (error.code(), error.message()) {
        (Some(code), Some(message)) => format!("{code}: {message}"),
        _ => describe(error),
    };
    BucketProblem::new(format!("cannot {action} bucket {bucket}: {cause}"), mend)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checking_a_directory_leaves_nothing_behind() {
        let dir = tempfile::tempdir().unwrap();
        let verified = check_directory(dir.path()).unwrap();
        assert!(verified.ends_with("takes durable writes"));
        let verified = check_directory(&dir.path().join("a/b")).unwrap();
        assert!(verified.ends_with("can be created"));
        assert_eq!(dir.path().read_dir().unwrap().count(), 0);
    }

    #[test]
    fn a_file_in_the_way_of_the_directory_is_named() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let problem = check_directory(&file.path().join("store")).unwrap_err();
        let expected = format!("cannot write in {}: ", file.path().display());
        assert!(problem.what.starts_with(&expected), "{problem:?}");
    }
}
