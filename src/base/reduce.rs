//! The caller's choices for a reduction: the operation, the algorithm and the order of sums.

use std::fmt;

use serde::{Deserialize, Serialize};

/// How the ranks' elements are combined.
///
/// On [`Bool`](crate::Bool), `Sum` and `Max` are a logical or, and `Prod` and `Min` a logical and.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap on overflow.
    Sum,
    /// The least; NaN if any is NaN.
    Min,
    /// The greatest; NaN if any is NaN.
    Max,
    /// The sum divided by the number of active ranks, before rounding. It is right even where the
    /// sum would overflow. Integers truncate towards zero.
    Avg,
    /// The product. Integers wrap on overflow.
    Prod,
    /// The bitwise and, of integers or truth values.
    BitAnd,
    /// The bitwise or, of integers or truth values.
    BitOr,
    /// The bitwise exclusive or, of integers or truth values.
    BitXor,
}

impl ReduceOp {
    pub(crate) const ALL: [Self; 8] = {
        use ReduceOp::*;
        [Sum, Min, Max, Avg, Prod, BitAnd, BitOr, BitXor]
    };
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["sum", "min", "max", "avg", "prod", "bit-and", "bit-or", "bit-xor"][*self as usize])
    }
}

/// How a collective moves its data. All give the same bits, except that `Auto` may use the freedom
/// of [`Reduction::Fast`].
///
/// In one shot every rank reduces the whole tensor. In two shots each reduces one shard, which all
/// then gather: one more round of communication, but far fewer bytes. Pulling needs mapped peers.
/// Collectives other than all-reduce have one shot, and heed only the choice of pushing or pulling.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// Whichever a cost model expects to be fastest.
    #[default]
    Auto,
    /// Every rank reads every input.
    OneShotPull,
    /// Every rank writes its input to all.
    OneShotPush,
    /// Every rank reads its shard of every input.
    TwoShotPull,
    /// Every rank writes each shard of its input to the rank that reduces it.
    TwoShotPush,
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::OneShotPull => "one-shot-pull",
            Self::OneShotPush => "one-shot-push",
            Self::TwoShotPull => "two-shot-pull",
            Self::TwoShotPush => "two-shot-push",
        })
    }
}

/// The promise that a buffer makes about the order of a sum.
///
/// 16-bit floats are summed in f32. Within one host both choices agree, and round once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Reduction {
    /// A sum is the same on all ranks and from run to run, but its order may follow the topology:
    /// across hosts, a large all-reduce and a combine sum within each host first, and round there
    /// too.
    #[default]
    Fast,
    /// Sums are in rank order: the same bits for every algorithm, size, route and back end, except
    /// for a NaN's payload.
    RankOrder,
}
