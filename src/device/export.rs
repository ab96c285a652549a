//! Allocations that the caller made, and their export to other ranks.

use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use super::mapping::Pinned;
use super::tensor::RawTensor;
use crate::base::DType;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct CallerMemory {
    pub address: u64,
    pub bytes: usize,
    /// Tells the allocation from a later one at the same address, where the allocator can.
    pub id: u64,
}

impl CallerMemory {
    pub fn tensor(self) -> RawTensor {
        RawTensor::plain(self.address, self.bytes, DType::U8)
    }

    pub fn holds(self, tensor: RawTensor) -> bool {
        let offset = tensor.address.checked_sub(self.address);
        offset
            .zip(self.bytes.checked_sub(tensor.bytes()))
            .is_some_and(|(at, max_offset)| at <= max_offset as u64)
    }
}

/// Identifies a process, and within it a CUDA context or 0. It includes a random number, because
/// another PID namespace may have the same PID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct AddressSpace(u64, u32, usize);

impl AddressSpace {
    pub fn of(context: usize) -> Self {
        use std::hash::{BuildHasher, RandomState};
        static NONCE: OnceLock<u64> = OnceLock::new();
        Self(*NONCE.get_or_init(|| RandomState::new().hash_one(0)), std::process::id(), context)
    }
}

/// What a peer needs in order to map an allocation.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Export {
    pub allocation: CallerMemory,
    pub(super) space: AddressSpace,
    /// The CUDA IPC handle. It is empty on the host back end.
    pub(super) handle: Vec<u8>,
}

/// Ignores the handle, since the driver need not give the same one twice.
impl PartialEq for Export {
    fn eq(&self, other: &Self) -> bool {
        (self.allocation, self.space) == (other.allocation, other.space)
    }
}

impl Export {
    /// The allocation itself if it is in `space`: a rank in its owner's process has nothing to map.
    pub(super) fn within(&self, space: AddressSpace) -> Option<Pinned> {
        (self.space == space)
            .then(|| Pinned { address: self.allocation.address, owner: Arc::new(()) })
    }
}
