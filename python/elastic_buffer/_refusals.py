"""What a bad argument of a buffer's method becomes."""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

import torch

from . import _native
from .errors import Error, InvalidArgumentError


class _HasNative(Protocol):
    _native: _native.Buffer


P = ParamSpec("P")
S = TypeVar("S", bound=_HasNative)
T = TypeVar("T")


def _guarded(
    method: Callable[Concatenate[S, P], T], is_collective: bool
) -> Callable[Concatenate[S, P], T]:
    @functools.wraps(method)
    def guarded(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return method(self, *args, **kwargs)
        except (ValueError, TypeError, OverflowError, torch.cuda.OutOfMemoryError) as error:
            reason = f"{method.__name__}: {error}"
            # An error with a rank is the library's, which has told the peers.
            if is_collective and getattr(error, "rank", None) is None:
                self._native.refuse(reason)
            if isinstance(error, Error | torch.cuda.OutOfMemoryError):
                raise
            raise InvalidArgumentError(reason) from error

    return guarded


def local(method: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
    """A refusal is an `Error`, and changes nothing."""
    return _guarded(method, is_collective=False)


def collective(method: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
    """The peers are waiting for this rank's part, so they hear of a refusal too."""
    return _guarded(method, is_collective=True)
