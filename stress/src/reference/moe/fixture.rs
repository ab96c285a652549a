//! A case's tensors on the device, and its calls.

use elastic_buffer::moe::{CombineIn, CombineOut, DispatchIn, DispatchOut, Routing};
use elastic_buffer::{Backend, Call, DType, ElasticBuffer};

use super::{Case, Payload, Solution};
use crate::harness::buffer::Buffer;
use crate::harness::device::{Span, TestDevice};
use crate::harness::error::Result;

const DISPATCHED: [&str; 8] =
    ["rows", "scales", "ids", "weights", "sources", "counts", "offsets", "rank_offsets"];
const COMBINED: [&str; 2] = ["rows", "carried weights"];

/// Plain and symmetric memory, from which a `Fixture` takes its tensors in order.
#[derive(Clone, Copy)]
pub(crate) struct MoeMemory {
    pub plain: Span,
    pub symmetric: Span,
}

impl MoeMemory {
    fn take(&mut self, symmetric: bool, skew: usize, bytes: usize) -> Span {
        let rest = if symmetric { &mut self.symmetric } else { &mut self.plain };
        let (span, used) = (rest.guarded(skew, bytes), bytes.next_multiple_of(256) + Span::MARGIN);
        *rest = rest.part(used, rest.bytes - used);
        span
    }
}

/// An output tensor, and its expected contents.
#[derive(Clone, Copy)]
struct Output {
    actual: Span,
    expected: Span,
}

/// One rank's tensors for a case. After `new`, call `poison`, `dispatch`, `combine` and `check`,
/// any number of times.
pub(crate) struct Fixture<'a> {
    device: &'a dyn TestDevice,
    buffer: &'a Buffer<'a>,
    case: &'a Case,
    routing: Routing,
    handle: Span,
    /// Dispatch's inputs: rows, scales, ids, weights and the placement.
    tokens: [Span; 5],
    dispatched: [Output; 8],
    /// Combine's inputs: rows, their weights, and the weights that are carried back.
    results: [Span; 3],
    biases: Vec<Span>,
    combined: [Output; 2],
}

impl<'a> Fixture<'a> {
    /// Uploads the case's inputs and expected outputs, and waits for the stream.
    pub fn new(
        device: &'a dyn TestDevice,
        buffer: &'a Buffer<'a>,
        case: &'a Case,
        solution: &Solution,
        memory: &mut MoeMemory,
    ) -> Result<Self> {
        let routing = case.routing(buffer.rank());
        let handle = memory.take(
            false,
            0,
            4 * with_backend!(buffer, |buffer, _| buffer.moe_handle_len(&routing))?,
        );
        // Only rows are misaligned. Symmetric ones must have the same skew on all ranks.
        let skew = if case.misaligned { 4 } else { 0 };
        let [out_rows, y] = [&solution.dispatched[0], &solution.y]
            .map(|bytes| memory.take(case.symmetric, skew, bytes.len()));
        let [x, sums] =
            [&solution.x, &solution.combined[0]].map(|bytes| memory.take(false, skew, bytes.len()));
        let mut outcome = Ok(());
        let mut upload = |to: Option<Span>, bytes: &[u8]| {
            let span = to.unwrap_or_else(|| memory.take(false, 0, bytes.len()));
            outcome =
                std::mem::replace(&mut outcome, Ok(())).and_then(|()| device.upload(span, bytes));
            span
        };
        let Solution { x_scales, ids, weights, placement, y_weights, carry, .. } = solution;
        let tokens = [
            (Some(x), &solution.x),
            (None, x_scales),
            (None, ids),
            (None, weights),
            (None, placement),
        ]
        .map(|(to, bytes)| upload(to, bytes));
        let results = [(Some(y), &solution.y), (None, y_weights), (None, carry)]
            .map(|(to, bytes)| upload(to, bytes));
        let biases = solution.biases.iter().map(|bias| upload(None, bias)).collect();
        let dispatched = solution.dispatched.each_ref().map(|bytes| upload(None, bytes));
        let combined = solution.combined.each_ref().map(|bytes| upload(None, bytes));
        outcome?;
        let mut output = |rows: &mut Option<Span>, expected: Span| Output {
            actual: rows.take().unwrap_or_else(|| memory.take(false, 0, expected.bytes)),
            expected,
        };
        let (mut out_rows, mut sums) = (Some(out_rows), Some(sums));
        let dispatched = dispatched.map(|expected| output(&mut out_rows, expected));
        let combined = combined.map(|expected| output(&mut sums, expected));
        Ok(Self {
            device,
            buffer,
            case,
            routing,
            handle,
            tokens,
            dispatched,
            results,
            biases,
            combined,
        })
    }

    pub fn poison(&self) -> Result<()> {
        self.dispatched
            .iter()
            .chain(&self.combined)
            .try_for_each(|output| self.device.fill(output.actual, None))
    }

    /// Calls `check(actual, expected, id)` on the outputs of dispatch, or else of combine.
    pub fn check(
        &self,
        dispatch: bool,
        check: impl Fn(Span, Span, usize) -> Result<()>,
    ) -> Result<()> {
        let (first, outputs) = if dispatch {
            (0, &self.dispatched[..])
        } else {
            (DISPATCHED.len(), &self.combined[..])
        };
        (first..)
            .zip(outputs)
            .try_for_each(|(id, output)| check(output.actual, output.expected, id))
    }

    /// Names the output that the check `id` compared.
    pub fn describe(&self, id: usize) -> String {
        let (call, output) = DISPATCHED.get(id).map_or_else(
            || ("combine", COMBINED[id - DISPATCHED.len()]),
            |name| ("dispatch", *name),
        );
        format!("{call}'s {output} ({:?})", self.case)
    }

    /// With `replay` it routes by the handle, without ids. With `split` it sends and receives in
    /// two calls.
    pub fn dispatch(&self, replay: bool, split: bool, num_sms: usize) -> Result<()> {
        with_backend!(self.buffer, |buffer, call| self.dispatch_on(
            buffer,
            call.num_sms(num_sms),
            replay,
            split
        ))
    }

    pub fn combine(&self, split: bool, num_sms: usize) -> Result<()> {
        with_backend!(self.buffer, |buffer, call| self.combine_on(
            buffer,
            call.num_sms(num_sms),
            split
        ))
    }

    fn dispatch_on<B: Backend>(
        &self,
        buffer: &ElasticBuffer<B>,
        call: Call<'_, B>,
        replay: bool,
        split: bool,
    ) -> Result<()> {
        let Self { case, routing, .. } = self;
        let (dtype, scale, per_row) = case.format();
        let sent = if matches!(case.payload, Payload::Quantized(_)) { DType::BF16 } else { dtype };
        let [x, x_scales, ids, weights, placement] =
            zip(self.tokens, [sent, scale, case.id_dtype, DType::F32, DType::I32]);
        let types = [
            dtype,
            scale,
            case.id_dtype,
            DType::F32,
            DType::I32,
            DType::I32,
            DType::I32,
            DType::I32,
        ];
        let [rows, scales, local_ids, local_weights, sources, counts, offsets, rank_offsets] =
            &mut zip(self.dispatched.map(|output| output.actual), types);

        let mut input = DispatchIn::new(&x, case.hidden).weights(&weights);
        input = if replay { input } else { input.ids(&ids) };
        input = if case.placed { input.placement(&placement) } else { input };
        input = match case.payload {
            Payload::Plain => input,
            Payload::Quantized(scaling) => input.quantize(scaling),
            _ => input.scales(&x_scales, per_row, case.orders[0]),
        };
        let mut output = DispatchOut::new(rows, case.hidden)
            .ids(local_ids)
            .weights(local_weights)
            .sources(sources);
        output = output.counts(counts).offsets(offsets).rank_offsets(rank_offsets);
        output = if per_row > 0 { output.scales(scales, per_row, case.orders[1]) } else { output };
        output = if case.zero_padding { output.zero_padding() } else { output };

        let handle = &mut self.handle.tensor(DType::I32);
        if !split {
            return Ok(buffer.dispatch(routing, handle, input, output, call)?);
        }
        buffer.dispatch_send(routing, handle, input, call)?;
        Ok(buffer.dispatch_recv(routing, handle, output, call)?)
    }

    fn combine_on<B: Backend>(
        &self,
        buffer: &ElasticBuffer<B>,
        call: Call<'_, B>,
        split: bool,
    ) -> Result<()> {
        let Self { case, routing, .. } = self;
        let [y, weights, carry] = zip(self.results, [case.dtype, DType::F32, DType::F32]);
        let [sums, carried] =
            &mut zip(self.combined.map(|output| output.actual), [case.dtype, DType::F32]);
        let biases: Vec<_> = self.biases.iter().map(|bias| bias.tensor(case.dtype)).collect();
        let mut input = CombineIn::new(&y, case.hidden);
        let mut output = biases.iter().fold(CombineOut::new(sums, case.hidden), CombineOut::bias);
        input = if case.weighted { input.weights(&weights) } else { input };
        if case.carries {
            (input, output) = (input.carry(&carry), output.carried(carried));
        }
        let handle = &self.handle.tensor(DType::I32);
        if !split {
            return Ok(buffer.combine(routing, handle, input, output, call)?);
        }
        buffer.combine_send(routing, handle, input, call)?;
        Ok(buffer.combine_recv(routing, handle, output, call)?)
    }
}

fn zip<const N: usize>(spans: [Span; N], dtypes: [DType; N]) -> [elastic_buffer::RawTensor; N] {
    std::array::from_fn(|index| spans[index].tensor(dtypes[index]))
}
