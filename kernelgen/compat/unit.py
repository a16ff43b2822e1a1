"""The kernel object: a description, and the native transforms to apply to what is built from it."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

import kernelgen.api as kg
from kernelgen.analysis.types import checked_dtypes
from kernelgen.compat.arrays import tables
from kernelgen.compat.build import build
from kernelgen.compat.calls import call_by_keywords
from kernelgen.compat.declarations import Declaration, TemporaryVariable
from kernelgen.compat.description import Description, Instruction
from kernelgen.compat.dtypes import with_loopy_dtypes
from kernelgen.compat.errors import (
    DependencyCycleFound,
    InvalidValueError,
    LoopyError,
    as_loopy_errors,
)
from kernelgen.compat.execution import Executor
from kernelgen.compat.inference import settled
from kernelgen.compat.instructions import with_instructions
from kernelgen.compat.lockstep import check_entered_once, repeated_loops, unordered_loops
from kernelgen.compat.scatters import with_scatters_in_order
from kernelgen.compat.signature import declaration_of, declarations_of, with_arguments
from kernelgen.compat.steps import (
    Step,
    fix_present_parameters,
    native_options,
    peel_loops,
    with_fissions_in_text,
)
from kernelgen.compat.storage import check_shared_storage
from kernelgen.compat.syntax import LINEAR
from kernelgen.compat.targets import Options, PyOpenCLTarget, TargetBase
from kernelgen.errors import did_you_mean
from kernelgen.ir.cached import cached
from kernelgen.ir.dtypes import dtype_name, numpy_dtype
from kernelgen.ir.expr import Const, Op, Var
from kernelgen.ir.kernel import Namer
from kernelgen.lower.lower import lower
from kernelgen.lower.machine import MACHINES

Result = TypeVar("Result")
_BUILT = ("linked", "plain", "scheduled")
"""What a unit keeps of its native kernel."""


class Call(NamedTuple):
    """A call of one of the package's public functions."""

    function: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Iname(NamedTuple):
    name: str
    tags: frozenset[Any]


class Linked(NamedTuple):
    """A settled description, in which each call names its callee by a prefix of its own."""

    description: Description
    callees: Mapping[str, "TranslationUnit"]


@dataclass(frozen=True, eq=False, repr=False)
class TranslationUnit:
    """A kernel and those that it may call. It serves for loopy's `LoopKernel` too.

    A transform adds a step, and costs no more than the native one. Only a change to the meaning,
    which goes into the description, makes the native kernel be built again.
    """

    description: Description
    steps: tuple[Step, ...] = ()
    dtypes: Mapping[str, str] = field(default_factory=dict)
    callables_table: Mapping[str, "TranslationUnit"] = field(default_factory=dict)
    is_entrypoint: bool = True
    separate_axes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The axes along which an argument is passed as a list of arrays."""
    shared_storage: tuple[tuple[str, ...], ...] = ()
    target: TargetBase = field(default_factory=PyOpenCLTarget)
    options: Options = field(default_factory=Options)
    lockstep: frozenset[str] = frozenset()
    tags: frozenset[Any] = frozenset()
    iname_labels: Mapping[str, frozenset[Any]] = field(default_factory=dict)
    history: tuple[Call, ...] = ()
    """The call that made it, and those that have changed it since."""

    def copy(self, **changes: Any) -> "TranslationUnit":
        changes.setdefault("history", (*self.history, Call("copy", (), dict(changes))))
        description = changes.get("description", self.description)
        if "name" in changes:
            description = description.copy(name=changes.pop("name"))
        if "instructions" in changes:
            description = self._with_instructions(description, changes.pop("instructions"))
        if "args" in changes:
            description = with_arguments(description, self.arg_dict, changes.pop("args"))
        if description is not self.description:
            changes["description"] = description
        changes.pop("silenced_warnings", None)
        if slabs := changes.pop("iname_slab_increments", None):
            changes["steps"] = (*changes.get("steps", self.steps), Step(peel_loops, (slabs,), {}))
        if unknown := changes.keys() - self.__dataclass_fields__.keys():
            raise LoopyError(
                f"a kernel's '{min(unknown)}' cannot be replaced. Make the kernel anew."
            )
        new = replace(self, **changes)
        if changes.keys().isdisjoint(("description", "steps", "callables_table", "lockstep")):
            vars(new).update({name: vars(self)[name] for name in _BUILT if name in vars(self)})
        return new

    def _with_instructions(self, description: Description, given: Iterable[Any]) -> Description:
        """One that is given back with the loops that it was shown in keeps those of its text."""
        with as_loopy_errors():
            written = {each.id: each.within_inames for each in settled(description).instructions}
            shown, items = self.id_to_insn, []
            for each in given:
                if isinstance(each, Instruction) and each.id in shown:
                    if each.within_inames == shown[each.id].within_inames:
                        each = each.copy(within_inames=written[each.id])
                items.append(each)
            return with_instructions(description, items)

    def with_names(self, names: Mapping[str, str]) -> "TranslationUnit":
        """With other names for some variables of its text. The steps stay as they are."""

        def rename(name: str) -> str:
            return names.get(name, name)

        return self.copy(
            description=self.description.renamed(names),
            dtypes={rename(name): dtype for name, dtype in self.dtypes.items()},
            separate_axes={rename(name): axes for name, axes in self.separate_axes.items()},
            shared_storage=tuple(tuple(map(rename, group)) for group in self.shared_storage),
        )

    def described(self, **changes: Any) -> "TranslationUnit":
        return self.copy(description=self.description.copy(**changes))

    def then(
        self, function: Callable[..., kg.Kernel], /, *args: Any, **kwargs: Any
    ) -> "TranslationUnit":
        """The kernel after a native transform."""
        step = Step(function, args, native_options(kwargs))
        new = replace(self, steps=(*self.steps, step))
        if not self.awaits_merge:
            # As in loopy, a cycle is an error only if it is still there when code is generated.
            with suppress(DependencyCycleFound), as_loopy_errors():
                done = step.apply(self.scheduled)
                vars(new).update(linked=self.linked, plain=self.plain, scheduled=done)
        return new

    @property
    def awaits_merge(self) -> bool:
        """Whether it calls a kernel that it does not have yet, so that it cannot be built."""
        return not self.description.called <= {*self.callables_table, "indexof", LINEAR}

    @cached
    def linked(self) -> Linked:
        with as_loopy_errors():
            description = settled(self.description)
        instructions, declared = list(description.instructions), dict(description.declared)
        callees, namer = {}, Namer(())
        for position, each in enumerate(instructions):
            if each.call and each.call.callee in self.callables_table:
                prefix = namer.name(each.call.callee)
                callee = callees[prefix] = self._callee(each.call.callee, prefix)
                inner = callee.linked.description
                if inner.index_dtype != description.index_dtype:
                    raise LoopyError(f"'{self.name}' and '{inner.name}' differ in index_dtype.")
                for name, table in (constants := tables(inner)).items():
                    label = f"{prefix}_{name}"
                    declared[label] = TemporaryVariable(label, initializer=table)
                knl = callee.scheduled
                instructions[position] = call_by_keywords(each, prefix, inner, knl, constants)
        description = description.copy(instructions=tuple(instructions), declared=declared)
        return Linked(description, callees)

    def _callee(self, name: str, prefix: str) -> "TranslationUnit":
        inside = (iname for iname in self.lockstep if iname.startswith(f"{prefix}_"))
        return self.callables_table[name].copy(
            callables_table={n: k for n, k in self.callables_table.items() if n != name},
            lockstep=frozenset(iname.removeprefix(f"{prefix}_") for iname in inside),
        )

    @cached
    def plain(self) -> kg.Kernel:
        """The native kernel before any transform, with its calls inlined."""
        description, callees = self.linked
        with as_loopy_errors():
            kernels = {name: kg.add_dtypes(k.scheduled, k.dtypes) for name, k in callees.items()}
            return build(description, kernels, self.lockstep)

    @cached
    def scheduled(self) -> kg.Kernel:
        """The native kernel, with only the dtypes that were declared."""
        return self._transformed(self.plain)

    def _transformed(self, knl: kg.Kernel) -> kg.Kernel:
        with as_loopy_errors():
            for step in self._all_steps():
                knl = step.apply(knl)
        return knl

    def _all_steps(self) -> list[Step]:
        """Those that the callees bring along, and then its own."""
        callees = self.linked.callees.items()
        return [*(step for prefix, each in callees for step in each._steps_at(prefix)), *self.steps]

    def _steps_at(self, prefix: str) -> Iterator[Step]:
        """Its loop transforms, with the names that its loops have once it is inlined."""
        inames = "|".join((*self.plain.inames, *self.description.home)) or "(?!)"
        iname = re.compile(rf"(?<![\w.:])(?:{inames})(?:_\w+)?(?![\w.])")

        for step in self._all_steps():
            name = step.function.__name__
            if "iname" in name or "loops" in name:
                yield step.respelled(partial(iname.sub, rf"{prefix}_\g<0>"))
            elif step.function not in (fix_present_parameters, kg.assume):
                raise LoopyError(
                    f"'{self.name}' is inlined, and only transforms of loops go along with it. "
                    f"Apply {name.lstrip('_')} after merge, to the names '{prefix}_*'."
                )

    def to_native(self) -> kg.Kernel:
        """The native kernel that computes the same. Each input needs a dtype."""
        return self.checked_by(_verified, {})

    def checked_by(self, use: Callable[[kg.Kernel], Result], dtypes: Mapping[str, str]) -> Result:
        """`use(native)`, where `use` runs the checker. Threads go in lockstep if they have to."""
        with as_loopy_errors():
            try:
                return use(self._nested_once(dtypes))
            except kg.ScheduleError as refusal:
                for make_kernel in self._other_readings(dtypes):
                    with suppress(kg.KernelgenError):
                        if knl := make_kernel():
                            return use(knl)
                raise refusal from None

    def _other_readings(
        self, dtypes: Mapping[str, str]
    ) -> Iterator[Callable[[], kg.Kernel | None]]:
        units = (self, *self.callables_table.values())
        barriers = {i.barrier for unit in units for i in unit.description.instructions if i.barrier}
        threads, everything = unordered_loops(self.scheduled)
        is_global = "global" in barriers or repeated_loops(self.scheduled)
        for lockstep in filter(None, dict.fromkeys([threads, everything if is_global else None])):
            yield partial(self.copy(lockstep=lockstep)._nested_once, dtypes)
        fissioned, steps = with_fissions_in_text(self.description, self.steps)
        if steps != self.steps:
            unit = self.copy(description=fissioned, steps=steps)
            yield partial(unit.checked_by, _verified, dtypes)
        description = self.description
        is_mapped = any(call.function == "map_domain" for call in self.history)
        if is_mapped and not (description.loop_priorities or description.block_orders):
            # The text leaves the order open, and the priorities of new loops may imply the other.
            reverse = tuple(reversed(description.home))
            yield partial(self.described(loop_priorities=(reverse,))._nested_once, dtypes)
        widest = self.copy(lockstep=everything)
        yield lambda: with_scatters_in_order(widest._nested_once(dtypes), everything)
        if not barriers:
            yield lambda: with_scatters_in_order(self._nested_once(dtypes), None)

    def _nested_once(self, dtypes: Mapping[str, str]) -> kg.Kernel:
        return check_entered_once(self.typed(dtypes))

    def typed(self, dtypes: Mapping[str, str]) -> kg.Kernel:
        """The native kernel with loopy's dtypes, as far as `dtypes` and its own decide them."""
        knl, description = self.scheduled, self.linked.description
        check_shared_storage(knl, description, self.shared_storage)
        declared = (d for d in description.declared.values() if d and d.name in knl.sizes)
        typed = (each for each in declared if each.dtype is not None)
        sizes = {each.name: dtype_name(each.dtype, f"'{each.name}'") for each in typed}
        given = {**sizes, **dtypes, **self.dtypes}
        renamings = [step.args[:2] for step in self.steps if step.function is kg.rename_argument]
        return with_loopy_dtypes(
            self.plain, knl, self._transformed, given, description.index_dtype, renamings
        )

    def executor(self, *context: Any, entrypoint: str | None = None) -> Executor:
        name = entrypoint or self.name
        if name not in self._executors:
            unit = self.with_entrypoints(name) if entrypoint else self
            self._executors[name] = Executor(
                unit.linked.description,
                unit.scheduled,
                unit._verified_for,
                unit.target.language,
                unit.options,
                unit.separate_axes,
            )
        return self._executors[name]

    @cached
    def _executors(self) -> dict[str, Executor]:
        return {}

    def _verified_for(self, dtypes: Mapping[str, str], sizes: Mapping[str, int]) -> kg.Kernel:
        if not sizes:
            return self.checked_by(_verified, dtypes)
        # The builder must know them too, to tell which loops own a temporary's values.
        description = self.description
        known = (Op("equal", (Var(n), Const(sizes[n]))) for n in sizes if n in description.names)
        unit = self.described(assumptions=(*description.assumptions, *known))
        return unit.then(fix_present_parameters, sizes).checked_by(_verified, dtypes)

    def __call__(self, *queue: Any, entrypoint: str | None = None, **args: Any) -> Any:
        """Run it. Returns an event, and the outputs as a tuple or, with `return_dict`, by name."""
        return self.executor(entrypoint=entrypoint)(*queue, **args)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in self.__dataclass_fields__}

    def __getitem__(self, name: str) -> "TranslationUnit":
        if name == self.name:
            return self
        if name not in self.callables_table:
            hint = did_you_mean(name, [self.name, *self.callables_table])
            raise InvalidValueError(f"there is no kernel '{name}'.{hint}")
        return self.callables_table[name]

    def with_kernel(self, kernel: "TranslationUnit") -> "TranslationUnit":
        if kernel.name != self.name:
            return self.copy(callables_table={**self.callables_table, kernel.name: kernel})
        callees = {**kernel.callables_table, **self.callables_table}
        return kernel if callees == kernel.callables_table else kernel.copy(callables_table=callees)

    def with_entrypoints(self, names: Any) -> "TranslationUnit":
        listed = names.split(",") if isinstance(names, str) else list(names)
        if len(listed) != 1:
            raise LoopyError("there is one entry point. Choose among several with `entrypoint=`.")
        chosen, kernels = self[listed[0]], {**self.callables_table, self.name: self}
        others = {name: each for name, each in kernels.items() if each is not chosen}
        return chosen.copy(callables_table=others, is_entrypoint=True)

    @property
    def default_entrypoint(self) -> "TranslationUnit":
        return self

    @property
    def entrypoints(self) -> frozenset[str]:
        return frozenset([self.name] if self.is_entrypoint else [])

    @property
    def name(self) -> str:
        return self.description.name

    @property
    def index_dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.description.index_dtype)

    @cached
    def instructions(self) -> list[Instruction]:
        """Those of the text, with their dependences, and the loops that they are in now."""
        with as_loopy_errors():
            instructions = settled(self.description).instructions
        last = {s.id: s for s in self.scheduled.statements} if self.steps else {}
        return [
            each.copy(within_inames=frozenset(last[each.id].inames)) if each.id in last else each
            for each in instructions
        ]

    @property
    def id_to_insn(self) -> dict[str, Instruction]:
        return {each.id: each for each in self.instructions}

    def insn_inames(self, insn: str | Instruction) -> frozenset[str]:
        return (self.id_to_insn[insn] if isinstance(insn, str) else insn).within_inames

    def all_inames(self) -> frozenset[str]:
        return frozenset(self.scheduled.inames) | self.scheduled.inames_in_rules

    def iname_tags(self, iname: str) -> frozenset[Any]:
        """Its labels, and its tag as text."""
        tag = self.scheduled.tags.get(iname)
        return self.iname_labels.get(iname, frozenset()).union([tag] if tag else [])

    def iname_tags_of_type(self, iname: str, kinds: Any) -> frozenset[Any]:
        return frozenset(tag for tag in self.iname_tags(iname) if isinstance(tag, kinds))

    @property
    def inames(self) -> dict[str, Iname]:
        return {name: Iname(name, self.iname_tags(name)) for name in self.all_inames()}

    def all_params(self) -> frozenset[str]:
        description = self.description
        names = description.parameters(description.home).difference(description.home)
        return frozenset(names.intersection(self.scheduled.named))

    def get_written_variables(self) -> frozenset[str]:
        return frozenset(self.description.writers)

    def get_read_variables(self) -> frozenset[str]:
        return self.description.read_names

    def get_grid_size_upper_bounds(self, *callables: Any) -> tuple[tuple[str, ...], ...]:
        """The number of blocks along each axis, and of threads, for each launch in turn."""
        program = self.checked_by(lambda knl: lower(knl, MACHINES["opencl"]), {})
        grids = (tuple(str(loop.count) for loop in each.grid) for each in program.launches)
        blocks = (tuple(str(loop.count) for loop in each.block) for each in program.launches)
        return max(grids, key=len, default=()), max(blocks, key=len, default=())

    def tagged(self, tags: Any) -> "TranslationUnit":
        return self.copy(tags=self.tags.union(tags if isinstance(tags, Iterable) else [tags]))

    def without_tags(self, tags: Any) -> "TranslationUnit":
        return self.copy(tags=self.tags.difference(tags if isinstance(tags, Iterable) else [tags]))

    def tags_of_type(self, kind: type) -> frozenset[Any]:
        return frozenset(tag for tag in self.tags if isinstance(tag, kind))

    @cached
    def arg_dict(self) -> dict[str, Declaration]:
        return declarations_of(self.linked.description, self.typed({}))

    @property
    def args(self) -> list[Declaration]:
        return list(self.arg_dict.values())

    @property
    def temporary_variables(self) -> dict[str, Any]:
        knl = self.typed({})
        temporaries = (*knl.temporaries, *(knl.named[name] for name in tables(self.description)))
        return {each.label: declaration_of(each, self.description) for each in temporaries}

    def stringify(self, *what: Any, **details: Any) -> str:
        """The loop nest, whose order says all that loopy's dependences do."""
        if not self.awaits_merge:
            with suppress(DependencyCycleFound):
                return str(self.scheduled)
        domains = (domain.text for domain in self.description.domains)
        return "\n".join((*domains, *map(str, self.description.instructions)))

    __str__ = stringify

    def __repr__(self) -> str:
        return f"<TranslationUnit {self.name}>"


def _verified(knl: kg.Kernel) -> kg.Kernel:
    checked_dtypes(knl)
    kg.verify(knl)
    return knl


def require_unit(kernel: object) -> TranslationUnit:
    if not isinstance(kernel, TranslationUnit):
        raise InvalidValueError(
            f"expected a kernel from kernelgen.compat, not {type(kernel).__name__}."
        )
    return kernel
