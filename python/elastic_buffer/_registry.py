"""Numbers for buffers, since PyTorch's custom operators cannot take an object."""

import itertools
import weakref
from typing import Any

from .errors import InvalidArgumentError

_numbers = itertools.count()
_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def add(owner: object) -> int:
    _owners[key := next(_numbers)] = owner
    return key


def find(key: int) -> Any:
    if (owner := _owners.get(key)) is None:
        raise InvalidArgumentError("the buffer of this operation is gone: keep it alive")
    return owner
