"""Makes "ebuf" known to `torch.distributed`.

Every `import torch` runs `register`, through an entry point. So this is a package of its own, which
loads `elastic_buffer` only when a program asks for the back end.
"""

import warnings
from typing import Any

NAME = "ebuf"


def _create(group: Any, options: object) -> object:
    from elastic_buffer.distributed._process_group import create

    return create(group, options)


class _Plugins(dict[str, Any]):
    """PyTorch's table of plug-ins, which gains ours only when it is looked up.

    While that table has any entry, a group such as "cpu:gloo" gets no default back end. Programs
    that never ask for "ebuf" must not see that change.
    """

    def __init__(self, plugins: dict[str, Any]) -> None:
        super().__init__(plugins)
        self.ours = self.pop(NAME.upper())

    def __contains__(self, name: object) -> bool:
        return name == NAME.upper() or super().__contains__(name)

    def __missing__(self, name: str) -> Any:
        if name != NAME.upper():
            raise KeyError(name)
        return self.setdefault(name, self.ours)


def register() -> None:
    """Does nothing if it has run before. It never raises, since that would fail `import torch`."""
    try:
        import torch.distributed as dist

        if dist.is_available() and NAME.upper() not in dist.Backend._plugins:
            dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
            dist.Backend._plugins = _Plugins(dist.Backend._plugins)
    except Exception as error:
        warnings.warn(f'this PyTorch cannot take the back end "{NAME}": {error!r}', stacklevel=2)
