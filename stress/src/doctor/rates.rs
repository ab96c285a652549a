//! Measures the bandwidth of a stream of pipeline messages from one rank to another.

use std::time::Duration;

use elastic_buffer::DType;

use crate::harness::buffer::Buffer;
use crate::harness::device::{Span, TestDevice};
use crate::harness::error::{Error, Result};
use crate::harness::topology::Topology;
use crate::reference::data::random_bytes;

const MAX_MESSAGES: usize = 4096;

pub(super) struct Streams<'a> {
    device: &'a dyn TestDevice,
    buffer: &'a Buffer<'a>,
    topology: &'a Topology,
    /// Random bytes. Each sender's data starts at a different offset.
    pool: Span,
    incoming: Span,
    pub bytes: usize,
}

/// Enough messages in flight to cover a network's latency.
pub(super) fn max_inflight_for(bytes: usize) -> usize {
    ((8 << 20) / bytes).clamp(4, 128)
}

/// How many messages a stream needs to last for `time`, at `rate` bytes per nanosecond.
pub(super) fn count_for(time: Duration, rate: f64, bytes: usize) -> usize {
    ((time.as_nanos() as f64 * rate / bytes as f64) as usize)
        .clamp(max_inflight_for(bytes), MAX_MESSAGES)
}

impl<'a> Streams<'a> {
    pub fn new(
        device: &'a dyn TestDevice,
        buffer: &'a Buffer<'a>,
        topology: &'a Topology,
        bytes: usize,
    ) -> Result<Self> {
        let pool = device.alloc(bytes + 16 * buffer.num_ranks())?;
        device.upload(pool, &random_bytes(0, pool.bytes))?;
        Ok(Self { device, buffer, topology, pool, incoming: device.alloc(bytes)?, bytes })
    }

    fn data_of(&self, rank: usize) -> Span {
        self.pool.part(16 * rank, self.bytes)
    }

    /// Sends `count` messages to `to` while it receives as many from `from`, and checks the last.
    /// Returns the GB/s from the first send until the receiver acknowledges the last.
    pub fn run(&self, to: Option<usize>, from: Option<usize>, count: usize) -> Result<f64> {
        let Self { device, buffer, .. } = *self;
        let (data, word) =
            (self.data_of(buffer.rank()).tensor(DType::U8), self.pool.part(0, 0).tensor(DType::U8));
        let answer = || {
            from.iter().try_for_each(|&from| buffer.pp_send(&word, from))?;
            to.iter().try_for_each(|&to| buffer.pp_recv(&mut { word }, to))
        };
        device.fill(self.incoming, None)?;
        answer()?;
        device.stamp(0)?;
        // The sends run ahead of the receives by one less than `max_inflight`.
        let ahead = max_inflight_for(self.bytes) - 1;
        for step in 0..count + ahead {
            if let Some(to) = to.filter(|_| step < count) {
                buffer.pp_send(&data, to)?;
            }
            if let Some(from) = from.filter(|_| step >= ahead) {
                buffer.pp_recv(&mut self.incoming.tensor(DType::U8), from)?;
            }
            // A launch into a full queue could hold up a peer that is a thread of this process.
            if step % 128 == 127 {
                buffer.synchronize()?;
            }
        }
        answer()?;
        device.stamp(1)?;
        buffer.synchronize()?;
        let stamps = device.stamps()?;
        if let Some(from) = from {
            device.check(self.incoming, self.data_of(from), 0)?;
            if let Some((_, offset)) = device.take_result()?.first_wrong() {
                let [from, to] = [from, buffer.rank()].map(|rank| self.topology.name(rank));
                return Err(Error::Failed(format!(
                    "wrong data from {from} to {to}: first wrong byte at offset {offset}"
                )));
            }
        }
        Ok((count * self.bytes) as f64 / stamps[1].saturating_sub(stamps[0]).max(1) as f64)
    }
}
