//! Finds Firecracker's binaries, and the jailer of each.
//!
//! A jailer hands its Firecracker arguments that change between releases, so the
//! two must be of one version.

use std::path::{Path, PathBuf};

use tokio::process::Command;

use crate::vmm::host::on_path;
use crate::vmm::{Options, VmError};

const OLDEST: [u32; 3] = [1, 16, 1];

#[derive(Debug, PartialEq)]
pub struct Release {
    pub version: String,
    /// With links resolved, since the jailer names the jail after the file itself.
    pub firecracker: PathBuf,
    pub jailer: PathBuf,
}

/// One release for each version, newest first. Never empty.
pub async fn find(options: &Options) -> Result<Vec<Release>, VmError> {
    let mut binaries = options.firecracker.clone();
    if binaries.is_empty() {
        binaries.push(on_path("firecracker").ok_or(VmError::NoFirecracker)?);
    }
    let mut jailers = Vec::new();
    for jailer in &options.jailer {
        jailers.push(identify(jailer, "Jailer").await?);
    }
    let mut releases = Vec::new();
    for binary in binaries {
        let (version, firecracker) = identify(&binary, "Firecracker").await?;
        if numbers(&version) < OLDEST {
            return Err(VmError::OldFirecracker {
                path: binary,
                version,
            });
        }
        let nearby = [&binary, &firecracker]
            .into_iter()
            .flat_map(|path| beside(path));
        for candidate in nearby.chain(on_path("jailer")).collect::<Vec<_>>() {
            if !jailers.iter().any(|(of, _)| *of == version) {
                jailers.extend(identify(&candidate, "Jailer").await);
            }
        }
        let Some((_, jailer)) = jailers.iter().find(|(of, _)| *of == version) else {
            return Err(VmError::NoJailer {
                path: binary,
                version,
            });
        };
        releases.push(Release {
            version,
            firecracker,
            jailer: jailer.clone(),
        });
    }
    releases.sort_by_key(|release| std::cmp::Reverse(numbers(&release.version)));
    releases.dedup_by(|a, b| a.version == b.version);
    Ok(releases)
}

/// A release's archive has `jailer-v1.16.1-x86_64` beside `firecracker-v1.16.1-x86_64`.
fn beside(firecracker: &Path) -> [PathBuf; 2] {
    let name = firecracker
        .file_name()
        .unwrap_or_default()
        .to_string_lossy();
    [&name.replace("firecracker", "jailer"), "jailer"].map(|name| firecracker.with_file_name(name))
}

/// The version and the real path of a program that must call itself `name`.
async fn identify(path: &Path, name: &'static str) -> Result<(String, PathBuf), VmError> {
    let unusable = |reason: String| VmError::Unusable {
        path: path.into(),
        name,
        reason,
    };
    let real = path
        .canonicalize()
        .map_err(|error| unusable(error.to_string()))?;
    let asked = Command::new(&real).arg("--version").output().await;
    let output = asked.map_err(|error| unusable(error.to_string()))?;
    let said = String::from_utf8_lossy(&output.stdout);
    let said = said.lines().next().unwrap_or_default();
    match said
        .strip_prefix(name)
        .and_then(|rest| rest.strip_prefix(" v"))
    {
        Some(version) => Ok((version.trim().into(), real)),
        None => Err(unusable(format!("`--version` says {said:?}"))),
    }
}

fn numbers(version: &str) -> [u32; 3] {
    let mut parts = version.split(['.', '-']);
    [(); 3].map(|()| parts.next().and_then(|part| part.parse().ok()).unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A shell writes the file: a descriptor of ours could leak into another test's fork and keep it busy.
    fn program(dir: &Path, name: &str, banner: &str) -> PathBuf {
        let script = r#"printf '#!/bin/sh\necho %s\n' "$1" > "$0"; chmod +x "$0""#;
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", script]).arg(dir.join(name)).arg(banner);
        assert!(shell.status().unwrap().success());
        dir.join(name).canonicalize().unwrap()
    }

    #[tokio::test]
    async fn releases_come_newest_first_each_with_the_jailer_of_its_version() {
        let dir = tempfile::tempdir().unwrap();
        let add = |name, banner| program(dir.path(), name, banner);
        let jailers = [
            add("other", "Jailer v1.100.0"),
            add("jailer-a", "Jailer v1.16.2"),
        ];
        let options = Options {
            firecracker: vec![
                add("firecracker-a", "Firecracker v1.16.2"),
                add("firecracker-b", "Firecracker v1.100.0"),
            ],
            jailer: vec![jailers[0].clone()],
            ..Options::default()
        };
        let found = find(&options).await.unwrap();
        let found: Vec<_> = found
            .iter()
            .map(|each| (&*each.version, &each.jailer))
            .collect();
        assert_eq!(found, [("1.100.0", &jailers[0]), ("1.16.2", &jailers[1])]);
    }

    #[tokio::test]
    async fn a_binary_that_cannot_serve_is_refused_with_the_reason() {
        let dir = tempfile::tempdir().unwrap();
        program(dir.path(), "jailer", "Jailer v1.16.0");
        for (banner, reason) in [
            ("Firecracker v1.16.0", "1.16.1 or later"),
            ("Firecracker v1.99.0", "no jailer of version 1.99.0"),
            ("GNU Hello", "GNU Hello"),
        ] {
            let options = Options {
                firecracker: vec![program(dir.path(), "firecracker", banner)],
                ..Options::default()
            };
            let message = find(&options).await.unwrap_err().to_string();
            assert!(message.contains(reason), "{message}");
        }
    }
}
