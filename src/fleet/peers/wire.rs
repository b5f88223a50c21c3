//! What nodes say inside TLS: an opening and its reply, after which a tunnel carries raw bytes.
//!
//! Each is a version byte, a big-endian 32-bit length and JSON. That much never changes, so that
//! a node can always tell a newer one what it did not understand.

use std::io;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::away;
use crate::failure::{Code, Failure};
use crate::guest::{Link, Use};
use crate::ids::SandboxId;

const VERSION: u8 = 1;
const LONGEST_MESSAGE: u32 = 16 << 20;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Opening<R> {
    Request(R),
    Tunnel {
        sandbox: SandboxId,
        purpose: Use,
        /// Whose pulse the owner watches.
        caller: String,
    },
    /// Has no reply, but a byte now and then.
    Pulse,
}

/// Sends an opening to `node`, and reads the reply, which may be a failure of its own.
pub async fn open<T: DeserializeOwned>(
    link: &mut impl Link,
    node: &str,
    opening: &(impl Serialize + Sync),
) -> Result<Result<T, Failure>, Failure> {
    let exchange = async {
        send(link, opening).await?;
        receive::<Result<T, Failure>>(link).await
    };
    let reply = exchange.await.map_err(|error| away(node, error))?;
    reply.map_err(|problem| not_understood(&format!("the reply of node {node}"), &problem))
}

/// Reads an opening on `node`, or the refusal that it is to get.
pub async fn opening<R: DeserializeOwned>(
    link: &mut impl Link,
    node: &str,
) -> io::Result<Result<Opening<R>, Failure>> {
    let opening = receive(link).await?;
    Ok(opening.map_err(|problem| not_understood(&format!("a request to node {node}"), &problem)))
}

pub async fn reply(link: &mut impl Link, outcome: Result<Value, Failure>) -> io::Result<()> {
    let refusal = |error| encode(&Err::<(), _>(Code::Internal.because(error)));
    write(link, &encode(&outcome).or_else(refusal)?).await
}

pub async fn send(link: &mut impl Link, message: &(impl Serialize + Sync)) -> io::Result<()> {
    write(link, &encode(message)?).await
}

fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let json = serde_json::to_vec(message)?;
    let length = bounded(u32::try_from(json.len()).unwrap_or(u32::MAX))?;
    Ok([&[VERSION][..], &length.to_be_bytes(), &json].concat())
}

async fn write(link: &mut impl Link, bytes: &[u8]) -> io::Result<()> {
    link.write_all(bytes).await?;
    link.flush().await
}

async fn receive<T: DeserializeOwned>(link: &mut impl Link) -> io::Result<Result<T, String>> {
    let version = link.read_u8().await?;
    let mut json = vec![0; bounded(link.read_u32().await?)? as usize];
    link.read_exact(&mut json).await?;
    Ok(match version {
        VERSION => serde_json::from_slice(&json).map_err(|error| error.to_string()),
        _ => Err(format!("it is in protocol {version}, not {VERSION}")),
    })
}

fn bounded(length: u32) -> io::Result<u32> {
    (length <= LONGEST_MESSAGE)
        .then_some(length)
        .ok_or_else(|| io::Error::other("a message between nodes is too long"))
}

fn not_understood(what: &str, problem: &str) -> Failure {
    Code::FailedPrecondition.because(format!(
        "{what} was not understood ({problem:.300}): upgrade the older of the two nodes"
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use tokio::io::duplex;

    use super::*;
    use crate::fleet::requests::PeerRequest;

    async fn ask(request: Value, outcome: Result<Value, Failure>) -> Result<Value, Failure> {
        let (mut near, mut far) = duplex(1 << 16);
        let answering = async {
            let opened = opening::<PeerRequest>(&mut far, "b").await.unwrap();
            reply(&mut far, opened.and(outcome)).await.unwrap();
        };
        let request = Opening::Request(request);
        tokio::join!(open(&mut near, "b", &request), answering)
            .0
            .unwrap()
    }

    #[tokio::test]
    async fn a_peers_answer_or_its_own_failure_comes_through() {
        let ring = || json!(PeerRequest::Ring);
        assert_eq!(ask(ring(), Ok(json!([1]))).await.unwrap(), json!([1]));
        let full = Code::CapacityUnavailable.because("full");
        let failure = ask(ring(), Err(full)).await.unwrap_err();
        assert_eq!(failure.code, Code::CapacityUnavailable);
    }

    #[tokio::test]
    async fn a_request_from_a_newer_build_is_refused_by_name() {
        let asking = ask(json!({"kind": "levitate"}), Ok(Value::Null));
        let Failure { code, message, .. } = asking.await.unwrap_err();
        assert_eq!(code, Code::FailedPrecondition);
        assert!(message.contains("levitate") && message.contains("upgrade"));
    }

    #[tokio::test]
    async fn another_version_is_refused_and_a_huge_length_is_not_believed() {
        let (mut near, mut far) = duplex(64);
        near.write_all(b"\x02\0\0\0\x02{}\x01\xff\xff\xff\xff")
            .await
            .unwrap();
        let refusal = opening::<()>(&mut far, "b").await.unwrap().unwrap_err();
        assert!(refusal.message.contains("protocol 2"), "{refusal}");
        assert!(opening::<()>(&mut far, "b").await.is_err());
    }
}
