//! Keeps a restore lazy by refusing QEMU its huge pages.
//!
//! QEMU advises `MADV_HUGEPAGE` on all guest memory, and has no option not to. On
//! a file with that advice Linux answers each fault by reading 4 MiB, whatever the
//! mount's readahead and even with huge pages disabled. So a seccomp filter fails
//! that one call, whose result QEMU ignores.

use libc::{sock_filter, sock_fprog};
use nix::errno::Errno;
use nix::sys::prctl;

const LOAD_WORD: u16 = 0x20;
const SKIP_UNLESS_EQUAL: u16 = 0x15;
const RETURN: u16 = 0x06;

/// Offsets in `struct seccomp_data`.
const CALL_NUMBER: u32 = 0;
const THIRD_ARGUMENT: u32 = 32;
const MADVISE: u32 = 28;

static FILTER: [sock_filter; 6] = [
    step(LOAD_WORD, CALL_NUMBER, 0),
    step(SKIP_UNLESS_EQUAL, MADVISE, 3),
    step(LOAD_WORD, THIRD_ARGUMENT, 0),
    step(SKIP_UNLESS_EQUAL, libc::MADV_HUGEPAGE.cast_unsigned(), 1),
    step(RETURN, libc::SECCOMP_RET_ERRNO | Errno::EINVAL as u32, 0),
    step(RETURN, libc::SECCOMP_RET_ALLOW, 0),
];

const fn step(code: u16, operand: u32, skip: u8) -> sock_filter {
    sock_filter {
        code,
        jt: 0,
        jf: skip,
        k: operand,
    }
}

/// Binds the calling thread and whatever it goes on to run.
pub fn install() -> nix::Result<()> {
    let program = sock_fprog {
        len: FILTER.len().try_into().map_err(|_| Errno::E2BIG)?,
        filter: FILTER.as_ptr().cast_mut(),
    };
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    prctl::set_no_new_privs()?;
    // SAFETY: the kernel only reads the program and its steps, during the call.
    Errno::result(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) })?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_advice_to_use_huge_pages_is_refused() {
        // SAFETY: the range is empty, so no memory is affected.
        let advise = |advice| unsafe { libc::madvise(std::ptr::null_mut(), 0, advice) };
        let filtered = std::thread::spawn(move || {
            install().unwrap();
            [libc::MADV_HUGEPAGE, libc::MADV_DONTFORK].map(advise)
        });
        assert_eq!(filtered.join().unwrap(), [-1, 0]);
    }
}
