"""Moves PyTorch tensors between the ranks of a model.

`Buffer` is this package's own interface. `elastic_buffer.deep_ep` has DeepEP's, and
`elastic_buffer.custom_all_reduce` the object that vLLM and SGLang expect.
"""

from . import _native, errors
from ._buffer import Buffer, Epoch, Pipeline, unique_id
from ._profiler import Profiler
from .errors import Error

__all__ = ["Buffer", "Epoch", "Error", "Pipeline", "Profiler", "errors", "unique_id"]
__version__ = _native.VERSION
