"""The checks of dispatch's and combine's tensors."""

import torch

from .._device import Device, DTypes, Raw, only
from ..errors import InvalidArgumentError

BF16 = only(torch.bfloat16)
FP8 = only(torch.float8_e4m3fn)
F32 = only(torch.float32)
I32 = only(torch.int32)
INTEGERS = only(torch.int64, torch.int32)
SCALES = only(torch.float32, torch.int32)


def require(condition: object, reason: str) -> None:
    if not condition:
        raise InvalidArgumentError(reason)


def _check_shape(name: str, tensor: torch.Tensor, shape: tuple[int | None, ...]) -> None:
    """Checks a shape of one or two dimensions. None stands for any size."""
    sizes = tensor.shape
    if len(sizes) == len(shape) and shape[0] in (None, sizes[0]) and shape[-1] in (None, sizes[-1]):
        return
    wanted = ", ".join("any" if size is None else str(size) for size in shape)
    raise InvalidArgumentError(f"{name} must have the shape [{wanted}], not {[*sizes]}")


def shaped(
    device: Device, name: str, tensor: torch.Tensor, dtypes: DTypes, *shape: int | None
) -> Raw:
    """Borrows a tensor, and checks its shape. None stands for any size."""
    raw = device.borrow(tensor, dtypes, name)
    _check_shape(name, tensor, shape)
    return raw


def scales(device: Device, tensor: torch.Tensor, rows: int) -> tuple[Raw, int, bool]:
    """The scales, how many a row has, and whether they are column-major."""
    raw, is_column_major = device.borrow_matrix(tensor, SCALES, "the scales")
    _check_shape("the scales", tensor, (rows, None))
    columns = tensor.shape[1]
    require(columns > 0, "a row must have at least one scale")
    return raw, columns, is_column_major
