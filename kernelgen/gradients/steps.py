"""A kernel as a row of whole-array steps, none of which overwrites anything.

Each statement gets its own loops and writes a new *version* of its array, and temporaries get an
axis for each loop that owns their values. The gradient can then read any value at any time.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from kernelgen.analysis.accesses import Site
from kernelgen.analysis.coverage import is_read_first
from kernelgen.analysis.ranges import Span, in_terms_of, span
from kernelgen.analysis.storage_types import as_stored
from kernelgen.check.placement import Placement
from kernelgen.errors import TransformError
from kernelgen.frontend.flatten import as_accumulation
from kernelgen.gradients.recurrences import has_recurrence
from kernelgen.ir.affine import Affine, affine, substitution, tidy, variable
from kernelgen.ir.dtypes import WEAK, is_narrow
from kernelgen.ir.expr import Access, Expr, Var, rewriter
from kernelgen.ir.kernel import Kernel, Namer
from kernelgen.ir.nest import Nest
from kernelgen.ir.source import Line
from kernelgen.ir.statement import Statement, Write, rewrite_statements
from kernelgen.ir.unfold import identity_update, is_exact
from kernelgen.ir.variable import ArrayArgument, Control, Generated, Temporary, Variable

_LARGEST_INLINED = 48


class NeedsState(Exception):
    """The kernel is no row of such steps."""


def refusal(cause: str, line: Line) -> TransformError:
    return TransformError(f"grad cannot differentiate {cause}.\n{line}")


@dataclass(frozen=True)
class Step:
    """`statement` writes the array that its target names; the other cells are `previous`'s."""

    statement: Statement
    shape: tuple[Affine, ...]
    dtype: str | None = None
    previous: str | None = None
    start: Statement | None = None
    """For a reduction: the statement that starts it, which has its outer loops."""
    variable: str = ""
    """The one that it is a version of."""
    is_argument: bool = False
    """Whether it is a version of an argument, which rounds what is stored in it."""

    @property
    def name(self) -> str:
        return self.statement.target.array


def split_into_steps(
    knl: Kernel, dtypes: Mapping[str, str], inputs: Collection[str], namer: Namer
) -> tuple[list[Step], dict[str, str]]:
    """The steps of a plain kernel without rules, and the last version of each variable."""
    knl = knl.with_statements(map(as_accumulation, knl.statements))
    placement = Placement(knl, Nest(knl.statements, {}), {})
    if _has_state(placement):
        raise NeedsState
    splitter = _Splitter(knl, placement.sites, dtypes, namer)
    splitter.latest |= {name: name for name in inputs}
    for statement in knl.statements:
        splitter.add(statement)
    return splitter.steps, splitter.latest


def _has_state(placement: Placement) -> bool:
    knl = placement.knl
    arrays = (array.name for array in knl.variables if not isinstance(array, Generated))
    has_while = any(loop.flag for statement in knl.statements for loop in statement.loops)
    return has_while or any(has_recurrence(placement, array) for array in arrays)


class _Splitter:
    def __init__(
        self, knl: Kernel, sites: Mapping[str, list[Site]], dtypes: Mapping[str, str], namer: Namer
    ) -> None:
        self.knl, self.sites, self.dtypes, self.namer = knl, sites, dtypes, namer
        self.steps: list[Step] = []
        self.latest = {a.name: a.name for a in knl.args if is_read_first(knl, sites[a.name])}
        self.write_counts = Counter(knl.named[s.target.array].label for s in knl.statements)
        self.inlined: dict[str, Statement] = {}
        self.starts: dict[str, Statement] = {}
        self.owner_spans: dict[str, dict[int, Span]] = {}
        """The axes that a temporary gets for the loops that own its values, by their depths."""

    def add(self, original: Statement) -> None:
        declared = self.knl.named[name := original.target.array]
        rewrite = rewriter(self._read_latest)
        (statement,) = rewrite_statements([replace(original, target=Access(""))], rewrite)
        target = original.target.rebuild(tuple(map(rewrite, original.target.children)))
        if identity_update(original.value):
            self.starts[name] = statement
        elif isinstance(declared, Control):
            self.inlined[name] = replace(statement, target=target)
        elif isinstance(declared, Temporary) and _is_cheap(statement, self.sites[name]):
            value = as_stored(statement.value, self._version_dtype(declared))
            self.inlined[name] = replace(statement, target=target, value=value)
        else:
            self._add_version(declared, replace(statement, target=target))

    def _add_version(self, declared: Variable, statement: Statement) -> None:
        name, target = declared.name, statement.target
        if name not in self.owner_spans:
            writers = [site.statement for site in self.sites[name] if site.writes]
            self.owner_spans[name] = {
                depth: loop_span(self.knl, writers, str(iname))
                for depth, iname in enumerate(target.key)
                if not _has_own_cells(self.sites[name], depth)
            }
        start = self.starts.get(name)
        if start and statement.update in ("minimum", "maximum") and not is_exact(statement.value):
            statement = self._store_terms(statement)
        previous, self.latest[name] = self.latest.get(name), self.namer.name(name)
        step = Step(
            replace(statement, target=self._in_latest_version(target)),
            (*(owner.length for owner in self.owner_spans[name].values()), *declared.shape),
            self._version_dtype(declared),
            previous,
            start,
            variable=name,
            is_argument=isinstance(declared, ArrayArgument),
        )
        self.steps.append(step)

    def _version_dtype(self, declared: Variable) -> str | None:
        """The dtype that storing converts to. None if the value's own will do."""
        dtype = self.dtypes.get(declared.name)
        if declared.dtype or isinstance(declared, ArrayArgument):
            return declared.dtype or dtype
        if not dtype or dtype in WEAK or is_narrow(dtype) or isinstance(declared, Generated):
            return None
        return dtype if self.write_counts[declared.label] > 1 else None

    def _store_terms(self, update: Statement) -> Statement:
        """A term that is computed twice may differ in its last bit, and then equal no maximum."""
        spans = {iname: loop_span(self.knl, [update], iname) for iname in update.inames}
        cell = tuple((variable(iname) - spans[iname].start).expr for iname in spans)
        terms = Access(self.namer.name(f"{update.target.array}_terms"), cell)
        shape = tuple(loop.length for loop in spans.values())
        self.steps.append(Step(replace(update, target=terms, effect=Write()), shape))
        return replace(update, value=terms)

    def _read_latest(self, node: Expr) -> Expr:
        if not isinstance(node, Access):
            return node
        if writer := self.inlined.get(node.array):
            cells = zip(writer.target.index, node.index, strict=True)
            return substitution({str(iname): given for iname, given in cells})(writer.value)
        return self._in_latest_version(node)

    def _in_latest_version(self, access: Access) -> Access:
        owners = self.owner_spans.get(access.array, {}).items()
        leading = ((affine(access.key[depth]) - owner.start).expr for depth, owner in owners)
        name = self.latest.get(access.array, access.array)
        return Access(name, (*leading, *map(tidy, access.index)))


def _has_own_cells(sites: Sequence[Site], depth: int) -> bool:
    """Whether a subscript tells apart the iterations of one of the loops that own a temporary."""
    axes = zip(*(site.index for site in sites), strict=True)
    owner = [site.key[depth] for site in sites]
    return any(list(subscripts) == owner for subscripts in axes)


def loop_span(knl: Kernel, writers: Sequence[Statement], iname: str) -> Span:
    """A stretch that holds the loop's values, to make an axis of."""
    domains = dict.fromkeys(writer.domain for writer in writers)
    uses = [(knl.facts + domain, variable(iname)) for domain in domains]
    if (stretch := span(uses, in_terms_of(knl.sizes), knl.sizes)) is None:
        raise NeedsState
    return stretch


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
