"""Computing a reduction, or a part of one, ahead of the loops that use it."""

from collections.abc import Sequence
from dataclasses import replace

from kernelgen.errors import TransformError
from kernelgen.ir.affine import loop_renamer, variable
from kernelgen.ir.expr import Access, Var, replacer
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.reducers import is_ordered
from kernelgen.ir.statement import WRITE, Loop, Statement, rewrite_statements
from kernelgen.ir.variable import Accumulator
from kernelgen.transforms.lookup import Names, find_inames, new_name
from kernelgen.transforms.loops import static_span
from kernelgen.transforms.reductions import loops_reduced_by, split_off_partial_result


def hoist_reduction(knl: Kernel, inames: Names, out_of: Names, suffix: str = "_ahead") -> Kernel:
    """Reduce over `inames` in a nest of its own, ahead of the loops `out_of`, into an array.

    That nest has copies of those loops, and of the reduction's, with `suffix` after their names.
    So it can be scheduled apart: as the pieces of a deep product, or as the large update of a
    blocked solve. Of several reductions over `inames`, the first is taken.

    >>> knl = kg.make_kernel("{[i,k]: 0<=i<4 and 0<=k<8}", "y[i] = sum(k, a[i,k])")
    >>> print(kg.hoist_reduction(knl, "k", "i"))
    kernel kernel(a[4, 8], y[4])
      temporary sum_k_part[4]
      for i_ahead in range(4):
        sum_k_part_part = 0
        for k_ahead in range(8):
          sum_k_part_part += a[i_ahead, k_ahead]
        sum_k_part[i_ahead] = sum_k_part_part
      for i in range(4):
        sum_k = 0
        sum_k += sum_k_part[i]
        y[i] = sum_k
    """
    knl, named = find_inames(knl, inames)
    knl, left = find_inames(knl, out_of)
    if not isinstance(suffix, str):
        raise TransformError(f"the suffix must be text, not {suffix!r:.60}.")
    position = _first_update(knl, named)
    update = knl.statements[position]
    kept = [iname for iname in update.inames if iname not in named]
    if not left or not set(left) <= set(kept):
        raise TransformError(f"`out_of` must name loops around this reduction.\n{update.line}")
    depth = min(map(update.inames.index, left))
    copied = [iname for iname in update.inames[depth:] if iname not in named]
    if len(copied) + len(named) + depth != len(update.inames):
        raise TransformError(f"{', '.join(named)} must lie inside {', '.join(left)}.")
    knl, position = split_off_partial_result(knl, position, kept)
    stored = knl.statements[position].value
    assert isinstance(stored, Access)
    position = next(at for at, s in enumerate(knl.statements) if s.update and s.target is stored)
    knl, position = split_off_partial_result(knl, position, kept)
    store, running = knl.statements[position], knl.statements[position].value
    # The sums in its terms go with it.
    inner = [name for name in update.value.arrays if isinstance(knl.named[name], Accumulator)]
    inner = [name for name in inner if {*named} <= {*knl.writers_of(name)[0].inames}]
    nest = [s for s in knl.statements if s.target is running or s.target.array in inner]
    rest = [s for s in knl.statements if s not in nest and s.target is not stored]
    nest.append(replace(store, effect=WRITE))
    start = [s.loops[: depth + 1] for s in rest].index(update.loops[: depth + 1])
    # The pieces of the reduction are the slowest axes.
    copied.sort(key=lambda iname: iname in update.target.names)
    spans = {iname: static_span(knl.with_statements([update]), iname) for iname in copied}
    index = tuple((variable(iname) - each.start).expr for iname, each in spans.items())
    cell = Access(stored.array, index, tuple(map(Var, update.inames[:depth])))
    in_array = replacer({stored: cell})
    own = dict.fromkeys(iname for s in (update, *nest) for iname in s.inames[depth:])
    names = {iname: new_name(knl, iname + suffix, iname) for iname in own}
    renamed = loop_renamer(names)
    moved = rewrite_statements(nest, lambda expr: renamed(in_array(expr)))
    rest = list(rewrite_statements(rest, in_array))
    rest[start:start] = (_in_loops(statement, names) for statement in moved)
    array = replace(knl.named[stored.array], shape=tuple(each.length for each in spans.values()))
    tags = {new: knl.tags.get(old) for old, new in names.items()}
    return knl.with_statements(rest).with_variables(array).with_tags(tags)


def _first_update(knl: Kernel, inames: Sequence[str]) -> int:
    for position, s in enumerate(knl.statements):
        if inames and set(inames) <= set(loops_reduced_by(knl, s)):
            if not is_ordered(s.update):
                return position
            raise TransformError(f"the terms of this reduction must keep their order.\n{s.line}")
    raise TransformError(f"no reduction runs over {', '.join(inames) or 'no loop'}.")


def _in_loops(statement: Statement, names: dict[str, str]) -> Statement:
    loops = (Loop(names[s.iname]) if s.iname in names else s for s in statement.loops)
    return replace(statement, loops=tuple(loops))
