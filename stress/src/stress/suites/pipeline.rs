//! The `pp` suite: each rank runs its part of a random schedule of messages.

use elastic_buffer::DType;
use rand::RngExt;

use super::pipeline_schedule::{self, Message, Step};
use crate::harness::device::Span;
use crate::harness::error::Result;
use crate::reference::data::{random_bytes, rng};
use crate::stress::session::{Prepared, Session};

/// The distance in the pool between the starts of consecutive messages.
const SHIFT: usize = 16;
const MAX_GRAPHS: usize = 64;

struct Suite<'s> {
    session: &'s Session<'s>,
    pool: Span,
    /// The true length of each message. `length` gets the one that a receive reports.
    lengths: Span,
    length: Span,
    outgoing: Span,
    incoming: Span,
}

pub(super) fn prepare<'s>(session: &'s Session<'s>) -> Result<Prepared<'s>> {
    let (device, bytes, count) =
        (session.device, session.profile.message_bytes(), session.profile.num_sends);
    let suite = Suite {
        session,
        pool: device.alloc(bytes + SHIFT * count)?,
        lengths: device.alloc(8 * count)?,
        length: device.alloc(8)?,
        outgoing: device.alloc(bytes + Span::MARGIN)?,
        incoming: device.alloc(bytes + Span::MARGIN)?,
    };
    Ok(Box::new(move |seed| suite.round(seed)))
}

impl Suite<'_> {
    fn round(&self, seed: u64) -> Result<()> {
        let Session { device, profile, .. } = *self.session;
        let rank = self.session.rank();
        let messages = &pipeline_schedule::messages(profile, self.session.num_ranks(), seed);
        let steps = pipeline_schedule::steps(messages, profile, rank, seed);
        device.upload(self.pool, &random_bytes(seed, self.pool.bytes))?;
        device.upload(
            self.lengths,
            bytemuck::cast_slice(&Vec::from_iter(messages.iter().map(|m| m.bytes as u64))),
        )?;

        // Some runs of steps become graphs, and the rest stay eager. Each rank chooses for itself.
        let rng = &mut rng(seed, "graphs", rank as u64);
        let run = |batch: &[Step]| batch.iter().try_for_each(|step| self.step(messages, step));
        let mut batches = Vec::new();
        let mut rest = &steps[..];
        while !rest.is_empty() {
            let batch;
            (batch, rest) = rest.split_at(rng.random_range(1..=8).min(rest.len()));
            let captured = profile.graphs
                && rng.random_bool((4.0 * MAX_GRAPHS as f64 / steps.len() as f64).min(0.5));
            batches.push((batch, if captured { device.capture(&|| run(batch))? } else { None }));
        }
        self.session.sync()?;

        for (batch, graph) in &batches {
            device.replay(graph.as_ref(), &|| run(batch))?;
        }
        self.session.count("pp_send", steps.iter().flat_map(|step| step.send).count());
        self.session.count("pp_recv", steps.iter().flat_map(|step| step.recv).count());
        self.session.finish_checks(&|id| {
            let Message { from, to, bytes, slot, .. } = messages[id / 2];
            let [from, to] = [from, to].map(|rank| self.session.topology.name(rank));
            let what = ["", "the length reported by "][id % 2];
            let call = slot.map_or("pp_recv".into(), |slot| format!("pp_wait on slot {slot}"));
            format!("{what}{call} of message {} ({bytes} bytes from {from} to {to})", id / 2)
        })
    }

    fn step(&self, messages: &[Message], step: &Step) -> Result<()> {
        let Session { device, buffer, .. } = *self.session;
        device.sleep(step.sleep_cycles)?;
        match (
            step.send.map(|index| (index, &messages[index])),
            step.recv.map(|index| (index, &messages[index])),
        ) {
            (Some((a, sent)), Some((b, received))) => {
                let (source, target) = (self.load(a, sent)?, self.clear(received)?);
                let mut into = target.tensor(DType::U8);
                buffer.send_recv(&source.tensor(DType::U8), sent.to, &mut into, received.from)?;
                self.verify(b, received, target)
            }
            (Some((index, message)), None) => self.send(index, message),
            (None, Some((index, message))) => self.recv(index, message),
            (None, None) => Ok(()),
        }
    }

    fn contents(&self, index: usize, message: &Message) -> Span {
        self.pool.part(SHIFT * index, message.bytes)
    }

    /// Every send reuses one tensor, so one that read its source late would send the wrong bytes.
    fn load(&self, index: usize, message: &Message) -> Result<Span> {
        let source = self.outgoing.guarded(message.skew[0], message.bytes);
        self.session.device.fill(source, Some(self.contents(index, message))).map(|()| source)
    }

    fn clear(&self, message: &Message) -> Result<Span> {
        let target = self.incoming.guarded(message.skew[1], message.bytes);
        self.session.device.fill(target, None).map(|()| target)
    }

    fn verify(&self, index: usize, message: &Message, received: Span) -> Result<()> {
        self.session.check(received, self.contents(index, message), 2 * index)?;
        if message.up_to {
            self.session.check(self.length, self.lengths.part(8 * index, 8), 2 * index + 1)?;
        }
        Ok(())
    }

    fn send(&self, index: usize, message: &Message) -> Result<()> {
        let Session { device, buffer, .. } = *self.session;
        let Some(slot) = message.slot else {
            return Ok(buffer.pp_send(&self.load(index, message)?.tensor(DType::U8), message.to)?);
        };
        with_backend!(buffer, |buffer, call| {
            let slot = buffer.pp_acquire::<u8>(slot, message.bytes, message.to, call)?;
            // SAFETY: the slot is ours until the commit.
            let span = unsafe { Span::new(slot.as_ptr(), message.bytes, false) };
            device.fill(span, Some(self.contents(index, message)))?;
            Ok(slot.commit(call)?)
        })
    }

    fn recv(&self, index: usize, message: &Message) -> Result<()> {
        let Session { buffer, profile, .. } = *self.session;
        let (from, most, length) =
            (message.from, profile.message_bytes(), &mut self.length.tensor(DType::U64));
        let Some(slot) = message.slot else {
            let target = self.clear(message)?;
            if message.up_to {
                let into = &mut self.incoming.guarded(message.skew[1], most).tensor(DType::U8);
                with_backend!(buffer, |buffer, call| buffer
                    .pp_recv_up_to(into, length, from, call))?;
            } else {
                buffer.pp_recv(&mut target.tensor(DType::U8), from)?;
            }
            return self.verify(index, message, target);
        };
        with_backend!(buffer, |buffer, call| {
            let slot = if message.up_to {
                buffer.pp_wait_up_to::<u8>(slot, most, length, from, call)?
            } else {
                buffer.pp_wait::<u8>(slot, message.bytes, from, call)?
            };
            // SAFETY: the slot is ours until the release.
            self.verify(index, message, unsafe { Span::new(slot.as_ptr(), message.bytes, false) })?;
            Ok(slot.release(call)?)
        })
    }
}
