//! How one peer's part of the MoE region is divided: a slab for each batch and operation. A slab
//! has a head of counts, and then a record for each token.

use serde::{Deserialize, Serialize};

use super::{CACHE_LINE, MAX_BYTES};
use crate::base::{Error, Result};
use crate::protocol::MoeOp;
use crate::protocol::abi::{
    MAX_MOE_SLABS, MAX_RANKS, MOE_COUNTS_HEADER_BYTES, MOE_TOPK_ENTRY_BYTES, slab_index_bytes,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Slabs {
    pub max_tokens: usize,
    pub max_row_bytes: usize,
    /// The most experts of all ranks together.
    pub max_experts: usize,
    pub batches: usize,
    /// A batch's dispatch and combine use the same slab.
    pub shared: bool,
}

impl Slabs {
    pub const MAX_TOP_K: usize = 32;

    /// The limits keep every row number and item of work within 31 bits.
    pub fn check(&self, num_ranks: usize) -> Result<()> {
        for (name, value, limit) in [
            ("max_tokens", self.max_tokens, 1 << 18),
            ("max_row_bytes", self.max_row_bytes, 1 << 20),
            ("max_experts", self.max_experts, 1 << 14),
            ("batches", self.batches, MAX_MOE_SLABS / 2),
        ] {
            if value > limit {
                return Err(Error::invalid(format!(
                    "the MoE's {name} is {value}; the limit is {limit}"
                )));
            }
        }
        match num_ranks * self.bytes() {
            bytes if bytes > MAX_BYTES >> 4 => Err(Error::invalid(format!(
                "a batch of {bytes} bytes exceeds the limit of {}",
                MAX_BYTES >> 4
            ))),
            _ => Ok(()),
        }
    }

    pub fn count(&self) -> usize {
        self.per_batch() * self.batches
    }

    /// The slab that an operation of a batch uses.
    pub fn index(&self, op: MoeOp, batch: usize) -> usize {
        self.per_batch() * batch + op as usize % self.per_batch()
    }

    pub fn per_batch(&self) -> usize {
        if self.shared { 1 } else { 2 }
    }

    /// The bytes of a slab's head. It has a count for each physical expert, of which there are up
    /// to `MAX_RANKS` more than experts, since each rank's number is rounded up. It ends in an
    /// index with a word for each token.
    pub fn head_bytes(&self) -> usize {
        let index = slab_index_bytes(self.max_tokens as u32) as usize;
        (MOE_COUNTS_HEADER_BYTES + 4 * (self.max_experts + MAX_RANKS) + index)
            .next_multiple_of(CACHE_LINE)
    }

    /// Where in a record the row begins, and the record's bytes.
    pub fn record(before_row: usize, row_bytes: usize) -> (usize, usize) {
        let offset = before_row.next_multiple_of(CACHE_LINE);
        (offset, offset + row_bytes.next_multiple_of(CACHE_LINE))
    }

    /// The bytes of one slab. A row's scales may cost each record one more cache line.
    pub fn bytes(&self) -> usize {
        let (_, record) =
            Self::record(Self::MAX_TOP_K * MOE_TOPK_ENTRY_BYTES + CACHE_LINE, self.max_row_bytes);
        self.head_bytes() + self.max_tokens * record
    }
}
