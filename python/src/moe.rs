//! Dispatch and combine.

use elastic_buffer::RawTensor;
use elastic_buffer::moe::{
    CombineIn, CombineOut, DispatchIn, DispatchOut, Routing as Library, ScaleOrder,
};
use pyo3::prelude::*;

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

/// The scales, how many a row has, and whether they are column-major.
type Scales = (Raw, usize, bool);

/// What a dispatch sends: rows, ids, scales, weights, and a placement.
#[derive(FromPyObject)]
struct Sent(Raw, Option<Raw>, Option<Scales>, Option<Raw>, Option<Raw>);

/// What a dispatch receives: rows, ids, scales, weights, each expert's load, and the count of
/// tokens whose expert is absent; and whether to zero the padding.
#[derive(FromPyObject)]
struct Received(Raw, Option<Raw>, Option<Scales>, Option<Raw>, Option<Raw>, Option<Raw>, bool);

/// Where a dispatch's tables begin in the handle's tensor, and each one's start from there; whether
/// to keep the ids; and an alignment for the offsets.
type TableLayout = (usize, [usize; 6], bool, Option<usize>);

/// A dispatch's tables, which follow the library's handle in its tensor.
#[derive(Default)]
struct Tables {
    kept_ids: Option<RawTensor>,
    /// Counts, offsets, ends, the ranks' offsets, and sources.
    received: Option<[RawTensor; 5]>,
    alignment: Option<usize>,
}

impl Tables {
    fn of(handle: &Raw, layout: TableLayout, sent: Option<&Sent>) -> PyResult<Self> {
        let (first, starts, keeps_ids, alignment) = layout;
        let end = |index: usize| starts.get(index + 1).map_or(handle.row_len(), |end| first + end);
        let range = |index: usize| first + starts[index]..end(index);
        let ids = sent.and_then(|Sent(_, ids, ..)| ids.as_ref()).filter(|_| keeps_ids);
        let kept_ids = ids.map(|ids| handle.part_like(range(0), ids)).transpose()?;
        let mut received = [handle.tensor; 5];
        for (index, table) in (1..).zip(&mut received) {
            *table = table.slice(range(index)).or_raise()?;
        }
        Ok(Self { kept_ids, received: Some(received), alignment })
    }
}

/// Applies each builder method whose argument is `Some`.
macro_rules! with {
    ($args:ident: $($some:pat = $option:expr => $method:ident $arguments:tt),* $(,)?) => {
        $(if let Some($some) = $option { $args = $args.$method $arguments; })*
    };
}

fn order(column_major: bool) -> ScaleOrder {
    if column_major { ScaleOrder::ColumnMajor } else { ScaleOrder::RowMajor }
}

impl Sent {
    fn args<'a, B>(&'a self, kept_ids: Option<&'a mut RawTensor>) -> DispatchIn<'a, B> {
        let Self(rows, ids, scales, weights, placement) = self;
        let mut args = DispatchIn::new(&rows.tensor, rows.row_len());
        with!(args:
            it = ids => ids(&it.tensor),
            it = kept_ids => keep_ids(it),
            (it, count, by_column) = scales => scales(&it.tensor, *count, order(*by_column)),
            it = weights => weights(&it.tensor),
            it = placement => placement(&it.tensor),
        );
        args
    }
}

impl Received {
    fn args<'a, B>(
        &'a mut self,
        tables: Option<&'a mut [RawTensor; 5]>,
        alignment: Option<usize>,
    ) -> DispatchOut<'a, B> {
        let Self(rows, ids, scales, weights, load, absent, zero_padding) = self;
        let hidden = rows.row_len();
        let mut args = DispatchOut::new(&mut rows.tensor, hidden);
        with!(args:
            it = ids => ids(&mut it.tensor),
            (it, count, by_column) = scales => scales(&mut it.tensor, *count, order(*by_column)),
            it = weights => weights(&mut it.tensor),
            it = load => load(&mut it.tensor),
            it = absent => absent(&mut it.tensor),
            it = alignment => align_offsets(it),
        );
        if let Some([counts, offsets, ends, ranks, sources]) = tables {
            args = args
                .counts(counts)
                .offsets(offsets)
                .ends(ends)
                .rank_offsets(ranks)
                .sources(sources);
        }
        if *zero_padding { args.zero_padding() } else { args }
    }
}

/// What a combine sends: rows, and weights to carry.
#[derive(FromPyObject)]
struct Results(Raw, Option<Raw>);

impl Results {
    fn args<B>(&self) -> CombineIn<'_, B> {
        let Self(rows, weights) = self;
        let args = CombineIn::new(&rows.tensor, rows.row_len());
        weights.iter().fold(args, |args, weights| args.carry(&weights.tensor))
    }
}

/// What a combine receives: sums and the carried weights; and the biases to add.
#[derive(FromPyObject)]
struct Sums(Raw, Option<Raw>, Vec<Raw>);

impl Sums {
    fn args<B>(&mut self) -> CombineOut<'_, B> {
        let Self(rows, weights, biases) = self;
        let hidden = rows.row_len();
        let args = CombineOut::new(&mut rows.tensor, hidden);
        let args = biases.iter().fold(args, |args, bias| args.bias(&bias.tensor));
        weights.iter_mut().fold(args, |args, weights| args.carried(&mut weights.tensor))
    }
}

#[pymethods]
impl Buffer {
    /// A handle's length, and the most rows that a dispatch can bring.
    fn moe_sizes(&self, routing: Routing) -> PyResult<(usize, usize)> {
        let routing = &routing.get();
        on!(&*self.get()?, |it| Ok((
            it.moe_handle_len(routing).or_raise()?,
            it.moe_max_rows(routing).or_raise()?
        )))
    }

    /// Where the tokens' rows begin in a handle.
    fn moe_handle_rows(&self, routing: Routing) -> PyResult<usize> {
        Ok(on!(&*self.get()?, |it| it.moe_handle_rows(&routing.get())).or_raise()?.start)
    }

    /// Runs the sending half of a dispatch, the receiving half, or both.
    fn dispatch(
        &self,
        py: Python<'_>,
        routing: Routing,
        handle: &Raw,
        tables: Option<TableLayout>,
        halves: (Option<Sent>, Option<Received>),
        options: Options,
    ) -> PyResult<()> {
        let (routing, (sent, mut received)) = (routing.get(), halves);
        let tables = tables.map(|layout| Tables::of(handle, layout, sent.as_ref())).transpose()?;
        let (mut handle, Tables { mut kept_ids, received: mut tables, alignment }) =
            (handle.tensor, tables.unwrap_or_default());
        self.run_collective(
            py,
            work!(|it| {
                let (handle, call) = (&mut handle, options.call());
                let input = sent.as_ref().map(|sent| sent.args(kept_ids.as_mut()));
                match (input, received.as_mut().map(|it| it.args(tables.as_mut(), alignment))) {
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
        mut halves: (Option<Results>, Option<Sums>),
        options: Options,
    ) -> PyResult<()> {
        let routing = routing.get();
        self.run_collective(
            py,
            work!(|it| {
                let (handle, call) = (&handle.tensor, options.call());
                let input = halves.0.as_ref().map(Results::args);
                match (input, halves.1.as_mut().map(Sums::args)) {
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
