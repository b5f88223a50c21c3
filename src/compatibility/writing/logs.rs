//! What an operator keeps to answer for a tenant: the audit log, the network log and usage.

use std::net::Ipv4Addr;

use super::Writer;
use crate::catalog::testing::audit_entry;
use crate::catalog::{Amounts, AuditEntry, AuditOutcome, Hour, Tally, UsageReport};
use crate::failure::Code;
use crate::ids::{NetworkEntryId, SandboxId};
use crate::net::policy::{Protocol, Reason};
use crate::net::{Entry, Verdict};

impl Writer<'_> {
    pub(super) async fn logs(&self, sandbox: SandboxId) {
        let (catalog, tenant, now) = (self.node.catalog(), self.tenant.id, self.node.tick());
        let request = AuditEntry {
            at: now,
            target: Some(sandbox.into()),
            outcome: AuditOutcome::Refused,
            status: Some(409),
            code: Some(Code::Conflict),
            source: Some(Ipv4Addr::new(198, 51, 100, 1).into()),
            ..audit_entry(Some(tenant))
        };
        catalog.add_audit_entries(&[request]).await.unwrap();

        let connection = Entry {
            id: NetworkEntryId::generate(),
            tenant_id: tenant,
            sandbox_id: sandbox,
            node: "a".into(),
            first_at: now,
            last_at: self.node.tick(),
            count: 2,
            protocol: Some(Protocol::Https),
            host: "api.example.com".parse().ok(),
            address: Some(Ipv4Addr::new(198, 51, 100, 2)),
            port: Some(8443),
            verdict: Verdict::Failed,
            reason: Some(Reason::BadCertificate),
            message: Some("it has expired".into()),
            secrets: vec!["token".parse().unwrap()],
        };
        catalog.keep_network_log(&[connection]).await.unwrap();

        let (hour, mut tally) = (Hour::of(now.as_millisecond()), Tally::default());
        let used = Amounts {
            vcpu_millis: 1000,
            mib_millis: 512_000,
            egress_bytes: 1 << 33,
            stored_bytes: 50_000,
        };
        tally.add(tenant, hour, used);
        let report = UsageReport {
            term: self.node.term(),
            sequence: 1,
            until: hour,
            tally,
        };
        catalog.report_usage(&report).await.unwrap();
        let every = std::time::Duration::from_secs(60);
        assert!(catalog.claim_chore("collect", every).await.unwrap());
    }
}
