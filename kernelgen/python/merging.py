"""Values that depend on which branch was taken."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from kernelgen.ir.expr import FALSE, Expr, Op
from kernelgen.python.arrays import assign, whole_array
from kernelgen.python.emitter import Emitter, NeedsExpansion, known_otherwise
from kernelgen.python.values import (
    UNDEFINED,
    Array,
    Shape,
    as_expr,
    describe,
    is_same,
    is_scalar,
    like_tuple,
)


def choose(
    emitter: Emitter,
    condition: Expr,
    branches: Sequence[Callable[[], dict[str, Any]]],
    reachable: Callable[[], Collection[str]],
) -> dict[str, Any]:
    """Emit an `if` with two `branches`, and merge the values that they give by name.

    `reachable` gives the arrays that can still be used under other names.
    """
    blocks, outcomes = [], []
    for test, branch in zip((condition, known_otherwise(condition)), branches, strict=True):
        with emitter.capture(test) as block:
            outcomes.append(branch())
        blocks.append(block)
    pairs = {name: (outcomes[0][name], outcomes[1][name]) for name in outcomes[0]}
    merged = {name: first for name, (first, second) in pairs.items() if is_same(first, second)}
    different = {name: pair for name, pair in pairs.items() if name not in merged}
    if not any(blocks) and all(is_scalar(value) for pair in different.values() for value in pair):
        return merged | {
            name: Op("where", (condition, *map(as_expr, pair))) for name, pair in different.items()
        }
    homes = {name: home_for(emitter, name, *pair) for name, pair in different.items()}
    for side, opened in enumerate((emitter.when, emitter.otherwise)):
        with opened(condition):
            emitter.add(blocks[side])
            for name, pair in different.items():
                move(emitter, homes[name], pair[side])
    for side in (0, 1):
        moves = [(homes[name], pair[side]) for name, pair in different.items()]
        note_shadows(emitter, moves, reachable())
    return merged | homes


def home_for(emitter: Emitter, name: str, *values: Any) -> Any:
    """New variables that can hold any of `values`."""
    first, *others = [value for value in values if value is not UNDEFINED] or [UNDEFINED]
    if is_scalar(first) and all(map(is_scalar, others)):
        return emitter.scalar(name)
    if isinstance(first, Array) and all(isinstance(other, Array) for other in others):
        dtypes = {emitter.type_of(whole_array(emitter, array)) for array in (first, *others)}
        if len(dtypes - {None}) > 1:
            listed = " or ".join(sorted(map(str, dtypes)))
            raise NeedsExpansion(
                f"{_called(name)} is an array of {listed}. Give it one dtype with astype.",
                emitter.line,
            )
        if not all(_have_one_shape(emitter, first.shape, other.shape) for other in others):
            raise NeedsExpansion(
                f"{_called(name)} can have two shapes here. Use two names.", emitter.line
            )
        return emitter.allocate(first.shape, dtypes.pop() if len(dtypes) == 1 else None, name)
    if all(isinstance(each, tuple) and len(each) == len(first) for each in (first, *others)):
        columns = zip(first, *others, strict=True)
        return like_tuple(first, [home_for(emitter, name, *column) for column in columns])
    for other in others:
        if not is_same(first, other):
            raise NeedsExpansion(
                f"{_called(name)} can be {describe(first)} or {describe(other)} here, as the "
                "kernel runs. Give it one kind of value on every path.",
                emitter.line,
            )
    return first


def _called(name: str) -> str:
    return "the result" if name.startswith("%") else f"'{name}'"


def _have_one_shape(emitter: Emitter, first: Shape, second: Shape) -> bool:
    return len(first) == len(second) and all(map(emitter.sizes.are_equal, first, second))


def leaves(home: Any, value: Any) -> list[tuple[Any, Any]]:
    """The variables of a home, each with its part of `value`."""
    if not isinstance(home, tuple):
        return [(home, value)]
    parts = [value] * len(home) if value is UNDEFINED else value
    return [leaf for pair in zip(home, parts, strict=True) for leaf in leaves(*pair)]


def move(emitter: Emitter, home: Any, value: Any) -> None:
    """A scalar that has no value yet gets a zero, which fits any type."""
    for target, part in leaves(home, value):
        if isinstance(target, Array) and part is not UNDEFINED:
            shadowed = emitter.shadows.pop(str(target.buffer), set())
            assign(emitter, target, part)
            emitter.shadows[str(target.buffer)] = shadowed
        elif isinstance(target, Expr) and target is not part:
            emitter.store(target, FALSE if part is UNDEFINED else as_expr(part))


def note_shadows(
    emitter: Emitter, moves: Sequence[tuple[Any, Any]], reachable: Collection[str]
) -> None:
    """In Python a home and its value would be one array. Copying is right while neither changes."""
    copies = [
        (home.buffer, value.buffer)
        for pair in moves
        for home, value in leaves(*pair)
        if isinstance(value, Array) and value.buffer and home.buffer != value.buffer
    ]
    for home, original in copies:
        twins = {other for other, same in copies if same == original and other != home}
        shadowed = emitter.shadows.setdefault(home, set())
        shadowed |= twins | emitter.shadows.get(original, set()) - {home}
        if original in reachable:
            shadowed.add(original)
