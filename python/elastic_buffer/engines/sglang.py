"""SGLang's custom all-reduce and its `deepep_v2` dispatcher, on this library."""

from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from .. import deep_ep
from ..custom_all_reduce import CustomAllReduceV2
from . import TIMEOUT_SECONDS

_CHOOSER = "sglang.srt.distributed.device_communicators.custom_all_reduce.dispatch_custom_allreduce"


def _build(*args: Any, **kwargs: Any) -> CustomAllReduceV2:
    reducer = CustomAllReduceV2(*args, **kwargs)
    reducer.buffer.set_timeout(TIMEOUT_SECONDS)
    return reducer


def register() -> None:
    HookRegistry.register(_CHOOSER, lambda *_, **__: _build, HookType.REPLACE)
    deep_ep.install()
