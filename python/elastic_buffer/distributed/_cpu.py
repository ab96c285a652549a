"""Runs a group's calls on CPU tensors. Each channel's asynchronous calls have a thread."""

import concurrent.futures
import queue
import threading
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import TypeAlias

import torch

from .._buffer import Buffer
from .._refusals import describe
from ._staging import Launch, Staging
from ._work import NO_TIMEOUT, Channel, Tensors, Work, seconds, time_out

_Outcome: TypeAlias = concurrent.futures.Future[None]


class _ThreadWork(Work):
    def __init__(self, results: Tensors, outcome: _Outcome, buffer: Buffer) -> None:
        super().__init__(results)
        self._outcome, self._buffer = outcome, buffer

    def wait(self, timeout: timedelta = NO_TIMEOUT) -> bool:
        limit = seconds(timeout)
        try:
            error = self._outcome.exception(limit)
        except concurrent.futures.TimeoutError:
            error = time_out(self._buffer, limit or 0)
            self._outcome.exception()
        except KeyboardInterrupt:
            self._buffer.abort()
            raise
        if error:
            raise error
        return True

    def is_completed(self) -> bool:
        return self._outcome.done()

    def get_future(self) -> torch.futures.Future[Tensors]:
        ended = torch.futures.Future[None]()
        self._outcome.add_done_callback(lambda _: ended.set_result(None))
        # C++ would take what `set_exception` stores for a result. It does see a callback's error.
        return ended.then(lambda _: self.result())


class _Worker(threading.Thread):
    """Runs calls one by one. An executor's thread would hold up the exit while a receive waits."""

    def __init__(self) -> None:
        super().__init__(name="ebuf-torch", daemon=True)
        self.calls: queue.Queue[tuple[Callable[[], None], _Outcome] | None] = queue.Queue()
        self.start()

    def run(self) -> None:
        while self._run_next():
            self.calls.task_done()
        self.calls.task_done()

    def _run_next(self) -> bool:
        if (item := self.calls.get()) is None:
            return False
        call, outcome = item
        try:
            call()
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)
        return True


class CpuExecutor:
    """The group's buffer on the host back end, and its threads."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self._options = buffer._device.options()
        self._workers: dict[Channel, _Worker] = {}
        self._starting = threading.Lock()

    def run(
        self, channel: Channel, staging: Staging, launch: Launch, results: Tensors, is_async: bool
    ) -> Work:
        worker = self._workers.get(channel)
        # A future's callback runs on the worker, and may wait for a call that it makes itself.
        if worker is threading.current_thread() or not (
            is_async or (worker and worker.calls.unfinished_tasks)
        ):
            staging.run(launch, self._options)
            return Work(results)
        self.buffer._native.check_open()
        if worker is None:
            with self._starting:
                worker = self._workers[channel] = self._workers.get(channel) or _Worker()
        outcome = _Outcome()
        worker.calls.put((partial(self._run_queued, staging, launch), outcome))
        work = _ThreadWork(results, outcome, self.buffer)
        if not is_async:
            work.wait()
        return work

    def _run_queued(self, staging: Staging, launch: Launch) -> None:
        try:
            staging.run(launch, self._options)
        except Exception as error:
            # Otherwise the peers would take the next call in the queue for this one.
            self.buffer._refuse(describe("an asynchronous call", error))
            raise

    def fail_unfinished(self) -> None:
        """Ends the calls that are queued, which must not run in the epoch after a recovery."""
        busy = [worker for worker in list(self._workers.values()) if worker.calls.unfinished_tasks]
        if busy and self.buffer._native.is_open():
            self.buffer.abort()
            for worker in busy:
                worker.calls.join()

    def finish(self) -> None:
        """Waits for the calls that other ranks depend on, which are all but receives."""
        for (kind, _), worker in list(self._workers.items()):
            if kind != "recv" and worker is not threading.current_thread():
                worker.calls.join()

    def close(self) -> None:
        self.buffer._release()
        while self._workers:
            _, worker = self._workers.popitem()
            if worker.is_alive():  # in a forked child it is not
                worker.calls.put(None)
                if worker is not threading.current_thread():
                    worker.join()
