"""DeepEP V2's `ElasticBuffer`: dispatch and combine, pipeline messages, sessions and Engram.

Use `import elastic_buffer.deep_ep as deep_ep`, or `install()` for code that you do not own.
"""

import sys

import torch
import torch.distributed as dist

from .. import _buffer as _ours
from .. import _job
from .._group import Group
from ..errors import UnsupportedError
from . import _base, utils
from ._buffer import ElasticBuffer
from ._events import EventHandle, EventOverlap
from ._handle import EPHandle
from ._v1 import Buffer, Config

__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "get_logical_domain_size",
    "get_physical_domain_size",
    "install",
    "topk_idx_t",
    "utils",
]
__version__ = "2.1.0"
"""The release of DeepEP whose interface this is."""

topk_idx_t = torch.int64


def get_physical_domain_size(group: Group | dist.ProcessGroup) -> tuple[int, int]:
    """The number of hosts, and the number of ranks on this one. It is collective."""
    with _ours.Buffer(group, "cpu", collectives_bytes=0) as buffer:
        sizes = _base.hosts_and_neighbours(buffer)
        buffer.barrier()
    return sizes


def get_logical_domain_size(
    group: Group | dist.ProcessGroup, allow_hybrid_mode: bool = True
) -> tuple[int, int]:
    """One domain of all ranks, since results are laid out by rank on any network."""
    return 1, _job.size_of(group)


def install() -> None:
    """Makes `import deep_ep` give this module, in this process."""
    if sys.modules.setdefault("deep_ep", sys.modules[__name__]) is not sys.modules[__name__]:
        raise UnsupportedError("another deep_ep has been imported: call install() before that")
    sys.modules["deep_ep.utils"] = utils
