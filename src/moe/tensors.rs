//! The tensors that dispatch and combine take.

use std::fmt;

use super::operands::{Operand, Tensors};
use crate::device::{Erased, Tensor, TensorMut};

pub(crate) type Borrowed<'a, B> = Tensors<Erased<'a, B>>;

/// How a tensor of scales lies in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ScaleOrder {
    /// A row's scales are together.
    RowMajor,
    /// A column's scales are together. The stride between columns is the tensor's length divided by
    /// the scales of a row.
    ColumnMajor,
}

/// How quantising chooses the scale of 128 values. A value is its fp8 times the scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scaling {
    /// The values' largest magnitude, or 1e-4 if that is more, divided by 448.
    Tight,
    /// The `Tight` scale, rounded up to a power of two.
    PowerOfTwo,
}

macro_rules! operand_builders {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[must_use]
        pub struct $name<'a, B>(pub(crate) Borrowed<'a, B>);

        impl<B> fmt::Debug for $name<'_, B> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_struct(stringify!($name)).field("hidden", &self.0.hidden).finish_non_exhaustive()
            }
        }
    )*};
}

operand_builders! {
    /// A rank's tokens.
    DispatchIn;
    /// Where the tokens for a rank's experts go. It is an error if any tensor has too few rows.
    DispatchOut;
    /// The experts' results, in the rows that the dispatch gave.
    CombineIn;
    /// Where the tokens' sums go.
    CombineOut;
}

impl<'a, B> DispatchIn<'a, B> {
    /// A row of `hidden` elements for each token, of any type.
    pub fn new(rows: &'a (impl Tensor<B> + ?Sized), hidden: usize) -> Self {
        Self(Tensors::new(rows.erase(), hidden))
    }

    /// Each token's top-k experts, as `i32`, `u32` or `i64`, with -1 or all bits set for none.
    /// Without them, the dispatch replays the routing that its handle has.
    pub fn ids(self, ids: &'a (impl Tensor<B> + ?Sized)) -> Self {
        Self(self.0.with(Operand::Ids, ids.erase()))
    }

    /// Copies the ids to a tensor of their type, for a caller who is about to overwrite them.
    pub fn keep_ids(self, copy: &'a mut (impl TensorMut<B> + ?Sized)) -> Self {
        Self(self.0.with(Operand::KeptIds, copy.erase_mut()))
    }

    /// An `f32` for each id.
    pub fn weights(self, weights: &'a (impl Tensor<B> + ?Sized)) -> Self {
        Self(self.0.with(Operand::Weights, weights.erase()))
    }

    /// An `i32` for each expert: its rank times
    /// [`experts_per_rank`](super::Routing::experts_per_rank) plus its number there, or -1 to drop
    /// it. The kernel reads it, so it can change between replays.
    pub fn placement(self, slots: &'a (impl Tensor<B> + ?Sized)) -> Self {
        Self(self.0.with(Operand::Placement, slots.erase()))
    }

    /// `per_row` scales of any type, which travel with each row unchanged.
    pub fn scales(
        self,
        scales: &'a (impl Tensor<B> + ?Sized),
        per_row: usize,
        order: ScaleOrder,
    ) -> Self {
        Self(
            Tensors { scales: (per_row, order == ScaleOrder::ColumnMajor), ..self.0 }
                .with(Operand::Scales, scales.erase()),
        )
    }

    /// Sends bf16 rows as fp8 e4m3, with an `f32` scale for each 128 values. The rows must be
    /// aligned to 16 bytes, and `hidden` a multiple of 128.
    pub fn quantize(self, scaling: Scaling) -> Self {
        Self(Tensors { quantize: Some(scaling == Scaling::PowerOfTwo), ..self.0 })
    }
}

impl<'a, B> DispatchOut<'a, B> {
    /// Rows of `hidden` elements, of the type that travels. Those past the last are left alone.
    pub fn new(rows: &'a mut (impl TensorMut<B> + ?Sized), hidden: usize) -> Self {
        Self(Tensors::new(rows.erase_mut(), hidden))
    }

    /// Each row's top-k experts by their numbers on this rank, with -1 for those elsewhere; or in
    /// the grouped layout, its one expert. All the rest of the tensor becomes -1.
    pub fn ids(self, ids: &'a mut (impl TensorMut<B> + ?Sized)) -> Self {
        Self(self.0.with(Operand::Ids, ids.erase_mut()))
    }

    /// An `f32` for each of those ids, and 0 for -1. An expert that a token names twice has one
    /// grouped row, with the sum of the weights.
    pub fn weights(self, weights: &'a mut (impl TensorMut<B> + ?Sized)) -> Self {
        Self(self.0.with(Operand::Weights, weights.erase_mut()))
    }

    /// Each row's scales, which must be asked for if they travel.
    pub fn scales(
        self,
        scales: &'a mut (impl TensorMut<B> + ?Sized),
        per_row: usize,
        order: ScaleOrder,
    ) -> Self {
        Self(
            Tensors { scales: (per_row, order == ScaleOrder::ColumnMajor), ..self.0 }
                .with(Operand::Scales, scales.erase_mut()),
        )
    }

    /// An `i32` for each row: its source rank times `max_tokens`, plus its token; -1 for padding.
    pub fn sources(self, sources: &'a mut (impl TensorMut<B> + ?Sized)) -> Self {
        Self(self.0.with(Operand::Sources, sources.erase_mut()))
    }

    /// An `i32` for each of this rank's experts: its tokens.
    pub fn counts(self, counts: &'a mut (impl TensorMut<B> + ?Sized)) -> Self {
        Self(self.0.with(Operand::Counts, counts.erase_mut()))
    }

    /// An `i32` for each of this rank's experts, and one more: the sum of the aligned counts before
    /// it. In the grouped layout that is its first row, and the last is the padded total.
    pub fn offsets(self, offsets: &'a mut (impl TensorMut<B> + ?Sized)) -> Self {
        Self(self.0.with(Operand::Offsets, offsets.erase_mut()))
    }

    /// Aligns the counts in the [`offsets`](Self::offsets) as [`grouped`](super::Routing::grouped)
    /// would, for a caller who groups the rows itself.
    pub fn align_offsets(self, alignment: usize) -> Self {
        Self(Tensors { alignment: Some(alignment), ..self.0 })
    }

    /// An `i32` for each of this rank's experts: its offset plus its count.
    pub fn ends(self, ends: &'a mut (impl TensorMut<B> + ?Sized)) -> Self {
        Self(self.0.with(Operand::Ends, ends.erase_mut()))
    }

    /// An `i32` for each rank, and one more: the tokens from the ranks before it.
    pub fn rank_offsets(self, offsets: &'a mut (impl TensorMut<B> + ?Sized)) -> Self {
        Self(self.0.with(Operand::RankOffsets, offsets.erase_mut()))
    }

    /// A 32-bit or 64-bit integer for each of this rank's experts, to which its count is added.
    pub fn load(self, load: &'a mut (impl TensorMut<B> + ?Sized)) -> Self {
        Self(self.0.with(Operand::Load, load.erase_mut()))
    }

    /// One `i32`: how many of this rank's own tokens lost an expert, because its rank is
    /// [inactive](crate::ElasticBuffer::recover). Asking for this is the choice to go on without
    /// those experts, as if their ids were -1. Otherwise such a token is an
    /// [`AbsentExpert`](crate::ErrorKind::AbsentExpert).
    pub fn absent(self, count: &'a mut (impl TensorMut<B> + ?Sized)) -> Self {
        Self(self.0.with(Operand::Absent, count.erase_mut()))
    }

    /// Zeroes the rows and scales between the experts of the grouped layout.
    pub fn zero_padding(self) -> Self {
        Self(Tensors { zero_padding: true, ..self.0 })
    }
}

impl<'a, B> CombineIn<'a, B> {
    /// Rows of `hidden` bf16, f16 or f32. Padding is never read.
    pub fn new(rows: &'a (impl Tensor<B> + ?Sized), hidden: usize) -> Self {
        Self(Tensors::new(rows.erase(), hidden))
    }

    /// An `f32` for each row, by which it is multiplied.
    pub fn weights(self, weights: &'a (impl Tensor<B> + ?Sized)) -> Self {
        Self(self.0.with(Operand::Weights, weights.erase()))
    }

    /// `f32` values in the shape of [the dispatch's weights](DispatchOut::weights), to be carried
    /// back unchanged, as their gradients are.
    pub fn carry(self, weights: &'a (impl Tensor<B> + ?Sized)) -> Self {
        Self(self.0.with(Operand::Carried, weights.erase()))
    }
}

impl<'a, B> CombineOut<'a, B> {
    /// A row of `hidden` for each token, of the input's type. A token without experts gets zeros.
    pub fn new(rows: &'a mut (impl TensorMut<B> + ?Sized), hidden: usize) -> Self {
        Self(Tensors::new(rows.erase_mut(), hidden))
    }

    /// Adds a tensor like the output. It can be given twice.
    pub fn bias(self, bias: &'a (impl Tensor<B> + ?Sized)) -> Self {
        let operand = if self.0.has(Operand::Bias) { Operand::SecondBias } else { Operand::Bias };
        Self(
            Tensors { extra_bias: self.0.has(Operand::SecondBias), ..self.0 }
                .with(operand, bias.erase()),
        )
    }

    /// An `f32` for each token and choice: what its expert's rank [carried](CombineIn::carry), or
    /// 0.
    pub fn carried(self, weights: &'a mut (impl TensorMut<B> + ?Sized)) -> Self {
        Self(self.0.with(Operand::Carried, weights.erase_mut()))
    }
}
