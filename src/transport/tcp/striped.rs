//! The sending end of a link with data streams, and the threads that serve those.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::JoinHandle;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix_futex_sync::Mutex;

use super::send::TcpSender;
use crate::base::{ErrorContext, Result};
use crate::transport::frame::{Frame, Header, Kind, NO_SIGNAL, Payload};
use crate::transport::link::LinkSender;

/// The largest stripe. On an idle link a smaller payload takes the main stream, and wakes no thread.
const STRIPE_BYTES: u64 = 128 << 10;
/// The smallest payload that takes a data stream when the link is busy.
const MIN_STRIPE_BYTES: u64 = 16 << 10;
/// How long a thread waits for a full socket before it looks for new frames.
const POLL_PERIOD: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000 };

/// What the threads tell a link.
#[derive(Default)]
struct Report {
    /// How many of its stripes they have sent.
    num_sent: AtomicU64,
    error: OnceLock<String>,
}

struct Shared {
    /// Indexed by peer.
    reports: Vec<Report>,
    stops: AtomicBool,
}

/// A thread for each data stream, which sends on that stream of every link. They end on `stop`, or
/// when the last link is dropped.
pub(super) struct DataSenders {
    shared: Arc<Shared>,
    /// `None` only wakes the thread.
    queues: Vec<mpsc::Sender<Option<Frame>>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl DataSenders {
    /// `streams` has, for each thread, each link's peer and sender.
    pub fn start(streams: Vec<Vec<(usize, TcpSender)>>, num_ranks: usize) -> Result<Arc<Self>> {
        let reports = (0..num_ranks).map(|_| Report::default()).collect();
        let shared = Arc::new(Shared { reports, stops: false.into() });
        let mut this = Self { shared, queues: Vec::new(), threads: Mutex::default() };
        for senders in streams {
            let ((queue, frames), shared) = (mpsc::channel(), this.shared.clone());
            let thread = std::thread::Builder::new().name("ebuf-tcp-send".into());
            let thread = thread.spawn(move || serve(senders, &frames, &shared));
            this.threads.get_mut().push(thread.context("start a proxy thread")?);
            this.queues.push(queue);
        }
        Ok(Arc::new(this))
    }

    /// After this, nothing reads staging.
    fn stop(&self) {
        self.shared.stops.store(true, Relaxed);
        self.queues.iter().for_each(|queue| drop(queue.send(None)));
        self.threads.lock().drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Drop for DataSenders {
    fn drop(&mut self) {
        self.stop();
    }
}

fn serve(
    mut senders: Vec<(usize, TcpSender)>,
    frames: &mpsc::Receiver<Option<Frame>>,
    shared: &Shared,
) {
    // For each link, the stripes that are not yet reported as sent.
    let mut unreported = vec![0; shared.reports.len()];
    while !shared.stops.load(Relaxed) {
        let is_idle = senders.iter().all(|(_, sender)| sender.backlog() == 0);
        let first = if is_idle { frames.recv().ok() } else { None };
        for frame in first.into_iter().chain(frames.try_iter()).flatten() {
            if let Some((peer, sender)) =
                senders.iter_mut().find(|it| it.0 == usize::from(frame.header.target))
            {
                unreported[*peer] += 1;
                sender.push(frame);
            }
        }
        let mut moved = false;
        senders.retain_mut(|(peer, sender)| {
            let (report, outcome) = (&shared.reports[*peer], sender.progress());
            let num_sent = unreported[*peer] - sender.backlog().min(unreported[*peer]);
            unreported[*peer] -= num_sent;
            report.num_sent.fetch_add(num_sent as u64, Relaxed);
            moved |= outcome == Ok(true);
            outcome.map_err(|cause| report.error.set(cause)).is_ok()
        });
        let full = senders.iter().filter(|(_, sender)| !moved && sender.backlog() > 0);
        let mut full = Vec::from_iter(full.map(|(_, it)| PollFd::new(&*it.socket, PollFlags::OUT)));
        if !full.is_empty() {
            let _ = rustix::event::poll(&mut full, Some(&POLL_PERIOD));
        }
    }
}

pub(super) struct StripedSender {
    peer: usize,
    main: TcpSender,
    data: Arc<DataSenders>,
    /// Stripes go to the data streams in turn. These count those that were queued, those that the
    /// main stream has been told to wait for, and those known to be sent.
    num_queued: u64,
    num_awaited: u64,
    num_sent: u64,
}

impl StripedSender {
    pub fn new(peer: usize, main: TcpSender, data: Arc<DataSenders>) -> Self {
        Self { peer, main, data, num_queued: 0, num_awaited: 0, num_sent: 0 }
    }

    fn push_in_order(&mut self, frame: Frame) {
        let count = self.data.queues.len() as u64;
        for stripe in self.num_awaited.max(self.num_queued.saturating_sub(count))..self.num_queued {
            let (region, value) = ((stripe % count) as u8, stripe / count + 1);
            let header = Header::control(Kind::Await, frame.header.source.into(), self.peer);
            self.main.push(Frame::empty(Header { region, value, ..header }));
        }
        self.num_awaited = self.num_queued;
        self.main.push(frame);
    }
}

impl LinkSender for StripedSender {
    fn push(&mut self, frame: Frame) {
        let whole = frame.header;
        let least = if self.backlog() > 0 { MIN_STRIPE_BYTES } else { STRIPE_BYTES };
        let is_large = whole.bytes >= least && usize::from(whole.target) == self.peer;
        let (&Payload::Staged(address), true) = (&frame.payload, is_large) else {
            return self.push_in_order(frame);
        };
        for start in (0..whole.bytes).step_by(STRIPE_BYTES as usize) {
            let (offset, bytes) = (whole.offset + start, STRIPE_BYTES.min(whole.bytes - start));
            let header = Header { offset, bytes, signal: NO_SIGNAL, ..whole };
            let queue = &self.data.queues[self.num_queued as usize % self.data.queues.len()];
            // The threads end only after the last `progress`.
            let _ = queue.send(Some(Frame { header, payload: Payload::Staged(address + start) }));
            self.num_queued += 1;
        }
        if whole.signal != NO_SIGNAL {
            self.push_in_order(Frame::empty(Header { bytes: 0, ..whole }));
        }
    }

    fn progress(&mut self) -> Result<bool, String> {
        let report = &self.data.shared.reports[self.peer];
        report.error.get().cloned().map_or(Ok(()), Err)?;
        let before = std::mem::replace(&mut self.num_sent, report.num_sent.load(Relaxed));
        Ok(self.main.progress()? | (self.num_sent != before))
    }

    fn backlog(&self) -> usize {
        self.main.backlog() + (self.num_queued - self.num_sent) as usize
    }

    fn is_reading(&mut self) -> bool {
        self.data.stop();
        false
    }
}
