"""Whether writes cover a read: whether something has surely been stored where it looks."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from kernelgen.analysis.accesses import Site, earlier, matched_digits, moved, primer
from kernelgen.analysis.polyhedra import Cases, Point, cases, find_uncovered, opaque_atoms, product
from kernelgen.ir.affine import Affine, Constraints, affine, all_equal, within_shape
from kernelgen.ir.expr import Access, Expr, Op, Var, is_op, rewriter, walk
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.statement import Statement, Time
from kernelgen.ir.variable import Control


def plainly_covers(write: Site, read: Site) -> bool:
    """Whether the write covers the read in the same iteration, as the text alone shows."""
    first, second = write.statement, read.statement
    return (
        write.access is read.access
        and not any(subscript.arrays for subscript in write.access.index)
        and set(first.inames) <= set(second.inames)
        and write.conditions == read.conditions[: len(write.conditions)]
        and (first.domain == second.domain or set(first.domain) <= set(second.domain))
    )


def runs_first(first: Time, second: Time) -> bool:
    """Whether `first` comes before `second` in one iteration of the loops that they share."""
    for left, right in zip(first, second, strict=False):
        if left != right:
            return isinstance(left, int) and isinstance(right, int) and left < right
    return False


def find_unwritten(
    knl: Kernel,
    read: Site,
    writes: Iterable[Site],
    same: Collection[str] = (),
    ordered: bool = True,
) -> Point | None:
    """An instance of `read` that none of `writes` is sure to cover, if there is one.

    Only writes that agree with the read on the inames in `same` count, and, if `ordered`, only
    those that the source runs earlier.
    """
    writes = [write for write in writes if not write.reads]
    for write in writes:
        if plainly_covers(write, read) and (not ordered or runs_first(write.time, read.time)):
            return None
    shape = knl.named[read.access.array].shape
    # A subscript that is out of range is an error of its own.
    in_range = within_shape(read.index, shape)
    context = (*knl.facts, *read.statement.domain, *in_range)
    covers = [c for w in writes for c in _covers(knl, w, read, frozenset(same), ordered, context)]
    order = [Var(name) for name in (*sorted(knl.sizes), *read.statement.inames)]
    for piece in cases(read.conditions, flag_cases):
        if (point := find_uncovered(context + piece, covers, _is_primed, order)) is not None:
            return point
    return None


def is_read_first(knl: Kernel, sites: Sequence[Site]) -> bool:
    """Whether a read may find what an argument held before the call, or nothing writes it."""
    writes = [site for site in sites if site.writes]
    return not writes or any(s.reads and find_unwritten(knl, s, writes) is not None for s in sites)


def is_overwritten(knl: Kernel, name: str, sites: Sequence[Site]) -> bool:
    """Whether no element of the argument `name` keeps or uses the value that it came with."""
    axes = [f"%axis{axis}" for axis in range(len(knl.named[name].shape))]
    anywhere = Access(name, tuple(map(Var, axes)))
    reader = Site(0, Statement("", anywhere, anywhere, sites[0].statement.line), anywhere, ())
    if len(sites) > 16:
        return False
    reads = [site for site in sites if site.reads]
    if reads and not all(site.statement.serves is None for site in sites):
        return False
    if any(find_unwritten(knl, read, sites) is not None for read in reads):
        return False
    return find_unwritten(knl, reader, sites, ordered=False) is None


def _is_primed(atom: Expr) -> bool:
    return any(name.endswith("'") for name in atom.names)


def flag_cases(condition: Expr) -> Cases:
    """A test of data as an unknown that is positive when it holds."""
    if is_op(condition, "not"):
        return [(-Affine({Op("truth", condition.args): 1}),)]
    return [(Affine({Op("truth", (condition,)): 1}) - 1,)]


def _covers(
    knl: Kernel, write: Site, read: Site, same: frozenset[str], ordered: bool, context: Constraints
) -> Iterator[Constraints]:
    """Systems over a read and a primed write, whose points are reads that the write covers."""
    prime = primer(frozenset(write.statement.inames) - same)
    controls = _controls_seen_by(knl, read, write)
    if controls is None or any(form.reads_data for form in write.index):
        return
    as_reader = rewriter(
        lambda node: controls.get(node.array[:-1], node) if isinstance(node, Access) else node
    )
    matched = list(zip(write.key, read.key, strict=True))
    for stored, other in zip(write.index, read.index, strict=True):
        matched += matched_digits((stored, write.statement.domain), (other, context), knl.sizes)
    for access in _data_in(write):
        keys = map(affine, access.key), map(affine, controls[access.array].key)
        matched += zip(*keys, strict=True)
    common = all_equal((prime(stored), other) for stored, other in matched)
    before: Cases = earlier(moved(write.time, prime), read.time) if ordered else [()]
    for piece in cases(write.conditions, flag_cases):
        domain = tuple(prime(c).rewritten(as_reader) for c in write.statement.domain + piece)
        for system in product([domain + common], before):
            # An opaque atom of the write's own could pose as any value, and cover everything.
            if not any(map(_is_primed, opaque_atoms(system))):
                yield system


def _data_in(site: Site) -> list[Access]:
    atoms = (atom for constraint in site.statement.domain for atom in constraint.terms)
    parts = (part for part in (*atoms, *site.conditions) if part.arrays)
    return [node for node in walk(*parts) if isinstance(node, Access)]


def _controls_seen_by(knl: Kernel, read: Site, write: Site) -> dict[str, Access] | None:
    """The bounds and conditions of the write as the read would name them; None if it cannot."""
    controls = {access.array: access for access in _data_in(read)}
    visible = knl.sizes | set(read.statement.inames)
    for access in _data_in(write):
        if not isinstance(knl.named[access.array], Control):
            return None
        if not controls.setdefault(access.array, access).names <= visible:
            return None
    return controls
