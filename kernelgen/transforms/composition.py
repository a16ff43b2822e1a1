"""New kernels made of old ones. The source and the schedule change together."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError
from typing import Any

from kernelgen.analysis.accesses import earlier, meetings, moved, primer, sites_of
from kernelgen.analysis.arguments import require_kernel
from kernelgen.analysis.polyhedra import cases, feasible, product
from kernelgen.errors import TransformError
from kernelgen.ir import source
from kernelgen.ir.affine import (
    Affine,
    condition_of,
    constant,
    greatest,
    loop_renamer,
    substitution,
    variable,
    within,
)
from kernelgen.ir.expr import Access, Expr, Op, access_rewriter, array_renamer
from kernelgen.ir.kernel import Kernel, Namer
from kernelgen.ir.ordering import topological_order
from kernelgen.ir.schedule import Schedule
from kernelgen.ir.statement import (
    AFTER_ALL,
    BEFORE_ALL,
    LOOP_BODY,
    Coordinate,
    Loop,
    Origin,
    Promise,
    Statement,
    rewrite_statements,
)
from kernelgen.ir.variable import (
    Accumulator,
    ArrayArgument,
    Generated,
    OpenExtent,
    Size,
    Temporary,
    UserTemporary,
    ValueArgument,
    Variable,
)
from kernelgen.transforms.layout import with_later_axes
from kernelgen.transforms.lookup import (
    Names,
    find_variables,
    loops_ever,
    new_name,
    new_variable_name,
    whole_number,
)
from kernelgen.transforms.reindex import with_loop_renamed

_ARGUMENTS = ("array", "value", "size")


def rename_argument(knl: Kernel, old_name: str, new_name: str, existing_ok: bool = False) -> Kernel:
    """Give an argument another name. With `existing_ok`, two inputs can become one.

    >>> knl = kg.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]")
    >>> print(knl)
    kernel kernel(x[n], y[n], n)
      for i in range(n):
        y[i] = 2*x[i]
    >>> print(kg.rename_argument(knl, "x", "signal"))
    kernel kernel(signal[n], y[n], n)
      for i in range(n):
        y[i] = 2*signal[i]
    """
    arguments = find_variables(knl, old_name, _ARGUMENTS, "argument")
    if len(arguments) != 1:
        raise TransformError(f"expected the name of one argument, not {old_name!r}.")
    (old,) = arguments
    if not (existing_ok and isinstance(new_name, str) and new_name in {a.name for a in knl.args}):
        return _rename_variables(knl, {old.name: new_variable_name(knl, new_name, old.name)})
    if knl.written & {old.name, new_name}:
        raise TransformError(
            f"making one array of '{old.name}' and '{new_name}' could change the result, since "
            "one is written. Pass the same array for both instead."
        )
    knl, merged = _merge_declarations(knl, knl.named[new_name], old)
    knl = _rename_variables(knl, {old.name: new_name})
    return knl.with_variables(replace(knl.named[new_name], dtype=merged.dtype, shape=merged.shape))


def _rename_variables(knl: Kernel, names: Mapping[str, str]) -> Kernel:

    def new(name: Any) -> Any:
        return names.get(name, name)

    knl = knl.rewritten(array_renamer(names)).rewritten(loop_renamer(names))

    def renamed(variables: Iterable[Variable]) -> tuple[Variable, ...]:
        return tuple({new(v.name): _with_names(v, new) for v in variables}.values())

    knl = knl.with_source(
        arguments=renamed(knl.args),
        temporaries=renamed(knl.source.temporaries),
        indices=tuple(map(new, knl.source.indices)),
    )
    cached = tuple((new(name), cells) for name, cells in knl.schedule.cached_updates)
    knl = knl.with_schedule(temporaries=renamed(knl.temporaries), cached_updates=cached)
    return knl.with_each_statement(
        lambda s: replace(s, loops=tuple(loop._replace(flag=new(loop.flag)) for loop in s.loops))
    )


def _with_names(variable: Variable, new: Callable[[Any], Any]) -> Variable:
    """The variable with new names for itself and for those that it refers to."""
    if isinstance(variable, OpenExtent):
        variable = replace(variable, axis_of=(new(variable.axis_of[0]), variable.axis_of[1]))
    if isinstance(variable, UserTemporary):
        variable = replace(variable, stands_for=new(variable.stands_for))
    if isinstance(variable, Generated):
        variable = replace(variable, typed_like=new(variable.typed_like))
    if isinstance(variable, Accumulator):
        variable = replace(variable, part_of=new(variable.part_of))
    return replace(variable, name=new(variable.name))


def _merge_declarations(knl: Kernel, first: Variable, second: Variable) -> tuple[Kernel, Variable]:
    """One declaration that serves for both, and `knl` with what that implies for its sizes."""
    for what, one, other in (
        ("kind", first.kind, second.kind),
        ("number of axes", len(first.shape), len(second.shape)),
        ("dtype", first.dtype or second.dtype, second.dtype or first.dtype),
        ("strides", first.strides or second.strides, second.strides or first.strides),
    ):
        if one != other:
            raise TransformError(f"the {what} of '{first.name}' is both {one} and {other}.")
    shape = []
    for extents in zip(first.shape, second.shape, strict=True):
        knl, extent = _common_extent(knl, *extents)
        shape.append(extent)
    if not any(feasible(knl.facts + case) for case in cases(knl.assumptions)):
        raise TransformError(f"no sizes suit both uses of '{first.name}'.")
    dtype, strides = first.dtype or second.dtype, first.strides or second.strides
    return knl, replace(first, dtype=dtype, shape=tuple(shape), strides=strides)


def _common_extent(knl: Kernel, first: Affine, second: Affine) -> tuple[Kernel, Affine]:
    if not (first - second).terms:
        return knl, greatest([first, second])
    for kept, dropped in ((first, second), (second, first)):
        if (size := knl.open_extents.get(str(dropped))) is None:
            continue
        knl = knl.rewritten(substitution({size.name: kept}))
        knl = knl.without_variables([size.name])
        if size.at_least is None:
            return knl, kept
        if other := knl.open_extents.get(str(kept)):
            least = greatest([size.at_least, other.at_least or size.at_least])
            return knl.with_variables(replace(other, at_least=least)), kept
        gap = kept - size.at_least
        needed = (condition_of([gap]),) if gap.terms or gap.const < 0 else ()
        return knl.with_assumptions(*needed), kept
    same = Op("equal", (first.expr, second.expr))
    return knl.with_assumptions(same), first


def fuse_kernels(
    kernels: Sequence[Kernel],
    suffixes: Sequence[str] | None = None,
    data_flow: Iterable[tuple[str, int, int]] | None = None,
) -> Kernel:
    """The kernel that does what these do, one after another. Arguments of one name become one.

    Neighbouring loops of one name are fused as far as that keeps the result. `suffixes` go on each
    kernel's temporaries. An entry `(array, producer, consumer)` of `data_flow` puts the kernel at
    the position `producer` before that at `consumer`. Each kernel keeps its schedule; the order and
    the persistence of blocks hold for a whole kernel, so the largest of each is taken.

    >>> scale = kg.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]", name="scale")
    >>> shift = kg.make_kernel("{[i]: 0<=i<n}", "z[i] = y[i] + 1", name="shift")
    >>> print(kg.fuse_kernels([scale, shift]))
    kernel scale_and_shift(x[n], y[n], n, z[n])
      for i in range(n):
        y[i] = 2*x[i]
        z[i] = y[i] + 1
    """
    if not isinstance(kernels, list | tuple) or not kernels:
        raise TransformError(f"fuse_kernels takes a list of kernels, not {kernels!r:.60}.")
    parts = list(map(require_kernel, kernels))
    for knl in parts:
        _refuse_restated(knl)
    suffixes = [""] * len(parts) if suffixes is None else suffixes
    if not isinstance(suffixes, list | tuple) or len(suffixes) != len(parts):
        raise TransformError(f"give a list of {len(parts)} suffixes, not {suffixes!r:.60}.")
    public = {arg.name for knl in parts for arg in knl.args if not isinstance(arg, OpenExtent)}
    loops = {iname for knl in parts for iname in loops_ever(knl)}
    if clash := public & loops:
        raise TransformError(
            f"'{min(clash)}' is a loop in one kernel and an argument of another. "
            "Rename it with rename_argument."
        )
    namer = Namer(public | loops)
    for at, (knl, suffix) in enumerate(zip(parts, suffixes, strict=True)):
        private = (v.name for v in knl.variables if isinstance(v, Temporary | OpenExtent))
        wanted = {name: new_name(knl, f"{name}{suffix}", name, knl.named) for name in private}
        parts[at] = _rename_variables(knl, {name: namer.name(wanted[name]) for name in wanted})
    fused, *rest = (parts[at] for at in _flow_order(parts, data_flow))
    for knl in rest:
        fused = _concatenate(fused, knl, namer)
    return replace(fused, name="_and_".join(dict.fromkeys(knl.name for knl in parts)))


def _refuse_restated(knl: Kernel) -> None:
    if knl.schedule.restated:
        raise TransformError("batch or join kernels before fuse_reductions, not after it.")


def _flow_order(parts: list[Kernel], data_flow: Any) -> list[int]:
    waits: dict[int, set[int]] = {at: set() for at in range(len(parts))}
    try:
        for name, producer, consumer in data_flow or ():
            if name not in parts[producer].outputs:
                raise TransformError(f"the kernel at position {producer} does not write '{name}'.")
            waits[consumer].add(producer % len(parts))
    except (TypeError, ValueError, LookupError):
        raise TransformError(
            f"data_flow holds entries like ('y', 0, 1), not {data_flow!r:.60}."
        ) from None
    try:
        return topological_order(list(waits), waits)
    except CycleError:
        raise TransformError("the data_flow goes round in a circle.") from None


def _loop_options(knl: Kernel, iname: str) -> tuple[str | None, tuple[int, int] | None]:
    return knl.tags.get(iname), dict(knl.schedule.slabs).get(iname)


def _concatenate(first: Kernel, second: Kernel, namer: Namer) -> Kernel:
    for iname in second.inames:
        if iname in first.inames and _loop_options(first, iname) != _loop_options(second, iname):
            second = with_loop_renamed(second, iname, namer.name(iname))
    ids = Namer(s.id for s in first.statements)
    new_ids = {id: ids.name(id) for id in dict.fromkeys(s.id for s in second.statements)}
    delay = source.length(first.source.body)
    copies = first.namer().copy()
    promises = max((p.number for s in first.statements for p in s.promises), default=0)

    def later(s: Statement) -> Statement:
        start = s.time[0]
        assert isinstance(start, int)
        return replace(
            s,
            id=new_ids.get(s.id, s.id),
            loops=tuple(loop._replace(copy=loop.copy + copies) for loop in s.loops),
            time=s.time if start in (BEFORE_ALL, AFTER_ALL) else (start + delay, *s.time[1:]),
            promises=tuple(Promise(p.number + promises, p.loops) for p in s.promises),
        )

    second = second.with_each_statement(later)
    both = source.Source(
        first.source.body + second.source.body,
        (*first.args, *(arg for arg in second.args if arg.name not in first.named)),
        first.source.temporaries + second.source.temporaries,
        tuple(dict.fromkeys(first.assumptions + second.assumptions)),
        first.source.indices + second.source.indices,
    )
    early, late = first.schedule, second.schedule
    schedule = Schedule(
        statements=early.statements + late.statements,
        temporaries=early.temporaries + late.temporaries,
        slabs=tuple(dict(late.slabs + early.slabs).items()),
        block_rows=max(early.block_rows, late.block_rows),
        resident_blocks=max(early.resident_blocks, late.resident_blocks),
        cached_updates=tuple(dict(late.cached_updates + early.cached_updates).items()),
        special_sizes=tuple(dict(late.special_sizes + early.special_sizes).items()),
        rewrites=early.rewrites + late.rewrites,
    )
    knl = Kernel(first.name, both, schedule).with_tags({**second.tags, **first.tags})
    for arg in second.args:
        if arg.name in first.named:
            knl, merged = _merge_declarations(knl, knl.named[arg.name], arg)
            knl = knl.with_variables(merged)
    return _fuse_at_seam(knl, len(first.statements))


def _fuse_at_seam(knl: Kernel, seam: int) -> Kernel:
    """Share as many as can be shared of the loops before and after the position `seam`."""
    if not 0 < seam < len(knl.statements):
        return knl
    before, after = (s.loops for s in knl.statements[seam - 1 : seam + 1])
    for depth in range(min(len(before), len(after)), 0, -1):
        inames = [loop.iname for loop in before[:depth] if not loop.flag]
        if inames != [loop.iname for loop in after[:depth] if not loop.flag] or len(inames) < depth:
            continue
        early = [s for s in knl.statements[:seam] if s.loops[:depth] == before[:depth]]
        late = [s for s in knl.statements[seam:] if s.loops[:depth] == after[:depth]]
        if not _overtakes(knl.with_statements(late), knl.with_statements(early), inames):
            return knl.with_statements(
                replace(s, loops=before[:depth] + s.loops[depth:]) if s in late else s
                for s in knl.statements
            )
    return knl


def _overtakes(late: Kernel, early: Kernel, inames: list[str]) -> bool:
    """Whether in shared loops `late` could touch an element before `early` is done with it."""
    firsts, seconds = sites_of(early), sites_of(late)
    time = tuple(Coordinate(iname, variable(iname)) for iname in inames)
    for name in firsts.keys() & seconds.keys():
        for first, second in ((a, b) for a in firsts[name] for b in seconds[name]):
            if first.writes or second.writes:
                prime = primer(frozenset(second.statement.inames))
                pairs = meetings(first, second, prime, early.facts, early.sizes)
                if any(map(feasible, product(pairs, earlier(moved(time, prime), time)))):
                    return True
    return False


def to_batched(
    knl: Kernel,
    nbatches: int | str,
    batch_varying_args: Names,
    batch_iname_prefix: str = "ibatch",
    sequential: bool = False,
) -> Kernel:
    """Run the kernel `nbatches` times, a number or a size, in a new outermost loop.

    The `batch_varying_args` get a new first axis. So do global temporaries, unless the loop is to
    stay `sequential`.

    >>> knl = kg.make_kernel("{[i]: 0<=i<n}", "y[i] = w[i]*x[i]")
    >>> print(knl)
    kernel kernel(w[n], x[n], y[n], n)
      for i in range(n):
        y[i] = w[i]*x[i]
    >>> print(kg.to_batched(knl, "count", "x,y"))
    kernel kernel(w[n], x[count, n], y[count, n], n, count)
      for ibatch in range(count):
        for i in range(n):
          y[ibatch, i] = w[i]*x[ibatch, i]
    """
    varying = find_variables(
        knl, batch_varying_args, ("array", "value"), "array or scalar argument"
    )
    _refuse_restated(knl)
    shared = [t for t in knl.temporaries if t.space == "global" and not sequential]
    if not isinstance(nbatches, str):
        count = constant(whole_number(nbatches, "nbatches", least=0))
    elif nbatches in knl.sizes:
        count = variable(nbatches)
    else:
        count = variable(size := new_variable_name(knl, nbatches, ""))
        knl = knl.with_variables(Size(size))
    stem = new_name(knl, batch_iname_prefix, "ibatch", knl.namer().taken)
    iname = Namer({*knl.named, *loops_ever(knl)}).name(stem)
    batch, names = variable(iname), {v.name for v in varying}

    def indexed(access: Access, index: tuple[Expr, ...]) -> Access:
        return Access(access.array, (batch.expr, *index), access.key)

    def keyed(access: Access, index: tuple[Expr, ...]) -> Access:
        leading = (batch.expr,) if knl.named[access.array] in shared else ()
        return Access(access.array, leading + index, (batch.expr, *access.key))

    knl = knl.rewritten(access_rewriter(names, indexed))
    with_keys = access_rewriter({temporary.name for temporary in knl.temporaries}, keyed)
    loop, domain = Loop(iname, knl.namer().copy()), within(batch, 0, count)
    line = source.Line(0, f"for {iname}")

    def in_batch(statement: Statement) -> Statement:
        (s,) = rewrite_statements([statement], with_keys)
        return replace(
            s,
            loops=(loop, *s.loops),
            domain=domain + s.domain,
            time=(0, LOOP_BODY, Coordinate(iname, batch), *s.time),
            promises=tuple(Promise(p.number, (batch, *p.loops)) for p in s.promises),
            origin=s.origin and Origin(s.origin.number, (batch, *s.origin.values)),
        )

    open_extents = [size for name in names for size in with_later_axes(knl, name, 0)]
    knl = knl.with_source(body=(source.For(iname, condition_of(domain), knl.source.body, line),))
    batched = (_with_batch_axis(v, count) for v in varying + shared)
    return knl.with_each_statement(in_batch).with_variables(*batched, *open_extents)


def _with_batch_axis(old: Variable, count: Affine) -> Variable:
    new = old.with_leading_axes((count,))
    if old.strides:
        reach = greatest(step * extent for step, extent in zip(old.strides, old.shape, strict=True))
        new = replace(new, strides=(reach, *old.strides))
    return ArrayArgument(new.name, new.dtype, new.shape) if isinstance(old, ValueArgument) else new
