//! Host memory that other processes can map. It has no name, so a killed job leaves nothing.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use rustix::fs::{FallocateFlags, MemfdFlags};
use rustix::mm::{MapFlags, ProtFlags};
use rustix::thread::futex;

use crate::base::{Error, ErrorContext, ErrorKind, Result, fork};
use crate::protocol::abi::{Atomic, Doorbell};

/// A mapping of a memfd, which is unmapped on drop.
pub(crate) struct SharedMemory {
    address: usize,
    bytes: usize,
}

fn out_of_memory(bytes: usize) -> Error {
    ErrorKind::OutOfMemory { bytes, place: "host memory".into() }.into()
}

pub(super) fn check_available(bytes: usize) -> Result<()> {
    if available_bytes().is_some_and(|available| available < bytes) {
        Err(out_of_memory(bytes))
    } else {
        Ok(())
    }
}

/// Creates a memfd of zeros. It is committed now, so that a shortage is an error and not a SIGBUS.
pub(super) fn create_file(bytes: usize) -> Result<OwnedFd> {
    const STEP: usize = 64 << 20;
    let file = rustix::fs::memfd_create("elastic-buffer", MemfdFlags::CLOEXEC)
        .context("create shared memory")?;
    // Linux would kill a process rather than refuse these pages, so check what is available first,
    // and again at each step, because the other ranks are allocating too.
    for offset in (0..bytes).step_by(STEP) {
        check_available(bytes - offset)?;
        let size = STEP.min(bytes - offset) as u64;
        rustix::io::retry_on_intr(|| {
            rustix::fs::fallocate(&file, FallocateFlags::empty(), offset as u64, size)
        })
        .map_err(|_| out_of_memory(bytes))?;
    }
    Ok(file)
}

pub(super) fn check_size(file: impl AsFd, bytes: usize) -> Result<()> {
    match rustix::fs::fstat(file).context("examine shared memory")?.st_size {
        size if size == bytes as i64 => Ok(()),
        size => {
            Err(Error::system("map shared memory", format!("it has {size} bytes, not {bytes}")))
        }
    }
}

impl SharedMemory {
    pub fn create(bytes: usize) -> Result<(Self, OwnedFd)> {
        let file = create_file(bytes)?;
        Ok((Self::map(&file, bytes)?, file))
    }

    pub fn map(file: impl AsFd, bytes: usize) -> Result<Self> {
        check_size(&file, bytes)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, at an address that the kernel chooses.
        let start = fork::map(bytes, || unsafe {
            rustix::mm::mmap(std::ptr::null_mut(), bytes, access, MapFlags::SHARED, file, 0)
        });
        Ok(Self { address: start.context("map shared memory")?, bytes })
    }

    /// Frees the memory, but keeps its addresses valid: private zero pages take its place.
    pub fn release_pages(&self) {
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: it replaces our own mapping, which holds only atomics and raw bytes.
        let _ = unsafe {
            rustix::mm::mmap_anonymous(
                self.pointer(0, 0).cast(),
                self.bytes,
                access,
                flags | MapFlags::FIXED,
            )
        };
    }

    /// Maps new, zeroed memory at the same addresses.
    pub fn reallocate(&self) -> Result<OwnedFd> {
        let file = create_file(self.bytes)?;
        let (access, flags) =
            (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: as in `release_pages`.
        unsafe { rustix::mm::mmap(self.pointer(0, 0).cast(), self.bytes, access, flags, &file, 0) }
            .context("map shared memory")?;
        Ok(file)
    }

    pub fn address(&self) -> u64 {
        self.address as u64
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// A pointer to `bytes` bytes at `offset`. It panics out of bounds, since offsets come from the
    /// layout and a bad one is a bug.
    pub fn pointer(&self, offset: usize, bytes: usize) -> *mut u8 {
        assert!(offset <= self.bytes && bytes <= self.bytes - offset, "outside shared memory");
        std::ptr::with_exposed_provenance_mut(self.address + offset)
    }

    pub fn atomic<T: Atomic>(&self, offset: usize) -> &T {
        let pointer = self.pointer(offset, size_of::<T>()).cast::<T>();
        assert!(pointer.is_aligned(), "misaligned in shared memory");
        // SAFETY: in bounds, aligned and mapped while `self` lives; others may write atomics.
        unsafe { &*pointer }
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: we made this mapping, and all who use it hold `self`.
        unsafe { fork::unmap(self.address, self.bytes) };
    }
}

/// The bytes that the host and this process's control groups can still give.
fn available_bytes() -> Option<usize> {
    let machine = || {
        let text = std::fs::read_to_string("/proc/meminfo").ok()?;
        let line = text.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
        Some(line.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
    };
    machine().into_iter().chain(super::cgroup::available_bytes()).min()?.try_into().ok()
}

/// The kernels of the host back end follow the same protocol when they wait and `ring`.
impl Doorbell {
    /// Wakes the sleepers. What they wait for must have been stored with `SeqCst`.
    pub(crate) fn ring(&self) {
        if self.sleepers.load(SeqCst) != 0 {
            self.rings.fetch_add(1, Relaxed);
            let _ = futex::wake(&self.rings, futex::Flags::empty(), i32::MAX as u32);
        }
    }

    /// Sleeps until a ring or for `limit`, unless `ready`.
    pub(crate) fn sleep_unless(&self, limit: Duration, ready: impl Fn() -> bool) {
        self.sleepers.fetch_add(1, SeqCst);
        let rings = self.rings.load(SeqCst);
        if !ready() {
            let limit = futex::Timespec::try_from(limit).ok();
            let _ = futex::wait(&self.rings, futex::Flags::empty(), rings, limit.as_ref());
        }
        self.sleepers.fetch_sub(1, Relaxed);
    }
}
