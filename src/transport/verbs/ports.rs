//! This host's RDMA ports: which may be used, under which addresses, and how near the GPU they are.

use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::MAX_RAILS;
use super::ffi;
use super::ffi::PortState;
use super::overrides::Overrides;
use crate::bootstrap::{Subnet, host_info};
use crate::device::Description;

/// The distance to a NIC that is not under the GPU's PCIe root. It doubles on another NUMA node.
pub(super) const ANOTHER_ROOT: u32 = 100;
/// The distance from a GPU on NVLink-C2C to each NIC of its CPU, which reach it at full speed.
const THROUGH_COHERENT_LINK: u32 = 20;

/// A port under one of its GIDs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Port {
    pub device: String,
    pub number: u8,
    pub ethernet: bool,
    pub global: bool,
    pub mtu: u32,
    pub lid: u16,
    pub gb_per_s: u32,
    pub reads: u8,
    pub gid_index: u8,
    /// The GID, which on RoCE is an IP address.
    pub subnet: Subnet,
    /// The number of PCIe links to the GPU, or a multiple of `ANOTHER_ROOT`.
    pub distance: u32,
    /// Counts the entries for one port and GID. A bond sends each queue pair through one of its
    /// members, so it is listed once for each.
    pub queue_pair: u8,
}

impl Port {
    pub fn gid(&self) -> [u8; 16] {
        match self.subnet.address {
            IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
            IpAddr::V6(address) => address.octets(),
        }
    }

    pub fn is_same_port(&self, other: &Self) -> bool {
        (&self.device, self.number) == (&other.device, other.number)
    }
}

impl std::fmt::Display for Port {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.ethernet {
            true => write!(f, "{}:{} ({})", self.device, self.number, self.subnet.address),
            false => write!(f, "{}:{} (LID {})", self.device, self.number, self.lid),
        }
    }
}

/// The ports that are usable now, or why there is none.
pub(crate) fn list_usable(overrides: &Overrides, gpu: &Description) -> Result<Vec<Port>, String> {
    let states = ffi::list_ports().map_err(|error| error.to_string())?;
    let subnets: Vec<_> =
        host_info::interfaces().unwrap_or_default().into_iter().map(|found| found.1).collect();
    let locate = |path: PathBuf| {
        let node = std::fs::read_to_string(path.join("numa_node")).ok();
        (path.canonicalize().unwrap_or_default(), node)
    };
    let is_coherent = gpu.is_coherent;
    let gpu =
        gpu.pci.as_ref().map(|address| locate(Path::new("/sys/bus/pci/devices").join(address)));
    let ports = usable(&states, &subnets, overrides, |state| {
        let nic = locate(Path::new(&state.folder).join("device"));
        gpu.as_ref().map_or(0, |gpu| distance(&gpu.0, &nic.0, gpu.1 == nic.1, is_coherent))
    })?;
    let copies = |port: Port| {
        let state = states.iter().find(|state| state.device == port.device);
        let members = || state.and_then(|state| num_bond_members(Path::new(&state.folder)));
        let count = overrides.queue_pairs.map(usize::from).or_else(members).unwrap_or(1);
        (0..count.clamp(1, MAX_RAILS) as u8)
            .map(move |queue_pair| Port { queue_pair, ..port.clone() })
    };
    Ok(ports.into_iter().flat_map(copies).collect())
}

/// How many interfaces are in the bond of a device's interface, if that is in one.
fn num_bond_members(folder: &Path) -> Option<usize> {
    let mut interfaces = std::fs::read_dir(folder.join("device/net")).ok()?.flatten();
    let members = interfaces
        .find_map(|it| std::fs::read_to_string(it.path().join("master/bonding/slaves")).ok());
    Some(members?.split_whitespace().count())
}

/// The PCIe links between two devices, by their folders under /sys/devices.
fn distance(a: &Path, b: &Path, on_one_cpu: bool, is_coherent: bool) -> u32 {
    let shared: Vec<_> = a.iter().zip(b).take_while(|(a, b)| a == b).collect();
    if shared.iter().any(|(name, _)| name.to_string_lossy().starts_with("pci")) {
        return (a.iter().count() + b.iter().count() - 2 * shared.len()) as u32;
    }
    match (on_one_cpu, is_coherent) {
        (true, true) => THROUGH_COHERENT_LINK,
        (true, false) => ANOTHER_ROOT,
        (false, _) => 2 * ANOTHER_ROOT,
    }
}

fn usable(
    states: &[PortState],
    subnets: &[Subnet],
    overrides: &Overrides,
    distance: impl Fn(&PortState) -> u32,
) -> Result<Vec<Port>, String> {
    let (mut ports, mut reasons) = (Vec::new(), Vec::new());
    for state in states {
        let name = format!("{}:{}", state.device, state.number);
        if let Some(chosen) = &overrides.devices
            && !chosen.allows(&state.device, Some(state.number))
        {
            reasons.push(format!("{name} is not in {}", chosen.variable));
            continue;
        }
        let gids = state.gids.iter().filter_map(|gid| {
            let address = Ipv6Addr::from(gid.raw);
            let wanted = match overrides.gid_index {
                Some(index) => index == u16::from(gid.index),
                // Every link has the same link-local subnet, which cannot show what is connected.
                None if state.ethernet => gid.roce_v2 && !address.is_unicast_link_local(),
                None => gid.index == 0,
            };
            let address = if state.ethernet { address.to_canonical() } else { address.into() };
            let known = subnets.iter().find(|subnet| subnet.address == address).cloned();
            let prefix = if address.is_ipv4() { 32 } else { 64 };
            wanted.then(|| (gid.index, known.unwrap_or(Subnet { address, prefix })))
        });
        let gids: Vec<_> = gids.collect();
        let problem = match () {
            _ if !state.active => "is down",
            _ if gids.is_empty() && overrides.gid_index.is_some() => {
                "has no GID at EBUF_IB_GID_INDEX or NCCL_IB_GID_INDEX"
            }
            _ if gids.is_empty() => "has no routable RoCE v2 address",
            _ => {
                let PortState { number, ethernet, global, mtu, lid, gb_per_s, reads, .. } = *state;
                ports.extend(gids.into_iter().map(|(gid_index, subnet)| {
                    let (device, distance) = (state.device.clone(), distance(state));
                    Port {
                        device,
                        number,
                        ethernet,
                        global,
                        mtu,
                        lid,
                        gb_per_s,
                        reads,
                        gid_index,
                        subnet,
                        distance,
                        queue_pair: 0,
                    }
                }));
                continue;
            }
        };
        reasons.push(format!("{name} {problem}"));
    }
    match () {
        _ if !ports.is_empty() => Ok(ports),
        _ if reasons.is_empty() => Err("there is no RDMA device".into()),
        _ => Err(reasons.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::super::ffi::Gid;
    use super::*;
    use crate::base::NameFilter;
    use crate::bootstrap::host_info::subnet;

    fn roce(device: &str, table: &[(u8, &str, bool)]) -> PortState {
        let gid = |&(index, text, roce_v2): &(u8, &str, bool)| Gid {
            raw: text.parse::<Ipv6Addr>().unwrap().octets(),
            index,
            roce_v2,
        };
        let gids = table.iter().map(gid).collect();
        PortState {
            device: device.into(),
            number: 1,
            active: true,
            ethernet: true,
            gids,
            ..Default::default()
        }
    }

    #[test]
    fn the_routable_roce_v2_entries_are_chosen_wherever_they_are() {
        let states = [
            roce(
                "a",
                &[
                    (0, "fe80::1", false),
                    (1, "fe80::1", true),
                    (4, "::ffff:10.1.2.1", false),
                    (7, "::ffff:10.1.2.1", true),
                ],
            ),
            roce("b", &[(0, "fe80::2", true), (3, "fd00::2", true)]),
        ];
        let found = |overrides: Overrides| {
            let ports = usable(&states, &[subnet("10.1.2.1/24")], &overrides, |_| 0)?;
            Ok::<_, String>(Vec::from_iter(
                ports.into_iter().map(|port| (port.gid_index, port.subnet)),
            ))
        };
        let (a, b) = ((7, subnet("10.1.2.1/24")), (3, subnet("fd00::2/64")));
        assert_eq!(found(Overrides::default()).unwrap(), [a, b.clone()]);
        let named = |name: &str| Overrides {
            devices: Some(NameFilter::of_names("EBUF_IB_DEVICES", name)),
            ..Default::default()
        };
        assert_eq!(found(named("b:1")).unwrap(), [b]);
        assert!(found(named("c")).unwrap_err().contains("a:1 is not in EBUF_IB_DEVICES"));
        assert_eq!(
            found(Overrides { gid_index: Some(4), ..Default::default() }).unwrap(),
            [(4, subnet("10.1.2.1/24"))]
        );
    }

    #[test]
    fn an_unusable_port_says_why() {
        let states =
            [roce("a", &[(0, "fe80::1", true)]), PortState { active: false, ..roce("b", &[]) }];
        let reason = usable(&states, &[], &Overrides::default(), |_| 0).unwrap_err();
        assert_eq!(reason, "a:1 has no routable RoCE v2 address, b:1 is down");
    }

    #[test]
    fn a_shared_switch_is_nearer_than_a_shared_root_or_cpu() {
        let gpu = Path::new("/sys/devices/pci0000:10/port/up/down0/gpu");
        let to = |nic: &str, on_one_cpu| {
            distance(gpu, &Path::new("/sys/devices").join(nic), on_one_cpu, false)
        };
        let distances = [
            to("pci0000:10/port/up/down1/nic", true),
            to("pci0000:10/other/nic", true),
            to("pci0000:20/port/nic", true),
            to("pci0000:80/port/nic", false),
        ];
        assert_eq!(distances, [4, 6, 100, 200]);
        let on_grace = |on_one_cpu| distance(gpu, Path::new("/sys/devices/nic"), on_one_cpu, true);
        assert!(on_grace(true) < ANOTHER_ROOT && on_grace(false) > ANOTHER_ROOT);
    }
}
