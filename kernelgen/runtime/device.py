"""What every kind of device offers."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter, sleep
from typing import Any

import numpy as np

from kernelgen.errors import DeviceError
from kernelgen.ir.cached import cached
from kernelgen.lower.machine import Machine
from kernelgen.lower.program import Program

Runner = Callable[..., None]
"""Starts a program for fixed sizes, given a value for each of its parameters.

A half-precision scalar is given as its bits, and a complex one as its bytes. On a GPU, a stream
comes before them all.
"""
Handle = Any
"""A place in a device's memory: an address, or an OpenCL `Pointer`. Bytes can be added to it."""
HostArray = np.ndarray[Any, Any]
DEFAULT_STREAM = 0
"""A stream is the handle of a CUDA stream. kernelgen's own arrays are used and pooled in the order
of this one, and other devices have no other."""

_SPIN_SECONDS, _LONGEST_NAP = 1e-3, 0.05


@dataclass(frozen=True, repr=False)
class DeviceInfo:
    """A device that works, or else a back end with the `problem` that keeps it from working."""

    id: str
    """What `compile` takes as its `device`."""
    name: str = ""
    memory: int = 0
    """In bytes."""
    multiprocessors: int = 0
    peak_flops: float = 0
    """float32 operations a second, from the clock rate and the number of lanes."""
    vector_bytes: int = 16
    """The widest load: a SIMD register on a CPU."""
    capability: int = 0
    """A CUDA device's compute capability, times ten: 90 for an H100."""
    max_threads: int = 1024
    """The most threads in a block."""
    problem: str | None = None
    find_bandwidth: Callable[[], float] = field(default=float, compare=False)

    @cached
    def peak_bandwidth(self) -> float:
        """Bytes a second: a CUDA device's rated figure, and elsewhere that of a timed copy."""
        return self.find_bandwidth()

    @property
    def target(self) -> str:
        """The language that it runs, as `generate_source` names it."""
        back_end = self.id.partition(":")[0]
        return "c" if back_end == "cpu" else back_end

    @property
    def available(self) -> bool:
        return self.problem is None

    def __repr__(self) -> str:
        if self.problem:
            return f"{self.id}: not available. {self.problem}"
        return (
            f"{self.id}: {self.name}, {self.memory / 2**30:.0f} GiB, "
            f"{self.multiprocessors} multiprocessors, {self.peak_flops / 1e9:.0f} GFLOP/s, "
            f"{self.peak_bandwidth / 1e9:.0f} GB/s"
        )


@dataclass(frozen=True)
class Options:
    """The keywords of `compile`."""

    check_bounds: bool = True
    fma: bool = True
    fast_math: bool = False
    debug: bool = False
    asserts: bool = False
    """Whether a guard that fails on CUDA is an assertion on the device, as torch's are."""
    keeps_plans: bool = False
    """Whether the checker's verdict and the lowered program go into the disk cache."""


@dataclass(frozen=True)
class Resources:
    """What one launch takes of a GPU. None stands for what its driver does not tell."""

    name: str
    threads: int
    """In a block."""
    shared_bytes: int
    """For a block."""
    spilled_bytes: int
    """A thread's private memory that is not in registers."""
    registers: int | None = None
    """For a thread."""
    occupancy: float | None = None
    """The fraction of a multiprocessor's threads that can be resident."""


class Memory:
    """A block of device memory. It goes back to its pool when the last array lets go of it."""

    __slots__ = ("free_list", "handle", "owner")

    def __init__(self, handle: Handle, owner: Any, free_list: list[Any] | None = None) -> None:
        self.handle = handle
        self.owner = owner
        self.free_list = free_list

    def __del__(self) -> None:
        if self.free_list is not None:
            self.free_list.append((self.handle, self.owner))


class Executable(ABC):
    """A program that has been lowered for a device. It compiles when it is first bound."""

    @abstractmethod
    def bind(self, sizes: Mapping[str, int]) -> Runner: ...

    def resources(self, sizes: Mapping[str, int]) -> list[Resources]:
        return []


class Device(ABC):
    """All work on a device runs in order, so memory can be reused as soon as it is let go of."""

    id: str
    target: str
    machine: Machine
    """What kernels are lowered for."""
    is_the_users = False
    """Whether it stands for a queue or a context that the user has made."""

    def __init__(self) -> None:
        self._free: dict[int, list[Any]] = defaultdict(list)
        self.may_run_for_ever = False
        """Whether a kernel with a `while` loop has been started since the last wait."""
        self.is_abandoned = False
        """Whether the wait for such a kernel was interrupted. The exit then does not wait."""

    def __repr__(self) -> str:
        return f"<device {self.id}>"

    @cached
    def multiprocessors(self) -> int:
        return self.info().multiprocessors

    @abstractmethod
    def info(self) -> DeviceInfo: ...

    @abstractmethod
    def load(self, program: Program, options: Options) -> Executable: ...

    @abstractmethod
    def reserve(self, size: int) -> tuple[Handle, Any]:
        """The handle of new memory, and the object that keeps it. MemoryError if there is none."""

    def release(self, handle: Handle) -> None:  # noqa: B027
        """Free memory that no object keeps."""

    @abstractmethod
    def upload(self, handle: Handle, data: HostArray) -> None:
        """`data` is contiguous, and may be changed as soon as this returns."""

    @abstractmethod
    def download(self, data: HostArray, handle: Handle, stream: int = DEFAULT_STREAM) -> None:
        """Fill the contiguous `data`, once the work before is done."""

    def start_download(self, data: HostArray, handle: Handle, stream: int) -> None:
        """`download`, without waiting. `data` is from `host_bytes`."""
        self.download(data, handle, stream)

    @abstractmethod
    def copy(self, target: Handle, source: Handle, size: int) -> None: ...

    @abstractmethod
    def clear(self, handle: Handle, size: int) -> None:
        """Zero the start of a block."""

    @abstractmethod
    def wait(self) -> None: ...

    def idle_test(self) -> Callable[[], bool]:
        """A function that tells, without waiting, whether the work started so far is done."""
        return lambda: True

    def wait_interruptibly(self) -> None:
        """Wait for kernels that may never end. A driver's own wait does not return for Ctrl-C."""
        if not self.may_run_for_ever:
            return
        is_idle, start = self.idle_test(), perf_counter()
        self.is_abandoned = True
        while not is_idle():
            if (waited := perf_counter() - start) > _SPIN_SECONDS:
                sleep(min(waited / 100, _LONGEST_NAP))
        self.may_run_for_ever = self.is_abandoned = False

    def handle_on_host(self, cell: HostArray, is_read: bool) -> Handle:
        """What a kernel takes to use a word of `host_bytes` where it lies.

        None if it cannot write there or, with `is_read`, cannot read there quickly.
        """
        return None

    def host_bytes(self, size: int) -> HostArray:
        """Host memory of the kind that this device copies fastest."""
        return np.empty(size, np.uint8)

    def is_aligned(self, handle: Handle) -> bool:
        """Whether vector loads can start here."""
        return int(handle) % 16 == 0

    def mark(self) -> Any:
        """The moment at which the work started so far is done."""
        self.wait()
        return perf_counter()

    def seconds_between(self, start: Any, end: Any) -> float:
        """The time from one mark to another, once the second has come."""
        return float(end - start)

    def copy_bandwidth(self, size: int) -> float:
        """Bytes read plus bytes written a second, by the fastest of a few copies of `size`."""
        one, other, seconds = self.allocate(size), self.allocate(size), []
        self.clear(one.handle, size)
        for _ in range(4):
            start = self.mark()
            self.copy(other.handle, one.handle, size)
            seconds.append(self.seconds_between(start, self.mark()))
        return 2 * size / max(min(seconds), 1e-9)

    def allocate(self, size: int, zeroed: bool = False) -> Memory:
        return self.allocator(size, zeroed)()

    def allocator(self, size: int, zeroed: bool) -> Callable[[], Memory]:
        """A function that takes a block from the pool. Sizes are rounded up by up to an eighth."""
        step = max(256, 1 << max(size.bit_length() - 4, 0))
        rounded = max(-(-size // step), 1) * step
        free_list = self._free[rounded]

        def allocate() -> Memory:
            try:
                block = free_list.pop() if free_list else None
            except IndexError:  # another thread was first
                block = None
            handle, owner = block or self._take_new_block(free_list, rounded)
            if zeroed and size:
                self.clear(handle, size)
            return Memory(handle, owner, free_list)

        return allocate

    def refill(self, pool: list[Any]) -> None:  # noqa: B027
        """Move into an empty pool any blocks that are waiting to join it."""

    def _take_new_block(self, pool: list[Any], size: int) -> tuple[Handle, Any]:
        self.refill(pool)
        try:
            return pool.pop() if pool else self.reserve(size)
        except (IndexError, MemoryError):
            self.empty_pool()
        with suppress(MemoryError):
            return self.reserve(size)
        raise self.no_room(size)

    def no_room(self, size: int) -> DeviceError:
        return DeviceError(
            f"{self.id} has no room for {size:,} more bytes. Free some arrays, or use smaller ones."
        )

    def empty_pool(self) -> None:
        self.wait()
        for free_list in list(self._free.values()):
            self.refill(free_list)
            with suppress(IndexError):
                while True:
                    handle, _ = free_list.pop()
                    self.release(handle)
