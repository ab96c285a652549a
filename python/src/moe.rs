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

/// Extracted from a tuple: one tensor, the start of each table in it, and the alignment.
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

/// The tensors of the sending or the receiving half of a dispatch or combine.
pub struct Operands {
    rows: Raw,
    hidden: usize,
    ids: Option<Raw>,
    weights: Option<Raw>,
    /// The scales, how many a row has, and whether they are column-major.
    scales: Option<(Raw, usize, bool)>,
    kept_ids: Option<Raw>,
    tables: Option<Tables>,
    load: Option<Raw>,
    placement: Option<Raw>,
    absent: Option<Raw>,
    zero_padding: bool,
    biases: Vec<Raw>,
}

/// Extracted from a dictionary. A derived extraction would raise and catch a `KeyError` for each
/// absent key.
impl FromPyObject<'_, '_> for Operands {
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

/// The value of `key`, or `None` if the key is absent or its value is `None`.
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

impl Operands {
    pub fn dispatch_in<B>(&mut self) -> DispatchIn<'_, B> {
        let args = DispatchIn::new(&self.rows.tensor, self.hidden);
        let args = self.ids.iter().fold(args, |args, ids| args.ids(&ids.tensor));
        let args =
            self.kept_ids.iter_mut().fold(args, |args, copy| args.keep_ids(&mut copy.tensor));
        let args = self.weights.iter().fold(args, |args, weights| args.weights(&weights.tensor));
        let args =
            self.placement.iter().fold(args, |args, placement| args.placement(&placement.tensor));
        self.scales.iter().fold(args, |args, (scales, per_row, column_major)| {
            args.scales(&scales.tensor, *per_row, order(*column_major))
        })
    }

    pub fn dispatch_out<B>(&mut self) -> DispatchOut<'_, B> {
        let mut args = DispatchOut::new(&mut self.rows.tensor, self.hidden);
        args = self.ids.iter_mut().fold(args, |args, ids| args.ids(&mut ids.tensor));
        args =
            self.weights.iter_mut().fold(args, |args, weights| args.weights(&mut weights.tensor));
        args = self.load.iter_mut().fold(args, |args, load| args.load(&mut load.tensor));
        args = self.absent.iter_mut().fold(args, |args, count| args.absent(&mut count.tensor));
        if let Some((scales, per_row, column_major)) = &mut self.scales {
            args = args.scales(&mut scales.tensor, *per_row, order(*column_major));
        }
        if let Some(Tables([counts, offsets, ends, ranks, sources], alignment)) = &mut self.tables {
            args = args
                .counts(counts)
                .offsets(offsets)
                .ends(ends)
                .rank_offsets(ranks)
                .sources(sources);
            args = alignment.iter().fold(args, |args, &alignment| args.align_offsets(alignment));
        }
        if self.zero_padding { args.zero_padding() } else { args }
    }

    pub fn combine_in<B>(&self) -> CombineIn<'_, B> {
        let args = CombineIn::new(&self.rows.tensor, self.hidden);
        self.weights.iter().fold(args, |args, weights| args.carry(&weights.tensor))
    }

    pub fn combine_out<B>(&mut self) -> CombineOut<'_, B> {
        let args = CombineOut::new(&mut self.rows.tensor, self.hidden);
        let args = self.biases.iter().fold(args, |args, bias| args.bias(&bias.tensor));
        self.weights.iter_mut().fold(args, |args, weights| args.carried(&mut weights.tensor))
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

    /// Runs the sending half of a dispatch, the receiving half, or both.
    fn dispatch(
        &self,
        py: Python<'_>,
        routing: Routing,
        mut handle: Raw,
        mut operands: (Option<Operands>, Option<Operands>),
        options: Options,
    ) -> PyResult<()> {
        let routing = routing.get();
        self.run_collective(
            py,
            work!(|it| {
                let (handle, call) = (&mut handle.tensor, options.call());
                let input = operands.0.as_mut().map(Operands::dispatch_in);
                match (input, operands.1.as_mut().map(Operands::dispatch_out)) {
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

    /// How many tokens this rank receives, in all and for each expert.
    fn dispatch_counts(
        &self,
        py: Python<'_>,
        routing: Routing,
        mut handle: Raw,
        options: Options,
    ) -> PyResult<(usize, Vec<usize>)> {
        let routing = routing.get();
        let counts = self.wait_collective(
            py,
            work!(|it| it.dispatch_counts(&routing, &mut handle.tensor, options.call())),
        )?;
        Ok((counts.from_rank.iter().sum(), counts.for_expert))
    }

    /// Runs the sending half of a combine, the receiving half, or both.
    fn combine(
        &self,
        py: Python<'_>,
        routing: Routing,
        handle: Raw,
        mut operands: (Option<Operands>, Option<Operands>),
        options: Options,
    ) -> PyResult<()> {
        let routing = routing.get();
        self.run_collective(
            py,
            work!(|it| {
                let (handle, call) = (&handle.tensor, options.call());
                let input = operands.0.as_ref().map(Operands::combine_in);
                match (input, operands.1.as_mut().map(Operands::combine_out)) {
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
