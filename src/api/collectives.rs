//! The buffer's collectives.

use super::buffer::ElasticBuffer;
use super::call::Call;
use crate::base::{Operation, ReduceOp, Result};
use crate::coll::Along;
use crate::device::{Backend, Erased, Tensor, TensorMut};

/// The residual addition and RMSNorm that follow the sum in [`ElasticBuffer::all_reduce_rms_norm`].
#[must_use]
pub struct RmsNorm<'t, B> {
    residual: Erased<'t, B>,
    weight: Erased<'t, B>,
    epsilon: f32,
}

impl<'t, B> RmsNorm<'t, B> {
    /// `residual` has the input's type and length, and `weight` those of one row of it, of up to 1
    /// MiB. Ranks may differ in the values of all three arguments.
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
    /// Blocks the stream until every rank's stream has reached its barrier. What a rank wrote
    /// before the barrier, to its own or a peer's symmetric tensors, can be read after it.
    pub fn barrier<'a>(&self, call: impl Into<Call<'a, B>>) -> Result<()> {
        self.report(self.epoch_state()?.collectives.barrier(&call.into().options))
    }

    /// A [`barrier`](Self::barrier) that blocks the calling thread as well. It cannot be captured.
    pub fn barrier_blocking<'a>(&self, call: impl Into<Call<'a, B>>) -> Result<()> {
        let call = call.into();
        let runtime = &self.epoch_state()?.runtime;
        self.report(
            runtime.or_fail(runtime.refuse_capture(call.options.stream, "barrier_blocking")),
        )?;
        self.barrier(call)?;
        self.synchronize(call)
    }

    /// Reduces every rank's `input` into `output`, with the same bits on all ranks.
    ///
    /// All ranks must give the same length, type and `op`. If both tensors are
    /// [symmetric](Self::alloc), they must be symmetric on all ranks, at the same offsets. Large
    /// ones are then zero-copy: they skip the workspace.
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

    /// An all-reduce, a residual addition and an RMSNorm in one kernel. It adds the sum of every
    /// rank's `input` to the residual, in place. Each row of `output` then becomes
    /// `row / sqrt(mean(row * row) + epsilon) * weight`, where `row` is the residual's.
    ///
    /// It takes f16, bf16 and f32, and computes in f32. The sum is rounded as in an
    /// [`all_reduce`](Self::all_reduce), and the residual is rounded before it is normalised.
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

    /// Concatenates every rank's `input` in `output`, in rank order. An inactive rank's shard is an
    /// error, unless the call has [`allow_absent`](Call::allow_absent).
    ///
    /// If `output` is [symmetric](Self::alloc), it must be symmetric on all ranks, at the same
    /// offset, and a large one then skips the workspace. A raw `input` may be this rank's shard of
    /// `output`, if that shard is contiguous.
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

    /// Reduces every rank's `input` as [`all_reduce`](Self::all_reduce) does, and gives each rank
    /// its shard of the result in `output`.
    ///
    /// If `input` is [symmetric](Self::alloc), it must be symmetric on all ranks, at the same
    /// offset, and a large one then skips the workspace. A raw `output` may be this rank's shard of
    /// `input`, if that shard is contiguous.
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

    /// Copies rank `root`'s tensor to every other rank's. If the tensor is symmetric on one rank,
    /// it must be on all.
    pub fn broadcast<'a>(
        &self,
        tensor: &mut (impl TensorMut<B> + ?Sized),
        root: usize,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        let tensor = tensor.borrow_raw_mut(call.cudarc());
        self.report(self.epoch_state()?.collectives.broadcast_or_reduce(
            [&tensor; 2],
            None,
            root,
            &call.options,
        ))
    }

    /// A [`broadcast`](Self::broadcast) from the root's `input` to every rank's `output`. The other
    /// ranks' `input` is ignored, and may be empty.
    pub fn broadcast_into<'a>(
        &self,
        input: &(impl Tensor<B> + ?Sized),
        output: &mut (impl TensorMut<B> + ?Sized),
        root: usize,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        let tensors = [&input.borrow_raw(call.cudarc()), &output.borrow_raw_mut(call.cudarc())];
        self.report(self.epoch_state()?.collectives.broadcast_or_reduce(
            tensors,
            None,
            root,
            &call.options,
        ))
    }

    /// Reduces every rank's tensor into rank `root`'s, and leaves the others as they are. If the
    /// tensor is symmetric on one rank, it must be on all.
    pub fn reduce<'a>(
        &self,
        tensor: &mut (impl TensorMut<B> + ?Sized),
        op: ReduceOp,
        root: usize,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        let tensor = tensor.borrow_raw_mut(call.cudarc());
        self.report(self.epoch_state()?.collectives.broadcast_or_reduce(
            [&tensor; 2],
            Some(op),
            root,
            &call.options,
        ))
    }

    /// A [`reduce`](Self::reduce) from every rank's `input` to the root's `output`. The other ranks'
    /// `output` is ignored, and may be empty.
    pub fn reduce_into<'a>(
        &self,
        input: &(impl Tensor<B> + ?Sized),
        output: &mut (impl TensorMut<B> + ?Sized),
        op: ReduceOp,
        root: usize,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        let tensors = [&input.borrow_raw(call.cudarc()), &output.borrow_raw_mut(call.cudarc())];
        self.report(self.epoch_state()?.collectives.broadcast_or_reduce(
            tensors,
            Some(op),
            root,
            &call.options,
        ))
    }

    /// Concatenates every rank's `input` in rank `root`'s `output`, in rank order. An inactive rank's
    /// shard is an error, unless the call has [`allow_absent`](Call::allow_absent). The other ranks'
    /// `output` is ignored, and may be empty. The root's raw `input` may be its shard of `output`.
    pub fn gather<'a>(
        &self,
        input: &(impl Tensor<B> + ?Sized),
        output: &mut (impl TensorMut<B> + ?Sized),
        root: usize,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        let tensors = [&input.borrow_raw(call.cudarc()), &output.borrow_raw_mut(call.cudarc())];
        self.report(self.epoch_state()?.collectives.gather_or_scatter(
            Operation::Gather,
            tensors,
            root,
            &call.options,
        ))
    }

    /// Splits rank `root`'s `input` into equal shards, and gives each rank its own in `output`. The
    /// other ranks' `input` is ignored, and may be empty. The root's raw `output` may be its shard of
    /// `input`.
    pub fn scatter<'a>(
        &self,
        input: &(impl Tensor<B> + ?Sized),
        output: &mut (impl TensorMut<B> + ?Sized),
        root: usize,
        call: impl Into<Call<'a, B>>,
    ) -> Result<()> {
        let call = call.into();
        let tensors = [&input.borrow_raw(call.cudarc()), &output.borrow_raw_mut(call.cudarc())];
        self.report(self.epoch_state()?.collectives.gather_or_scatter(
            Operation::Scatter,
            tensors,
            root,
            &call.options,
        ))
    }

    /// Splits `input` into equal shards and sends one to each rank. `output` gets the shards sent
    /// to this rank, in rank order. An inactive rank's shard of `output` is an error, unless the
    /// call has [`allow_absent`](Call::allow_absent).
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
