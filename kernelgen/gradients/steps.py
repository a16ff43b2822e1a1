"""A kernel as a row of whole-array steps, none of which overwrites anything.

Each statement gets its own loops and writes a new *version* of its array, and temporaries get an
axis for each loop that owns their values. The gradient can then read any value at any time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from kernelgen.analysis.accesses import Site
from kernelgen.analysis.coverage import unwritten
from kernelgen.analysis.polyhedra import feasible
from kernelgen.analysis.ranges import Span, in_terms_of, span
from kernelgen.check.pairs import conflicts, dependences
from kernelgen.check.schedule import Schedule
from kernelgen.errors import TransformError
from kernelgen.frontend.flatten import as_accumulation
from kernelgen.ir.affine import Affine, affine, substitution, tidy, variable
from kernelgen.ir.expr import Access, Expr, Op, Var, rewriter
from kernelgen.ir.kernel import Kernel, Namer
from kernelgen.ir.nest import Nest
from kernelgen.ir.source import Line
from kernelgen.ir.statement import Statement, rewrite_statements
from kernelgen.ir.unfold import identity_update

_LARGEST_INLINED = 48


def refusal(cause: str, line: Line, cure: str = "") -> TransformError:
    return TransformError(
        f"grad cannot differentiate {cause}.\n{line}" + f"\n  {cure}" * bool(cure)
    )


@dataclass(frozen=True)
class Step:
    """`statement` writes the array that its target names; the other cells are `previous`'s."""

    statement: Statement
    shape: tuple[Affine, ...]
    dtype: str | None
    previous: str | None
    around: Statement | None = None
    """For a reduction: the statement that starts it, which has its outer loops."""
    original: str = ""
    """The kernel's own name for the array."""


def steps_of(knl: Kernel, namer: Namer) -> tuple[list[Step], dict[str, str]]:
    """The steps of a plain kernel without rules, and the last version of each variable."""
    for statement in (s for s in knl.statements if any(loop.flag for loop in s.loops)):
        raise refusal("a `while` loop", statement.line)
    knl = knl.with_statements(map(as_accumulation, knl.statements))
    schedule = Schedule(knl, Nest(knl.statements, {}), {})
    _check_forward_flow(schedule)
    latest = {arg.name: arg.name for arg in knl.args if _comes_in(knl, schedule.sites[arg.name])}
    inlined: dict[str, Statement] = {}
    owners: dict[str, list[Span]] = {}
    starts: dict[str, Statement] = {}
    steps = []

    def in_versions(node: Expr) -> Expr:
        if not isinstance(node, Access):
            return node
        if writer := inlined.get(node.array):
            cells = zip(writer.target.index, node.index, strict=True)
            return substitution({str(own): given for own, given in cells})(writer.value)
        return Access(
            latest.get(node.array, node.array), _expanded(node, owners.get(node.array, []))
        )

    for old in knl.statements:
        declared, sites = knl.named[name := old.target.array], schedule.sites[old.target.array]
        (new,) = rewrite_statements(
            [replace(old, target=Access(""))], rewrite := rewriter(in_versions)
        )
        target = old.target.rebuild(tuple(map(rewrite, old.target.children)))
        if identity_update(old.value):
            starts[name] = new
        elif declared.role == "control" or (declared.kind == "temporary" and _is_cheap(new, sites)):
            casts = declared.dtype and declared.role != "control"
            value = Op("cast", (new.value,), declared.dtype) if casts else new.value
            inlined[name] = replace(new, target=target, value=value)
        else:
            writers = [site.statement for site in sites if site.writes]
            spans = owners[name] = [loop_span(knl, writers, str(part)) for part in target.key]
            previous, latest[name] = latest.get(name), namer.name(name)
            new = replace(new, target=Access(latest[name], _expanded(target, spans)))
            shape = (*(each.length for each in spans), *declared.shape)
            steps.append(Step(new, shape, declared.dtype, previous, starts.get(name), name))
    return steps, latest


def _expanded(access: Access, spans: Sequence[Span]) -> tuple[Expr, ...]:
    owners = (affine(part) - own.start for part, own in zip(access.key, spans, strict=True))
    return (*(form.expr for form in owners), *map(tidy, access.index))


def loop_span(knl: Kernel, writers: Sequence[Statement], iname: str) -> Span:
    """A stretch that holds the loop's values, to make an axis of."""
    uses = [(knl.facts + writer.domain, variable(iname)) for writer in writers]
    if (found := span(uses, in_terms_of(knl.sizes), knl.sizes)) is None:
        cause = "a value that has to be kept for each iteration of a loop whose bounds are data"
        raise refusal(cause, writers[0].line, f"Give '{iname}' a bound in the sizes too.")
    return found


def _comes_in(knl: Kernel, sites: Sequence[Site]) -> bool:
    """Whether what an argument holds before the call can matter."""
    writes = [site for site in sites if site.writes]
    return not writes or any(s.reads and unwritten(knl, s, writes) is not None for s in sites)


def _is_cheap(writer: Statement, sites: Sequence[Site]) -> bool:
    """Whether a temporary is better computed where it is read than stored."""
    write, *reads = sites
    cell = write.access.children
    return (
        write.writes
        and not write.reads
        and all(not s.writes and len(s.statement.inames) <= len(writer.inames) for s in reads)
        and set(cell) == set(map(Var, writer.inames))
        and len(cell) == len(writer.inames)
        and all(subscript.is_index for site in reads for subscript in site.access.index)
        and writer.value.size <= _LARGEST_INLINED
    )


def _check_forward_flow(schedule: Schedule) -> None:
    """That each statement may run all its iterations before the next one starts."""
    knl = schedule.knl
    by_name: Mapping[str, list[Site]] = schedule.sites
    for name in (name for name in knl.written if knl.named[name].role == "user"):
        for first, second in product(by_name[name], repeat=2):
            is_later = first.position > second.position and (first.writes or second.writes)
            adds = all(s.writes and s.statement.update == "add" for s in (first, second))
            if adds or not (is_later or (first.position == second.position and first.writes)):
                continue
            pairs = conflicts(
                schedule, first, second, list(zip(first.key, second.key, strict=True))
            )
            if any(feasible(each.constraints) for each in dependences(schedule, pairs)):
                raise refusal(
                    f"a recurrence: iterations may share elements of '{knl.named[name].label}'",
                    (first if first.writes else second).statement.line,
                    "Write it as a reduction, or differentiate one step and repeat that.",
                )
