//! Matches the ranks' parts of each message or collective across their traces.
//!
//! A sequence number does not identify an operation for a whole run. A recovery repeats the numbers
//! that not all ranks had completed, and the messages to and from a newcomer or a spare
//! count from 0 again.

use std::collections::HashMap;

use super::Traces;
use crate::harness::error::Result;
use crate::harness::trace_file::Op;

const COLLECTIVES: [&str; 12] = [
    "barrier",
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "all_to_all",
    "all_reduce_rms_norm",
    "begin_session",
    "all_gather_wait",
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Channel {
    Collectives {
        buffer: u32,
    },
    /// `from` and `to` are the indices of traces, since several processes may hold a rank in turn.
    Messages {
        from: u32,
        to: u32,
        slot: Option<u16>,
    },
    Window {
        from: u32,
        to: u32,
    },
}

/// One rank's part in an operation. Its times are nanoseconds since 1970.
pub(super) struct Part {
    /// The index of its trace, and its position among that trace's events.
    pub trace: usize,
    pub position: usize,
    pub began: i64,
    pub ready: i64,
    pub ended: i64,
    channel: Channel,
    sequence: u64,
    epoch: Option<u32>,
    receives: bool,
    finished: bool,
}

impl Part {
    /// `None` for an operation that is not matched, or a message whose other end has no trace.
    fn of(traces: &Traces, trace: usize, op: &Op) -> Option<Self> {
        let (name, args) = (op.name.as_str(), &op.args);
        let small = |value: &serde_json::Value| u16::try_from(value.as_u64()?).ok();
        let (buffer, epoch, slot) =
            (traces.buffer_of(trace), args.epoch.as_u64(), small(&args.slot));
        let peer = |rank| Some(traces.during(buffer, small(rank)?.into(), epoch)? as u32);
        let channel = match name {
            "pp_send" | "pp_commit" => {
                Channel::Messages { from: trace as u32, to: peer(&args.dst_rank)?, slot }
            }
            "pp_recv" | "pp_wait" => {
                Channel::Messages { from: peer(&args.src_rank)?, to: trace as u32, slot }
            }
            "send" => Channel::Window { from: trace as u32, to: peer(&args.dst_rank)? },
            "recv" => Channel::Window { from: peer(&args.src_rank)?, to: trace as u32 },
            _ if COLLECTIVES.contains(&name) => Channel::Collectives { buffer: buffer as u32 },
            _ => return None,
        };
        Some(Self {
            trace,
            position: op.position,
            began: op.began,
            ready: op.ready,
            ended: op.ended,
            channel,
            sequence: args.seq.as_u64()?,
            epoch: epoch.and_then(|epoch| epoch.try_into().ok()),
            receives: matches!(name, "pp_recv" | "pp_wait" | "recv"),
            finished: op.finished,
        })
    }

    fn is_collective(&self) -> bool {
        matches!(self.channel, Channel::Collectives { .. })
    }

    /// A key that all parts of an operation share. A message's has no epoch, which it may outlast.
    fn key(&self) -> (Channel, u64, Option<u32>) {
        (self.channel, self.sequence, self.epoch.filter(|_| self.is_collective()))
    }
}

pub(super) struct Pairs {
    /// Sorted by key, with a send before its receive.
    parts: Vec<Part>,
}

impl Pairs {
    pub fn read(traces: &Traces) -> Result<Self> {
        let (mut parts, mut latest) = (Vec::new(), HashMap::new());
        let side = |part: &Part| (part.trace, part.channel, part.receives);
        for (index, trace) in traces.traces.iter().enumerate() {
            trace.each_op(|op| {
                let Some(part) = Part::of(traces, index, &op) else { return };
                latest.insert(side(&part), part.sequence);
                parts.push(part);
            })?;
        }
        // Where a channel's numbers began again, only their last use is kept.
        parts.sort_unstable_by_key(|part| {
            (part.key(), part.receives, part.trace, std::cmp::Reverse(part.position))
        });
        parts.dedup_by_key(|part| (part.key(), side(part)));
        parts.retain(|part| part.finished && part.sequence <= latest[&side(part)]);
        Ok(Self { parts })
    }

    fn operations(&self) -> impl Iterator<Item = &[Part]> {
        self.parts.chunk_by(|a, b| a.key() == b.key())
    }

    /// Each send with its receive, where the traces have both.
    pub fn messages(&self) -> impl Iterator<Item = (&Part, &Part)> {
        self.operations().filter_map(|parts| match parts {
            [send, recv] if !send.receives && recv.receives => Some((send, recv)),
            _ => None,
        })
    }

    /// Every two ranks' parts of each collective, in both orders.
    pub fn collectives(&self) -> impl Iterator<Item = (&Part, &Part)> {
        self.operations()
            .filter(|parts| parts[0].is_collective())
            .flat_map(|parts| parts.iter().flat_map(move |a| parts.iter().map(move |b| (a, b))))
            .filter(|(a, b)| a.trace != b.trace)
    }
}
