"""Computing cheap temporaries where they are read, so that neither they nor gradients are kept."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

from kernelgen.analysis.storage_types import as_stored
from kernelgen.gradients.blocks import Workspace, written_in
from kernelgen.gradients.paths import is_polynomial
from kernelgen.ir import source
from kernelgen.ir.affine import substitution
from kernelgen.ir.dtypes import WEAK, is_narrow
from kernelgen.ir.expr import Access, Const, Expr, Reduce, Var, access_rewriter, walk
from kernelgen.ir.source import Assign, Block, For, If, Node, assignments
from kernelgen.ir.variable import Temporary

_LARGEST = 100


class _Formula(NamedTuple):
    """What each element of a temporary holds."""

    inames: tuple[str, ...]
    value: Expr
    depth: float
    """The most loops that it may be computed in, as it is then computed more often."""


def inline_temporaries(block: Block, work: Workspace, dtypes: Mapping[str, str]) -> Block:
    """The assignments stay, for the reads that come too late. Most are then dead."""
    writes = Counter(node.target.array for node in assignments(block))
    reads = Counter(
        e.array for node in assignments(block) for e in walk(node.value) if isinstance(e, Access)
    )
    return tuple(_Inliner(work, dtypes, writes, reads).block(block, {}, 0))


@dataclass
class _Inliner:
    work: Workspace
    dtypes: Mapping[str, str]
    writes: Counter[str]
    reads: Counter[str]

    def block(self, block: Block, known: dict[str, _Formula], depth: int) -> Iterator[Node]:
        for node in block:
            changed = written_in((node,))
            lasting = {
                name: formula
                for name, formula in known.items()
                if name not in changed and changed.isdisjoint(formula.value.arrays)
            }
            if isinstance(node, Assign):
                node = _inlined(node, {n: f for n, f in known.items() if f.depth >= depth})
            elif isinstance(node, If):
                body = tuple(self.block(node.body, dict(known), depth))
                otherwise = tuple(self.block(node.otherwise, dict(known), depth))
                node = replace(node, body=body, otherwise=otherwise)
            else:
                node = replace(node, body=tuple(self.block(node.body, dict(lasting), depth + 1)))
            known = lasting | self._formula(node, depth)
            yield node

    def _formula(self, node: Node, depth: int) -> dict[str, _Formula]:
        """For the assignment of a scalar, or a nest that is all that an array is given."""
        inames: tuple[str, ...] = ()
        while isinstance(node, For) and len(node.body) == 1 and not node.domain.arrays:
            if not node.domain.names <= self.work.sizes | {node.iname}:
                return {}
            inames, node = (*inames, node.iname), node.body[0]
        if not isinstance(node, Assign) or node.target.index != tuple(map(Var, inames)):
            return {}
        name, value = node.target.array, node.value
        declared, dtype = self.work.variables[name], self.dtypes.get(name)
        if not isinstance(declared, Temporary) or name in value.arrays:
            return {}
        if Reduce in value.kinds or value.size > _LARGEST:
            return {}
        if inames and (self.writes[name], self.reads[name]) != (1, 1):
            return {}
        is_trivial = all(
            isinstance(arg, Access | Const) for arg in value.children
        ) and is_polynomial(value)
        if declared.dtype or self.writes[name] <= 1:
            dtype = declared.dtype
        elif not dtype or dtype in WEAK or is_narrow(dtype):
            return {}
        value = as_stored(value, dtype)
        return {name: _Formula(inames, value, inf if is_trivial else depth + len(inames))}


def _inlined(node: Assign, known: Mapping[str, _Formula]) -> Assign:
    def look_up(read: Access, index: tuple[Expr, ...]) -> Expr:
        inames, value, _ = known[read.array]
        if not all(subscript.is_index for subscript in index):
            return Access(read.array, index)
        return substitution(dict(zip(inames, index, strict=True)))(value)

    if Reduce in node.value.kinds:
        return node
    inline = access_rewriter(known, look_up)
    target = Access(node.target.array, tuple(map(inline, node.target.index)))
    value = inline(node.value)
    _, operand = source.as_update(target, value) or ("", value)
    parts = (*target.index, *([operand] if node.atomic else []))
    # No subscript may read the array that it is for, and no atomic update the one that it changes.
    is_circular = any(target.array in part.arrays for part in parts)
    return node if is_circular else replace(node, target=target, value=value)
