//! Collectives and messages as plain data, and the buffer's call for each.

use std::ptr::with_exposed_provenance_mut;

use elastic_buffer::float8::{F8E4M3, F8E5M2};
use elastic_buffer::half::{bf16, f16};
use elastic_buffer::{Along, Backend, Batch, Call, DType, ElasticBuffer, RawTensor, ReduceOp};

use crate::comm::{Factor, Rank, on_buffer};
use crate::error::Result;
use crate::types::Stream;

/// A collective, with its operation and its root where it has them.
#[derive(Clone, Copy)]
pub enum Kind {
    AllReduce(ReduceOp),
    ReduceScatter(ReduceOp),
    Reduce(ReduceOp, usize),
    AllGather,
    AllToAll,
    Broadcast(usize),
    Gather(usize),
    Scatter(usize),
}

/// Whoever makes one of these, or a [`Message`], vouches for its stream.
#[derive(Clone, Copy)]
pub struct Collective {
    pub kind: Kind,
    pub input: RawTensor,
    pub output: RawTensor,
    pub factor: Option<(DType, Factor)>,
    pub stream: Stream,
}

#[derive(Clone, Copy)]
pub struct Message {
    pub is_send: bool,
    pub tensor: RawTensor,
    pub peer: usize,
    pub stream: Stream,
}

/// A call on a stream that the library's caller gave, or that it has made itself.
pub fn call_on<'a, B>(rank: &Rank, stream: Stream) -> Call<'a, B> {
    // SAFETY: NCCL's callers give a stream of the communicator's device, which outlives the call.
    unsafe { Call::on_raw(with_exposed_provenance_mut(stream)) }.num_sms(rank.num_sms)
}

/// Makes a call on a stream that the library's caller gave, after the rank's earlier calls.
#[inline]
fn in_order(
    rank: &Rank,
    stream: Stream,
    launch: impl FnOnce() -> elastic_buffer::Result<()>,
) -> Result {
    // SAFETY: as in `call_on`.
    unsafe { rank.graph_order.keep(&rank.device, stream, || Ok(launch()?)) }
}

fn with_factor<B>(call: Call<'_, B>, (dtype, factor): (DType, Factor)) -> Call<'_, B> {
    let bits = match factor {
        Factor::Value(bytes) => u64::from_le_bytes(bytes),
        Factor::OnDevice(tensor) => return call.factor_at(tensor),
    };
    match dtype {
        DType::I8 => call.factor(bits as i8),
        DType::I32 => call.factor(bits as i32),
        DType::U32 => call.factor(bits as u32),
        DType::I64 => call.factor(bits as i64),
        DType::U64 => call.factor(bits),
        DType::F16 => call.factor(f16::from_bits(bits as u16)),
        DType::BF16 => call.factor(bf16::from_bits(bits as u16)),
        DType::F32 => call.factor(f32::from_bits(bits as u32)),
        DType::F64 => call.factor(f64::from_bits(bits)),
        DType::F8E4M3 => call.factor(F8E4M3::from_bits(bits as u8)),
        DType::F8E5M2 => call.factor(F8E5M2::from_bits(bits as u8)),
        // The last of NCCL's types. The buffer would refuse this factor for any other.
        _ => call.factor(bits as u8),
    }
}

impl Collective {
    #[inline]
    pub fn launch(self, rank: &Rank) -> Result {
        in_order(
            rank,
            self.stream,
            || on_buffer!(rank, buffer => self.launch_on(buffer, call_on(rank, self.stream))),
        )
    }

    fn launch_on<B: Backend>(
        self,
        buffer: &ElasticBuffer<B>,
        call: Call<'_, B>,
    ) -> elastic_buffer::Result<()> {
        let call = self.factor.map_or(call, |factor| with_factor(call, factor));
        let (input, output) = (&self.input, &mut { self.output });
        match self.kind {
            Kind::AllReduce(op) => buffer.all_reduce(input, output, op, call),
            Kind::ReduceScatter(op) => {
                buffer.reduce_scatter(input, output, op, Along::flat(), call)
            }
            Kind::Reduce(op, root) => buffer.reduce_into(input, output, op, root, call),
            Kind::AllGather => buffer.all_gather(input, output, Along::flat(), call),
            Kind::AllToAll => buffer.all_to_all(input, output, call),
            Kind::Broadcast(root) => buffer.broadcast_into(input, output, root, call),
            Kind::Gather(root) => buffer.gather(input, output, root, call),
            Kind::Scatter(root) => buffer.scatter(input, output, root, call),
        }
    }
}

impl Message {
    #[inline]
    pub fn launch(self, rank: &Rank) -> Result {
        let Self { is_send, mut tensor, peer, stream } = self;
        in_order(rank, stream, || {
            on_buffer!(rank, buffer => match is_send {
                true => buffer.send(&tensor, peer, call_on(rank, stream)),
                false => buffer.recv(&mut tensor, peer, call_on(rank, stream)),
            })
        })
    }

    /// Launches messages as one batch, which runs after the earlier work of all their streams and
    /// before the later work of any.
    pub fn launch_together(messages: &mut [Self], rank: &Rank) -> Result {
        let device = &rank.device;
        let Some(first) = messages.first().map(|message| message.stream) else { return Ok(()) };
        let mut others =
            Vec::from_iter(messages.iter().map(|it| it.stream).filter(|&it| it != first));
        others.sort_unstable();
        others.dedup();
        // SAFETY: as in `call_on`.
        others.iter().try_for_each(|&other| unsafe { device.order(other, first) })?;
        in_order(rank, first, || {
            on_buffer!(rank, buffer => {
                let mut batch = Batch::new();
                for Self { is_send, tensor, peer, .. } in messages {
                    match is_send {
                        true => batch.send(tensor, *peer),
                        false => batch.recv(tensor, *peer),
                    };
                }
                buffer.send_recv_batch(batch, call_on(rank, first))
            })
        })?;
        // SAFETY: as in `call_on`.
        others.iter().try_for_each(|&other| unsafe { device.order(first, other) })
    }
}
