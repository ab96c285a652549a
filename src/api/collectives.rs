//! The buffer's collectives.

use super::buffer::ElasticBuffer;
use super::call::Call;
use crate::base::{ReduceOp, Result};
use crate::coll::Along;
use crate::device::{Backend, Erased, Tensor, TensorMut};

/// What follows the sum in [`ElasticBuffer::all_reduce_rms_norm`].
#[must_use]
pub struct RmsNorm<'t, B> {
    residual: Erased<'t, B>,
    weight: Erased<'t, B>,
    epsilon: f32,
}

impl<'t, B> RmsNorm<'t, B> {
    /// `residual` is like the input, and `weight` is one row of it, of up to 1 MiB. Ranks may
    /// differ in the values of all three.
    pub fn new(
        residual: &'t mut (impl TensorMut<B> + ?Sized),
        weight: &'t (impl Tensor<B> + ?Sized),
        epsilon: f32,
    ) -> Self {
        Self { residual: residual.erase_mut(), weight: weight.erase(), epsilon }
    }
}

impl<B> std::fmt::Debug for RmsNorm<'_, B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("RmsNorm").field("epsilon", &self.epsilon).finish_non_exhaustive()
    }
}

impl<B: Backend> ElasticBuffer<B> {
    /// Holds the stream until every rank's stream has reached its barrier. What a rank wrote
    /// before the barrier, to its own or a peer's symmetric tensors, can be read after it.
    pub fn barrier<'a>(&self, call: impl Into<Call<'a, B>>) -> Result<()> {
        self.report(self.epoch_state()?.collectives.barrier(&call.into().options))
    }

    /// A [`barrier`](Self::barrier) that holds the calling thread as well. It cannot be captured.
    pub fn barrier_blocking<'a>(&self, call: impl Into<Call<'a, B>>) -> Result<()> {
        let call = call.into();
        let runtime = &self.epoch_state()?.runtime;
        self.report(
            runtime.or_fail(runtime.refuse_capture(call.options.stream, "barrier_blocking")),
        )?;
        self.barrier(call)?;
        self.synchronize(call)
    }

    /// Combines every rank's `input` into `output`, with the same bits on all ranks.
    ///
    /// All ranks must give the same length, type and `op`. If both tensors are
    /// [symmetric](Self::alloc), they must be so at the same places on all ranks, and large ones
    /// then skip the workspace.
    pub fn all_reduce<'a>(
        &self,
        input: &(impl Tensor<B> + ?Sized),
        output: &mut (impl TensorMut<B> + ?Sized),
        op: ReduceOp,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        self.report(self.epoch_state()?.collectives.all_reduce(
            &input.borrow_raw(call.cudarc()),
            &output.borrow_raw_mut(call.cudarc()),
            op,
            &call.options,
        ))
    }

    /// An [`all_reduce`](Self::all_reduce) whose result replaces its input.
    pub fn all_reduce_in_place<'a>(
        &self,
        tensor: &mut (impl TensorMut<B> + ?Sized),
        op: ReduceOp,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        let tensor = tensor.borrow_raw_mut(call.cudarc());
        self.report(self.epoch_state()?.collectives.all_reduce(&tensor, &tensor, op, &call.options))
    }

    /// Sums every rank's `input` and adds that to the residual, in one kernel with what follows:
    /// each row of `output` becomes the residual's row, over the root of its mean square plus
    /// epsilon, times the weight.
    ///
    /// It takes f16, bf16 and f32, and computes in f32. The sum is rounded as an
    /// [`all_reduce`](Self::all_reduce)'s, and the residual before it is normalised.
    pub fn all_reduce_rms_norm<'a>(
        &self,
        input: &(impl Tensor<B> + ?Sized),
        output: &mut (impl TensorMut<B> + ?Sized),
        norm: RmsNorm<'_, B>,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        let stream = call.cudarc();
        self.report(self.epoch_state()?.collectives.all_reduce_norm(
            [&input.borrow_raw(stream), &output.borrow_raw_mut(stream)],
            [&norm.residual.borrow_raw(stream), &norm.weight.borrow_raw(stream)],
            norm.epsilon,
            &call.options,
        ))
    }

    /// Joins every rank's `input` in `output`, in rank order. An inactive rank's part stays as it
    /// is.
    ///
    /// If `output` is [symmetric](Self::alloc), it must be so at the same place on all ranks, and
    /// a large one then skips the workspace. A raw `input` may be this rank's part of `output`, if
    /// that is in one piece.
    pub fn all_gather<'a>(
        &self,
        input: &(impl Tensor<B> + ?Sized),
        output: &mut (impl TensorMut<B> + ?Sized),
        along: Along<'_>,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        let (input, output) =
            (input.borrow_raw(call.cudarc()), output.borrow_raw_mut(call.cudarc()));
        self.report(self.epoch_state()?.collectives.all_gather(
            &input,
            &output,
            along,
            &call.options,
        ))
    }

    /// Combines every rank's `input` as [`all_reduce`](Self::all_reduce) does, and leaves each
    /// rank its share of the result.
    ///
    /// If `input` is [symmetric](Self::alloc), it must be so at the same place on all ranks, and
    /// a large one then skips the workspace. A raw `output` may be this rank's part of `input`, if
    /// that is in one piece.
    pub fn reduce_scatter<'a>(
        &self,
        input: &(impl Tensor<B> + ?Sized),
        output: &mut (impl TensorMut<B> + ?Sized),
        op: ReduceOp,
        along: Along<'_>,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        let (input, output) =
            (input.borrow_raw(call.cudarc()), output.borrow_raw_mut(call.cudarc()));
        self.report(self.epoch_state()?.collectives.reduce_scatter(
            &input,
            &output,
            op,
            along,
            &call.options,
        ))
    }

    /// Copies rank `root`'s tensor to every other's. A symmetric one must be so on all ranks.
    pub fn broadcast<'a>(
        &self,
        tensor: &mut (impl TensorMut<B> + ?Sized),
        root: usize,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        self.report(self.epoch_state()?.collectives.broadcast_or_reduce(
            &tensor.borrow_raw_mut(call.cudarc()),
            None,
            root,
            &call.options,
        ))
    }

    /// Combines every rank's tensor into rank `root`'s, and leaves the others as they are. A
    /// symmetric one must be so on all ranks.
    pub fn reduce<'a>(
        &self,
        tensor: &mut (impl TensorMut<B> + ?Sized),
        op: ReduceOp,
        root: usize,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        self.report(self.epoch_state()?.collectives.broadcast_or_reduce(
            &tensor.borrow_raw_mut(call.cudarc()),
            Some(op),
            root,
            &call.options,
        ))
    }

    /// Cuts `input` into equal parts, one for each rank, and joins those for this rank in `output`.
    /// An inactive rank's part of that stays as it is.
    pub fn all_to_all<'a>(
        &self,
        input: &(impl Tensor<B> + ?Sized),
        output: &mut (impl TensorMut<B> + ?Sized),
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        let (input, output) =
            (input.borrow_raw(call.cudarc()), output.borrow_raw_mut(call.cudarc()));
        self.report(self.epoch_state()?.collectives.all_to_all(
            [&input, &output],
            None,
            &call.options,
        ))
    }

    /// An [`all_to_all`](Self::all_to_all) that sends `input_lens[r]` elements to rank `r`, and
    /// gets `output_lens[r]` from it. The two ranks of each pair must agree.
    pub fn all_to_all_uneven<'a>(
        &self,
        input: &(impl Tensor<B> + ?Sized),
        input_lens: &[usize],
        output: &mut (impl TensorMut<B> + ?Sized),
        output_lens: &[usize],
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        let (input, output) =
            (input.borrow_raw(call.cudarc()), output.borrow_raw_mut(call.cudarc()));
        self.report(self.epoch_state()?.collectives.all_to_all(
            [&input, &output],
            Some([input_lens, output_lens]),
            &call.options,
        ))
    }
}
