//! A batch's routing, and the layout of its handle.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem::offset_of;
use std::ops::Range;

use crate::base::{DType, Error, ErrorKind, Result};
use crate::device::RawTensor;
use crate::memory::Slabs;
use crate::protocol::abi;
use crate::protocol::abi::MoeHandle;

pub(crate) const MAX_ALIGNMENT: usize = 1 << 16;
const MAX_EXPERTS: usize = 1 << 30;

/// The shape of one batch's routing. Every call on that batch's handle takes the same.
///
/// Ranks must agree on the top-k, the experts of a rank, the batch and `exact_sums`. They may
/// differ in the rest, unless their rows are symmetric.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Routing {
    pub(crate) num_tokens: usize,
    pub(crate) num_experts: usize,
    pub(crate) top_k: usize,
    experts_per_rank: Option<usize>,
    pub(crate) alignment: Option<usize>,
    pub(crate) batch: usize,
    pub(crate) exact_sums: bool,
}

impl Routing {
    /// This rank's tokens, which may be none, each with 1 to 32 choices among the experts. An
    /// expert's rank gets one row for each token, ordered by source rank and token.
    pub fn new(num_tokens: usize, num_experts: usize, top_k: usize) -> Self {
        Self {
            num_tokens,
            num_experts,
            top_k,
            experts_per_rank: None,
            alignment: None,
            batch: 0,
            exact_sums: false,
        }
    }

    /// Gives a row for each token and expert instead, grouped by expert. Each expert's rows begin
    /// at a multiple of `alignment`, which is at most 65,536.
    pub fn grouped(self, alignment: usize) -> Self {
        Self { alignment: Some(alignment), ..self }
    }

    /// The number of physical experts on each rank, which errors call slots. By default it is the
    /// experts divided by the ranks, rounded up. Expert `e` is physical expert `e` unless a
    /// [placement](crate::moe::DispatchIn::placement) moves it.
    pub fn experts_per_rank(self, count: usize) -> Self {
        Self { experts_per_rank: Some(count), ..self }
    }

    /// Which of the buffer's [batches](crate::Moe::batches) to use; by default 0. A handle works on
    /// any.
    pub fn batch(self, batch: usize) -> Self {
        Self { batch, ..self }
    }

    /// Has combine send each rank's sum as f32, so that a token's result is rounded only once.
    /// `max_row_bytes` must hold a row of f32.
    pub fn exact_sums(self) -> Self {
        Self { exact_sums: true, ..self }
    }
}

/// What a dispatch brings to this rank.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// The rows that the outputs need, padding included.
    pub rows: usize,
    /// The tokens from each rank.
    pub from_rank: Vec<usize>,
    /// The tokens for each of this rank's experts.
    pub for_expert: Vec<usize>,
    /// How many of this rank's own tokens lost an expert, because its rank is inactive.
    pub absent: usize,
}

/// A routing that has been checked against the buffer.
pub(crate) struct Plan {
    pub(crate) routing: Routing,
    pub(crate) experts_per_rank: usize,
    pub(crate) num_ranks: usize,
    /// The most tokens that can come to one rank.
    pub(crate) max_arrivals: usize,
    /// If calls are hierarchical: the most tokens that can come to this rank as a forwarder.
    pub(crate) max_forwarded: Option<usize>,
    pub(crate) is_pooled: bool,
}

impl Plan {
    pub(crate) fn new(
        routing: Routing,
        slabs: Slabs,
        num_forwarded_sources: Option<usize>,
        is_pooled: bool,
    ) -> Result<Self> {
        let num_ranks = slabs.num_ranks;
        let Routing { num_tokens, num_experts, top_k, alignment, .. } = routing;
        let experts_per_rank = routing.experts_per_rank.unwrap_or(num_experts.div_ceil(num_ranks));
        for (name, value, max) in [
            ("top_k", top_k, Slabs::MAX_TOP_K),
            ("top_k (see Moe::max_top_k)", top_k, slabs.max_top_k),
            ("num_experts", num_experts, MAX_EXPERTS),
            (
                "the experts of a rank (see Moe::max_experts)",
                experts_per_rank,
                slabs.max_experts.div_ceil(num_ranks),
            ),
            ("the alignment", alignment.unwrap_or(1), MAX_ALIGNMENT),
        ] {
            if !(1..=max).contains(&value) {
                return Err(Error::invalid(format!("{name} must be 1 to {max}, not {value}")));
            }
        }
        if num_tokens > slabs.max_tokens {
            return Err(ErrorKind::TooManyTokens { num_tokens, limit: slabs.max_tokens }.into());
        }
        let plan = Self {
            routing,
            experts_per_rank,
            num_ranks,
            is_pooled,
            max_arrivals: slabs.most_arrivals(),
            max_forwarded: num_forwarded_sources.map(|count| count * slabs.max_tokens),
        };
        if plan.handle_len() > i32::MAX as usize {
            return Err(Error::invalid(format!(
                "{num_tokens} tokens are too many for {experts_per_rank} experts a rank"
            )));
        }
        Ok(plan)
    }

    /// The most rows that a dispatch can bring to this rank, padding included.
    pub fn max_rows(&self) -> usize {
        match self.routing.alignment {
            None => self.max_arrivals,
            Some(alignment) => {
                let rows = self.max_arrivals * self.routing.top_k.min(self.experts_per_rank);
                (rows + self.experts_per_rank * (alignment - 1)) / alignment * alignment
            }
        }
    }

    /// The words of each part of the handle, in the order of `MoeHandle`.
    fn parts(&self) -> [usize; 18] {
        let (Routing { num_tokens, top_k, alignment, .. }, n, local) =
            (self.routing, self.num_ranks, self.experts_per_rank);
        let hierarchical = |words| self.max_forwarded.map_or(0, |_| words);
        let buckets = abi::absent_bucket(n as u32, (n * local) as u32, self.max_forwarded.is_some())
            as usize
            + 1;
        let words = num_tokens.div_ceil(32) * buckets;
        let rows = alignment.map_or(0, |_| self.max_arrivals * top_k);
        [
            abi::HANDLE_TAG_WORDS,
            n + 1,
            local,
            local + 1,
            n,
            n * local,
            n * local,
            n * local,
            buckets,
            words,
            words,
            num_tokens * top_k,
            rows,
            hierarchical(self.max_arrivals),
            hierarchical(n + 1),
            self.max_forwarded.unwrap_or(0) * top_k,
            usize::from(self.is_pooled) * n,
            usize::from(self.is_pooled) * n,
        ]
    }

    pub fn handle_len(&self) -> usize {
        self.parts().iter().sum()
    }

    /// The words of the handle that hold `MoeHandle::rows`.
    pub fn rows_in_handle(&self) -> Range<usize> {
        let (parts, index) = (self.parts(), offset_of!(MoeHandle, rows) / size_of::<u64>());
        let start = parts[..index].iter().sum();
        start..start + parts[index]
    }

    /// Whether a block's scratch memory can hold the handle's parts before the rows.
    pub(crate) fn fits_scratch(&self) -> bool {
        4 * self.rows_in_handle().start <= abi::MOE_SCRATCH_BYTES
    }

    /// Checks the caller's handle, and returns the address of each part.
    pub(crate) fn handle(&self, tensor: RawTensor) -> Result<MoeHandle> {
        if !matches!(tensor.dtype, DType::I32 | DType::U32) || tensor.len < self.handle_len() {
            return Err(Error::invalid(format!(
                "this routing needs a handle of {} i32 (see moe_handle_len), not {} {}",
                self.handle_len(),
                tensor.len,
                tensor.dtype
            )));
        }
        let mut next = tensor.address;
        let mut parts = self.parts().into_iter();
        let mut part = || {
            let start = next;
            next += 4 * parts.next().unwrap_or(0) as u64;
            start
        };
        Ok(MoeHandle {
            handle_tags: part(),
            rank_offsets: part(),
            counts: part(),
            offsets: part(),
            bases: part(),
            starts: part(),
            padded: part(),
            firsts: part(),
            totals: part(),
            bits: part(),
            before: part(),
            physical_experts: part(),
            rows: part(),
            origins: part(),
            forwarded_offsets: part(),
            owners: part(),
            sent_offsets: part(),
            return_offsets: part(),
        })
    }

    /// The check words that a dispatch's send half and receive half leave in the handle. Neither is
    /// 0.
    pub(crate) fn handle_tags(&self) -> [u32; 2] {
        let Routing { num_tokens, top_k, alignment, .. } = self.routing;
        [None, Some(alignment)].map(|layout| {
            let mut hasher = DefaultHasher::new();
            (num_tokens, top_k, self.experts_per_rank, self.num_ranks, self.max_forwarded, layout)
                .hash(&mut hasher);
            hasher.finish() as u32 | 1
        })
    }

    /// How many of the handle's first words [`counts`](Self::counts) needs.
    pub(crate) fn counts_len(&self) -> usize {
        self.parts()[..4].iter().sum()
    }

    pub(crate) fn counts(&self, words: &[u32]) -> Counts {
        let (rank_offsets, rest) = words[abi::HANDLE_TAG_WORDS..].split_at(self.num_ranks + 1);
        let (for_expert, offsets) = rest.split_at(self.experts_per_rank);
        let ends = if self.routing.alignment.is_some() { offsets } else { rank_offsets };
        Counts {
            rows: ends[ends.len() - 1] as usize,
            absent: words[abi::ABSENT_TOKENS] as usize,
            from_rank: rank_offsets
                .windows(2)
                .map(|pair| pair[1].saturating_sub(pair[0]) as usize)
                .collect(),
            for_expert: for_expert.iter().map(|&count| count as usize).collect(),
        }
    }
}
