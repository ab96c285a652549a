"""`Job`: all of a process's groups and buffers, and their recovery together."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import torch.distributed as dist

from . import _bootstrap, _native
from ._bootstrap import Origin, Rendezvous
from ._group import Group, GroupHandle
from ._refusals import describe, local
from ._reports import Recovered
from .errors import Error, InvalidArgumentError

if TYPE_CHECKING:
    from ._buffer import Buffer

GroupLike: TypeAlias = Group | Origin
T = TypeVar("T")

# The open jobs, by how they are asked for. They are held until `close`, since the ranks must agree
# on whether a buffer joins one, and since some launchers serve a process only once.
_open: dict[object, "Job"] = {}
_LAUNCHED, _DEFAULT = "launched", "default"


def _alive(held: weakref.WeakValueDictionary[int, T]) -> list[T]:
    """The values. Unlike `values`, it lets another thread add one meanwhile."""
    return [value for ref in held.valuerefs() if (value := ref()) is not None]


class Job:
    """Ranks whose groups and buffers share one set of heartbeats, and recover in one call."""

    group: Group
    """The group of all the job's ranks."""
    rank: int
    """This rank's number in the job."""
    num_ranks: int
    """How many places the job has, vacant ones included."""
    _groups: weakref.WeakValueDictionary[int, Group]
    _buffers: weakref.WeakValueDictionary[int, "Buffer"]
    _before_recovery: list[Callable[[], None]]

    def __new__(cls, group: GroupLike = None) -> "Job":
        """The job of `group`'s ranks. The first call is collective, and later ones give that job.

        `group` is a `Rendezvous`, or one of `torch.distributed`'s, which is not used afterwards. By
        default it is the default group, or without one the launcher's ranks. From now on, a buffer
        that is given the same `group` is part of this job. One on another process group is a job of
        its own. Groups of the back end "ebuf" are of one job from the start, and this gives it.
        """
        origin = _resolve(group)
        if isinstance(origin, Group):
            return _open.setdefault(_DEFAULT, origin.job) if group is None else origin.job
        job = _start(origin)
        if origin is None or origin is dist.group.WORLD:
            _open.setdefault(_DEFAULT, job)
            if origin is not None and (spare_id := os.environ.get("EBUF_SPARE_ID")):
                job._accept_spares_of_launcher(spare_id)
        return job

    @classmethod
    def _of(cls, native: _native.Group, key: object) -> "Job":
        job = _open[key] = super().__new__(cls)
        job._groups, job._buffers = weakref.WeakValueDictionary(), weakref.WeakValueDictionary()
        job.group, job._before_recovery = Group(native, job), []
        job.rank, job.num_ranks = job.group.rank, job.group.num_ranks
        return job

    def _accept_spares_of_launcher(self, text: str) -> None:
        try:
            self.accept_spares(bytes.fromhex(text))
        except ValueError:
            raise InvalidArgumentError("EBUF_SPARE_ID is not a unique id in hexadecimal") from None

    def __repr__(self) -> str:
        return f"Job(rank={self.rank}, num_ranks={self.num_ranks})"

    @property
    def active_ranks(self) -> list[int]:
        """The ranks that have not left, and are neither proved dead nor evicted."""
        return self.group._native.job_active_ranks()

    @property
    def num_spares(self) -> int:
        """How many spares stand by. Reading it does not wait, so ranks may briefly differ."""
        return self.group._native.num_spares()

    def status(self) -> None:
        """Raises if any rank is lost or silent since the last `recover`, or waits in that call.

        It does not wait, and needs no buffer in common with that rank.
        """
        self.group._native.job_status()

    @local
    def accept_spares(self, id: bytes) -> None:
        """Lets spares that have this `unique_id` stand by. Call it on every rank."""
        self.group._native.accept_spares(id)

    def abort(self) -> None:
        """Ends every wait in this rank's buffers, on all their ranks. Any thread may call it."""
        self.group._native.abort_job()
        self._note_ended()

    @local
    def recover(
        self,
        *,
        only_failed: bool = False,
        discard_messages: bool = False,
        completed_steps: int | None = None,
        wait_for_spares: float = 0,
    ) -> Recovered:
        """Recovers every buffer and group, with the same graphs, and places the waiting spares.

        All ranks that are alive call it, with the same `only_failed` and `discard_messages`. Once
        one has, the others' buffers raise `JobRecoveringError`. If it fails it may be called again.

        `only_failed` leaves alone the buffers that need no recovery. `discard_messages` drops what
        was sent but not received. The least `completed_steps` of all ranks is the result's `steps`.
        `wait_for_spares` is how many seconds to wait for a spare for each vacant place.
        """
        if completed_steps is not None and completed_steps < 0:
            raise InvalidArgumentError(f"completed_steps cannot be {completed_steps}")
        for prepare in list(self._before_recovery):
            prepare()
        with self._following_epochs():
            row = self.group._native.recover_job(
                only_failed, discard_messages, completed_steps, wait_for_spares
            )
        return Recovered._of(row)

    @contextlib.contextmanager
    def _following_epochs(self) -> Iterator[None]:
        """Does for each buffer what its own `recover` does around the library's."""
        before = [(buffer, buffer._native.epoch()) for buffer in _alive(self._buffers)]
        try:
            try:
                yield
            finally:
                # A recovery that fails may yet have begun an epoch in some buffers.
                for buffer, epoch in before:
                    if buffer._native.epoch() not in (epoch, None):
                        buffer._begin_epoch()
        except (Error, KeyboardInterrupt) as error:
            if not isinstance(error, InvalidArgumentError):
                self._note_ended()
            raise

    def _note_ended(self) -> None:
        for buffer in _alive(self._buffers):
            buffer._native.note_ended()

    def close(self) -> None:
        """Closes the job's buffers and groups, and so leaves it. It needs no peer."""
        with contextlib.ExitStack() as closing:
            closing.callback(self._release)
            for buffer in _alive(self._buffers):
                closing.callback(buffer.close)

    def _forget(self) -> None:
        """Makes later calls of `Job` start another."""
        for key in [key for key, job in _open.items() if job is self]:
            del _open[key]

    def _release(self) -> None:
        self._forget()
        for buffer in _alive(self._buffers):
            buffer._release()
        for group in _alive(self._groups):
            group._release()

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, raised: type[BaseException] | None, *_: object) -> None:
        if raised:
            self._release()  # the peers may never do their part
        else:
            self.close()


def _key(group: Origin) -> object:
    """A job's key in `_open`, which does not keep a destroyed process group alive."""
    return _LAUNCHED if group is None else weakref.ref(group)


def _start(group: Origin) -> Job:
    return Job._of(_bootstrap.connect(group, None), _key(group))


def _resolve(given: GroupLike) -> GroupLike:
    """The `Group` that is meant, or else what a job would start from."""
    if isinstance(given, Group):
        return given
    if given is None and _DEFAULT in _open:
        return _open[_DEFAULT].group
    group = _bootstrap.origin(given)
    if isinstance(ours := getattr(group, "_ebuf_group", None), Group):  # of the back end "ebuf"
        return ours
    return job.group if (job := _open.get(_key(group))) else group


def of_spare(native: _native.Group) -> Job:
    """The job that this process has joined as a spare, which is its default one from now on."""
    job = Job._of(native, native)
    _open[_DEFAULT] = job
    return job


def form(given: GroupLike, gpu: int | None) -> GroupHandle:
    """The group to build a buffer on. For a process group without a `Job`, it starts a new job."""
    origin = _resolve(given)
    if isinstance(origin, Group):
        return origin
    return _start(None).group if origin is None else GroupHandle(_bootstrap.connect(origin, gpu))


def size_of(group: Group | Rendezvous | dist.ProcessGroup) -> int:
    return group.num_ranks if isinstance(group, Group | Rendezvous) else group.size()


@contextlib.contextmanager
def checking_arguments(group: GroupLike) -> Iterator[None]:
    """Wraps a constructor's steps before `form`, so that an exception fails set-up on all ranks."""
    _resolve(group)
    try:
        yield
    except Exception as error:
        with contextlib.suppress(Error):  # the first error says more
            handle = form(group, None)
            handle._native.refuse(describe("set-up", error))
        raise
