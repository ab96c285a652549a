"""The device communicator of each of vLLM's groups."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator

from ... import _job
from ..._buffer import COLLECTIVES_BYTES, Buffer
from ..._device import resolve
from ...custom_all_reduce import CustomAllreduce
from ...errors import UnsupportedError
from .. import TIMEOUT_SECONDS
from .all_to_all import ExpertBuffers
from .stages import Stages

_MESSAGES_BYTES = 32 << 20
_STAGE_SLOTS = 4 << 20, 4
_ANY_SIZE = 1 << 62
_ALL_TO_ALL_BACKENDS = "naive", "allgather_reducescatter", "deepep_v2"


class Communicator(CudaCommunicator):
    """vLLM captures graphs only with a `CudaCommunicator`, from which this takes the MoE calls."""

    pynccl_comm = qr_comm = symm_mem_comm = fi_ar_comm = fi_pcie_ipc_ar_comm = aiter_ar_comm = None
    use_torch_symm_mem = use_flashinfer_allreduce = use_flashinfer_pcie_ipc_allreduce = False
    use_aiter_allreduce = use_aiter_ag_rs = use_aiter_tp_all_gather = False
    use_custom_allreduce = True

    def __init__(
        self,
        cpu_group: dist.ProcessGroup,
        device: torch.device | None = None,
        device_group: dist.ProcessGroup | None = None,
        unique_name: str = "",
        **rest: Any,
    ) -> None:
        # The constructor of `CudaCommunicator` would start NCCL.
        DeviceCommunicatorBase.__init__(self, cpu_group, device, device_group, unique_name, **rest)
        if self.use_all2all and self.all2all_backend not in _ALL_TO_ALL_BACKENDS:
            raise UnsupportedError(
                "with EBUF_PLUGIN=1, --all2all-backend is allgather_reducescatter or deepep_v2, "
                f"not {self.all2all_backend}"
            )
        config = get_current_vllm_config_or_none()
        timeout = config and config.parallel_config.distributed_timeout_seconds
        timeout = timeout or TIMEOUT_SECONDS
        ours = resolve(self.device)
        has_stages = unique_name.startswith("pp:")
        others = [rank for rank in range(self.world_size) if rank != self.rank_in_group]
        self.buffer = Buffer._of(
            _job.form(cpu_group, ours.index),
            ours,
            name=unique_name or None,
            collectives=COLLECTIVES_BYTES,
            messages=_MESSAGES_BYTES,
            pipeline=(*_STAGE_SLOTS, others) if has_stages else None,
            timeout=timeout,
            rank_order=bool(envs.VLLM_BATCH_INVARIANT),
            stop_on_failure=True,
        )
        self.supports_tensor_dict = has_stages and ours.index is None
        if has_stages and ours.index is not None:
            Stages(parallel_state._groups[unique_name](), self.buffer, ours)
        # To register is collective, and only the ranks of one stage capture the same graphs. Sleep
        # mode unmaps the memory of that pool, which peers must then not hold.
        is_unmapped = getattr(config, "use_cumem_cudagraph_pool", False)
        registers = unique_name.startswith("tp:") and not is_unmapped
        self.ca_comm = CustomAllreduce._over(self.buffer, cpu_group, _ANY_SIZE, registers)
        self._suspended: list[Buffer] = []
        self.all2all_manager = self._manager(timeout) if self.use_all2all else None

    def _manager(self, timeout: int) -> Any:
        if self.all2all_backend == "deepep_v2":
            return ExpertBuffers(self.cpu_group, self.device, timeout)
        return AgRsAll2AllManager(self.cpu_group)  # it calls `all_gatherv` and `reduce_scatterv`

    def all_reduce(self, input_: Tensor) -> Tensor:
        return self.ca_comm.all_reduce(input_.contiguous())

    def all_gather(self, input_: Tensor, dim: int = -1) -> Tensor:
        return self.buffer.all_gather(input_.contiguous(), dim)

    def all_gatherv(
        self, input_: Tensor | Sequence[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Tensor | list[Tensor]:
        if isinstance(input_, Tensor):
            return self.buffer.all_gather(input_.contiguous(), dim, sizes=sizes)
        return [self.buffer.all_gather(one.contiguous(), dim, sizes=sizes) for one in input_]

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Tensor:
        return self.reduce_scatterv(input_, dim)

    def reduce_scatterv(
        self, input_: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        return self.buffer.reduce_scatter(input_.contiguous(), dim=dim, sizes=sizes)

    def reduce_scatterv_into_output(
        self, input_: Tensor, output: Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> Tensor:
        return self.buffer.reduce_scatter(input_.contiguous(), dim=dim, sizes=sizes, out=output)

    def gather(self, input_: Tensor, dst: int = 0, dim: int = -1) -> Tensor | None:
        stacked = self.buffer.gather(input_.contiguous()[None], dst)
        return None if stacked is None else torch.cat(stacked.unbind(), dim)

    def broadcast(self, tensor: Tensor, src: int = 0) -> Tensor:
        self.buffer.broadcast(tensor, src)
        return tensor

    def all_to_all_single(
        self,
        input_: Tensor,
        output_split_sizes: list[int] | None = None,
        input_split_sizes: list[int] | None = None,
    ) -> Tensor:
        if output_split_sizes or input_split_sizes:
            equal = [len(input_) // self.world_size] * self.world_size
            output_split_sizes = output_split_sizes or equal
            input_split_sizes = input_split_sizes or equal
        return self.buffer.all_to_all(
            input_.contiguous(), send_sizes=input_split_sizes, recv_sizes=output_split_sizes
        )

    def send(self, tensor: Tensor, dst: int | None = None) -> None:
        dst = (self.rank_in_group + 1) % self.world_size if dst is None else dst
        self.buffer.send(tensor.contiguous(), dst)

    def recv(self, size: torch.Size, dtype: torch.dtype, src: int | None = None) -> Tensor:
        src = (self.rank_in_group - 1) % self.world_size if src is None else src
        tensor = torch.empty(size, dtype=dtype, device=self.device)
        self.buffer.recv(tensor, src)
        return tensor

    def batch_isend_irecv(self, p2p_ops: Sequence[Any]) -> None:
        self.buffer.send_recv_batch(
            [(it.tensor, it.group_peer) for it in p2p_ops if it.op is dist.isend],
            [(it.tensor, it.group_peer) for it in p2p_ops if it.op is dist.irecv],
        )

    def send_tensor_dict(self, tensor_dict: dict[str, Any], dst: int) -> None:
        self.buffer.send_object(tensor_dict, dst)

    def recv_tensor_dict(self, src: int) -> Any:
        return self.buffer.recv_object(src)

    def suspend(self) -> None:
        """Sleep mode: gives back the buffers' memory, and keeps their addresses for the graphs."""
        if not self._suspended:
            for buffer in self.buffer, *getattr(self.all2all_manager, "buffers", ()):
                buffer.suspend()
                self._suspended.append(buffer)

    def resume(self) -> None:
        while self._suspended:
            self._suspended[0].resume()
            del self._suspended[0]

    def checkpoint_prepare(self) -> None:
        raise UnsupportedError("a process that uses elastic-buffer cannot be checkpointed")

    def destroy(self) -> None:
        try:
            if self.all2all_manager is not None:
                self.all2all_manager.destroy()
        finally:
            self.all2all_manager = None
            self.ca_comm.close()
