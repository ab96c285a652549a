//! Dispatch and combine.

use elastic_buffer::RawTensor;
use elastic_buffer::moe::{
    CombineIn, CombineOut, DispatchIn, DispatchOut, Routing as Library, ScaleOrder,
};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use crate::arguments::Options;
use crate::buffer::{Buffer, on, work};
use crate::error::OrRaise;
use crate::tensors::Raw;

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

/// Counts, offsets, ends, the ranks' offsets and sources; and an alignment for the offsets.
struct Tables([RawTensor; 5], Option<usize>);

/// From one tensor, where each begins in it, and the alignment.
impl FromPyObject<'_, '_> for Tables {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (all, starts, alignment): (Raw, [usize; 5], _) = object.extract()?;
        let mut tables = [all.tensor; 5];
        for (index, table) in tables.iter_mut().enumerate() {
            let end = starts.get(index + 1).copied().unwrap_or(all.shape[0]);
            *table = all.tensor.slice(starts[index]..end).or_raise()?;
        }
        Ok(Self(tables, alignment))
    }
}

/// The tensors of one half of a call.
pub struct Side {
    rows: Raw,
    hidden: usize,
    ids: Option<Raw>,
    weights: Option<Raw>,
    /// With the scales of a row, and whether they are column-major.
    scales: Option<(Raw, usize, bool)>,
    kept_ids: Option<Raw>,
    tables: Option<Tables>,
    load: Option<Raw>,
    placement: Option<Raw>,
    absent: Option<Raw>,
    zero_padding: bool,
    biases: Vec<Raw>,
}

/// From a dictionary. A derived extraction would raise and catch a `KeyError` for each absent key.
impl FromPyObject<'_, '_> for Side {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (py, dict) = (object.py(), object.cast::<PyDict>()?);
        Ok(Self {
            rows: object.get_item(intern!(py, "rows"))?.extract()?,
            hidden: object.get_item(intern!(py, "hidden"))?.extract()?,
            ids: optional(&dict, intern!(py, "ids"))?,
            weights: optional(&dict, intern!(py, "weights"))?,
            scales: optional(&dict, intern!(py, "scales"))?,
            kept_ids: optional(&dict, intern!(py, "kept_ids"))?,
            tables: optional(&dict, intern!(py, "tables"))?,
            load: optional(&dict, intern!(py, "load"))?,
            placement: optional(&dict, intern!(py, "placement"))?,
            absent: optional(&dict, intern!(py, "absent"))?,
            zero_padding: optional(&dict, intern!(py, "zero_padding"))?.unwrap_or(false),
            biases: optional(&dict, intern!(py, "biases"))?.unwrap_or_default(),
        })
    }
}

/// `None` if the key is absent, or its value is.
fn optional<'py, T: FromPyObjectOwned<'py>>(
    dict: &Bound<'py, PyDict>,
    key: &Bound<'py, PyString>,
) -> PyResult<Option<T>> {
    let value = dict.get_item(key)?.filter(|value| !value.is_none());
    value.map(|value| value.extract().map_err(Into::into)).transpose()
}

fn order(column_major: bool) -> ScaleOrder {
    if column_major { ScaleOrder::ColumnMajor } else { ScaleOrder::RowMajor }
}

impl Side {
    pub fn dispatch_in<B>(&mut self) -> DispatchIn<'_, B> {
        let side = DispatchIn::new(&self.rows.tensor, self.hidden);
        let side = self.ids.iter().fold(side, |side, ids| side.ids(&ids.tensor));
        let side =
            self.kept_ids.iter_mut().fold(side, |side, copy| side.keep_ids(&mut copy.tensor));
        let side = self.weights.iter().fold(side, |side, weights| side.weights(&weights.tensor));
        let side = self.placement.iter().fold(side, |side, slots| side.placement(&slots.tensor));
        self.scales.iter().fold(side, |side, (scales, per_row, column_major)| {
            side.scales(&scales.tensor, *per_row, order(*column_major))
        })
    }

    pub fn dispatch_out<B>(&mut self) -> DispatchOut<'_, B> {
        let mut side = DispatchOut::new(&mut self.rows.tensor, self.hidden);
        side = self.ids.iter_mut().fold(side, |side, ids| side.ids(&mut ids.tensor));
        side =
            self.weights.iter_mut().fold(side, |side, weights| side.weights(&mut weights.tensor));
        side = self.load.iter_mut().fold(side, |side, load| side.load(&mut load.tensor));
        side = self.absent.iter_mut().fold(side, |side, count| side.absent(&mut count.tensor));
        if let Some((scales, per_row, column_major)) = &mut self.scales {
            side = side.scales(&mut scales.tensor, *per_row, order(*column_major));
        }
        if let Some(Tables([counts, offsets, ends, ranks, sources], alignment)) = &mut self.tables {
            side = side
                .counts(counts)
                .offsets(offsets)
                .ends(ends)
                .rank_offsets(ranks)
                .sources(sources);
            side = alignment.iter().fold(side, |side, &alignment| side.align_offsets(alignment));
        }
        if self.zero_padding { side.zero_padding() } else { side }
    }

    pub fn combine_in<B>(&self) -> CombineIn<'_, B> {
        let side = CombineIn::new(&self.rows.tensor, self.hidden);
        self.weights.iter().fold(side, |side, weights| side.carry(&weights.tensor))
    }

    pub fn combine_out<B>(&mut self) -> CombineOut<'_, B> {
        let side = CombineOut::new(&mut self.rows.tensor, self.hidden);
        let side = self.biases.iter().fold(side, |side, bias| side.bias(&bias.tensor));
        self.weights.iter_mut().fold(side, |side, weights| side.carried(&mut weights.tensor))
    }
}

#[pymethods]
impl Buffer {
    /// A handle's length, and where its tokens' rows begin.
    fn moe_handle(&self, routing: Routing) -> PyResult<(usize, usize)> {
        let routing = &routing.get();
        on!(&*self.get()?, |it| Ok((
            it.moe_handle_len(routing).or_raise()?,
            it.moe_handle_rows(routing).or_raise()?.start
        )))
    }

    /// Either half, or the whole call.
    fn dispatch(
        &self,
        py: Python<'_>,
        routing: Routing,
        mut handle: Raw,
        mut sides: (Option<Side>, Option<Side>),
        how: Options,
    ) -> PyResult<()> {
        let routing = routing.get();
        self.run_collective(
            py,
            work!(|it| {
                let (handle, call) = (&mut handle.tensor, how.call());
                let input = sides.0.as_mut().map(Side::dispatch_in);
                match (input, sides.1.as_mut().map(Side::dispatch_out)) {
                    (Some(input), Some(output)) => {
                        it.dispatch(&routing, handle, input, output, call)
                    }
                    (Some(input), None) => it.dispatch_send(&routing, handle, input, call),
                    (None, Some(output)) => it.dispatch_recv(&routing, handle, output, call),
                    (None, None) => Ok(()),
                }
            }),
        )
    }

    /// The tokens that come, and those for each expert.
    fn dispatch_counts(
        &self,
        py: Python<'_>,
        routing: Routing,
        mut handle: Raw,
        how: Options,
    ) -> PyResult<(usize, Vec<usize>)> {
        let routing = routing.get();
        let counts = self.wait_collective(
            py,
            work!(|it| it.dispatch_counts(&routing, &mut handle.tensor, how.call())),
        )?;
        Ok((counts.from_rank.iter().sum(), counts.for_expert))
    }

    /// Either half, or the whole call.
    fn combine(
        &self,
        py: Python<'_>,
        routing: Routing,
        handle: Raw,
        mut sides: (Option<Side>, Option<Side>),
        how: Options,
    ) -> PyResult<()> {
        let routing = routing.get();
        self.run_collective(
            py,
            work!(|it| {
                let (handle, call) = (&handle.tensor, how.call());
                let input = sides.0.as_ref().map(Side::combine_in);
                match (input, sides.1.as_mut().map(Side::combine_out)) {
                    (Some(input), Some(output)) => {
                        it.combine(&routing, handle, input, output, call)
                    }
                    (Some(input), None) => it.combine_send(&routing, handle, input, call),
                    (None, Some(output)) => it.combine_recv(&routing, handle, output, call),
                    (None, None) => Ok(()),
                }
            }),
        )
    }
}
