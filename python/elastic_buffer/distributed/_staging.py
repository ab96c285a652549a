"""`Staging`: one call's tensors, in the contiguous and real form that the library takes."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

from .._device import CallOptions, Device, DTypes, Raw
from ..errors import DeviceError, DTypeError, InvalidArgumentError, UnsupportedError

Launch: TypeAlias = Callable[[CallOptions], None]
_Copies: TypeAlias = list[tuple[torch.Tensor, torch.Tensor]]

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def real_len(tensor: torch.Tensor) -> int:
    """The number of elements that the library sees: two for each complex one."""
    return tensor.numel() * (2 if tensor.is_complex() else 1)


def load_copy_kernels(device: torch.device) -> None:
    """CUDA may load a kernel only once the GPU is idle, which it is not while a receive waits."""
    for dtype in _INTEGERS.values():
        torch.empty(2, 2, dtype=dtype, device=device).t().contiguous()


def _is_lazy(tensor: torch.Tensor) -> bool:
    """Whether the values differ from those in its memory."""
    return tensor.is_conj() or tensor.is_neg()


def _copy(copies: _Copies) -> None:
    # Only in this mode can a tensor that was made in it be written.
    with torch.inference_mode():
        for target, source in copies:
            bits = _INTEGERS.get(source.itemsize)
            if bits is None or _is_lazy(target) or _is_lazy(source):
                target.copy_(source)
            else:
                target.view(bits).copy_(source.view(bits))  # one of `load_copy_kernels`


class Staging:
    """Borrows a call's tensors. Any that the library cannot use in place goes through a copy."""

    def __init__(self, device: Device, dtypes: DTypes | None = None) -> None:
        self._device, self._dtypes = device, dtypes
        self._before: _Copies = []
        self._after: _Copies = []
        self.tensors: list[torch.Tensor] = []
        """All that must stay allocated until the call has run."""

    @property
    def has_copies(self) -> bool:
        return bool(self._before or self._after)

    def borrow(self, tensor: torch.Tensor, *, reads: bool = False, writes: bool = False) -> Raw:
        """The tensor's elements, in row-major order."""
        try:
            raw = self._device.borrow_flat(tensor, self._dtypes)
        except InvalidArgumentError:
            tensor = self._plain(tensor)
            if not tensor.is_contiguous() or _is_lazy(tensor):
                return self.join([tensor], reads=reads, writes=writes)
            return self._borrow_real(tensor)
        self.tensors.append(tensor)
        return raw

    def join(
        self, tensors: Sequence[torch.Tensor], *, reads: bool = False, writes: bool = False
    ) -> Raw:
        """The elements of all the tensors, one after another."""
        tensors = [self._plain(tensor) for tensor in tensors]
        if len(dtypes := {tensor.dtype for tensor in tensors}) != 1:
            raise DTypeError(f"a list's tensors must have one type, not {dtypes}")
        lens = [tensor.numel() for tensor in tensors]
        whole = torch.empty(sum(lens), dtype=tensors[0].dtype, device=self._device.torch)
        for tensor, part in zip(tensors, whole.split(lens), strict=True):
            if reads:
                self._before.append((part.view(tensor.shape), tensor))
            if writes:
                self._after.append((tensor, part.view(tensor.shape)))
        self.tensors += tensors
        return self._borrow_real(whole)

    def run(self, launch: Launch, options: CallOptions) -> None:
        """Makes the call, between its copies. Those are made on the current stream."""
        if self._before:
            _copy(self._before)
        launch(options)
        if self._after:
            _copy(self._after)

    def _borrow_real(self, tensor: torch.Tensor) -> Raw:
        self.tensors.append(tensor)
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        return self._device.borrow_flat(real, self._dtypes)

    def _plain(self, tensor: torch.Tensor) -> torch.Tensor:
        """The dense tensor that has the values, out of autograd's sight."""
        if not isinstance(tensor, torch.Tensor):
            raise DTypeError(f"{type(tensor).__name__} is not a tensor")
        # A functional collective's result gives its plain tensor once it has been waited for.
        if wait := getattr(tensor, "trigger_wait", None):
            tensor = wait()
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            name = type(tensor).__name__
            raise InvalidArgumentError(f"a {name} has no memory of its own: give the plain tensor")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise UnsupportedError("sparse and nested tensors are not supported")
        if tensor.device != self._device.torch:
            ours = self._device.torch
            raise DeviceError(f"a tensor is on {tensor.device}, but the call is on {ours}")
        return tensor.data
