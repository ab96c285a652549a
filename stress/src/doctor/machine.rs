//! A host's driver versions, RDMA ports and memory-lock limit.

use std::collections::BTreeMap;
use std::path::Path;

use rustix::process::Resource;
use serde::{Deserialize, Serialize};

/// What Linux reports about one host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Machine {
    /// This process's limit on locked memory; `None` if it is unlimited or does not apply.
    pub memlock_bytes: Option<u64>,
    /// The version of each of ebuf, Linux, the NVIDIA driver and the RDMA devices' firmware.
    pub versions: BTreeMap<String, String>,
    /// A description of each RDMA port.
    pub ports: Vec<String>,
}

fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().to_owned()).filter(|text| !text.is_empty())
}

fn names_in(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<String> =
        entries.map(|entry| entry.file_name().to_string_lossy().into()).collect();
    names.sort();
    names
}

impl Machine {
    /// Inspects the host that this process runs on.
    pub fn here() -> Self {
        let mut versions = vec![
            ("ebuf".to_string(), Some(env!("CARGO_PKG_VERSION").to_string())),
            ("Linux".into(), read("/proc/sys/kernel/osrelease")),
            ("the NVIDIA driver".into(), read("/sys/module/nvidia/version")),
        ];
        let (mut ports, devices) = (Vec::new(), Path::new("/sys/class/infiniband"));
        for device in names_in(devices) {
            let folder = devices.join(&device);
            versions.push((format!("the firmware of {device}"), read(folder.join("fw_ver"))));
            for port in names_in(folder.join("ports")) {
                let facts = ["link_layer", "rate", "state"].map(|name| {
                    read(folder.join("ports").join(&port).join(name)).unwrap_or_default()
                });
                ports.push(format!("{device}:{port} ({})", facts.join(", ")));
            }
        }
        let may_lock = rustix::thread::capabilities(None)
            .is_ok_and(|sets| sets.effective.contains(rustix::thread::CapabilitySet::IPC_LOCK));
        Self {
            memlock_bytes: rustix::process::getrlimit(Resource::Memlock)
                .current
                .filter(|_| !may_lock),
            versions: versions
                .into_iter()
                .filter_map(|(name, version)| Some((name, version?)))
                .collect(),
            ports,
        }
    }

    /// Advice for the user, if the memlock limit is too low for RDMA.
    pub fn memlock_problem(&self) -> Option<String> {
        const ENOUGH: u64 = 64 << 30;
        let limit = self.memlock_bytes.filter(|&limit| limit < ENOUGH && !self.ports.is_empty())?;
        Some(format!(
            "memlock is {} KiB, too little for RDMA: set `ulimit -l unlimited` where the launcher starts its ranks",
            limit >> 10
        ))
    }
}

/// Describes each version that differs among the named machines.
pub(super) fn differences<'a>(all: impl Iterator<Item = (String, &'a Machine)>) -> Vec<String> {
    let mut found: BTreeMap<&str, BTreeMap<&str, String>> = BTreeMap::new();
    for (name, machine) in all {
        for (what, version) in &machine.versions {
            found.entry(what).or_default().entry(version).or_insert_with(|| name.clone());
        }
    }
    let describe = |(what, versions): (&str, BTreeMap<&str, String>)| {
        let each: Vec<_> =
            versions.iter().map(|(version, name)| format!("{version} for {name}")).collect();
        format!("{what} is {}", each.join(", but "))
    };
    found.into_iter().filter(|(_, versions)| versions.len() > 1).map(describe).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine(driver: &str, memlock_bytes: Option<u64>) -> Machine {
        let versions = [("Linux", "6.1"), ("the NVIDIA driver", driver)]
            .map(|(what, version)| (what.into(), version.into()));
        Machine { memlock_bytes, versions: versions.into(), ports: vec!["mlx5_0:1".into()] }
    }

    #[test]
    fn unequal_drivers_and_a_low_limit_are_named() {
        let all = [machine("570", None), machine("570", None), machine("580", Some(8 << 20))];
        let named = all.iter().enumerate().map(|(rank, machine)| (format!("host{rank}"), machine));
        assert_eq!(differences(named), ["the NVIDIA driver is 570 for host0, but 580 for host2"]);
        assert!(
            all[0].memlock_problem().is_none()
                && all[2].memlock_problem().unwrap().contains("8192 KiB")
        );
    }
}
