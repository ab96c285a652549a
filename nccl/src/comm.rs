//! Communicators, and the table in which an `ncclComm_t` is a key.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, RandomState};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, RwLock};
use std::time::Duration;

use elastic_buffer::{Backend, Cuda, DType, ElasticBuffer, Group, Host, RawTensor};

use crate::config::Config;
use crate::device::Device;
use crate::error::{Error, Result, catch};
use crate::graph_order::GraphOrder;

const COLLECTIVES_BYTES: usize = 16 << 20;
const MESSAGES_BYTES: usize = 32 << 20;
/// NCCL waits for a rank that is stopped, as by a profiler, so this is longer than the default.
const SILENCE_LIMIT: Duration = Duration::from_secs(60);

/// An `ncclComm_t`, or the handle of a registration or a window. None is null, or is given twice.
pub type Handle = usize;

pub fn new_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(1);
    NEXT.fetch_add(1, Relaxed)
}

static TABLE: RwLock<BTreeMap<Handle, Arc<Comm>>> = RwLock::new(BTreeMap::new());

/// A communicator, from the call that begins its set-up until it is destroyed or aborted.
pub struct Comm {
    pub handle: Handle,
    pub config: Config,
    pub device: Device,
    /// Set when its set-up ends.
    pub rank: OnceLock<Result<Rank>>,
    /// How many threads are making other communicators from it, for calls that have returned.
    pub in_progress: AtomicUsize,
    /// The first error of such a thread, or that of its finalisation.
    pub failure: OnceLock<Error>,
}

impl Comm {
    /// Enters a communicator that is yet to be set up in the table.
    pub fn new(config: Config, device: Device) -> Arc<Self> {
        close_all_at_exit();
        let (handle, rank, in_progress, failure) =
            (new_handle(), OnceLock::new(), 0.into(), OnceLock::new());
        let comm = Arc::new(Self { handle, config, device, rank, in_progress, failure });
        TABLE.write().unwrap_or_else(PoisonError::into_inner).insert(handle, comm.clone());
        comm
    }

    #[inline]
    pub fn find(handle: Handle) -> Result<Arc<Self>> {
        let found = TABLE.read().unwrap_or_else(PoisonError::into_inner).get(&handle).cloned();
        found.ok_or_else(|| {
            Error::argument("comm is NULL, has been destroyed, or is no communicator")
        })
    }

    /// Ends the handle. The memory goes when the last call on the communicator returns.
    pub fn remove(&self) {
        TABLE.write().unwrap_or_else(PoisonError::into_inner).remove(&self.handle);
    }

    /// The rank, if the communicator can take a call.
    #[inline]
    pub fn ready(&self) -> Result<&Rank> {
        match self.rank.get().filter(|_| !self.is_in_progress()) {
            Some(rank) => rank.as_ref().map_err(Error::clone),
            None => Err(Error::usage(
                "the communicator is in progress: end the group, or wait with ncclCommGetAsyncError",
            )),
        }
    }

    pub fn is_in_progress(&self) -> bool {
        // Pairs with the release in `setup::run`, which follows the thread's results.
        self.in_progress.load(Acquire) != 0 || self.rank.get().is_none()
    }

    /// Ends the set-up: builds a buffer on the group that `form` gives.
    pub fn set_up(&self, form: impl FnOnce() -> Result<Group>) -> Result {
        let rank = catch(|| form().and_then(|group| self.device.enter(|| Rank::new(self, group))));
        self.rank.get_or_init(|| rank).as_ref().map(drop).map_err(Error::clone)
    }
}

pub enum Buffer {
    Gpu(ElasticBuffer<Cuda>),
    Host(ElasticBuffer<Host>),
}

/// Evaluates an expression on a rank's buffer, whichever its back end.
macro_rules! on_buffer {
    ($rank:expr, $buffer:ident => $body:expr) => {
        match &$rank.buffer {
            $crate::comm::Buffer::Gpu($buffer) => $body,
            $crate::comm::Buffer::Host($buffer) => $body,
        }
    };
}
pub(crate) use on_buffer;

/// The factor of a pre-multiplied sum.
#[derive(Clone, Copy)]
pub enum Factor {
    /// The bytes of one element, and zeros.
    Value([u8; 8]),
    OnDevice(RawTensor),
}

/// Memory that the caller has registered.
pub struct Registration {
    pub tensor: RawTensor,
    /// For a window: the start of the allocation that the peers have mapped.
    pub allocation: Option<usize>,
}

/// A communicator that has been set up.
pub struct Rank {
    pub buffer: Buffer,
    pub group: Group,
    /// Random, and the same on all ranks of the communicator.
    pub id: u64,
    pub num_sms: usize,
    pub device: Device,
    pub graph_order: GraphOrder,
    /// The caller has ended the buffer, whose status no longer counts.
    pub is_closed: AtomicBool,
    /// The pre-multiplied sums, by their `ncclRedOp_t`.
    pub factors: Mutex<BTreeMap<c_int, (DType, Factor)>>,
    pub registrations: Mutex<BTreeMap<Handle, Registration>>,
}

fn build<B: Backend>(group: &Group, config: &Config, backend: B) -> Result<ElasticBuffer<B>> {
    let builder = ElasticBuffer::builder(group)
        .collectives(COLLECTIVES_BYTES)
        .messages(MESSAGES_BYTES)
        .timeout(config.timeout)
        .silence_limit(SILENCE_LIMIT)
        .stop_on_failure();
    // SAFETY: NCCL's callers keep a graph's memory and its communicator alive for every replay.
    let buffer = unsafe { builder.allow_capture() }.build(backend)?;
    buffer.set_stop_delay(config.stop_delay);
    Ok(buffer)
}

impl Rank {
    fn new(Comm { config, device, .. }: &Comm, group: Group) -> Result<Self> {
        let random = RandomState::new().hash_one(std::process::id());
        let id = BuildHasherDefault::<DefaultHasher>::default()
            .hash_one(group.all_gather(&random.to_le_bytes())?);
        let buffer = match device {
            Device::Gpu(cuda) => Buffer::Gpu(build(&group, config, cuda.clone())?),
            Device::Host { .. } => Buffer::Host(build(&group, config, Host::new())?),
        };
        let (is_closed, factors, registrations, graph_order) = Default::default();
        let device = device.clone();
        let mut rank = Self {
            buffer,
            group,
            id,
            num_sms: 0,
            device,
            graph_order,
            is_closed,
            factors,
            registrations,
        };
        let (num_sms, footprint, peers) =
            on_buffer!(rank, it => (it.num_sms(), it.footprint(), it.ranks()));
        rank.num_sms = num_sms.clamp(config.min_sms, config.max_sms);
        tracing::info!(
            name = config.name,
            rank.num_sms,
            footprint.device_bytes,
            routes = ?Vec::from_iter(peers.values().map(|peer| &peer.route)),
            "elastic-buffer has a communicator: rank {} of {}",
            rank.group.rank(),
            rank.group.num_ranks(),
        );
        Ok(rank)
    }

    /// Ends this rank's operations without stopping the CUDA context, and leaves the peers. Only
    /// those that wait for this rank fail.
    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
        on_buffer!(self, buffer => buffer.close());
    }

    /// Fails the communicator on all ranks, in place of a call that the peers may be waiting for.
    pub fn refuse(&self, error: &Error) {
        on_buffer!(self, buffer => buffer.refuse(&error.text));
    }
}

/// Programs often exit without destroying their communicators. The peers would take that for a
/// death, and fail the last operations, which this rank has done its part of.
fn close_all_at_exit() {
    static PROCESS: OnceLock<u32> = OnceLock::new();
    extern "C" fn close_all() {
        // In a forked child, one of the parent's threads may have held the lock.
        let is_parent = PROCESS.get() == Some(&std::process::id());
        let Some(table) = (if is_parent { TABLE.read().ok() } else { TABLE.try_read().ok() })
        else {
            return;
        };
        let comms = Vec::from_iter(table.values().cloned());
        drop(table);
        let ranks = comms.iter().filter_map(|comm| comm.rank.get()?.as_ref().ok());
        let _ = catch(|| {
            ranks.for_each(Rank::close);
            Ok(())
        });
    }
    PROCESS.get_or_init(|| {
        // SAFETY: the function does not unwind, and the library is never unloaded.
        unsafe { libc::atexit(close_all) };
        std::process::id()
    });
}
