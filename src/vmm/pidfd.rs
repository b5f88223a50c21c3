//! A handle on one process that, unlike its pid, never comes to mean another.

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;
use std::{io, ptr};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal;
use nix::unistd::Pid;

pub struct PidFd(OwnedFd);

impl PidFd {
    pub fn open(pid: Pid) -> io::Result<Self> {
        // SAFETY: the call takes two integers and touches none of our memory.
        let opened = unsafe { libc::syscall(libc::SYS_pidfd_open, pid.as_raw(), 0) };
        let fd = RawFd::try_from(Errno::result(opened)?).map_err(io::Error::other)?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) }))
    }

    /// Signalling a process that has ended does nothing.
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        let (fd, no_details) = (self.0.as_raw_fd(), ptr::null::<libc::siginfo_t>());
        let signal = signal as libc::c_int;
        // SAFETY: the only pointer is null, which the call allows.
        let sent = unsafe { libc::syscall(libc::SYS_pidfd_send_signal, fd, signal, no_details, 0) };
        match Errno::result(sent) {
            Ok(_) | Err(Errno::ESRCH) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Blocks until the process has ended, or returns false after `limit`.
    pub fn ends_within(&self, limit: Duration) -> io::Result<bool> {
        let limit = PollTimeout::try_from(limit).map_err(io::Error::other)?;
        loop {
            match poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], limit) {
                Err(Errno::EINTR) => {}
                ready => return Ok(ready? > 0),
            }
        }
    }
}
