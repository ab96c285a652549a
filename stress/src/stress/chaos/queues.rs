//! Numbered messages around the ring. Some are always in flight, and each must arrive exactly once.

use std::collections::BTreeMap;

use elastic_buffer::dict::{Array, Dict};
use elastic_buffer::{Backend, Call, DType, ElasticBuffer, Epoch, Position};

use super::traffic::{Checker, download};
use crate::harness::buffer::Buffer;
use crate::harness::device::{Span, TestDevice};
use crate::harness::error::{Error, Result};
use crate::reference::data::random_bytes;

/// How many messages a rank sends ahead of its receiver.
pub(super) const LEAD: usize = 2;

#[derive(Clone, Copy, Default)]
struct Counts {
    /// The sends that are known to have completed.
    sent: u64,
    received: u64,
}

/// Sends and checks the messages. Call `resume` or `restart` at the start of each new epoch.
pub(super) struct Queues<'a> {
    device: &'a dyn TestDevice,
    buffer: &'a Buffer<'a>,
    /// The tensors for sending and for receiving.
    scratch: [Span; 2],
    /// The counts for each peer.
    counts: BTreeMap<usize, Counts>,
    /// The peer and the data of a receive that the end of an epoch interrupted. The next epoch's
    /// counts say whether it completed.
    in_doubt: Option<(usize, Vec<u8>)>,
}

fn is_dict(number: u64) -> bool {
    number % 3 == 2
}

/// Receives a dictionary, and joins the bytes of its two tensors.
fn recv_dict_bytes<B: Backend>(
    buffer: &ElasticBuffer<B>,
    from: usize,
    call: Call<'_, B>,
) -> Result<Vec<u8>> {
    let (dict, mut joined) = (buffer.recv_dict(from, call)?, Vec::new());
    for array in ["first", "second"].into_iter().filter_map(|key| dict.array(key)) {
        let mut bytes = vec![0u8; array.shape().iter().product()];
        buffer.copy_to_host(array, &mut bytes, call)?;
        joined.extend(bytes);
    }
    Ok(joined)
}

impl<'a> Queues<'a> {
    pub fn new(device: &'a dyn TestDevice, buffer: &'a Buffer<'a>, scratch: [Span; 2]) -> Self {
        Self { device, buffer, scratch, counts: BTreeMap::new(), in_doubt: None }
    }

    pub fn sent(&self) -> BTreeMap<usize, u64> {
        self.counts.iter().map(|(&peer, counts)| (peer, counts.sent)).collect()
    }

    pub fn received(&self, from: usize) -> u64 {
        self.counts.get(&from).map_or(0, |counts| counts.received)
    }

    /// The bytes of a message. Every second message is small enough for packets.
    fn contents(&self, from: usize, to: usize, number: u64) -> Vec<u8> {
        let most = if number.is_multiple_of(2) {
            64.min(self.scratch[0].bytes)
        } else {
            self.scratch[0].bytes
        };
        let seed = number << 16 | (from << 8 | to) as u64;
        random_bytes(seed, 1 + (seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize % most)
    }

    pub fn send(&mut self, to: usize, checker: &mut Checker) -> Result<()> {
        let Self { device, buffer, .. } = *self;
        let number = self.counts.get(&to).map_or(0, |counts| counts.sent);
        let bytes = self.contents(buffer.rank(), to, number);
        device.upload(self.scratch[0], &bytes)?;
        let tensor = self.scratch[0].part(0, bytes.len()).tensor(DType::U8);
        if is_dict(number) {
            // It has two tensors, so that a failure can come between them.
            with_backend!(buffer, |buffer, call| {
                let array = || Array::device(tensor, &[bytes.len()]);
                let dict = Dict::from_iter([("first", array()?), ("second", array()?)]);
                buffer.send_dict(&dict, to, call)
            })?;
        } else {
            buffer.pp_send(&tensor, to)?;
        }
        buffer.synchronize()?;
        self.counts.entry(to).or_default().sent += 1;
        *checker.stats.ops.entry("pp_send".into()).or_default() += 1;
        Ok(())
    }

    pub fn recv(&mut self, from: usize, checker: &mut Checker) -> Result<()> {
        let Self { device, buffer, .. } = *self;
        let number = self.received(from);
        let span = self.scratch[1].part(0, self.contents(from, buffer.rank(), number).len());
        let (outcome, actual) = if is_dict(number) {
            (Ok(()), with_backend!(buffer, |buffer, call| recv_dict_bytes(buffer, from, call))?)
        } else {
            device.fill(span, None)?;
            (buffer.pp_recv(&mut span.tensor(DType::U8), from), download(buffer, span)?)
        };
        match outcome.and(buffer.synchronize()) {
            Ok(()) => self.accept(from, actual, checker),
            Err(error) => {
                self.in_doubt = Some((from, actual));
                Err(error.into())
            }
        }
    }

    fn accept(&mut self, from: usize, actual: Vec<u8>, checker: &mut Checker) -> Result<()> {
        let number = self.received(from);
        self.counts.entry(from).or_default().received += 1;
        let expected = self
            .contents(from, self.buffer.rank(), number)
            .repeat(1 + usize::from(is_dict(number)));
        checker.check("pp_recv", actual, &expected, || format!("message {number} from rank {from}"))
    }

    /// Begins again with empty queues, after a recovery that has discarded the messages.
    pub fn restart(&mut self) {
        (self.counts, self.in_doubt) = Default::default();
    }

    /// Continues from the new epoch's counts, which must match this rank's own.
    pub fn resume(&mut self, epoch: &Epoch, checker: &mut Checker) -> Result<()> {
        let total = |position: &Position| position.tensors + position.dicts;
        self.counts.retain(|peer, _| epoch.queues.iter().any(|queue| queue.peer == *peer));
        let mut in_doubt = self.in_doubt.take();
        for queue in &epoch.queues {
            let (peer, sent, received) = (queue.peer, total(&queue.sent), total(&queue.received));
            let is_counted = received == self.received(peer) + 1;
            if let Some((_, actual)) = in_doubt.take_if(|(from, _)| *from == peer && is_counted) {
                self.accept(peer, actual, checker)?;
            }
            let known =
                std::mem::replace(self.counts.entry(peer).or_default(), Counts { sent, received });
            if received != known.received || !(known.sent..=known.sent + 1).contains(&sent) {
                return Err(Error::Failed(format!(
                    "it had sent rank {peer} {} messages and received {}, but epoch {} goes on from {sent} and {received}",
                    known.sent, known.received, epoch.number
                )));
            }
        }
        Ok(())
    }
}
