"""The nest: the order in time of a kernel's statements. It follows from them with no search."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from kernelgen.ir.statement import Loop, Statement
from kernelgen.ir.tags import AXES, INNERMOST


@dataclass(eq=False)
class NestLoop:
    """A loop and its body. A statement appears as its position in the kernel."""

    loop: Loop
    body: "list[NestLoop | int]" = field(default_factory=list)
    first: int = 0
    last: int = 0
    """`first` and `last` are the positions of the statements that it starts and ends with."""


Path = tuple[NestLoop, ...]


def time_loops(statement: Statement, tags: Mapping[str, str]) -> tuple[Loop, ...]:
    """The loops that the statement can share with its neighbours, outermost first.

    Loops on hardware axes have no position. `ilp` and `vec` loops sink, but not into a `while`.
    """
    pinned = max((depth for depth, loop in enumerate(statement.loops) if loop.flag), default=-1)
    return tuple(
        loop
        for depth, loop in enumerate(statement.loops)
        if (tag := tags.get(loop.iname)) not in AXES and (tag not in INNERMOST or depth < pinned)
    )


class Nest:
    """`root` holds the whole kernel; `paths` has the sequential loops around each statement.

    A statement's `vec` loop, in `lanes`, is not among them: its iterations have no order.
    """

    def __init__(self, statements: Sequence[Statement], tags: Mapping[str, str]) -> None:
        self.root = NestLoop(Loop(""), last=len(statements) - 1)
        self.paths: list[Path] = []
        self.lanes: list[tuple[str, ...]] = []
        shareable: Path = ()
        for position, statement in enumerate(statements):
            loops = time_loops(statement, tags)
            inner = [
                s for s in statement.loops if tags.get(s.iname) in INNERMOST and s not in loops
            ]
            path = list(shareable[: _common_length([node.loop for node in shareable], loops)])
            for loop in (*loops[len(path) :], *(s for s in inner if tags[s.iname] == "ilp")):
                node = NestLoop(loop, first=position)
                (path[-1] if path else self.root).body.append(node)
                path.append(node)
            (path[-1] if path else self.root).body.append(position)
            for node in path:
                node.last = position
            shareable = tuple(path[: len(loops)])
            self.paths.append(tuple(path))
            self.lanes.append(tuple(s.iname for s in inner if tags[s.iname] == "vec"))

    def shared(self, first: int, second: int) -> Path:
        """The loops around both of two statements."""
        return self.paths[first][: _common_length(self.paths[first], self.paths[second])]

    def loops(self, node: NestLoop | None = None) -> Iterator[NestLoop]:
        """Every loop below `node`, inner ones first."""
        for child in (node or self.root).body:
            if isinstance(child, NestLoop):
                yield from self.loops(child)
                yield child


def positions(item: NestLoop | int) -> range:
    return range(item, item + 1) if isinstance(item, int) else range(item.first, item.last + 1)


def _common_length(first: Sequence[object], second: Sequence[object]) -> int:
    for length, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return length
    return min(len(first), len(second))
