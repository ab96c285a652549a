//! What both ends of a verbs link use: its rails, and the credits for its messages.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use cxx::UniquePtr;

use super::ffi::{Completion, Opcode, QueuePair, WorkRequest};
use super::nic::{Nic, RegisteredRegion};
use super::ports::Port;
use super::{SEND_QUEUE_DEPTH, SEND_SLOTS, ffi};

/// How long a rail whose port is down may complete nothing. Its NIC may report nothing at all.
const PORT_DOWN_TIMEOUT: Duration = Duration::from_secs(2);

/// The flow control of a link's messages. The receive thread adds to these counts, and the send
/// thread acts on them.
#[derive(Default)]
pub(super) struct Credits {
    /// How many of this rank's messages the peer has read.
    pub returned: AtomicU64,
    /// How many of the peer's messages this rank has read, and not yet credited.
    pub owed: AtomicU32,
}

impl Credits {
    pub fn are_due(&self) -> bool {
        self.owed.load(Relaxed) as usize >= SEND_SLOTS / 2
    }
}

/// Where a rail's RDMA reads and writes go.
pub(super) struct Target {
    /// The local address that receives the byte of a read.
    pub scratch: u64,
    /// The key to the peer's inboxes.
    pub remote_key: u32,
}

/// One connected queue pair of a link, and its work requests.
///
/// `issue` adds a request to a batch, `post` hands the batch to the NIC, and `poll` collects
/// completions.
pub(super) struct Rail {
    pub qp: Arc<UniquePtr<QueuePair>>,
    pub nic: Arc<Nic>,
    port: Port,
    pub data: Option<Arc<RegisteredRegion>>,
    pub target: Target,
    /// The last request issued, counting from 1. The latest are in `batch`, and not yet posted.
    pub issued: u64,
    pub completed: u64,
    batch: Vec<WorkRequest>,
    /// The bytes of each request in flight. `inflight_bytes` is their sum.
    sizes: VecDeque<u32>,
    pub inflight_bytes: u64,
    /// The remote address of the last byte written, if no read has followed yet.
    pub unconfirmed: Option<u64>,
    last_progress: Instant,
    /// How long it may complete nothing.
    timeout: Duration,
}

impl Rail {
    pub fn new(
        qp: Arc<UniquePtr<QueuePair>>,
        nic: Arc<Nic>,
        port: Port,
        data: Option<Arc<RegisteredRegion>>,
        target: Target,
        timeout: Duration,
    ) -> Self {
        Self {
            qp,
            nic,
            port,
            data,
            target,
            issued: 0,
            completed: 0,
            batch: Vec::new(),
            sizes: VecDeque::new(),
            inflight_bytes: 0,
            unconfirmed: None,
            last_progress: Instant::now(),
            timeout,
        }
    }

    pub fn free_requests(&self) -> u64 {
        SEND_QUEUE_DEPTH as u64 - (self.issued - self.completed)
    }

    /// Returns the request's number.
    pub fn issue(
        &mut self,
        opcode: Opcode,
        (address, bytes): (u64, u32),
        local_key: u32,
        remote_address: u64,
        immediate: u32,
    ) -> u64 {
        if self.issued == self.completed {
            self.last_progress = Instant::now();
        }
        self.issued += 1;
        self.sizes.push_back(bytes);
        self.inflight_bytes += u64::from(bytes);
        let (id, remote_key) = (self.issued, self.target.remote_key);
        self.batch.push(WorkRequest {
            id,
            opcode,
            address,
            bytes,
            local_key,
            remote_address,
            remote_key,
            immediate,
        });
        id
    }

    pub fn post(&mut self) -> Result<bool, String> {
        if self.batch.is_empty() {
            return Ok(false);
        }
        // SAFETY: staging stays as it is until the peer answers, a message's slot until its request
        // completes, and nothing but NICs touches the scratch bytes.
        unsafe { self.qp.post_send(&self.batch) }.map_err(|error| format!("cannot {error}"))?;
        self.batch.clear();
        Ok(true)
    }

    /// Says whether anything completed. An error ends the link.
    pub fn poll(&mut self) -> Result<bool, String> {
        if self.issued == self.completed {
            return Ok(false);
        }
        let mut done = [Completion::default(); 16];
        let count = self.qp.poll_send_cq(&mut done).map_err(|error| error.to_string())?;
        for completion in &done[..count] {
            if completion.status != 0 {
                return Err(format!("{}: {}", self.port, ffi::describe_status(completion.status)));
            }
            let sizes = self.sizes.drain(..(completion.id - self.completed) as usize);
            self.inflight_bytes -= sizes.map(u64::from).sum::<u64>();
            (self.completed, self.last_progress) = (completion.id, Instant::now());
        }
        let is_down = self.nic.down.load(Relaxed) >> (self.port.number % 64) & 1 == 1;
        match self.last_progress.elapsed() {
            idle if is_down && idle > PORT_DOWN_TIMEOUT => Err(format!("{} is down", self.port)),
            idle if idle > self.timeout => {
                Err(format!("{} has completed nothing for {:?}", self.port, self.timeout))
            }
            _ => Ok(count > 0),
        }
    }
}
