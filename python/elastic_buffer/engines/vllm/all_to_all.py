"""The manager of vLLM's back end `deepep_v2`, on `elastic_buffer.deep_ep`."""

from typing import Any

import torch
import torch.distributed as dist
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed.device_communicators.base_device_communicator import All2AllManagerBase

from ..._buffer import Buffer
from ...deep_ep import ElasticBuffer
from ...errors import Error, UnsupportedError


class ExpertBuffers(All2AllManagerBase):
    """One buffer for each shape of MoE layer, and vLLM's hooks for fault tolerance."""

    def __init__(self, cpu_group: dist.ProcessGroup, device: torch.device, timeout: int) -> None:
        super().__init__(cpu_group)
        config = get_current_vllm_config().parallel_config
        self.support_fault_tolerance = config.enable_fault_tolerance
        self._device, self._timeout = device, config.all2all_timeout_seconds or timeout
        self._by_shape: dict[tuple[int, int], ElasticBuffer] = {}

    def get_handle(self, kwargs: dict[str, Any]) -> ElasticBuffer:
        shape = kwargs["num_max_tokens_per_rank"], kwargs["hidden"]
        if shape not in self._by_shape:
            self._by_shape[shape] = ElasticBuffer(
                self.cpu_group,
                num_max_tokens_per_rank=shape[0],
                hidden=shape[1],
                allow_multiple_reduction=envs.VLLM_DEEPEP_V2_ALLOW_MULTIPLE_REDUCTION,
                num_gpu_timeout_secs=self._timeout,
                device=self._device,
                name="experts",
                recoverable=self.support_fault_tolerance,
            )
        return self._by_shape[shape]

    @property
    def buffers(self) -> list[Buffer]:
        return [buffer for handle in self._by_shape.values() for buffer in handle.buffers]

    def max_sms_used(self) -> int | None:
        return next((it.get_theoretical_num_sms(0, 0) for it in self._by_shape.values()), None)

    def _failure(self) -> Error | None:
        try:
            for handle in self._by_shape.values():
                handle.synchronize()
        except Error as error:
            return error
        return None

    def query_fault(self) -> torch.Tensor:
        """Whether a call has failed since the last `clean_buffers`. It waits for those queued."""
        return torch.tensor(self._failure() is not None, device=self._device)

    def query_active_mask(self) -> torch.Tensor:
        """1 for each rank that has left, or that the present failure names, and else 0."""
        alive = set(range(self.world_size)).intersection(*(it.active_ranks for it in self.buffers))
        if (failure := self._failure()) and failure.peer != self.rank:
            alive -= {failure.peer}
        masked = [rank not in alive for rank in range(self.world_size)]
        return torch.tensor(masked, dtype=torch.int32, device=self._device)

    def clean_buffers(self) -> None:
        """Recovers, together with the other ranks that are alive."""
        for handle in list(self._by_shape.values())[1:]:
            handle.abort()  # a peer that waits there would never come to the first recovery
        for handle in self._by_shape.values():
            handle.recover()

    def update_mask(self, rank: int, masked: bool = True) -> None:
        """Lets a rank go, if the recovery has not. All ranks call it."""
        for handle in self._by_shape.values():
            is_active = rank in handle.buffers[0].active_ranks
            if masked and is_active:
                handle.change(remove=[rank])
            elif not masked and not is_active:
                raise UnsupportedError(f"rank {rank} has left, and only a newcomer can replace it")

    def destroy(self) -> None:
        while self._by_shape:
            self._by_shape.popitem()[1].destroy()
