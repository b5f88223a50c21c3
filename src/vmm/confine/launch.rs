//! What a hypervisor's process does between fork and exec.
//!
//! A step may only make system calls: the node's other threads held locks at the
//! fork. One that fails says so on standard error, and the process exits.
//!
//! A VM's uid is the node's first uid plus the process's id. No two live processes
//! share one, so it is unique among nodes and after crashes, and there is nothing to
//! lease or free.

use std::convert::Infallible;
use std::ffi::{CString, OsStr, OsString};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Stdio;
use std::ptr;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl, open};
use nix::sched::{CloneFlags, setns};
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::stat::Mode;
use nix::unistd::{self, setgid, setgroups, setuid};
use tokio::process::{Child, Command};

use super::Cgroup;
use crate::net;

/// An argument that is replaced by the VM's uid.
pub const OWN_UID: &str = "{uid}";
const MOST_ARGUMENTS: usize = 127;

type Step = Box<dyn Fn() -> nix::Result<()> + Send + Sync>;

pub struct Launch {
    cgroup: Cgroup,
    first_uid: u32,
    steps: Vec<(String, Step)>,
    /// All that stays open while the steps run.
    kept: Vec<OwnedFd>,
}

impl Launch {
    pub(super) fn new(cgroup: Cgroup, network: BorrowedFd<'_>, first_uid: u32) -> io::Result<Self> {
        let entrances = cgroup.entrances().to_vec();
        let mut launch = Self {
            cgroup,
            first_uid,
            steps: Vec::new(),
            kept: Vec::new(),
        };
        for entrance in entrances {
            let file = c_string(&entrance)?;
            launch.step(format!("join {}", entrance.display()), move || {
                set(&file, "0")
            });
        }
        let network = launch.keep(network)?;
        launch.step("join the VM's network", move || {
            // SAFETY: the launch keeps the descriptor open while its steps run.
            let network = unsafe { BorrowedFd::borrow_raw(network) };
            setns(network, CloneFlags::CLONE_NEWNET)?;
            net::give_tap_to(own_uid(first_uid))
        });
        launch.step("give up privileges", || {
            // A host that is short of memory should lose one VM, not the node and all of them.
            let _ = set(c"/proc/self/oom_score_adj", "1000");
            // A core dump would put a tenant's memory on the host's disk.
            setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
            prctl::set_no_new_privs()
        });
        Ok(launch)
    }

    /// `action` completes "cannot ...".
    pub fn step(
        &mut self,
        action: impl Into<String>,
        step: impl Fn() -> nix::Result<()> + Send + Sync + 'static,
    ) {
        self.steps.push((action.into(), Box::new(step)));
    }

    /// The number under which steps find `fd`.
    pub fn keep(&mut self, fd: BorrowedFd<'_>) -> io::Result<RawFd> {
        let copy = fd.try_clone_to_owned()?;
        let number = copy.as_raw_fd();
        self.kept.push(copy);
        Ok(number)
    }

    /// The number under which the program finds `fd`.
    pub fn inherit(&mut self, fd: BorrowedFd<'_>) -> io::Result<RawFd> {
        let number = self.keep(fd)?;
        self.step("pass on a descriptor", move || {
            // SAFETY: the launch keeps the descriptor open while its steps run.
            let fd = unsafe { BorrowedFd::borrow_raw(number) };
            fcntl(fd, FcntlArg::F_SETFD(FdFlag::empty())).map(drop)
        });
        Ok(number)
    }

    /// Takes the VM's uid, and the same number as its only group.
    pub fn leave_root(&mut self) {
        let first_uid = self.first_uid;
        self.step("become the VM's user", move || {
            setgroups(&[])?;
            setgid(own_uid(first_uid).into())?;
            setuid(own_uid(first_uid).into())
        });
    }

    /// Runs the steps and then `program`, with an empty environment and its output piped.
    pub fn spawn(mut self, program: &Path, arguments: &[OsString]) -> io::Result<(Child, Cgroup)> {
        if arguments.len() >= MOST_ARGUMENTS {
            return Err(Errno::E2BIG.into());
        }
        let words = [program.as_os_str()]
            .into_iter()
            .chain(arguments.iter().map(|a| &**a));
        let words = words.map(c_string).collect::<io::Result<Vec<_>>>()?;
        let mut kept: Vec<_> = self.kept.iter().map(AsRawFd::as_raw_fd).collect();
        kept.sort_unstable();
        self.steps.insert(
            0,
            (
                "close the node's files".into(),
                Box::new(move || close_all_but(&kept)),
            ),
        );
        let first_uid = self.first_uid;
        self.step(format!("run {}", program.display()), move || {
            execute(&words, own_uid(first_uid)).map(|never| match never {})
        });

        let steps = self.steps;
        let mut command = Command::new(program);
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            // Ctrl-C must reach only the node, which then saves its guests.
            .process_group(0)
            .kill_on_drop(true);
        // SAFETY: the steps and `give_up` only make system calls, and the closure never
        // returns, so nothing uses a descriptor that it closed.
        unsafe {
            command.pre_exec(move || {
                for (action, step) in &steps {
                    step().unwrap_or_else(|errno| give_up(action, errno));
                }
                libc::_exit(1)
            });
        }
        Ok((command.spawn()?, self.cgroup))
    }
}

pub(super) fn c_string(text: impl AsRef<OsStr>) -> io::Result<CString> {
    Ok(CString::new(text.as_ref().as_bytes())?)
}

fn own_uid(first_uid: u32) -> u32 {
    first_uid + std::process::id()
}

fn set(file: &std::ffi::CStr, value: &str) -> nix::Result<()> {
    unistd::write(
        open(file, OFlag::O_WRONLY, Mode::empty())?,
        value.as_bytes(),
    )
    .map(drop)
}

/// Steps look up files that the node serves. Were the node killed meanwhile, a copy
/// of its FUSE descriptor would keep this process waiting for an answer for ever.
fn close_all_but(ascending: &[RawFd]) -> nix::Result<()> {
    let mut first = 3;
    for &kept in ascending.iter().chain(&[RawFd::MAX]) {
        if first < kept {
            // SAFETY: this runs only in a forked child, in which no owner is ever dropped.
            Errno::result(unsafe { libc::syscall(libc::SYS_close_range, first, kept - 1, 0) })?;
        }
        first = kept.saturating_add(1);
    }
    Ok(())
}

fn execute(words: &[CString], uid: u32) -> nix::Result<Infallible> {
    let mut digits = [0; 11];
    write!(&mut digits[..], "{uid}").map_err(|_| Errno::EOVERFLOW)?;
    let mut pointers = [ptr::null(); MOST_ARGUMENTS + 1];
    for (pointer, word) in pointers.iter_mut().zip(words) {
        *pointer = match word.to_bytes() == OWN_UID.as_bytes() {
            true => digits.as_ptr().cast(),
            false => word.as_ptr(),
        };
    }
    // SAFETY: each list ends with a null, and each word with a zero: a uid has ten digits at most.
    unsafe { libc::execve(pointers[0], pointers.as_ptr(), [ptr::null()].as_ptr()) };
    Err(Errno::last())
}

fn give_up(action: &str, errno: Errno) -> ! {
    for part in ["cannot ", action, ": ", errno.desc(), "\n"] {
        // SAFETY: the call only reads `part`.
        unsafe { libc::write(libc::STDERR_FILENO, part.as_ptr().cast(), part.len()) };
    }
    // SAFETY: this ends the process without running any of the node's code.
    unsafe { libc::_exit(1) }
}
