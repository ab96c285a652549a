"""DeepEP's Engram: rows by index, from a table that lies in the host memory of all ranks."""

from collections.abc import Callable

import torch

from .._buffer import COLLECTIVES_BYTES, Buffer
from .._device import ANY, INTEGERS
from .._refusals import collective
from ..errors import InvalidArgumentError, OutOfMemoryError
from . import _dispatch
from ._arguments import SCALES, require
from ._sessions import Sessions
from ._slabs import GRANULE, align


def _check_same_table(buffer: Buffer, storage: torch.Tensor) -> None:
    """A fetch takes its own rank's shape for that of every peer. This is a barrier too."""
    ours = torch.tensor([*storage.shape, ANY[storage.dtype]], device=buffer.device)
    most = buffer.all_reduce(torch.stack([ours, -ours]), "max")
    buffer.synchronize()
    require(torch.equal(most[0], -most[1]), "the ranks' storage differs in shape or type")


class Engram(Sessions):
    @staticmethod
    def get_engram_storage_size_hint(
        num_entries: int,
        hidden: int,
        num_max_tokens_per_rank: int,
        dtype: torch.dtype = torch.bfloat16,
    ) -> tuple[int, int]:
        """The bytes on the GPU, and `num_cpu_bytes`. Their sum is `num_bytes`.

        The first is 0, since PyTorch allocates the fetched rows.
        """
        return 0, align(num_entries * hidden * dtype.itemsize, GRANULE)

    @collective
    def engram_write(self, storage: torch.Tensor, sf: torch.Tensor | None = None) -> None:
        """Makes `storage` this rank's entries. It is collective, and waits for the current stream.

        `sf` has the scales of all ranks' entries, for fp8. It is kept, and not copied. Storage of
        another shape or type moves the table, so graphs that fetch must be captured again.
        """
        self._first()
        self._device.borrow(storage, ANY, "storage", (None, None))
        require(storage.numel(), "the storage is empty")
        require(not self._device.is_capturing(), "a graph cannot hold engram_write")
        if sf is not None:
            self._device.borrow(sf, SCALES, "sf", (self.num_ranks * len(storage), None))
        if storage.nbytes > self.num_cpu_bytes:
            raise OutOfMemoryError(
                f"the storage has {storage.nbytes} bytes, but num_cpu_bytes is {self.num_cpu_bytes}"
            )
        if self._engram is None:
            # Fetches between hosts need the workspace.
            self._engram = self._build(
                host_heap=self.num_cpu_bytes, collectives=COLLECTIVES_BYTES, all_pairs=True
            )
        buffer = self._engram
        self._streams.apart().end()  # earlier fetches are on the communication stream
        _check_same_table(buffer, storage)
        table, self._table = self._table, None
        # A newcomer has no table, and nor have its peers from then on.
        if table is None or (table.shape, table.dtype) != (storage.shape, storage.dtype):
            del table
            table = buffer.empty(storage.shape, storage.dtype, on_host=True)
        table.copy_(storage.detach())
        buffer.barrier()
        self._table, self._table_scales = table, sf

    @collective
    def engram_fetch(
        self, indices: torch.Tensor, num_qps: int = 0, use_tma_aligned_col_major_sf: bool = False
    ) -> Callable[[], tuple[torch.Tensor, torch.Tensor | None]]:
        """Begins to fetch the entries that `indices` name, in the shape [tokens, k].

        Rank r has the entries from r times their number on. It returns a function that makes the
        current stream wait, and gives each token's entries side by side, and their scales or None.
        Between hosts all ranks must make each fetch. `num_qps` means nothing here.
        """
        self._first()
        table, all_scales = self._table, self._table_scales
        if self._engram is None or table is None:
            raise InvalidArgumentError("call engram_write first")
        self._device.borrow(indices, INTEGERS, "indices", (None, None))
        (tokens, per_token), scales = indices.shape, None
        stream = self._streams.apart()
        stream.use(indices, all_scales)
        rows, _ = stream.empty(table.dtype, tokens, per_token, table.shape[1])
        with stream.current():
            self._engram.fetch(table, indices, out=rows)
            if all_scales is not None:
                # The library names an index that is out of range, where PyTorch would only assert.
                chosen = all_scales[indices.clamp(0, len(all_scales) - 1)].flatten(1)
        if all_scales is not None:
            scales, _ = _dispatch.empty_scales(stream, chosen, tokens, use_tma_aligned_col_major_sf)
            with stream.current():
                scales.copy_(chosen)
        event = stream.end(is_async=True)

        def wait() -> tuple[torch.Tensor, torch.Tensor | None]:
            event.current_stream_wait()
            return rows.flatten(1), scales

        return wait
