"""Computing a variable's values where they are read, instead of storing them."""

from dataclasses import replace

from kernelgen.analysis.accesses import Site, earlier, primer, uses_in
from kernelgen.analysis.polyhedra import cases, feasible
from kernelgen.analysis.ranges import implies
from kernelgen.analysis.solving import solve_with_defaults
from kernelgen.analysis.storage_types import exact_dtype, may_end_in_product, widened_to
from kernelgen.analysis.types import infer_dtypes
from kernelgen.check.witness import quoted_lines
from kernelgen.errors import ScheduleError, TransformError
from kernelgen.ir import source
from kernelgen.ir.affine import (
    Affine,
    affine,
    all_equal,
    equal,
    loop_renamer,
    rule_opener,
    substitution,
    variable,
)
from kernelgen.ir.expr import Access, Expr, Op, Reduce, Rule, negate, nodes_of, replacer
from kernelgen.ir.kernel import Kernel, Namer
from kernelgen.ir.statement import Statement, rewrite_statements
from kernelgen.ir.variable import ArrayArgument, Generated, Temporary, UserTemporary, Variable
from kernelgen.transforms.lookup import Names, Within, find_inames, find_variables, matching
from kernelgen.transforms.motion import (
    find_overwrite,
    fold_reductions,
    rename_reduction_loops,
    without_unread,
)
from kernelgen.transforms.rules import rule_names, with_statements_rewritten

Instance = dict[str, Affine]
"""An iteration of a writer, in terms of the loops of a reader."""


def assignment_to_subst(
    knl: Kernel,
    lhs_name: str,
    extra_arguments: Names = (),
    within: Within = None,
    force_retain_argument: bool = False,
) -> Kernel:
    """Turn the assignment to a variable into a rule of that name, which its readers use.

    Each read must get its value from one assignment, whose operands are unchanged since. The rule
    takes the loops that the value depends on, and `extra_arguments`. An array argument stops being
    one, unless `force_retain_argument` is set.

    >>> knl = kg.make_kernel("{[i,j]: 0<=i<9 and 0<=j<8}", "<> t[i] = 2*x[i]; y[j] = t[j+1]-t[j]")
    >>> print(knl)
    kernel kernel(x[9], y[8])
      temporary t[9]
      for i in range(9):
        t[i] = 2*x[i]
      for j in range(8):
        y[j] = t[j + 1] - t[j]
    >>> print(kg.assignment_to_subst(knl, "t"))
    kernel kernel(x[9], y[8])
      t(i) := 2*x[i]
      for j in range(8):
        y[j] = t(j + 1) - t(j)
    """
    parts = find_variables(knl, lhs_name, ("temporary", "array"), "variable")
    knl, extra = find_inames(knl, extra_arguments)
    names = frozenset(v.name for v in parts)
    is_one_variable = len({v.label for v in parts}) == 1 and not isinstance(parts[0], Generated)
    if not (is_one_variable and names & knl.written):
        raise TransformError(f"expected one variable that the text assigns, not {lhs_name!r}.")
    matches = matching(knl, within)
    knl = with_statements_rewritten(knl, rule_opener(lambda rule: rule.arrays & names), matches)
    readers = {at: matches(s) for at, s in enumerate(knl.statements) if s.reads & names}
    if not any(readers.values()):
        raise TransformError(f"no matching statement reads '{parts[0].label}'.")
    is_argument = isinstance(parts[0], ArrayArgument)
    retained = is_argument and (force_retain_argument or not all(readers.values()))
    inliner = _Inliner(knl, parts[0], extra, retained)
    for position in filter(readers.get, readers):
        inliner.inline(position, names)
    if retained:
        return inliner.knl
    knl = without_unread(inliner.knl, names | inliner.absorbed)
    if inliner.dtype:
        knl = knl.with_dtypes({parts[0].label: inliner.dtype})
    return _as_temporary(knl, parts[0].name) if is_argument else knl


def _as_temporary(knl: Kernel, name: str) -> Kernel:
    if not set(knl.outputs) - {name}:
        raise TransformError(f"'{name}' is the kernel's only output, and has to be stored.")
    open_sizes = {v.name: v.at_least for v in knl.open_extents.values() if v.axis_of[0] == name}
    knl = knl.rewritten(substitution({n: least for n, least in open_sizes.items() if least}))

    def rounded(node: source.Node) -> source.Node:
        """An argument rounds what is stored in it, and a temporary in its place must too."""
        if isinstance(node, source.Assign) and node.target.array == name:
            return replace(node, value=Op("cast", (node.value,)))
        return node

    if knl.named[name].dtype is None:
        knl = knl.with_source(body=source.with_nodes_changed(knl.source.body, rounded))
    array = knl.named[name]
    temporary = UserTemporary(name, array.dtype, array.shape, order=array.order)
    return knl.with_variables(temporary).with_declarations(temporary).without_variables(open_sizes)


class _Inliner:
    def __init__(
        self, knl: Kernel, inlined: Variable, extra: tuple[str, ...], retained: bool
    ) -> None:
        self.knl, self.label, self.extra = knl, inlined.label, extra
        self.absorbed: frozenset[str] = frozenset()
        self._rules, self._namer = Namer(rule_names(knl)), knl.namer()
        self._rule_of: dict[int, str] = {}
        writers = [s for s in knl.statements if knl.named[s.target.array].label == self.label]
        if any(s.update or s.serves for s in writers):
            raise TransformError(
                f"'{self.label}' is updated atomically or staged, and cannot become a rule."
            )
        self._inferred = infer_dtypes(knl).get(inlined.name)
        self._is_array = isinstance(inlined, ArrayArgument)
        self.dtype = inlined.dtype
        """The dtype that storing converts to, if its value may have another."""
        self._joined = None
        """The type of an undeclared temporary that several assignments settle together."""
        if not self.dtype and (len(writers) > 1 or retained):
            inputs = (arg for arg in knl.args if arg.name not in knl.sizes | knl.written)
            if retained or not self._inferred or not all(arg.dtype for arg in inputs):
                raise TransformError(f"give the dtype of '{self.label}' with add_dtypes first.")
            if self._is_array:
                self.dtype = self._inferred
            else:
                self._joined = self._inferred

    def inline(self, position: int, names: frozenset[str]) -> None:
        reader = self.knl.statements[position]
        uses: dict[Access, Rule] = {}
        for access, conditions in uses_in(reader):
            if isinstance(access, Access) and access.array in names:
                use = self._use(read := Site(position, reader, access, conditions))
                if uses.setdefault(access, use) is not use:
                    raise self._no_single_writer(read)
        inlined = reader.with_reads(replacer(uses))
        if nodes_of(Reduce, *inlined.conditions):
            raise TransformError(f"a reduction cannot move into this condition.\n{reader.line}")
        self.knl = self.knl.with_statements_at({position: inlined})

    def _use(self, read: Site) -> Rule:
        """The rule that gives what `read` does."""
        knl, reader = self.knl, read.statement
        for position, writer in reversed(list(enumerate(knl.statements))):
            if writer.target.array != read.access.array:
                continue
            instance = _instance(writer, read)
            if instance is None or not _surely_before(knl, writer, instance, read):
                continue
            time = rewrite_statements([writer], substitution(instance))[0].time
            if find_overwrite(knl, read.access, reader, read.instances, (*time, 1)):
                continue
            use = self._rule(position, writer, instance, reader)
            if change := find_overwrite(knl, use, reader, read.instances, (*time, 0)):
                witness = change.witness
                lines = quoted_lines(replace(read, statement=writer), change.site, read)
                is_temporary = isinstance(knl.named[change.site.access.array], Temporary)
                advice = f", or make a rule of '{witness.array}' first" if is_temporary else ""
                raise ScheduleError(
                    f"'{self.label}' cannot become a rule: '{witness.array}' changes between its "
                    f"assignment and its use.\n{lines}\n"
                    f"  {witness.opening} uses '{self.label}' after {witness.instances[0]} has "
                    f"overwritten {witness.cell}.\n  Keep '{self.label}'{advice}.",
                    witness,
                )
            return use
        raise self._no_single_writer(read)

    def _rule(
        self, position: int, writer: Statement, instance: Instance, reader: Statement
    ) -> Rule:
        value, absorbed = fold_reductions(self.knl, writer.value)
        self.absorbed |= absorbed
        value = self._as_stored(rename_reduction_loops(value, reader.inames, self._namer))
        if position not in self._rule_of:
            self._rule_of[position] = self._rules.name(self.label)
        name = self._rule_of[position]
        in_subscripts = [i for e in writer.target.index for i in writer.inames if i in e.names]
        others = [iname for iname in writer.inames if iname in value.names or iname in self.extra]
        params = {iname: f"{name}.{iname}" for iname in (*in_subscripts, *others)}
        body = loop_renamer(params)(value)
        return Rule(name, tuple(params.values()), tuple(instance[i].expr for i in params), body)

    def _as_stored(self, value: Expr) -> Expr:
        """The value with the conversion and the rounding that storing it brings."""
        if self._joined:
            value = widened_to(value, self._joined)
        if may_end_in_product(value):
            value = Op("stored", (value,))
        if self.dtype or (self._is_array and not exact_dtype(self.knl, value)):
            return Op("cast", (value,), self.dtype)
        return value

    def _no_single_writer(self, read: Site) -> ScheduleError:
        return ScheduleError(
            f"'{self.label}' cannot become a rule: no one assignment is sure to give {read.access} "
            f"its value here.\n{read.statement.line}\n"
            "  Leave this statement out with `within`, or assign it once, on every path."
        )


def _instance(writer: Statement, read: Site) -> Instance | None:
    """A guess at the iteration of `writer` that stores what `read` reads."""
    if not all(part.is_index for part in (*writer.target.children, *read.access.children)):
        return None
    prime, known = primer(frozenset(writer.inames)), read.statement.domain
    pairs = zip(writer.target.children, read.access.children, strict=True)
    ties = all_equal((prime(affine(stored)), affine(wanted)) for stored, wanted in pairs)
    domain = (prime(constraint) for constraint in writer.domain if not constraint.reads_data)
    # A loop that the subscripts leave open is taken to be the reader's own.
    shared = {i: equal(prime(variable(i)), variable(i)) for i in read.statement.inames}
    unknowns = {iname: iname + "'" for iname in writer.inames}
    return solve_with_defaults((*domain, *ties), unknowns, shared, writer.target.names, known)


def _surely_before(knl: Kernel, writer: Statement, instance: Instance, read: Site) -> bool:
    """Whether that iteration of `writer` happens, stores the element read, and does so earlier."""
    (write,) = rewrite_statements([writer], substitution(instance))
    pairs = zip(write.target.children, read.access.children, strict=True)
    needed = write.domain + all_equal((affine(a), affine(b)) for a, b in pairs)
    unsure = [condition for condition in write.conditions if condition not in read.conditions]
    failures = [piece for condition in unsure for piece in cases([negate(condition)])]
    failures += earlier(read.time, (*write.time, 1))
    return all(
        all(implies(knl.facts + piece, constraint) for constraint in needed)
        and not any(feasible(knl.facts + piece + failure) for failure in failures)
        for piece in read.instances
    )
