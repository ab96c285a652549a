"""Which NCCL a client has used."""

import contextlib
from pathlib import Path


def assert_library_is_ours():
    """Call it while a communicator exists: only one of ours starts this thread."""
    threads = set()
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # the thread has ended
            threads.add((task / "comm").read_text().strip())
    assert "ebuf-watcher" in threads, f"the client is on another NCCL: {threads}"
