//! Mutual TLS 1.3 between nodes, with nothing to configure or renew.
//!
//! Every node derives the same authority from the master key, and issues itself a certificate
//! from it. So holding that key is what makes a node one of the fleet.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use aws_lc_rs::signature::Ed25519KeyPair;
use parking_lot::Mutex;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, PKCS_ED25519,
};
use tokio::sync::oneshot;
use tokio::time::timeout;
use tokio_rustls::rustls::client::Resumption;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::pki_types::{PrivateKeyDer, ServerName};
use tokio_rustls::rustls::server::WebPkiClientVerifier;
use tokio_rustls::rustls::version::TLS13;
use tokio_rustls::rustls::{self, CertificateError, ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use zeroize::Zeroizing;

use super::DIAL_DEADLINE;
use crate::guest::Link;
use crate::keys::MasterKey;

const AUTHORITY_CONTEXT: &str = "thawbox 2026-12 peer authority";

/// Each holds at most the 64 KiB that rustls allows a handshake's message.
const MOST_HANDSHAKES: usize = 1024;

pub struct Trust {
    connector: TlsConnector,
    acceptor: TlsAcceptor,
    /// Dropping one ends a handshake. The oldest gives way, so that silent ones lock no node out.
    handshakes: Mutex<VecDeque<oneshot::Sender<()>>>,
}

impl Trust {
    pub fn new(master: &MasterKey, node: &str) -> Result<Self, Box<dyn std::error::Error>> {
        let seed = Zeroizing::new(master.derive(AUTHORITY_CONTEXT));
        let derived = Ed25519KeyPair::from_seed_unchecked(&*seed)?.to_pkcs8v1()?;
        let derived =
            KeyPair::from_pkcs8_der_and_sign_algo(&derived.as_ref().into(), &PKCS_ED25519)?;
        let mut authority = timeless("thawbox fleet", Vec::new())?;
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        let authority = CertifiedIssuer::self_signed(authority, derived)?;
        let mut roots = RootCertStore::empty();
        roots.add(authority.der().clone())?;
        let roots = Arc::new(roots);

        let key = KeyPair::generate_for(&PKCS_ED25519)?;
        let own = timeless("thawbox node", vec![dns_name(node)])?.signed_by(&key, &authority)?;
        let chain = vec![own.der().clone()];
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());

        let provider = Arc::new(default_provider());
        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(roots.clone())
            .with_client_auth_cert(chain.clone(), key.clone_key())?;
        client.resumption = Resumption::disabled();
        let callers = WebPkiClientVerifier::builder_with_provider(roots, provider.clone());
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(callers.build()?)
            .with_single_cert(chain, key)?;
        server.send_tls13_tickets = 0;
        Ok(Self {
            connector: Arc::new(client).into(),
            acceptor: Arc::new(server).into(),
            handshakes: Mutex::default(),
        })
    }

    /// Succeeds only if it is `node` that answers.
    pub async fn connect(&self, node: &str, raw: impl Link + 'static) -> io::Result<Box<dyn Link>> {
        let name = ServerName::try_from(dns_name(node)).map_err(io::Error::other)?;
        let secured = self.connector.connect(name, raw).await.map_err(explain)?;
        Ok(Box::new(secured))
    }

    /// Succeeds only for a node of the fleet.
    pub async fn accept(&self, raw: impl Link + 'static) -> io::Result<Box<dyn Link>> {
        let (place, displaced) = oneshot::channel();
        {
            let mut handshakes = self.handshakes.lock();
            handshakes.retain(|place| !place.is_closed());
            if handshakes.len() == MOST_HANDSHAKES {
                handshakes.pop_front();
            }
            handshakes.push_back(place);
        }
        tokio::select! {
            secured = timeout(DIAL_DEADLINE, self.acceptor.accept(raw)) => Ok(Box::new(secured??)),
            _ = displaced => Err(io::Error::other("too many handshakes are under way")),
        }
    }
}

/// Valid whatever a clock says.
fn timeless(subject: &str, names: Vec<String>) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name.push(DnType::CommonName, subject);
    params.not_before = rcgen::date_time_ymd(1970, 1, 1);
    params.not_after = rcgen::date_time_ymd(9999, 12, 31);
    Ok(params)
}

/// A node's name need not be a valid DNS name, and its case matters.
fn dns_name(node: &str) -> String {
    let digest = blake3::hash(node.as_bytes());
    format!("{}.node.invalid", hex::encode(&digest.as_bytes()[..24]))
}

fn explain(error: io::Error) -> io::Error {
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(
            CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
        )) => io::Error::other("another node answers at its URL: check its --advertise-url"),
        Some(rustls::Error::InvalidCertificate(_)) => {
            io::Error::other("what answers at its URL does not hold this fleet's master key")
        }
        _ => error,
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
    use tokio_rustls::rustls::client::ResolvesClientCert;

    use super::*;

    fn master_key() -> MasterKey {
        MasterKey::create(&tempfile::tempdir().unwrap().path().join("key")).unwrap()
    }

    /// What the caller and the called make of each other.
    async fn meet(caller: &Trust, meant: &str, called: &Trust) -> [io::Result<Box<dyn Link>>; 2] {
        let (near, far) = duplex(1 << 16);
        tokio::join!(caller.connect(meant, near), called.accept(far)).into()
    }

    #[tokio::test]
    async fn nodes_with_one_master_key_reach_each_other_under_any_name() {
        let master = master_key();
        let caller = Trust::new(&master, "a").unwrap();
        for name in ["b", "_Rack.7_", "10.0.0.1", "-..-", &"x".repeat(200)] {
            let called = Trust::new(&master, name).unwrap();
            let [mut near, mut far] = meet(&caller, name, &called).await.map(Result::unwrap);
            near.write_u8(7).await.unwrap();
            near.flush().await.unwrap();
            assert_eq!(far.read_u8().await.unwrap(), 7);
        }
    }

    #[tokio::test]
    async fn the_wrong_node_is_refused() {
        let master = master_key();
        let [a, b] = ["a", "b"].map(|name| Trust::new(&master, name).unwrap());
        for meant in ["c", "B"] {
            let [near, far] = meet(&a, meant, &b).await;
            assert!(near.err().unwrap().to_string().contains("another node"));
            assert!(far.is_err());
        }
    }

    #[tokio::test]
    async fn a_node_with_another_master_key_is_not_called() {
        let [a, b] = ["a", "b"].map(|name| Trust::new(&master_key(), name).unwrap());
        let [near, far] = meet(&a, "b", &b).await;
        assert!(near.err().unwrap().to_string().contains("master key"));
        assert!(far.is_err());
    }

    #[derive(Debug)]
    struct NoCertificate;

    impl ResolvesClientCert for NoCertificate {
        fn resolve(
            &self,
            _: &[&[u8]],
            _: &[rustls::SignatureScheme],
        ) -> Option<Arc<rustls::sign::CertifiedKey>> {
            None
        }

        fn has_certs(&self) -> bool {
            false
        }
    }

    #[tokio::test]
    async fn a_caller_with_another_master_key_or_none_is_not_answered() {
        let master = master_key();
        let called = Trust::new(&master, "b").unwrap();
        let stranger = Trust::new(&master_key(), "a").unwrap();
        let foreign = &stranger.connector.config().client_auth_cert_resolver;
        for certificate in [foreign.clone(), Arc::new(NoCertificate)] {
            // It trusts the node that it calls, so that only the other check can refuse it.
            let mut caller = Trust::new(&master, "a").unwrap();
            let mut config = ClientConfig::clone(caller.connector.config());
            config.client_auth_cert_resolver = certificate;
            caller.connector = Arc::new(config).into();
            let [near, far] = meet(&caller, "b", &called).await;
            assert!(near.is_ok() && far.is_err());
        }
    }

    #[tokio::test]
    async fn silent_callers_are_bounded_in_number_and_lock_no_node_out() {
        let master = master_key();
        let [a, b] = ["a", "b"].map(|name| Trust::new(&master, name).unwrap());
        let mut silent = Vec::new();
        for _ in 0..MOST_HANDSHAKES {
            let (near, far) = duplex(1);
            let mut accepting = Box::pin(b.accept(far));
            assert!((&mut accepting).now_or_never().is_none());
            silent.push((near, accepting));
        }
        assert!(meet(&a, "b", &b).await.iter().all(Result::is_ok));
        let (_open, oldest) = silent.remove(0);
        assert!(oldest.await.err().unwrap().to_string().contains("too many"));
    }
}
