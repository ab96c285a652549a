"""A PyTorch memory pool in a buffer's heap."""

import functools

import torch

from . import _native


@functools.cache
def _allocator(function: str) -> torch.cuda.CUDAPluggableAllocator:
    """It is kept for ever, since PyTorch frees a pool's segments after the pool."""
    return torch.cuda.CUDAPluggableAllocator(_native.__file__, function, "ebuf_pool_free")


class HeapPool(torch.cuda.MemPool):
    def __init__(self, memory: _native.Pool) -> None:
        super().__init__(_allocator(memory.function).allocator())
        self._memory = memory
