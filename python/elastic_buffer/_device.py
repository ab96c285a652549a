"""PyTorch's tensors and streams, as the native module takes them."""

import ctypes
from collections.abc import Callable
from typing import TypeAlias, cast

import torch

from . import _native
from .errors import DeviceError

DeviceLike: TypeAlias = torch.device | str | int | None
Raw: TypeAlias = _native.Raw
Sizes: TypeAlias = tuple[int, ...]
DTypes: TypeAlias = dict[torch.dtype, int]
CallOptions: TypeAlias = tuple[int, int | None, str | None, bool, bool]

REDUCIBLE: DTypes = {getattr(torch, name): code for code, name in enumerate(_native.dtypes())}
# The other one-byte types are only copied, so they can pass as uint8.
ANY: DTypes = REDUCIBLE | {
    dtype: REDUCIBLE[torch.uint8]
    for name in ("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2")
    if (dtype := getattr(torch, name, None))
}


def only(*dtypes: torch.dtype) -> DTypes:
    return {dtype: ANY[dtype] for dtype in dtypes}


FLOATS = only(torch.float16, torch.bfloat16, torch.float32)
INTEGERS = only(torch.int64, torch.int32)

# The public function builds a Stream object, which takes as long as a launch.
_current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)


def resolve(device: DeviceLike) -> torch.device:
    """The device that is meant: by default the current GPU, or the CPU if there is none."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if chosen.type == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if chosen.type != "cuda" or (chosen.index or 0) >= count:
        raise DeviceError(f"there is no back end for {chosen}: use cpu, or one of {count} GPUs")
    return torch.device("cuda", torch.cuda.current_device()) if chosen.index is None else chosen


def _allocator(device: torch.device) -> Callable[[Sizes, Sizes, torch.dtype], torch.Tensor]:
    """Allocates as compiled graphs do, which spares the time of PyTorch's dispatcher."""
    quick = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)
    gpu, is_deterministic = device.index, torch._C._get_deterministic_algorithms

    def allocate(sizes: Sizes, strides: Sizes, dtype: torch.dtype) -> torch.Tensor:
        # That function takes the current GPU, and never fills a tensor.
        if quick and (gpu is None or torch._C._cuda_getDevice() == gpu) and not is_deterministic():
            return cast(torch.Tensor, quick(sizes, strides, dtype))
        return torch.empty(sizes, dtype=dtype, device=device)

    return allocate


class _GpuBytes:
    def __init__(self, address: int, size: int, owner: object) -> None:
        self.owner = owner
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 3,
        }


class Device:
    """A buffer's device. It checks, allocates and borrows tensors, and finds the current stream.

    It knows which tensors are symmetric in that buffer, so no two buffers may share one.
    """

    def __init__(self, device: DeviceLike) -> None:
        self.torch = resolve(device)
        self.gpu: int | None = self.torch.index
        self.reader = _native.TensorReader(self.torch, ANY, _allocator(self.torch))
        self.borrow, self.borrow_matrix = self.reader.borrow, self.reader.borrow_matrix
        self.borrow_flat, self.empty = self.reader.borrow_flat, self.reader.empty

    def options(
        self,
        num_sms: int | None = None,
        algorithm: str | None = None,
        no_deadline: bool = False,
        allow_absent: bool = False,
    ) -> CallOptions:
        """The options of a call on the current stream."""
        stream = 0 if self.gpu is None else _current_stream(self.gpu)
        return stream, num_sms, algorithm, no_deadline, allow_absent

    def is_capturing(self) -> bool:
        return self.gpu is not None and torch.cuda.is_current_stream_capturing()

    def wrap(self, allocation: _native.Allocation, size: int) -> torch.Tensor:
        """A tensor of the allocation's bytes, which keeps the allocation alive."""
        self.reader.add_symmetric(allocation.address(), size)
        return self.bytes_at(allocation.address(), size, allocation)

    def bytes_at(self, address: int, size: int, owner: object) -> torch.Tensor:
        """A tensor of the library's memory, which keeps that memory's owner alive."""
        if size == 0:
            return torch.empty(0, dtype=torch.uint8, device=self.torch)
        if self.gpu is not None:
            return torch.as_tensor(_GpuBytes(address, size, owner), device=self.torch)
        memory = (ctypes.c_uint8 * size).from_address(address)
        memory.owner = owner  # type: ignore[attr-defined]
        return torch.frombuffer(memory, dtype=torch.uint8)
