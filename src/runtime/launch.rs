//! A buffer in one epoch, whatever its back end: what all operations share.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, RwLock};
use std::time::{Duration, Instant};

use super::history::CallHistory;
use super::launch_log::Launch;
use super::tensor_checks;
use crate::base::{Deadline, Error, ErrorKind, Result, lock, now_ns, thread_id};
use crate::coll::{Algorithm, LinkKind, Reduction};
use crate::device::{Grid, Kernel, OwnedStream, RawTensor, Stream, TensorRef};
use crate::membership::Membership;
use crate::memory::{EpochMemory, Hosts, Piece, Slots};
use crate::message::{MessageBoundaries, make_streams};
use crate::profiling::{Purpose, purposes};
use crate::protocol::abi::{ChannelTicket, NONE, Plain, Progress};
use crate::transport::{Links, Proxy, ProxyState};

/// A wait on the host spins for this long, and then naps for ever longer, up to the next.
const EAGER: Duration = Duration::from_micros(500);
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// One handle, which means another stream on each thread.
const PER_THREAD_STREAM: usize = 2;

/// What a [`Call`](crate::Call) holds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CallOptions<'a> {
    pub stream: Stream<'a>,
    pub num_sms: Option<usize>,
    pub algorithm: Algorithm,
    pub no_deadline: bool,
    pub shape: Option<&'a [usize]>,
    /// The call is part of a dictionary, which has waited for those before it.
    pub async_call: bool,
}

impl<'a> CallOptions<'a> {
    pub fn on(stream: Stream<'a>) -> Self {
        Self {
            stream,
            num_sms: None,
            algorithm: Algorithm::Auto,
            no_deadline: false,
            shape: None,
            async_call: false,
        }
    }
}

pub(crate) struct PlanInputs {
    pub num_sms: usize,
    /// The least of the ranks' default budgets, which all know.
    pub typical_sms: usize,
    pub allow_capture: bool,
    pub link: LinkKind,
    pub reduction: Reduction,
    /// Those that calls are planned for, if they are to go by host.
    pub hosts: Option<Hosts>,
}

/// A call whose stream and budget have been checked.
#[derive(Clone, Copy)]
pub(crate) struct CheckedCall<'a> {
    pub stream: Stream<'a>,
    pub num_sms: usize,
    pub capturing: bool,
    pub async_call: bool,
    /// The buffer has failed, so the call is launched only to poison its outputs.
    pub skipped: bool,
    pub name: &'static str,
    /// Tells this call from all others on the buffer.
    pub token: u64,
    /// When it began, if a profiler wants to know.
    pub began: Option<u64>,
}

/// The host's side of a channel.
#[derive(Default)]
pub(crate) struct ChannelHandle {
    /// Held across a call's launches, so that turns follow stream order. It keeps the stream
    /// of the last eager call.
    launching: Mutex<usize>,
    /// The eager calls so far.
    turns: AtomicU64,
    /// The caller is working in this named slot.
    pub held: AtomicBool,
    /// Non-blocking calls that have not ended.
    pub async_calls: AtomicUsize,
    /// Dictionaries whose first bytes have passed.
    pub posted: AtomicU64,
    /// Held while a dictionary passes. It has the bytes of the staging that are in use.
    pub staged: Mutex<usize>,
    pub boundaries: Mutex<MessageBoundaries>,
}

pub(crate) struct Runtime {
    // Dropped first, since its threads use the memory.
    pub proxy: Option<Proxy>,
    pub membership: Membership,
    pub memory: Arc<EpochMemory>,
    pub tuning: PlanInputs,
    pub channels: Vec<ChannelHandle>,
    pub worker_streams: Vec<Option<OwnedStream>>,
    purposes: Vec<Purpose>,
    call_history: Arc<CallHistory>,
    /// Pipeline calls hold this to read, and `pp_set_config` to write.
    pub slots: RwLock<Slots>,
    /// How often they have been divided anew.
    pub revision: AtomicU64,
    /// Keeps the collective calls on the host one after another.
    pub host_call: Mutex<()>,
    pub suspended: AtomicBool,
    /// What each rank has given back.
    pub released: Mutex<Vec<Vec<Piece>>>,
}

impl Runtime {
    pub fn start(
        memory: EpochMemory,
        membership: Membership,
        links: Option<(ProxyState, Links)>,
        tuning: PlanInputs,
        (revision, slots): (u64, Slots),
        call_history: Arc<CallHistory>,
    ) -> Result<Self> {
        let memory = Arc::new(memory);
        let proxy = links.map(|(board, links)| Proxy::start(board, links, memory.clone()));
        Ok(Self {
            proxy: proxy.transpose().map_err(|error| membership.fail(error))?,
            channels: (0..memory.layout().num_channels())
                .map(|_| ChannelHandle::default())
                .collect(),
            worker_streams: make_streams(&memory).map_err(|error| membership.fail(error))?,
            slots: RwLock::new(slots),
            revision: revision.into(),
            host_call: Mutex::default(),
            suspended: AtomicBool::new(false),
            released: Mutex::default(),
            purposes: purposes(memory.layout()),
            call_history,
            membership,
            memory,
            tuning,
        })
    }

    pub fn rank(&self) -> usize {
        self.memory.rank
    }

    pub fn num_ranks(&self) -> usize {
        self.memory.ranks.len()
    }

    pub fn progress(&self, channel: usize) -> &Progress {
        self.memory.persistent.progress.channel(channel)
    }

    /// The eager calls on a channel so far.
    pub fn turns(&self, channel: usize) -> u64 {
        self.channels[channel].turns.load(Relaxed)
    }

    /// Checks a call that has no outputs to poison.
    pub fn admit<'a>(
        &self,
        name: &'static str,
        options: &CallOptions<'a>,
    ) -> Result<CheckedCall<'a>> {
        self.check_awake()?;
        self.check_options(name, options)
    }

    /// Checks a call with outputs. On a failed buffer it goes on as `skipped`, and its launch gives
    /// the buffer's error.
    pub fn admit_or_skip<'a>(
        &self,
        name: &'static str,
        options: &CallOptions<'a>,
    ) -> Result<CheckedCall<'a>> {
        let Err(error) = self.check_awake() else { return self.check_options(name, options) };
        // A suspended buffer's tensors may have no memory, and a dictionary's are not handed out.
        if self.suspended.load(Relaxed) || options.async_call {
            return Err(error);
        }
        let call = self.check_options(name, options).ok().filter(|call| !call.capturing);
        call.map(|call| CheckedCall { skipped: true, began: None, ..call }).ok_or(error)
    }

    fn check_options<'a>(
        &self,
        name: &'static str,
        options: &CallOptions<'a>,
    ) -> Result<CheckedCall<'a>> {
        let began = self.call_history.log.is_on().then(now_ns);
        let num_sms = options.num_sms.unwrap_or(self.tuning.num_sms);
        if num_sms == 0 {
            return Err(Error::invalid("num_sms must be at least 1"));
        }
        let capturing = self.memory.device.is_capturing(options.stream)?;
        if capturing && !self.tuning.allow_capture {
            return Err(ErrorKind::CaptureNotAllowed.into());
        }
        let token = self.call_history.next_token();
        Ok(CheckedCall {
            stream: options.stream,
            num_sms,
            capturing,
            async_call: options.async_call,
            skipped: false,
            name,
            token,
            began,
        })
    }

    pub fn check_awake(&self) -> Result<()> {
        self.membership.check()?;
        if self.suspended.load(Relaxed) { Err(ErrorKind::Suspended.into()) } else { Ok(()) }
    }

    pub fn check_tensor(&self, tensor: &TensorRef<'_>, capturing: bool) -> Result<RawTensor> {
        if let Some(is_used_elsewhere) = tensor.owner
            && !std::ptr::eq(is_used_elsewhere, &self.memory.persistent.is_used_elsewhere)
        {
            is_used_elsewhere.store(true, Relaxed); // whatever orders the tensor's drop after this call orders this
        }
        tensor_checks::check(&*self.memory.device, tensor, capturing)
    }

    /// Gives a call its place on a channel. Launch its kernels before dropping the guard.
    pub fn take_ticket(
        &self,
        index: usize,
        call: CheckedCall<'_>,
    ) -> (ChannelTicket, MutexGuard<'_, usize>) {
        if !call.capturing && !call.async_call && !call.skipped {
            self.await_async_calls(index);
        }
        let channel = &self.channels[index];
        let launching = lock(&channel.launching);
        let ticket = ChannelTicket {
            channel: self.memory.persistent.channel_address(index),
            progress: self.memory.persistent.progress_address(index),
            turn: match call {
                CheckedCall { skipped: true, .. } => NONE,
                CheckedCall { capturing: true, .. } => 0,
                _ => channel.turns.fetch_add(1, Relaxed) + 1,
            },
            token: call.token,
            index: index as u64,
        };
        if !call.skipped {
            let epoch = self.membership.view().epoch;
            self.call_history.note(call.name, self.purposes[index], epoch, &ticket);
        }
        (ticket, launching)
    }

    /// Whether a call that has its claim may start before an earlier one on another stream has
    /// ended. It must not hold many SMs meanwhile. `last_stream` is from the claim's guard.
    pub fn may_await_turn(
        &self,
        channel: usize,
        call: CheckedCall<'_>,
        last_stream: &mut usize,
    ) -> bool {
        if call.capturing || call.skipped {
            return false;
        }
        let handle = call.stream.handle;
        let in_order =
            std::mem::replace(last_stream, handle) == handle && handle != PER_THREAD_STREAM;
        !in_order && self.pending(channel) > 1
    }

    /// A failure to launch ends the epoch, since the call has taken its turn.
    ///
    /// # Safety
    /// `args` is the kernel's argument struct, and its tensors have been checked and are on loan.
    pub unsafe fn launch(
        &self,
        kernel: Kernel,
        args: &impl Plain,
        teams: usize,
        call: CheckedCall<'_>,
    ) -> Result<()> {
        let grid = Grid { teams, num_sms: call.num_sms };
        let launching = call.began.map(|_| now_ns());
        self.proxy.iter().for_each(Proxy::wake);
        let (device, args) = (&self.memory.device, args.as_bytes());
        // SAFETY: the caller's contract; all other addresses are the buffer's own.
        let outcome = unsafe {
            // Only these callers have not promised that no capture begins meanwhile.
            match !self.tuning.allow_capture && call.stream.cudarc.is_some() {
                true => device.launch_uncaptured(kernel, args, grid, call.stream),
                false => device.launch(kernel, args, grid, call.stream),
            }
        };
        if let Some((began, launching)) = call.began.zip(launching) {
            let CheckedCall { name, token, capturing, stream, .. } = call;
            self.call_history.log.push(Launch {
                span: launching..now_ns(),
                thread: thread_id(),
                stream: if capturing { None } else { self.memory.device.stream_id(stream) },
                name,
                token,
                call_began: began,
            });
        }
        outcome.map_err(|error| self.membership.fail(error))?;
        // On the host the kernel has run by now.
        self.membership.check()
    }

    /// How many of a channel's eager calls are queued or running.
    pub fn pending(&self, channel: usize) -> u64 {
        let done = self.progress(channel).turn.load(Acquire); // pairs with the kernels' `leave`
        self.turns(channel).saturating_sub(done)
    }

    /// The last turn that has run, short of a receive of the wrong size and those skipped behind
    /// it.
    pub fn effective_turn(&self, channel: usize) -> u64 {
        let progress = self.progress(channel);
        // Pairs with the kernels' `leave`, which comes after a halt.
        let done = progress.turn.load(Acquire);
        progress.halted.load(Relaxed).checked_sub(1).unwrap_or(done)
    }

    /// Waits for the eager calls made so far, on all streams, while they keep completing.
    pub fn drain(&self, call: &str, patience: Duration) -> Result<()> {
        (0..self.channels.len()).try_for_each(|channel| self.drain_channel(channel, call, patience))
    }

    pub fn drain_channel(&self, channel: usize, call: &str, patience: Duration) -> Result<()> {
        let (goal, mut seen, mut deadline) = (self.turns(channel), 0, Deadline::after(patience));
        loop {
            self.membership.check()?;
            match self.progress(channel).turn.load(Acquire) {
                done if done >= goal => return Ok(()),
                done if done > seen => (seen, deadline) = (done, Deadline::after(patience)),
                _ if deadline.remaining().is_some() => {
                    std::thread::sleep(Duration::from_micros(50))
                }
                _ => return Err(self.still_busy(call, patience)),
            }
        }
    }

    /// Waits until no eager call can be using memory whose tensor has been dropped, on this buffer
    /// or on one that borrowed it.
    pub fn await_users(&self, call: &str) -> Result<()> {
        let patience = self.membership.status.timeout();
        self.drain(call, patience)?;
        if self.memory.persistent.is_used_elsewhere.load(Relaxed)
            && !self.memory.device.quiesce(patience)?
        {
            return Err(self.still_busy(call, patience));
        }
        Ok(())
    }

    /// Waits until `ready(slowly)`, or the buffer fails. It is for work that has its own deadline.
    pub fn poll(&self, mut ready: impl FnMut(bool) -> Result<bool>) -> Result<()> {
        let since = Instant::now();
        loop {
            let waited = since.elapsed();
            if ready(waited > EAGER)? {
                return Ok(());
            }
            self.membership.check()?;
            if waited > EAGER {
                std::thread::sleep(LONGEST_NAP.min(waited / 16));
            } else if waited > EAGER / 16 {
                std::thread::yield_now();
            } else {
                (0..8).for_each(|_| std::hint::spin_loop());
            }
        }
    }

    pub fn still_busy(&self, call: &str, waited: Duration) -> Error {
        ErrorKind::Unresponsive { call: call.into(), peer: self.rank(), waited }.into()
    }

    /// The buffer's error, or else that of a receive of the wrong size.
    pub fn status(&self) -> Result<()> {
        self.check_awake()?;
        self.check_receives()
    }

    /// The same, for a buffer that may as well end suspended.
    pub fn last_status(&self) -> Result<()> {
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
}
