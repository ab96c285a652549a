//! The operations that errors and reports name.

use std::fmt;

use serde::{Deserialize, Serialize};

/// An operation that runs on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Operation {
    /// A barrier.
    Barrier,
    /// An all-reduce.
    AllReduce,
    /// A pipeline send, or the acquiring or committing of a named slot.
    Send,
    /// A pipeline receive, or the wait for or release of a named slot.
    Recv,
    /// Either half of an MoE dispatch.
    Dispatch,
    /// Either half of an MoE combine.
    Combine,
    /// An all-gather.
    AllGather,
    /// A reduce-scatter.
    ReduceScatter,
    /// A broadcast of a tensor, or of a piece of a dictionary.
    Broadcast,
    /// A reduction to one rank.
    Reduce,
    /// An all-to-all.
    AllToAll,
    /// An all-reduce fused with RMSNorm.
    AllReduceRmsNorm,
    /// A wait in [a kernel of the caller's](crate::ElasticBuffer::device_context). Its sequence is
    /// the value awaited.
    WaitUntil,
    /// A [`send`](crate::ElasticBuffer::send) to any rank, alone or in a batch.
    WindowSend,
    /// A [`recv`](crate::ElasticBuffer::recv) from any rank, alone or in a batch.
    WindowRecv,
    /// A gather to one rank.
    Gather,
    /// A scatter from one rank.
    Scatter,
    /// The beginning of a session of [all-gathers by the copy engines](crate::GatherArea).
    BeginSession,
    /// The wait for one of those.
    AllGatherWait,
    /// A [`fetch`](crate::ElasticBuffer::fetch) of rows.
    Fetch,
}

impl Operation {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Barrier => "barrier",
            Self::AllReduce => "all_reduce",
            Self::Send => "pp_send",
            Self::Recv => "pp_recv",
            Self::Dispatch => "dispatch",
            Self::Combine => "combine",
            Self::AllGather => "all_gather",
            Self::ReduceScatter => "reduce_scatter",
            Self::Broadcast => "broadcast",
            Self::Reduce => "reduce",
            Self::AllToAll => "all_to_all",
            Self::AllReduceRmsNorm => "all_reduce_rms_norm",
            Self::WaitUntil => "wait_until",
            Self::WindowSend => "send",
            Self::WindowRecv => "recv",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::BeginSession => "begin_session",
            Self::AllGatherWait => "all_gather_wait",
            Self::Fetch => "fetch",
        }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
