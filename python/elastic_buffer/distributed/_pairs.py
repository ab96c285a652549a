"""`Pairs`: buffers of two ranks, for the messages that come before their group has a buffer."""

import json
import threading
from collections import Counter
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

from .._group import Group
from ..errors import UnsupportedError
from ._work import Channel

E = TypeVar("E")


def refuse_capture() -> None:
    """Called before a buffer is built on a GPU, and before any wait for a peer to do so."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise UnsupportedError(
            "a group's first call on a GPU cannot be captured: make one before the capture, "
            "or give init_process_group a device_id"
        )


class Pairs(Generic[E]):
    """Connects two ranks at their first message, while the group's other ranks may be anywhere.

    Once the group has its own buffer, `retire` fixes how many messages of each channel go through
    the pair: as many as either end has begun. Both ends then change over at the same message.
    """

    def __init__(self, group: Group, build: Callable[[Group, int], E]) -> None:
        """`build` makes a pair's executor on a GPU."""
        self._group, self._build = group, build
        self.connected: dict[int, tuple[Group, E]] = {}
        self._begun: Counter[Channel] = Counter()
        self._limits: Counter[Channel] | None = None
        # An asynchronous barrier may call `retire` from its own thread.
        self._counting = threading.Lock()

    def is_due(self, channel: Channel) -> bool:
        """Whether the channel's next message goes through its pair."""
        if self._limits is None:
            return channel[1] != self._group.rank and self._group.num_ranks > 2
        return self._begun[channel] < self._limits[channel]

    def take(self, channel: Channel, gpu: int) -> tuple[E, int] | None:
        """Counts a message that is due, and gives its executor and the peer's rank there."""
        rank, peer = self._group.rank, channel[1]
        with self._counting:
            if not self.is_due(channel):
                return None
            if peer not in self.connected:
                refuse_capture()
            self._begun[channel] += 1
        if peer not in self.connected:
            pair = self._group.subgroup(sorted([rank, peer]))
            self.connected[peer] = pair, self._build(pair, gpu)
        return self.connected[peer][1], int(peer > rank)

    def retire(self) -> None:
        """It is collective over the group."""
        rank = self._group.rank
        with self._counting:
            ours = [(kind, peer, count) for (kind, peer), count in self._begun.items()]
            limits = self._begun.copy()
            for peer, theirs in enumerate(self._group.all_gather(json.dumps(ours).encode())):
                for kind, other, count in json.loads(theirs or "[]"):
                    if other == rank:
                        limits |= Counter({("recv" if kind == "send" else "send", peer): count})
            self._limits = limits

    def forget_messages(self) -> None:
        """A recovery drops the messages that are on their way, so both ends count anew."""
        self._begun.clear()
        if self._limits:
            self._limits.clear()
