//! A proxy without a buffer, for tests and for the benchmark of its queue.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::{Duration, Instant};

use super::frame::Frame;
use super::link::{LinkSender, Links};
use super::proxy::{PeerRoute, Proxy, ProxyState};
use crate::base::{Error, Result};
use crate::device::SharedMemory;
use crate::memory::{Layout, Parts, Span, StatusPage};
use crate::protocol::abi;
use crate::protocol::abi::Command;

pub(super) const QUEUE_DEPTH: usize = 4096;
pub(super) const PART_BYTES: usize = 256 << 10;

/// The state of a proxy to which every other rank is a neighbour, with a part of each region.
pub(super) fn proxy_state(
    rank: usize,
    num_ranks: usize,
    on_error: impl Fn(Error) + Send + Sync + 'static,
) -> Result<ProxyState> {
    let first = Layout::command_offset(QUEUE_DEPTH);
    let segment = Arc::new(SharedMemory::create(first + num_ranks * 12 * PART_BYTES)?.0);
    let route = |peer: usize| {
        let spans = |side: usize| {
            let offset = |region: usize| first + (12 * peer + 6 * side + region) * PART_BYTES;
            std::array::from_fn(|region| Span {
                address: segment.address() + offset(region) as u64,
                bytes: PART_BYTES,
            })
        };
        let parts =
            (peer != rank).then(|| Parts { inbox: spans(0), staging: spans(1), gpudirect: false });
        PeerRoute {
            last_hop: parts.map(|_| peer),
            parts,
            hop: peer,
            forward_hop: peer,
            relays: Vec::new(),
            name: "test".into(),
            waker: None,
        }
    };
    Ok(ProxyState {
        rank,
        peer_routes: (0..num_ranks).map(route).collect(),
        relays: Vec::new(),
        status: StatusPage(Arc::new(SharedMemory::create(size_of::<abi::Status>())?.0)),
        readers: Vec::new(),
        segment,
        queue_depth: QUEUE_DEPTH,
        spin_time: Duration::from_micros(100),
        max_backoff: Duration::from_millis(4),
        on_error: Box::new(on_error),
        shared: super::Shared::new(num_ranks),
    })
}

/// Queues command number `position` as a kernel would: data for the pipeline region, and a signal.
pub(super) fn enqueue(
    segment: &SharedMemory,
    position: u64,
    peer: usize,
    data: std::ops::Range<u64>,
) {
    let queue: &abi::ProxyQueue = segment.atomic(0);
    while queue.tail.load(Acquire) + QUEUE_DEPTH as u64 <= position {
        std::thread::yield_now();
    }
    let command: &Command = segment.atomic(Layout::command_offset(position as usize % QUEUE_DEPTH));
    command.peer.store(peer as u32, Relaxed);
    command.region.store(abi::PIPELINE as u32, Relaxed);
    command.offset.store(data.start, Relaxed);
    command.bytes.store(data.end - data.start, Relaxed);
    command.signal.store(0, Relaxed);
    command.value.store(position + 1, Relaxed);
    command.number.store(position + 1, SeqCst);
    queue.doorbell.ring();
}

/// A link that discards its frames.
struct Null;

impl LinkSender for Null {
    fn push(&mut self, frame: Frame) {
        std::hint::black_box(frame);
    }

    fn progress(&mut self) -> Result<bool, String> {
        Ok(false)
    }

    fn backlog(&self) -> usize {
        0
    }
}

/// How long the proxy takes to handle `count` commands for seven peers, whose links discard them.
pub fn time_null_transport(count: u64) -> Result<Duration> {
    let mut state = proxy_state(7, 8, drop)?;
    state.peer_routes.iter_mut().for_each(|route| route.last_hop = None);
    let senders = (0..8).map(|_| Some(Box::new(Null) as Box<dyn LinkSender>)).collect();
    let segment = state.segment.clone();
    let proxy = Proxy::start(state, Links { senders, ..Default::default() }, Arc::new(()))?;
    let start = Instant::now();
    (0..count).for_each(|position| enqueue(&segment, position, position as usize % 7, 0..4096));
    drop(proxy);
    Ok(start.elapsed())
}
