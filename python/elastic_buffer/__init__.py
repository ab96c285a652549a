"""Moves PyTorch tensors between the ranks of a model.

`Buffer` and `Job` are this package's own interface. `elastic_buffer.deep_ep` has DeepEP's, and
`elastic_buffer.custom_all_reduce` the object that vLLM and SGLang expect.
`elastic_buffer.distributed` is the back end "ebuf" of `torch.distributed`, and
`elastic_buffer.autograd` has the operations with gradients.
"""

import _elastic_buffer_plugin

from . import _native, errors
from ._bootstrap import Rendezvous
from ._buffer import Buffer, Pipeline, unique_id
from ._counters import Counters, Traffic
from ._group import GridGroups, Group
from ._job import Job
from ._objects import Pending, Replicated
from ._profiler import Profiler
from ._reports import Epoch, Recovered
from ._sessions import GatherArea
from ._spare import Place, Spare
from .errors import Error

__all__ = [
    "Buffer",
    "Counters",
    "Epoch",
    "Error",
    "GatherArea",
    "GridGroups",
    "Group",
    "Job",
    "Pending",
    "Pipeline",
    "Place",
    "Profiler",
    "Recovered",
    "Rendezvous",
    "Replicated",
    "Spare",
    "Traffic",
    "errors",
    "unique_id",
]
__version__ = _native.VERSION

# PyTorch has done this already, unless it was told not to load plug-ins.
_elastic_buffer_plugin.register()
