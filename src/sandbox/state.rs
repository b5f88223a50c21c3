//! What each request means in each state.

use crate::catalog::{Action, State};
use crate::failure::{Code, Failure};
use crate::ids::{SandboxId, SnapshotId};

#[derive(Debug, PartialEq, Eq)]
pub enum Step<'a> {
    AlreadyDone,
    /// Restores the sandbox's head, or else its template. A cold boot keeps only the head's disk.
    Start {
        cold_boot: bool,
    },
    Pause,
    Resume,
    CaptureAndRelease,
    Capture {
        label: Option<&'a str>,
    },
    /// A suspended sandbox has not changed, so its head becomes the checkpoint.
    KeepHead {
        label: Option<&'a str>,
    },
    Fork {
        from: ForkPoint,
        count: u32,
        node: Option<&'a str>,
    },
    Delete,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ForkPoint {
    Now,
    Head,
    Snapshot(SnapshotId),
}

pub fn decide(sandbox: SandboxId, state: State, action: &Action) -> Result<Step<'_>, Failure> {
    use State::{Creating, Deleted, Failed, Paused, Running, Suspended};
    Ok(match (state, action) {
        (Deleted, Action::Delete)
        | (Paused, Action::Pause)
        | (Suspended, Action::Suspend)
        | (
            Running,
            Action::Wake {
                cold_boot: false, ..
            },
        ) => Step::AlreadyDone,
        (Deleted, _) => return Err(Failure::not_found("sandbox", sandbox)),
        (_, Action::Delete) => Step::Delete,
        (Creating, Action::Create { cold_boot }) | (Suspended, Action::Wake { cold_boot, .. }) => {
            Step::Start {
                cold_boot: *cold_boot,
            }
        }
        (
            Running | Paused,
            Action::Wake {
                cold_boot: true, ..
            },
        ) => {
            return Err(Code::FailedPrecondition.because(format!(
                "{sandbox} is {state}: suspend it before a cold boot"
            )));
        }
        (Running, Action::Pause) => Step::Pause,
        (Paused, Action::Wake { .. }) => Step::Resume,
        (Running | Paused, Action::Suspend) => Step::CaptureAndRelease,
        (Running | Paused, Action::Checkpoint { label }) => Step::Capture {
            label: label.as_deref(),
        },
        (Suspended, Action::Checkpoint { label }) => Step::KeepHead {
            label: label.as_deref(),
        },
        (
            Running | Paused | Suspended,
            Action::Fork {
                count,
                snapshot,
                node,
            },
        ) => {
            let present = if state == Suspended {
                ForkPoint::Head
            } else {
                ForkPoint::Now
            };
            Step::Fork {
                from: snapshot.map_or(present, ForkPoint::Snapshot),
                count: *count,
                node: node.as_deref(),
            }
        }
        (Failed, _) => {
            let message = format!(
                "{sandbox} has failed and has no snapshot to go back to: it can only be deleted"
            );
            return Err(Code::FailedPrecondition.because(message));
        }
        _ => {
            return Err(
                Code::FailedPrecondition.because(format!("{sandbox} is {state}: wake it first"))
            );
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const SETTLED: [State; 5] = [
        State::Running,
        State::Paused,
        State::Suspended,
        State::Failed,
        State::Deleted,
    ];

    fn actions() -> [Action; 8] {
        [
            Action::Create { cold_boot: false },
            Action::Wake {
                node: None,
                cold_boot: true,
            },
            Action::Pause,
            Action::Suspend,
            Action::Wake {
                node: None,
                cold_boot: false,
            },
            Action::Checkpoint { label: None },
            Action::Fork {
                count: 1,
                snapshot: None,
                node: None,
            },
            Action::Delete,
        ]
    }

    #[test]
    fn a_step_needs_a_vm_only_where_there_is_one_and_never_starts_a_second() {
        for state in SETTLED {
            let has_vm = matches!(state, State::Running | State::Paused);
            for action in actions() {
                match decide(SandboxId::generate(), state, &action) {
                    Ok(
                        Step::Start { .. }
                        | Step::KeepHead { .. }
                        | Step::Fork {
                            from: ForkPoint::Head,
                            ..
                        },
                    ) => {
                        assert_eq!(state, State::Suspended, "{action:?}");
                    }
                    Ok(Step::AlreadyDone | Step::Delete) | Err(_) => {}
                    Ok(step) => assert!(has_vm, "{step:?} when {state}"),
                }
            }
        }
    }

    #[test]
    fn asking_for_the_present_state_changes_nothing() {
        for (state, action) in [
            (State::Paused, Action::Pause),
            (State::Suspended, Action::Suspend),
            (
                State::Running,
                Action::Wake {
                    node: None,
                    cold_boot: false,
                },
            ),
            (State::Deleted, Action::Delete),
        ] {
            assert_eq!(
                decide(SandboxId::generate(), state, &action).unwrap(),
                Step::AlreadyDone
            );
        }
    }

    #[test]
    fn a_failed_sandbox_can_only_be_deleted() {
        for action in actions() {
            let step = decide(SandboxId::generate(), State::Failed, &action);
            assert_eq!(
                step.ok(),
                (action == Action::Delete).then_some(Step::Delete)
            );
        }
    }
}
