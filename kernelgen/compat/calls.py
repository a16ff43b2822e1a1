"""loopy's conventions for calling a kernel, in terms of the builder's calls."""

from collections.abc import Iterable

from kernelgen.analysis.ranges import implies
from kernelgen.compat.description import Description, Instruction
from kernelgen.compat.errors import LoopyError
from kernelgen.compat.signature import inputs_and_outputs
from kernelgen.frontend.pending import KernelCall, element_of
from kernelgen.ir.affine import affine
from kernelgen.ir.expr import Access, Expr, Reduce
from kernelgen.ir.kernel import Kernel


def call_by_keywords(
    instruction: Instruction, prefix: str, callee: Description, knl: Kernel, tables: Iterable[str]
) -> Instruction:
    """The instruction as a call of `prefix`. `knl` is the callee's native kernel."""
    assert instruction.call
    args, (inputs, outputs) = instruction.call.args, inputs_and_outputs(callee, knl)
    if (len(args), len(instruction.targets)) != (len(inputs), len(outputs)):
        raise LoopyError(
            f"'{instruction}' does not fit {callee.name}, which takes ({', '.join(inputs)}) and "
            f"gives ({', '.join(outputs)})."
        )
    passed = dict(zip(inputs, args, strict=True))
    received = dict(zip(outputs, instruction.targets, strict=True))
    for name in received.keys() & passed.keys():
        if not _is_same_part(received[name], passed[name]):
            raise LoopyError(
                f"'{name}' is read and written, so '{instruction}' must pass it as both."
            )
    targets = tuple(received[name] for name in knl.outputs)
    passed |= {n: part for n, part in received.items() if n in passed or n not in knl.outputs}
    passed |= {name: Access(f"{prefix}_{name}") for name in tables}
    call = KernelCall(prefix, tuple(passed.values()), tuple(passed))
    return instruction.copy(targets=targets, values=(call,))


def _is_same_part(target: Expr, argument: Expr) -> bool:
    if not (isinstance(target, Reduce) and isinstance(argument, Reduce)):
        return target is argument
    one, other = element_of(target), element_of(argument)
    is_alike = one.array == other.array and len(one.index) == len(other.index)
    if not is_alike or target.inames != argument.inames:
        return False
    gaps = (affine(a) - affine(b) for a, b in zip(one.index, other.index, strict=True))
    return all(implies((), gap) and implies((), -gap) for gap in gaps)
