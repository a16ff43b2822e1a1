"""A short way for an entry's call on device arrays or tensors, if it is like an earlier one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kernelgen.runtime.arrays import DeviceArray
from kernelgen.runtime.call_code import MISS
from kernelgen.runtime.foreign import kind_of, library_of
from kernelgen.runtime.tracing import is_stand_in

Repeat = Callable[[tuple[Any, ...], dict[str, Any]], Any]
"""Makes a call, given its arguments and keywords. It gives `MISS` unless that is like the first.
Its caller must raise pending failures first."""
PLAIN = (bool, int, float, str, type(None))


def never_repeat(args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return MISS


def key_of(values: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Any, ...] | None:
    """All that preparing a call depends on, if it has only arrays and plain values."""
    key: list[object] = [*keywords]
    for value in values:
        if type(value) in PLAIN:
            key += type(value), repr(value)  # 0.0 equals -0.0.
        elif isinstance(value, np.ndarray) or is_stand_in(value):
            return None
        elif (kind := kind_of(value)) and (facts := kind.facts(value)):
            key.append(facts)
        else:
            return None
    return tuple(key)


def repeater(job: Any, values: Sequence[Any], keywords: Sequence[str]) -> Repeat | None:
    """The job as a function of arrays like `values`, if its kernel takes them where they lie."""
    constants = {at: value for at, value in enumerate(values) if type(value) in PLAIN}
    starts: dict[int, int] = {}
    twins = []
    for at, value in enumerate(values):
        if type(value) not in PLAIN:
            if (first := starts.setdefault(_address(value), at)) != at:
                twins.append((at, first))
    scalars = {name: value for name, value in job.arguments.items() if np.isscalar(value)}
    views = {name: view for name, view in job.arguments.items() if name not in scalars}
    places = [(name, starts.get(_address(view), -1)) for name, view in views.items()]
    is_each_taken = {at for _, at in places} == set(starts.values())
    if job.shape is None or not is_each_taken or any(values[a] is not values[b] for a, b in twins):
        return None
    compiled = job.function
    run = compiled.function_for_views(
        scalars | {n: values[at] for n, at in places}, views, job.shape
    )
    if run is None:
        return None
    # Loops here would take as long as all the kernel's checks, so this is straight-line code too.
    count = len(values) - len(keywords)
    given = [*(f"given[{at}]" for at in range(count)), *(f"named[{name!r}]" for name in keywords)]
    tests = [f"len(given) != {count}", f"len(named) != {len(keywords)}"]
    tests += (f"{name!r} not in named" for name in keywords)
    tests += (f"{given[at]} is not {given[first]}" for at, first in twins)
    for at, value in constants.items():
        tests += f"type({given[at]}) is not type(first[{at}])", f"{given[at]} != first[{at}]"
        if type(value) is float and not value:
            tests.append(f"repr({given[at]}) != {repr(value)!r}")
    args = [f"{name!r}: {given[at]}" for name, at in places]
    args += (f"{name!r}: scalars[{name!r}]" for name in scalars)
    text = f"lambda given, named: MISS if {' or '.join(tests)} else run({{{', '.join(args)}}})"
    repeat: Repeat = eval(text, {"MISS": MISS, "run": run, "first": constants, "scalars": scalars})
    return repeat


def _address(array: Any) -> int:
    view = library.view(array) if (library := library_of(array)) else array
    return int(view.handle if isinstance(view, DeviceArray) else np.asarray(view).ctypes.data)
