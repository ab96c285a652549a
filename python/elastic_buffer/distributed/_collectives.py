"""The collectives of a process group. The names and arguments are PyTorch's."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from .. import errors
from .._device import REDUCIBLE, CallOptions, DTypes
from .._native import Buffer as NativeBuffer
from ._arguments import for_each_rank, only, overloaded, reduction
from ._communicator import Communicator, Executor
from ._staging import Staging, real_len
from ._work import COLLECTIVES, Tensors, Work


def _lens(tensors: Sequence[torch.Tensor], num_ranks: int) -> list[int]:
    return [real_len(tensor) for tensor in for_each_rank(tensors, num_ranks)]


def _uneven(lens: list[int]) -> list[int] | None:
    return lens if min(lens) != max(lens) else None


def _row_lens(tensor: torch.Tensor, rows: Sequence[int], num_ranks: int) -> list[int]:
    """The elements for each rank, from its number of rows. Without those, equal parts."""
    num_rows = len(tensor) if tensor.dim() else 1
    rows = for_each_rank(rows or [num_rows // num_ranks] * num_ranks, num_ranks)
    if sum(rows) != num_rows or min(rows) < 0:
        raise errors.InvalidArgumentError(f"{num_rows} rows cannot be split into {rows}")
    return [count * real_len(tensor) // max(num_rows, 1) for count in rows]


class _Call:
    """One of PyTorch's collectives, which is one or more of the library's."""

    def __init__(self, executor: Executor, dtypes: DTypes | None) -> None:
        self.executor = executor
        self.native: NativeBuffer = executor.buffer._native
        self.staging = Staging(executor.buffer._device, dtypes)
        self._steps: list[tuple[Any, tuple[object, ...]]] = []

    def add(self, method: Any, *arguments: object) -> None:
        """Appends a call of `method`, which takes the call's options after these arguments."""
        self._steps.append((method, arguments))

    def launch(self, options: CallOptions) -> None:
        for method, arguments in self._steps:
            method(*arguments, options)


class Collectives(dist.ProcessGroup):
    """Ranks must agree on a tensor's type and length. Its shape and strides may differ."""

    _communicator: Communicator
    _coalesced: list[Work] | None = None
    """The calls since `_start_coalescing`."""

    def _refuse(self, reason: str) -> None:
        self._communicator.refuse(reason)

    def _begin(self, tensor: torch.Tensor, dtypes: DTypes | None = None) -> _Call:
        executor = self._communicator.executor(tensor)
        if executor.buffer._has_vacancy:
            # A sum or a gather without a rank's part would pass for one of `size()` ranks.
            lost = min(set(range(self.size())) - set(executor.buffer.active_ranks))
            reason = f"the group has lost rank {lost}: call new_group with the active ranks"
            error = errors._about(lost, "Inactive", reason)
            error._needs_no_refusal = True
            raise error
        return _Call(executor, dtypes)

    def _run(self, call: _Call, results: Tensors, opts: Any) -> Work:
        work = call.executor.run(COLLECTIVES, call.staging, call.launch, results, opts.asyncOp)
        return self._noted(work)

    def _noted(self, work: Work) -> Work:
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _all_reduce(self, tensors: Tensors, opts: Any) -> Work:
        call = self._begin(tensors[0], REDUCIBLE)
        for tensor in tensors:
            op = reduction(opts.reduceOp, tensor, call.staging)
            raw = call.staging.borrow(tensor, reads=True, writes=True)
            call.add(call.native.all_reduce, raw, None, op)
        return self._run(call, tensors, opts)

    @overloaded(c10d.AllreduceOptions, [1], "op")
    def allreduce(self, tensors: Tensors, opts: Any) -> Work:
        return self._all_reduce([only(tensors)], opts)

    @overloaded(c10d.AllreduceCoalescedOptions, [1])
    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work:
        return self._all_reduce(tensors, opts)

    @overloaded(c10d.BroadcastOptions, [1], "root")
    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        call, is_root = self._begin(only(tensors)), opts.rootRank == self.rank()
        raw = call.staging.borrow(tensors[0], reads=is_root, writes=not is_root)
        call.add(call.native.broadcast, raw, None, opts.rootRank)
        return self._run(call, tensors, opts)

    @overloaded(c10d.ReduceOptions, [1], "root", "op")
    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        call = self._begin(only(tensors), REDUCIBLE)
        op = reduction(opts.reduceOp, tensors[0], call.staging)
        raw = call.staging.borrow(tensors[0], reads=True, writes=opts.rootRank == self.rank())
        call.add(call.native.reduce, raw, None, op, opts.rootRank)
        return self._run(call, tensors, opts)

    def _all_gather_lists(self, lists: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        call = self._begin(inputs[0])
        for outputs, tensor in zip(lists, inputs, strict=True):
            split = 0, _uneven(_lens(outputs, self.size()))
            source = call.staging.borrow(tensor, reads=True)
            call.add(call.native.all_gather, source, call.staging.join(outputs, writes=True), split)
        return self._run(call, [tensor for outputs in lists for tensor in outputs], opts)

    @overloaded(c10d.AllgatherOptions, [2, 1])
    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        return self._all_gather_lists(outputs, inputs, opts)

    @overloaded(c10d.AllgatherOptions, [2, 1])
    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        by_input = zip(*for_each_rank(outputs, self.size()), strict=True)
        return self._all_gather_lists([list(parts) for parts in by_input], inputs, opts)

    def _all_gather(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        call = self._begin(inputs[0])
        for output, tensor in zip(outputs, inputs, strict=True):
            source = call.staging.borrow(tensor, reads=True)
            target = call.staging.borrow(output, writes=True)
            call.add(call.native.all_gather, source, target, (0, None))
        return self._run(call, outputs, opts)

    @overloaded(c10d.AllgatherOptions, [0, 0])
    def _allgather_base(self, output: torch.Tensor, input: torch.Tensor, opts: Any) -> Work:
        return self._all_gather([output], [input], opts)

    @overloaded(c10d.AllgatherOptions, [1, 1])
    def allgather_into_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        return self._all_gather(outputs, inputs, opts)

    @overloaded(c10d.ReduceScatterOptions, [1, 2], "op")
    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        call = self._begin(outputs[0], REDUCIBLE)
        for output, parts in zip(outputs, inputs, strict=True):
            op = reduction(opts.reduceOp, output, call.staging)
            split = 0, _uneven(_lens(parts, self.size()))
            source = call.staging.join(parts, reads=True)
            target = call.staging.borrow(output, writes=True)
            call.add(call.native.reduce_scatter, source, target, op, split)
        return self._run(call, outputs, opts)

    def _reduce_scatter(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        call = self._begin(inputs[0], REDUCIBLE)
        for output, tensor in zip(outputs, inputs, strict=True):
            op = reduction(opts.reduceOp, tensor, call.staging)
            source = call.staging.borrow(tensor, reads=True)
            target = call.staging.borrow(output, writes=True)
            call.add(call.native.reduce_scatter, source, target, op, (0, None))
        return self._run(call, outputs, opts)

    @overloaded(c10d.ReduceScatterOptions, [0, 0])
    def _reduce_scatter_base(self, output: torch.Tensor, input: torch.Tensor, opts: Any) -> Work:
        return self._reduce_scatter([output], [input], opts)

    @overloaded(c10d.ReduceScatterOptions, [1, 1])
    def reduce_scatter_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        return self._reduce_scatter(outputs, inputs, opts)

    def _equal_parts(self, parts: Tensors, tensor: torch.Tensor) -> Tensors:
        if set(lens := _lens(parts, self.size())) != {real_len(tensor)}:
            reason = f"each rank's part must have {real_len(tensor)} elements, but they have {lens}"
            raise errors.InvalidArgumentError(reason)
        return parts

    @overloaded(c10d.GatherOptions, [2, 1], "root")
    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        call, parts, target = self._begin(only(inputs)), [], None
        if opts.rootRank == self.rank():
            parts = self._equal_parts(only(outputs), inputs[0])
            target = call.staging.join(parts, writes=True)
        source = call.staging.borrow(inputs[0], reads=True)
        call.add(call.native.gather, source, target, opts.rootRank)
        return self._run(call, parts or inputs, opts)

    @overloaded(c10d.GatherOptions, [0, 0])
    def gather_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any) -> Work:
        call, is_root = self._begin(input), opts.rootRank == self.rank()
        source = call.staging.borrow(input, reads=True)
        target = call.staging.borrow(output, writes=True) if is_root else None
        call.add(call.native.gather, source, target, opts.rootRank)
        return self._run(call, [output if is_root else input], opts)

    @overloaded(c10d.ScatterOptions, [1, 2], "root")
    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        call, source = self._begin(only(outputs)), None
        if opts.rootRank == self.rank():
            source = call.staging.join(self._equal_parts(only(inputs), outputs[0]), reads=True)
        target = call.staging.borrow(outputs[0], writes=True)
        call.add(call.native.scatter, source, target, opts.rootRank)
        return self._run(call, outputs, opts)

    @overloaded(c10d.AllToAllOptions, [0, 0, 0, 0])
    def alltoall_base(
        self,
        output: torch.Tensor,
        input: torch.Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any,
    ) -> Work:
        call, n = self._begin(input), self.size()
        lens = _row_lens(input, input_rows, n), _row_lens(output, output_rows, n)
        source = call.staging.borrow(input, reads=True)
        target = call.staging.borrow(output, writes=True)
        call.add(
            call.native.all_to_all, source, target, lens if input_rows or output_rows else None
        )
        return self._run(call, [output], opts)

    @overloaded(c10d.AllToAllOptions, [1, 1])
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        lens = _lens(inputs, self.size()), _lens(outputs, self.size())
        call = self._begin(inputs[0])
        source = call.staging.join(inputs, reads=True)
        call.add(call.native.all_to_all, source, call.staging.join(outputs, writes=True), lens)
        return self._run(call, outputs, opts)

    # The names by which PyTorch 2.14 calls them.
    all_gather_single = _allgather_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced
    all_to_all_single = alltoall_base
