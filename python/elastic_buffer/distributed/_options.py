"""`Options`: a process group's settings."""

from dataclasses import dataclass

from .._buffer import COLLECTIVES_BYTES, Transport


@dataclass(frozen=True, kw_only=True)
class Options:
    """The `pg_options` of a group. One that is given none takes the default group's.

    All but `recoverable` are `Buffer`'s settings.
    """

    recoverable: bool = False
    """By default a call that fails on a GPU stops this process's work there, before the host can
    read its outputs. With this they are NaN instead, and the program must call `synchronize`."""
    collectives_bytes: int = COLLECTIVES_BYTES
    messages_bytes: int = 32 << 20
    num_sms: int | None = None
    transport: Transport = "auto"
    rank_order: bool = False
