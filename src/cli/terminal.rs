//! The user's terminal: its size, and a raw mode that undoes itself.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use nix::sys::termios::{self, SetArg, Termios};
use serde::Serialize;

#[derive(Clone, Copy, Serialize)]
pub struct Size {
    pub cols: u16,
    pub rows: u16,
}

/// The size of whichever standard stream is a terminal, or else 80 by 24.
pub fn size() -> Size {
    nix::ioctl_read_bad!(window_size, libc::TIOCGWINSZ, libc::winsize);
    let measured = (0..=2).find_map(|descriptor| {
        let mut window = libc::winsize {
            ws_row: 0,
            ws_col: 0,
            ws_xpixel: 0,
            ws_ypixel: 0,
        };
        // SAFETY: the request writes one `winsize`, and fails on what is not a terminal.
        unsafe { window_size(descriptor, &mut window) }.ok()?;
        let (cols, rows) = (window.ws_col, window.ws_row);
        (cols > 0 && rows > 0).then_some(Size { cols, rows })
    });
    measured.unwrap_or(Size { cols: 80, rows: 24 })
}

/// While this lives, every key, Ctrl-C too, arrives as plain input.
pub struct RawMode(Termios);

impl RawMode {
    /// Does nothing unless standard input is a terminal.
    pub fn enter() -> Result<Option<Self>> {
        if !io::stdin().is_terminal() {
            return Ok(None);
        }
        let saved = termios::tcgetattr(io::stdin()).context("cannot read the terminal's mode")?;
        let mut raw = saved.clone();
        termios::cfmakeraw(&mut raw);
        termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &raw)
            .context("cannot set the terminal's mode")?;
        Ok(Some(Self(saved)))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // This fails only if the terminal is gone.
        let _ = termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &self.0);
    }
}
