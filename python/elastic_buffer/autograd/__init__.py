"""The collectives, dispatch and combine as functions with gradients. They work in `torch.compile`.

The gradient is that of the sum of all ranks' losses. Each backward pass communicates, so all ranks
must run it, through the same calls.
"""

from ._collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    broadcast,
    gather,
    reduce,
    reduce_scatter,
    scatter,
)
from ._experts import Dispatched, Routing, combine, dispatch

__all__ = [
    "Dispatched",
    "Routing",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "broadcast",
    "combine",
    "dispatch",
    "gather",
    "reduce",
    "reduce_scatter",
    "scatter",
]
