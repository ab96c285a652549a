//! Connects pairs of ranks directly, for a buffer's control plane and for its TCP links. Of each
//! pair, the higher rank connects to the lower.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::address_book::{AddressBook, Sockets};
use super::agree::Agree;
use super::handshake::Hello;
use super::listener::Listener;
use super::wire::Connection;
use crate::base::{Deadline, Error, ErrorContext, ErrorKind, RankSet, Result};

/// Every rank listens before any connects, so this only has to outlast a busy machine.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// How soon accepting ends once some rank has failed to connect.
const POLL_PERIOD: Duration = Duration::from_millis(20);

/// A connection to each of `peers`, who must name this rank too. This is collective.
pub(crate) fn connect(
    address_book: &AddressBook,
    ranks: &impl Agree,
    peers: RankSet,
    sockets: Sockets,
) -> Result<Vec<(usize, Connection)>> {
    let (rank, num_ranks) = (address_book.rank, address_book.host_infos.len());
    let (lower, higher) = (peers.and(RankSet::all(rank)), peers.without(RankSet::all(rank + 1)));
    let listening = address_book.listen(higher, sockets);
    let listeners =
        ranks.agree(listening.as_ref().map(|(_, ours)| ours.clone()).map_err(Error::clone))?;
    let (listener, _) = listening?;

    let hello = Hello { rank, num_ranks };
    // Hosts tend to list their interfaces alike. Each attempt starts at the address index that
    // worked last, so a filtered network costs its timeout only once.
    let mut first = 0;
    let connect_to = |peer: usize| {
        let connected = address_book.endpoint(peer, &listeners[peer]).connect(
            hello,
            HANDSHAKE_TIMEOUT,
            &mut first,
            &|| ranks.is_healthy(),
        )?;
        connected
            .map(|connection| (peer, connection))
            .map_err(|failure| address_book.no_route(peer, failure.attempts))
    };
    let stop = AtomicBool::new(false);
    // All pairs connect at once, so a rank must accept while it connects.
    let pairs = std::thread::scope(|scope| {
        let accepting = std::thread::Builder::new()
            .name("ebuf-accept".into())
            .spawn_scoped(scope, || accept(listener, higher, &stop))
            .context("start a thread");
        let connected: Result<Vec<_>> = accepting
            .as_ref()
            .map_err(Error::clone)
            .and_then(|_| lower.iter().map(connect_to).collect());
        let all_connected = ranks.agree(Ok(connected.is_ok()));
        stop.store(true, Relaxed);
        let all_connected = all_connected?.values().all(|&worked| worked);
        let accepted = accepting.and_then(|accepting| {
            accepting.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        // A failure to connect also leaves the peer's listener waiting. The listener's error is
        // then a mere consequence, unless it is a shortage of descriptors.
        let cause =
            accepted.as_ref().err().filter(|error| all_connected || error.is_about_open_files());
        ranks.agree(cause.or(connected.as_ref().err()).cloned().map_or(Ok(()), Err))?;
        Ok::<_, Error>(connected?.into_iter().chain(accepted?))
    })?;
    Ok(pairs.collect())
}

fn accept(
    mut listener: Listener,
    mut missing: RankSet,
    stop: &AtomicBool,
) -> Result<Vec<(usize, Connection)>> {
    let mut connections = Vec::new();
    while let Some(peer) = missing.first() {
        if stop.load(Relaxed) {
            return Err(listener.shortage.unwrap_or(ErrorKind::PeerLost { peer }.into()));
        }
        if let Some((hello, connection)) = listener.accept(Deadline::after(POLL_PERIOD))?
            && missing.contains(hello.rank)
        {
            missing = missing.without(RankSet::of(hello.rank));
            connections.push((hello.rank, connection));
        }
    }
    Ok(connections)
}
