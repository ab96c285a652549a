"""The tensor dictionaries between vLLM's stages on GPUs, where it offers a communicator no hook."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._buffer import Buffer

Dictionary = dict[str, Any]


class Stages:
    """Stands in for the two methods of a `GroupCoordinator` that all its dictionaries go through.

    Keys, shapes and other values go from CPU to CPU. The device's tensors follow as one batch on
    the current stream, straight into their places, so no call waits for a GPU or has a handle.
    """

    def __init__(self, group: Any, buffer: Buffer, device: torch.device) -> None:
        self._group, self._buffer, self._device = weakref.proxy(group), buffer, device
        group.isend_tensor_dict, group.irecv_tensor_dict = self.send, self.recv

    def send(
        self,
        tensor_dict: Dictionary,
        dst: int | None = None,
        all_gather_group: Any = None,
        all_gather_tensors: dict[str, bool] | None = None,
    ) -> list[object]:
        group, values = self._group, dict(tensor_dict)
        dst = (group.rank_in_group + 1) % group.world_size if dst is None else dst
        described, sends = [], []
        for key, value in tensor_dict.items():
            if isinstance(value, Tensor) and value.device == self._device:
                tensor, count = value.contiguous(), value.numel()
                is_sliced = count > 0 and group._should_use_all_gather(
                    key, count, all_gather_group, all_gather_tensors
                )
                if is_sliced:
                    slices = tensor.view(all_gather_group.world_size, -1)
                    tensor = slices[all_gather_group.rank_in_group]
                values[key] = None
                described.append((key, value.dtype, tuple(value.shape), tensor.numel(), is_sliced))
                sends.append((tensor, dst))
        self._buffer.send_object((values, described), dst)
        if sends:
            self._buffer.send_recv_batch(sends, [])
        return []

    def recv(
        self,
        src: int | None = None,
        all_gather_group: Any = None,
        all_gather_tensors: dict[str, bool] | None = None,
    ) -> tuple[Dictionary, list[object], list[Callable[[], None]]]:
        """The sender has said which tensors are slices. The functions that it returns join them."""
        group = self._group
        src = (group.rank_in_group - 1) % group.world_size if src is None else src
        values, described = self._buffer.recv_object(src)
        for key, dtype, shape, count, is_sliced in described:
            values[key] = torch.empty(
                count if is_sliced else shape, dtype=dtype, device=self._device
            )
        if described:
            self._buffer.send_recv_batch([], [(values[key], src) for key, *_ in described])

        def join_slices() -> None:
            for key, _, shape, _, is_sliced in described:
                if is_sliced:
                    values[key] = all_gather_group.all_gather(values[key], dim=0).view(shape)

        return values, [], [join_slices]
