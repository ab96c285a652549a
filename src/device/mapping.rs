//! Memory that kernels can reach: address reservations, their pages, and pinned memory.

use std::any::Any;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use crate::base::Result;

/// Keeps a resource alive until it is dropped.
pub(crate) type Owner = Arc<dyn Any + Send + Sync>;

/// Host memory, or a peer's allocation, that kernels can reach at `address` while `owner` lives.
pub(crate) struct Pinned {
    pub address: u64,
    pub owner: Owner,
}

/// A range of addresses that stays the same, whatever memory is mapped there.
#[derive(Clone)]
pub(crate) struct Reservation {
    pub address: u64,
    pub pages: Arc<dyn Pages>,
}

/// Maps and unmaps the memory of a reservation. Each range is a whole number of granules.
pub(crate) trait Pages: Any + Send + Sync {
    /// Maps zeroed memory, and returns a descriptor with which peers import it.
    fn create(&self, range: Range<usize>) -> Result<OwnedFd>;

    /// Like `create`, with the host's memory.
    fn create_on_host(&self, range: Range<usize>) -> Result<OwnedFd> {
        self.create(range)
    }

    /// Like `create`, for memory that NICs read and write. Also returns a dma-buf, if possible.
    fn create_for_nics(&self, range: Range<usize>) -> Result<(OwnedFd, Option<OwnedFd>)> {
        Ok((self.create(range)?, None))
    }

    /// Maps the memory that a peer created.
    fn import(&self, range: Range<usize>, descriptor: OwnedFd) -> Result<()>;

    /// Unmaps the range, and on a GPU the whole of any mapping that overlaps it. No kernel may be
    /// using that memory.
    fn release(&self, range: Range<usize>);

    /// Whether these are the addresses of a rank on another thread, which alone maps memory there.
    fn is_alias(&self) -> bool {
        false
    }
}
