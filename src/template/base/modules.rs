//! Picks the kernel modules that a guest loads at boot.
//!
//! The agent loads them in the order of their names and resolves nothing, so
//! each is numbered after the modules it depends on.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use walkdir::WalkDir;

use crate::guest::initramfs::cpio::Archive;

/// Archives `wanted` and their dependencies from an unpacked kernel package.
pub fn archive(package: &Path, wanted: &[&str]) -> io::Result<Vec<u8>> {
    let mut picker = Picker::default();
    for entry in WalkDir::new(package) {
        let entry = entry?;
        let file_name = entry.file_name().to_string_lossy();
        if file_name == "modules.builtin" {
            let built_in = fs::read_to_string(entry.path())?;
            picker.present.extend(built_in.lines().map(module_name));
        } else if file_name.ends_with(".ko") || file_name.ends_with(".ko.xz") {
            let name = module_name(&file_name);
            picker.files.insert(name, entry.into_path());
        }
    }
    for name in wanted {
        picker.pick(name)?;
    }
    let mut archive = Archive::default();
    for (position, (name, code)) in picker.picked.iter().enumerate() {
        archive.file(&format!("modules/{position:02}-{name}.ko"), 0o644, code);
    }
    Ok(archive.finish())
}

#[derive(Default)]
struct Picker {
    files: HashMap<String, PathBuf>,
    /// Built in, or picked already.
    present: HashSet<String>,
    picked: Vec<(String, Vec<u8>)>,
}

impl Picker {
    fn pick(&mut self, name: &str) -> io::Result<()> {
        let name = module_name(name);
        if !self.present.insert(name.clone()) {
            return Ok(());
        }
        let missing = || io::Error::other(format!("Debian's kernel has no module {name}"));
        let code = read_uncompressed(self.files.get(&name).ok_or_else(missing)?)?;
        for dependency in dependencies(&code) {
            self.pick(dependency)?;
        }
        self.picked.push((name, code));
        Ok(())
    }
}

/// `kernel/drivers/virtio-rng.ko.xz` is the module `virtio_rng`.
fn module_name(path: &str) -> String {
    let file = path.rsplit('/').next().unwrap_or(path);
    file.split('.').next().unwrap_or(file).replace('-', "_")
}

/// A module's `.modinfo` section is a list of NUL-terminated `key=value` strings.
fn dependencies(code: &[u8]) -> impl Iterator<Item = &str> {
    code.split(|byte| *byte == 0)
        .find_map(|text| str::from_utf8(text.strip_prefix(b"depends=")?).ok())
        .unwrap_or_default()
        .split_terminator(',')
}

fn read_uncompressed(path: &Path) -> io::Result<Vec<u8>> {
    if path.extension().is_some_and(|extension| extension == "ko") {
        return fs::read(path);
    }
    let output = Command::new("xz").arg("-dc").arg(path).output()?;
    if !output.status.success() {
        return Err(io::Error::other(String::from_utf8_lossy(&output.stderr)));
    }
    Ok(output.stdout)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn package() -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        for (name, contents) in [
            ("modules.builtin", "kernel/fs/ext4/ext4.ko\n"),
            ("net.ko", "\0depends=fail-over,ext4\0"),
            ("fail-over.ko", "\0depends=\0"),
            ("unwanted.ko", "\0depends=\0"),
        ] {
            fs::write(folder.path().join(name), contents).unwrap();
        }
        folder
    }

    #[test]
    fn dependencies_come_first_and_built_in_modules_not_at_all() {
        let bytes = archive(package().path(), &["net", "ext4", "fail_over"]).unwrap();
        let text = String::from_utf8(bytes).unwrap();
        let names = text.split('\0').filter_map(|t| t.split_once("modules/"));
        let names: Vec<_> = names.map(|(_, name)| name).collect();
        assert_eq!(names, ["00-fail_over.ko", "01-net.ko"]);
    }

    #[test]
    fn a_module_that_the_kernel_lacks_is_named() {
        let error = archive(package().path(), &["absent"]).unwrap_err();
        assert!(error.to_string().ends_with("no module absent"));
    }
}
