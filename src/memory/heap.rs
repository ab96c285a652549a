//! The allocator of the symmetric heap.
//!
//! Each rank frees on its own. An allocation takes the first gap that is free on all ranks, so
//! they arrive at one offset with no shared state.

use rustix_futex_sync::Mutex;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::base::DType;

const ALIGNMENT: usize = 256;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Allocation {
    pub bytes: Range<usize>,
    /// The number of elements, and their `DType` as a number.
    contents: (usize, u8),
    /// Higher than that of any allocation that was live when this was made.
    serial: u64,
}

#[derive(Default)]
pub(crate) struct Heap {
    live: Mutex<Vec<Allocation>>,
    /// On a newcomer, the job's allocations that it has yet to adopt, oldest first.
    adoptable: Mutex<Vec<Allocation>>,
}

impl Heap {
    /// All allocations in use on this rank, including those not yet adopted.
    pub fn live(&self) -> Vec<Allocation> {
        [self.live.lock().clone(), self.adoptable.lock().clone()].concat()
    }

    /// Allocates the first range `within` the given one that overlaps none of `taken`. Returns its
    /// offset.
    pub fn take(
        &self,
        mut taken: Vec<Allocation>,
        (len, dtype): (usize, DType),
        within: Range<usize>,
    ) -> Option<usize> {
        // An empty tensor takes a byte, so that offsets identify allocations.
        let bytes = len.checked_mul(dtype.size())?.max(1);
        let serial = taken.iter().map(|other| other.serial + 1).max().unwrap_or(0);
        taken.sort_by_key(|other| other.bytes.start);
        let mut offset = within.start;
        for Allocation { bytes: range, .. } in taken {
            if offset.checked_add(bytes)? <= range.start {
                break;
            }
            offset = offset.max(range.end.checked_next_multiple_of(ALIGNMENT)?);
        }
        let end = offset.checked_add(bytes).filter(|&end| end <= within.end)?;
        self.live.lock().push(Allocation {
            bytes: offset..end,
            contents: (len, dtype as u8),
            serial,
        });
        Some(offset)
    }

    pub fn free(&self, offset: usize) {
        self.live.lock().retain(|allocation| allocation.bytes.start != offset);
    }

    /// Replaces the allocations that can be adopted.
    pub fn inherit(&self, mut adoptable: Vec<Allocation>) {
        adoptable.sort_by_key(|allocation| allocation.serial);
        adoptable.dedup();
        *self.adoptable.lock() = adoptable;
    }

    /// Adopts the oldest inherited allocation of this length and type, and returns its offset.
    pub fn adopt(&self, (len, dtype): (usize, DType)) -> Option<usize> {
        let (mut live, mut adoptable) = (self.live.lock(), self.adoptable.lock());
        let index =
            adoptable.iter().position(|allocation| allocation.contents == (len, dtype as u8))?;
        live.push(adoptable.remove(index));
        live.last().map(|adopted| adopted.bytes.start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_gap_free_on_all_ranks_is_taken() {
        let taken = [1024..1025, 0..300, 0..10].map(|bytes| Allocation {
            bytes,
            contents: (0, 0),
            serial: 0,
        });
        let take = |bytes| Heap::default().take(taken.to_vec(), (bytes, DType::U8), 0..2048);
        assert_eq!(take(512), Some(512));
        assert_eq!(take(513), Some(1280));
        assert_eq!(take(768), Some(1280));
        assert_eq!(take(769), None);
        assert_eq!(take(usize::MAX), None);
    }
}
