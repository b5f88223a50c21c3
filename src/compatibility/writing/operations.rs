//! A sandbox that runs, and has every kind of operation in its queue and a command yet to start.

use std::time::Duration;

use serde_json::json;

use super::sandboxes::plain_spec;
use super::{Writer, typed};
use crate::catalog::{
    Action, Idempotency, Outcome, Release, Replica, Run, Session, SnapshotKind, State, Submission,
};
use crate::compatibility::guest::submission;
use crate::failure::Code;
use crate::ids::{ProcessId, SandboxId, SnapshotId};

impl Writer<'_> {
    pub(super) async fn operations(&mut self, base: &Release) -> SandboxId {
        let (node, catalog) = (self.node, self.node.catalog());
        let mut spec = plain_spec("busy", base);
        spec.lifetime.run = Some(Duration::from_hours(12));
        let id = self.create(node, spec, None).await.owner.sandbox;
        let known = self.images.as_object().unwrap().keys();
        let snapshot = known.filter_map(|name| name.parse().ok()).min().unwrap();
        for (n, action) in actions(snapshot).iter().enumerate() {
            let key = format!("request {n}");
            let idempotency = Idempotency {
                key: key.clone(),
                request_digest: key.clone(),
            };
            let by = Submission {
                idempotency: (n == 0).then_some(&idempotency),
                ..submission(self.tenant.id, "a")
            };
            let submitted = catalog.submit(id, action, &by).await.unwrap();
            self.unlisted.operations.push(submitted);
            self.unlisted
                .idempotency_keys
                .extend((n == 0).then_some(key));
        }
        let succeeded = Ok(Outcome {
            state: State::Running,
            snapshot: Some(snapshot),
            logical_bytes: 4096,
            added_bytes: 100,
            forks: vec![SandboxId::generate()],
        });
        let failed = Err(Code::OperationFailed.because("the bucket is away"));
        for outcome in [succeeded, failed] {
            let next = catalog.start_next(id, &node.term()).await.unwrap().unwrap();
            let finished = catalog.finish_operation(Run::of(&next), &outcome);
            finished.await.unwrap();
        }
        self.session(id).await;
        id
    }

    async fn session(&mut self, sandbox: SandboxId) {
        let id = ProcessId::generate();
        let session = Session {
            id,
            tenant: self.tenant.id,
            sandbox,
            process: id,
            start: typed(json!({
                "command": ["sh"], "user": "app", "cwd": "/srv", "env": {"A": "b"}, "timeout_ms": 1000,
                "stdin": true, "pty": {"cols": 80, "rows": 24}, "timeout_spares_children": true,
                "tag": "shell", "listed_env": ["A"],
            })),
            created_at: self.node.tick(),
        };
        let added = self.node.catalog().add_session(&session, None);
        self.unlisted.sessions.push(added.await.unwrap());
    }
}

/// All but a create.
fn actions(snapshot: SnapshotId) -> Vec<Action> {
    let node = || Some("a".to_owned());
    vec![
        Action::Fork {
            snapshot: Some(snapshot),
            node: node(),
            copies: vec![Replica {
                id: SandboxId::generate(),
                node: "a".into(),
            }],
            run: Some(Duration::from_secs(600)),
        },
        Action::Checkpoint {
            kind: SnapshotKind::Disk,
            label: Some("label".into()),
        },
        Action::Pause,
        Action::Suspend,
        Action::SuspendDisk,
        Action::Wake {
            node: node(),
            cold_boot: true,
        },
        Action::Rollback { snapshot },
        Action::RolledBack {
            checkpoint: snapshot,
        },
        Action::Migrate { node: node() },
        Action::Evacuate { from: "b".into() },
        Action::Arrive { node: node() },
        Action::Recover,
        Action::Freeze,
        Action::Expire,
        Action::Delete,
    ]
}
