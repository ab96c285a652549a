//! Connections between pairs of a group's ranks. A buffer has one between each two, which carries
//! descriptors and news of failures, and whose closing ends the epoch.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::address_book::AddressBook;
use super::group::Agree;
use super::handshake::Hello;
use super::listener::Listener;
use super::wire::Connection;
use crate::base::{Deadline, Error, ErrorContext, ErrorKind, RankSet, Result};

/// Every rank listens before any dials, so this only has to outlast a busy machine.
const ANSWER_LIMIT: Duration = Duration::from_secs(30);
/// How soon accepting ends once some rank has failed to dial.
const TICK: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Sockets {
    /// Unix sockets within a host, and TCP beyond it.
    Nearest,
    Tcp,
}

/// A connection to each of `peers`, who must name this rank too. This is collective.
pub(crate) fn connect(
    address_book: &AddressBook,
    ranks: &impl Agree,
    peers: RankSet,
    sockets: Sockets,
) -> Result<Vec<(usize, Connection)>> {
    let (rank, num_ranks) = (address_book.rank, address_book.sites.len());
    let (lower, higher) = (peers.and(RankSet::all(rank)), peers.without(RankSet::all(rank + 1)));
    let listening = address_book.listen(higher, sockets);
    let contacts =
        ranks.agree(listening.as_ref().map(|(_, ours)| ours.clone()).map_err(Error::clone))?;
    let (listener, _) = listening?;

    let hello = Hello { rank, num_ranks };
    // Hosts are much alike, so an address that is filtered on one costs its wait only once.
    let mut first = 0;
    let dial = |peer: usize| {
        let dialled = address_book.endpoint(peer, &contacts[peer]).dial(
            hello,
            ANSWER_LIMIT,
            &mut first,
            &|| ranks.is_sound(),
        )?;
        dialled
            .map(|link| (peer, link))
            .map_err(|unreached| address_book.no_route(peer, unreached.attempts))
    };
    let over = AtomicBool::new(false);
    // All pairs connect at once, so a rank must answer while it dials.
    let pairs = std::thread::scope(|scope| {
        let accepting = std::thread::Builder::new()
            .name("ebuf-accept".into())
            .spawn_scoped(scope, || accept(listener, higher, &over))
            .context("start a thread");
        let dialled: Result<Vec<_>> =
            accepting.as_ref().map_err(Error::clone).and_then(|_| lower.iter().map(dial).collect());
        let all_dialled = ranks.agree(Ok(dialled.is_ok()));
        over.store(true, Relaxed);
        let all_dialled = all_dialled?.values().all(|&worked| worked);
        let accepted = accepting.and_then(|accepting| {
            accepting.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        });
        // A failure to dial leaves a listener waiting. Only a shortage there can be its cause.
        let cause =
            accepted.as_ref().err().filter(|error| all_dialled || error.is_about_open_files());
        ranks.agree(cause.or(dialled.as_ref().err()).cloned().map_or(Ok(()), Err))?;
        Ok::<_, Error>(dialled?.into_iter().chain(accepted?))
    })?;
    Ok(pairs.collect())
}

fn accept(
    mut listener: Listener,
    mut missing: RankSet,
    over: &AtomicBool,
) -> Result<Vec<(usize, Connection)>> {
    let mut links = Vec::new();
    while let Some(peer) = missing.first() {
        if over.load(Relaxed) {
            return Err(listener.shortage.unwrap_or(ErrorKind::PeerLost { peer }.into()));
        }
        if let Some((hello, link)) = listener.accept(Deadline::after(TICK))?
            && missing.contains(hello.rank)
        {
            missing = missing.without(RankSet::of(hello.rank));
            links.push((hello.rank, link));
        }
    }
    Ok(links)
}
