"""What a buffer has done since it was built."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Traffic:
    """The calls of one kind."""

    calls: int
    """How many have completed, those of graph replays included."""
    bytes: int
    """The bytes of the eager calls that have been launched. Graph replays add none."""


@dataclass(frozen=True, kw_only=True)
class Counters:
    """One rank's counters of a buffer, over all its epochs. No figure ever falls."""

    collectives: Traffic
    sends: Traffic
    receives: Traffic
    moe: Traffic
    wait_seconds: list[float]
    """For each rank slot, how long this rank's calls have waited for it, sampled every 10 ms."""
    recoveries: int
    """How many epochs this rank has begun by a recovery, the buffer's or the job's."""
