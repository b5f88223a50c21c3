//! The code that each low-level cause gets. This is the only such mapping.

use std::io;

use crate::catalog::CatalogError;
use crate::failure::{Code, Failure};
use crate::guest::AgentError;
use crate::guest::protocol::Fault;
use crate::keys::KeyError;
use crate::net::NetError;
use crate::store::StoreError;
use crate::vmm::VmError;
use crate::volume::NoRoom;

impl From<CatalogError> for Failure {
    fn from(error: CatalogError) -> Self {
        let code = match error {
            CatalogError::Unavailable(_)
            | CatalogError::WrittenOff
            | CatalogError::PacksGone(_) => Code::ServiceUnavailable,
            CatalogError::Refused(_) | CatalogError::Damaged { .. } | CatalogError::TooNew(_) => {
                Code::Internal
            }
            CatalogError::StaleOwner(_)
            | CatalogError::StaleRun(_)
            | CatalogError::SnapshotInUse { .. } => Code::Conflict,
            CatalogError::Collected(_) => Code::NotFound,
            CatalogError::KeyReused => Code::IdempotencyConflict,
            CatalogError::Denied(failure) => return failure,
        };
        code.because(error)
    }
}

impl From<&StoreError> for Failure {
    fn from(error: &StoreError) -> Self {
        match error {
            StoreError::Key(KeyError::Revoked { .. } | KeyError::Unfit(_)) => {
                Code::FailedPrecondition
            }
            StoreError::Key(KeyError::Unreachable { .. }) => Code::ServiceUnavailable,
            _ if error.is_transient() => Code::ServiceUnavailable,
            _ => Code::OperationFailed,
        }
        .because(error)
    }
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        Self::from(&error)
    }
}

impl From<AgentError> for Failure {
    fn from(error: AgentError) -> Self {
        let code = match &error {
            AgentError::Refused {
                field: Some(field),
                message,
                ..
            } => return Self::invalid(field, message),
            AgentError::Refused { fault, .. } => match fault {
                Fault::NotFound => Code::NotFound,
                Fault::PermissionDenied => Code::Forbidden,
                Fault::Invalid => Code::InvalidRequest,
                Fault::Conflict => Code::Conflict,
                Fault::Exhausted | Fault::Unsupported => Code::FailedPrecondition,
                Fault::Other => Code::Internal,
            },
            AgentError::Lost(_) => Code::ServiceUnavailable,
            AgentError::Garbled => Code::Internal,
            AgentError::TooNew(_) => Code::FailedPrecondition,
        };
        code.because(error)
    }
}

impl From<VmError> for Failure {
    fn from(error: VmError) -> Self {
        match &error {
            VmError::Sink(cause) if is_full(cause) => Code::CapacityUnavailable,
            _ => Code::OperationFailed,
        }
        .because(error)
    }
}

impl From<NetError> for Failure {
    fn from(error: NetError) -> Self {
        Code::OperationFailed.because(error)
    }
}

impl From<NoRoom> for Failure {
    fn from(error: NoRoom) -> Self {
        Code::CapacityUnavailable.because(error)
    }
}

/// A fault of the node's own disk.
pub fn local(doing: &str, error: &io::Error) -> Failure {
    if is_full(error) {
        Code::CapacityUnavailable
    } else {
        Code::Internal
    }
    .because(format!("cannot {doing}: {error}"))
}

fn is_full(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
    )
}
