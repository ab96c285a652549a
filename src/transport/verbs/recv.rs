//! The receiving ends of a rank's verbs links.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use cxx::UniquePtr;

use super::ffi::{Completion, Event, EventKind, Opcode, QueuePair, WorkRequest};
use super::loopback::Loopback;
use super::nic::{Nic, RegisteredRegion};
use super::queue_pair::{Credits, Rail};
use super::{NEEDS_FLUSH, RECV_SLOTS, SEND_SLOTS, SLOT_BYTES, ffi};
use crate::transport::frame::Decoder;
use crate::transport::link::LinkReceiver;
use crate::transport::proxy::FrameHandler;

/// Reading a NIC's events is a system call, so a busy receiver does it once in this many rounds.
const EVENT_PERIOD: u32 = 1024;

/// The receive slots of one link, and the decoder of its messages.
pub(super) struct RecvQueue {
    qp: Arc<UniquePtr<QueuePair>>,
    nic: Arc<Nic>,
    /// Kept registered, since the peer may write for as long as the queue pair lasts.
    _data: Option<Arc<RegisteredRegion>>,
    /// The address of the first slot.
    slots: u64,
    decoder: Decoder,
    credits: Arc<Credits>,
}

impl RecvQueue {
    pub fn new(peer: usize, rail: &Rail, slots: u64, credits: Arc<Credits>) -> Self {
        let (qp, nic) = (rail.qp.clone(), rail.nic.clone());
        Self { qp, nic, _data: rail.data.clone(), slots, decoder: Decoder::new(peer), credits }
    }

    fn address(&self, id: u64) -> u64 {
        self.slots + id % RECV_SLOTS as u64 * SLOT_BYTES as u64
    }

    /// Posts a receive for a slot. `id` is the peer's rank times `RECV_SLOTS`, plus the slot's
    /// index.
    fn post_recv(&self, id: u64) -> Result<(), String> {
        let request = WorkRequest {
            id,
            opcode: Opcode::Send,
            address: self.address(id),
            bytes: SLOT_BYTES as u32,
            local_key: self.nic.messages.mr.local_key(),
            remote_address: 0,
            remote_key: 0,
            immediate: 0,
        };
        // SAFETY: the slot is read only between its completion and the next time it is posted.
        unsafe { self.qp.post_recv(&request) }.map_err(|error| format!("cannot {error}"))
    }

    /// Decodes a message and posts its slot again. Says whether the link's sender has new work.
    fn receive(
        &mut self,
        message: &Completion,
        handler: &mut FrameHandler,
    ) -> Result<bool, String> {
        if message.status != 0 {
            return Err(ffi::describe_status(message.status));
        }
        let start = std::ptr::with_exposed_provenance(self.address(message.id) as usize);
        // SAFETY: `nic` keeps the slot mapped, and the NIC has finished writing it.
        let bytes =
            unsafe { std::slice::from_raw_parts(start, SLOT_BYTES.min(message.bytes as usize)) };
        self.decoder.feed(bytes, handler).map_err(|bad| bad.to_string())?;
        self.post_recv(message.id)?;
        // Both follow the posted receive, and pair with the acquires in `VerbsSender`.
        self.credits.owed.fetch_add((message.bytes > 0).into(), Release);
        let returned = message.immediate & !NEEDS_FLUSH;
        self.credits.returned.fetch_add(returned.into(), Release);
        Ok(self.credits.are_due() || returned as usize >= SEND_SLOTS / 2)
    }
}

pub(super) struct VerbsReceiver {
    /// Indexed by peer. `None` where there is no link, or it has failed.
    queues: Vec<Option<RecvQueue>>,
    nics: Vec<Arc<Nic>>,
    /// With GPUDirect, one for each NIC that writes payloads.
    loopbacks: Vec<Loopback>,
    rounds: u32,
}

impl VerbsReceiver {
    pub fn new(nics: Vec<Arc<Nic>>, loopbacks: Vec<Loopback>, num_ranks: usize) -> Self {
        Self { queues: (0..num_ranks).map(|_| None).collect(), nics, loopbacks, rounds: 0 }
    }

    pub fn add(&mut self, peer: usize, queue: RecvQueue) -> Result<(), String> {
        let queue = self.queues[peer].insert(queue);
        (peer * RECV_SLOTS..(peer + 1) * RECV_SLOTS).try_for_each(|id| queue.post_recv(id as u64))
    }
}

/// Records which ports are down. An error means that the whole NIC has failed.
fn read_events(nic: &Nic) -> Result<(), String> {
    let mut event = Event { kind: EventKind::Other, port: 0 };
    while nic.context.next_event(&mut event) {
        let port = 1 << (event.port % 64);
        match event.kind {
            EventKind::PortDown => drop(nic.down.fetch_or(port, Relaxed)),
            EventKind::PortUp => drop(nic.down.fetch_and(!port, Relaxed)),
            EventKind::Fatal => return Err(format!("{} has failed", nic.device)),
            _ => {}
        }
    }
    Ok(())
}

impl LinkReceiver for VerbsReceiver {
    fn poll(&mut self, handler: &mut FrameHandler) -> bool {
        let (mut moved, mut messages) = (false, [Completion::default(); 32]);
        self.rounds = self.rounds.wrapping_add(1);
        for nic in &self.nics {
            let events =
                if self.rounds.is_multiple_of(EVENT_PERIOD) { read_events(nic) } else { Ok(()) };
            let polled = events.and_then(|()| {
                let count = nic.context.poll_recv_cq(&mut messages).map_err(|it| it.to_string())?;
                if messages[..count].iter().any(|message| message.immediate & NEEDS_FLUSH != 0) {
                    let mut ours = self.loopbacks.iter().filter(|it| Arc::ptr_eq(it.nic(), nic));
                    ours.try_for_each(Loopback::flush)?;
                }
                Ok(count)
            });
            let count = polled.unwrap_or_else(|cause| {
                for (peer, queue) in self.queues.iter_mut().enumerate() {
                    if queue.take_if(|queue| Arc::ptr_eq(&queue.nic, nic)).is_some() {
                        handler.state.fail_link(peer, &cause);
                    }
                }
                0
            });
            for message in &messages[..count] {
                let peer = message.id as usize / RECV_SLOTS;
                match self.queues[peer].as_mut().map(|queue| queue.receive(message, handler)) {
                    Some(Ok(true)) => handler.state.request_progress(peer),
                    Some(Err(cause)) => {
                        self.queues[peer] = None;
                        handler.state.fail_link(peer, cause);
                    }
                    _ => {}
                }
            }
            moved |= count > 0;
        }
        moved
    }

    fn arm(&mut self) {
        // A NIC that cannot be armed has failed, which its events show in the next round.
        self.nics.iter().for_each(|nic| drop(nic.context.arm()));
        self.rounds = EVENT_PERIOD - 1;
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let numbers =
            self.nics.iter().flat_map(|nic| [nic.context.completion_fd(), nic.context.async_fd()]);
        // SAFETY: the descriptors stay open for as long as `nics` holds their NICs.
        numbers.map(|number| unsafe { BorrowedFd::borrow_raw(number) }).collect()
    }
}
