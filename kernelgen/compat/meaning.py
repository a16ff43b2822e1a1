"""loopy's transforms that are part of what a kernel says: its order, its loops, its arguments."""

from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise
from typing import Any

import kernelgen.api as kg
from kernelgen.compat.arrays import sizes_in_shapes
from kernelgen.compat.description import Instruction, unused_name
from kernelgen.compat.errors import LoopyError
from kernelgen.compat.inference import settled
from kernelgen.compat.instructions import tag_name
from kernelgen.compat.pipeline import add_inames_for_unused_hw_axes, infer_unknown_types
from kernelgen.compat.recording import transform
from kernelgen.compat.signature import argument_names, with_argument_order
from kernelgen.compat.steps import Step
from kernelgen.compat.syntax import parse_loopy
from kernelgen.compat.targets import make_options
from kernelgen.compat.unit import TranslationUnit
from kernelgen.errors import did_you_mean
from kernelgen.frontend.domains import parse_assumptions
from kernelgen.frontend.expressions import Scope, convert
from kernelgen.ir.dtypes import dtype_name
from kernelgen.ir.ordering import topological_order
from kernelgen.ir.source import Line
from kernelgen.ir.tags import AUTO, AXES
from kernelgen.transforms.lookup import find_inames, matching, names_in, pairs_in


@transform
def add_dtypes(kernel: TranslationUnit, dtype_dict: Mapping[Any, Any]) -> TranslationUnit:
    description = kernel.description
    is_built = kernel.steps and not kernel.awaits_merge
    known = {each.label for each in kernel.scheduled.variables} if is_built else description.names
    dtypes = dict(kernel.dtypes)
    for name, given in pairs_in(dtype_dict, "names with dtypes, like {'a,b': np.float32}"):
        sizes = () if is_built or name in known else sizes_in_shapes(description).values()
        if name not in known.union(*sizes):
            raise LoopyError(f"there is no variable '{name}'.{did_you_mean(name, known)}")
        declared = getattr(description.declared.get(name), "dtype", None)
        earlier = dtypes.get(name) if declared is None else dtype_name(declared, f"'{name}'")
        dtypes[name] = dtype_name(given, f"'{name}'")
        if earlier not in (None, dtypes[name]):
            raise LoopyError(f"'{name}' is {earlier} already, and cannot be {dtypes[name]}.")
    return kernel.copy(dtypes=dtypes)


@transform
def add_and_infer_dtypes(
    prog: TranslationUnit,
    dtype_dict: Mapping[Any, Any],
    expect_completion: bool = False,
    kernel_name: str | None = None,
) -> TranslationUnit:
    """The rest is inferred when it is needed."""
    typed = prog.with_kernel(add_dtypes(prog[kernel_name or prog.name], dtype_dict))
    return infer_unknown_types(typed, expect_completion)


@transform
def assume(kernel: TranslationUnit, assumptions: Any) -> TranslationUnit:
    """Unlike loopy's, each call checks it."""
    text = str(assumptions or "")
    if kernel.steps:
        return kernel.then(kg.assume, text)
    return kernel.described(assumptions=kernel.description.assumptions + parse_assumptions(text))


@transform
def set_options(kernel: TranslationUnit, given: Any = None, /, **options: Any) -> TranslationUnit:
    return kernel.copy(options=kernel.options.copy(**vars(make_options(given)) | options))


@transform
def prioritize_loops(kernel: TranslationUnit, loop_priority: Any) -> TranslationUnit:
    """Nest loops in this order where they hold the same instructions.

    For the loops of the text this defines the order, as in loopy. For loops that transforms made,
    the checker refuses an order that changes the result.
    """
    inames, description = names_in(loop_priority), kernel.description
    written = tuple(iname for iname in inames if iname in description.home)
    if len(written) > 1:
        kernel = kernel.described(loop_priorities=(*description.loop_priorities, written))
    return kernel.then(_nest_loops, inames) if kernel.steps or written != inames else kernel


def _nest_loops(knl: kg.Kernel, inames: tuple[str, ...]) -> kg.Kernel:
    # loopy splits an `l.auto` loop at once, and its users name the parts.
    automatic = tuple(f"{iname}_" for iname, tag in knl.tags.items() if tag == AUTO)
    knl, inames = find_inames(knl, [i for i in inames if not i.startswith(automatic)])
    with_same_body: dict[tuple[int, ...], list[str]] = {}
    for iname in inames:
        body = tuple(at for at, statement in enumerate(knl.statements) if iname in statement.inames)
        with_same_body.setdefault(body, []).append(iname)
    for group in (group for group in with_same_body.values() if group[1:]):
        knl = kg.prioritize_loops(knl, group)
    return knl


def find_instructions(kernel: TranslationUnit, insn_match: str | None) -> list[Instruction]:
    return kernel.description.copy(instructions=tuple(kernel.instructions)).matching(insn_match)


def _matching(kernel: TranslationUnit, match: str | None) -> list[Instruction]:
    """Only a match of loops needs the kernel to be built."""
    is_of_loops = "iname" in (match or "")
    return find_instructions(kernel, match) if is_of_loops else kernel.description.matching(match)


def _matching_ids(kernel: TranslationUnit, match: str | None) -> set[str]:
    if not (found := _matching(kernel, match)):
        raise LoopyError(f"no instruction of the kernel's text matches '{match}'.")
    return {each.id for each in found}


def _edited(
    kernel: TranslationUnit, match: str | None, edit: Callable[[Instruction], Instruction]
) -> TranslationUnit:
    """As in loopy, the other instructions keep the loops that were inferred for them."""
    ids, description = _matching_ids(kernel, match), settled(kernel.description)
    return kernel.copy(description=description.with_each(lambda i: edit(i) if i.id in ids else i))


def _matches_only_fetches(kernel: TranslationUnit, match: str) -> bool:
    if not kernel.steps or _matching(kernel, match):
        return False
    statements = kernel.scheduled.statements
    return all(each.serves for each in filter(matching(kernel.scheduled, match), statements))


def _written_inames(kernel: TranslationUnit, inames: Any) -> frozenset[str]:
    names = frozenset(names_in(inames))
    if unwritten := names.difference(kernel.description.home):
        raise LoopyError(
            f"'{min(unwritten)}' is not a loop of the kernel's text. Which loops an instruction is "
            "in is part of its meaning, so say it before the loops are transformed."
        )
    return names


@transform
def add_inames_to_insn(kernel: TranslationUnit, inames: Any, insn_match: str) -> TranslationUnit:
    """A fetch stays where it is, as does an instruction that is only to repeat along hardware
    axes: the checker places it, and repeating it changes nothing."""
    if _matches_only_fetches(kernel, insn_match):
        return kernel
    made = set(names_in(inames)).difference(kernel.description.home)
    if made and all(kernel.scheduled.tags.get(iname) in AXES for iname in made):
        kernel = add_inames_for_unused_hw_axes(kernel, insn_match)
        inames = set(names_in(inames)) - made
    added = _written_inames(kernel, inames)
    return _edited(kernel, insn_match, lambda i: i.copy(within_inames=i.within_inames | added))


@transform
def remove_inames_from_insn(
    kernel: TranslationUnit, inames: Any, insn_match: str
) -> TranslationUnit:
    gone = _written_inames(kernel, inames)
    return _edited(kernel, insn_match, lambda i: i.copy(within_inames=i.within_inames - gone))


@transform
def add_dependency(kernel: TranslationUnit, insn_match: str, depends_on: str) -> TranslationUnit:
    """A fetch needs none: the checker proves that it holds the value that it stands for."""
    if _matches_only_fetches(kernel, insn_match) or _matches_only_fetches(kernel, depends_on):
        return kernel
    ids = _matching_ids(kernel, depends_on)
    return _edited(kernel, insn_match, lambda each: each.waiting_for(ids))


@transform
def set_instruction_priority(
    kernel: TranslationUnit, insn_match: str, priority: int
) -> TranslationUnit:
    return _edited(kernel, insn_match, lambda each: each.copy(priority=priority))


@transform
def tag_instructions(
    kernel: TranslationUnit, new_tag: str, within: str | None = None
) -> TranslationUnit:
    return _edited(kernel, within, lambda each: each.copy(tags=each.tags | {tag_name(new_tag)}))


@transform
def remove_instructions(kernel: TranslationUnit, insn_ids: str | Iterable[str]) -> TranslationUnit:
    """What waited for one of them waits for what that waited for. The arguments stay."""
    match = insn_ids if isinstance(insn_ids, str) else " or ".join(f"id:{id}" for id in insn_ids)
    if not match:
        return kernel
    description = settled(kernel.description)
    kept = {each.id: each for each in description.instructions}
    for removed in map(kept.pop, _matching_ids(kernel, match)):
        for id, each in kept.items():
            if removed.id in each.depends_on:
                earlier = (each.depends_on | removed.depends_on) - {removed.id, id}
                kept[id] = each.copy(depends_on=earlier)
    rest = with_argument_order(description).copy(instructions=tuple(kept.values()))
    unused = description.names - rest.read_names - rest.writers.keys()
    if unused and not kernel.awaits_merge:
        arguments = {name: each for name, each in kernel.arg_dict.items() if name in unused}
        rest = rest.copy(declared={**rest.declared, **arguments})
    return kernel.copy(description=rest)


@transform
def map_instructions(
    kernel: TranslationUnit, insn_match: str | None, f: Callable[[Instruction], Instruction]
) -> TranslationUnit:
    return _edited(kernel, insn_match, f)


@transform
def remove_predicates_from_insn(
    kernel: TranslationUnit, predicates: Iterable[Any], insn_match: str
) -> TranslationUnit:
    inames = kernel.description.home
    gone = {convert(parse_loopy(each), Scope(inames), inames) for each in predicates}

    def without_them(each: Instruction) -> Instruction:
        return each.copy(predicates=tuple(test for test in each.predicates if test not in gone))

    return _edited(kernel, insn_match, without_them)


def _predecessors(kernel: TranslationUnit) -> dict[str, set[str]]:
    """All that each instruction waits for, directly or not. The keys are in an order to run in."""
    direct = {each.id: each.depends_on for each in kernel.instructions}
    earlier: dict[str, set[str]] = {}
    for id in topological_order(list(direct), direct):
        earlier[id] = set(direct[id]).union(*(earlier[other] for other in direct[id]))
    return earlier


def find_most_recent_global_barrier(kernel: TranslationUnit, insn_id: str) -> str | None:
    earlier = _predecessors(kernel)[insn_id]
    return next((id for id in get_global_barrier_order(kernel)[::-1] if id in earlier), None)


def get_global_barrier_order(kernel: TranslationUnit) -> tuple[str, ...]:
    """The ids of the global barriers. Each must wait for the one before."""
    earlier = _predecessors(kernel)
    waiting = {each.id for each in kernel.instructions if each.barrier == "global"}
    barriers = tuple(id for id in earlier if id in waiting)
    for first, second in pairwise(barriers):
        if first not in earlier[second]:
            raise LoopyError(f"nothing orders the global barriers '{first}' and '{second}'.")
    return barriers


@transform
def remove_unused_arguments(kernel: TranslationUnit) -> TranslationUnit:
    description = kernel.description
    used = set(description.copy(declared={}).names)
    used.update(*(each.names for each in description.assumptions))
    used.update(*(sizes for name, sizes in sizes_in_shapes(description).items() if name in used))
    unused = kernel.arg_dict.keys() - used
    return kernel.described(
        declared={name: each for name, each in description.declared.items() if name not in unused}
    )


@transform
def add_barrier(
    kernel: TranslationUnit,
    insn_before: str | None = "",
    insn_after: str | None = "",
    id_based_on: str | None = None,
    tags: Any = None,
    synchronization_kind: str = "global",
    mem_kind: str | None = None,
    within_inames: Iterable[str] | None = None,
) -> TranslationUnit:
    """Order two groups of instructions. The checker places whatever synchronisation that takes."""
    description = kernel.description
    taken = {each.id for each in description.instructions}
    earlier = () if insn_before is None else _matching(kernel, insn_before)
    barrier = Instruction(
        unused_name(id_based_on or f"{synchronization_kind[:1]}_barrier", taken),
        Line(0, f"... {synchronization_kind[:1]}barrier"),
        tags=frozenset(tags or ()),
        within_inames=frozenset(within_inames or ()).intersection(description.home),
        inames_are_final=True,
        depends_on=frozenset(each.id for each in earlier),
        barrier="local" if synchronization_kind == "local" else "global",
    )
    if insn_after is not None:
        kernel = _edited(kernel, insn_after, lambda each: each.waiting_for([barrier.id]))
    return kernel.described(instructions=(*kernel.description.instructions, barrier))


@transform
def set_argument_order(kernel: TranslationUnit, arg_names: Any) -> TranslationUnit:
    """This is also the order of the outputs."""
    names, declared = names_in(arg_names), kernel.description.declared
    present = argument_names(kernel.linked.description, kernel.scheduled)
    if set(names) != set(present):
        raise LoopyError(f"name each of the arguments once: {', '.join(present)}.")
    return kernel.described(declared={**dict.fromkeys(names), **declared})


@transform
def rename_argument(
    kernel: TranslationUnit, old_name: str, new_name: str, existing_ok: bool = False
) -> TranslationUnit:
    """It keeps its place among the arguments, and what was declared of it."""
    renamed = kernel.then(kg.rename_argument, old_name, new_name, existing_ok)
    description = with_argument_order(kernel.description)
    if old_name not in description.names or new_name in {*description.names, *description.home}:
        dtypes = {new_name if n == old_name else n: dtype for n, dtype in kernel.dtypes.items()}
        return renamed.copy(dtypes=dtypes)
    kernel = kernel.copy(description=description).with_names({old_name: new_name})
    if any(step.words & {old_name, new_name} for step in kernel.steps):
        # The steps so far go by the old names.
        back = Step(kg.rename_argument, (new_name, old_name), {})
        return kernel.copy(steps=(back, *renamed.steps))
    return kernel


@transform
def alias_temporaries(
    kernel: TranslationUnit,
    names: Any,
    base_name_prefix: str | None = None,
    synchronize_for_exclusive_use: bool = True,
) -> TranslationUnit:
    """They keep their own memory. If their uses are not to be kept apart, they must not overlap."""
    known = {each.label for each in kernel.scheduled.temporaries}
    if name := min(set(group := names_in(names)) - known, default=None):
        raise LoopyError(f"there is no temporary '{name}'.{did_you_mean(name, known)}")
    if synchronize_for_exclusive_use:
        return kernel
    return kernel.copy(shared_storage=(*kernel.shared_storage, group))
