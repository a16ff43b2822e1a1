"""`grad`, and the other ways to ask for a reverse-mode kernel."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from kernelgen.analysis.types import Typer
from kernelgen.errors import TransformError
from kernelgen.frontend.assembly import rebuilt, unscheduled
from kernelgen.gradients.activity import marked_arguments
from kernelgen.gradients.blocks import read_in
from kernelgen.gradients.dataflow import Dataflow
from kernelgen.gradients.groups import through_groups
from kernelgen.gradients.mixture_rule import MixtureRule, find_rule
from kernelgen.gradients.saving import Saved, with_stores
from kernelgen.gradients.signatures import certain_dtypes, derivative_names, find_inputs
from kernelgen.gradients.stateful import through_state
from kernelgen.gradients.steps import NeedsState, refusal
from kernelgen.gradients.writing import with_unread_ends_apart, write_program
from kernelgen.ir.dtypes import kind, strong
from kernelgen.ir.expr import Op, walk
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.primitives.effects import is_fetch
from kernelgen.ir.source import Block
from kernelgen.ir.unfold import identity_update, with_rules_expanded
from kernelgen.ir.variable import Derivative, OpenExtent, Size, Variable
from kernelgen.lower.plan import verify
from kernelgen.transforms.lookup import Names


def grad(knl: Kernel, wrt: Names) -> Kernel:
    """The reverse-mode kernel: from the inputs and `d_<output>`, it writes `d_<name>` for `wrt`.

    It comes from the kernel's source, whatever the schedule, and is itself a plain kernel.

    >>> knl = kg.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i]*x[i+1]")
    >>> print(kg.grad(knl, "x"))
    kernel kernel_grad(x[n + 1], d_y[n], n, d_x[n + 1])
      for i in range(n + 1):
        d_x[i] = (d_y[i]*x[i + 1] if i < n else 0) + (d_y[i - 1]*x[i - 1] if i >= 1 else 0)
    """
    inputs = find_inputs(knl, wrt)
    names = derivative_names(knl, [*inputs, *knl.outputs])
    results, seeds = ({name: names[name] for name in some} for some in (inputs, knl.outputs))
    return reverse_mode(knl, results, seeds)


class Passes(NamedTuple):
    forward: Kernel
    backward: Kernel
    saved: tuple[str, ...]
    """The outputs of `forward` that `backward` may take."""


def split_passes(
    knl: Kernel, results: Mapping[str, str], seeds: Mapping[str, str], unused: Collection[str] = ()
) -> Passes:
    """`reverse_mode`, and in place of `knl` a kernel that also writes what is dear to recompute."""
    if rule := find_rule(knl, results, seeds, saves=True):
        backward, _ = _derive(knl, results, seeds, unused, rule=rule)
        return Passes(rule.forward_kernel(), backward, rule.saved)
    backward, saved = _derive(knl, results, seeds, (), saves=True)
    forward = with_stores(knl, saved) if saved else knl
    if unused:
        backward, _ = _derive(knl, results, seeds, unused, saves=True)
    return Passes(forward, backward, tuple(each.array.name for each in saved))


def reverse_mode(
    knl: Kernel, results: Mapping[str, str], seeds: Mapping[str, str], unused: Collection[str] = ()
) -> Kernel:
    """`results` and `seeds` name the gradients of some inputs, and of all the outputs.

    An array that is updated may be among both. The seeds of `unused` outputs are never read.
    """
    return _derive(knl, results, seeds, unused)[0]


def _derive(
    knl: Kernel,
    results: Mapping[str, str],
    seeds: Mapping[str, str],
    unused: Collection[str],
    saves: bool = False,
    rule: MixtureRule | None = None,
) -> tuple[Kernel, list[Saved]]:
    verify(knl := with_rules_expanded(unscheduled(knl)))
    dtypes = certain_dtypes(knl)
    for name in results:
        if kind(dtypes.get(name, "float")) not in "fc":
            raise TransformError(f"'{name}' is {dtypes[name]}; only floats have gradients.")
    for statement in knl.statements:
        if is_fetch(statement.value):
            raise refusal("a kernel that takes an atomic update's old value", statement.line)

    def declare(names: Mapping[str, str]) -> dict[str, Variable]:
        types = {name: strong(dtypes[name]) for name in names if name in dtypes}
        return {n: Derivative(names[n], types.get(n), knl.named[n].shape) for n in names}

    all_seeds, gradients = declare(seeds), declare(results)
    used = {name: seed for name, seed in all_seeds.items() if name not in unused}
    taken = {*results.values(), *seeds.values(), *(arg.name for arg in knl.args)}
    may_be_complex = _may_be_complex(knl, dtypes)

    def assemble(block: Block, variables: Sequence[Variable]) -> Kernel:
        args = marked_arguments(knl, results, dtypes)
        return _assemble(knl, args, block, all_seeds, [*gradients.values(), *variables])

    if not unused and (rule := rule or find_rule(knl, results, seeds)):
        block = rule.gradient(min(seeds.values()), gradients, reverse_mode)
        return assemble(block, rule.variables), []
    if set(results.values()).isdisjoint(seeds.values()):
        if not unused and (grouped := through_groups(knl, gradients, used, reverse_mode)):
            return assemble(*grouped), []
        with suppress(NeedsState):
            dataflow = Dataflow(knl, dtypes, results, taken, may_be_complex)
            definitions, saved = dataflow.derive(used, gradients, saves)
            inputs = [each.array for each in saved]
            names = {array.name for array in (*inputs, *(each.array for each in definitions))}
            block, variables = write_program(definitions, taken | names)
            block = with_unread_ends_apart(block, knl.open_extents.values())
            return assemble(block, [*inputs, *variables]), saved
    return through_state(knl, dtypes, gradients, used, taken, may_be_complex, assemble), []


def _may_be_complex(knl: Kernel, dtypes: Mapping[str, str]) -> bool:
    if any(
        kind(dtypes.get(arg.name, "complex")) == "c"
        for arg in knl.args
        if arg.name not in knl.sizes
    ):
        return True
    values = [s.value for s in knl.statements if not identity_update(s.value)]
    typer = Typer(dtypes)
    return any(
        kind(typer(node)) == "c" or (isinstance(node, Op) and node.name in ("imag", "angle"))
        for node in walk(*values)
    )


def _assemble(
    knl: Kernel,
    args: Sequence[Variable],
    block: Block,
    seeds: Mapping[str, Variable],
    defined: Sequence[Variable],
) -> Kernel:
    read = read_in(block)
    sizes = [arg for arg in knl.args if isinstance(arg, Size)]
    inputs = [a for a in args if a not in sizes and (a.name in read or a.name not in knl.written)]
    # An output's open extent now comes with its gradient.
    carriers = {name: seed.name for name, seed in seeds.items()} | {a.name: a.name for a in inputs}
    for position, size in enumerate(sizes):
        if isinstance(size, OpenExtent):
            sizes[position] = replace(size, axis_of=(carriers[size.axis_of[0]], size.axis_of[1]))
    variables = [*inputs, *seeds.values(), *sizes, *defined]
    return rebuilt(f"{knl.name}_grad", block, variables, knl.assumptions)
