"""A `Kernel` that a function calls. It takes and gives what it would once compiled."""

from collections.abc import Mapping
from typing import Any

from kernelgen.analysis.arguments import with_call_dtypes
from kernelgen.analysis.types import infer_dtypes
from kernelgen.errors import ParseError, did_you_mean
from kernelgen.frontend.builder import between
from kernelgen.frontend.calls import Callee
from kernelgen.frontend.pending import SWEEP, KernelCall
from kernelgen.ir.affine import Affine, substitution
from kernelgen.ir.expr import Const, Expr, Reduce, Var
from kernelgen.ir.kernel import Kernel, Namer
from kernelgen.ir.variable import ArrayArgument, Size
from kernelgen.python.arrays import common_shape, copied, whole_array
from kernelgen.python.emitter import Emitter
from kernelgen.python.values import Array, as_expr, element_or_view


def call_kernel(emitter: Emitter, knl: Kernel, /, *args: Any, **keywords: Any) -> Any:
    given = _by_name(knl, args, keywords)
    arrays = {
        arg.name: _in_memory(emitter, knl, arg.name, given.pop(arg.name))
        for arg in knl.args
        if isinstance(arg, ArrayArgument) and arg.name in given
    }
    passed = {n: emitter.integer(given.pop(n), f"'{n}'") for n in sorted(knl.sizes & given.keys())}
    sizes = _solved_sizes(emitter, knl, arrays, passed)
    dtypes = _dtypes(emitter, knl, given | arrays)
    for name in knl.outputs:
        if name not in arrays:
            shape = tuple(_extent(knl, extent, sizes) for extent in knl.named[name].shape)
            arrays[name] = emitter.allocate(shape, dtypes.get(name), name)
        emitter.note_write(str(arrays[name].buffer))
    results = [arrays.pop(name) for name in knl.outputs]
    operands = {name: as_expr(value) for name, value in given.items()}
    operands |= {name: size.expr for name, size in passed.items()}
    operands |= {name: _as_sweep(emitter, array) for name, array in arrays.items()}
    callees = emitter.builder.callees
    names = (name for name, callee in callees.items() if callee.knl is knl)
    callees[name := next(names, None) or Namer(callees).name(knl.name)] = Callee(knl)
    call = KernelCall(name, tuple(operands.values()), tuple(operands))
    emitter.builder.assign([_as_sweep(emitter, each) for each in results], call, emitter.line)
    values = tuple(map(element_or_view, results))
    return values[0] if len(values) == 1 else values


def _by_name(knl: Kernel, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> dict[str, Any]:
    names = [arg.name for arg in knl.args if arg.name not in knl.open_extents]
    if unknown := min(keywords.keys() - names, default=None):
        raise ParseError(f"'{knl.name}' has no argument '{unknown}'.{did_you_mean(unknown, names)}")
    given = dict(zip(names, args, strict=False))
    inputs = (a.name for a in knl.args if not isinstance(a, Size) and a.name not in knl.outputs)
    is_complete = (given.keys() | keywords.keys()).issuperset(inputs)
    if len(args) > len(names) or given.keys() & keywords.keys() or not is_complete:
        raise ParseError(f"these arguments do not fit {knl.name}({', '.join(names)}).")
    return given | dict(keywords)


def _in_memory(emitter: Emitter, knl: Kernel, name: str, value: Any) -> Array:
    array, rank = whole_array(emitter, value), len(knl.named[name].shape)
    if array.ndim != rank:
        raise ParseError(f"'{knl.name}' takes {rank} axes for '{name}', but is given {array.ndim}.")
    if name in knl.outputs and (array.buffer is None or array.may_be_copy):
        raise ParseError(f"'{knl.name}' writes '{name}'. Pass an array, or a slice of one.")
    return array if array.buffer else copied(emitter, array, name)


def _solved_sizes(
    emitter: Emitter, knl: Kernel, arrays: Mapping[str, Array], passed: Mapping[str, Affine]
) -> dict[str, Affine]:
    """Those that an extent gives at once. The builder works out the others."""
    sizes = dict(passed)
    pairs = [
        pair
        for name, array in arrays.items()
        for pair in zip(knl.named[name].shape, array.shape, strict=True)
    ]
    for wanted, extent in sorted(pairs, key=lambda pair: len(pair[0].names)):
        unknown = sorted(wanted.names - sizes.keys())
        if not unknown:
            common_shape(emitter, [(extent,), (_extent(knl, wanted, sizes),)], broadcasts=False)
        elif len(unknown) == 1 and wanted.factor(unknown[0]) == 1:
            if (rest := wanted.without(unknown[0])).names <= sizes.keys():
                sizes[unknown[0]] = extent - _extent(knl, rest, sizes)
    return sizes


def _extent(knl: Kernel, form: Affine, sizes: Mapping[str, Affine]) -> Affine:
    if unknown := form.names - sizes.keys():
        raise ParseError(
            f"the arrays do not give the size '{min(unknown)}' of '{knl.name}'. Pass it, or pass "
            "the outputs."
        )
    return form.rewritten(substitution(sizes))


def _dtypes(emitter: Emitter, knl: Kernel, given: Mapping[str, Any]) -> dict[str, str]:
    """Those of the outputs, if the inputs' are known."""
    known = {name: dtype for name, value in given.items() if (dtype := emitter.type_of(value))}
    if len(known) < len(given):
        return {arg.name: arg.dtype for arg in knl.args if arg.dtype}
    open_ones = {name: dtype for name, dtype in known.items() if not knl.named[name].dtype}
    return infer_dtypes(with_call_dtypes(knl, open_ones))


def _as_sweep(emitter: Emitter, array: Array) -> Expr:
    inames = tuple(emitter.names.name("axis") for _ in array.shape)
    domains = tuple(between(Const(0), i, n.expr) for i, n in zip(inames, array.shape, strict=True))
    element = array.element(tuple(map(Var, inames)))
    return Reduce(SWEEP, inames, domains, element) if inames else element
