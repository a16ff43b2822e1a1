"""Which variables lie on a path from an input to an output, and so need a derivative."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields

from kernelgen.gradients.derivatives import find_sources
from kernelgen.ir import source
from kernelgen.ir.affine import without_rules
from kernelgen.ir.dtypes import kind
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.source import Block, assignments
from kernelgen.ir.variable import AssumedFloat, Derivative, Variable

Flows = Collection[tuple[str, str]]
"""Pairs of variables, of which the second has a derivative by the first."""


def downstream(flows: Flows, starts: Iterable[str]) -> set[str]:
    found, pending, edges = set(), list(starts), defaultdict(list)
    for origin, target in flows:
        edges[origin].append(target)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += edges[name]
    return found


def upstream(flows: Flows, ends: Iterable[str]) -> set[str]:
    return downstream([(target, origin) for origin, target in flows], ends)


def _flows_in(block: Block) -> Flows:
    return {(name, a.target.array) for a in assignments(block) for name in find_sources(a.value)}


def find_varied(block: Block, inputs: Collection[str], dtypes: Mapping[str, str]) -> set[str]:
    """The variables whose values have a derivative by the `inputs`."""
    flows = [flow for flow in _flows_in(block) if kind(dtypes.get(flow[1], "float")) not in "biu"]
    return downstream(flows, inputs)


def find_useful(block: Block, outputs: Collection[str]) -> set[str]:
    """The variables by which one of the `outputs` has a derivative."""
    return upstream(_flows_in(block), outputs)


def marked_arguments(
    knl: Kernel, inputs: Collection[str], dtypes: Mapping[str, str]
) -> list[Variable]:
    """The arguments, of which those that are written, vary and have no dtype are marked.

    Their derivatives are right only if they turn out to hold floats.
    """
    body = source.rewritten(knl.source.body, without_rules)
    assumed = find_varied(body, inputs, dtypes).intersection(knl.written).difference(dtypes)
    return [
        AssumedFloat(**{field.name: getattr(arg, field.name) for field in fields(arg)})
        if arg.name in assumed and not isinstance(arg, Derivative)
        else arg
        for arg in knl.args
    ]
