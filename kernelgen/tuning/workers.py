"""Trying candidates in other processes, so that one that crashes or hangs costs only itself."""

import multiprocessing
import os
import pickle
import re
import signal
import time
from collections.abc import Callable, Mapping
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass
from threading import Thread
from typing import Any

from kernelgen.analysis.arguments import require_kernel
from kernelgen.errors import ArgumentError, BoundsError, DeviceError, KernelgenError
from kernelgen.ir.kernel import Kernel
from kernelgen.runtime.device import HostArray
from kernelgen.runtime.devices import device_info, find_device
from kernelgen.tuning.agreement import disagreement, on_host
from kernelgen.tuning.calls import prepare_call
from kernelgen.tuning.records import Trial
from kernelgen.tuning.timing import Work, time_in_turns

_Step = Callable[[Mapping[str, Any]], Trial | None]
_TIMING_SECONDS = 0.05
_START_SECONDS = 300


@dataclass(frozen=True)
class Problem:
    """All that it takes to try a candidate, in any process."""

    knl: Kernel
    schedule: Callable[..., Kernel]
    args: Mapping[str, Any]
    device: str
    hardware: str
    expected: list[HostArray]
    tolerance: float | None


def hardware_of(device: str) -> str:
    info = device_info(device)
    return f"{info.target}: {info.name}"


def pickle_for_worker(thing: object) -> bytes:
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(thing))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise ArgumentError(
            f"the schedule and the arguments cannot be sent to another process: {error}."
        ) from None


class Worker:
    """A process that builds a candidate and then times it. It is replaced when it dies."""

    def __init__(self, pickled_problem: bytes) -> None:
        self._problem = pickled_problem
        self._pool: Any = None

    def build(self, parameters: Mapping[str, Any], seconds: float) -> Trial | None:
        """None if the candidate is right, and ready to be timed."""
        if self._pool is None:
            self._start()
        return self._ask(_build, parameters, seconds)

    def time(self, parameters: Mapping[str, Any], seconds: float) -> Trial:
        trial = self._ask(_time, parameters, seconds)
        assert trial is not None
        return trial

    def _start(self) -> None:
        self._pool = _pool_of_one()
        try:
            self._pool.submit(_load, self._problem).result(_START_SECONDS)
        except Exception as error:
            self.close()
            raise DeviceError(
                f"cannot start a process to try candidates in: {_summary(error)}"
            ) from None

    def _ask(self, step: _Step, parameters: Mapping[str, Any], seconds: float) -> Trial | None:
        trial: Trial | None
        is_spoilt = True
        try:
            trial, is_spoilt = self._pool.submit(_attempt, step, parameters).result(seconds)
        except TimeoutError:
            trial = Trial(parameters, "hung", message=f"no answer in {seconds:.3g} s")
        except BrokenExecutor as error:
            exit_code = re.search(r"\{(.*)\}", str(error))
            cause = f"its process ended with {exit_code[1]}" if exit_code else _summary(error)
            trial = Trial(parameters, "crashed", message=cause)
        if is_spoilt:
            self.close()
        return trial

    def close(self) -> None:
        """Any compiler that the process has started ends too."""
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.shutdown(kill_workers=True)


def in_new_process(pickled_function: bytes) -> Any:
    """What the function returns, or raises, in a process that leaves this one as it was."""
    pool = _pool_of_one()
    try:
        return pool.submit(_call, pickled_function).result()
    except BrokenExecutor:
        raise DeviceError("a process that prepares the search died.") from None
    finally:
        pool.shutdown(kill_workers=True)


def _pool_of_one() -> Any:
    """loky starts a new interpreter, as a GPU needs, and does not run the user's script again."""
    from loky import ProcessPoolExecutor

    # A Dask worker is a daemon, which may have no children. Ours end with it all the same.
    multiprocessing.current_process().daemon = False
    # loky would print each crash, and replace a process whose memory grows as it builds.
    variables = {"PYTHONFAULTHANDLER": "", "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
    return ProcessPoolExecutor(1, initializer=_tie_to, initargs=(os.getpid(),), env=variables)


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:300]


# The rest runs in the worker's process.

_problem: Problem
_built: Work


def _tie_to(tuner: int) -> None:
    """End when the tuner has gone, even in a kernel that hangs, and leave Ctrl-C to it."""

    def watch() -> None:
        while os.getppid() == tuner:
            time.sleep(0.5)
        os.killpg(0, signal.SIGKILL)

    os.setsid()
    Thread(target=watch, daemon=True).start()


def _call(pickled_function: bytes) -> Any:
    return pickle.loads(pickled_function)()


def _load(pickled_problem: bytes) -> None:
    global _problem
    _problem = pickle.loads(pickled_problem)
    if (hardware := hardware_of(_problem.device)) != _problem.hardware:
        raise DeviceError(
            f"times on {hardware} cannot be compared with those on {_problem.hardware}"
        )


def _build(parameters: Mapping[str, Any]) -> Trial | None:
    global _built
    candidate = require_kernel(_problem.schedule(_problem.knl, **parameters))
    _built, result = prepare_call(candidate, _problem.args, find_device(_problem.device))
    if why := disagreement(on_host(result), _problem.expected, _problem.tolerance):
        return Trial(parameters, "wrong", message=why)
    return None


def _time(parameters: Mapping[str, Any]) -> Trial:
    (timing,) = time_in_turns(find_device(_problem.device), [_built], _TIMING_SECONDS)
    return Trial(parameters, "ok", float(f"{timing.median:.4g}"))


def _attempt(step: _Step, parameters: Mapping[str, Any]) -> tuple[Trial | None, bool]:
    """The outcome, and whether it spoils the process: a GPU's context survives no fault."""
    try:
        return step(parameters), False
    except BoundsError as error:
        return Trial(parameters, "wrong", message=_summary(error)), False
    except KernelgenError as error:
        return Trial(parameters, "refused", message=_summary(error)), isinstance(error, DeviceError)
    except Exception as error:
        return Trial(parameters, "failed", message=_summary(error)), True
