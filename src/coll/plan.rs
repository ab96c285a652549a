//! What a caller is told of the cost model's choices.

use super::Collectives;
use super::all_reduce::Problem;
use super::link::{LinkKind, LinkSpeed};
use crate::base::{Algorithm, DType, Operation};
use crate::protocol::{AlgoProto, OpDescriptor};

/// The sizes that are tried are the powers of two in this range.
const SIZE_BITS: std::ops::RangeInclusive<u32> = 4..=30;

/// What a buffer plans its calls for, from [`ElasticBuffer::plan`](crate::ElasticBuffer::plan). It
/// is the same on all ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    /// The slowest kind of link.
    pub link: LinkKind,
    /// Its speed, if it joins GPUs.
    pub speed: Option<LinkSpeed>,
    /// How an all-reduce of plain floats goes: each method in words, after the least power of two of
    /// bytes that takes it. It is empty without a workspace.
    pub all_reduce: Vec<(usize, String)>,
    /// Whether any of those methods leaves rank order, and so rounds partial sums.
    pub rounds_partial_sums: bool,
    /// Whether it has the links and the algorithms of a buffer of more than 64 ranks.
    pub is_large: bool,
}

impl Collectives {
    pub fn plan(&self) -> Plan {
        let has_workspace = self.runtime.layout().sizes.collectives_bytes > 0;
        let descriptor =
            OpDescriptor::new(Operation::AllReduce, DType::F32, AlgoProto::OneShotPush);
        let method = |bytes| {
            let problem = Problem { bytes, ..Problem::default() };
            let (method, _) = self.plan_all_reduce(problem, descriptor, Algorithm::Auto).ok()?;
            Some((bytes, method))
        };
        let sizes = SIZE_BITS.filter(|_| has_workspace).map(|bits| 1 << bits);
        let methods = Vec::from_iter(sizes.filter_map(method));
        let in_words = |&(bytes, method): &(usize, AlgoProto)| {
            (bytes, format!("{}, through {}", method.algorithm(), method.medium()))
        };
        let mut all_reduce = Vec::from_iter(methods.iter().map(in_words));
        all_reduce.dedup_by(|larger, smaller| larger.1 == smaller.1);
        Plan {
            link: self.link.kind,
            speed: self.link.speed,
            all_reduce,
            rounds_partial_sums: methods
                .iter()
                .any(|it| it.1 == AlgoProto::Hierarchical || it.1.is_along_rails()),
            is_large: self.runtime.layout().sizes.is_large,
        }
    }
}
