"""The types that dispatch's and combine's tensors may have, and the check of other arguments."""

import torch

from .._device import only
from ..errors import InvalidArgumentError

FP8 = only(torch.float8_e4m3fn)
F32 = only(torch.float32)
I32 = only(torch.int32)
SCALES = only(torch.float32, torch.int32)


def require(condition: object, reason: str) -> None:
    if not condition:
        raise InvalidArgumentError(reason)
