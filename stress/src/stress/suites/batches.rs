//! The `batches` suite: messages of random sizes between random ranks, through the windows. Each
//! rank makes its part of a list of them as one batch, or else one by one.

use elastic_buffer::{Batch, DType};
use rand::RngExt;

use crate::harness::device::Span;
use crate::harness::error::Result;
use crate::reference::data::{Rng, random_bytes, rng};
use crate::stress::session::{Prepared, Session};

/// The most messages in a list.
const MAX_MESSAGES: usize = 24;
/// The most that a message's start in the pool is moved by.
const MAX_SHIFT: usize = 4096;
/// The memory for each message beyond its own bytes.
const MARGIN: usize = Span::MARGIN + 256;

struct Message {
    from: usize,
    to: usize,
    /// Its bytes in the pool, and where its receiver puts them.
    source: Span,
    target: Span,
}

struct Suite<'s> {
    session: &'s Session<'s>,
    pool: Span,
    incoming: Span,
}

pub(super) fn prepare<'s>(session: &'s Session<'s>) -> Result<Prepared<'s>> {
    let (device, bytes) = (session.device, session.profile.message_bytes());
    let suite = Suite {
        session,
        pool: device.alloc(bytes + MAX_SHIFT)?,
        incoming: device.alloc(2 * bytes + MAX_MESSAGES * MARGIN)?,
    };
    Ok(Box::new(move |seed| suite.round(seed)))
}

impl Suite<'_> {
    /// `count` messages, which are the same on all ranks. Small ones are as likely as large.
    fn draw(&self, count: usize, rng: &mut Rng) -> Vec<Message> {
        let (n, largest) = (self.session.num_ranks(), self.session.profile.message_bytes());
        let (mut used, mut received) = (vec![0; n], vec![0; n]);
        let message = |_| {
            let (from, to) = (rng.random_range(0..n), rng.random_range(0..n));
            let bytes =
                rng.random_range(0..=largest) >> rng.random_range(0..=(largest + 1).ilog2());
            let [shift, skew] = [MAX_SHIFT, 16].map(|limit| match rng.random_ratio(1, 8) {
                true => rng.random_range(0..limit),
                false => rng.random_range(0..limit) / 16 * 16,
            });
            // A receiver's memory holds two of the largest, and the margins of all.
            let bytes = bytes.min(2 * largest - received[to]);
            let room = (bytes + Span::MARGIN).next_multiple_of(256);
            let target = self.incoming.part(used[to], room).guarded(skew, bytes);
            (used[to], received[to]) = (used[to] + room, received[to] + bytes);
            Message { from, to, source: self.pool.part(shift, bytes), target }
        };
        (0..count).map(message).collect()
    }

    /// Makes this rank's part of `messages` as one batch.
    fn run(&self, messages: &[Message], num_sms: usize) -> Result<()> {
        let (rank, bytes) = (self.session.rank(), |span: Span| span.tensor(DType::U8));
        let mut tensors =
            Vec::from_iter(messages.iter().map(|it| [it.source, it.target].map(bytes)));
        with_backend!(self.session.buffer, |buffer, call| {
            let mut batch = Batch::new();
            for (&Message { from, to, .. }, [source, target]) in messages.iter().zip(&mut tensors) {
                if to == rank {
                    batch.recv(target, from);
                }
                if from == rank {
                    batch.send(source, to);
                }
            }
            Ok(buffer.send_recv_batch(batch, call.num_sms(num_sms))?)
        })
    }

    fn round(&self, seed: u64) -> Result<()> {
        let Session { device, profile, buffer, .. } = *self.session;
        let rank = self.session.rank();
        let (shared, own) = (&mut rng(seed, "batches", 0), &mut rng(seed, "own", rank as u64));
        device.upload(self.pool, &random_bytes(seed, self.pool.bytes))?;
        let mut lists = Vec::new();
        for first in (0..profile.num_sends).step_by(MAX_MESSAGES) {
            let messages = self.draw(MAX_MESSAGES.min(profile.num_sends - first), shared);
            // One by one, all ranks keep the list's order, so no send can wait for a later one.
            let step = if own.random_ratio(1, 4) { 1 } else { MAX_MESSAGES };
            let num_sms = own.random_range(1..=2 * buffer.num_sms()).min(buffer.num_sms());
            lists.push((messages, step, num_sms));
        }
        let run = |(messages, step, num_sms): &(Vec<Message>, usize, usize)| {
            messages.chunks(*step).try_for_each(|batch| self.run(batch, *num_sms))
        };
        let is_ours = |it: &Message| it.from == rank || it.to == rank;
        let capture = |list: &(Vec<Message>, _, _)| match profile.graphs
            && list.0.iter().any(is_ours)
            && own.random_bool(0.5)
        {
            true => device.capture(&|| run(list)),
            false => Ok(None),
        };
        let graphs: Vec<_> = lists.iter().map(capture).collect::<Result<_>>()?;
        self.session.sync()?;

        for (index, (list, graph)) in lists.iter().zip(&graphs).enumerate() {
            let received = || list.0.iter().enumerate().filter(|(_, it)| it.to == rank);
            received().try_for_each(|(_, it)| device.fill(it.target, None))?;
            device.replay(graph.as_ref(), &|| run(list))?;
            for (position, it) in received() {
                self.session.check(it.target, it.source, index * MAX_MESSAGES + position)?;
            }
            self.session.count("send", list.0.iter().filter(|it| it.from == rank).count());
            self.session.count("recv", received().count());
        }
        self.session.finish_checks(&|id| {
            let Message { from, to, source, .. } = lists[id / MAX_MESSAGES].0[id % MAX_MESSAGES];
            let [from, to] = [from, to].map(|rank| self.session.topology.name(rank));
            format!("the recv of {} bytes from {from} to {to}", source.bytes)
        })
    }
}
