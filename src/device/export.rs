//! An allocation of the caller's, and how another rank comes to map it.

use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};

use super::mapping::Pinned;
use super::tensor::RawTensor;
use crate::base::DType;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct CallerMemory {
    pub address: u64,
    pub bytes: usize,
    /// Tells it from a later one at the same address, where the allocator can.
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

/// A process, and within it a CUDA context or 0. Its pid alone may be another namespace's too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct AddressSpace(u64, u32, usize);

impl AddressSpace {
    pub fn of(context: usize) -> Self {
        use std::hash::{BuildHasher, RandomState};
        static NONCE: OnceLock<u64> = OnceLock::new();
        Self(*NONCE.get_or_init(|| RandomState::new().hash_one(0)), std::process::id(), context)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Export {
    pub allocation: CallerMemory,
    pub(super) space: AddressSpace,
    /// The driver's.
    pub(super) handle: Vec<u8>,
}

/// The driver need not give the same handle twice.
impl PartialEq for Export {
    fn eq(&self, other: &Self) -> bool {
        (self.allocation, self.space) == (other.allocation, other.space)
    }
}

impl Export {
    /// A rank that is a thread of the owner's has nothing to map.
    pub(super) fn within(&self, space: AddressSpace) -> Option<Pinned> {
        (self.space == space)
            .then(|| Pinned { address: self.allocation.address, owner: Arc::new(()) })
    }
}
