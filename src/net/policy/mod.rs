//! What a sandbox may reach, as its tenant and the operator have written it.
//!
//! These types are stored, and a node refuses a field that it does not know, since that might forbid
//! something. So add only fields that have a default, and that are not written while they hold it.

mod decide;
mod injection;
mod perimeter;
mod rule;
#[cfg(test)]
mod tests;

use std::collections::HashSet;

use serde::de::{self, Deserializer};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

pub use decide::{Ask, Route, Rules};
pub use injection::{Injection, SealedSecret, SecretName};
pub use perimeter::Perimeter;
pub use rule::{Domain, HostName, Hosts, Rule};

use crate::failure::Failure;
use crate::words::words;

const MOST_RULES: usize = 256;
const MOST_INJECTIONS: usize = 64;
/// The tables that find them in replies take memory by their length.
const MOST_SECRETS_USED: usize = 16;
/// Each of a sandbox's roots holds its policy.
const LARGEST_POLICY: usize = 32 << 10;

words!(#[schema(as = NetworkProtocol)] Protocol {
    Dns = "dns",
    Http = "http",
    /// TLS that the gateway intercepted.
    Https = "https",
    /// TLS that it did not.
    Tls = "tls",
    Tcp = "tcp",
});

words!(#[schema(as = NetworkReason)] Reason {
    NotAllowed = "not_allowed",
    DeniedByRule = "denied_by_rule",
    TenantCap = "tenant_cap",
    ClosedAddress = "closed_address",
    ClosedPort = "closed_port",
    HostMismatch = "host_mismatch",
    UncheckedProtocol = "unchecked_protocol",
    TooManyConnections = "too_many_connections",
    LogFull = "log_full",
    NoAddress = "no_address",
    Unreachable = "unreachable",
    BadCertificate = "bad_certificate",
    SecretUnavailable = "secret_unavailable",
    Unredactable = "unredactable",
});

/// `deny` beats `allow`, and what is not allowed is denied.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NetworkPolicy {
    pub allow: Vec<Allow>,
    pub deny: Vec<Rule>,
    pub inject: Vec<Injection>,
}

/// The most that a tenant's policies can allow.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NetworkCap {
    pub allow: Vec<Allow>,
    #[serde(default)]
    pub deny: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq, Serialize, ToSchema)]
#[serde(untagged)]
#[schema(as = NetworkAllowance)]
pub enum Allow {
    Plain(Rule),
    Detailed(Detailed),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = DetailedNetworkRule)]
pub struct Detailed {
    to: Rule,
    /// `false` lets TLS pass sealed, so that only its SNI is checked.
    #[serde(skip_serializing_if = "Option::is_none")]
    intercept: Option<bool>,
}

/// An untagged enum's own error would not say what is wrong.
impl<'de> Deserialize<'de> for Allow {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let allow = match Value::deserialize(from)? {
            object @ Value::Object(_) => Detailed::deserialize(object).map(Self::Detailed),
            other => Rule::deserialize(other).map(Self::Plain),
        };
        allow.map_err(de::Error::custom)
    }
}

impl Allow {
    pub fn rule(&self) -> &Rule {
        match self {
            Self::Plain(rule) => rule,
            Self::Detailed(detailed) => &detailed.to,
        }
    }

    fn intercepts(&self) -> bool {
        let exempt = matches!(self, Self::Detailed(rule) if rule.intercept == Some(false));
        self.rule().is_domain_rule() && !exempt
    }
}

impl NetworkPolicy {
    pub fn secrets(&self) -> impl Iterator<Item = &SecretName> {
        self.inject
            .iter()
            .filter_map(|injection| injection.secret.as_ref())
    }

    /// `within` goes before the name of a field that is at fault.
    pub fn check(&self, within: &str) -> Result<(), Failure> {
        check_rules(within, &self.allow, &self.deny)?;
        at_most(within, "inject", self.inject.len(), MOST_INJECTIONS)?;
        if serde_json::to_vec(self).is_ok_and(|json| json.len() > LARGEST_POLICY) {
            let field = within.strip_suffix('.').unwrap_or("body");
            return Err(Failure::invalid(field, "a policy may total at most 32 KiB"));
        }
        let used: HashSet<_> = self.secrets().collect();
        if used.len() > MOST_SECRETS_USED {
            return Err(Failure::invalid(
                &format!("{within}inject"),
                "it may use at most 16 secrets",
            ));
        }
        let mut injections = self.inject.iter().enumerate();
        injections.try_for_each(|(n, injection)| injection.check(&format!("{within}inject[{n}]")))
    }
}

impl NetworkCap {
    pub fn check(&self) -> Result<(), Failure> {
        check_rules("", &self.allow, &self.deny)
    }
}

fn check_rules(within: &str, allow: &[Allow], deny: &[Rule]) -> Result<(), Failure> {
    at_most(within, "allow", allow.len(), MOST_RULES)?;
    at_most(within, "deny", deny.len(), MOST_RULES)?;
    let in_vain = allow.iter().position(|allow| {
        matches!(allow, Allow::Detailed(rule) if rule.intercept == Some(true) && !rule.to.is_domain_rule())
    });
    in_vain.map_or(Ok(()), |n| {
        let field = format!("{within}allow[{n}].intercept");
        Err(Failure::invalid(&field, "only a domain rule can intercept"))
    })
}

fn at_most(within: &str, field: &str, count: usize, most: usize) -> Result<(), Failure> {
    match count <= most {
        true => Ok(()),
        false => Err(Failure::invalid(
            &format!("{within}{field}"),
            format!("it may have at most {most} entries"),
        )),
    }
}
