"""The names of DeepEP V1, which engines import whichever version they use."""

from dataclasses import dataclass
from typing import NoReturn

from ..errors import UnsupportedError


def _refuse(*_: object, **__: object) -> NoReturn:
    raise UnsupportedError(
        "elastic-buffer has no DeepEP V1 Buffer: use V2's ElasticBuffer. In vLLM that is "
        "--all2all-backend deepep_v2, and in SGLang --moe-a2a-backend deepep_v2"
    )


class Buffer:
    """DeepEP V1's buffer. To build it, or to ask for its sizes, raises `UnsupportedError`."""

    __init__ = _refuse
    capture = set_num_sms = is_sm90_compiled = staticmethod(_refuse)
    get_dispatch_config = get_combine_config = staticmethod(_refuse)
    get_low_latency_rdma_size_hint = staticmethod(_refuse)


@dataclass
class Config:
    """The tuning of V1's kernels, which nothing here reads."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    get_nvl_buffer_size_hint = get_rdma_buffer_size_hint = _refuse
