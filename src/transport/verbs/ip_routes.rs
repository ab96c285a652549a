//! Asks the kernel's routing tables which of this host's addresses lead to another host. Nothing
//! here sends a packet.

use std::net::{IpAddr, UdpSocket};

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const ROCE_PORT: u16 = 4791;
/// The sizes of `nlmsghdr` and `rtmsg`.
const HEADER_BYTES: usize = 16;
const ROUTE_BYTES: usize = 12;

/// Each of the `targets` with each of our `addresses` that leads there.
///
/// That is the one which the main table would take as the source. It is also any whose own rules,
/// as in `ip rule add from ADDRESS`, route through its own interface.
pub(super) fn sources(targets: &[IpAddr], addresses: &[IpAddr]) -> Vec<(IpAddr, IpAddr)> {
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let leads = |target: IpAddr, source: IpAddr| {
        let own = interfaces.iter().find(|it| it.ip() == source).and_then(|it| it.index);
        default_source(target) == Some(source)
            || (own.is_some() && interface_of_route(source, target) == own)
    };
    let pairs = targets.iter().flat_map(|&target| addresses.iter().map(move |&it| (target, it)));
    pairs.filter(|&(to, from)| to.is_ipv4() == from.is_ipv4() && leads(to, from)).collect()
}

fn default_source(target: IpAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind(if target.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
    socket.connect((target, ROCE_PORT)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

fn attribute(kind: u16, address: IpAddr) -> Vec<u8> {
    let octets = match address {
        IpAddr::V4(address) => address.octets().to_vec(),
        IpAddr::V6(address) => address.octets().to_vec(),
    };
    [&(4 + octets.len() as u16).to_ne_bytes()[..], &kind.to_ne_bytes(), &octets].concat()
}

/// The interface that `ip route get TARGET from SOURCE` would show, by one netlink request.
fn interface_of_route(source: IpAddr, target: IpAddr) -> Option<u32> {
    let (family, bits) = if target.is_ipv4() { (libc::AF_INET, 32) } else { (libc::AF_INET6, 128) };
    let mut request = vec![0; HEADER_BYTES + ROUTE_BYTES];
    request[4..6].copy_from_slice(&libc::RTM_GETROUTE.to_ne_bytes());
    request[6..8].copy_from_slice(&(libc::NLM_F_REQUEST as u16).to_ne_bytes());
    request[HEADER_BYTES..][..3].copy_from_slice(&[family as u8, bits, bits]);
    request.extend([attribute(libc::RTA_DST, target), attribute(libc::RTA_SRC, source)].concat());
    let length = request.len() as u32;
    request[..4].copy_from_slice(&length.to_ne_bytes());

    let socket = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        None,
    )
    .ok()?;
    rustix::net::send(&socket, &request, SendFlags::empty()).ok()?;
    // The kernel answers within that call.
    let mut reply = [0; 1024];
    let (count, _) = rustix::net::recv(&socket, &mut reply[..], RecvFlags::DONTWAIT).ok()?;
    let is_route = reply[4..6] == libc::RTM_NEWROUTE.to_ne_bytes();
    let mut attributes = reply.get(HEADER_BYTES + ROUTE_BYTES..count).filter(|_| is_route)?;
    loop {
        let (&[a, b, c, d], value) = attributes.split_first_chunk()?;
        if u16::from_ne_bytes([c, d]) == libc::RTA_OIF {
            return value.first_chunk().copied().map(u32::from_ne_bytes);
        }
        let length = usize::from(u16::from_ne_bytes([a, b])).max(4);
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_is_routed_through_the_first_interface() {
        let [source, target] = ["127.0.0.1", "127.0.0.2"].map(|text| text.parse().unwrap());
        assert_eq!(interface_of_route(source, target), Some(1));
        assert_eq!(interface_of_route("192.0.2.77".parse().unwrap(), target), None);
    }
}
