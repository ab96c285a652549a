//! Going on after a failure, taking in a rank or letting one go, and resizing.

use super::buffer::ElasticBuffer;
use super::builder::Builder;
use crate::base::Result;
use crate::bootstrap::UniqueId;
use crate::comm::{ChangeRequest, Epoch};
use crate::device::Backend;

/// What a [`change`](ElasticBuffer::change) is to do. All ranks must give the same, except where
/// it says so.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Change(ChangeRequest);

impl Change {
    /// Nothing, so far.
    pub fn new() -> Self {
        Self::default()
    }

    /// Takes in the [newcomer](ElasticBuffer::newcomer) that waits at `id`, in a place that has no
    /// rank. It has the buffer's timeout to start.
    ///
    /// This can be given for several, each with an id of its own. Then all join, or none does.
    pub fn admit(mut self, rank: usize, id: &UniqueId) -> Self {
        self.0.newcomers.push((rank, *id));
        self
    }

    /// Lets a rank go, which makes the same call. Then its own calls give
    /// [`Inactive`](crate::ErrorKind::Inactive). This can be given for several.
    pub fn remove(mut self, rank: usize) -> Self {
        self.0.removed.push(rank);
        self
    }

    /// This rank's pipeline peers from now on, which must list it too. Ranks differ in this, and
    /// need not all give it. There is room for as many as the buffer was built with, and at least
    /// two. If this is given several times, the lists add up.
    ///
    /// New peers take over from those that are left out, in order. A graph's messages for an
    /// inactive rank go to the peer that took over from it.
    pub fn peers(mut self, peers: impl IntoIterator<Item = usize>) -> Self {
        self.0.peers.get_or_insert_default().extend(peers);
        self
    }

    /// Other sizes for the [pipeline](crate::Pipeline::new). Graphs stay valid if their messages
    /// fit, except for those with named slots.
    pub fn pipeline(self, max_tensor_bytes: usize, max_inflight_tensors: usize) -> Self {
        Self(ChangeRequest { slots: Some((max_tensor_bytes, max_inflight_tensors)), ..self.0 })
    }

    /// Another [workspace](Builder::collectives). Graphs stay valid.
    pub fn collectives(self, bytes: usize) -> Self {
        Self(ChangeRequest { collectives_bytes: Some(bytes), ..self.0 })
    }

    /// Another [`max_tokens`](crate::Moe::new). A graph stays valid while its own tokens fit, and
    /// no more come to it than could when it was captured.
    pub fn moe_max_tokens(self, max_tokens: usize) -> Self {
        Self(ChangeRequest { max_tokens: Some(max_tokens), ..self.0 })
    }
}

impl<B: Backend> ElasticBuffer<B> {
    /// Starts on the settings of a rank that joins a running job. Its [`build`](Builder::build)
    /// waits at `id` until the job [admits](Change::admit) it.
    ///
    /// It gets the job's values for all settings that ranks must share, whatever its builder says.
    /// By default its pipeline peers are the ranks that have declared it; two newcomers that are
    /// to be peers each give [`Pipeline::peers`](crate::Pipeline::peers). It [adopts](Self::adopt)
    /// the symmetric tensors that the others have.
    pub fn newcomer(rank: usize, id: &UniqueId) -> Builder<'static, B> {
        Builder::for_newcomer(rank, id)
    }

    /// Goes on after any error, with the ranks that can: the same numbers, addresses and graphs.
    ///
    /// This is collective among the ranks that are alive. One that is slow is waited for, up to the
    /// timeout. Ranks that have left or are proved dead are dropped; any others only by a strict
    /// majority. A closed connection to another host is no proof, but a surviving rank of that host
    /// has one. It ends the epoch if nothing has, and after an error it may be called again.
    ///
    /// It waits for all work on the GPU, so first [abort](Self::abort) other buffers whose kernels
    /// may be waiting there. Meanwhile no graph and no kernel of the caller's may use the buffer,
    /// and no thread may be capturing a graph.
    ///
    /// - Collectives and MoE calls go on from the last that all ranks completed, which
    ///   [`completed`](Self::completed) then tells. MoE handles from before are refused.
    /// - Messages between the ranks that remain are kept: see [`Epoch::queues`].
    /// - Symmetric tensors keep their values, and a suspended buffer is resumed.
    pub fn recover(&self) -> Result<Epoch> {
        self.report(self.own_comm()?.recover())
    }

    /// Changes the ranks, the pipeline's peers or the sizes. This is collective, and waits for all
    /// work on the GPU. It keeps what [`recover`](Self::recover) does.
    ///
    /// It is refused on all ranks, with nothing changed, if one has too little memory, a newcomer
    /// does not fit or come, a message would be lost, or a dispatch or combine is between its
    /// halves. If a rank is lost meanwhile, `recover` completes the change or undoes it, on all
    /// alike.
    pub fn change(&self, change: &Change) -> Result<Epoch> {
        self.report(self.own_comm()?.change(&change.0))
    }
}
