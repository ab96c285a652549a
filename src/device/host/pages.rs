//! The host back end's reservations: an address range, and the shared memory mapped in it.

use std::ffi::c_void;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};

use crate::base::{Error, ErrorContext, ErrorKind, Result, fork};
use crate::device::Pages;
use crate::device::shared_memory::{check_size, create_file};

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const UNBACKED: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

pub(super) struct HostPages {
    pub address: usize,
    bytes: usize,
}

impl HostPages {
    pub fn reserve(bytes: usize) -> Result<Self> {
        // SAFETY: a new mapping, at an address that the kernel chooses.
        let address = fork::map(bytes, || unsafe {
            mmap_anonymous(std::ptr::null_mut(), bytes, ProtFlags::empty(), UNBACKED)
        })
        .map_err(|_| ErrorKind::OutOfMemory { bytes, place: "the address space".into() })?;
        Ok(Self { address, bytes })
    }

    fn start_of(&self, range: &Range<usize>) -> *mut c_void {
        assert!(range.end <= self.bytes, "outside the reservation");
        std::ptr::with_exposed_provenance_mut(self.address + range.start)
    }

    fn map(&self, range: Range<usize>, file: &OwnedFd) -> Result<()> {
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: it replaces part of our own reservation, to which no reference exists.
        unsafe { mmap(self.start_of(&range), range.len(), ACCESS, flags, file, 0) }
            .context("map shared memory")
            .map(drop)
    }
}

impl Pages for HostPages {
    fn create(&self, range: Range<usize>) -> Result<OwnedFd> {
        let file = create_file(range.len())?;
        self.map(range, &file).map(|()| file)
    }

    fn import(&self, range: Range<usize>, file: OwnedFd) -> Result<()> {
        check_size(&file, range.len())?;
        self.map(range, &file)
    }

    fn release(&self, range: Range<usize>) {
        // Private zero pages replace the range. They cost nothing, and a kernel that another thread
        // has just begun cannot fault on them.
        // SAFETY: as in `map`.
        let _ = unsafe {
            mmap_anonymous(self.start_of(&range), range.len(), ACCESS, UNBACKED | MapFlags::FIXED)
        };
    }
}

impl Drop for HostPages {
    fn drop(&mut self) {
        // SAFETY: we made the reservation, and all who use it hold `self`.
        unsafe { fork::unmap(self.address, self.bytes) };
    }
}

/// The reservation of a rank on another thread of this process, which maps its pages for both.
pub(super) struct Alias(#[expect(dead_code)] pub Arc<HostPages>);

impl Pages for Alias {
    fn create(&self, _: Range<usize>) -> Result<OwnedFd> {
        Err(Error::invalid("only its owner can allocate a rank's memory"))
    }

    fn import(&self, _: Range<usize>, _: OwnedFd) -> Result<()> {
        Ok(())
    }

    fn release(&self, _: Range<usize>) {}

    fn is_alias(&self) -> bool {
        true
    }
}
