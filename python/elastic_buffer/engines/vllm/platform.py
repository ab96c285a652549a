"""The platform that vLLM would have chosen, but for its communicator."""

from typing import Any

from vllm.platforms import builtin_platform_plugins
from vllm.utils.import_utils import resolve_obj_by_qualname

from ...errors import UnsupportedError
from . import COMMUNICATOR

_ON_GPU = builtin_platform_plugins["cuda"]()
_ON_CPU = builtin_platform_plugins["cpu"]() or "vllm.platforms.cpu.CpuPlatform"
_Builtin: Any = resolve_obj_by_qualname(_ON_GPU or _ON_CPU)


class Platform(_Builtin):
    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return COMMUNICATOR

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        if vllm_config.parallel_config.enable_elastic_ep:
            raise UnsupportedError(
                "--enable-elastic-ep works only with vLLM's own communicator: unset EBUF_PLUGIN"
            )
        super().check_and_update_config(vllm_config)
