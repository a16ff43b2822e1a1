"""Statements that only compute numbers, folded into the expressions that use their results."""

from collections.abc import Collection, Sequence

from kernelgen import limits
from kernelgen.analysis.storage_types import may_end_in_product
from kernelgen.errors import LimitError, ParseError
from kernelgen.ir import source
from kernelgen.ir.expr import Expr, Op, Rewriter, replacer
from kernelgen.ir.primitives.effects import has_effect


def inliner_of(nodes: Sequence[source.Node], older: Collection[str], what: str) -> Rewriter:
    """What puts their values in place of the scalars that `nodes` assign to.

    The `older` variables may only be read. `what` names the statements, for a message.
    """

    def run(block: Sequence[source.Node], values: dict[Expr, Expr]) -> dict[Expr, Expr]:
        for node in block:
            if isinstance(node, source.If):
                test = _inlined(node.condition, values)
                then, otherwise = run(node.body, dict(values)), run(node.otherwise, dict(values))
                values = then | otherwise
                for name in then.keys() & otherwise.keys():
                    if then[name] is not otherwise[name]:
                        values[name] = Op("where", (test, then[name], otherwise[name]))
            elif isinstance(node, source.Assign) and _only_computes(node, older):
                value = _inlined(node.value, values)
                values[node.target] = Op("stored", (value,)) if may_end_in_product(value) else value
            else:
                raise ParseError(
                    f"{what} may only compute numbers from numbers, with no loop, new array, "
                    f"assertion or other effect.\n{node.line}"
                )
        return values

    final = run(nodes, {})
    return lambda expr: _inlined(expr, final)


def _only_computes(node: source.Assign, older: Collection[str]) -> bool:
    return not (has_effect(node.value) or node.target.index or node.target.array in ("", *older))


def _inlined(expr: Expr, values: dict[Expr, Expr]) -> Expr:
    whole = replacer(values)(expr)
    if whole.size > limits.EXPRESSION_SIZE or whole.depth > limits.EXPRESSION_DEPTH:
        raise LimitError("a reducer or its term is too large as one expression.")
    return whole
