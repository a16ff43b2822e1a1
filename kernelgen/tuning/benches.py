"""Where candidates are tried: in this machine's processes, or in those of an executor."""

import os
import tempfile
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import islice
from queue import SimpleQueue
from typing import Any, TypeVar

from kernelgen.errors import ArgumentError, DeviceError, KernelgenError
from kernelgen.runtime.cpu import core_count
from kernelgen.tuning.records import Trial
from kernelgen.tuning.space import Parameters
from kernelgen.tuning.workers import Worker, in_new_process, pickle_for_worker

Answer = TypeVar("Answer")
Outcomes = Generator[tuple[Trial, float], None, None]
"""Trials, each with the seconds that it was allowed."""

_USUAL_WORKERS = 4
"""Each holds its own copy of the arrays on the device."""


class LocalBench:
    """Candidates are built together, and then timed one by one on a machine at rest."""

    def __init__(self, workers: int | None) -> None:
        self.count = workers or min(core_count(), _USUAL_WORKERS)

    def ask(self, question: Callable[[], Answer]) -> Answer:
        """What a function returns on a machine that has the device."""
        return question()

    def outcomes(
        self, problem: bytes, points: Iterator[Parameters], patience: Callable[[], float]
    ) -> Outcomes:
        """Try the points. Each is taken as late as it can be, as it may depend on the others."""
        with ThreadPoolExecutor(self.count) as threads, ExitStack() as cleanup:
            workers = [cleanup.enter_context(closing(Worker(problem))) for _ in range(self.count)]
            while batch := list(zip(workers, islice(points, self.count), strict=False)):
                to_build = patience()
                builds = [threads.submit(worker.build, point, to_build) for worker, point in batch]
                failures = [build.result() for build in builds]
                for (worker, point), failure in zip(batch, failures, strict=True):
                    allowed = to_build if failure else patience()
                    yield failure or worker.time(point, allowed), allowed


class ExecutorBench:
    """Each task starts a process for its candidate, so that a crash spares the executor."""

    def __init__(self, executor: Any, workers: int | None) -> None:
        if isinstance(executor, type) or not callable(getattr(executor, "submit", None)):
            raise ArgumentError(
                "`executor` is a Dask client or an executor from concurrent.futures, "
                f"not {executor!r:.60}."
            )
        self.executor, self.workers = executor, workers

    def ask(self, question: Callable[[], Answer]) -> Answer:
        task = partial(in_new_process, pickle_for_worker(question))
        with _explaining_failures():
            answer: Answer = self.executor.submit(task).result()
        return answer

    def _capacity(self) -> int:
        if hasattr(self.executor, "nthreads"):
            return sum(self.executor.nthreads().values()) or 1
        return getattr(self.executor, "_max_workers", _USUAL_WORKERS)

    def outcomes(
        self, problem: bytes, points: Iterator[Parameters], patience: Callable[[], float]
    ) -> Outcomes:
        executor, ended = self.executor, SimpleQueue[Any]()
        running: dict[Any, float] = {}
        with _explaining_failures(), ExitStack() as cleanup:
            cleanup.callback(lambda: [future.cancel() for future in running])
            count = self.workers or self._capacity()
            # Dask then sends the arrays to each of its workers only once.
            sent = executor.scatter(problem) if hasattr(executor, "scatter") else problem
            while True:
                for point in islice(points, count - len(running)):
                    allowed = patience()
                    future = executor.submit(partial(_try_candidate, point, allowed), sent)
                    running[future] = allowed
                    future.add_done_callback(ended.put)
                if not running:
                    return
                future = ended.get()
                yield future.result(), running.pop(future)


Bench = LocalBench | ExecutorBench


@contextmanager
def _explaining_failures() -> Iterator[None]:
    try:
        yield
    except KernelgenError:
        raise
    except Exception as error:
        raise DeviceError(f"the executor failed: {type(error).__name__}: {error}") from error


def _try_candidate(parameters: Parameters, seconds: float, problem: bytes) -> Trial:
    """Tasks on one machine build side by side, but each is timed alone."""
    from filelock import ReadWriteLock

    path = os.path.join(tempfile.gettempdir(), f"kernelgen-timing-{os.getuid()}.lock")
    with (
        closing(Worker(problem)) as worker,
        closing(ReadWriteLock(path, is_singleton=False)) as lock,
    ):
        with lock.read_lock():
            failure = worker.build(parameters, seconds)
        if failure:
            return failure
        with lock.write_lock():
            return worker.time(parameters, seconds)
