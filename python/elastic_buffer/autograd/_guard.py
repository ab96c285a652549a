"""Fails a call on all ranks if it raises on one, before it has reached its operator."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from .._refusals import refusing

F = TypeVar("F", bound=Callable[..., Any])


def collective(function: F) -> F:
    @functools.wraps(function)
    def guarded(buffer: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return function(buffer, *args, **kwargs)
        with refusing(buffer, function.__name__):
            return function(buffer, *args, **kwargs)

    return cast(F, guarded)
