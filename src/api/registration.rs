//! Registering the caller's own memory.

use super::buffer::ElasticBuffer;
use super::call::Call;
use crate::base::Result;
use crate::device::{Backend, RawTensor};

impl<B: Backend> ElasticBuffer<B> {
    /// Offers the allocation in which a tensor lies to the peers. Once they have
    /// [mapped](Self::commit_registrations) it, a large all-reduce of floats skips the workspace if
    /// its input and its output are registered on every rank, and aligned to 16 bytes. The result is
    /// the same either way, and the tensors need not lie at the same place on all ranks.
    ///
    /// This involves no other rank, and is allowed during a capture. A graph gains if its tensors
    /// were registered when it was captured, whenever they are committed.
    ///
    /// It is false, and changes nothing, if a peer is proxied, if 256 allocations are registered, or
    /// if the allocator cannot export this one. `cudaMalloc` can. On the host back end the allocation
    /// is just the tensor, and only ranks that are threads can map it.
    ///
    /// # Safety
    /// - Peers that are threads use the memory without a mapping of their own. With those it must
    ///   stay allocated until it is [unregistered](Self::unregister) and that is committed, or the
    ///   epoch has ended on all ranks.
    /// - After a call on it has failed, a peer may write that call's output until `recover` returns;
    ///   and one that was evicted while alive, until it hears of that.
    /// - No graph of this buffer may run during a commit, except on the stream that it is given.
    pub unsafe fn register(&self, tensor: RawTensor) -> Result<bool> {
        Ok(self.epoch_state()?.collectives.register(tensor))
    }

    /// Takes back the allocation in which a tensor lies. The peers keep its memory until the next
    /// commit, even if it is freed. A commit also takes back all GPU memory that has been freed.
    pub fn unregister(&self, tensor: RawTensor) -> Result<()> {
        self.epoch_state().map(|epoch| epoch.collectives.unregister(tensor))
    }

    /// Maps what the peers have [registered](Self::register), and unmaps the rest. Mappings last for
    /// the epoch, so call it again after a recovery or a change.
    ///
    /// This is collective, and first waits for the stream and for the collectives that this rank has
    /// queued. If a rank cannot map something, it is false on all, and all calls use the workspace.
    pub fn commit_registrations<'a>(&self, call: impl Into<Call<'a, B>>) -> Result<bool> {
        self.report(self.epoch_state()?.collectives.commit_registrations(&call.into().options))
    }
}
