"""The plug-ins for vLLM and SGLang, which `EBUF_PLUGIN=1` turns on."""

import functools
import importlib
import logging

# The releases whose own code the tests run.
TESTED = {"vllm": "0.36.0", "sglang": "1.0.1"}
# The longest wait for a peer. Ranks load weights and compile kernels at their own pace.
TIMEOUT_SECONDS = 1800


@functools.cache
def check_version(engine: str) -> None:
    """Warns, once, of a release that the plug-in has not been tested with."""
    version = importlib.import_module(engine).__version__
    if version.partition("+")[0] != TESTED[engine]:
        logging.getLogger("elastic_buffer").warning(
            "elastic-buffer's plug-in is tested with %s %s, but this is %s %s. If the engine fails "
            "to start, install that release or unset EBUF_PLUGIN",
            engine,
            TESTED[engine],
            engine,
            version,
        )
