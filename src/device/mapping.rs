//! Memory that kernels can reach: address reservations, their pages, and pinned memory.

use std::any::Any;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use crate::base::Result;

pub(crate) type Owner = Arc<dyn Any + Send + Sync>;

/// Another's memory that kernels can reach at `address`, for as long as this lives.
pub(crate) struct Pinned {
    pub address: u64,
    pub owner: Owner,
}

/// Addresses that stay the same, whatever memory is behind them.
#[derive(Clone)]
pub(crate) struct Reservation {
    pub address: u64,
    pub pages: Arc<dyn Pages>,
}

/// What is behind a reservation. Each range is of whole granules.
pub(crate) trait Pages: Any + Send + Sync {
    /// Maps zeroed memory, and gives a descriptor by which peers import it.
    fn create(&self, range: Range<usize>) -> Result<OwnedFd>;

    /// The same for memory that NICs read and write, with a dma-buf of it if there can be one.
    fn create_for_nics(&self, range: Range<usize>) -> Result<(OwnedFd, Option<OwnedFd>)> {
        Ok((self.create(range)?, None))
    }

    fn import(&self, range: Range<usize>, descriptor: OwnedFd) -> Result<()>;

    /// Unmaps the range, and on a GPU the rest of any mapping that reaches into it. No kernel may
    /// use those.
    fn release(&self, range: Range<usize>);

    /// Whether these are the addresses of a rank on another thread, which alone maps memory there.
    fn is_alias(&self) -> bool {
        false
    }
}
