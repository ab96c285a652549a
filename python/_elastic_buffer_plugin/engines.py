"""The entry points of vLLM and SGLang. Unless `EBUF_PLUGIN=1`, they load nothing."""

import os


def _is_on(engine: str) -> bool:
    value = os.environ.get("EBUF_PLUGIN", "")
    if value not in ("", "0", "1"):
        raise ValueError(f"EBUF_PLUGIN is {value!r}, but must be 0 or 1")
    if value == "1":
        from elastic_buffer.engines import check_version

        check_version(engine)
    return value == "1"


def vllm_platform() -> str | None:
    if not _is_on("vllm"):
        return None
    from vllm.platforms import builtin_platform_plugins

    from elastic_buffer.engines.vllm import PLATFORM

    others = (
        detect for name, detect in builtin_platform_plugins.items() if name not in ("cuda", "cpu")
    )
    return None if any(detect() for detect in others) else PLATFORM


def vllm() -> None:
    if _is_on("vllm"):
        from elastic_buffer.engines.vllm import register

        register()


def sglang() -> None:
    if _is_on("sglang"):
        from elastic_buffer.engines.sglang import register

        register()
