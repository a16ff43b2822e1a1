"""loopy's transforms of data and rules. Each is a native one, and is checked."""

import ast
import re
from collections.abc import Callable
from inspect import signature
from typing import Any

import numpy as np

import kernelgen.api as kg
from kernelgen.compat.arrays import separate_axes, with_axes_tagged
from kernelgen.compat.declarations import GlobalArg, auto, space_name
from kernelgen.compat.errors import LoopyError, as_loopy_errors
from kernelgen.compat.recording import Transform, transform
from kernelgen.compat.steps import fix_present_parameters
from kernelgen.compat.syntax import parse_loopy
from kernelgen.compat.unit import TranslationUnit, require_unit
from kernelgen.errors import TransformError
from kernelgen.frontend.text import NAME
from kernelgen.ir.affine import Affine, substitution, without_rules
from kernelgen.ir.dtypes import itemsize
from kernelgen.ir.expr import Access, Expr, Rule, Var, rewriter, walk
from kernelgen.ir.statement import expressions_of
from kernelgen.transforms.lookup import find_arrays, names_in


def as_native(function: Callable[..., kg.Kernel]) -> Transform:
    """A transform that has the same arguments in both. loopy takes more of them by position."""
    names = list(signature(function).parameters)[1:]

    def apply(kernel: TranslationUnit, /, *args: Any, **kwargs: Any) -> TranslationUnit:
        if args[len(names) :]:
            raise LoopyError(f"{function.__name__} takes only {', '.join(names)}.")
        return kernel.then(function, **dict(zip(names, args, strict=False)), **kwargs)

    apply.__name__, apply.__doc__ = function.__name__, f"As `kernelgen.{function.__name__}`."
    return transform(apply)


expand_subst = as_native(kg.expand_subst)
privatize_temporaries_with_inames = as_native(kg.privatize_temporaries_with_inames)
split_array_axis = as_native(kg.split_array_axis)
split_reduction_inward = as_native(kg.split_reduction_inward)
split_reduction_outward = as_native(kg.split_reduction_outward)
to_batched = as_native(kg.to_batched)


@transform
def fix_parameters(kernel: TranslationUnit, within: None = None, **values: Any) -> TranslationUnit:
    """In all the kernels of the unit that have them."""
    if within:
        raise LoopyError("a parameter is fixed in a whole kernel, so `within` can only name one.")
    for callee in kernel.callables_table.values():
        if not callee.description.names.isdisjoint(values):
            kernel = kernel.with_kernel(callee.then(fix_present_parameters, values))
    return kernel.then(fix_present_parameters, values) if values else kernel


@transform
def extract_subst(
    kernel: TranslationUnit,
    subst_name: str,
    template: Any,
    parameters: Any = (),
    within: Any = None,
) -> TranslationUnit:
    native = ast.unparse(parse_loopy(template))
    return kernel.then(kg.extract_subst, subst_name, native, parameters, within)


@transform
def assignment_to_subst(
    kernel: TranslationUnit, lhs_name: str, *args: Any, **options: Any
) -> TranslationUnit:
    """As the native one, but the rule is called `<name>_subst`."""
    kernel = kernel.then(kg.assignment_to_subst, lhs_name, *args, **options)
    return kernel.then(_with_rule_renamed, lhs_name, f"{lhs_name}_subst")


def _with_rule_renamed(knl: kg.Kernel, old: str, new: str) -> kg.Kernel:
    def rename(node: Expr) -> Expr:
        if isinstance(node, Rule) and node.name == old:
            return Rule(new, node.params, node.args, node.body)
        return node

    return knl.rewritten(rewriter(rename))


@transform
def add_prefetch(
    kernel: TranslationUnit,
    var_name: str,
    sweep_inames: Any = None,
    dim_arg_names: Any = None,
    default_tag: str | None = None,
    rule_name: str | None = None,
    temporary_name: str | None = None,
    temporary_address_space: Any = None,
    **options: Any,
) -> TranslationUnit:
    """As the native one, but nothing is swept or tagged by default. "a[i,:]" sweeps an axis."""
    array = var_name.partition("[")[0].strip()
    axis_names = names_in(getattr(kernel.description.declared.get(array), "dim_names", None))
    id = options.pop("prefetch_insn_id", None) or rule_name or f"{array}_fetch_rule"
    kernel = kernel.then(
        _prefetch,
        var_name,
        names_in(sweep_inames),
        dim_arg_names=dim_arg_names,
        default_tag=default_tag,
        temporary_name=temporary_name,
        temporary_address_space=temporary_address_space,
        prefetch_insn_id=id,
        **options,
    )
    for axis, name in enumerate(axis_names):
        if (iname := f"{array}_dim_{axis}") in kernel.all_inames():
            kernel = kernel.then(kg.rename_iname, iname, f"{array}_dim_{name}")
    return kernel


@transform
def set_array_axis_names(
    kernel: TranslationUnit, ary_names: Any, dim_names: Any
) -> TranslationUnit:
    """They name the loops of a prefetch."""
    declared = dict(kernel.description.declared)
    for array in find_arrays(kernel.scheduled, ary_names):
        inferred = GlobalArg(array.label, shape=auto)
        declared[array.label] = (declared.get(array.label) or inferred).copy(dim_names=dim_names)
    return kernel.described(declared=declared)


def _prefetch(knl: kg.Kernel, var_name: str, sweep: tuple[str, ...], **options: Any) -> kg.Kernel:
    name, _, rest = var_name.partition("[")
    if ":" in (index := [part.strip() for part in rest.removesuffix("]").split(",")]):
        nodes = walk(*(without_rules(s.value) for s in knl.statements))
        uses = (n for n in nodes if isinstance(n, Access) and n.array == name.strip())
        whole = (s for use in uses for s, at in zip(use.index, index, strict=False) if at == ":")
        swept = {iname for subscript in whole for iname in subscript.names}
        inames = (*knl.inames, *sorted(knl.inames_in_rules))
        sweep = tuple(dict.fromkeys((*sweep, *(i for i in inames if i in swept))))
        var_name = name
    return _staged(knl, kg.add_prefetch, "dim_arg_names", var_name, sweep, **options)


def _staged(
    knl: kg.Kernel, stage: Callable[..., kg.Kernel], loops_option: str, *args: Any, **options: Any
) -> kg.Kernel:
    """A fetch may ask for the names of an earlier one. It has memory of its own all the same."""
    namer, asked = knl.namer(), names_in(options.get(loops_option))
    if options.get("temporary_name") in {each.label for each in knl.temporaries}:
        options["temporary_name"] = namer.name(options["temporary_name"])
    fresh = {namer.name(name) if name in knl.inames else name: name for name in asked}
    knl = stage(knl, *args, **options | {loops_option: list(fresh)})
    for iname, wanted in fresh.items():
        if iname != wanted and iname in knl.inames:
            knl = kg.rename_iname(require_same_loops(knl, iname, wanted), iname, wanted, True)
    return knl


def require_same_loops(knl: kg.Kernel, iname: str, other: str) -> kg.Kernel:
    """Refuses two loops whose bounds differ."""
    if {iname, other} <= set(knl.inames) and _bounds(knl, iname) != _bounds(knl, other):
        raise TransformError(f"the loop '{other}' exists already, with other bounds.")
    return knl


def _bounds(knl: kg.Kernel, iname: str) -> set[Affine]:
    anonymous = substitution({iname: Var("")})
    first = next(statement for statement in knl.statements if iname in statement.inames)
    return {bound.rewritten(anonymous) for bound in first.domain if bound.factor(iname)}


@transform
def precompute(
    kernel: TranslationUnit,
    subst_use: str,
    sweep_inames: Any = None,
    within: str | None = None,
    **options: Any,
) -> TranslationUnit:
    """As the native one, but nothing is swept or tagged by default. The temporary is `<rule>_0`."""
    defaults: dict[str, Any] = {"default_tag": None}
    if rule := isinstance(subst_use, str) and re.match(NAME, subst_use):
        defaults["compute_insn_id"] = rule[0]
        if not kernel.awaits_merge:
            defaults["temporary_name"] = kernel.scheduled.namer().name(f"{rule[0]}_0")
    options = defaults | {name: value for name, value in options.items() if value is not None}
    sweep = names_in(sweep_inames)
    return kernel.then(
        _staged, kg.precompute, "precompute_inames", subst_use, sweep, within, **options
    )


@transform
def buffer_array(
    kernel: TranslationUnit,
    var_name: str,
    buffer_inames: Any,
    init_expression: None = None,
    store_expression: None = None,
    within: Any = None,
    default_tag: str | None = "l.auto",
    **options: Any,
) -> TranslationUnit:
    if init_expression is not None or store_expression is not None:
        raise LoopyError(
            "a buffer is loaded and stored as it is: other expressions could change the result."
        )
    options |= {"within": within, "default_tag": default_tag}
    return kernel.then(kg.buffer_array, var_name, names_in(buffer_inames), **options)


@transform
def set_temporary_address_space(
    kernel: TranslationUnit, temp_var_names: Any, address_space: Any
) -> TranslationUnit:
    return kernel.then(kg.set_temporary_address_space, temp_var_names, space_name(address_space))


@transform
def tag_array_axes(kernel: TranslationUnit, ary_names: Any, dim_tags: Any) -> TranslationUnit:
    tagged = dict.fromkeys(names_in(ary_names), separate_axes(dim_tags))
    separate = {**kernel.separate_axes, **tagged}
    kernel = kernel.then(with_axes_tagged, ary_names, dim_tags)
    return kernel.copy(separate_axes={name: axes for name, axes in separate.items() if axes})


@transform
def split_array_dim(
    kernel: TranslationUnit,
    arrays_and_axes: Any,
    count: int,
    auto_split_inames: bool = True,
    split_kwargs: dict[str, Any] | None = None,
) -> TranslationUnit:
    """Split axes, each given as (array, axis) or (array, axis, order), and the loops over them."""
    entries = [arrays_and_axes] if isinstance(arrays_and_axes[0], str) else arrays_and_axes
    nodes = list(walk(*expressions_of(kernel.scheduled.statements)))
    inames: dict[str, None] = {}
    for name, axis, *order in entries:
        kernel = kernel.then(kg.split_array_axis, name, axis, count, *order)
        uses = (node for node in nodes if isinstance(node, Access) and node.array == name)
        inames |= dict.fromkeys(str(use.index[axis]) for use in uses)
    for iname in (i for i in inames if auto_split_inames and i in kernel.scheduled.inames):
        kernel = kernel.then(kg.split_iname, iname, count, **(split_kwargs or {}))
    return kernel


@transform
def add_padding(
    kernel: TranslationUnit, variable: str, axis: int, align_bytes: int
) -> TranslationUnit:
    typed = kernel.then(kg.add_dtypes, {variable: _array(kernel, variable).dtype})
    return typed.then(kg.add_padding, variable, axis, align_bytes)


def _array(kernel: TranslationUnit, name: str) -> Any:
    (array, *_) = find_arrays(kernel.typed({}), name)
    if not array.dtype:
        raise TransformError(f"padding is counted in bytes, so '{name}' needs a dtype.")
    return array


def find_padding_multiple(
    kernel: TranslationUnit, variable: str, axis: int, align_bytes: int, allowed_waste: float = 0.1
) -> int:
    """The fewest steps along an axis that can be padded to `align_bytes` with little waste."""
    with as_loopy_errors():
        array = _array(require_unit(kernel), variable)
    stride = array.element_strides[axis]
    if stride.terms or stride.const < 1 or align_bytes < 1:
        raise LoopyError(f"axis {axis} of '{variable}' needs a fixed stride to be padded.")
    sizes = np.arange(1, align_bytes + 1) * stride.const * itemsize(array.dtype)
    return int(np.argmax(-sizes % align_bytes <= allowed_waste * sizes)) + 1
