"""What a recovery or a change tells its caller."""

from dataclasses import dataclass

from . import _native


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """The epoch that a recovery or a change has begun. Its ranks are its buffer's."""

    number: int
    active: list[int]
    lost: list[int]
    joined: list[int]
    sent: dict[int, int]
    """How many messages each pipeline peer has received or will. Send the rest again."""
    received: dict[int, int]
    """How many messages this rank has received from each pipeline peer."""

    @classmethod
    def _of(cls, row: "_native._Epoch") -> "Epoch":
        number, active, lost, joined, queues = row
        sent = {peer: count for peer, count, _ in queues}
        received = {peer: count for peer, _, count in queues}
        return cls(
            number=number, active=active, lost=lost, joined=joined, sent=sent, received=received
        )


@dataclass(frozen=True, kw_only=True)
class Recovered:
    """The outcome of `Job.recover`. Its ranks are the job's."""

    active: list[int]
    vacant: list[int]
    lost: list[int]
    """The ranks whose processes have gone since the last recovery. On a spare it is empty."""
    joined: list[int]
    """The ranks that spares have become. A rank that was just replaced is in `lost` too."""
    steps: int | None
    """The least `completed_steps` that any rank gave."""
    buffers: list[tuple[str | None, Epoch]]
    """The name and the new epoch of each of this rank's recovered buffers, oldest first."""

    def epoch(self, name: str) -> Epoch | None:
        """The new epoch of the oldest recovered buffer with this name."""
        return next((epoch for its_name, epoch in self.buffers if its_name == name), None)

    @classmethod
    def _of(cls, row: "_native._Recovered") -> "Recovered":
        (active, vacant, lost, joined), steps, epochs = row
        buffers = [(name, Epoch._of(epoch)) for name, epoch in epochs]
        return cls(
            active=active, vacant=vacant, lost=lost, joined=joined, steps=steps, buffers=buffers
        )
