//! This module's values that a forked child must neither use nor drop. The library guards its own.
//!
//! A child has none of its parent's threads, and any lock may have been held at the fork.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// How many forks lie between the process that loaded this module and this one. It changes only
/// while the process has one thread, and reading it costs no system call.
static FORKS: AtomicU64 = AtomicU64::new(0);

/// Installs the fork handler. Call it once, before any [`ProcessLocal`] is made.
pub fn count_forks() -> std::io::Result<()> {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Relaxed);
    }
    // SAFETY: the handler only adds to an atomic, and Python never unloads a module.
    match unsafe { libc::pthread_atfork(None, None, Some(in_child)) } {
        0 => Ok(()),
        code => Err(std::io::Error::from_raw_os_error(code)),
    }
}

/// A value for the process that made it. In a forked child it is out of reach, and leaks.
pub struct ProcessLocal<T> {
    value: Option<T>,
    forks: u64,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        Self { value: Some(value), forks: FORKS.load(Relaxed) }
    }

    fn is_inherited(&self) -> bool {
        self.forks != FORKS.load(Relaxed)
    }

    /// The value, or `None` in a forked child.
    pub fn get(&self) -> Option<&T> {
        self.value.as_ref().filter(|_| !self.is_inherited())
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.is_inherited() {
            std::mem::forget(self.value.take());
        }
    }
}
