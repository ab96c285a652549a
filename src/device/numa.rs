//! Keeping host memory and threads near a GPU.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

fn read(pci: Option<&str>, file: &str) -> Option<String> {
    std::fs::read_to_string(format!("/sys/bus/pci/devices/{}/{file}", pci?)).ok()
}

/// The NUMA node that is nearest to a PCI device. Linux says -1 on a machine that has only one.
pub(super) fn node_of(pci: Option<&str>) -> i32 {
    read(pci, "numa_node").and_then(|text| text.trim().parse().ok()).unwrap_or(0).max(0)
}

/// Those of the `allowed` CPUs that are in a list such as `0-15,32-47`, if there are any.
fn cpus_in(list: &str, allowed: &CpuSet) -> Option<CpuSet> {
    let mut cpus = CpuSet::new();
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let range = first.parse().ok()?..=last.parse::<usize>().ok()?.min(CpuSet::MAX_CPU - 1);
        range.filter(|&cpu| allowed.is_set(cpu)).for_each(|cpu| cpus.set(cpu));
    }
    (cpus.count() > 0).then_some(cpus)
}

/// Until it is dropped, keeps this thread on those of its CPUs that are near a GPU. Linux then takes
/// the pages that the thread allocates from their node, and the threads that it starts stay there.
pub(crate) struct NearGpu {
    previous: CpuSet,
}

impl NearGpu {
    /// `None` if the thread may use no such CPU, or Linux does not say which they are.
    pub fn enter(pci: Option<&str>) -> Option<Self> {
        let previous = sched_getaffinity(None).ok()?;
        sched_setaffinity(None, &cpus_in(&read(pci, "local_cpulist")?, &previous)?).ok()?;
        Some(Self { previous })
    }
}

impl Drop for NearGpu {
    fn drop(&mut self) {
        // It fails only if a cgroup has taken all those CPUs away, and has moved the thread.
        let _ = sched_setaffinity(None, &self.previous);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_launchers_binding_is_narrowed_and_never_left() {
        let mut allowed = CpuSet::new();
        [1, 2, 9, 33].into_iter().for_each(|cpu| allowed.set(cpu));
        let near = |list| {
            cpus_in(list, &allowed)
                .map(|cpus| Vec::from_iter((0..64).filter(|&cpu| cpus.is_set(cpu))))
        };
        assert_eq!(near("0-7,32-39\n"), Some(vec![1, 2, 33]));
        assert_eq!(near("9,40-99999"), Some(vec![9]));
        assert_eq!([near("16-31"), near("\n")], [None, None]);
    }
}
