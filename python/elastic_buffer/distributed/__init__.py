"""The back end behind `torch.distributed.init_process_group("ebuf")`.

A program needs this module only to give a group `Options`, or to recover from a failure.
"""

from ._communicator import synchronize
from ._options import Options

__all__ = ["Options", "synchronize"]
