//! An open NIC, and the memory that is registered with it.

use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use cxx::{SharedPtr, UniquePtr};

use super::ffi;
use super::ffi::{Context, MemoryRegion};
use crate::base::RankSet;
use crate::device::{Owner, SharedMemory};

/// The size of the write that probes a rail: one packet of the largest MTU.
pub(super) const SCRATCH_BYTES: usize = 4096;

/// The inboxes and the staging of a rank's data, in one allocation that begins at `base`.
pub(crate) struct RegionToRegister<'a> {
    /// Whose parts those are.
    pub peers: RankSet,
    pub base: u64,
    pub inboxes: Range<usize>,
    pub staging: Range<usize>,
    /// A dma-buf of the allocation, if it is GPU memory and the driver offers one.
    pub dma_buf: Option<BorrowedFd<'a>>,
    pub owner: Owner,
}

pub(super) struct Registration {
    /// Declared first, so that the memory is deregistered before it is freed.
    pub mr: UniquePtr<MemoryRegion>,
    pub addresses: Range<u64>,
    _memory: Owner,
}

/// A rank's data memory, as registered with one NIC.
pub(super) struct RegisteredRegion {
    pub inboxes: Registration,
    pub staging: Registration,
}

/// The parts of `peers`, as one NIC knows them.
pub(super) struct Registered {
    pub peers: RankSet,
    pub nic: Arc<Nic>,
    pub data: Arc<RegisteredRegion>,
}

pub(super) struct Nic {
    pub device: String,
    pub context: SharedPtr<Context>,
    /// The target of peers' probe writes, and of this rank's RDMA reads.
    pub scratch: Registration,
    /// The message slots of all links.
    pub messages: Registration,
    /// A mask of the ports that have gone down.
    pub down: AtomicU64,
}

/// Describes a failure, with the limit on locked memory. That limit is the usual cause, and the
/// error number does not say so.
pub(super) fn describe_failure(device: &str, error: &cxx::Exception) -> String {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Memlock).current;
    let hint = limit.map(|bytes| format!(" (`ulimit -l` is {}: try unlimited)", bytes >> 10));
    format!("{device} cannot {error}{}", hint.unwrap_or_default())
}

impl Nic {
    /// `memory` holds the scratch bytes, and then the message slots.
    pub fn open(device: &str, receives: usize, memory: &Arc<SharedMemory>) -> Result<Self, String> {
        let context = ffi::open_context(device, receives as u32)
            .map_err(|error| describe_failure(device, &error))?;
        let (base, owner) = (memory.address(), memory.clone());
        let whole = RegionToRegister {
            peers: RankSet::default(),
            base,
            inboxes: 0..SCRATCH_BYTES,
            staging: SCRATCH_BYTES..memory.bytes(),
            dma_buf: None,
            owner,
        };
        let (scratch, messages) = (
            register_range(device, &context, &whole, true, false)?,
            register_range(device, &context, &whole, false, false)?,
        );
        Ok(Self { device: device.into(), context, scratch, messages, down: AtomicU64::new(0) })
    }

    /// Returns `None` if the buffer has no inboxes for data. The message slots are never `relaxed`,
    /// so a message still arrives after the writes before it.
    pub fn register_data(
        &self,
        memory: &RegionToRegister<'_>,
        relaxed: bool,
    ) -> Result<Option<Arc<RegisteredRegion>>, String> {
        if memory.inboxes.is_empty() {
            return Ok(None);
        }
        let part = |remote| register_range(&self.device, &self.context, memory, remote, relaxed);
        Ok(Some(Arc::new(RegisteredRegion { inboxes: part(true)?, staging: part(false)? })))
    }
}

/// Registers the inboxes if `remote`, and else the staging. Peers get a key to the inboxes alone,
/// so the NIC refuses any write outside them.
fn register_range(
    device: &str,
    context: &Context,
    memory: &RegionToRegister<'_>,
    remote: bool,
    relaxed: bool,
) -> Result<Registration, String> {
    let part = if remote { &memory.inboxes } else { &memory.staging };
    let offset = part.start as u64;
    // SAFETY: the result keeps the memory, and nothing takes a reference to what peers write.
    let add = |dma_buf| unsafe {
        context.register_memory(memory.base + offset, part.len(), remote, relaxed, dma_buf, offset)
    };
    // A GPU's address without a dma-buf works where nvidia-peermem is loaded.
    let mr = memory.dma_buf.and_then(|file| add(file.as_raw_fd()).ok()).map_or_else(|| add(-1), Ok);
    Ok(Registration {
        mr: mr.map_err(|error| describe_failure(device, &error))?,
        addresses: memory.base + offset..memory.base + part.end as u64,
        _memory: memory.owner.clone(),
    })
}
