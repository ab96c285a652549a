"""An all-gather of bytes through a `torch.distributed.Store`."""

import time
from collections.abc import Callable, Sequence

from torch._C._distributed_c10d import Store

from . import errors

_LONGEST_PAUSE = 0.05


def all_gather(
    store: Store,
    rank: int,
    ranks: Sequence[int],
    ours: bytes,
    timeout: float,
    living: Callable[[], Sequence[int]] | None = None,
) -> list[bytes]:
    """The bytes of each of `ranks`. It raises as soon as `living` lacks one that it waits for.

    The calls are counted in the store, so a store may serve any number of groups, one by one.
    """
    prefix = "ebuf/" + ",".join(map(str, ranks))
    number = store.add(f"{prefix}/calls/{rank}", 1)
    keys = {peer: f"{prefix}/{number}/{peer}" for peer in ranks}
    store.set(keys[rank], ours)  # type: ignore[arg-type]
    began = time.monotonic()
    # The store's own wait could neither be ended early nor name the ranks that are late.
    while not store.check(list(keys.values())):
        waited = time.monotonic() - began
        gone = set(ranks) - set(living() if living else ranks)
        if gone or waited > timeout:
            late = [peer for peer in ranks if not store.check([keys[peer]])]
            if lost := sorted(gone.intersection(late)):
                raise errors._about(lost[0], "PeerLost", f"ranks {lost} have left the job")
            if late and waited > timeout:
                reason = f"ranks {late} have not come within {timeout:g} s"
                raise errors._about(late[0], "Unresponsive", reason)
        time.sleep(min(waited / 8 + 1e-4, _LONGEST_PAUSE))
    return [store.get(key) for key in keys.values()]
