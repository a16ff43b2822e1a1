"""`auto_test_vs_ref`."""

from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from kernelgen.analysis.sizes import shape_of, solve_sizes
from kernelgen.compat.errors import LoopyError, as_loopy_errors
from kernelgen.compat.unit import TranslationUnit, require_unit
from kernelgen.ir.dtypes import kind, numpy_dtype
from kernelgen.ir.variable import ArrayArgument


class AutomaticTestFailure(LoopyError):
    """A kernel's outputs differ from its reference's."""


def auto_test_vs_ref(
    ref_prog: TranslationUnit,
    ctx: Any,
    test_prog: TranslationUnit | None = None,
    op_count: Sequence[float] = (),
    op_label: Sequence[str] = (),
    parameters: Mapping[str, Any] | None = None,
    print_ref_code: bool = False,
    print_code: bool = True,
    warmup_rounds: int = 2,
    *,
    do_check: bool = True,
    check_result: Callable[[Any, Any], tuple[bool, str | None]] | None = None,
    quiet: bool = False,
    ref_entrypoint: str | None = None,
    test_entrypoint: str | None = None,
    max_test_kernel_count: int = 1,
    blacklist_ref_vendors: Any = (),
    fills_entire_output: bool | None = None,
) -> dict[str, float]:
    """Run both kernels on the same random data, compare their outputs, and time the second."""
    import pyopencl
    import pyopencl.array

    queue = pyopencl.CommandQueue(ctx)
    ref, test = require_unit(ref_prog), require_unit(test_prog or ref_prog)
    ref = ref.with_entrypoints(ref_entrypoint or ref.name)
    test = test.with_entrypoints(test_entrypoint or test.name)
    with as_loopy_errors():
        data = _random_arrays(ref, parameters or {}, {})

    def run(unit: TranslationUnit, shown: bool, rounds: int) -> tuple[dict[str, Any], float]:
        options = unit.options.copy(return_dict=True, write_code=shown and not quiet)
        unit = unit.copy(options=options)
        with as_loopy_errors():
            arrays = _random_arrays(unit, parameters or {}, data)
        args = {n: v for n, v in (parameters or {}).items() if n in unit.scheduled.named}
        for name, array in arrays.items():
            args[name] = pyopencl.array.to_device(queue, array)
        outputs = {name: array.get() for name, array in unit(queue, **args)[1].items()}
        start = perf_counter()
        for _ in range(rounds):
            unit(queue, **args)
        queue.finish()
        return outputs, (perf_counter() - start) / rounds

    expected, ref_seconds = run(ref, print_ref_code, 1) if do_check else ({}, float("nan"))
    got, seconds = run(test, print_code, max(warmup_rounds, 1))
    for name in (name for name in expected if name in test.scheduled.named):
        want = expected[name]
        result = got[name].ravel()[: want.size].reshape(want.shape)
        same, why = (check_result or _are_close)(result, want)
        if not same:
            raise AutomaticTestFailure(f"'{name}' differs from the reference: {why}")
    if not quiet:
        counts = zip(op_count, op_label, strict=False)
        rates = (f", {count / seconds:g} {label}/s" for count, label in counts)
        print(f"{test.name}: {seconds:g} s{''.join(rates)}")
    return {"elapsed_wall": seconds, "ref_elapsed_wall": ref_seconds}


def _random_arrays(
    unit: TranslationUnit, parameters: Mapping[str, Any], known: Mapping[str, Any]
) -> dict[str, Any]:
    """Those that are `known` keep their elements, in order: a transform may have split an axis."""
    knl, rng = unit.typed({}), np.random.default_rng(0)
    sizes = solve_sizes(knl, {}, {n: int(v) for n, v in parameters.items() if n in knl.sizes})
    arrays = {}
    for arg in knl.args:
        if not isinstance(arg, ArrayArgument) or arg.name in unit.executor().tables:
            continue
        if not arg.dtype:
            raise LoopyError(f"random data needs a dtype for '{arg.name}'. Use add_dtypes.")
        shape = shape_of(knl, arg.name, sizes)
        values = known.get(arg.name)
        if values is None:
            values = rng.random(shape)
            if kind(arg.dtype) == "c":
                values = values + 1j * rng.random(shape)
            elif kind(arg.dtype) != "f":
                values = values < 0.5 if arg.dtype == "bool" else 100 * values
        values = np.asarray(values, numpy_dtype(arg.dtype))
        arrays[arg.name] = values if values.shape == shape else np.resize(values, shape)
    return arrays


def _are_close(got: Any, want: Any) -> tuple[bool, str | None]:
    is_inexact = want.dtype.kind in "fc"
    close = np.isclose(got, want, 1e-3, 1e-3, equal_nan=True) if is_inexact else got == want
    if np.all(close):
        return True, None
    at = tuple(np.argwhere(~close)[0].tolist())
    return False, f"element {list(at)} is {got[at]}, not {want[at]}."
