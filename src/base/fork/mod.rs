//! Keeps a forked child away from its parent's groups and buffers.
//!
//! A child has a copy of every object, but none of the threads, and any lock may be held for ever.
//! So the public types check [`Process`] before they do anything, and leak themselves in a child.
//! `resources.rs` releases the sockets and the shared memory that they would otherwise keep.

mod resources;
mod socket;

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;

use self::resources::GENERATION;
pub(crate) use self::resources::{keep_mapped, map, unmap};
pub(crate) use self::socket::CloseOnFork;
use super::error::{ErrorKind, Result};

/// The process that made an object. The default is the calling one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Process(u64);

impl Default for Process {
    fn default() -> Self {
        resources::install_handlers();
        Self(GENERATION.load(Relaxed))
    }
}

impl Process {
    /// False in a forked child. This costs one load.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == GENERATION.load(Relaxed)
    }

    #[inline]
    pub fn check(self) -> Result<()> {
        if self.is_current() { Ok(()) } else { Err(ErrorKind::Forked.into()) }
    }
}

/// A value that a forked child does not drop.
///
/// Dereferencing checks nothing, and is for plain data. Whatever takes a lock, or touches shared
/// memory, a socket or a device, comes after [`get`](Self::get).
#[derive(Debug)]
pub(crate) struct ProcessLocal<T> {
    value: ManuallyDrop<T>,
    process: Process,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), process: Process::default() }
    }

    pub fn get(&self) -> Result<&T> {
        self.process.check().map(|()| &*self.value)
    }

    pub fn get_mut(&mut self) -> Result<&mut T> {
        self.process.check().map(|()| &mut *self.value)
    }

    /// A value that belongs to the same process as this one.
    pub fn derive<U>(&self, derive: impl FnOnce(&T) -> U) -> ProcessLocal<U> {
        ProcessLocal { value: ManuallyDrop::new(derive(self)), process: self.process }
    }

    pub fn into_inner(self) -> Result<T> {
        let mut this = ManuallyDrop::new(self);
        this.process.check()?;
        // SAFETY: `this` is neither used again nor dropped.
        Ok(unsafe { ManuallyDrop::take(&mut this.value) })
    }
}

impl<T> Deref for ProcessLocal<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for ProcessLocal<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.process.is_current() {
            // SAFETY: the value is not used again.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}
