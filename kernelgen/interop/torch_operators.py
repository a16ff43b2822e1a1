"""An `Operator` in torch's dispatcher, with its rules for autograd and `torch.func`."""

from ast import literal_eval
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from hashlib import sha256
from itertools import compress, count
from typing import Any

import torch
from torch.overrides import has_torch_function

from kernelgen.analysis.arguments import outputs_in
from kernelgen.errors import ArgumentError
from kernelgen.interop.operators import Flags, Operator, Picker
from kernelgen.ir.cached import cached
from kernelgen.ir.dtypes import HALVES
from kernelgen.runtime import guards
from kernelgen.runtime.call_code import MISS
from kernelgen.runtime.device import Device
from kernelgen.runtime.devices import find_device
from kernelgen.runtime.foreign import Torch
from kernelgen.targets.names import ascii_name

_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter, bool, int, float, complex})
_is_tracked = Torch().is_tracked
_registrations: dict[str, Iterator[int]] = defaultdict(count)


class Family:
    """The operators that derive from one kernel, and the two through which tracers see them all.

    torch.compile keeps its code on disk, and finds the operators in it by their names. So a name
    stands for one kernel in every process, and an argument says which derivative is meant.
    """

    def __init__(self, root: Operator, check: Callable[[], None]) -> None:
        self._root, self._check = root, check
        digest = sha256(str(root.knl).encode()).hexdigest()[:16]
        self.name = (
            f"kernelgen::{ascii_name(root.knl.name)}_{digest}_{next(_registrations[digest])}"
        )
        self.member = cache(partial(TorchOperator, self))
        self._find = cache(self._follow_steps)
        parameters = "str steps, Tensor[] tensors, Scalar[] numbers, Tensor? floats"
        define = torch.library.custom_op
        self.compute = define(
            f"{self.name}_compute",
            self._compute,
            mutates_args=(),
            schema=f"({parameters}) -> Tensor[]",
        )
        self.compute.register_fake(self._allocate)
        self.compute.register_autograd(self._pull_back, setup_context=self._remember)
        schema = f"({parameters}, Tensor(a!)[] outputs) -> ()"
        self.update = define(
            f"{self.name}_update", self._update, mutates_args=["outputs"], schema=schema
        )

    def _follow_steps(self, steps: str) -> "TorchOperator":
        operator = self._root
        for step in literal_eval(steps):
            operator = operator.derive(*step).operator
        return self.member(operator)

    def _compute(self, steps: str, tensors: Any, numbers: Any, floats: Any) -> list[Any]:
        self._check()
        member = self._find(steps)
        return list(member.run(member.unpack(tensors, numbers, floats)))

    def _update(self, steps: str, tensors: Any, numbers: Any, floats: Any, outputs: Any) -> None:
        self._check()
        member = self._find(steps)
        names = [name for name in member.operator.names if name not in member.operator.updated]
        args = dict(zip(names, member.unpack(tensors, numbers, floats, names), strict=True))
        member.launch(args | dict(zip(member.operator.knl.outputs, outputs, strict=True)))

    def _allocate(self, steps: str, tensors: Any, numbers: Any, floats: Any) -> list[Any]:
        member = self._find(steps)
        return member.allocate(member.unpack(tensors, numbers, None))

    def _remember(self, ctx: Any, inputs: Any, output: Any) -> None:
        member = self._find(inputs[0])
        ctx.member = member
        member.remember(ctx, member.unpack(*inputs[1:]))

    def _pull_back(self, ctx: Any, seeds: Any) -> Any:
        is_array, is_wanted = ctx.member.operator.is_array, iter(ctx.needs_input_grad[1])
        wanted = tuple(each and next(is_wanted) for each in is_array)
        gradients = list(compress(ctx.member.pull_back(ctx, wanted, seeds), is_array))
        return None, gradients, [] if all(is_array) else None, None


class TorchOperator:
    """Its methods take `values`: a tensor or a number for each of the operator's names."""

    def __init__(self, family: Family, operator: Operator) -> None:
        self.family, self.operator = family, operator
        if not any(operator.is_array):
            raise ArgumentError("an operator needs at least one tensor, to know its device.")
        self._has_numbers = not all(operator.is_array)
        self._follow = cache(self._derive)
        self._general = self._make_function(
            forward=lambda *values: self.dispatch(values),
            setup_context=lambda ctx, values, output: self.remember(ctx, values),
            vmap=self._map_over,
        )
        """The form that `torch.func` takes."""
        self._quick = self._make_function(forward=self._forward)
        """This one costs half as much."""
        self._saving = self._make_function(forward=self._forward_and_save)

    def _make_function(self, **methods: Any) -> Any:
        """The class's name shows in `grad_fn` and in profiles."""
        methods |= {"backward": self._backward, "jvp": self._push_forward}
        members = {name: staticmethod(method) for name, method in methods.items()}
        function: Any = type(self.operator.knl.name, (torch.autograd.Function,), members)
        return function.apply

    def _derive(self, *step: Any) -> tuple["TorchOperator", Picker, Picker]:
        operator, pick_arguments, pick_results = self.operator.derive(*step)
        return self.family.member(operator), pick_arguments, pick_results

    def apply(self, values: Sequence[Any]) -> Sequence[Any]:
        """The outputs, as autograd and `torch.func` follow them."""
        is_recorded = torch.is_grad_enabled()
        if not is_recorded and (outputs := self._repeat(values)):
            return outputs
        try:
            recorded: Sequence[Any] = (self._saving if is_recorded else self._quick)(*values)
            return recorded
        except RuntimeError as error:
            # torch has no public way to ask whether one of `torch.func` is under way.
            if "setup_context" not in str(error):
                raise
        return tuple(self._general(*values))

    def dispatch(self, values: Sequence[Any]) -> Sequence[Any]:
        """The outputs, as modes, subclasses and tracers follow them."""
        if outputs := self._repeat(values):
            return outputs
        if _PLAIN.issuperset(map(type, values)) and not has_torch_function(values):
            outputs = self._eager(*values)
            return outputs if type(outputs) is tuple else outputs_in(outputs)
        return tuple(self.family.compute(*self._pack(values)))

    def _repeat(self, values: Sequence[Any]) -> Sequence[Any]:
        """The outputs of a call that is like the latest, and that nothing follows. Else none."""
        operator = self.operator
        if operator.updated or has_torch_function(values) or _is_intercepted():
            return ()
        if guards.pages:
            guards.raise_pending_failure()
        result = operator.repeat(dict(zip(operator.names, values)))  # noqa: B905
        return () if result is MISS else result if isinstance(result, tuple) else (result,)

    def dispatch_in_place(self, values: Sequence[Any]) -> Sequence[Any]:
        """Like `dispatch`, but the arrays that the kernel updates are the outputs."""
        operator, args = self.operator, dict(zip(self.operator.names, values, strict=True))
        outputs = dict(zip(operator.knl.outputs, self.allocate(values), strict=True))
        for name in operator.starts_as_zeros:
            outputs[name].zero_()
        outputs |= {name: args.pop(name) for name in operator.updated}
        self.family.update(*self._pack(list(args.values())), list(outputs.values()))
        return list(outputs.values())

    @cached
    def _eager(self) -> Any:
        """An operator with no lists and no rule for autograd: the dispatcher's shortest way."""
        name = f"{self.family.name}_eager_{next(_registrations[self.family.name])}"
        kinds = ("Tensor" if is_array else "Scalar" for is_array in self.operator.is_array)
        parameters = ", ".join(f"{kind} arg{at}" for at, kind in enumerate(kinds))
        results = ", ".join("Tensor" for _ in self.operator.knl.outputs)
        torch.library.define(name, f"({parameters}) -> ({results})")
        torch.library.impl(name, "default", lambda *values: as_returned(self.run(values)))
        torch.library.impl(name, "Autograd", torch.library.fallthrough_kernel)
        torch.library.register_fake(name, lambda *values: as_returned(self.allocate(values)))
        return find_operator(name)

    def _pack(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """The arguments of the family's operators.

        If a float is symbolic, all floats go in a tensor. torch.compile would otherwise compile
        again for each value that an opaque operator is given.
        """
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        numbers, floats = [value for value in values if not isinstance(value, torch.Tensor)], None
        if any(isinstance(number, torch.SymFloat) for number in numbers):
            one = torch.ones((), dtype=torch.float64, device="cpu")
            floats = torch.stack([one * number for number in numbers if _is_float(number)])
            numbers = [0.0 if _is_float(number) else number for number in numbers]
        return repr(self.operator.steps), tensors, numbers, floats

    def unpack(self, tensors: Any, numbers: Any, floats: Any, names: Any = None) -> list[Any]:
        if floats is not None:
            packed = iter(floats.tolist())
            numbers = [next(packed) if _is_float(number) else number for number in numbers]
        sources = {True: iter(tensors), False: iter(numbers)}
        kinds = zip(self.operator.names, self.operator.is_array, strict=True)
        return [next(sources[kind]) for name, kind in kinds if names is None or name in names]

    def run(self, values: Sequence[Any]) -> Sequence[Any]:
        args = dict(zip(self.operator.names, values, strict=True))
        for name in self.operator.updated:
            args[name] = args[name].clone(memory_format=torch.contiguous_format)
        return self.launch(args)

    def launch(self, args: dict[str, Any]) -> Sequence[Any]:
        def device() -> Device:
            return find_device(str(_common_device(list(args.values()))))

        return self.operator.run(args, device)

    def allocate(self, values: Sequence[Any]) -> list[Any]:
        """Uninitialised outputs, for sizes that may be symbolic."""
        _common_device(values)
        like, outputs = values[self.operator.is_array.index(True)], []
        for shape, dtype, strides in self.operator.describe_outputs(values, torch.sym_max):
            if strides is None:
                outputs.append(like.new_empty(shape, dtype=getattr(torch, dtype)))
            else:
                outputs.append(like.new_empty_strided(shape, strides, dtype=getattr(torch, dtype)))
        return outputs

    def _forward(self, ctx: Any, *values: Any) -> Sequence[Any]:
        self.remember(ctx, values)
        return self.dispatch(values)

    def _forward_and_save(self, ctx: Any, *values: Any) -> Sequence[Any]:
        if True not in (wanted := ctx.needs_input_grad):
            return self._forward(ctx, *values)
        member, _, pick_saved = self._follow("saving", wanted)
        count = len(self.operator.knl.outputs)
        # A choice by symbolic sizes would make torch.compile compile again when they change.
        if member._saves_wide_matrices and _PLAIN.issuperset(map(type, values)):
            if member.operator.saves_too_much(values, count):
                self.remember(ctx, values, is_plain=True)
                return self.dispatch(values)
        outputs = member.dispatch(values)
        self.remember(ctx, values, pick_saved(outputs), is_plain=True)
        return outputs[:count]

    @cached
    def _saves_wide_matrices(self) -> bool:
        """Whether, among outputs with several axes, some are 16-bit floats and some are not."""
        knl, dtypes = self.operator.knl, self.operator.output_dtypes
        return len({dtypes[n] in HALVES for n in knl.outputs if knl.named[n].shape[1:]}) > 1

    def remember(self, ctx: Any, values: Any, saved: Any = (), is_plain: bool = False) -> None:
        """`is_plain` says that nothing but autograd's reverse mode follows the values."""
        if self._has_numbers:
            ctx.numbers = [value for value in values if not isinstance(value, torch.Tensor)]
            values = list(compress(values, self.operator.is_array))
        ctx.save_for_backward(*values, *saved)
        ctx.save_for_forward(*values)
        ctx.set_materialize_grads(False)
        ctx.is_plain = is_plain

    def _recall(self, ctx: Any) -> tuple[Sequence[Any], Sequence[Any]]:
        """The values, and what the forward kernel saved."""
        tensors, count = ctx.saved_tensors, self.operator.is_array.count(True)
        values = self.unpack(tensors, ctx.numbers, None) if self._has_numbers else tensors[:count]
        return values, tensors[count:]

    def _backward(self, ctx: Any, *seeds: Any) -> Sequence[Any]:
        return self.pull_back(ctx, ctx.needs_input_grad, seeds)

    def pull_back(self, ctx: Any, wanted: Flags, seeds: Sequence[Any]) -> Sequence[Any]:
        values, saved = self._recall(ctx)
        used = tuple([seed is not None for seed in seeds])
        # What was saved has no derivatives of its own.
        is_final = ctx.is_plain and not torch.is_grad_enabled()
        member, pick, pick_results = self._follow(
            "gradient", wanted, used, is_final and bool(saved)
        )
        if False in used:
            # A seed of zeros would turn an infinite derivative into NaN, so these are not read.
            like = values[self.operator.is_array.index(True)]
            outputs = self.operator.describe_outputs(values, torch.sym_max)
            seeds = [
                like.new_zeros((), dtype=getattr(torch, dtype)).expand(shape) if s is None else s
                for s, (shape, dtype, _) in zip(seeds, outputs, strict=True)
            ]
        values = pick((*values, *seeds, *saved))
        if is_final and (gradients := member._repeat(values)):
            return pick_results(gradients)
        compute = member.dispatch if is_final and not any(map(_is_tracked, seeds)) else member.apply
        return pick_results(compute(values))

    def _push_forward(self, ctx: Any, *tangents: Any) -> Sequence[Any]:
        """It uses none of torch's own operations, which an outer `torch.func.jvp` would miss."""
        values, ctx.is_plain = self._recall(ctx)[0], False
        varying = tuple(tangent is not None for tangent in tangents)
        member, pick, pick_results = self._follow("tangent", varying)
        return pick_results(member.apply(pick((*values, *compress(tangents, varying)))))

    def _map_over(self, info: Any, axes: Sequence[int | None], *values: Any) -> Any:
        varying, batched = [], []
        for name, axis, value in zip(self.operator.names, axes, values, strict=True):
            if axis is None and name in self.operator.updated:
                axis, value = 0, value.expand(info.batch_size, *value.shape)
            varying.append(axis is not None)
            batched.append(value if axis is None else value.movedim(axis, 0))
        outputs = self._follow("batch", tuple(varying))[0].apply(batched)
        return outputs, (0,) * len(outputs)


def find_operator(name: str) -> Any:
    return getattr(torch.ops.kernelgen, name.removeprefix("kernelgen::")).default


def _define_probe() -> Any:
    """An operator that tells whether a dispatch mode or one of `torch.func` is under way.

    It costs a fraction of a call with tensors, which can go round the dispatcher if neither is.
    """
    torch.library.define(name := "kernelgen::is_intercepted", "() -> bool")
    torch.library.impl(name, "default", bool)
    for key in ("Python", "FuncTorchDynamicLayerFrontMode"):
        torch.library.impl(name, key, lambda: True)
    return find_operator(name)


_is_intercepted = _define_probe()


def as_returned(outputs: Sequence[Any]) -> Any:
    """As an operator returns them: a lone one is not in a tuple."""
    return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


def _is_float(number: Any) -> bool:
    return isinstance(number, float | torch.SymFloat)


def _common_device(values: Sequence[Any]) -> Any:
    devices = {value.device for value in values if isinstance(value, torch.Tensor)}
    if len(devices) > 1:
        raise ArgumentError(f"the tensors are on {' and '.join(sorted(map(str, devices)))}.")
    return devices.pop()
