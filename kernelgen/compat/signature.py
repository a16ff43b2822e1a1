"""A kernel's arguments as loopy sees them: their order, roles and declarations."""

from collections.abc import Iterable, Mapping

from kernelgen.compat.arrays import sizes_in_shapes
from kernelgen.compat.build import CONSTANTS
from kernelgen.compat.declarations import (
    AddressSpace,
    Declaration,
    GlobalArg,
    TemporaryVariable,
    ValueArg,
    auto,
)
from kernelgen.compat.description import Description
from kernelgen.ir.dtypes import numpy_dtype
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.variable import ArrayArgument, Size, ValueArgument, Variable


def argument_names(description: Description, knl: Kernel) -> list[str]:
    """The declared ones in their order, then the others in the alphabet's."""
    present = {arg.name for arg in knl.args}.difference(knl.open_extents)
    declared = description.declared
    given = [n for n in declared if n in present and not isinstance(declared[n], TemporaryVariable)]
    return [*given, *sorted(present - declared.keys())]


def with_argument_order(description: Description) -> Description:
    """With a place for each inferred argument, which it keeps under a new name or among others."""
    if not description.infers_arguments:
        return description
    names = description.names.union(*sizes_in_shapes(description).values())
    inferred = sorted(names.difference(description.declared, CONSTANTS))
    return description.copy(declared={**description.declared, **dict.fromkeys(inferred)})


def inputs_and_outputs(description: Description, knl: Kernel) -> tuple[list[str], list[str]]:
    """Unless it is declared otherwise, whatever is read or is never written is an input."""
    read = set().union(*(s.reads for s in knl.statements if s.serves is None))
    read |= {s.target.array for s in knl.statements if s.atomic}
    # A callee may read an output that it has set itself.
    read -= description.writers.keys() - description.read_names
    inputs, outputs = [], []
    for name in argument_names(description, knl):
        is_input = getattr(description.declared.get(name), "is_input", None)
        is_output = getattr(description.declared.get(name), "is_output", None)
        if is_output := name in knl.written if is_output is None else is_output:
            outputs.append(name)
        if name in read or not is_output if is_input is None else is_input:
            inputs.append(name)
    return inputs, outputs


def declarations_of(description: Description, knl: Kernel) -> dict[str, Declaration]:
    """The arguments, with their roles."""
    inputs, outputs = inputs_and_outputs(description, knl)
    return {
        name: declaration_of(knl.named[name], description).copy(
            is_input=name in inputs, is_output=name in outputs
        )
        for name in argument_names(description, knl)
    }


def declaration_of(variable: Variable, description: Description) -> Declaration:
    """As it was declared, with the dtype and the shape that it has now."""
    name, declared = variable.label, description.declared.get(variable.label)
    dtype = numpy_dtype(variable.dtype) if variable.dtype else None
    if isinstance(variable, Size):
        given = getattr(declared, "dtype", None)
        return ValueArg(name, numpy_dtype(description.index_dtype) if given is None else given)
    if isinstance(variable, ValueArgument):
        return (declared or ValueArg(name)).copy(dtype=dtype)
    shape = tuple(str(extent) if extent.terms else extent.const for extent in variable.shape)
    if isinstance(variable, ArrayArgument):
        argument = declared or GlobalArg(name)
        return argument.copy(dtype=dtype, shape=shape, address_space=AddressSpace.GLOBAL)
    space = getattr(variable, "space", None)
    return (declared or TemporaryVariable(name)).copy(
        dtype=dtype, shape=shape, address_space=AddressSpace[space.upper()] if space else auto
    )


def with_arguments(
    description: Description, shown: Mapping[str, Declaration], args: Iterable[Declaration]
) -> Description:
    """`args` in place of those `shown`. What they repeat of those is still inferred."""
    declared: dict[str, Declaration | None] = {}
    for arg in args:
        declared[arg.name] = arg
        if type(before := shown.get(arg.name)) is type(arg):
            changes = {n: v for n, v in vars(arg).items() if v is not getattr(before, n)}
            inferred = GlobalArg(arg.name, shape=auto) if isinstance(arg, GlobalArg) else arg
            written = description.declared.get(arg.name)
            declared[arg.name] = (written or inferred).copy(**changes) if changes else written
    others = {n: d for n, d in description.declared.items() if n not in (*shown, *declared)}
    return description.copy(declared=declared | others)
