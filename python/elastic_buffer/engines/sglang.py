"""SGLang's custom all-reduce and its `deepep_v2` dispatcher, on this library."""

from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from .. import deep_ep
from ..custom_all_reduce import CustomAllReduceV2

_CHOOSER = "sglang.srt.distributed.device_communicators.custom_all_reduce.dispatch_custom_allreduce"


def _choose(*_: object, **__: object) -> type[CustomAllReduceV2]:
    return CustomAllReduceV2


def register() -> None:
    HookRegistry.register(_CHOOSER, _choose, HookType.REPLACE)
    deep_ep.install()
