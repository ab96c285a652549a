//! Links over TCP.
//!
//! A link has a *main stream*, which the proxy's two threads serve. One core cannot fill a fast
//! network, so it may also have *data streams*, each with two threads that all links share. Large
//! payloads are `striped` over those, and `order` keeps each signal behind the data before it.

mod order;
mod pair;
mod recv;
mod send;
mod striped;

use std::net::SocketAddr;
use std::sync::Arc;

use rustix::io::Errno;

use self::order::Order;
pub(crate) use self::pair::Pair;
use self::recv::TcpReceiver;
use self::striped::{DataSenders, StripedSender};
use super::link::Links;
use crate::base::{CloseOnFork, ErrorContext, Result, env};

/// The slowest network that one stream cannot fill.
const FAST_MBIT_PER_S: u32 = 25_000;

/// How many data streams a rank with so many cores would like each of its links to have.
pub(crate) fn num_data_streams(
    num_links: usize,
    cores: usize,
    mbit_per_s: Option<u32>,
) -> Result<usize> {
    let is_fast = mbit_per_s.is_none_or(|rate| rate >= FAST_MBIT_PER_S);
    let chosen = env::number("EBUF_TCP_STREAMS", 0..=16)?.map(usize::from);
    Ok(chosen.unwrap_or(if is_fast { default_data_streams(cores, num_links) } else { 0 }))
}

/// Each takes two cores, and two descriptors for each link. One alone gains nothing.
fn default_data_streams(cores: usize, num_links: usize) -> usize {
    let count = (cores.saturating_sub(2) / 2).min(32 / num_links.max(1)).min(4);
    if count > 1 { count } else { 0 }
}

fn name_of(socket: &CloseOnFork) -> Result<String> {
    let ends = [
        rustix::net::getsockname(socket),
        rustix::net::getpeername(socket).and_then(|end| end.ok_or(Errno::NOTCONN)),
    ];
    let [ours, theirs] = ends.map(|end| {
        end.and_then(SocketAddr::try_from)
            .map(|end| end.ip().to_canonical())
            .context("examine a socket")
    });
    Ok(format!("{} to {}", ours?, theirs?))
}

/// Adds a link for each `main` stream to `links`, and returns each link's peer and name. Each list
/// in `data` has one more stream for each of those peers.
pub(crate) fn attach(
    main: Vec<Pair>,
    data: Vec<Vec<Pair>>,
    links: &mut Links,
) -> Result<Vec<(usize, String)>> {
    if main.is_empty() {
        return Ok(Vec::new());
    }
    let num_ranks = links.senders.len();
    let orders = Vec::from_iter((0..num_ranks).map(|_| Arc::new(Order::new(data.len()))));
    let mut senders = Vec::new();
    for (stream, pairs) in data.into_iter().enumerate() {
        let mut receiver = TcpReceiver::new(num_ranks)?;
        let add = |pair: Pair| {
            let peer = pair.peer;
            Ok((peer, receiver.add(pair, Some((orders[peer].clone(), Some(stream))))?))
        };
        senders.push(pairs.into_iter().map(add).collect::<Result<_>>()?);
        links.data_receivers.push(Box::new(receiver));
    }
    let data = (!senders.is_empty()).then(|| DataSenders::start(senders, num_ranks)).transpose()?;

    let (mut receiver, mut names) = (TcpReceiver::new(num_ranks)?, Vec::new());
    for pair in main {
        let peer = pair.peer;
        names.push((peer, name_of(&pair.outgoing.0)?));
        let sender = receiver.add(pair, data.as_ref().map(|_| (orders[peer].clone(), None)))?;
        links.senders[peer] = Some(match &data {
            Some(data) => Box::new(StripedSender::new(peer, sender, data.clone())),
            None => Box::new(sender),
        });
    }
    links.receivers.push(Box::new(receiver));
    Ok(names)
}

#[cfg(test)]
mod tests {
    #[test]
    fn data_streams_need_spare_cores_and_few_links() {
        let cases = [(2, 1), (5, 1), (8, 1), (64, 8), (64, 16), (64, 56)];
        assert_eq!(
            cases.map(|(cores, links)| super::default_data_streams(cores, links)),
            [0, 0, 3, 4, 2, 0]
        );
    }
}
