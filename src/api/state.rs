//! Copying a peer's state to the ranks that have joined a buffer.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::buffer::ElasticBuffer;
use super::call::Call;
use crate::base::{ErrorKind, RankSet, Result};
use crate::device::{Backend, RawTensor, TensorMut, TensorRef};

/// Copies values from one rank to the ranks that have joined. See [`ElasticBuffer::copy_state`].
pub struct StateCopy<'a, B> {
    buffer: &'a ElasticBuffer<B>,
    call: Call<'a, B>,
    source: usize,
    targets: RankSet,
}

impl<B: Backend> ElasticBuffer<B> {
    /// Gives the [spares](crate::Spare) and [newcomers](Self::newcomer) that have joined the state of
    /// the lowest rank that has one. All ranks name the same values in `copy`, and only theirs are
    /// overwritten. If every rank has its state, `copy` is not called.
    ///
    /// This is collective, needs a [workspace](crate::Builder::collectives), and waits for the
    /// stream. A rank counts as new until this call has succeeded on it, so after another failure it
    /// can simply be repeated. If all ranks are new it returns [`NoState`](ErrorKind::NoState), which no
    /// recovery cures: load the state, and call [`mark_state_loaded`](Self::mark_state_loaded).
    ///
    /// ```no_run
    /// # use elastic_buffer::*;
    /// # fn f(buffer: &ElasticBuffer<Host>, weights: &mut [f32], tokens: &mut Vec<u32>) -> Result<()> {
    /// buffer.copy_state(&HostStream::new(), |state| {
    ///     state.tensor(weights)?;
    ///     state.object(tokens)
    /// })
    /// # }
    /// ```
    pub fn copy_state<'a>(
        &'a self,
        call: impl Into<Call<'a, B>>,
        copy: impl FnOnce(&StateCopy<'a, B>) -> Result<()>,
    ) -> Result<()> {
        let (call, lacks_state) = (call.into(), &self.own_comm()?.lacks_state);
        let all = self.report(self.epoch_state().and_then(|epoch| {
            let _host_call = epoch.runtime.host_call.lock();
            epoch.runtime.check_usable()?;
            epoch.runtime.membership.all_gather("copy_state", Ok(lacks_state.load(Relaxed)))
        }))?;
        let targets = all.ranks().filter(|rank| all[rank]);
        if targets.is_empty() {
            return Ok(());
        }
        let Some(source) = all.ranks().without(targets).first() else {
            // A loop that recovers after every error would else repeat this one unseen.
            return self
                .report(Err(ErrorKind::NoState.into()))
                .inspect_err(|e| tracing::warn!("{e}"));
        };
        let copied = copy(&StateCopy { buffer: self, call, source, targets });
        self.report(self.epoch_state()?.runtime.or_fail(copied))?;
        self.synchronize(call)?;
        self.mark_state_loaded()
    }

    /// Says that this rank has its state by other means, such as a checkpoint. It then no longer
    /// counts as new in [`copy_state`](Self::copy_state). This involves no other rank.
    pub fn mark_state_loaded(&self) -> Result<()> {
        self.own_comm().map(|comm| comm.lacks_state.store(false, Relaxed))
    }
}

impl<B: Backend> StateCopy<'_, B> {
    /// The rank whose values are copied.
    pub fn source(&self) -> usize {
        self.source
    }

    /// Whether this rank is one of those that get them.
    pub fn is_target(&self) -> bool {
        self.targets.contains(self.buffer.rank())
    }

    /// Copies a tensor, which has the same length and type on the source and the targets. A failure
    /// leaves it as it is on all other ranks, and on the source.
    pub fn tensor(&self, tensor: &mut (impl TensorMut<B> + ?Sized)) -> Result<()> {
        let (rank, epoch) = (self.buffer.rank(), self.buffer.epoch_state()?);
        let whole = tensor.borrow_raw_mut(self.call.cudarc());
        // Each transfer is an all-to-all in which every other pair exchanges nothing.
        let side = |is_ours: bool, peer: usize| {
            let len = if is_ours { whole.raw.len } else { 0 };
            let mut lens = vec![0; self.buffer.num_ranks()];
            lens[peer] = len;
            (TensorRef::new(RawTensor { len, symmetric: false, ..whole.raw }, whole.origin), lens)
        };
        self.buffer.report(self.targets.iter().try_for_each(|target| {
            let ((input, sent), (output, received)) =
                (side(rank == self.source, target), side(rank == target, self.source));
            epoch.collectives.all_to_all(
                [&input, &output],
                Some([&sent, &received]),
                &self.call.options,
            )
        }))
    }

    /// Copies any value that serde can write.
    pub fn object<T: Serialize + DeserializeOwned>(&self, value: &mut T) -> Result<()> {
        let theirs = self.buffer.broadcast_object(Some(&*value), self.source, self.call)?;
        if self.is_target() {
            *value = theirs;
        }
        Ok(())
    }
}

impl<B> fmt::Debug for StateCopy<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StateCopy").field("source", &self.source).finish_non_exhaustive()
    }
}
