"""Making kernels, and merging those that call each other."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from kernelgen.compat.arrays import axis_tags, separate_axes
from kernelgen.compat.declarations import (
    Declaration,
    GlobalArg,
    TemporaryVariable,
    auto,
    declarations_in,
)
from kernelgen.compat.description import Description, Instruction
from kernelgen.compat.errors import InvalidValueError, LoopyError
from kernelgen.compat.instructions import Reader, convert_instructions
from kernelgen.compat.recording import creation
from kernelgen.compat.targets import Options, PyOpenCLTarget, TargetBase, make_options
from kernelgen.compat.transforms import fix_parameters, tag_array_axes
from kernelgen.compat.unit import TranslationUnit, require_unit
from kernelgen.frontend.domains import parse_assumptions, parse_domains
from kernelgen.frontend.einsum import read_einsum
from kernelgen.frontend.expressions import Scope
from kernelgen.frontend.loop_domains import Domain
from kernelgen.frontend.syntax import bare_names
from kernelgen.ir.dtypes import dtype_name
from kernelgen.ir.source import Line

LOOPY_USE_LANGUAGE_VERSION_2018_2 = MOST_RECENT_LANGUAGE_VERSION = (2018, 2)
VERSION, VERSION_TEXT = (2025, 2), "2025.2"
"""The loopy that this follows."""
DATA_MODEL_VERSION = "kernelgen.compat-1"
"""Clients key their caches of kernels by it."""


@creation
def make_kernel(
    domains: Any,
    instructions: Any,
    kernel_data: Any = (...,),
    *,
    temporary_variables: Mapping[str, TemporaryVariable] | None = None,
    substitutions: Mapping[str, Any] | None = None,
    default_order: Any = "C",
    default_offset: Any = None,
    assumptions: Any = "",
    silenced_warnings: Any = (),
    options: str | Mapping[str, Any] | Options = "",
    target: TargetBase | None = None,
    seq_dependencies: bool = False,
    fixed_parameters: Mapping[str, Any] | None = None,
    lang_version: tuple[int, int] | None = None,
    index_dtype: Any = None,
    name: str | None = None,
    loop_priority: Iterable[Sequence[str]] | None = None,
    tags: Iterable[Any] | None = None,
    iname_slab_increments: Mapping[str, tuple[int, int]] | None = None,
    **unsupported: Any,
) -> TranslationUnit:
    """A kernel from loopy's text or instruction objects. There are no warnings to silence."""
    if given := [option for option, value in unsupported.items() if value]:
        raise LoopyError(f"make_kernel's option '{given[0]}' is not supported.")
    if lang_version not in (None, MOST_RECENT_LANGUAGE_VERSION):
        raise LoopyError(f"the language version is (2018, 2), not {lang_version}.")
    if default_offset not in (None, 0, auto):
        raise LoopyError(f"the default_offset is 0 or lp.auto, not {default_offset}.")
    if default_order not in ("C", "F", auto):
        raise LoopyError(f"the default_order is 'C' or 'F', not {default_order!r}.")
    text, loops = Reader(instructions, (substitutions or {}).values()), read_domains(domains)
    entries = [*declarations_in(kernel_data), *(temporary_variables or {}).values()]
    declared = _declared(entries, text.temporaries)
    inames = (iname for domain in loops for iname in domain.inames)
    converted = convert_instructions(text.statements, text.rules, inames, declared)
    description = Description(
        name or "loopy_kernel",
        loops,
        _chained(converted) if seq_dependencies else converted,
        declared,
        infers_arguments="..." in entries,
        assumptions=parse_assumptions(str(assumptions or "")),
        loop_priorities=tuple(map(tuple, loop_priority or ())),
        block_orders=tuple(dict.fromkeys(text.block_orders)),
        default_order="F" if default_order == "F" else "C",
        index_dtype=dtype_name(index_dtype or "int32", "indices"),
    )
    for id, old, new in text.duplications:
        description = description.with_loop_duplicated([id], old, new)
    separate = {
        name: axes
        for name, each in declared.items()
        if isinstance(each, GlobalArg) and (axes := separate_axes(each.dim_tags or ()))
    }
    unit = TranslationUnit(
        description,
        separate_axes=separate,
        target=target or PyOpenCLTarget(),
        options=make_options(options),
        tags=frozenset(tags or ()),
    ).copy(iname_slab_increments=iname_slab_increments)
    return fix_parameters(unit, **fixed_parameters or {})


@creation
def make_function(*args: Any, **kwargs: Any) -> TranslationUnit:
    """A kernel for others to call once they are merged with it."""
    return make_kernel(*args, **kwargs).copy(is_entrypoint=False)


def read_domains(domains: Any) -> tuple[Domain, ...]:
    # isl stops reading where a set ends, and loopy's users have left braces after that.
    listed = domains if isinstance(domains, list | tuple) else [domains]
    parsed = parse_domains([re.sub(r"\}[\s}]*\}", "}", str(each)) for each in listed])
    return tuple(each.converted(Scope(sizes=bare_names(each.condition))) for each in parsed)


def _chained(instructions: tuple[Instruction, ...]) -> tuple[Instruction, ...]:
    final = [each.copy(dependences_are_final=True) for each in instructions]
    later = (each.waiting_for([last.id]) for last, each in pairwise(final))
    return (*final[:1], *later)


def _declared(
    entries: list[Declaration | str], temporaries: dict[str, Any]
) -> dict[str, Declaration | None]:
    declared: dict[str, Declaration | None] = {}
    added = (TemporaryVariable(name, dtype, auto) for name, dtype in temporaries.items())
    for entry in (*entries, *added):
        name = entry if isinstance(entry, str) else entry.name
        if name in declared:
            raise LoopyError(f"'{name}' is declared twice.")
        if name != "...":
            declared[name] = None if isinstance(entry, str) else entry
    return declared


@creation
def make_einsum(spec: str, arg_names: Sequence[str], **options: Any) -> TranslationUnit:
    """The kernel for `numpy.einsum(spec, ...)`. It writes `out`; the loop `i` has the size `Ni`."""
    domains, target, value = read_einsum(spec, arg_names)
    line = Line(1, f"{target} = {value}")
    instruction = Instruction("insn", line, (target,), (value,), within_inames=target.names)
    fixed = options.pop("fixed_parameters", None)
    unit = make_kernel([], [], **options)
    unit = unit.described(domains=tuple(domains), instructions=(instruction,))
    return fix_parameters(unit, **fixed or {})


@creation
def make_copy_kernel(new_dim_tags: Any, old_dim_tags: Any = None) -> TranslationUnit:
    """A kernel that copies `input` to `output`, which has another layout."""
    tags = axis_tags(new_dim_tags), axis_tags(old_dim_tags or ["c"] * len(axis_tags(new_dim_tags)))
    axes = range(len(tags[0]))
    index = ", ".join(f"i{axis}" for axis in axes)
    domains = [f"{{[i{axis}]: 0<=i{axis}<n{axis}}}" for axis in axes]
    unit = make_kernel(domains, f"output[{index}] = input[{index}]")
    return tag_array_axes(tag_array_axes(unit, "output", tags[0]), "input", tags[1])


@creation
def merge(translation_units: Sequence[TranslationUnit]) -> TranslationUnit:
    """One unit in which the kernels can call each other. The first entry point is its own."""
    kernels: dict[str, TranslationUnit] = {}
    for unit in map(require_unit, translation_units):
        for each in (unit, *unit.callables_table.values()):
            if kernels.setdefault(each.name, each).description is not each.description:
                raise LoopyError(f"two different kernels have the name '{each.name}'.")
    if not kernels:
        raise InvalidValueError("there are no kernels to merge.")
    main = max(kernels.values(), key=lambda each: each.is_entrypoint)
    return main.copy(callables_table={n: k for n, k in kernels.items() if k is not main})
