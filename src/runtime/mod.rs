//! What all operations share: admitting a call, ordering it on its channel, launching and waiting.

mod admit;
mod channel;
mod history;
mod launch;
mod launch_log;
mod options;
pub(crate) mod tensor_checks;
mod wait;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use rustix_futex_sync::Mutex;

pub(crate) use self::history::CallHistory;
pub use self::history::{CallState, PastCall};
pub(crate) use self::launch_log::Launch;
pub(crate) use self::options::{CallOptions, CheckedCall, Factor};
use crate::base::{ErrorKind, Result};
use crate::device::Stream;
use crate::membership::Membership;
use crate::memory::{ChannelRole, EpochMemory, Layout, PerChannel};
use crate::transport::{Links, Proxy, ProxyState};

/// One epoch's machinery for launching kernels: its memory, its membership, its proxy, and the
/// order of calls on each channel. Every feature holds it, and it knows none of their operations.
///
/// [`start`](Self::start) makes one during set-up. Each call then goes through it in this order:
/// 1. [`admit`](Self::admit) or [`admit_or_skip`](Self::admit_or_skip) checks the buffer's state
///    and the call's options, and [`check_tensor`](Self::check_tensor) checks each tensor. A
///    collective passes a refusal on to its peers with [`or_fail`](Self::or_fail).
/// 2. [`take_ticket`](Self::take_ticket) gives the call its turn on its channel.
/// 3. [`launch`](Self::launch) queues its kernels, while the ticket's guard is held.
///
/// Afterwards [`pending`](Self::pending) counts the unfinished calls, [`drain`](Self::drain) waits
/// for them, and [`status`](Self::status) gives their error. An error of the epoch is final: a
/// recovery makes a new `Runtime`.
pub(crate) struct Runtime {
    // Dropped first, since its threads use the memory.
    pub proxy: Option<Proxy>,
    pub membership: Membership,
    pub memory: Arc<EpochMemory>,
    /// The SM budget of calls that give none.
    num_sms: usize,
    allow_capture: bool,
    channels: PerChannel<ChannelOrder>,
    call_history: Arc<CallHistory>,
    /// Held throughout a collective call that runs on the CPU, such as `alloc`, so that a rank
    /// makes one at a time.
    pub host_call: Mutex<()>,
    pub suspended: AtomicBool,
}

/// What keeps one channel's calls in the order issued.
struct ChannelOrder {
    role: ChannelRole,
    /// Held across a call's launches, so that turns follow stream order. It holds the stream handle
    /// of the last eager call.
    launch_lock: Mutex<usize>,
    /// How many eager calls have taken a ticket.
    turns: AtomicU64,
    /// How many async calls have not ended.
    async_calls: AtomicUsize,
}

impl Runtime {
    /// Starts the proxy, if there are `links`.
    pub fn start(
        memory: EpochMemory,
        membership: Membership,
        links: Option<(ProxyState, Links)>,
        (num_sms, allow_capture): (usize, bool),
        call_history: Arc<CallHistory>,
    ) -> Result<Self> {
        let memory = Arc::new(memory);
        let proxy = links.map(|(state, links)| Proxy::start(state, links, memory.clone()));
        let channels = PerChannel::new(memory.layout(), |channel| ChannelOrder {
            role: memory.layout().role(channel),
            launch_lock: Mutex::default(),
            turns: AtomicU64::default(),
            async_calls: AtomicUsize::default(),
        });
        Ok(Self {
            proxy: proxy.transpose().map_err(|error| membership.fail(error))?,
            host_call: Mutex::default(),
            suspended: AtomicBool::new(false),
            membership,
            memory,
            num_sms,
            allow_capture,
            channels,
            call_history,
        })
    }

    pub fn layout(&self) -> &Layout {
        self.memory.layout()
    }

    pub fn rank(&self) -> usize {
        self.memory.rank
    }

    pub fn num_ranks(&self) -> usize {
        self.memory.ranks.len()
    }

    /// Fails if the epoch has ended or the buffer is suspended.
    pub fn check_usable(&self) -> Result<()> {
        self.membership.check()?;
        if self.suspended.load(Relaxed) { Err(ErrorKind::Suspended.into()) } else { Ok(()) }
    }

    /// The epoch's error, or else `Suspended`, or else the error of a receive of the wrong size.
    pub fn status(&self) -> Result<()> {
        self.check_usable()?;
        self.check_receives()
    }

    /// Like `status`, but being suspended is no error.
    pub fn status_ignoring_suspend(&self) -> Result<()> {
        self.membership.check()?;
        self.check_receives()
    }

    pub fn synchronize(&self, stream: Stream<'_>) -> Result<()> {
        tensor_checks::await_stream(&*self.memory.device, stream)?;
        self.status()
    }

    pub fn refuse_capture(&self, stream: Stream<'_>, what: &str) -> Result<()> {
        tensor_checks::refuse_capture(&*self.memory.device, stream, what)
    }

    /// Ends the epoch on all ranks if `outcome` is an error. A collective call needs this when it
    /// is refused, since the peers are waiting for this rank's part.
    pub fn or_fail<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| match error.kind() {
            ErrorKind::Suspended => error.on(self.rank()), // the peers are suspended too
            _ => self.membership.fail(error),
        })
    }

    fn check_receives(&self) -> Result<()> {
        self.layout()
            .linked_queues()
            .try_for_each(|queue| self.check_receive(queue.recv, queue.peer))
    }
}
