//! All-gathers by the copy engines.

use std::fmt;
use std::ops::Range;

use super::buffer::ElasticBuffer;
use super::call::Call;
use crate::base::{ProcessLocal, Result};
use crate::coll::Sessions;
use crate::device::{Backend, TensorMut};

/// A [symmetric](ElasticBuffer::alloc) tensor in which the copy engines make all-gathers. They hold
/// no SM while they run, and several can be in flight.
///
/// Gathers belong to *sessions*. Each takes a range of the tensor that has a shard for every rank.
/// Its result stays there until the next session begins.
///
/// ```
/// # use elastic_buffer::*;
/// # let group = Rendezvous::unique_id(0, 1, &UniqueId::new()?).join()?;
/// # let stream = HostStream::new();
/// let buffer = ElasticBuffer::builder(&group).heap(1 << 20).build(Host::new())?;
/// let (rank, n) = (buffer.rank(), buffer.num_ranks());
/// let mut area = GatherArea::new(buffer.alloc::<f32>(4 * n)?);
///
/// buffer.begin_session(&mut area, &stream)?;
/// let mut shard = area.tensor_mut().slice_mut(4 * rank..4 * rank + 4)?;
/// buffer.copy_from_host(&[1.0f32; 4], &mut shard, &stream)?;
/// buffer.all_gather_begin(&mut area, 0..4 * n, &stream)?;
/// // Kernels on the stream now run beside the copies.
/// buffer.all_gather_wait(&mut area, 0..4 * n, &stream)?;
/// # Ok::<(), Error>(())
/// ```
///
/// A failure makes all of the area void, the last session's results too, since no error stops a copy
/// engine. Capture graphs with sessions again after a proxied newcomer has joined.
///
/// Every rank slot must be active. A graph must have all of a session, with its waits. The copy
/// engines reach only [mapped](crate::Route) peers: in any other job the wait is an
/// [`all_gather`](ElasticBuffer::all_gather), and needs a workspace.
pub struct GatherArea<T> {
    tensor: T,
    sessions: ProcessLocal<Sessions>,
}

impl<T> GatherArea<T> {
    /// An area without a session.
    pub fn new(tensor: T) -> Self {
        Self { tensor, sessions: ProcessLocal::new(Sessions::default()) }
    }

    /// The tensor, for reading results.
    pub fn tensor(&self) -> &T {
        &self.tensor
    }

    /// The tensor, for filling this rank's shards.
    pub fn tensor_mut(&mut self) -> &mut T {
        &mut self.tensor
    }
}

impl<T: fmt::Debug> fmt::Debug for GatherArea<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("GatherArea").field(&self.tensor).finish()
    }
}

impl<B: Backend> ElasticBuffer<B> {
    /// Ends the area's last session, whose gathers it awaits, and begins a new one. It is
    /// collective. All reading of the old results must come before it on this stream, since peers
    /// then write over them. A session ends with its epoch too.
    pub fn begin_session<'a>(
        &self,
        area: &mut GatherArea<impl TensorMut<B>>,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let (call, epoch) = (call.into(), self.epoch_state()?);
        let (tensor, sessions) = (area.tensor.borrow_raw_mut(None), area.sessions.get_mut()?);
        self.report(epoch.collectives.begin_session(sessions, &tensor, &call.options))
    }

    /// Begins an all-gather in a range of the area, once the stream's work so far has filled this
    /// rank's shard of it. It holds up neither the stream nor the thread. All ranks give the same
    /// range, which lies after those that the session has used.
    pub fn all_gather_begin<'a>(
        &self,
        area: &mut GatherArea<impl TensorMut<B>>,
        range: Range<usize>,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let (call, epoch) = (call.into(), self.epoch_state()?);
        let (tensor, sessions) = (area.tensor.borrow_raw_mut(None), area.sessions.get_mut()?);
        self.report(epoch.collectives.begin_gather(sessions, &tensor, range, &call.options))
    }

    /// Makes the stream wait for the all-gather in that range, and for those before it. The first
    /// wait for each is a collective.
    pub fn all_gather_wait<'a>(
        &self,
        area: &mut GatherArea<impl TensorMut<B>>,
        range: Range<usize>,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let (call, epoch) = (call.into(), self.epoch_state()?);
        let (tensor, sessions) = (area.tensor.borrow_raw_mut(None), area.sessions.get_mut()?);
        self.report(epoch.collectives.await_gather(sessions, &tensor, range.end, &call.options))
    }
}
