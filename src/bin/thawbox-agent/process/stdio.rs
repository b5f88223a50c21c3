//! A process's pipes or terminal.
//!
//! The agent's ends never block, so that whoever waits on one can also notice
//! the process ending or the node leaving.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::sync::Arc;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags};
use nix::sys::termios::{self, InputFlags, LocalFlags, SetArg, SpecialCharacterIndices};
use nix::unistd::pipe2;
use parking_lot::Mutex;

use crate::error::{Context, Error, Result};
use crate::protocol::{Kind, PtySize};
use crate::sys;
use crate::users::User;
use crate::wire::Connection;

pub struct Stdio {
    /// What become the process's descriptors 0, 1 and 2.
    pub theirs: [OwnedFd; 3],
    pub input: Option<Arc<Input>>,
    pub outputs: Vec<Output>,
    pub terminal: Option<Terminal>,
}

pub struct Output {
    pub kind: Kind,
    pub file: File,
}

impl Stdio {
    pub fn pipes(user: &User, takes_input: bool) -> io::Result<Self> {
        let pipe = || -> io::Result<_> {
            let (reader, writer) = pipe2(OFlag::O_CLOEXEC)?;
            // Opening /dev/stdout checks the pipe's owner.
            fchown(&reader, Some(user.uid), Some(user.gid))?;
            Ok((reader, writer))
        };
        let ours = |end: OwnedFd| -> io::Result<_> {
            fcntl(&end, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
            Ok(File::from(end))
        };
        let output = |kind, end| ours(end).map(|file| Output { kind, file });
        let (stdin, input) = if takes_input {
            let (reader, writer) = pipe()?;
            (reader, Some(Input::new(ours(writer)?)))
        } else {
            (File::open("/dev/null")?.into(), None)
        };
        let ((out, stdout), (err, stderr)) = (pipe()?, pipe()?);
        Ok(Self {
            theirs: [stdin, stdout, stderr],
            input,
            outputs: vec![output(Kind::Stdout, out)?, output(Kind::Stderr, err)?],
            terminal: None,
        })
    }

    pub fn terminal(user: &User, size: PtySize) -> io::Result<Self> {
        let master = File::options()
            .read(true)
            .write(true)
            .custom_flags(libc::O_NOCTTY | libc::O_NONBLOCK)
            .open("/dev/pts/ptmx")?;
        // SAFETY: this request reads an `int`, and zero unlocks the other end.
        unsafe { sys::ioctl::<libc::c_int>(master.as_fd(), libc::TIOCSPTLCK, &mut 0) }?;
        let flags = libc::O_RDWR | libc::O_NOCTTY | libc::O_CLOEXEC;
        // SAFETY: this request takes its flags by value.
        let slave = unsafe { libc::ioctl(master.as_raw_fd(), libc::TIOCGPTPEER, flags) };
        // SAFETY: on success the request returns a new descriptor.
        let slave = unsafe { OwnedFd::from_raw_fd(Errno::result(slave)?) };
        fchown(&slave, Some(user.uid), None)?;
        let mut settings = termios::tcgetattr(&slave)?;
        settings.input_flags |= InputFlags::IUTF8;
        termios::tcsetattr(&slave, SetArg::TCSANOW, &settings)?;

        let theirs = [slave.try_clone()?, slave.try_clone()?, slave.try_clone()?];
        let terminal = Terminal {
            master: master.try_clone()?,
            _slave: slave,
        };
        terminal.resize(size)?;
        Ok(Self {
            theirs,
            input: Some(Input::new(master.try_clone()?)),
            outputs: vec![Output {
                kind: Kind::Stdout,
                file: master,
            }],
            terminal: Some(terminal),
        })
    }
}

pub struct Terminal {
    master: File,
    /// Output would seem to end whenever no process had the terminal open.
    _slave: OwnedFd,
}

impl Terminal {
    pub fn resize(&self, size: PtySize) -> nix::Result<()> {
        let mut size = libc::winsize {
            ws_row: size.rows,
            ws_col: size.cols,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        // SAFETY: this request reads a `winsize`.
        unsafe { sys::ioctl(self.master.as_fd(), libc::TIOCSWINSZ, &mut size) }
    }

    /// What to type for the reader to see the end of its input.
    pub fn end_of_input(&self, is_mid_line: bool) -> nix::Result<Vec<u8>> {
        let settings = termios::tcgetattr(&self.master)?;
        let key = settings.control_chars[SpecialCharacterIndices::VEOF as usize];
        // After part of a line, the first press only delivers that part.
        let twice = is_mid_line && settings.local_flags.contains(LocalFlags::ICANON);
        Ok(vec![key; if twice { 2 } else { 1 }])
    }
}

pub struct Input {
    file: File,
    /// Held for a whole write, so that two never interleave.
    is_mid_line: Mutex<bool>,
}

impl Input {
    fn new(file: File) -> Arc<Self> {
        let is_mid_line = Mutex::new(false);
        Arc::new(Self { file, is_mid_line })
    }

    pub fn is_mid_line(&self) -> bool {
        *self.is_mid_line.lock()
    }

    /// Writes `data` from `written` on, unless `exited` becomes ready or the node leaves first.
    pub fn write(
        &self,
        data: &[u8],
        written: &mut usize,
        exited: PollFd,
        connection: &Connection,
    ) -> Result<()> {
        let mut is_mid_line = self.is_mid_line.lock();
        let has_room = PollFd::new(self.file.as_fd(), PollFlags::POLLOUT);
        let mut fds = [exited, connection.closed(), has_room];
        while *written < data.len() {
            match (&self.file).write(&data[*written..]) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    sys::wait(&mut fds, None);
                    if sys::is_ready(&fds[1]) {
                        return Err(Error::Closed);
                    } else if sys::is_ready(&fds[0]) {
                        return Err(Error::conflict("the process exited with its input unread"));
                    }
                }
                length => {
                    *written += length.context("write to", "the process's input")?;
                    let last = data[..*written].last();
                    *is_mid_line = last.is_some_and(|last| !b"\n\r\x04".contains(last));
                }
            }
        }
        Ok(())
    }
}
