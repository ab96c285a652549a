//! The `sessions` suite: all-gathers by the copy engines, several in flight. Each rank awaits them
//! in an order of its own.

use std::cell::RefCell;
use std::ops::Range;

use elastic_buffer::{DType, GatherArea, RawTensor};
use rand::RngExt;
use rand::seq::SliceRandom;

use crate::harness::buffer::Allocation;
use crate::harness::device::Span;
use crate::harness::error::Result;
use crate::harness::profile::Profile;
use crate::reference::data::{Rng, random_bytes, rng};
use crate::stress::session::{Prepared, Session};

const SESSIONS: usize = 6;
const MAX_GATHERS: usize = 4;
/// The most that a result's start in the pool is moved by.
const MAX_SHIFT: usize = 4096;

/// A gather's bytes in the area, and the bytes of the pool that they must end as.
type Gather = (Range<usize>, Span);

struct Suite<'s> {
    session: &'s Session<'s>,
    pool: Span,
    memory: Allocation,
    area: RefCell<GatherArea<RawTensor>>,
}

pub(super) fn area_bytes(profile: &Profile) -> usize {
    MAX_GATHERS * profile.message_bytes().max(64).next_multiple_of(256)
}

pub(super) fn prepare<'s>(session: &'s Session<'s>) -> Result<Prepared<'s>> {
    let bytes = area_bytes(session.profile);
    let memory = session.buffer.alloc(bytes)?;
    let area = RefCell::new(GatherArea::new(memory.span().tensor(DType::U8)));
    let suite = Suite { session, pool: session.device.alloc(bytes + MAX_SHIFT)?, memory, area };
    Ok(Box::new(move |seed| suite.round(seed)))
}

impl Suite<'_> {
    /// A session's gathers, which are the same on all ranks. Small ones are as likely as large.
    fn draw(&self, rng: &mut Rng) -> Vec<Gather> {
        let (n, room) = (self.session.num_ranks(), self.memory.span().bytes / MAX_GATHERS);
        let count = rng.random_range(1..=MAX_GATHERS);
        let gather = |index| {
            let shard = (room / n) >> rng.random_range(0..=(room / n).ilog2());
            let bytes = n * rng.random_range(shard.div_ceil(2)..=shard);
            let expected = self.pool.part(rng.random_range(0..MAX_SHIFT), bytes);
            (index * room..index * room + bytes, expected)
        };
        (0..count).map(gather).collect()
    }

    fn run(&self, gathers: &[Gather], order: &[usize]) -> Result<()> {
        let Session { device, buffer, .. } = *self.session;
        let area = &mut *self.area.borrow_mut();
        buffer.begin_session(area)?;
        for (range, expected) in gathers {
            let shard = range.len() / self.session.num_ranks();
            let start = self.session.rank() * shard;
            let ours = self.memory.span().part(range.start + start, shard);
            device.fill(ours, Some(expected.part(start, shard)))?;
            buffer.all_gather_begin(area, range.clone())?;
        }
        order
            .iter()
            .try_for_each(|&index| Ok(buffer.all_gather_wait(area, gathers[index].0.clone())?))
    }

    fn round(&self, seed: u64) -> Result<()> {
        let Session { device, profile, .. } = *self.session;
        let rank = self.session.rank() as u64;
        let (shared, own) = (&mut rng(seed, "sessions", 0), &mut rng(seed, "own", rank));
        device.upload(self.pool, &random_bytes(seed, self.pool.bytes))?;
        let mut sessions = Vec::new();
        for _ in 0..SESSIONS {
            let gathers = self.draw(shared);
            let mut order = Vec::from_iter(0..gathers.len());
            order.shuffle(own);
            let graph = match profile.graphs && own.random_bool(0.5) {
                true => device.capture(&|| self.run(&gathers, &order))?,
                false => None,
            };
            sessions.push((gathers, order, graph));
        }
        self.session.sync()?;

        for (index, (gathers, order, graph)) in sessions.iter().enumerate() {
            device.replay(graph.as_ref(), &|| self.run(gathers, order))?;
            // A late reader shows a peer that begins the next session too early.
            device.sleep(own.random_range(0..=profile.num_sleep_cycles / SESSIONS as u64))?;
            for (position, (range, expected)) in gathers.iter().enumerate() {
                let result = self.memory.span().part(range.start, range.len());
                self.session.check(result, *expected, index * MAX_GATHERS + position)?;
            }
            self.session.count("all_gather_wait", gathers.len());
        }
        self.session.finish_checks(&|id| {
            let range = &sessions[id / MAX_GATHERS].0[id % MAX_GATHERS].0;
            format!("the copy engines' gather of bytes {range:?}")
        })
    }
}
