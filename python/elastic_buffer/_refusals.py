"""Decorators that turn a method's exception into an `Error`, on this rank or on all ranks.

Under `torch.compile` they put the method's form from `_traced` in its place.
"""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator
from typing import Concatenate, ParamSpec, Protocol, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from .errors import Error, InvalidArgumentError


class _Refuser(Protocol):
    def _refuse(self, reason: str) -> None:
        """Fails the collective call that the other ranks are making."""


P = ParamSpec("P")
S = TypeVar("S", bound=_Refuser)
T = TypeVar("T")
U = TypeVar("U")


def describe(call: str, error: BaseException) -> str:
    """The reason that the other ranks are given."""
    return f"{call}: {''.join(traceback.format_exception_only(error)).strip()}"


def _tell_peers(owner: _Refuser, call: str, error: BaseException) -> None:
    # No rank can make a call while the buffer is suspended, so none is left waiting.
    if not (isinstance(error, Error) and (error._needs_no_refusal or error.kind == "Suspended")):
        owner._refuse(describe(call, error))


@contextlib.contextmanager
def refusing(owner: _Refuser, call: str) -> Iterator[None]:
    """What `collective` does for a method, for the steps of a call that come before that."""
    try:
        yield
    except BaseException as error:
        _tell_peers(owner, call, error)
        raise


def _guarded(
    method: Callable[Concatenate[U, P], T], is_collective: bool
) -> Callable[Concatenate[U, P], T]:
    name = method.__qualname__

    @functools.wraps(method)
    def guarded(self: U, /, *args: P.args, **kwargs: P.kwargs) -> T:
        if is_dynamo_compiling():
            from . import _traced  # it loads PyTorch's compiler, which takes seconds

            result: T = _traced.call(name, guarded, self, args, kwargs)
            return result
        try:
            return method(self, *args, **kwargs)
        except BaseException as error:
            if is_collective:
                _tell_peers(cast(_Refuser, self), method.__name__, error)
            is_about_argument = isinstance(error, ValueError | TypeError | OverflowError)
            if is_about_argument and not isinstance(error, Error):
                raise InvalidArgumentError(f"{method.__name__}: {error}") from error
            raise

    return guarded


def local(method: Callable[Concatenate[U, P], T]) -> Callable[Concatenate[U, P], T]:
    """Marks a call of one rank: a bad argument raises an `Error`, and changes nothing."""
    return _guarded(method, is_collective=False)


def collective(method: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], T]:
    """Any exception fails the call on all ranks, or their calls would pair with this one's next."""
    return _guarded(method, is_collective=True)
