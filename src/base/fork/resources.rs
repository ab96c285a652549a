//! The sockets and the shared mappings that a forked child releases before `fork` returns in it.
//!
//! An inherited socket would hide the parent's death from its peers, and an inherited mapping would
//! keep a dead job's memory. Each is made and registered under one lock, which `fork` takes too, so
//! a fork on another thread cannot miss one.

use rustix_futex_sync::{Mutex, MutexGuard};
use std::cell::Cell;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use rustix::mm::{MapFlags, ProtFlags};

/// Grows by one in each forked child. It is written only while the child has a single thread.
pub(super) static GENERATION: AtomicU64 = AtomicU64::new(0);

pub(super) struct Resources {
    pub sockets: Vec<RawFd>,
    mappings: Vec<Range<usize>>,
}

static RESOURCES: Mutex<Resources> =
    Mutex::new(Resources { sockets: Vec::new(), mappings: Vec::new() });

thread_local! {
    /// Holds the lock while this thread forks. It has no destructor, so it works as the thread
    /// ends.
    static FORKING: Cell<Option<ManuallyDrop<MutexGuard<'static, Resources>>>> =
        const { Cell::new(None) };
}

/// Threads that race here each install the handlers, which is harmless. With a `Once`, a fork
/// during the first call would leave the child waiting for it.
pub(super) fn install_handlers() {
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    // SAFETY: the handlers do not unwind, and the child's makes only system calls.
    let install = || unsafe { libc::pthread_atfork(Some(prepare), Some(parent), Some(child)) };
    // Pairs with the release below, so that whoever skips this has the handlers.
    if !INSTALLED.load(Acquire) && install() == 0 {
        INSTALLED.store(true, Release);
    }
}

extern "C" fn prepare() {
    FORKING.set(FORKING.take().or_else(|| Some(ManuallyDrop::new(RESOURCES.lock()))));
}

extern "C" fn parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn child() {
    let Some(mut resources) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
    GENERATION.fetch_add(1, Relaxed);
    for socket in resources.sockets.drain(..) {
        // SAFETY: it is open, and its owner neither uses nor closes it in a child.
        unsafe { rustix::io::close(socket) };
    }
    // The addresses stay reserved, so that a stale pointer cannot reach a later allocation.
    for range in resources.mappings.drain(..) {
        let start = std::ptr::with_exposed_provenance_mut(range.start);
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED;
        // SAFETY: it replaces a mapping of ours, whose owner does not touch it in a child.
        let _ =
            unsafe { rustix::mm::mmap_anonymous(start, range.len(), ProtFlags::empty(), flags) };
    }
}

pub(super) fn resources() -> MutexGuard<'static, Resources> {
    install_handlers();
    RESOURCES.lock()
}

/// Calls `mmap`, which must map `bytes` at a new address, and gives that address. In a forked child
/// the whole range is inaccessible, whatever has been mapped into it since.
pub(crate) fn map(
    bytes: usize,
    mmap: impl FnOnce() -> rustix::io::Result<*mut c_void>,
) -> rustix::io::Result<usize> {
    let mut resources = resources();
    let start = mmap()?.expose_provenance();
    resources.mappings.push(start..start + bytes);
    Ok(start)
}

/// Lets forked children keep the mapping that contains `address`, if there is one.
pub(crate) fn keep_mapped(address: usize) {
    resources().mappings.retain(|range| !range.contains(&address));
}

/// # Safety
/// The range is from [`map`], and is not used again.
pub(crate) unsafe fn unmap(start: usize, bytes: usize) {
    let mut resources = resources();
    resources.mappings.retain(|range| range.start != start);
    // SAFETY: the caller's contract.
    let _ = unsafe { rustix::mm::munmap(std::ptr::with_exposed_provenance_mut(start), bytes) };
}
