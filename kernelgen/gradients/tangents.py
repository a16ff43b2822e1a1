"""`jvp`: the program as it is, with an assignment to the tangent before each one to a value."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from kernelgen import limits
from kernelgen.analysis.accesses import sites_by_array
from kernelgen.analysis.coverage import is_overwritten
from kernelgen.analysis.storage_types import may_end_in_product
from kernelgen.errors import LimitError, TransformError
from kernelgen.frontend.assembly import rebuilt, unscheduled
from kernelgen.gradients.activity import downstream, marked_arguments, upstream
from kernelgen.gradients.blocks import always_evaluated, over_box
from kernelgen.gradients.derivatives import NoDerivative
from kernelgen.gradients.signatures import certain_dtypes, derivative_names, find_inputs
from kernelgen.gradients.tangent_rules import ZERO, Tangents
from kernelgen.ir import source
from kernelgen.ir.affine import without_rules
from kernelgen.ir.dtypes import kind, strong, widened
from kernelgen.ir.expr import Access, Const, Expr, Monoid, Op, Reduce, Var, walk
from kernelgen.ir.kernel import Kernel, Namer
from kernelgen.ir.primitives.effects import is_fetch
from kernelgen.ir.primitives.tuples import item_of, tuple_of
from kernelgen.ir.unfold import with_rules_expanded
from kernelgen.ir.variable import Derivative, UserTemporary, ValueArgument, Variable
from kernelgen.lower.plan import verify
from kernelgen.transforms.lookup import Names

_LARGEST_REPEATED = 64


def jvp(knl: Kernel, wrt: Names) -> Kernel:
    """The forward-mode kernel: it also takes `d_<name>` for `wrt`, and writes `d_<output>`.

    It comes from the kernel's source, whatever the schedule, and is itself a plain kernel.

    >>> knl = kg.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i]*x[i+1]")
    >>> print(kg.jvp(knl, "x"))
    kernel kernel_jvp(x[n + 1], y[n], n, d_x[n + 1], d_y[n])
      for i in range(n):
        d_y[i] = d_x[i]*x[i + 1] + d_x[i + 1]*x[i]
        y[i] = x[i]*x[i + 1]
    """
    inputs = find_inputs(knl, wrt)
    return forward_mode(knl, inputs, derivative_names(knl, [*inputs, *knl.outputs]))


def forward_mode(knl: Kernel, inputs: Collection[str], names: Mapping[str, str]) -> Kernel:
    """`names` are for the tangents of `inputs` and of the outputs. Integers get none."""
    verify(knl := unscheduled(knl))
    expanded = with_rules_expanded(knl)
    dtypes = certain_dtypes(expanded)
    for name in inputs:
        if kind(dtypes.get(name, "float")) not in "fc":
            raise TransformError(f"'{name}' is {dtypes[name]}, which has no derivative.")
    outputs = [name for name in knl.outputs if kind(dtypes.get(name, "float")) in "fc"]
    arguments = {
        name: _declare_tangent(knl.named[name], names[name], dtypes.get(name))
        for name in (*inputs, *outputs)
    }
    namer = expanded.namer()
    namer.taken.update(names.values())
    body = source.rewritten(knl.source.body, without_rules)
    writer = _Writer(knl, body, dtypes, namer, arguments, inputs)
    sites = sites_by_array(expanded.statements)
    block: list[source.Node] = []
    for name in outputs:
        is_written = name in writer.tangents and is_overwritten(expanded, name, sites[name])
        if name not in inputs and not is_written:
            block.append(fill_with_zeros(arguments[name], namer))
    block += writer.write(body)
    primal = marked_arguments(knl, inputs, dtypes)
    variables = (*primal, *arguments.values(), *knl.source.temporaries, *writer.temporaries)
    return rebuilt(f"{knl.name}_jvp", tuple(block), variables, knl.assumptions)


def fill_with_zeros(array: Variable, namer: Namer) -> source.Node:
    inames = [namer.name("e") for _ in array.shape]
    element = Access(array.name, tuple(map(Var, inames)))
    zero = Const(0) if array.dtype else ZERO
    line = source.Line(0, f"{element} = {zero}")
    clear = source.Assign(element, zero, line, namer.name(f"clear_{array.name}"))
    return over_box(inames, array.shape, (clear,))[0]


def _declare_tangent(value: Variable, name: str, dtype: str | None) -> Variable:
    if isinstance(value, ValueArgument):
        return ValueArgument(name, value.dtype)
    return Derivative(name, dtype and strong(dtype), value.shape)


class _Writer:
    """Writes the new program. `tangents` names those of the variables that need one."""

    def __init__(
        self,
        knl: Kernel,
        body: source.Block,
        dtypes: Mapping[str, str],
        namer: Namer,
        arguments: Mapping[str, Variable],
        inputs: Collection[str],
    ) -> None:
        assignments = list(source.assignments(body))
        self._namer, self._ids = namer, Namer(node.id for node in assignments)
        self._inputs, self._rules = inputs, Tangents(self._tangent_of_read, dtypes)
        self._tuple_lengths: dict[str, int] = {}
        flows = set[tuple[str, str]]()
        for node in assignments:
            self._tuple_lengths[node.target.array] = self._tuple_length(node.value)
            if kind(dtypes.get(node.target.array, "float")) not in "biu":
                flows |= {(name, node.target.array) for name in self._varying_reads(node.value)}
        varying = downstream(flows, inputs) & upstream(flows, arguments)
        for node in assignments:
            if is_fetch(node.value) and self._varying_reads(node.value) & varying:
                cause = "jvp cannot differentiate the old value of an atomic update."
                raise TransformError(f"{cause}\n{node.line}")
        self.tangents = {name: arguments[name].name for name in varying & arguments.keys()}
        self.temporaries: list[Variable] = []
        for old in knl.source.temporaries:
            if old.name in varying:
                name = self.tangents[old.name] = namer.name(f"d_{old.name}")
                self.temporaries.append(
                    UserTemporary(name, old.dtype and widened(old.dtype), old.shape)
                )

    def _varying_reads(self, value: Expr) -> set[str]:
        seen, pending = {value}, [value]
        while pending:
            operands = set(self._rules.varying_operands(pending.pop())) - seen
            seen |= operands
            pending += operands
        return {node.array for node in seen if isinstance(node, Access)}

    def _tuple_length(self, value: Expr) -> int:
        """Zero for a number."""
        match value:
            case Reduce(op=Monoid(identity=items)) | Op(name="tuple", args=items):
                return len(items)
            case Op(name="where", args=(_, chosen, _)) | Op(name="admitted", args=(chosen, _)):
                return self._tuple_length(chosen)
            case Access(array=name):
                return self._tuple_lengths.get(name, 0)
        return 0

    def _tangent_of_read(self, read: Access, item: int | None) -> Expr | None:
        if read.array not in self.tangents:
            return None
        tangent = Access(self.tangents[read.array], read.index)
        return tangent if item is None else item_of(tangent, item)

    def write(self, block: source.Block) -> Iterator[source.Node]:
        for node in block:
            if isinstance(node, source.If):
                node = replace(node, otherwise=tuple(self.write(node.otherwise)))
            if not isinstance(node, source.Assign):
                yield replace(node, body=tuple(self.write(node.body)))
            elif node.target.array not in self.tangents:
                yield node
            else:
                with source.on_line(node.line):
                    yield from self._write_assignment(node)

    def _write_assignment(self, node: source.Assign) -> Iterator[source.Assign]:
        target = Access(self.tangents[node.target.array], node.target.index)
        tangent = self._differentiate(node)
        if tangent is target and node.target.array not in self._inputs:
            yield node
            return
        update = source.as_update(node.target, node.value) if node.atomic else None
        # Any other update's tangent depends on the value so far, so the two keep their order.
        is_atomic = update is not None and update[0] in ("add", "subtract")
        if update and is_atomic:
            tangent = Op(update[0], (target, self._rules.of(update[1]) or ZERO))
        shared, (tangent, value) = self._store_shared_parts(tangent, node.value)
        for cell, part in (*shared, (target, tangent)):
            if part.size > limits.EXPRESSION_SIZE:
                raise LimitError("the derivative of this line is too long. Name some of its parts.")
            id, atomic = self._ids.name(cell.array), is_atomic and cell is target
            yield replace(node, target=cell, value=part, id=id, atomic=atomic)
        yield replace(node, value=value, atomic=is_atomic)

    def _differentiate(self, node: source.Assign) -> Expr:
        try:
            if length := self._tuple_lengths[node.target.array]:
                return tuple_of(*(self._rules.of(node.value, at) or ZERO for at in range(length)))
            return self._rules.of(node.value) or ZERO
        except NoDerivative as error:
            raise TransformError(f"jvp cannot differentiate '{error}'.") from None

    def _store_shared_parts(self, *values: Expr) -> tuple[list[tuple[Access, Expr]], list[Expr]]:
        """Temporaries for reductions and for long parts that recur, and `values` with these."""
        uses = Counter([*values, *(child for node in walk(*values) for child in node.children)])
        certain = always_evaluated(values)
        certain.update(*(always_evaluated(self._rules.derived(node)) for node in list(certain)))
        stored: list[tuple[Access, Expr]] = []
        done: dict[Expr, Expr] = {}

        def visit(old: Expr) -> Expr:
            if old not in done:
                new = done[old] = old.rebuild(tuple(map(visit, old.children)))
                is_long = new.size > _LARGEST_REPEATED and not may_end_in_product(new)
                is_reduction = isinstance(new, Reduce) and old not in values
                is_dear = is_reduction or (uses[old] > 1 and (is_long or isinstance(new, Reduce)))
                if is_dear and old in certain and new.arrays:
                    name = self._namer.name("part")
                    self.temporaries.append(UserTemporary(name))
                    stored.append((Access(name), new))
                    done[old] = Access(name)
            return done[old]

        return stored, list(map(visit, values))
