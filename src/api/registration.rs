//! Registering the caller's own memory.

use super::buffer::ElasticBuffer;
use super::call::Call;
use crate::base::Result;
use crate::device::{Backend, RawTensor};

impl<B: Backend> ElasticBuffer<B> {
    /// Registers the allocation that contains a tensor, so that the peers can map it. Once they
    /// [have](Self::commit_registrations), a large all-reduce of floats skips the workspace if its
    /// input and its output are registered on every rank, and aligned to 16 bytes. So does
    /// an all-gather, or a reduce-scatter of floats, with equal shards, if its whole tensor is. The
    /// result is the same either way, and the tensors need not lie at the same offset on all ranks.
    ///
    /// This involves no other rank, and is allowed during a capture. A graph benefits if its
    /// tensors were registered when it was captured, even if they are committed later.
    ///
    /// It returns false, and changes nothing, if a peer is not mapped, if 256 allocations are
    /// registered, or if the allocator cannot export this one. `cudaMalloc` can. On the host back
    /// end the allocation is just the tensor, and only ranks that are threads of this process can
    /// map it.
    ///
    /// # Safety
    /// - Peers that are threads of this process use the memory without a mapping of their own. If
    ///   there are any, it must stay allocated until it is [unregistered](Self::unregister) and
    ///   that is committed, or until the epoch has ended on all ranks.
    /// - After a call on this memory has failed, a peer may still write that call's output until
    ///   `recover` returns. A peer that was evicted while alive may do so until it learns of that.
    /// - No graph of this buffer may run during a commit, except on the stream that the commit is
    ///   given.
    pub unsafe fn register(&self, tensor: RawTensor) -> Result<bool> {
        Ok(self.epoch_state()?.collectives.register(tensor))
    }

    /// Unregisters the allocation that contains a tensor. The peers keep its memory until the next
    /// commit, even if it is freed. A commit also unregisters all GPU memory that has been freed.
    pub fn unregister(&self, tensor: RawTensor) -> Result<()> {
        self.epoch_state().map(|epoch| epoch.collectives.unregister(tensor))
    }

    /// Maps what the peers have [registered](Self::register), and unmaps the rest. Mappings last
    /// for the epoch, so call this again after a recovery or a change.
    ///
    /// This is collective, and first waits for the stream and for the collectives that this rank
    /// has queued. If a rank cannot map something, it returns false on all ranks, and all calls use
    /// the workspace.
    pub fn commit_registrations<'a>(&self, call: impl Into<Call<'a, B>>) -> Result<bool> {
        self.report(self.epoch_state()?.collectives.commit_registrations(&call.into().options))
    }
}
