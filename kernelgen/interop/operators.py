"""A kernel as a pure function of arrays and numbers, with the derivatives and batches of it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from kernelgen.analysis.accesses import sites_by_array
from kernelgen.analysis.arguments import as_size, outputs_in, with_call_dtypes
from kernelgen.analysis.coverage import is_overwritten
from kernelgen.analysis.sizes import solve_sizes, symbolic_sizes
from kernelgen.analysis.types import checked_dtypes
from kernelgen.errors import KernelgenError
from kernelgen.frontend.assembly import unscheduled, with_body
from kernelgen.gradients.saving import without_twins
from kernelgen.gradients.signatures import derivative_names
from kernelgen.gradients.sweeps import reverse_mode, split_passes
from kernelgen.gradients.tangents import fill_with_zeros, forward_mode
from kernelgen.ir.cached import cached
from kernelgen.ir.dtypes import itemsize, strong
from kernelgen.ir.evaluate import evaluate
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.unfold import with_rules_expanded
from kernelgen.ir.variable import ArrayArgument
from kernelgen.runtime import guards
from kernelgen.runtime.call_code import MISS
from kernelgen.runtime.compiled import CompiledKernel
from kernelgen.runtime.device import Device
from kernelgen.runtime.object_cache import cached_object
from kernelgen.schedule.scheduler import Scheduler, autoschedule
from kernelgen.transforms.composition import to_batched

Flags = tuple[bool, ...]
Step = tuple[Any, ...]
"""The name of one of an operator's `_derive_` methods, and its arguments."""
Picker = Callable[[Sequence[Any]], tuple[Any, ...]]
Compiler = Callable[[Kernel, Device], CompiledKernel]


class Derived(NamedTuple):
    operator: "Operator"
    pick_arguments: Picker
    """From the original's arguments, followed by those that are new."""
    pick_results: Picker
    """The derivatives among its outputs, with None where there is none."""


def _picker(positions: Iterable[int | None]) -> Picker:
    """As a display, since each call of an operator runs it."""
    items = "".join("None, " if at is None else f"values[{at}], " for at in positions)
    picker: Picker = eval(f"lambda values: ({items})")
    return picker


class Output(NamedTuple):
    shape: tuple[Any, ...]
    dtype: str
    strides: tuple[Any, ...] | None
    """Set if the kernel declares a layout for it."""


class Operator:
    """A kernel, and the `names` of what a call passes. It gives all the kernel's outputs.

    `steps` lead to it from the operator of the user's kernel, in any process.
    """

    def __init__(
        self,
        knl: Kernel,
        schedule: Scheduler,
        compiler: Compiler,
        names: tuple[str, ...] = (),
        steps: tuple[Step, ...] = (),
    ) -> None:
        self.knl, self.names, self.steps = knl, names, steps
        self._schedule, self._compiler = schedule, compiler
        self.is_array = tuple(isinstance(knl.named[name], ArrayArgument) for name in names)
        self.updated = tuple(name for name in names if name in knl.written)
        self.derive = cache(self._derive)
        self._builds: dict[object, CompiledKernel] = {}
        self._build_for_call = lru_cache(maxsize=1024)(self._choose_build)
        self._bytes_of_arrays = lru_cache(maxsize=1024)(self._count_bytes)
        self.repeat: Callable[[dict[str, Any]], Any] = lambda args: MISS
        """The function of the latest call. Its caller must raise pending failures first."""

    def __repr__(self) -> str:
        return self.knl.name

    def run(self, args: dict[str, Any], find_device: Callable[[], Device]) -> tuple[Any, ...]:
        """Call the kernel, which writes in place to the outputs that are among `args`."""
        if guards.pages:
            guards.raise_pending_failure()
        if (result := self.repeat(args)) is MISS:
            shapes, given = self._shapes_and_sizes(args)
            sizes = tuple((name, as_size(name, value)) for name, value in given.items())
            build = self._build_for_call(tuple(shapes.items()), sizes, find_device())
            result, self.repeat = build(**args), build.latest_function()
        return outputs_in(result)

    def _shapes_and_sizes(self, args: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        arrays = (name for name in args if isinstance(self.knl.named[name], ArrayArgument))
        shapes = {name: tuple(args[name].shape) for name in arrays}
        return shapes, {name: args[name] for name in args if name in self.knl.sizes}

    def _choose_build(self, shapes: Any, given: Any, device: Device) -> CompiledKernel:
        """Sizes within a factor of two share a schedule."""
        sizes = solve_sizes(knl := self.knl, dict(shapes), dict(given))
        rough = tuple(max(sizes[name] - 1, 0).bit_length() for name in sorted(sizes))
        if (device, rough) not in self._builds:
            schedule = partial(self._schedule, knl, device.id, sizes)
            if not knl.tags:
                key = "operator's schedule", knl, device.info().name, device.machine, rough
                knl = cached_object(key, schedule) if self._schedule is autoschedule else schedule()
            self._builds[device, rough] = self._compiler(knl, device)
        return self._builds[device, rough]

    @cached
    def output_dtypes(self) -> dict[str, str]:
        dtypes = checked_dtypes(with_rules_expanded(self.knl))
        return {name: strong(dtypes[name]) for name in self.knl.outputs}

    def describe_outputs(self, values: Sequence[Any], greater: Any = max) -> list[Output]:
        """For arguments whose sizes may be symbols, of which `greater` gives the maximum."""
        args = dict(zip(self.names, values, strict=True))
        sizes, outputs = symbolic_sizes(self.knl, *self._shapes_and_sizes(args)), []
        for name, dtype in self.output_dtypes.items():
            array = self.knl.named[name]
            shape = tuple(greater(evaluate(extent, sizes), 0) for extent in array.shape)
            strides = None
            if name not in args and (array.order or array.padding or array.strides):
                strides = tuple(evaluate(stride, sizes) for stride in array.element_strides)
            outputs.append(Output(shape, dtype, strides))
        return outputs

    def saves_too_much(self, values: Sequence[Any], count: int) -> bool:
        """Whether the outputs after the first `count` take more room than all other arrays.

        The float32 sums of a shallow 16-bit product do, and they are cheap to compute again.
        """
        shapes, given = self._shapes_and_sizes(dict(zip(self.names, values, strict=True)))
        room = self._bytes_of_arrays(tuple(shapes.items()), tuple(given.items()))
        return 2 * sum(room[name] for name in self.knl.outputs[count:]) > sum(room.values())

    def _count_bytes(self, shapes: Any, given: Any) -> dict[str, int]:
        sizes = solve_sizes(self.knl, dict(shapes), dict(given))
        dtypes = {arg.name: arg.dtype for arg in self.knl.args} | self.output_dtypes
        return {
            arg.name: evaluate(arg.element_count, sizes) * itemsize(dtypes[arg.name] or "int8")
            for arg in self.knl.args
            if isinstance(arg, ArrayArgument)
        }

    @cached
    def starts_as_zeros(self) -> tuple[str, ...]:
        """The outputs that are not passed, and whose first contents matter."""
        plain = with_rules_expanded(unscheduled(self.knl))
        sites = sites_by_array(plain.statements)
        new = (name for name in self.knl.outputs if name not in self.names)
        return tuple(name for name in new if not is_overwritten(plain, name, sites[name]))

    @cached
    def _closed(self) -> Kernel:
        """The plain kernel, made to need nothing but what is passed."""
        knl, namer = unscheduled(self.knl), self.knl.namer()
        knl = knl.with_dtypes(self.output_dtypes)
        fills = tuple(fill_with_zeros(knl.named[name], namer) for name in self.starts_as_zeros)
        return with_body(knl, fills + knl.source.body) if fills else knl

    def _derive(self, method: str, *details: Any) -> Derived:
        """Each `_derive_` method gives a kernel, names for the values on offer, and its results."""
        knl, pool, results = getattr(self, f"_derive_{method}")(*details)
        taken = {arg.name for arg in knl.args}
        sources = {name: at for at, name in enumerate(pool) if name in taken}
        steps = (*self.steps, (method, *details))
        operator = self
        if knl is not self.knl or tuple(sources) != self.names:
            operator = Operator(knl, self._schedule, self._compiler, tuple(sources), steps)
        positions = (knl.outputs.index(n) if n in knl.outputs else None for n in results)
        return Derived(operator, _picker(sources.values()), _picker(positions))

    def _derive_call(self, names: tuple[str, ...], dtypes: tuple[str | None, ...]) -> Any:
        """For arguments of these dtypes. A size has none."""
        typed = {name: dtype for name, dtype in zip(names, dtypes, strict=True) if dtype}
        return with_call_dtypes(self.knl, typed), names, ()

    def _derive_saving(self, wanted: Flags) -> Any:
        """This one with more outputs. The results are those that its gradient takes."""
        if not self.knl.tags:
            # If there is no gradient, only a backward pass should say so.
            with suppress(KernelgenError):
                forward, _, saved = split_passes(self._closed, *self._gradient_names(wanted))
                return self.knl if forward is self._closed else forward, self.names, saved
        return self.knl, self.names, ()

    def _derive_gradient(self, wanted: Flags, used: Flags, takes_saved: bool = False) -> Any:
        """It also takes a seed for each output, and then what was saved."""
        results, seeds = self._gradient_names(wanted)
        unused = [name for name, is_used in zip(seeds, used, strict=True) if not is_used]
        if takes_saved:
            _, knl, saved = split_passes(self._closed, results, seeds, unused)
        else:
            knl, saved = reverse_mode(self._closed, results, seeds, unused), ()
        knl, twins = without_twins(knl)
        results = {name: twins.get(result, result) for name, result in results.items()}
        return knl, (*self.names, *seeds.values(), *saved), map(results.get, self.names)

    def _gradient_names(self, wanted: Flags) -> tuple[dict[str, str], dict[str, str]]:
        namer = self._closed.namer()
        results = {name: namer.name(f"d_{name}") for name in self._chosen(wanted)}
        return results, {name: namer.name(f"d_{name}") for name in self.knl.outputs}

    def _derive_tangent(self, varying: Flags) -> Any:
        """It also takes a tangent for each argument that varies, and gives one for each output."""
        inputs = self._chosen(varying)
        names = derivative_names(self._closed, [*inputs, *self.knl.outputs])
        knl = forward_mode(self._closed, inputs, names)
        return knl, (*self.names, *map(names.get, inputs)), map(names.get, self.knl.outputs)

    def _derive_batch(self, varying: Flags) -> Any:
        """The outputs and the arguments that vary get a first axis."""
        knl = self._closed
        batched = list(dict.fromkeys([*self._chosen(varying), *knl.outputs]))
        return to_batched(knl, knl.namer().name("batch"), batched), self.names, ()

    def _chosen(self, flags: Iterable[bool]) -> list[str]:
        return [name for name, flag in zip(self.names, flags, strict=True) if flag]
