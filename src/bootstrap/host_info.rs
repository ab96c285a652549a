//! Where a rank runs, and at which addresses others may find it.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use serde::{Deserialize, Serialize};

use super::agree::Agree;
use super::token::random;
use crate::base::{Error, ErrorContext, NameFilter, Result, open_files};

/// An address of one of a host's interfaces.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Subnet {
    pub address: IpAddr,
    pub prefix: u8,
}

impl Subnet {
    pub fn contains(&self, other: IpAddr) -> bool {
        let difference = match (self.address, other) {
            (IpAddr::V4(ours), IpAddr::V4(theirs)) => {
                u128::from(ours.to_bits() ^ theirs.to_bits()) << 96
            }
            (IpAddr::V6(ours), IpAddr::V6(theirs)) => ours.to_bits() ^ theirs.to_bits(),
            _ => return false,
        };
        difference.leading_zeros() >= self.prefix.into()
    }
}

/// Each interface's name with each of its addresses that can reach another host.
pub(crate) fn interfaces() -> Result<Vec<(String, Subnet)>> {
    let all = if_addrs::get_if_addrs().context("list the network interfaces")?;
    let usable = |interface: &if_addrs::Interface| match interface.ip() {
        IpAddr::V4(address) => !address.is_loopback(),
        IpAddr::V6(address) => !address.is_loopback() && !address.is_unicast_link_local(),
    };
    let describe = |interface: if_addrs::Interface| {
        let prefix = match &interface.addr {
            if_addrs::IfAddr::V4(address) => address.prefixlen,
            if_addrs::IfAddr::V6(address) => address.prefixlen,
        };
        let subnet = Subnet { address: interface.ip(), prefix };
        (interface.name, subnet)
    };
    Ok(all.into_iter().filter(usable).map(describe).collect())
}

pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// One rank's host, as far as connecting to that rank needs it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct HostInfo {
    pub name: String,
    /// The lowest rank in the same network namespace. `None` until [`of_all`](Self::of_all) finds
    /// it.
    net_namespace: Option<usize>,
    user: u32,
    /// The host's addresses, those of the fastest interface first.
    subnets: Vec<Subnet>,
    /// The rate of that interface, if Linux knows it.
    pub mbit_per_s: Option<u32>,
}

impl HostInfo {
    pub fn here() -> Result<Self> {
        // A sandbox may refuse the list, and a job on one host has no need of it.
        let mut interfaces = match interfaces() {
            Err(error) if error.is_about_open_files() => return Err(error),
            listed => listed.unwrap_or_default(),
        };
        if let Some(chosen) = NameFilter::from_env("EBUF_INTERFACES", "NCCL_SOCKET_IFNAME") {
            interfaces.retain(|(name, _)| chosen.allows(name, None));
            if interfaces.is_empty() && !chosen.allows("lo", None) {
                let NameFilter { variable, value, .. } = chosen;
                return Err(Error::invalid(format!(
                    "{variable} is {value:?}, but no such interface has an address"
                )));
            }
        }
        let speed = |name: &str| {
            let speed = std::fs::read_to_string(format!("/sys/class/net/{name}/speed"));
            speed.ok().and_then(|text| text.trim().parse::<u32>().ok())
        };
        interfaces
            .sort_by_cached_key(|(name, subnet)| (Reverse(speed(name)), subnet.address.is_ipv6()));
        Ok(Self {
            name: host_name(),
            net_namespace: None,
            user: rustix::process::geteuid().as_raw(),
            mbit_per_s: interfaces.first().and_then(|(name, _)| speed(name)),
            subnets: interfaces.into_iter().map(|(_, subnet)| subnet).collect(),
        })
    }

    /// The host of every rank slot, with the default for a vacant one. This is collective.
    ///
    /// Host names and boot ids mislead in containers and sandboxes. So each rank opens an abstract
    /// socket, and identifies its network namespace by the lowest rank whose socket it can reach.
    pub fn of_all(ranks: &impl Agree) -> Result<Vec<Self>> {
        let probe = random::<16>().and_then(|nonce| {
            let name = format!("elastic-buffer/beacon/{}", hex::encode(nonce));
            let listener = SocketAddr::from_abstract_name(&name)
                .and_then(|address| UnixListener::bind_addr(&address));
            Ok((name, listener.context("open a socket")?))
        });
        let names =
            ranks.agree(probe.as_ref().map(|(name, _)| name.clone()).map_err(Error::clone))?;
        let reach = |(rank, name): (usize, &String)| {
            let address = SocketAddr::from_abstract_name(name);
            match address.and_then(|address| UnixStream::connect_addr(&address)) {
                Ok(_) => Some(Ok(rank)),
                Err(error) => open_files::check_cause("open a socket", &error).err().map(Err),
            }
        };
        let net_namespace = names.iter().find_map(reach).unwrap_or_else(|| {
            Err(Error::system("reach this rank's own socket", "the connection was refused"))
        });
        let ours = net_namespace.and_then(|net_namespace| {
            Ok(Self { net_namespace: Some(net_namespace), ..Self::here()? })
        });
        Ok(ranks.agree(ours)?.or(Self::default()))
    }

    pub fn shares_loopback(&self, other: &Self) -> bool {
        self.net_namespace.is_some() && self.net_namespace == other.net_namespace
    }

    /// The same for ranks that share Unix sockets.
    pub fn unix_domain(&self) -> (Option<usize>, u32) {
        (self.net_namespace, self.user)
    }

    /// Whether Unix sockets, and so descriptors, can pass between the two.
    pub fn shares_unix_sockets(&self, other: &Self) -> bool {
        self.shares_loopback(other) && self.user == other.user
    }

    /// The addresses at which this host may reach `other`, the most promising first.
    pub fn addresses_of(&self, other: &Self) -> Vec<IpAddr> {
        if self.shares_loopback(other) {
            return vec![Ipv4Addr::LOCALHOST.into()];
        }
        self.routes_to(other.addresses())
    }

    /// The host's addresses, those of the fastest interface first.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.subnets.iter().map(|subnet| subnet.address)
    }

    /// Those of another host's addresses that may lead there, the most promising first.
    pub fn routes_to(&self, theirs: impl Iterator<Item = IpAddr>) -> Vec<IpAddr> {
        // An address that both have, such as a container bridge's, would lead back here.
        let is_ours = |address: &IpAddr| self.subnets.iter().any(|ours| ours.address == *address);
        let mut addresses: Vec<_> = theirs.filter(|address| !is_ours(address)).collect();
        addresses.sort_by_key(|&address| !self.subnets.iter().any(|ours| ours.contains(address)));
        addresses
    }
}

#[cfg(test)]
pub(crate) fn subnet(text: &str) -> Subnet {
    let (address, prefix) = text.split_once('/').unwrap();
    Subnet { address: address.parse().unwrap(), prefix: prefix.parse().unwrap() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(net_namespace: usize, subnets: &str) -> HostInfo {
        let subnets = subnets.split(' ').map(subnet).collect();
        HostInfo { net_namespace: Some(net_namespace), subnets, ..HostInfo::default() }
    }

    #[test]
    fn a_shared_subnet_comes_first_and_a_shared_address_never() {
        let ours = host(0, "172.17.0.1/16 10.1.2.1/24 fd00::1/64");
        let theirs = host(1, "172.17.0.1/16 10.2.3.2/24 fd00::2/64 10.1.2.2/24");
        let addresses: Vec<_> = ours.addresses_of(&theirs).iter().map(IpAddr::to_string).collect();
        assert_eq!(addresses, ["fd00::2", "10.1.2.2", "10.2.3.2"]);
        assert_eq!(ours.addresses_of(&ours), [Ipv4Addr::LOCALHOST]);
    }

    #[test]
    fn a_prefix_counts_bits() {
        let has = |net, address: &str| subnet(net).contains(address.parse().unwrap());
        assert!(has("10.0.0.4/31", "10.0.0.5") && !has("10.0.0.4/31", "10.0.0.6"));
        assert!(has("10.0.0.4/32", "10.0.0.4") && !has("10.0.0.4/0", "::1"));
    }
}
