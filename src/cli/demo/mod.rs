//! `thawbox demo`: a live sandbox suspends on one node, then wakes and forks on another.
//!
//! The nodes are real `thawbox serve` processes, driven through the API alone. Every claim that is
//! printed has been checked.

mod guest;
mod ledger;
mod node;
mod story;
mod workspace;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};

use super::output::{self, StdoutClosed};
use super::signals::{Interrupted, Signals};
use crate::ids::SandboxId;
use crate::template::base;
use node::Node;
use workspace::Workspace;

#[derive(clap::Args)]
pub struct Demo {
    /// Leave node B and its sandboxes running, to play with
    #[arg(long)]
    keep: bool,
    /// Where the demo makes its folder, which should be on a disk and not in memory
    #[arg(long, value_name = "DIR", default_value = "/var/tmp")]
    work_dir: PathBuf,
    /// Where the template `base` is built, and kept for the next run
    #[arg(long, value_name = "DIR")]
    #[arg(default_value = "/var/cache/thawbox/base-image")]
    base_image_dir: PathBuf,
    /// Where the template `base` comes from
    #[arg(long, value_name = "URL", default_value = base::DEFAULT_MIRROR)]
    debian_mirror: String,
}

impl Demo {
    pub async fn run(self) -> Result<ExitCode> {
        ensure!(
            nix::unistd::geteuid().is_root(),
            "the demo starts nodes, which need root\n  run it with sudo"
        );
        let mut signals = Signals::catch()?;
        let workspace = Workspace::create(&self.work_dir)?;
        let (b, sandbox) = match signals.race(story::tell(&self, &workspace)).await {
            Err(error) if error.is::<Interrupted>() || error.is::<StdoutClosed>() => Err(error),
            Err(error) => {
                workspace.show_logs();
                output::note("`sudo thawbox doctor` checks what a node needs of this host");
                Err(error)
            }
            told => told,
        }?;
        if self.keep {
            output::line(invitation(&b, &workspace, sandbox)?)?;
            b.leave_running();
            workspace.keep();
        } else {
            signals.race(story::clear_up(b)).await?;
            workspace.remove()?;
            output::line("Nothing is left running or mounted.")?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn invitation(node: &Node, workspace: &Workspace, sandbox: SandboxId) -> Result<String> {
    let thawbox = quote(&std::env::current_exe()?.to_string_lossy());
    let folder = quote(&workspace.path().to_string_lossy());
    let (url, key, pid) = (node.client.url(), workspace.key(), node.pid());
    Ok(format!(
        "
Node B is still running. To play with it:
  export THAWBOX_URL={url}
  export THAWBOX_API_KEY={key}
  {thawbox} ls
  {thawbox} shell {sandbox}

To stop and remove it:
  sudo kill {pid} && tail --pid={pid} -f /dev/null && sudo rm -rf {folder}"
    ))
}

/// Makes one word for a shell.
fn quote(word: &str) -> String {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/._-".contains(&byte);
    match word.bytes().all(plain) {
        true => word.into(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}
