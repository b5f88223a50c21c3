//! Finds where a node may make cgroups, under version 2, version 1 or a mix.
//!
//! They go below the node's own wherever they can, so that whatever limits or stops
//! the node's service or container covers its VMs too.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use super::cgroup::{PREFIX, about, read, write};

const CONTROLLERS: [Controller; 3] = [Controller::Cpu, Controller::Memory, Controller::Pids];
/// Under version 2, a cgroup that limits its children can hold no process itself.
const NODE_LEAF: &str = "thawbox-node";
/// A younger cgroup may be empty because its VM is about to start.
const ABANDONED_AFTER: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Controller {
    Cpu,
    Memory,
    Pids,
}

impl Controller {
    fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Memory => "memory",
            Self::Pids => "pids",
        }
    }
}

#[derive(Debug, PartialEq)]
pub struct Hierarchy {
    /// The parent of the VMs' cgroups.
    pub home: PathBuf,
    /// The highest cgroup that is in view.
    top: PathBuf,
    pub unified: bool,
    pub controllers: Vec<Controller>,
}

pub fn prepare() -> io::Result<Vec<Hierarchy>> {
    let memberships = read("/proc/self/cgroup".as_ref())?;
    let mounts = fs::read("/proc/self/mountinfo")?;
    let mut hierarchies = locate(&memberships, &String::from_utf8_lossy(&mounts))?;
    for hierarchy in &mut hierarchies {
        if hierarchy.unified {
            hierarchy.settle()?;
        }
        let trial = hierarchy
            .home
            .join(format!("{PREFIX}{}", uuid::Uuid::now_v7()));
        let tried = fs::create_dir(&trial).and_then(|()| fs::remove_dir(&trial));
        tried.map_err(about(&hierarchy.home))?;
        hierarchy.sweep()?;
    }
    Ok(hierarchies)
}

fn locate(memberships: &str, mounts: &str) -> io::Result<Vec<Hierarchy>> {
    let mut found = Vec::<Hierarchy>::new();
    for controller in CONTROLLERS {
        let name = controller.name();
        // Version 2 has only the controllers that version 1 has not taken.
        let legacy = own_cgroup(memberships, mounts, name);
        let unified = legacy.is_none();
        let (top, home) = legacy
            .or_else(|| own_cgroup(memberships, mounts, ""))
            .ok_or_else(|| io::Error::other(format!("the {name} controller is not mounted")))?;
        match found.iter_mut().find(|other| other.top == top) {
            Some(shared) => shared.controllers.push(controller),
            None => found.push(Hierarchy {
                home,
                top,
                unified,
                controllers: vec![controller],
            }),
        }
    }
    Ok(found)
}

/// A hierarchy's mount point, and this process's folder in it. Version 2 has the empty name.
fn own_cgroup(memberships: &str, mounts: &str, name: &str) -> Option<(PathBuf, PathBuf)> {
    let names = |list: &str| list.split(',').any(|item| item == name);
    let own = memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        names(controllers).then_some(Path::new(path))
    })?;
    // A later mount hides an earlier one.
    mounts.lines().rev().find_map(|line| {
        let (mount, file_system) = line.split_once(" - ")?;
        let fits = match file_system.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => name.is_empty(),
            ["cgroup", _, options] => names(options),
            _ => false,
        };
        let mut fields = mount.split(' ').skip(3);
        let (root, point) = (fields.next()?, Path::new(fields.next()?));
        let below = own.strip_prefix(root).ok().filter(|_| fits)?;
        Some((point.into(), point.join(below).components().collect()))
    })
}

impl Hierarchy {
    /// Picks a version 2 home and lets its children be limited.
    fn settle(&mut self) -> io::Result<()> {
        if self.home.ends_with(NODE_LEAF) {
            self.home.pop();
        } else if self.members()? != [std::process::id().to_string()] || self.lacks()?.is_some() {
            // This is somebody else's, such as a login session's.
            self.home = self.top.clone();
        }
        if let Some(name) = self.lacks()? {
            let lacking = io::Error::other(format!("the {name} controller is not delegated"));
            return Err(about(&self.home)(lacking));
        }
        // The machine's true root has no type, and may keep its processes.
        if self.home.join("cgroup.type").exists() {
            let leaf = self.home.join(NODE_LEAF);
            fs::create_dir_all(&leaf).map_err(about(&leaf))?;
            for pid in self.members()? {
                // It may have ended. If it stays for another reason, the next write fails.
                let _ = write(&leaf.join("cgroup.procs"), pid);
            }
        }
        let enable = self.controllers.iter().map(|c| format!("+{} ", c.name()));
        write(
            &self.home.join("cgroup.subtree_control"),
            enable.collect::<String>(),
        )
    }

    fn members(&self) -> io::Result<Vec<String>> {
        let pids = read(&self.home.join("cgroup.procs"))?;
        Ok(pids.lines().map(String::from).collect())
    }

    fn lacks(&self) -> io::Result<Option<&'static str>> {
        let offered = read(&self.home.join("cgroup.controllers"))?;
        let mut wanted = self.controllers.iter().map(|each| each.name());
        Ok(wanted.find(|name| !offered.split_whitespace().any(|each| each == *name)))
    }

    /// Removes what nodes left that never started again. The kernel refuses for one in use.
    fn sweep(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.home)?.flatten() {
            let made = || entry.metadata().ok()?.modified().ok();
            if entry.file_name().to_string_lossy().starts_with(PREFIX)
                && made().is_some_and(|made| made.elapsed().is_ok_and(|age| age > ABANDONED_AFTER))
            {
                let _ = fs::remove_dir(entry.path());
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn homes(memberships: &str, mounts: &str) -> Vec<(String, bool, usize)> {
        let found = locate(memberships, mounts).unwrap().into_iter();
        let brief = |h: Hierarchy| (h.home.display().to_string(), h.unified, h.controllers.len());
        found.map(brief).collect()
    }

    #[test]
    fn version_2_has_one_home_for_all_controllers() {
        let mounts = "30 23 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw,nsdelegate";
        let found = homes("0::/system.slice/a.service\n", mounts);
        assert_eq!(found, [("/cg/system.slice/a.service".into(), true, 3)]);
    }

    #[test]
    fn each_controller_is_found_in_a_container_that_mixes_versions() {
        let memberships = "3:cpuset:/\n2:cpu,cpuacct:/box/1\n1:memory:/box/1/a\n0::/\n";
        let mounts = "1 0 0:1 /box/1 /cg/cpu rw - cgroup cgroup rw,cpu,cpuacct\n\
                      2 0 0:2 /box/1 /cg/memory rw - cgroup cgroup rw,memory\n\
                      3 0 0:3 / /cg/cpuset rw - cgroup cgroup rw,cpuset\n\
                      4 0 0:4 / /cg/unified rw - cgroup2 cgroup2 rw";
        let expected = [
            ("/cg/cpu", false),
            ("/cg/memory/a", false),
            ("/cg/unified", true),
        ];
        let expected = expected.map(|(home, unified)| (home.to_owned(), unified, 1));
        assert_eq!(homes(memberships, mounts), expected);
    }

    #[test]
    fn a_controller_that_is_not_mounted_is_named() {
        let error = locate("0::/\n", "1 0 8:1 / / rw - ext4 /dev/a rw").unwrap_err();
        assert_eq!(error.to_string(), "the cpu controller is not mounted");
    }
}
