"""From a finished source to a kernel, with its statements, shapes and lifetimes."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from kernelgen.analysis.accesses import sites_by_array
from kernelgen.frontend.declarations import Declared
from kernelgen.frontend.flatten import flatten
from kernelgen.frontend.lifetimes import with_keys
from kernelgen.frontend.variables import shaped_variables
from kernelgen.ir import source
from kernelgen.ir.expr import Expr
from kernelgen.ir.kernel import Kernel, Namer
from kernelgen.ir.propagation import with_indices_propagated
from kernelgen.ir.schedule import Schedule
from kernelgen.ir.source import Source
from kernelgen.ir.unfold import Unfolder, with_rules_expanded
from kernelgen.ir.variable import Temporary, UserTemporary, Variable


def kernel_from_source(
    name: str, block: source.Block, variables: Mapping[str, Declared], assumptions: tuple[Expr, ...]
) -> Kernel:
    """The kernel whose schedule is the sequential program `block` itself."""
    written = {node.target.array for node in source.assignments(block)}
    unfolder = Unfolder(Namer([*variables, *source.loop_names(block)]), variables.keys() - written)
    declared = [entry.variable for entry in variables.values()]
    untyped = [v.name for v in declared if isinstance(v, Temporary) and not v.dtype]
    propagated, indices = with_indices_propagated(block, untyped)
    flatten(propagated, unfolder)
    knl = Kernel(
        name,
        Source(block, assumptions=assumptions, indices=indices),
        Schedule(tuple(unfolder.statements), ()),
    ).with_variables(*declared, *unfolder.temporaries)
    expanded = with_rules_expanded(knl)
    sites, namer = sites_by_array(expanded.statements), expanded.namer()
    shaped = shaped_variables(knl, variables, sites, namer)
    knl = knl.with_variables(*shaped)
    knl = knl.with_declarations(*(t for t in knl.temporaries if t.name in variables))
    return with_keys(knl, expanded.with_variables(*shaped), sites, namer)


def rebuilt(
    name: str, block: source.Block, variables: Iterable[Variable], assumptions: tuple[Expr, ...]
) -> Kernel:
    """`kernel_from_source`, for variables whose shapes are settled."""
    settled = {v.name: v for v in variables}
    declared = {name: Declared(v, v.shape) for name, v in settled.items()}
    knl = kernel_from_source(name, block, declared, assumptions)
    return knl.with_variables(*(settled[arg.name] for arg in knl.args))


def with_body(knl: Kernel, block: source.Block) -> Kernel:
    """The kernel with these declarations and another program, and no schedule."""
    return rebuilt(knl.name, block, (*knl.args, *knl.source.temporaries), knl.assumptions)


def unscheduled(knl: Kernel) -> Kernel:
    """The kernel as its source has it, with the dtypes and assumptions that it has by now."""
    return _plain_kernel(knl.name, knl.source)


@lru_cache(maxsize=16)
def _plain_kernel(name: str, program: Source) -> Kernel:
    used = source.variables_in(program.body)
    temporaries = (
        UserTemporary(t.name, t.dtype, t.shape) for t in program.temporaries if t.name in used
    )
    return rebuilt(name, program.body, (*program.arguments, *temporaries), program.assumptions)
