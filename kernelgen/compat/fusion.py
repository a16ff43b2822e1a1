"""`fuse_kernels`: one kernel of several, which share the loops that have one name."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import kernelgen.api as kg
from kernelgen.compat.declarations import Declaration, GlobalArg, TemporaryVariable, auto
from kernelgen.compat.description import Description, rules_in
from kernelgen.compat.errors import InvalidValueError, LoopyError
from kernelgen.compat.inference import settled
from kernelgen.compat.recording import creation
from kernelgen.compat.signature import with_argument_order
from kernelgen.compat.steps import Step, fix_present_parameters
from kernelgen.compat.unit import TranslationUnit, require_unit
from kernelgen.frontend.loop_domains import Domain
from kernelgen.ir.expr import conjuncts
from kernelgen.ir.kernel import Namer


@creation
def fuse_kernels(
    kernels: Sequence[TranslationUnit],
    suffixes: Sequence[str] | None = None,
    data_flow: Iterable[tuple[str, int, int]] | None = None,
) -> TranslationUnit:
    """One kernel with the instructions of all, and their arguments in turn.

    Each entry of `data_flow` names a variable, the kernel that writes it, and one that waits.
    """
    units = list(map(require_unit, kernels))
    if not units:
        raise InvalidValueError("there are no kernels to fuse.")
    if suffixes and len(suffixes) != len(units):
        raise InvalidValueError(f"give one suffix for each of the {len(units)} kernels.")
    units = _kept_apart(units, suffixes or [""] * len(units))
    parts = _with_data_flow([unit.description for unit in units], data_flow or ())
    description = parts[0].copy(
        name="_and_".join(dict.fromkeys(unit.name for unit in units)),
        domains=_joined_domains([domain for part in parts for domain in part.domains]),
        instructions=tuple(each for part in parts for each in part.instructions),
        declared=_joined_declarations(parts),
        infers_arguments=True,
        assumptions=tuple(each for part in parts for each in part.assumptions),
        loop_priorities=tuple(order for part in parts for order in part.loop_priorities),
        block_orders=tuple(order for part in parts for order in part.block_orders),
    )
    dtypes: dict[str, str] = {}
    for name, dtype in (entry for unit in units for entry in unit.dtypes.items()):
        if dtypes.setdefault(name, dtype) != dtype:
            raise LoopyError(f"the kernels disagree on the dtype of '{name}'.")
    return units[0].copy(
        description=description,
        steps=_joined_steps(units),
        dtypes=dtypes,
        shared_storage=tuple(group for unit in units for group in unit.shared_storage),
        **{
            table: {key: value for unit in units for key, value in getattr(unit, table).items()}
            for table in ("callables_table", "separate_axes", "iname_labels")
        },
    )


def _kept_apart(units: list[TranslationUnit], suffixes: Sequence[str]) -> list[TranslationUnit]:
    """Each with names of its own for its instructions, temporaries and rules, and for the
    parameters that it has fixed otherwise than another."""
    fixed = list(map(_fixed_parameters, units))
    disputed = {
        name
        for values in fixed
        for name, value in values.items()
        for unit, others in zip(units, fixed, strict=True)
        if name in unit.description.names and others.get(name) != value
    }
    arguments = (unit.description.names - {*_private_names(unit.description)} for unit in units)
    names, ids, apart = Namer(set().union(*arguments)), Namer([]), []
    for unit, suffix, values in zip(units, suffixes, fixed, strict=True):
        private = [*_private_names(unit.description), *sorted(disputed & values.keys())]
        unit = unit.copy(description=_with_ids_from(ids, settled(unit.description)))
        apart.append(_renamed(unit, {name: names.name(name + suffix) for name in private}))
    return apart


def _fixed_parameters(unit: TranslationUnit) -> dict[str, Any]:
    steps = (step for step in reversed(unit.steps) if step.function is fix_present_parameters)
    return {name: value for step in steps for name, value in step.args[0].items()}


def _private_names(description: Description) -> list[str]:
    names = [n for n, each in description.declared.items() if isinstance(each, TemporaryVariable)]
    return names + sorted(rules_in(description.expressions))


def _with_ids_from(namer: Namer, description: Description) -> Description:
    ids = {each.id: namer.name(each.id) for each in description.instructions}
    return description.with_each(
        lambda each: each.copy(id=ids[each.id], depends_on=frozenset(map(ids.get, each.depends_on)))
    )


def _renamed(unit: TranslationUnit, names: Mapping[str, str]) -> TranslationUnit:
    def respell(text: str) -> str:
        return re.sub(r"(?<![\w.])\w+(?![\w.])", lambda word: names.get(word[0], word[0]), text)

    return unit.with_names(names).copy(steps=tuple(step.respelled(respell) for step in unit.steps))


def _with_data_flow(
    parts: list[Description], data_flow: Iterable[tuple[str, int, int]]
) -> list[Description]:
    for name, first, then in data_flow:
        if not {first, then} <= set(range(len(parts))):
            raise InvalidValueError(f"the data flow of '{name}' names a kernel that is not there.")
        writers = {each.id for each in parts[first].writers.get(name, ())}
        waiting = parts[then].matching(f"reads:{name} or writes:{name}")
        edited = (i.waiting_for(writers) if i in waiting else i for i in parts[then].instructions)
        parts[then] = parts[then].copy(instructions=tuple(edited))
    return parts


def _joined_domains(domains: list[Domain]) -> tuple[Domain, ...]:
    homes: dict[str, Domain] = {}
    for domain in domains:
        for other in {homes.setdefault(iname, domain) for iname in domain.inames}:
            if _as_set(other) != _as_set(domain):
                raise LoopyError(
                    f"'{domain.text}' shares a loop with '{other.text}', which differs."
                )
    return (*dict.fromkeys(homes.values()), *(each for each in domains if not each.inames))


def _as_set(domain: Domain) -> tuple[object, ...]:
    return set(domain.inames), set(conjuncts(domain.condition))


def _joined_declarations(parts: list[Description]) -> dict[str, Declaration | None]:
    """What the first kernel that has it only writes is no input, even if a later one reads it."""
    declared: dict[str, Declaration | None] = {}
    only_written: set[str] = set()
    for part in parts:
        only_written |= part.writers.keys() - part.read_names - declared.keys()
        for name, each in with_argument_order(part).declared.items():
            declared[name] = _joined(declared.get(name), each)
    for name in only_written & set().union(*(part.read_names for part in parts)):
        argument = declared[name] or GlobalArg(name, shape=auto)
        if isinstance(argument, GlobalArg) and argument.is_input is None:
            declared[name] = argument.copy(is_input=False)
    return declared


def _joined(first: Declaration | None, second: Declaration | None) -> Declaration | None:
    """One declaration with what either says."""
    if first is None or second is None:
        return first or second
    changes = {}
    for key, value in vars(second).items():
        known = getattr(first, key, ...)
        if known is None or (known is auto and value is not None):
            changes[key] = value
        elif key in ("dtype", "shape", "offset") and value is not None and value is not auto:
            if value != known:
                raise LoopyError(f"the kernels disagree on the {key} of '{first.name}'.")
    return first.copy(**changes)


def _joined_steps(units: list[TranslationUnit]) -> tuple[Step, ...]:
    """Those that several have count once. One that changes an argument must suit all of them."""
    steps: list[Step] = []
    for unit in units:
        steps += [step for step in unit.steps if step not in steps]
    for step in steps:
        for unit in (unit for unit in units if step not in unit.steps):
            changes_argument = step.function in (kg.rename_argument, kg.split_array_axis)
            is_shared = changes_argument and step.words & unit.description.names
            if is_shared or step.function is kg.to_batched:
                raise LoopyError(
                    f"{step.function.__name__} was applied to only some of the kernels, but would "
                    "change all. Apply it after fuse_kernels."
                )
    return tuple(steps)
