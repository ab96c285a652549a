//! The buffer's dispatch and combine calls.

use std::ops::Range;

use super::buffer::ElasticBuffer;
use super::call::Call;
use crate::base::Result;
use crate::device::{Backend, Tensor, TensorMut, TensorRef};
use crate::moe::{
    Borrowed, CombineIn, CombineOut, Counts, DispatchIn, DispatchOut, Operands, Routing,
};

impl<B: Backend> ElasticBuffer<B> {
    /// How many `i32` a handle needs for this routing. That length is enough for fewer tokens too.
    pub fn moe_handle_len(&self, routing: &Routing) -> Result<usize> {
        self.report(self.epoch_state()?.moe.moe_plan(routing).map(|plan| plan.handle_len()))
    }

    /// The most rows that a dispatch can bring to one rank, when every rank sends `max_tokens`
    /// tokens.
    pub fn moe_max_rows(&self, routing: &Routing) -> Result<usize> {
        self.report(self.epoch_state()?.moe.moe_plan(routing).map(|plan| plan.max_rows()))
    }

    /// The part of a handle in which a [grouped](Routing::grouped) dispatch records each token's
    /// output rows. It has top-k `i32` for each token that this rank received, ordered by source
    /// rank and token. Each is the row for that choice of expert, or a negative number if the
    /// expert is on another rank or an earlier choice named it.
    pub fn moe_handle_rows(&self, routing: &Routing) -> Result<Range<usize>> {
        self.report(self.epoch_state()?.moe.moe_plan(routing).map(|plan| plan.rows_in_handle()))
    }

    /// Sends each token once to every rank that has one of its experts.
    ///
    /// If the output rows are [symmetric](Self::alloc), peers write straight into them. All ranks
    /// must then give the same offset and layout, and none may split the call into halves.
    ///
    /// If it fails or is skipped, the counts and offsets are 0, and all other outputs have all-one
    /// bits.
    pub fn dispatch<'a>(
        &self,
        routing: &Routing,
        handle: &mut (impl TensorMut<B> + ?Sized),
        input: DispatchIn<'_, B>,
        output: DispatchOut<'_, B>,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        self.dispatch_halves(
            routing,
            &handle.borrow_raw_mut(call.cudarc()),
            Some(input.0),
            Some(output.0),
            call,
        )
    }

    /// The first half of a [`dispatch`](Self::dispatch). It waits only until the peers have
    /// received this batch's previous dispatch. Once it has run on the stream, the input may be
    /// overwritten.
    pub fn dispatch_send<'a>(
        &self,
        routing: &Routing,
        handle: &mut (impl TensorMut<B> + ?Sized),
        input: DispatchIn<'_, B>,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        self.dispatch_halves(
            routing,
            &handle.borrow_raw_mut(call.cudarc()),
            Some(input.0),
            None,
            call,
        )
    }

    /// The second half of a [`dispatch`](Self::dispatch), with the first's routing and handle.
    pub fn dispatch_recv<'a>(
        &self,
        routing: &Routing,
        handle: &mut (impl TensorMut<B> + ?Sized),
        output: DispatchOut<'_, B>,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        self.dispatch_halves(
            routing,
            &handle.borrow_raw_mut(call.cudarc()),
            None,
            Some(output.0),
            call,
        )
    }

    /// Blocks the thread until a dispatch's counts are known. Call it after the dispatch, or
    /// between its halves. Between the halves it lets the caller size the outputs exactly, and
    /// writes the counts to the handle. It cannot be captured.
    pub fn dispatch_counts<'a>(
        &self,
        routing: &Routing,
        handle: &mut (impl TensorMut<B> + ?Sized),
        call: impl Into<Call<'a, B>>,
    ) -> Result<Counts> {
        let call = call.into();
        self.report(self.epoch_state()?.moe.dispatch_counts(
            routing,
            &handle.borrow_raw_mut(call.cudarc()),
            &call.options,
        ))
    }

    /// Sums each token's rows at its source rank, in f32. Each rank first sums its own rows of the
    /// token, in the order of the token's choices. The source adds those sums in rank order, and
    /// then the biases.
    ///
    /// If the input rows are [symmetric](Self::alloc), not grouped and not weighted, peers read
    /// them in place. All ranks must then give the same offset, and none may split the call into
    /// halves.
    pub fn combine<'a>(
        &self,
        routing: &Routing,
        handle: &(impl Tensor<B> + ?Sized),
        input: CombineIn<'_, B>,
        output: CombineOut<'_, B>,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        self.combine_halves(
            routing,
            &handle.borrow_raw(call.cudarc()),
            Some(input.0),
            Some(output.0),
            call,
        )
    }

    /// The first half of a [`combine`](Self::combine). It waits only until the peers have received
    /// this batch's previous combine. Once it has run on the stream, the input may be overwritten.
    pub fn combine_send<'a>(
        &self,
        routing: &Routing,
        handle: &(impl Tensor<B> + ?Sized),
        input: CombineIn<'_, B>,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        self.combine_halves(routing, &handle.borrow_raw(call.cudarc()), Some(input.0), None, call)
    }

    /// The second half of a [`combine`](Self::combine), with the first's routing and handle.
    pub fn combine_recv<'a>(
        &self,
        routing: &Routing,
        handle: &(impl Tensor<B> + ?Sized),
        output: CombineOut<'_, B>,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        self.combine_halves(routing, &handle.borrow_raw(call.cudarc()), None, Some(output.0), call)
    }

    fn dispatch_halves(
        &self,
        routing: &Routing,
        handle: &TensorRef<'_>,
        input: Option<Borrowed<'_, B>>,
        output: Option<Borrowed<'_, B>>,
        call: Call<'_, B>,
    ) -> Result<()> {
        let (input, output) = (borrow_raw(input, call), borrow_raw(output, call));
        self.report(self.epoch_state()?.moe.dispatch(
            routing,
            handle,
            [input.as_ref(), output.as_ref()],
            &call.options,
        ))
    }

    fn combine_halves(
        &self,
        routing: &Routing,
        handle: &TensorRef<'_>,
        input: Option<Borrowed<'_, B>>,
        output: Option<Borrowed<'_, B>>,
        call: Call<'_, B>,
    ) -> Result<()> {
        let (input, output) = (borrow_raw(input, call), borrow_raw(output, call));
        self.report(self.epoch_state()?.moe.combine(
            routing,
            handle,
            [input.as_ref(), output.as_ref()],
            &call.options,
        ))
    }
}

fn borrow_raw<'a: 's, 's, B>(
    tensors: Option<Borrowed<'a, B>>,
    call: Call<'s, B>,
) -> Option<Operands<'s>> {
    tensors.map(|tensors| tensors.map(|tensor| tensor.borrow_raw(call.cudarc())))
}
