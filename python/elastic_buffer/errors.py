"""The package's exceptions, all of which derive from `Error`."""

import builtins
import json
from typing import Any

__all__ = [
    "AbortedError",
    "DTypeError",
    "DeviceError",
    "Error",
    "ForkedError",
    "InvalidArgumentError",
    "JobRecoveringError",
    "MismatchError",
    "NoStateError",
    "NotContiguousError",
    "OutOfMemoryError",
    "PeerError",
    "TimeoutError",
    "UnsupportedError",
]


class Error(RuntimeError):
    """A failure, with its cause by name."""

    kind: str = "System"
    """The name of the Rust crate's `ErrorKind`, such as "PeerLost"."""
    rank: int | None = None
    """The rank that found it, which need not be this one."""
    peer: int | None = None
    """The rank that it is about, if there is one."""
    buffer_name: str | None = None
    """The name of the buffer that raised it, whose numbers `rank` and `peer` are."""
    job_rank: int | None = None
    """The job's number for `rank`."""
    job_peer: int | None = None
    """The job's number for `peer`."""
    _needs_no_refusal: bool = False
    """True if no other rank is left waiting in the collective that raised it."""


class InvalidArgumentError(Error, ValueError):
    """An argument or a setting makes no sense."""

    kind = "InvalidArgument"


class DTypeError(InvalidArgumentError, TypeError):
    """The call does not take this type of tensor."""


class DeviceError(InvalidArgumentError):
    """A tensor is not on the buffer's device."""

    kind = "WrongDevice"


class NotContiguousError(InvalidArgumentError):
    """A tensor's elements do not lie one after another."""


class MismatchError(Error):
    """Two ranks differ in their settings, their calls or a message's size."""


class PeerError(Error):
    """A rank is dead, gone or out of reach. A recovery goes on without it."""


class TimeoutError(Error, builtins.TimeoutError):
    """A rank did not come in time, though it is not known to be dead."""


class AbortedError(Error):
    """A rank aborted the buffer, was interrupted, or began a recovery."""

    kind = "Aborted"


class JobRecoveringError(AbortedError):
    """A rank has called `Job.recover`, which all ranks must now do."""

    kind = "JobRecovering"


class NoStateError(Error):
    """`copy_state` has found every rank new. No recovery cures that: load the state."""

    kind = "NoState"


class ForkedError(Error):
    """A forked child used its parent's buffer. Nothing has happened to the parent's."""

    kind = "Forked"


class OutOfMemoryError(Error):
    """Something does not fit in the GPU, the heap or the bytes given."""

    kind = "OutOfMemory"


class UnsupportedError(Error, NotImplementedError):
    """This build, machine or job cannot do what was asked."""

    kind = "Unsupported"


_KINDS: dict[type[Error], str] = {
    InvalidArgumentError: "InvalidArgument RankOutOfRange UndeclaredPeer TooLarge BadExpert "
    "BadIndex TooManyTokens TooFewRows Closed",
    DeviceError: "WrongDevice",
    MismatchError: "ConfigMismatch CallMismatch SizeMismatch TokenMismatch MessagesOutOfStep",
    PeerError: "PeerLost PeerUnreachable PeerLeft Inactive LinkFailed NoRoute NoMajority Evicted "
    "AbsentExpert",
    TimeoutError: "Timeout Unresponsive NeverStarted NeverPlaced",
    AbortedError: "Aborted EpochEnded",
    JobRecoveringError: "JobRecovering",
    NoStateError: "NoState",
    ForkedError: "Forked",
    OutOfMemoryError: "OutOfMemory",
    UnsupportedError: "Unsupported NeedsMappedPeers",
}
_CLASSES = {kind: cls for cls, kinds in _KINDS.items() for kind in kinds.split()}


def _about(peer: int, kind: str, message: str) -> Error:
    """The exception for a failure of `peer` that the package has found itself."""
    error = _CLASSES[kind](message)
    error.kind, error.peer = kind, peer
    return error


def _from_native(
    message: str, cause: str, rank: int | None, buffer_name: str | None, job_ranks: list[int | None]
) -> Error:
    """Builds a native error's exception. `cause` is JSON: a kind, or a map of it to its fields."""
    parsed: str | dict[str, dict[str, Any]] = json.loads(cause)
    kind, fields = (parsed, {}) if isinstance(parsed, str) else parsed.popitem()
    error = _CLASSES.get(kind, Error)(message)
    error.kind, error.rank, error.peer = kind, rank, fields.get("peer")
    error.buffer_name, (error.job_rank, error.job_peer) = buffer_name, job_ranks
    return error
