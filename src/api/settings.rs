//! `Pipeline` and `Moe`: the settings of those parts of a buffer.

use crate::base::{MAX_SMALL_RANKS, Result};
use crate::memory::{Slabs, Slots};

/// The settings of a buffer's pipeline messages.
///
/// Each rank holds `max_inflight_tensors` slots of `max_tensor_bytes` for each of its peers, and
/// senders write straight into them.
#[derive(Clone, Debug)]
#[must_use]
pub struct Pipeline {
    pub(super) slots: Slots,
    pub(super) peers: Option<Vec<usize>>,
}

impl Pipeline {
    /// Lets `max_inflight_tensors` messages, from 1 to 1,024, be in flight in each direction. By
    /// default a rank's peers are its neighbours on the ring of the group's ranks,
    /// [`prev_rank`](crate::Group::prev_rank) and [`next_rank`](crate::Group::next_rank). Spare
    /// rank slots are not on that ring.
    pub fn new(max_tensor_bytes: usize, max_inflight_tensors: usize) -> Self {
        Self {
            slots: Slots { max_tensor_bytes, max_inflight: max_inflight_tensors, named: 0 },
            peers: None,
        }
    }

    /// The ranks that this one exchanges messages with, in place of its two neighbours. They are
    /// numbered as in the buffer's group, and each must list this rank too. A rank may list itself,
    /// and spare rank slots.
    pub fn peers(self, peers: impl IntoIterator<Item = usize>) -> Self {
        Self { peers: Some(peers.into_iter().collect()), ..self }
    }

    /// Adds up to 16 slots for each peer, for [`pp_acquire`](crate::ElasticBuffer::pp_acquire) and
    /// [`pp_wait`](crate::ElasticBuffer::pp_wait).
    pub fn named_slots(mut self, count: usize) -> Self {
        self.slots.named = count;
        self
    }

    /// The bytes that a rank holds for each of its peers.
    pub fn bytes_per_peer(&self) -> Result<usize> {
        self.slots.check().map(|()| self.slots.bytes())
    }
}

/// The settings of a buffer's [dispatch and combine](crate::moe).
///
/// Each rank holds, for each batch and direction, `max_tokens` rows from every rank. A buffer of more
/// than 64 ranks always [shares slabs](Self::share_slabs), and holds rows on their way to and from
/// other hosts only once for each of a token's [top-k](Self::max_top_k).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Moe {
    pub(super) slabs: Slabs,
    /// Its default depends on the number of ranks.
    max_top_k: Option<usize>,
}

impl Moe {
    /// Up to 262,144 tokens from each rank and 2^24 from all, in rows of up to 1 MiB with their scales.
    pub fn new(max_tokens: usize, max_row_bytes: usize) -> Self {
        let slabs =
            Slabs { max_tokens, max_row_bytes, max_experts: 4096, batches: 2, ..Slabs::default() };
        Self { slabs, max_top_k: None }
    }

    /// How many batches can be between their halves at once, from 1 to 4; by default 2.
    pub fn batches(mut self, batches: usize) -> Self {
        self.slabs.batches = batches;
        self
    }

    /// Halves the memory, by having a batch's dispatches and combines take turns in one area.
    /// Neither may then begin while the other is between its halves, and both count as one
    /// [`Channel`](crate::Channel).
    pub fn share_slabs(mut self) -> Self {
        self.slabs.shared = true;
        self
    }

    /// The most experts of all ranks together, up to 16,384; by default 4,096.
    pub fn max_experts(mut self, max_experts: usize) -> Self {
        self.slabs.max_experts = max_experts;
        self
    }

    /// The most experts of one token, up to 32. That is the default too, except with more than 64
    /// ranks, where it is 8.
    pub fn max_top_k(self, max_top_k: usize) -> Self {
        Self { max_top_k: Some(max_top_k), ..self }
    }

    /// The most tokens that one dispatch brings to a rank, from all ranks together. One that brings
    /// more is an error. Between hosts a rank then holds only so many rows for each batch.
    ///
    /// It implies [`share_slabs`](Self::share_slabs). Between hosts, tokens go straight to their
    /// ranks, and a dispatch's send half waits for the peers' send halves.
    pub fn max_arrivals(mut self, tokens: usize) -> Self {
        self.slabs.max_arrivals = Some(tokens);
        self.share_slabs()
    }

    /// The bytes that a rank of a buffer of up to 64 holds for each rank, itself included.
    pub fn bytes_per_peer(&self) -> Result<usize> {
        let slabs = self.slabs(1, false);
        slabs.check().map(|()| slabs.count() * slabs.bytes())
    }

    pub(super) fn slabs(self, num_ranks: usize, is_large: bool) -> Slabs {
        let usual_top_k = if num_ranks > MAX_SMALL_RANKS { 8 } else { Slabs::MAX_TOP_K };
        let max_top_k = self.max_top_k.unwrap_or(usual_top_k);
        Slabs { num_ranks, max_top_k, shared: self.slabs.shared || is_large, ..self.slabs }
    }
}
