//! The arguments of dispatch and combine.

use elastic_buffer::moe::{
    CombineIn, CombineOut, DispatchIn, DispatchOut, Routing as Library, ScaleOrder,
};
use pyo3::prelude::*;

use crate::arguments::Raw;

/// Tokens, experts, top-k, the alignment if grouped, and whether sums are exact.
#[derive(Clone, Copy, FromPyObject)]
pub struct Routing(usize, usize, usize, Option<usize>, bool);

impl Routing {
    pub fn get(self) -> Library {
        let Self(num_tokens, num_experts, top_k, alignment, exact_sums) = self;
        let routing = Library::new(num_tokens, num_experts, top_k);
        let routing = alignment.into_iter().fold(routing, Library::grouped);
        if exact_sums { routing.exact_sums() } else { routing }
    }
}

/// The tensors of one half of a call.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Side {
    rows: Raw,
    hidden: usize,
    #[pyo3(default)]
    ids: Option<Raw>,
    #[pyo3(default)]
    weights: Option<Raw>,
    /// With the scales of a row, and whether they are column-major.
    #[pyo3(default)]
    scales: Option<(Raw, usize, bool)>,
    /// Sources, counts, offsets and the ranks' offsets.
    #[pyo3(default)]
    layout: Option<[Raw; 4]>,
    #[pyo3(default)]
    load: Option<Raw>,
    #[pyo3(default)]
    zero_padding: bool,
    #[pyo3(default)]
    biases: Vec<Raw>,
}

fn order(column_major: bool) -> ScaleOrder {
    if column_major { ScaleOrder::ColumnMajor } else { ScaleOrder::RowMajor }
}

impl Side {
    pub fn dispatch_in<B>(&self) -> DispatchIn<'_, B> {
        let side = DispatchIn::new(&self.rows.0, self.hidden);
        let side = self.ids.iter().fold(side, |side, ids| side.ids(&ids.0));
        let side = self.weights.iter().fold(side, |side, weights| side.weights(&weights.0));
        self.scales.iter().fold(side, |side, (scales, per_row, column_major)| {
            side.scales(&scales.0, *per_row, order(*column_major))
        })
    }

    pub fn dispatch_out<B>(&mut self) -> DispatchOut<'_, B> {
        let mut side = DispatchOut::new(&mut self.rows.0, self.hidden);
        side = self.ids.iter_mut().fold(side, |side, ids| side.ids(&mut ids.0));
        side = self.weights.iter_mut().fold(side, |side, weights| side.weights(&mut weights.0));
        side = self.load.iter_mut().fold(side, |side, load| side.load(&mut load.0));
        if let Some((Raw(scales), per_row, column_major)) = &mut self.scales {
            side = side.scales(scales, *per_row, order(*column_major));
        }
        if let Some([Raw(sources), Raw(counts), Raw(offsets), Raw(ranks)]) = &mut self.layout {
            side = side.sources(sources).counts(counts).offsets(offsets).rank_offsets(ranks);
        }
        if self.zero_padding { side.zero_padding() } else { side }
    }

    pub fn combine_in<B>(&self) -> CombineIn<'_, B> {
        let side = CombineIn::new(&self.rows.0, self.hidden);
        self.weights.iter().fold(side, |side, weights| side.carry(&weights.0))
    }

    pub fn combine_out<B>(&mut self) -> CombineOut<'_, B> {
        let side = CombineOut::new(&mut self.rows.0, self.hidden);
        let side = self.biases.iter().fold(side, |side, bias| side.bias(&bias.0));
        self.weights.iter_mut().fold(side, |side, weights| side.carried(&mut weights.0))
    }
}
