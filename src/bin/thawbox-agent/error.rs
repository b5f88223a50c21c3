//! Why a request ended early.
//!
//! A message names what was tried, on what, and the cause: the node shows it to
//! the user as it is.

use std::fmt::Display;
use std::io::{self, Write};

use nix::errno::Errno;

use crate::protocol::Fault;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The node is told, and the connection goes on.
    #[error("{1}")]
    Failed(Fault, String),
    /// The same, for a request whose named field cannot work.
    #[error("{1}")]
    BadField(&'static str, String),
    /// Nothing more can be said on this connection.
    #[error("the connection is closed")]
    Closed,
}

impl Error {
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::Failed(Fault::Invalid, message.into())
    }

    pub fn conflict(message: impl Into<String>) -> Self {
        Self::Failed(Fault::Conflict, message.into())
    }
}

pub trait Context<T> {
    /// Words a system error as "cannot `verb` `object`: cause".
    fn context(self, verb: &str, object: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn context(self, verb: &str, object: impl Display) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            let (fault, cause) = match error.raw_os_error().map(Errno::from_raw) {
                Some(errno) => (fault_of(errno), errno.desc().to_owned()),
                None if error.kind() == io::ErrorKind::InvalidInput => {
                    (Fault::Invalid, error.to_string())
                }
                None => (Fault::Other, error.to_string()),
            };
            Error::Failed(fault, format!("cannot {verb} {object}: {cause}"))
        })
    }
}

fn fault_of(errno: Errno) -> Fault {
    use Errno::*;
    match errno {
        ENOENT => Fault::NotFound,
        EACCES | EPERM | EROFS => Fault::PermissionDenied,
        EINVAL | EISDIR | ENOTDIR | ELOOP | ENAMETOOLONG | EXDEV => Fault::Invalid,
        EEXIST | ENOTEMPTY | EBUSY | ETXTBSY | EPIPE | ESRCH | EIO | ENXIO | ENODEV
        | EOPNOTSUPP => Fault::Conflict,
        ENOSPC | EDQUOT | EFBIG | ENOMEM | EAGAIN | EMFILE | ENFILE => Fault::Exhausted,
        _ => Fault::Other,
    }
}

/// Writes to the console. Unlike `eprintln!`, it survives a console that was hung up.
pub fn log(message: impl Display) {
    let _ = io::stderr().write_all(format!("thawbox-agent: {message}\n").as_bytes());
}

/// For steps that the guest can do without.
pub fn log_failure(result: Result<()>) {
    if let Err(error) = result {
        log(error);
    }
}
