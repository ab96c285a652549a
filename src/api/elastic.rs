//! Recovering from a failure, admitting and removing ranks, and resizing.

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
    /// An empty change.
    pub fn new() -> Self {
        Self::default()
    }

    /// Admits the [newcomer](ElasticBuffer::newcomer) that waits at `id` as `rank`, which must be a
    /// vacant or spare rank slot. The newcomer must be there within the buffer's timeout.
    ///
    /// Call this once for each newcomer, each with an id of its own. Then all join, or none does.
    pub fn admit(mut self, rank: usize, id: &UniqueId) -> Self {
        self.0.newcomers.push((rank, *id));
        self
    }

    /// Removes a rank, which must make the same change. Afterwards its calls return
    /// [`Inactive`](crate::ErrorKind::Inactive). Call this once for each rank to remove.
    pub fn remove(mut self, rank: usize) -> Self {
        self.0.removed.push(rank);
        self
    }

    /// Sets this rank's pipeline peers, each of which must list this rank too. Ranks differ in
    /// this, and need not all give it. There is room for as many peers as the buffer was built
    /// with, and at least two. If this is called several times, the lists add up.
    ///
    /// New peers replace those that are left out, in order. A graph's messages for an inactive rank
    /// go to the peer that replaced it.
    pub fn peers(mut self, peers: impl IntoIterator<Item = usize>) -> Self {
        self.0.peers.get_or_insert_default().extend(peers);
        self
    }

    /// Resizes the [pipeline](crate::Pipeline::new). Graphs stay valid if their messages fit,
    /// except for graphs that use named slots.
    pub fn pipeline(self, max_tensor_bytes: usize, max_inflight_tensors: usize) -> Self {
        Self(ChangeRequest { slots: Some((max_tensor_bytes, max_inflight_tensors)), ..self.0 })
    }

    /// Resizes the collectives' [workspace](Builder::collectives). Graphs stay valid.
    pub fn collectives(self, bytes: usize) -> Self {
        Self(ChangeRequest { collectives_bytes: Some(bytes), ..self.0 })
    }

    /// Changes the MoE's [`max_tokens`](crate::Moe::new). A graph stays valid as long as its own
    /// tokens fit, and it receives no more tokens than it could when it was captured.
    pub fn moe_max_tokens(self, max_tokens: usize) -> Self {
        Self(ChangeRequest { max_tokens: Some(max_tokens), ..self.0 })
    }
}

impl<B: Backend> ElasticBuffer<B> {
    /// A builder for a rank that joins a running job. Its [`build`](Builder::build) waits at `id`
    /// until the job [admits](Change::admit) it.
    ///
    /// The newcomer gets the job's values for all settings that ranks must share, whatever its
    /// builder says. By default its pipeline peers are the ranks that have declared it. Two
    /// newcomers that are to be peers each give [`Pipeline::peers`](crate::Pipeline::peers).
    ///
    /// Afterwards it can [`adopt`](Self::adopt) its copies of the symmetric tensors that the others
    /// have. That does not transfer their values.
    pub fn newcomer(rank: usize, id: &UniqueId) -> Builder<'static, B> {
        Builder::for_newcomer(rank, id)
    }

    /// Begins a new epoch after any error, with the ranks that can go on. Rank numbers, addresses
    /// and captured graphs stay valid. It ends the current epoch if nothing has, and if it fails it
    /// may be called again.
    ///
    /// This is collective among the ranks that are alive. A slow rank is waited for, up to the
    /// timeout. Ranks that have left or are proved dead are dropped. Any other rank is dropped only
    /// if a strict majority remains. A closed connection to another host is no proof of death, but
    /// a surviving rank of that host can give one.
    ///
    /// It waits for all work on the GPU, so first [abort](Self::abort) other buffers whose kernels
    /// may be waiting there. Meanwhile no graph and no kernel of the caller's may use the buffer,
    /// and no thread may be capturing a graph.
    ///
    /// - Collectives and MoE calls resume after the last one that all ranks completed, which
    ///   [`completed`](Self::completed) then tells. MoE handles from earlier epochs are refused.
    /// - Messages between the ranks that remain are kept: see [`Epoch::queues`].
    /// - Symmetric tensors keep their values, and a suspended buffer is resumed.
    pub fn recover(&self) -> Result<Epoch> {
        self.report(self.own_comm()?.recover())
    }

    /// Begins a new epoch with other ranks, pipeline peers or sizes. This is collective, and waits
    /// for all work on the GPU. It keeps all that [`recover`](Self::recover) keeps.
    ///
    /// It is refused on all ranks, with nothing changed, if a rank has too little memory, a
    /// newcomer does not match the job or does not come, a message would be lost, or a dispatch or
    /// combine is between its halves. If a rank is lost meanwhile, `recover` either completes the
    /// change on all ranks or undoes it on all.
    pub fn change(&self, change: &Change) -> Result<Epoch> {
        self.report(self.own_comm()?.change(&change.0))
    }
}
