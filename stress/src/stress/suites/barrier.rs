//! The `barrier` suite. One rank is late for each barrier. Before it every rank writes a token,
//! and after it reads a peer's. Blocking barriers are also checked against the clock, which works
//! for proxied peers too.

use rand::RngExt;
use rustix::time::{ClockId, clock_gettime};

use crate::harness::buffer::Allocation;
use crate::harness::device::Span;
use crate::harness::error::{Error, Result};
use crate::harness::host_sync::gather;
use crate::reference::data::{random_bytes, rng};
use crate::stress::session::{Prepared, Session};

const TOKEN: usize = 256;
const POOL: usize = 1 << 16;
/// Two tokens, used in turn: a peer has read a token by the time it enters the next barrier.
pub(super) const HEAP_BYTES: usize = 2 * TOKEN;
const GRAPH_LENGTH: usize = 8;
const NUM_BLOCKING: usize = 4;
const BLOCKING_DELAY_CYCLES: u64 = 2_000_000;

struct Suite<'s> {
    session: &'s Session<'s>,
    pool: Span,
    tokens: Allocation,
    /// A local copy of the peer's token.
    copy: Span,
}

pub(super) fn prepare<'s>(session: &'s Session<'s>) -> Result<Prepared<'s>> {
    let tokens = session.buffer.alloc(HEAP_BYTES)?;
    let (pool, copy) = (session.device.alloc(POOL + TOKEN)?, session.device.alloc(TOKEN)?);
    let suite = Suite { session, pool, tokens, copy };
    Ok(Box::new(move |seed| suite.in_stream_order(seed).and_then(|()| suite.blocking(seed))))
}

impl Suite<'_> {
    fn in_stream_order(&self, seed: u64) -> Result<()> {
        let Session { device, profile, .. } = *self.session;
        device.upload(self.pool, &random_bytes(seed, self.pool.bytes))?;
        let run = |range: std::ops::Range<usize>| {
            range.into_iter().try_for_each(|index| self.step(seed, index))
        };
        // Ranks put different barriers in their graphs.
        let count = profile.num_barriers;
        let first = count.min(self.session.rank());
        let captured = first..count.min(first + GRAPH_LENGTH);
        let graph = if profile.graphs && !captured.is_empty() {
            device.capture(&|| run(captured.clone()))?
        } else {
            None
        };
        self.session.sync()?;

        run(0..captured.start)?;
        device.replay(graph.as_ref(), &|| run(captured.clone()))?;
        run(captured.end..count)?;
        self.session.count("barrier", count);
        self.session.finish_checks(&|index| format!("the token read after barrier {index}"))
    }

    fn step(&self, seed: u64, index: usize) -> Result<()> {
        let Session { device, buffer, profile, .. } = *self.session;
        let (rank, num_ranks) = (self.session.rank(), self.session.num_ranks());
        let rng = &mut rng(seed, "barrier", index as u64);
        let (late, base) = (rng.random_range(0..num_ranks), rng.random_range(0..POOL));
        let token = |rank: usize| self.pool.part((base + rank) % POOL, TOKEN);
        let offset = index % 2 * TOKEN;
        if rank == late {
            device.sleep(profile.num_sleep_cycles / profile.num_barriers as u64)?;
        }
        device.fill(self.tokens.span().part(offset, TOKEN), Some(token(rank)))?;
        buffer.barrier()?;
        let peer = if rank == late { (rank + 1) % num_ranks } else { late };
        let Some(theirs) = self.tokens.peer_ptr(peer) else {
            return Ok(());
        };
        // SAFETY: `tokens` keeps it mapped, and the barriers keep the peer from writing this token.
        let theirs = unsafe { Span::new(theirs, HEAP_BYTES, false) };
        device.fill(self.copy, Some(theirs.part(offset, TOKEN)))?;
        self.session.check(self.copy, token(peer), index)
    }

    /// Checks that no rank leaves a blocking barrier before the last has entered it.
    fn blocking(&self, seed: u64) -> Result<()> {
        let Session { device, buffer, group, .. } = *self.session;
        let now = || {
            let time = clock_gettime(ClockId::Monotonic);
            time.tv_sec * 1_000_000_000 + time.tv_nsec
        };
        let rng = &mut rng(seed, "blocking", 0);
        let mut times = Vec::new();
        for _ in 0..NUM_BLOCKING {
            if self.session.rank() == rng.random_range(0..self.session.num_ranks()) {
                device.sleep(BLOCKING_DELAY_CYCLES)?;
                buffer.synchronize()?;
            }
            let came = now();
            buffer.barrier_blocking()?;
            times.push((came, now()));
        }
        self.session.count("barrier", NUM_BLOCKING);
        // `sync` is a barrier too, and one that does not depend on the buffer.
        let came = now();
        self.session.sync()?;
        times.push((came, now()));
        let clock = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
        for (peer, (their_clock, theirs)) in
            gather(group, &(clock.clone(), times.clone()))?.iter().enumerate()
        {
            if let Some(index) =
                first_too_early(&times, theirs, clock.is_some() && clock == *their_clock)
            {
                let peer = self.session.topology.name(peer);
                return Err(Error::Failed(format!(
                    "blocking barrier {index} ended before {peer} came to it"
                )));
            }
        }
        self.session.sync().map(drop)
    }
}

/// The first barrier that this rank left before the peer entered it, given the times at which each
/// entered and left.
fn first_too_early(ours: &[(i64, i64)], theirs: &[(i64, i64)], one_clock: bool) -> Option<usize> {
    let both = || ours.iter().zip(theirs);
    // Another host's clock is ahead by at most `ahead`, and may drift by a thousandth.
    let ahead = both().map(|(ours, theirs)| theirs.1 - ours.0).min()?;
    let drift = (ours.last()?.1 - ours.first()?.0) / 1000;
    both().position(|(ours, theirs)| ours.1 + if one_clock { 0 } else { ahead + drift } < theirs.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leaving_early_shows_on_any_clock() {
        for (offset, one_clock) in [(0, true), (1 << 50, false), (-(1 << 50), false)] {
            let theirs =
                [(500, 510), (1000, 1010)].map(|(came, left)| (came + offset, left + offset));
            assert_eq!(first_too_early(&[(0, 505), (1000, 1010)], &theirs, one_clock), None);
            assert_eq!(first_too_early(&[(0, 5), (1000, 1010)], &theirs, one_clock), Some(0));
        }
    }
}
