"""vLLM's device communicator and its MoE all-to-all, on this library.

vLLM asks for a platform while it is still importing itself, so this file imports little of it.
"""

from ... import deep_ep
from ...errors import UnsupportedError

PLATFORM = f"{__name__}.platform.Platform"
COMMUNICATOR = f"{__name__}.communicator.Communicator"


def register() -> None:
    """Runs in each of vLLM's processes, before it loads a model."""
    deep_ep.install()  # vLLM looks for it only once

    from vllm.platforms import current_platform

    if current_platform.get_device_communicator_cls() != COMMUNICATOR:
        raise UnsupportedError(
            f"EBUF_PLUGIN=1, but vLLM has taken the platform {type(current_platform).__name__}. "
            "The plug-in is for NVIDIA's GPUs and for CPUs. VLLM_TARGET_DEVICE=cpu, or "
            "VLLM_PLUGINS without ebuf, makes vLLM pass over it"
        )
