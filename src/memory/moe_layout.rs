//! How one peer's part of the MoE region is divided: a slab for each batch and operation. A slab
//! has a head of counts, and then a record for each token. If *pooled*, the records of all proxied
//! peers are in pools instead, as `cuda/moe/pools.cuh` describes.

use serde::{Deserialize, Serialize};

use super::{CACHE_LINE, MAX_BYTES};
use crate::base::{Error, Result};
use crate::protocol::MoeOp;
use crate::protocol::abi::{
    MAX_MOE_SLABS, MAX_SMALL_RANKS, MOE_COUNTS_HEADER_BYTES, MOE_TOPK_ENTRY_BYTES, slab_index_bytes,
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
    pub max_top_k: usize,
    /// The most tokens that one dispatch may bring to a rank, if the caller has stated that.
    pub max_arrivals: Option<usize>,
    /// The buffer's rank slots.
    pub num_ranks: usize,
}

impl Slabs {
    pub const MAX_TOP_K: usize = 32;

    /// The limits keep every row number and item of work within 31 bits.
    pub fn check(&self) -> Result<()> {
        let num_ranks = self.num_ranks.max(1);
        if self.batches > 0 && (self.max_top_k == 0 || self.max_arrivals == Some(0)) {
            return Err(Error::invalid("the MoE's max_top_k and max_arrivals must be at least 1"));
        }
        for (name, value, limit) in [
            ("max_tokens", self.max_tokens, (1 << 24) / num_ranks.max(MAX_SMALL_RANKS)),
            ("max_top_k", self.max_top_k, Self::MAX_TOP_K),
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
    /// to one for each rank more than experts, since each rank's number is rounded up. It ends in an
    /// index with a word for each token.
    pub fn head_bytes(&self) -> usize {
        let index = slab_index_bytes(self.max_tokens as u32) as usize;
        (MOE_COUNTS_HEADER_BYTES
            + 4 * (self.max_experts + self.num_ranks.max(MAX_SMALL_RANKS))
            + index)
            .next_multiple_of(CACHE_LINE)
    }

    /// Where in a record the row begins, and the record's bytes.
    pub fn record(before_row: usize, row_bytes: usize) -> (usize, usize) {
        let offset = before_row.next_multiple_of(CACHE_LINE);
        (offset, offset + row_bytes.next_multiple_of(CACHE_LINE))
    }

    /// A row's scales may cost a record one more cache line.
    fn max_record_bytes(&self) -> usize {
        Self::record(self.max_top_k * MOE_TOPK_ENTRY_BYTES + CACHE_LINE, self.max_row_bytes).1
    }

    /// The bytes of one source's records in one slab.
    pub fn records_bytes(&self) -> usize {
        self.max_tokens * self.max_record_bytes()
    }

    /// The bytes of one slab with its records.
    pub fn bytes(&self) -> usize {
        self.head_bytes() + self.records_bytes()
    }

    /// The most tokens that one dispatch can bring to a rank.
    pub fn most_arrivals(&self) -> usize {
        (self.num_ranks * self.max_tokens).min(self.max_arrivals.unwrap_or(usize::MAX))
    }

    /// The records of a pool of sent tokens or of returned sums, and its bytes.
    pub fn small_pool(&self) -> (usize, usize) {
        let records = self.max_tokens * self.max_top_k.min(self.num_ranks);
        (records, records * self.max_record_bytes())
    }

    /// The bytes of one source's area in a pool of arrivals or, if that is bounded, of the whole.
    pub fn arrivals_bytes(&self) -> usize {
        self.max_arrivals.map_or(self.max_tokens, |_| self.most_arrivals())
            * self.max_record_bytes()
    }

    /// The bytes of all pools, for so many proxied peers.
    pub fn pools_bytes(&self, num_sources: usize) -> usize {
        let num_areas = self.max_arrivals.map_or(num_sources, |_| 1);
        num_sources.min(1)
            * self.count()
            * (2 * self.small_pool().1 + num_areas * self.arrivals_bytes())
    }
}
