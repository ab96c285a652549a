"""The current CUDA stream. PyTorch's own functions for it each take longer than a launch."""

import torch

_by_id: dict[tuple[int, ...], torch.cuda.Stream] = {}


def current(gpu: int) -> torch.cuda.Stream:
    """As `torch.cuda.current_stream`, once CUDA is initialised."""
    key = torch._C._cuda_getCurrentStream(gpu)
    if (stream := _by_id.get(key)) is None:
        stream = _by_id[key] = torch.cuda.current_stream(gpu)
    return stream


class Using:
    """As `torch.cuda.stream`: within it, the stream and its GPU are the current ones."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream

    def __enter__(self) -> None:
        self._before = current(self._stream.device_index), torch.cuda.current_device()
        torch.cuda.set_stream(self._stream)

    def __exit__(self, *_: object) -> None:
        stream, gpu = self._before
        torch.cuda.set_stream(stream)
        if gpu != stream.device_index:
            torch.cuda.set_device(gpu)


def is_capturing(stream: torch.cuda.Stream) -> bool:
    with Using(stream):
        return torch.cuda.is_current_stream_capturing()
