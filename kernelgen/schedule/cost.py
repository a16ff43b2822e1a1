"""What a core takes for a stretch of statements, in cycles. It only has to rank a few choices."""

from collections.abc import Iterable
from functools import lru_cache
from statistics import fmean
from typing import NamedTuple

from kernelgen.ir.dtypes import kind
from kernelgen.ir.expr import Expr, Op, walk
from kernelgen.ir.nest import NestLoop, positions
from kernelgen.ir.primitives import SLOW_FUNCTIONS
from kernelgen.lower.machine import Machine
from kernelgen.schedule.survey import Freedom, Region, Survey

_SIMPLE, _DIVISION, _FUNCTION = 0.5, 4.0, 20.0
_DIVISIONS = frozenset({"divide", "sqrt", "rsqrt", "reciprocal", "floor_divide", "remainder"})
_CHEAP_POWERS = dict.fromkeys((2, 3, 4), _SIMPLE) | dict.fromkeys(
    (0.5, 1.5, -0.5, -1, -1.5), _DIVISION
)
_MOST_LANES_OF_HARD_WORK = 4
"""Divisions and functions gain no more than this from vectors."""
ACCESS, _GATHERED_ACCESS = 0.5, 1.5
_FLOAT_LATENCY, _EXTREMUM_LATENCY = 3, 6
"""What an update must wait for the one before it. A maximum also has to pass on a NaN."""
_LAUNCHES_TO_EARN = 3
"""Work must take this many times as long as a launch before a second core gains anything."""
_LINE_TO_ANOTHER_CORE = 300
STORE_AND_LOAD = 4.0
"""What it takes to pass an element through a temporary too large for the nearest cache."""


class Work(NamedTuple):
    """The cycles of one instance: on scalars, and as one lane of vectors."""

    scalar: float
    vector: float


def operation_cycles(*exprs: Expr, varying: Iterable[str] = ()) -> list[float]:
    """For each different operation on data that depends on the `varying` loops."""
    operations = (e for e in walk(*exprs) if isinstance(e, Op) and not (e.is_index or e.is_test))
    return [
        _cycles_of(operation) for operation in operations if operation.names.issuperset(varying)
    ]


def _cycles_of(operation: Op) -> float:
    if operation.name in _DIVISIONS:
        return _DIVISION
    if operation.name.endswith("power"):
        return _CHEAP_POWERS.get(getattr(operation.args[1], "value", 0), _FUNCTION)
    return _FUNCTION if operation.name in SLOW_FUNCTIONS else _SIMPLE


def calls_functions(survey: Survey, position: int) -> bool:
    return _FUNCTION in operation_cycles(survey.knl.statements[position].value)


def is_plain_arithmetic(survey: Survey, position: int) -> bool:
    return {*operation_cycles(survey.knl.statements[position].value)} <= {_SIMPLE}


def work_of(survey: Survey, position: int, iname: str | None, lanes: int) -> Work:
    """That of a statement, where vectors would run along the loop `iname`."""
    statement = survey.knl.statements[position]
    cycles = operation_cycles(
        statement.value, *statement.target.index, varying=statement.inames[-1:]
    )
    cycles += [_SIMPLE] * (statement.update is not None)
    scalar = sum(cycles)
    vector = sum(
        n / (lanes if n == _SIMPLE else min(lanes, _MOST_LANES_OF_HARD_WORK)) for n in cycles
    )
    for site in survey.sites_at[position]:
        scalar += ACCESS
        is_gathered = iname is not None and survey.stride(site, iname) > 1
        vector += _GATHERED_ACCESS if is_gathered else 2 * ACCESS / lanes
    return Work(scalar, vector)


def serial_cycles(survey: Survey, statements: Iterable[int], depth: int, lanes: int) -> float:
    """The time of these statements on one core, in one iteration of their first `depth` loops."""
    total = 0.0
    for position in statements:
        inames = survey.knl.statements[position].inames
        work = work_of(survey, position, inames[-1] if inames else None, lanes)
        is_free = bool(inames) and survey.freedom[inames[-1]] in (
            Freedom.PARALLEL,
            Freedom.REDUCTION,
        )
        total += survey.instances(position, depth) * (min(work) if is_free else work.scalar)
    return total


def lanes_for(region: Region, machine: Machine) -> int:
    return max(machine.vector_bytes // max(region.itemsize, 4), 1)


def earns_a_launch(region: Region, machine: Machine) -> bool:
    """Whether the cores together finish the region sooner than one does.

    Nests of like size in one step decide together, or their data would go from core to core.
    """
    own = _load_of(region, machine)
    loads, strays = [own], 0
    if region.repeated:
        step = region.survey.nest.paths[region.root.first][region.depth - 1]
        others = _loads_in(region.survey, step, machine)
        loads = [load for load in others if own.work / 4 <= load.work <= 4 * own.work] or loads
        strays = sum(load.scattered_writes for load in others if load.work < own.work / 4)
    overhead = _LAUNCHES_TO_EARN * machine.launch_cycles + _LINE_TO_ANOTHER_CORE * strays
    return fmean(load.cycles for load in loads) >= overhead


class _Load(NamedTuple):
    work: int
    cycles: float
    scattered_writes: int
    """Those that each take a cache line away from the core that has it."""


def _load_of(region: Region, machine: Machine) -> _Load:
    survey, lanes = region.survey, lanes_for(region, machine)
    writes = (s for s in region.sites if s.writes and survey.stride(s, s.statement.inames[-1]) > 8)
    return _Load(
        region.work,
        serial_cycles(survey, positions(region.root), region.depth, lanes),
        sum(survey.instances(site.position, region.depth) for site in writes),
    )


@lru_cache(maxsize=4)
def _loads_in(survey: Survey, step: NestLoop, machine: Machine) -> list[_Load]:
    regions = (region for region in survey.regions(step) if region.root in step.body)
    return [_load_of(region, machine) for region in regions]


def vectors_pay(region: Region, iname: str, lanes: int) -> bool:
    """Whether arithmetic outweighs the gathers that vectors along a loop of the band would need."""
    survey, scalar, vector = region.survey, 0.0, 0.0
    for position in positions(region.root):
        work, repeats = work_of(survey, position, iname, lanes), survey.instances(position)
        scalar, vector = scalar + repeats * work.scalar, vector + repeats * work.vector
    return survey.extents[iname] >= lanes and 2 * vector < scalar


def best_width(survey: Survey, loop: NestLoop, lanes: int, widths: Iterable[int]) -> int:
    """How many partial results make a reduction's loop fastest. With 1 it stays as it is.

    Partial results have to be started and combined, and what is left at the end runs alone.
    """
    iname, statements = loop.loop.iname, survey.knl.statements
    depth = statements[loop.first].inames.index(iname)
    trips = survey.trips(loop.first)[depth]
    scalar = vector = 0.0
    for position in positions(loop):
        work, repeats = (
            work_of(survey, position, iname, lanes),
            survey.instances(position, depth + 1),
        )
        scalar, vector = scalar + repeats * work.scalar, vector + repeats * work.vector
    totals = [statements[at].target.array for at in positions(loop) if statements[at].update]
    is_exact = all(kind(survey.dtypes.get(name, "float32")) in "biu" for name in totals)
    latency = 1 if is_exact else _FLOAT_LATENCY
    if not is_exact and {statements[at].update for at in positions(loop)} & {"minimum", "maximum"}:
        latency = _EXTREMUM_LATENCY
    is_fixed = survey.fixed_length(iname) == trips

    def cycles(width: int) -> float:
        alone = max(scalar, latency)
        if width == 1:
            return trips * alone
        left = trips % width if is_fixed or trips < width else width / 2
        combining = len(totals) * (width / lanes + min(width, lanes)) * latency
        return (trips - left) * max(vector, latency / width) + left * alone + combining

    return min((1, *widths), key=cycles)
