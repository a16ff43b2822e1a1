"""Rows get ready side by side, and are timed one at a time.

Each has its own process, so compiling uses all the cores, and a failure costs only its own row.
"""

import multiprocessing
import sys
import traceback
from time import monotonic
from typing import NamedTuple

_FORKING = multiprocessing.get_context("fork")


class Failure(NamedTuple):
    reason: str

    @classmethod
    def of(cls, error):
        traceback.print_exception(error)
        return cls(f"{type(error).__name__}: {error}".splitlines()[0][:200])


def _serve(get_ready, pipe):
    try:
        measure = get_ready()
        pipe.send(None)
        pipe.recv()
        pipe.send(measure())
    except Exception as error:
        pipe.send(Failure.of(error))
    # Freeing memory now would disturb the next row's timing.
    pipe.recv()


class _Worker:
    def __init__(self, get_ready):
        self.pipe, theirs = _FORKING.Pipe()
        self.process = _FORKING.Process(target=_serve, args=(get_ready, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def answer(self, deadline):
        try:
            if self.pipe.poll(max(deadline - monotonic(), 0)):
                return self.pipe.recv()
        except EOFError:
            return Failure("its process died")
        self.process.kill()
        return Failure("it took too long")

    def measured(self, deadline):
        self.pipe.send(None)
        return self.answer(deadline)


def in_turns(tasks, at_once, patience=600):
    """Yield each task's name with its figures or its `Failure`.

    A task builds and warms up what it needs, and returns the function that measures it. The caller
    must not have opened a GPU, which a forked process could not use.
    """
    names = list(tasks)
    for first in range(0, len(names), at_once):
        sys.stdout.flush()
        workers = {name: _Worker(tasks[name]) for name in names[first : first + at_once]}
        try:
            deadline = monotonic() + patience
            failures = {name: worker.answer(deadline) for name, worker in workers.items()}
            for name, worker in workers.items():
                yield name, failures[name] or worker.measured(monotonic() + patience)
        finally:
            for worker in workers.values():
                worker.process.kill()
            for worker in workers.values():
                worker.process.join()


def apart(function):
    """What `function` returns in another process."""
    ((_, result),) = in_turns({"": lambda: function}, 1)
    if isinstance(result, Failure):
        raise SystemExit(result.reason)
    return result
