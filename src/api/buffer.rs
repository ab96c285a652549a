//! `ElasticBuffer`, with the calls that concern its life, its memory and its status. The operations
//! are in the other files of this folder.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::mem::offset_of;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::call::Call;
use super::footprint::Footprint;
use super::symmetric::Symmetric;
use crate::base::{Counters, DType, Element, Error, ErrorKind, ProcessLocal, Result};
use crate::coll::Plan;
use crate::comm::{Communicator, EpochInfo, EpochState, RankInfo};
use crate::device::{Backend, RawTensor, Tensor, TensorMut};
use crate::memory::{ChannelId, Direction};
use crate::message::Limits;
use crate::protocol::{MoeOp, abi};
use crate::runtime::{PastCall, tensor_checks};

/// One rank's end of a job's communication: memory that peers write into, and the operations over
/// it. It plays the part of an NCCL communicator, or of DeepEP's buffer.
///
/// # Order of calls
///
/// 1. **Build.** Each rank of a [`Group`](crate::Group) calls [`builder`](Self::builder), and then
///    [`build`](crate::Builder::build). A rank that joins later starts from
///    [`newcomer`](Self::newcomer).
/// 2. **Communicate.** There are collectives such as [`all_reduce`](Self::all_reduce), pipeline
///    messages such as [`pp_send`](Self::pp_send), [dictionaries](crate::dict), and MoE
///    [`dispatch`](Self::dispatch) and [`combine`](Self::combine). All ranks make the same
///    collective calls in the same order.
/// 3. **Check.** On the CUDA back end a call queues its work on the stream and returns. A later
///    failure shows in [`synchronize`](Self::synchronize), in [`status`](Self::status) and in the
///    next call. On the host back end a call returns when its work is done.
/// 4. **Recover or change**, as often as needed. [`recover`](Self::recover) goes on after a
///    failure, and [`change`](Self::change) admits ranks, removes them or resizes the buffer. Each
///    begins a new *epoch*, in which step 2 goes on.
/// 5. **End.** Dropping the buffer [closes](Self::close) it, and needs no peer.
///    [`destroy`](Self::destroy) first waits for the queued calls. A process that ends with the
///    buffer open counts as dead.
///
/// # Errors
///
/// A pipeline call that is refused for its arguments changes nothing. A refused collective ends the
/// epoch on all ranks, and so does any failure on the device other than a receive of the wrong
/// size. Every later call then returns that error, until [`recover`](Self::recover).
///
/// In a forked child every call that can fail returns [`Forked`](ErrorKind::Forked), without taking
/// a lock. The other calls, and a drop, do nothing.
pub struct ElasticBuffer<B> {
    pub(crate) comm: ProcessLocal<OwnedComm>,
    num_ranks: usize,
    pub(crate) limits: Limits,
    backend: PhantomData<B>,
}

/// Closes the buffer when it is dropped, even if the job's recovery holds the communicator too.
pub(crate) struct OwnedComm(Arc<Communicator>);

impl Deref for OwnedComm {
    type Target = Communicator;

    fn deref(&self) -> &Communicator {
        &self.0
    }
}

impl Drop for OwnedComm {
    fn drop(&mut self) {
        self.0.control().cancel_delayed_trap();
        self.0.close();
    }
}

/// A sequence of operations that run one after another. Different channels are independent, and may
/// overlap on different streams. Unlike NCCL's channels, they do not divide one operation's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Channel {
    /// Barriers, all-reduces and the other collectives.
    Collectives,
    /// The pipeline's queue of messages to a rank.
    SendTo(usize),
    /// The pipeline's queue of messages from a rank.
    RecvFrom(usize),
    /// The messages that [`send`](ElasticBuffer::send) and batches pass to a rank. After a recovery
    /// its count is the receiver's, and so the number of the message to send next.
    WindowTo(usize),
    /// The messages that [`recv`](ElasticBuffer::recv) and batches take from a rank.
    WindowFrom(usize),
    /// The dispatches of an MoE batch. Each counts when its receive half has completed.
    Dispatch(usize),
    /// The combines of an MoE batch. Each counts when its receive half has completed.
    Combine(usize),
}

impl<B: Backend> ElasticBuffer<B> {
    pub(crate) fn new(comm: Arc<Communicator>) -> Self {
        let limits = comm.local_config.lock().limits;
        let num_ranks = comm.persistent.layout().sizes.num_ranks;
        Self { comm: ProcessLocal::new(OwnedComm(comm)), num_ranks, limits, backend: PhantomData }
    }

    /// The current epoch. Hold it only for the length of a call, since a recovery waits for it.
    pub(crate) fn epoch_state(&self) -> Result<Arc<EpochState>> {
        self.own_comm()?.epoch_state()
    }

    /// The communicator, or an error in a forked child.
    pub(crate) fn own_comm(&self) -> Result<&Communicator> {
        self.report(self.comm.get().map(Deref::deref))
    }

    /// The communicator, or an error in a forked child or once the buffer is closed.
    pub(crate) fn open_comm(&self) -> Result<&Communicator> {
        self.own_comm().and_then(|comm| comm.check_open().map(|()| comm))
    }

    /// Reads the last epoch's info. A forked child gets the default if one of its parent's threads
    /// held the lock.
    fn read_epoch_info<T: Default>(&self, read: impl FnOnce(&EpochInfo) -> T) -> T {
        match self.comm.get() {
            Ok(comm) => read(&comm.epoch_info.lock()),
            Err(_) => self
                .comm
                .epoch_info
                .try_lock()
                .map(|epoch_info| read(&epoch_info))
                .unwrap_or_default(),
        }
    }

    /// Marks an error as [reported](crate::Builder::stop_on_failure) to the caller, and gives it
    /// this rank if it names none. Every call passes its outcome through this.
    pub(crate) fn report<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| match self.comm.get() {
            Ok(comm) => comm.control().report(error),
            Err(_) => error.on(self.rank()),
        })
    }

    /// The buffer's [name](crate::Builder::name), if it has one.
    pub fn name(&self) -> Option<&str> {
        self.comm.name.as_deref()
    }

    /// The job's number for one of the buffer's rank slots. It is `None` for a slot that a
    /// [newcomer](Self::newcomer) holds or is meant for, and for every slot on a newcomer.
    pub fn job_rank(&self, rank: usize) -> Option<usize> {
        self.own_comm().ok()?.control().label().job_rank(rank)
    }

    /// This rank's number: its rank in the buffer's group or, on a newcomer, the one that it joined
    /// with.
    pub fn rank(&self) -> usize {
        self.comm.rank()
    }

    /// How many rank slots the buffer has, [spare](crate::Builder::capacity) and vacant ones
    /// included. A shape with a part for each rank has this many parts.
    pub fn num_ranks(&self) -> usize {
        self.num_ranks
    }

    /// The active ranks, by number.
    pub fn ranks(&self) -> BTreeMap<usize, RankInfo> {
        self.read_epoch_info(|epoch_info| epoch_info.ranks.clone())
    }

    /// Whether all active ranks have [mapped](crate::Route) each other. It is the same on all.
    pub fn is_all_mapped(&self) -> Result<bool> {
        Ok(self.epoch_state()?.runtime.layout().maps_all_heaps())
    }

    /// The link that calls are planned for, and the algorithms that follow from it.
    pub fn plan(&self) -> Result<Plan> {
        Ok(self.epoch_state()?.collectives.plan())
    }

    /// The [number](crate::Epoch::number) of the last epoch that this rank has begun.
    pub fn epoch(&self) -> u64 {
        self.read_epoch_info(|epoch_info| epoch_info.epoch)
    }

    /// The SM budget of calls that set none with [`Call::num_sms`].
    pub fn num_sms(&self) -> usize {
        self.read_epoch_info(|epoch_info| epoch_info.num_sms)
    }

    /// The memory that this rank's buffer holds now.
    pub fn footprint(&self) -> Footprint {
        let Ok(comm) = self.own_comm() else {
            return Footprint { device_bytes: 0, pinned_bytes: 0 };
        };
        let whole = Footprint::of(&comm.persistent.layout());
        let released = self.epoch_state().map_or(0, |epoch| epoch.released_bytes());
        Footprint { device_bytes: whole.device_bytes.saturating_sub(released), ..whole }
    }

    /// Allocates a tensor in the [heap](crate::Builder::heap), at the same offset on every rank.
    /// Its contents are unspecified.
    ///
    /// This is collective, and first waits for the calls that this rank has queued. If the ranks
    /// ask for different tensors or the heap is too full, all get an error and nothing changes.
    pub fn alloc<T: Element>(&self, len: usize) -> Result<Symmetric<T, B>> {
        self.alloc_in(false, len)
    }

    /// An [`alloc`](Self::alloc) in the [host heap](crate::Builder::host_heap). Kernels and
    /// operations use the tensor as any other, at the speed of PCIe.
    pub fn alloc_on_host<T: Element>(&self, len: usize) -> Result<Symmetric<T, B>> {
        self.alloc_in(true, len)
    }

    fn alloc_in<T: Element>(&self, on_host: bool, len: usize) -> Result<Symmetric<T, B>> {
        let offset = self.report(self.epoch_state()?.alloc(len, T::DTYPE, on_host))?;
        let tensor = Symmetric::new(self.comm.persistent.clone(), offset, len);
        self.report(self.comm.list_allocations()).map(|()| tensor)
    }

    /// On a [newcomer](Self::newcomer): takes this rank's copy of a symmetric tensor that the other
    /// ranks had when it joined. It picks the oldest one of this type and length that has not been
    /// adopted yet.
    ///
    /// No values are transferred. The tensor only lies at the same offset as the others' copies,
    /// and its contents are unspecified until the caller fills it, as with a
    /// [`broadcast`](Self::broadcast).
    ///
    /// This involves no other rank. After the next [`alloc`](Self::alloc), nothing more can be
    /// adopted.
    pub fn adopt<T: Element>(&self, len: usize) -> Result<Symmetric<T, B>> {
        let missing = || {
            let size = match T::DTYPE {
                DType::U8 => format!("{len} bytes"),
                dtype => format!("{len} {dtype}"),
            };
            Error::invalid(format!("the job has no tensor of {size} to adopt"))
        };
        let offset = self
            .report(self.open_comm()?.persistent.heap.adopt((len, T::DTYPE)).ok_or_else(missing))?;
        Ok(Symmetric::new(self.comm.persistent.clone(), offset, len))
    }

    /// Waits for the stream, and frees a tensor that the caller's own kernels may be using on that
    /// stream. Dropping a tensor frees it too. Its part of the heap is used again once all ranks
    /// have freed it.
    pub fn free<'a, T>(&self, tensor: Symmetric<T, B>, call: impl Into<Call<'a, B>>) -> Result<()> {
        let outcome = self.synchronize(call).or_else(|error| match error.kind() {
            ErrorKind::Suspended => Ok(()),
            _ => Err(error),
        });
        drop(tensor);
        outcome
    }

    /// The opaque context that the caller's own kernels give to the functions of the header
    /// `elastic_buffer/device.h`. A dependent crate's build script finds its folder in
    /// `DEP_ELASTIC_BUFFER_INCLUDE`.
    ///
    /// The pointer is the same in every epoch, and valid until the buffer is dropped.
    pub fn device_context(&self) -> *const c_void {
        let address = self.comm.persistent.at(offset_of!(abi::LocalState, context));
        std::ptr::with_exposed_provenance(address as usize)
    }

    /// Fills a tensor from a host slice of the same length and type, in stream order, and waits.
    pub fn copy_from_host<'a, T: Element>(
        &self,
        from: &[T],
        to: &mut (impl TensorMut<B> + ?Sized),
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let (persistent, call) = (&self.own_comm()?.persistent, call.into());
        let (tensor, host) = (to.borrow_raw_mut(call.cudarc()), RawTensor::of_host(from));
        self.report(tensor_checks::copy_with_host(
            persistent,
            &tensor,
            host,
            false,
            call.options.stream,
        ))
    }

    /// Reads a tensor into a host slice of the same length and type, in stream order, and waits.
    /// It works after a failure too, so ask [`status`](Self::status) before trusting the values.
    pub fn copy_to_host<'a, T: Element>(
        &self,
        from: &(impl Tensor<B> + ?Sized),
        to: &mut [T],
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let (persistent, call) = (&self.own_comm()?.persistent, call.into());
        let (tensor, host) = (from.borrow_raw(call.cudarc()), RawTensor::of_host(&raw mut *to));
        self.report(tensor_checks::copy_with_host(
            persistent,
            &tensor,
            host,
            true,
            call.options.stream,
        ))
    }

    /// Waits for the stream, and returns the [`status`](Self::status).
    pub fn synchronize<'a>(&self, call: impl Into<Call<'a, B>>) -> Result<()> {
        let device = &*self.own_comm()?.persistent.device;
        let waited = tensor_checks::await_stream(device, call.into().options.stream);
        // After a trap, the driver's error is only a consequence.
        self.report(waited.or_else(|error| {
            self.epoch_state()?.runtime.status_ignoring_suspend().and(Err(error))
        }))?;
        let epoch = self.epoch_state()?;
        self.report(epoch.runtime.status()).inspect(|()| epoch.workers.reap())
    }

    /// Releases the device memory until [`resume`](Self::resume), for a checkpoint or for other
    /// work. It keeps a few MiB of state, and each 32nd of the heap in which any rank has a
    /// [`Symmetric`] tensor. Those tensors keep their values.
    ///
    /// This is collective, and waits for queued calls and for the stream. It is refused on all
    /// ranks, with nothing changed, while a message is undelivered or a dispatch or combine is
    /// between its halves. On a suspended buffer it does nothing.
    ///
    /// While the buffer is suspended, operations and [`status`](Self::status) return
    /// [`Suspended`](ErrorKind::Suspended). A graph that is replayed fills its outputs with all-one
    /// bits, and makes `resume` fail.
    pub fn suspend<'a>(&self, call: impl Into<Call<'a, B>>) -> Result<()> {
        let epoch = self.epoch_state()?;
        self.report(epoch.suspend(call.into().options.stream)).inspect(|()| epoch.workers.reap())
    }

    /// Allocates a suspended buffer's memory again, at the same addresses, so that captured graphs
    /// still work.
    ///
    /// This is collective. If one rank has too little memory, all stay suspended and may try again.
    /// On a buffer that is not suspended it does nothing.
    pub fn resume(&self) -> Result<()> {
        self.report(self.epoch_state()?.resume())
    }

    /// The error of any work that has failed so far. It makes no CUDA call and does not wait.
    pub fn status(&self) -> Result<()> {
        self.report(self.epoch_state()?.runtime.status())
    }

    /// How many operations have completed on a channel. After a failure, this tells which of the
    /// queued ones did. It makes no CUDA call.
    pub fn completed(&self, channel: Channel) -> Result<u64> {
        if let (Channel::WindowTo(peer), Ok(epoch)) = (channel, self.epoch_state()) {
            epoch.windows.take_unmatched(peer); // the caller now knows where to resume
        }
        let layout = self.own_comm()?.persistent.layout();
        let (index, halves) = match channel {
            Channel::Collectives => (Ok(ChannelId::COLLECTIVES), 1),
            Channel::SendTo(peer) => (layout.linked_queue(peer, 0).map(|fifo| fifo.send), 1),
            Channel::RecvFrom(peer) => (layout.linked_queue(peer, 0).map(|fifo| fifo.recv), 1),
            Channel::WindowTo(peer) => (layout.window_channel(peer, Direction::Send), 1),
            Channel::WindowFrom(peer) => (layout.window_channel(peer, Direction::Recv), 1),
            Channel::Dispatch(batch) => (layout.moe_channel(MoeOp::Dispatch, batch), 2),
            Channel::Combine(batch) => (layout.moe_channel(MoeOp::Combine, batch), 2),
        };
        Ok(self.comm.persistent.progress.channel(self.report(index)?).sequence.load(Relaxed)
            / halves)
    }

    /// This rank's calls, bytes, waits and recoveries since the buffer was built. They are always
    /// counted. Reading them makes no CUDA call, and works after a failure. In a forked child they
    /// are empty.
    pub fn counters(&self) -> Counters {
        self.own_comm().map(|comm| comm.control().meter.counters()).unwrap_or_default()
    }

    /// This rank's last 256 calls, the oldest first, and how far each got. The history is always
    /// kept. Reading it makes no CUDA call, and works after a failure.
    pub fn history(&self) -> Vec<PastCall> {
        self.own_comm()
            .map(|comm| comm.call_history.read(&comm.persistent.progress))
            .unwrap_or_default()
    }

    /// Changes the [timeout](crate::Builder::timeout), also for running calls and captured graphs.
    pub fn set_timeout(&self, timeout: Duration) {
        if let Ok(comm) = self.own_comm() {
            comm.set_timeout(timeout);
        }
    }

    /// Makes a failed operation hold its stream for this long before it
    /// [stops](crate::Builder::stop_on_failure) the CUDA context. If the buffer is
    /// [closed](Self::close) or dropped meanwhile, the stream goes on, with the operation's outputs
    /// poisoned. So a thread that watches the [`status`](Self::status) can save the context.
    pub fn set_stop_delay(&self, delay: Duration) {
        if let Ok(comm) = self.own_comm() {
            comm.control().delay_trap(delay);
        }
    }

    /// Ends the epoch on all ranks, and with it every wait. It also ends a recovery that this rank
    /// is in. Any thread may call it, any number of times.
    pub fn abort(&self) {
        if let Ok(comm) = self.own_comm() {
            comm.control().abort();
        }
    }

    /// Call this in place of a collective call that this rank will not make, as when a layer above
    /// finds a bad argument. The epoch ends on all ranks with an
    /// [`InvalidArgument`](ErrorKind::InvalidArgument) that names this rank. After another failure
    /// it does nothing.
    pub fn refuse(&self, reason: impl Into<String>) {
        let refusal = Err(Error::invalid(reason));
        let _ =
            self.report(self.epoch_state().and_then(|epoch| epoch.runtime.or_fail::<()>(refusal)));
    }

    /// Leaves the job as a drop does, for callers that share the buffer between threads. It needs
    /// no peer. Any thread may call it, any number of times.
    ///
    /// Calls that are queued or running get a quarter of a second to finish. Then they end with
    /// [`Aborted`](ErrorKind::Aborted), on this rank alone, and so does a recovery. Later calls
    /// return [`Closed`](ErrorKind::Closed), except for [`copy_to_host`](Self::copy_to_host) and
    /// [`copy_from_host`](Self::copy_from_host).
    ///
    /// The peers can still receive every message whose send has completed. Only a peer that waits
    /// for more gets [`PeerLeft`](ErrorKind::PeerLeft). Over a network this call waits until the
    /// last bytes have arrived, unless nothing moves for 5 s.
    pub fn close(&self) {
        if let Ok(comm) = self.own_comm() {
            comm.control().cancel_delayed_trap();
            comm.close();
        }
    }

    /// Waits for the queued calls, releases the buffer, and returns its last status. It is not
    /// collective, and messages that this rank has sent can still be received. The memory stays
    /// until the last [`Symmetric`] tensor is dropped.
    ///
    /// If a receive's message does not come within the timeout, even under [`Call::no_deadline`],
    /// the receive ends as in [`close`](Self::close), and this returns
    /// [`Unresponsive`](ErrorKind::Unresponsive).
    pub fn destroy(self) -> Result<()> {
        self.finish()
    }

    /// As [`destroy`](Self::destroy), for callers that share the buffer between threads. It ends
    /// with a [`close`](Self::close), and the memory stays until the buffer is dropped.
    pub fn finish(&self) -> Result<()> {
        let outcome = self.await_last_calls();
        self.close();
        outcome
    }

    fn await_last_calls(&self) -> Result<()> {
        let epoch = match self.epoch_state() {
            Err(error) if *error.kind() == (ErrorKind::Inactive { peer: self.rank() }) => {
                return Ok(());
            }
            epoch => epoch?,
        };
        self.report(
            epoch
                .await_last_calls(self.comm.timeout())
                .and_then(|()| epoch.runtime.status_ignoring_suspend()),
        )
    }
}

impl<B> fmt::Debug for ElasticBuffer<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ElasticBuffer")
            .field("name", &self.comm.name)
            .field("rank", &self.comm.rank())
            .field("num_ranks", &self.num_ranks)
            .finish_non_exhaustive()
    }
}
