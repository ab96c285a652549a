//! The header of a dispatch or a combine: what its ranks must agree on.

use std::fmt;

use super::abi;
use super::abi::{HEADER_WORDS, MoeMode};
use crate::base::DType;

/// In the header's last word, the alignment lies above any heap offset.
const ALIGNMENT_SHIFT: u32 = 46;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum MoeOp {
    Dispatch,
    Combine,
}

impl MoeOp {
    pub fn name(self) -> &'static str {
        ["dispatch", "combine"][self as usize]
    }

    pub fn half_name(self, receives: bool) -> &'static str {
        [["dispatch_send", "dispatch_recv"], ["combine_send", "combine_recv"]][self as usize]
            [usize::from(receives)]
    }
}

/// The form in which a call's rows travel.
#[derive(Clone, Copy)]
pub(crate) struct RowFormat {
    pub dtype: DType,
    /// The bytes of a row, and of its scales.
    pub data_bytes: usize,
    pub scale_bytes: usize,
    /// The flags that all ranks must give alike.
    pub shared_mode: MoeMode,
    /// Where the rows on the experts' side lie in the heap, if peers use them there.
    pub zero_copy: Option<u64>,
}

/// The four words have the operation and its flags, the routing, a row's bytes, and a zero-copy
/// call's layout.
#[derive(Clone, Copy)]
pub(crate) struct MoeHeader(pub [u64; HEADER_WORDS]);

impl MoeHeader {
    pub fn new(
        op: MoeOp,
        format: RowFormat,
        [top_k, experts_per_rank]: [usize; 2],
        alignment: Option<usize>,
    ) -> Self {
        let RowFormat { dtype, data_bytes, scale_bytes, shared_mode, zero_copy } = format;
        let code = [abi::OP_DISPATCH, abi::OP_COMBINE][op as usize];
        Self([
            u64::from(code) | (dtype as u64) << 8 | u64::from(shared_mode.bits()) << 32,
            top_k as u64 | (experts_per_rank as u64) << 32,
            data_bytes as u64 | (scale_bytes as u64) << 32,
            // A sender that writes rows to their final position must know their layout.
            zero_copy.map_or(0, |offset| {
                (offset + 1) | (alignment.unwrap_or(0) as u64) << ALIGNMENT_SHIFT
            }),
        ])
    }
}

impl fmt::Display for MoeHeader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [what, routing, bytes, layout] = self.0;
        let op = if abi::header_operation(what) == abi::OP_COMBINE {
            MoeOp::Combine
        } else {
            MoeOp::Dispatch
        };
        let dtype = DType::ALL
            .get(usize::from((what >> 8) as u8))
            .map(DType::to_string)
            .unwrap_or_default();
        let (top_k, experts, data, scales) =
            (routing as u32, routing >> 32, bytes as u32, bytes >> 32);
        write!(
            f,
            "{}(top {top_k}, {experts} experts a rank, rows of {data} bytes of {dtype}",
            op.name()
        )?;
        let (mode, alignment) =
            (MoeMode::from_bits_retain((what >> 32) as u32), layout >> ALIGNMENT_SHIFT);
        let extras = [
            (scales != 0).then(|| format!("{scales} bytes of scales")),
            mode.contains(MoeMode::EXACT).then(|| "exact sums".into()),
            mode.contains(MoeMode::CARRIES).then(|| "carried weights".into()),
            (layout % (1 << ALIGNMENT_SHIFT))
                .checked_sub(1)
                .map(|offset| format!("at symmetric offset {offset}")),
            (alignment != 0).then(|| format!("grouped by {alignment}")),
        ];
        extras.into_iter().flatten().try_for_each(|extra| write!(f, ", {extra}"))?;
        f.write_str(")")
    }
}
