"""DeepEP V2's `ElasticBuffer`: pipeline messages, the barrier, dispatch and combine.

Use `import elastic_buffer.deep_ep as deep_ep`, or `install()` for code that you do not own.
"""

import sys

import torch

from ..errors import UnsupportedError
from ._buffer import ElasticBuffer
from ._events import EventHandle, EventOverlap
from ._handle import EPHandle

__all__ = ["EPHandle", "ElasticBuffer", "EventHandle", "EventOverlap", "install", "topk_idx_t"]

topk_idx_t = torch.int64


def install() -> None:
    """Makes `import deep_ep` give this module, in this process."""
    if sys.modules.setdefault("deep_ep", sys.modules[__name__]) is not sys.modules[__name__]:
        raise UnsupportedError("another deep_ep has been imported: call install() before that")
