//! Packs the agent for a boot.
//!
//! The agent brings the host's loader and libraries with it, so it depends on
//! nothing in a guest's root file system.

pub mod cpio;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use cpio::Archive;

const AGENT: &str = "thawbox-agent";

#[derive(Debug, thiserror::Error)]
pub enum InitramfsError {
    #[error(
        "the guest agent is not at {0}: `cargo install` and `cargo build` put it beside \
         `thawbox`, so copy the two together"
    )]
    NoAgent(PathBuf),
    #[error("cannot read {path}: {cause}")]
    Read { path: PathBuf, cause: io::Error },
    #[error("cannot run `ldd` (package libc-bin) to find the guest agent's libraries: {0}")]
    Ldd(io::Error),
    #[error("the guest agent needs {0}, which this host lacks: build Thawbox on this host")]
    MissingLibrary(String),
}

pub struct AgentArchive {
    pub cpio: Vec<u8>,
    /// Changes whenever the agent or one of its libraries does.
    pub digest: String,
}

/// Packs the agent that was installed with this program as `/init`.
pub fn agent_archive() -> Result<AgentArchive, InitramfsError> {
    let node = env::current_exe().map_err(|cause| InitramfsError::Read {
        path: "/proc/self/exe".into(),
        cause,
    })?;
    pack(&node.with_file_name(AGENT))
}

fn pack(agent: &Path) -> Result<AgentArchive, InitramfsError> {
    if !agent.is_file() {
        return Err(InitramfsError::NoAgent(agent.to_owned()));
    }
    let mut archive = Archive::default();
    archive.character_device("dev/console", 5, 1);
    archive.character_device("dev/null", 1, 3);
    archive.directory("proc");
    archive.directory("sys");
    archive.file("init", 0o755, &read(agent)?);

    // The guest's loader will see no LD_LIBRARY_PATH or LD_PRELOAD either.
    let listing = Command::new("/usr/bin/ldd")
        .arg(agent)
        .env_clear()
        .output()
        .map_err(InitramfsError::Ldd)?;
    for library in libraries(&String::from_utf8_lossy(&listing.stdout))? {
        archive.file(&library[1..], 0o755, &read(library.as_ref())?);
    }

    let cpio = archive.finish();
    let digest = blake3::hash(&cpio).to_string();
    Ok(AgentArchive { cpio, digest })
}

fn read(path: &Path) -> Result<Vec<u8>, InitramfsError> {
    fs::read(path).map_err(|cause| InitramfsError::Read {
        path: path.to_owned(),
        cause,
    })
}

/// The absolute paths in `ldd`'s output. A static program has none.
fn libraries(listing: &str) -> Result<Vec<&str>, InitramfsError> {
    if let Some(line) = listing.lines().find(|line| line.ends_with("=> not found")) {
        let name = line.split_whitespace().next().unwrap_or(line);
        return Err(InitramfsError::MissingLibrary(name.to_owned()));
    }
    let words = listing.split_whitespace();
    Ok(words.filter(|word| word.starts_with('/')).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_loader_and_libraries_are_packed_but_not_the_vdso() {
        let listing = "\tlinux-vdso.so.1 (0x7ffd)\n\tlibc.so.6 => /lib/libc.so.6 (0x7f01)\n\
                       \t/lib64/ld-linux-x86-64.so.2 (0x7f02)\n";
        assert_eq!(
            libraries(listing).unwrap(),
            ["/lib/libc.so.6", "/lib64/ld-linux-x86-64.so.2"]
        );
    }

    #[test]
    fn a_missing_library_is_named() {
        let error = libraries("\tlibgcc_s.so.1 => not found\n").unwrap_err();
        assert!(error.to_string().contains("needs libgcc_s.so.1,"));
    }

    #[test]
    fn the_digest_follows_the_program_and_not_its_place() {
        let folder = tempfile::tempdir().unwrap();
        let copy = folder.path().join(AGENT);
        assert!(matches!(pack(&copy), Err(InitramfsError::NoAgent(_))));
        fs::copy("/bin/true", &copy).unwrap();
        let digest = |path: &Path| pack(path).unwrap().digest;
        assert_eq!(digest(&copy), digest("/bin/true".as_ref()));
        assert_ne!(digest(&copy), digest("/bin/false".as_ref()));
    }
}
