"""Where statements touch memory, and how to speak of two instances at once."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import inf

from kernelgen.analysis.polyhedra import Cases, cases, opaque_atoms, product
from kernelgen.analysis.ranges import box, connected, implies, in_terms_of, interval
from kernelgen.ir.affine import (
    Affine,
    Constraints,
    affine,
    all_equal,
    equal,
    factors,
    monomial,
    within,
)
from kernelgen.ir.cached import cached
from kernelgen.ir.expr import Access, Const, Expr, Op, Rule, Var, is_op, lazy_children, rewriter
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.primitives.effects import is_fetch
from kernelgen.ir.statement import Coordinate, Statement, Time
from kernelgen.ir.unfold import with_rules_expanded

_cases = lru_cache(maxsize=1 << 12)(cases)


@dataclass(frozen=True, eq=False)
class Site:
    """One access in one statement. The target of an update both reads and writes."""

    position: int
    statement: Statement
    access: Access
    conditions: tuple[Expr, ...]
    """Those under which it is evaluated, beyond the statement's domain."""
    writes: bool = False
    reads: bool = True
    index: tuple[Affine, ...] = ()
    """By default, the forms of the access's subscripts."""

    def __post_init__(self) -> None:
        if not self.index:
            object.__setattr__(self, "index", tuple(map(subscript_form, self.access.index)))

    @cached
    def key(self) -> tuple[Affine, ...]:
        return tuple(map(affine, self.access.key))

    @cached
    def instances(self) -> Cases:
        """The points at which it may happen."""
        return [self.statement.domain + piece for piece in _cases(self.conditions)]

    @cached
    def time(self) -> Time:
        """Within an instance, reads come before the write."""
        return (*self.statement.time, int(self.writes))


@lru_cache(maxsize=1 << 12)
def is_opaque(form: Affine, domain: Constraints, sizes: frozenset[str]) -> bool:
    """Whether data, or arithmetic that is not affine, has a say in the values of `form`."""
    return any(opaque_atoms([form, *connected(domain, form, in_terms_of(sizes))]))


@lru_cache(maxsize=1 << 14)
def subscript_form(subscript: Expr) -> Affine:
    """Arithmetic on data may wrap, so such a subscript is a single unknown."""
    return affine(subscript) if subscript.is_index else Affine({Op("data", (subscript,)): 1})


Occurrence = tuple[Access | Rule, tuple[Expr, ...]]
"""An access or a use of a rule, with the conditions that it is evaluated under."""


@lru_cache(maxsize=1 << 16)
def occurrences(expr: Expr, under: tuple[Expr, ...] = ()) -> tuple[Occurrence, ...]:
    """Inner ones come first."""
    if expr.is_index or is_fetch(expr):
        return ()
    parts = [(arg, ()) for arg in expr.args] if isinstance(expr, Rule) else lazy_children(expr)
    inner: list[Occurrence] = []
    for child, more in parts:
        inner += occurrences(child, under + more)
    if isinstance(expr, Access | Rule):
        inner.append((expr, under))
    return tuple(dict.fromkeys(inner))


def uses_in(statement: Statement) -> list[Occurrence]:
    """All that the statement evaluates, apart from its target."""
    conditions = statement.conditions
    uses: list[Occurrence] = []
    for atom in data_bounds(statement.domain):
        uses += occurrences(atom, conditions)
    for position, condition in enumerate(conditions):
        uses += occurrences(condition, conditions[:position])
    for expr in (*statement.target.index, statement.value):
        uses += occurrences(expr, conditions)
    return uses


def data_bounds(domain: Constraints) -> list[Expr]:
    return [atom for constraint in domain for atom in constraint.terms if atom.arrays]


def sites_by_array(statements: Sequence[Statement]) -> dict[str, list[Site]]:
    """The sites of each variable, in the statements' order. Rules must have been expanded."""
    sites: dict[str, list[Site]] = defaultdict(list)
    for position, statement in enumerate(statements):
        for access, conditions in dict.fromkeys(uses_in(statement)):
            assert isinstance(access, Access)
            sites[access.array].append(Site(position, statement, access, conditions))
        target, updates = statement.target, statement.update is not None
        sites[target.array].append(
            Site(position, statement, target, statement.conditions, writes=True, reads=updates)
        )
    return sites


def sites_of(knl: Kernel) -> dict[str, list[Site]]:
    """`sites_by_array`, for a kernel that may have rules."""
    return sites_by_array(with_rules_expanded(knl).statements)


@lru_cache(maxsize=256)
def primer(inames: frozenset[str], mark: str = "'") -> Callable[[Affine], Affine]:
    """Moves a form to a second instance, which has its own `inames` and reads its own data."""

    def prime(node: Expr) -> Expr:
        if isinstance(node, Var) and node.name in inames:
            return Var(node.name + mark)
        return Access(node.array + mark, node.index, node.key) if isinstance(node, Access) else node

    rewrite = rewriter(prime)
    return lru_cache(maxsize=None)(lambda form: form.rewritten(rewrite))


def forced_equal(
    matched: Iterable[tuple[Affine, Affine]], first: Constraints, second: Constraints
) -> set[str]:
    """Inames that two instances agree on whenever each `matched` pair of forms is equal.

    Like the digits of a number, `16*outer + inner` fixes both of its inames. Sharing such inames
    between the instances answers most questions about them without isl.
    """
    agreed: set[Expr] = set()
    forms = [form for form, other in matched if form == other and not form.reads_data]
    for form in (*forms, *_dividends_fixed_by(forms)):
        if len(form.terms) == 1:
            agreed.update(form.terms)
            continue
        reach: float = 0
        inames = sorted(form.terms, key=lambda atom: abs(form.terms[atom]))
        for atom in inames:
            if abs(form.terms[atom]) <= reach:
                break
            ends = [interval(Affine({atom: 1}), box(system)) for system in (first, second)]
            width = max(end[1] for end in ends) - min(end[0] for end in ends)
            reach += abs(form.terms[atom]) * max(width, 0) if width < inf else inf
        else:
            agreed.update(inames)
    return {atom.name for atom in agreed if isinstance(atom, Var)}


def _dividends_fixed_by(forms: Sequence[Affine]) -> Iterator[Affine]:
    """A quotient and the remainder by one constant fix the number that is divided."""
    atoms = [atom for form in forms if len(form.terms) == 1 for atom in form.terms]
    for atom in atoms:
        if is_op(atom, "remainder") and isinstance(atom.args[1], Const):
            dividend = affine(atom.args[0])
            quotient = dividend // affine(atom.args[1]).const
            if any(form.terms == quotient.terms for form in forms):
                yield dividend


def moved(time: Time, prime: Callable[[Affine], Affine]) -> Time:
    return tuple(s if isinstance(s, int) else Coordinate(s.iname, prime(s.value)) for s in time)


def earlier(first: Time, second: Time) -> Cases:
    """The cases in which time `first` comes before time `second`."""
    orders: Cases = []
    same: Constraints = ()
    for left, right in zip(first, second, strict=False):
        if isinstance(left, Coordinate) and isinstance(right, Coordinate):
            gap = right.value - left.value
            if gap.terms or gap.const > 0:
                orders.append((*same, gap - 1))
            if not gap.terms and gap.const:
                break
            same += equal(gap, 0)
        elif left != right:
            # A loop's subtotal is added after all its iterations.
            is_first = isinstance(right, int) and (isinstance(left, Coordinate) or left < right)
            return [*orders, same] if is_first else orders
    return orders


def split_by_size(form: Affine, size: Expr) -> tuple[Affine, Affine]:
    """Forms `row` and `column` with `form == size*row + column`."""
    row = Affine()
    for atom, factor in form.terms.items():
        if size in (parts := list(factors(atom))):
            parts.remove(size)
            row += Affine({monomial(parts): factor}) if parts else factor
    return row, form - row * Affine({size: 1})


def split_into_digits(
    form: Affine, context: Constraints, size: Expr
) -> tuple[Affine, Affine] | None:
    """`split_by_size`, where `0 <= column < size` can be proved."""
    row, column = split_by_size(form, size)
    width = Affine({size: 1})
    for carry in (0, -1, 1):
        if all(implies(context, c) for c in within(column - carry * width, 0, width)):
            return row + carry, column - carry * width
    return None


def size_factors(form: Affine, sizes: frozenset[str]) -> list[Expr]:
    """The sizes that multiply something in `form`: those that it may be delinearised by."""
    products = (factors(atom) for atom in form.terms if len(factors(atom)) > 1)
    return list(
        dict.fromkeys(f for parts in products for f in parts if f.is_index and f.names <= sizes)
    )


def matched_digits(
    first: tuple[Affine, Constraints], second: tuple[Affine, Constraints], sizes: frozenset[str]
) -> list[tuple[Affine, Affine]]:
    """Pairs of forms that are all equal when two subscripts are: `i*n + j` gives i and j."""
    for size in dict.fromkeys(size_factors(first[0], sizes) + size_factors(second[0], sizes)):
        left, right = split_into_digits(*first, size), split_into_digits(*second, size)
        if left and right:
            parts = zip(left, right, strict=True)
            return [
                m for a, b in parts for m in matched_digits((a, first[1]), (b, second[1]), sizes)
            ]
    return [(first[0], second[0])]


def meetings(
    first: Site,
    second: Site,
    prime: Callable[[Affine], Affine],
    context: Constraints,
    sizes: frozenset[str],
) -> Cases:
    """The instances of `first` and of a primed `second` that touch one element of their arrays."""
    same: Constraints = ()
    for left, right in zip(first.index, second.index, strict=True):
        sides = (left, context + first.statement.domain), (right, context + second.statement.domain)
        same += all_equal((one, prime(other)) for one, other in matched_digits(*sides, sizes))
    primed = [tuple(map(prime, piece)) for piece in second.instances]
    return product([context + same], first.instances, primed)
