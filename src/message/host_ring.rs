//! A ring of bytes from one rank's CPU to a mapped peer's, in the receiver's staging memory. No
//! kernel takes part, so a dictionary's header does not wait for either rank's stream.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::base::{Deadline, ErrorKind, Result};
use crate::device::SharedMemory;
use crate::memory::{ChannelId, STAGING_BYTES};
use crate::protocol::abi;
use crate::runtime::Runtime;

/// The counts of bytes written and read come first, a cache line each.
const COUNT_OFFSETS: [usize; 2] = [0, 128];
const DATA_OFFSET: usize = 256;
const CAPACITY: usize = STAGING_BYTES - DATA_OFFSET;
/// A chunk is small enough that the writer and the reader can copy at the same time.
const MAX_CHUNK_BYTES: usize = CAPACITY / 4;

pub(crate) struct HostRing<'a> {
    runtime: &'a Runtime,
    page: &'a SharedMemory,
    start: usize,
    peer: usize,
    /// This rank's channel for the ring's direction.
    channel: ChannelId,
}

impl<'a> HostRing<'a> {
    /// The ring from rank `from` to rank `to`, one of which is this rank. `None` if the other is
    /// proxied.
    pub fn between(runtime: &'a Runtime, from: usize, to: usize) -> Option<Self> {
        let (layout, peer) =
            (&runtime.memory.layouts[to], if from == runtime.rank() { to } else { from });
        let page =
            &runtime.memory.ranks[to].status.as_ref().filter(|_| layout.mapped.contains(from))?.0;
        let ours = runtime.layout().queue_channels(peer, 0)?;
        Some(Self {
            channel: if from == runtime.rank() { ours.send } else { ours.recv },
            runtime,
            page,
            start: layout.staging_offset(layout.queue_channels(from, 0)?.recv),
            peer,
        })
    }

    /// How many bytes have been written if `written`, or else read.
    pub fn count(&self, written: bool) -> u64 {
        self.page
            .atomic::<AtomicU64>(self.start + COUNT_OFFSETS[usize::from(!written)])
            .load(Acquire)
    }

    /// For a writer that has stopped: the bytes in `from..to` that the ring still holds, and the
    /// position of the first. `from` defaults to the reader's position.
    pub fn read_undelivered(&self, from: Option<u64>, to: u64) -> (u64, Vec<u8>) {
        let oldest = self.count(true).saturating_sub(CAPACITY as u64);
        let first = from.unwrap_or_else(|| self.count(false)).max(oldest);
        let address_of = |position: u64| {
            self.page.pointer(self.start + DATA_OFFSET + position as usize % CAPACITY, 1)
        };
        // SAFETY: the address is in the ring, which only this rank writes.
        (first, (first..to).map(|position| unsafe { address_of(position).read() }).collect())
    }

    /// For a writer whose reader has not begun: restarts the ring at `position`, holding `unread`.
    pub fn restore(&self, position: u64, unread: &[u8]) -> Result<()> {
        COUNT_OFFSETS.into_iter().for_each(|offset| {
            self.page.atomic::<AtomicU64>(self.start + offset).store(position, Release)
        });
        self.write(unread)
    }

    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        self.transfer(true, bytes.len(), false, |ring, done, count| {
            // SAFETY: both ranges have `count` bytes, and the reader is done with the ring's.
            unsafe { ring.copy_from_nonoverlapping(bytes[done..][..count].as_ptr(), count) }
        })
    }

    pub fn read(&self, bytes: &mut [u8], no_deadline: bool) -> Result<()> {
        self.transfer(false, bytes.len(), no_deadline, |ring, done, count| {
            // SAFETY: both ranges have `count` bytes, and the writer is done with the ring's.
            unsafe { ring.copy_to_nonoverlapping(bytes[done..][..count].as_mut_ptr(), count) }
        })
    }

    /// Writes or reads `total` bytes, calling `copy(address in the ring, bytes done, count)` for
    /// each chunk.
    fn transfer(
        &self,
        writes: bool,
        total: usize,
        no_deadline: bool,
        mut copy: impl FnMut(*mut u8, usize, usize),
    ) -> Result<()> {
        let [written, read] =
            COUNT_OFFSETS.map(|offset| self.page.atomic::<AtomicU64>(self.start + offset));
        let (ours, theirs, lead) =
            if writes { (written, read, CAPACITY) } else { (read, written, 0) };
        let mut done = 0;
        while done < total {
            let position = ours.load(Relaxed) as usize;
            // Pairs with the other end's release below.
            let ready =
                || (theirs.load(Acquire) as usize).wrapping_add(lead).wrapping_sub(position);
            self.wait(writes, no_deadline, || ready() > 0)?;
            let offset = position % CAPACITY;
            let count = ready().min(total - done).min(CAPACITY - offset).min(MAX_CHUNK_BYTES);
            copy(self.page.pointer(self.start + DATA_OFFSET + offset, count), done, count);
            ours.store(position.wrapping_add(count) as u64, Release);
            done += count;
        }
        Ok(())
    }

    fn wait(&self, writes: bool, no_deadline: bool, ready: impl Fn() -> bool) -> Result<()> {
        if ready() {
            return Ok(());
        }
        let (membership, peer, mut deadline) =
            (&self.runtime.membership, self.peer, Deadline::after(Default::default()));
        let call = || if writes { "send_dict" } else { "recv_dict" }.to_string();
        self.runtime.poll(|slowly| {
            // Read before `ready`, so that bytes which the peer moved before it left still count.
            let left = slowly && membership.has_left(peer);
            deadline.limit = membership.status.timeout();
            if slowly {
                // As a kernel's long wait does, this tells the watchdog whom the rank waits for.
                let operation = if writes { abi::OP_SEND } else { abi::OP_RECV };
                let sequence = self.runtime.sequence(self.channel);
                let word = abi::long_wait_word(sequence, peer as u32, operation);
                membership.status.get().waiting.store(word, Relaxed);
            }
            let problem = match ready() {
                true => return Ok(true),
                false if left => ErrorKind::PeerLeft { peer, call: call() },
                false if !slowly || no_deadline || deadline.remaining().is_some() => {
                    return Ok(false);
                }
                false => ErrorKind::Unresponsive { call: call(), peer, waited: deadline.limit },
            };
            Err(membership.fail(problem.into()))
        })
    }
}
