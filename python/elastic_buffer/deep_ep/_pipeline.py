"""DeepEP's pipeline messages."""

import torch

from .. import _native
from .._buffer import Buffer, Pipeline
from .._refusals import collective
from ..errors import InvalidArgumentError
from ._base import Base
from ._slabs import GRANULE, align


class PipelineMessages(Base):
    @staticmethod
    def get_pp_buffer_size_hint(num_max_tensor_bytes: int, num_max_inflight_tensors: int) -> int:
        """The `num_bytes` for a pipeline."""
        per_peer = _native.pipeline_bytes(num_max_tensor_bytes, num_max_inflight_tensors)
        return align(2 * per_peer, GRANULE)

    @collective
    def pp_set_config(self, num_max_tensor_bytes: int, num_max_inflight_tensors: int) -> None:
        """Sizes the slots to the ring's neighbours. It is collective, with nothing in flight."""
        self._first()
        sizes = num_max_tensor_bytes, num_max_inflight_tensors
        self._check_capacity(self.get_pp_buffer_size_hint(*sizes), "these pipeline slots")
        needed = _native.pipeline_bytes(*sizes)
        if self._pipeline is None:
            self._pipeline = self._build(pipeline=(*sizes, None)), needed
        elif needed <= self._pipeline[1]:
            self._pipeline[0]._native.pp_set_config(*sizes)
        else:
            self._pipeline[0].change(pipeline=Pipeline(*sizes))
            self._pipeline = self._pipeline[0], needed

    def _ring(self) -> Buffer:
        self._first()
        if self._pipeline is None:
            raise InvalidArgumentError("call pp_set_config first")
        return self._pipeline[0]

    def pp_send(self, t: torch.Tensor, dst_rank_idx: int, num_sms: int = 0) -> None:
        """Sends to a neighbour, on the current stream."""
        self._ring().pp_send(t, dst_rank_idx, num_sms=num_sms or None)

    def pp_recv(self, t: torch.Tensor, src_rank_idx: int, num_sms: int = 0) -> None:
        """Receives from a neighbour, on the current stream."""
        self._ring().pp_recv(t, src_rank_idx, num_sms=num_sms or None)
