//! The memory that this process's control groups still allow it.

use std::fs::read_to_string;
use std::path::{Component, Path, PathBuf};
use std::sync::OnceLock;

/// Version 1 shows a group without a limit as a number above this.
const NO_LIMIT: u64 = 1 << 62;

#[derive(Clone, Copy, PartialEq)]
enum Version {
    V1,
    V2,
}

/// A mounted hierarchy that may have the memory controller.
struct Mount {
    version: Version,
    /// The group that the mount point shows. In a container it need not be the root.
    root: PathBuf,
    point: PathBuf,
}

/// The bytes left under the tightest limit of this process's group and its ancestors, if any.
pub(super) fn available_bytes() -> Option<u64> {
    static MOUNTS: OnceLock<Vec<Mount>> = OnceLock::new();
    if MOUNTS.get().is_none() {
        let table = std::fs::read("/proc/self/mountinfo").ok()?;
        let _ = MOUNTS.set(mounts(&String::from_utf8_lossy(&table)));
    }
    available_in(MOUNTS.get()?, &read_to_string("/proc/self/cgroup").ok()?)
}

/// `table` is in the format of `/proc/self/mountinfo`.
fn mounts(table: &str) -> Vec<Mount> {
    let path = |field: &str| PathBuf::from(field.replace(r"\040", " ").replace(r"\134", r"\"));
    let parse = |line: &str| {
        let (mount, filesystem) = line.split_once(" - ")?;
        let version = match filesystem.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => Version::V2,
            ["cgroup", _, options] if lists_memory(options) => Version::V1,
            _ => return None,
        };
        let mut paths = mount.split(' ').skip(3).map(path);
        Some(Mount { version, root: paths.next()?, point: paths.next()? })
    };
    table.lines().filter_map(parse).collect()
}

fn lists_memory(controllers: &str) -> bool {
    controllers.split(',').any(|controller| controller == "memory")
}

/// `groups` is in the format of `/proc/self/cgroup`.
fn available_in(mounts: &[Mount], groups: &str) -> Option<u64> {
    let available = |mount: &Mount| {
        let group = groups.lines().find_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
            match mount.version {
                Version::V1 => lists_memory(controllers).then_some(group),
                Version::V2 => controllers.is_empty().then_some(group),
            }
        })?;
        let below = Path::new(group).strip_prefix(&mount.root).ok()?;
        if below.components().any(|part| part == Component::ParentDir) {
            return None;
        }
        below.ancestors().filter_map(|group| left_in(&mount.point.join(group), mount.version)).min()
    };
    mounts.iter().filter_map(available).min()
}

/// One group's limit, less the memory that the kernel cannot reclaim from it without swap.
fn left_in(group: &Path, version: Version) -> Option<u64> {
    let limit = |file| read_to_string(group.join(file)).ok()?.trim().parse::<u64>().ok();
    let stat = || read_to_string(group.join("memory.stat")).unwrap_or_default();
    let field = |stat: &str, key: &str| -> Option<u64> {
        stat.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
    };
    let (limit, stat, held) = match version {
        Version::V2 => (limit("memory.max")?, stat(), ["anon", "shmem"]),
        Version::V1 => {
            // `memory.stat` also covers the limits of groups above the mount point.
            let stat = stat();
            let inherited = field(&stat, "hierarchical_memory_limit");
            let least = limit("memory.limit_in_bytes").into_iter().chain(inherited).min();
            (least.filter(|&least| least < NO_LIMIT)?, stat, ["total_rss", "total_shmem"])
        }
    };
    Some(held.iter().filter_map(|key| field(&stat, key)).fold(limit, u64::saturating_sub))
}

#[cfg(test)]
mod tests {
    use super::*;

    const V1: &str = "cgroup cgroup rw,memory";
    const V2: &str = "cgroup2 cgroup2 rw";
    const UNLIMITED: &str = "9223372036854771712\n";

    /// The bytes available in a hierarchy of `files`, whose mount point shows the group `root`.
    fn available(kind: &str, root: &str, groups: &str, files: &[(&str, &str)]) -> Option<u64> {
        let folder = tempfile::Builder::new().prefix("a cgroup").tempdir().unwrap();
        for (name, text) in files {
            let path = folder.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        let point = folder.path().to_str().unwrap().replace(' ', r"\040");
        let table = format!(
            "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 0:2 {root} {point} rw shared:9 - {kind}\n"
        );
        available_in(&mounts(&table), groups)
    }

    #[test]
    fn the_tightest_group_above_the_process_counts() {
        let files = [
            ("job/memory.max", "1000\n"),
            ("job/memory.stat", "anon_thp 1\nanon 600\nfile 250\nshmem 100\n"),
            ("job/step/memory.max", "500\n"),
            ("job/step/memory.stat", "anon 50\nshmem 0\n"),
            ("job/step/task/memory.max", "max\n"),
            ("other/memory.max", "7\n"),
        ];
        assert_eq!(available(V2, "/", "0::/job/step/task\n", &files), Some(300));
        assert_eq!(available(V2, "/", "0::/job/step/task\n", &files[2..]), Some(450));
        assert_eq!(available(V2, "/", "0::/job/step/task\n", &files[4..]), None);
    }

    #[test]
    fn a_container_sees_its_own_group_at_the_mount_point() {
        let files = [("memory.max", "1000\n"), ("memory.stat", "anon 1\nshmem 2\n")];
        assert_eq!(available(V2, "/", "0::/\n", &files), Some(997));
        assert_eq!(available(V2, "/", "0::/../outside\n", &files), None);
        let files = [("memory.limit_in_bytes", "1000\n"), ("memory.stat", "total_rss 10\n")];
        assert_eq!(available(V1, "/docker/a", "4:memory:/docker/a\n", &files), Some(990));
    }

    #[test]
    fn version_1_has_other_files() {
        let groups = "5:cpu,cpuacct:/other\n4:memory:/job/step\n0::/\n";
        let files = [
            ("job/memory.limit_in_bytes", "1000\n"),
            ("job/memory.stat", "rss 0\ntotal_cache 500\ntotal_rss 200\ntotal_shmem 100\n"),
            ("job/step/memory.limit_in_bytes", UNLIMITED),
            ("memory.limit_in_bytes", UNLIMITED),
        ];
        assert_eq!(available(V1, "/", groups, &files), Some(700));
        assert_eq!(available(V1, "/", groups, &files[2..]), None);
        let hidden = [files[3], ("memory.stat", "hierarchical_memory_limit 64\ntotal_rss 4\n")];
        assert_eq!(available(V1, "/job/step", groups, &hidden), Some(60));
    }
}
