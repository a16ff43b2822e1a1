"""Reverse mode with no state: the values it needs, then each array's gradient, last first."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from kernelgen.gradients import paths
from kernelgen.gradients.definitions import (
    Definition,
    define_reduction,
    define_sum,
    drop_unused,
    element_of,
)
from kernelgen.gradients.derivatives import NoDerivative, find_shares, find_sources
from kernelgen.gradients.gathers import ONE, ZERO, only_if
from kernelgen.gradients.reductions import extreme_term, product_term
from kernelgen.gradients.saving import Saved, find_finished, find_worth_saving
from kernelgen.gradients.shifts import is_only_a_shift
from kernelgen.gradients.signatures import dual
from kernelgen.gradients.steps import NeedsState, Step, refusal, split_into_steps
from kernelgen.gradients.storage import (
    with_cheap_arrays_inlined,
    with_copies_inlined,
    with_narrow_factors,
)
from kernelgen.gradients.writing import find_scalars
from kernelgen.ir.dtypes import HALVES, is_narrow, kind
from kernelgen.ir.expr import (
    Access,
    Const,
    Expr,
    Monoid,
    Op,
    is_op,
    largest_replacer,
    rewriter,
    walk,
)
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.reducers import SEARCHES
from kernelgen.ir.statement import Statement, Update
from kernelgen.ir.variable import UserTemporary, Variable


@dataclass
class _Adjoint:
    """The parts of one version's gradient."""

    terms: list[Expr] = field(default_factory=list)
    """For one element."""
    shares: list[Statement] = field(default_factory=list)
    is_all_used: bool = False
    """Whether each element is sure to have a part in an output."""
    is_masked: bool = False
    """Whether a mask lies between it and an output."""


class Dataflow:
    """Collects the definitions: of each step's version, and then of its gradient."""

    def __init__(
        self,
        knl: Kernel,
        dtypes: Mapping[str, str],
        inputs: Collection[str],
        taken: set[str],
        may_be_complex: bool,
    ) -> None:
        self.knl, self.namer, self.may_be_complex = knl, knl.namer(), may_be_complex
        self.namer.taken -= {temporary.name for temporary in knl.temporaries}
        self.namer.taken |= taken | {f"d_{arg.name}" for arg in knl.args}
        steps, self.latest = split_into_steps(knl, dtypes, inputs, self.namer)
        self.steps = {step.name: step for step in steps}
        self.definitions: list[Definition] = []
        self.adjoints: dict[str, _Adjoint] = defaultdict(_Adjoint)
        self.active = set(inputs)
        """The versions that vary with the inputs."""
        self.has_complex_dtypes = any(kind(dtype) == "c" for dtype in dtypes.values())
        self.dtypes, self.compared = dtypes, set[str]()
        """The extremes that vary, and the arrays whose elements are compared with them."""
        self.keeps: dict[str, Expr] = {}
        """For a step that overwrites: where it leaves the previous version's element."""

    def derive(
        self, seeds: Mapping[str, Variable], results: Mapping[str, Variable], saves: bool
    ) -> tuple[list[Definition], list[Saved]]:
        """The definitions that the `results` need. If it `saves`, some of them are inputs."""
        self._sweep(seeds, results)
        definitions, saved = self._with_saved() if saves else (self.definitions, {})
        definitions = drop_unused(with_copies_inlined(definitions))
        is_typed = all(arg.name in self.dtypes for arg in self.knl.args)
        if is_typed and all(result.dtype in HALVES for result in results.values()):
            dtypes = {**self.dtypes, **{seed.name: str(seed.dtype) for seed in seeds.values()}}
            arrays = [each.array for each in saved.values()]
            definitions = with_narrow_factors(definitions, dtypes, arrays, self.steps, self.namer)
        kept = self.compared | find_scalars(definitions)
        definitions = drop_unused(with_cheap_arrays_inlined(definitions, kept))
        read = frozenset().union(*(definition.reads for definition in definitions))
        return definitions, [each for each in saved.values() if each.array.name in read]

    def _with_saved(self) -> tuple[list[Definition], dict[str, Saved]]:
        """The definitions, with those that the kernel can store as copies of inputs."""
        steps = self.steps.values()
        saved = find_worth_saving(self.knl, steps, self.dtypes, self.namer)
        # The gradient's own terms could differ in their last bits, and then equal no extreme.
        saved = {name: each for name, each in saved.items() if name not in self.compared}
        others = [step for step in steps if step.name not in self.compared]
        finished = find_finished(self.knl, others, self.dtypes, self.namer, saved)
        saved |= finished
        # A derivative may spell a value out again, as that of `rsqrt` does.
        repeats = (d for d in self.definitions if d.array.name in finished)
        without_repeats = largest_replacer({d.value: element_of(d.array) for d in repeats})
        return [
            Definition(d.array, element_of(saved[d.array.name].array))
            if d.array.name in saved
            else replace(d, value=without_repeats(d.value))
            for d in self.definitions
        ], saved

    def _sweep(self, seeds: Mapping[str, Variable], results: Mapping[str, Variable]) -> None:
        for output, seed in seeds.items():
            is_real = not self.may_be_complex or kind(seed.dtype or "complex") != "c"
            element = (
                element_of(seed)
                if is_real
                else dual(element_of(seed), element_of(seed), seed.dtype)
            )
            self.adjoints[self.latest[output]] = _Adjoint([element], is_all_used=True)
        for step in self.steps.values():
            self._define_version(step)
            self._note_activity(step)
        for name, step in reversed(self.steps.items()):
            if name in self.active and name in self.adjoints:
                self._differentiate(step, self.adjoints[name])
        for name, result in results.items():
            self._define_result(name, result)

    def _define_result(self, name: str, result: Variable) -> None:
        adjoint = self.adjoints[name]
        gradient = define_sum(self.knl, result, adjoint.terms, adjoint.shares)
        if gradient.scatters and (self.may_be_complex or is_narrow(str(result.dtype))):
            # An argument rounds after each addition, so a narrow total would soon stop growing.
            total = self._temporary(f"{result.name}_total", result)
            element = self._define(define_sum(self.knl, total, adjoint.terms, adjoint.shares))
            gradient = Definition(result, element)
        elif gradient.value is ZERO and not gradient.scatters:
            gradient = Definition(result, Const(0.0))
        if self.may_be_complex:
            like = Access(name, element_of(result).index)
            gradient = replace(gradient, value=dual(gradient.value, like, result.dtype))
        self._define(gradient)

    def _temporary(self, stem: str, like: Step | Variable) -> Variable:
        return UserTemporary(self.namer.name(stem), shape=like.shape)

    def _define(self, definition: Definition) -> Access:
        self.definitions.append(definition)
        return element_of(definition.array)

    def _define_version(self, step: Step) -> None:
        statement, array = step.statement, UserTemporary(step.name, step.dtype, step.shape)
        if step.start:
            self._define(define_reduction(self.knl, array, statement, step.start.inames))
            return
        if statement.update not in (None, "add"):
            raise NeedsState
        before: list[Expr] = (
            [Access(step.previous, element_of(array).index)] if step.previous else []
        )
        if before and not statement.update:
            counter = self._temporary(f"{step.name}_hits", step)
            hits = define_sum(self.knl, counter, [], [replace(statement, value=ONE)])
            if hits.value is ONE:
                self.steps[step.name], before = replace(step, previous=None), []
            else:
                self.keeps[step.name] = Op("equal", (self._define(hits), ZERO))
                before = [only_if([self.keeps[step.name]], before[0])]
        version = define_sum(self.knl, array, before, [statement])
        reads_array = any(isinstance(node, Access) and node.index for node in walk(version.value))
        if step.is_argument and not step.dtype and reads_array:
            version = replace(version, value=Op("cast", (version.value,)))
        self._define(version)

    def _note_activity(self, step: Step) -> None:
        statement = step.statement
        if step.previous in self.active or not self.active.isdisjoint(
            find_sources(statement.value)
        ):
            # A search only gives an index, which has no derivative.
            if statement.update in SEARCHES.values() or "logical" in str(statement.update):
                return
            is_complex = statement.update == "multiply" and self.has_complex_dtypes
            if is_complex or isinstance(statement.update, Monoid):
                raise NeedsState
            if step.start and statement.update in ("minimum", "maximum"):
                outputs = [self.latest[name] for name in self.knl.outputs]
                if is_only_a_shift(step, self.steps.values(), outputs):
                    return
                self.compared |= {step.name, *statement.value.arrays}
            if kind(step.dtype or "float") in "fc":
                self.active.add(step.name)

    def _find_shares(self, statement: Statement, seed: Expr) -> list[Statement]:
        """Statements that add to the gradients of what `statement` reads."""
        try:
            shares = find_shares(statement.value, seed, self.active)
        except NoDerivative as error:
            raise refusal(f"'{error}'", statement.line) from None
        return [
            replace(statement, target=read, value=value, conditions=statement.conditions + taken)
            for read, taken, value in shares
        ]

    def _differentiate(self, step: Step, adjoint: _Adjoint) -> None:
        array = self._temporary(f"d_{step.name}", step)
        element = self._define(define_sum(self.knl, array, adjoint.terms, adjoint.shares))
        if step.previous in self.active:
            earlier, keeps = self.adjoints[str(step.previous)], self.keeps.get(step.name)
            earlier.terms.append(only_if([keeps], element) if keeps else element)
            earlier.is_all_used |= adjoint.is_all_used and not keeps
            earlier.is_masked |= adjoint.is_masked or keeps is not None
        seed = Access(array.name, step.statement.target.index)
        for share in self._find_shares(*self._seed_of_value(step, seed)):
            self._pass_on(share, seed, adjoint)

    def _seed_of_value(self, step: Step, seed: Expr) -> tuple[Statement, Expr]:
        """The instances whose values count, and the gradient of those values."""
        statement = step.statement
        if not step.start or statement.update == "add":
            return statement, seed
        outer = step.start.inames

        def reduce(stem: str, update: str, value: Expr) -> Expr:
            array = self._temporary(f"{step.name}_{stem}", step)
            twin = replace(statement, effect=Update(update), value=value)
            self._define(define_reduction(self.knl, array, twin, outer))
            return Access(array.name, statement.target.index)

        if statement.update == "multiply":
            return statement, product_term(statement.value, seed, reduce)
        is_chosen, gradient = extreme_term(statement.value, statement.target, seed, reduce)
        return replace(statement, conditions=(*statement.conditions, is_chosen)), gradient

    def _pass_on(self, share: Statement, seed: Expr, origin: _Adjoint) -> None:
        """Add a share of `origin`, whose element is `seed`, to the gradient that it is for."""
        adjoint, step = self.adjoints[share.target.array], self.steps.get(share.target.array)
        if step and origin.is_all_used and not adjoint.is_all_used:
            adjoint.is_all_used = paths.reaches_every_element(self.knl, share, step.shape)
        if origin.is_masked or any(paths.is_mask(c, self.active) for c in share.conditions):
            adjoint.is_masked = True
        # A test in a matrix product costs several times its time, so only a mask earns one.
        if not origin.is_all_used and (origin.is_masked or not paths.is_matrix_product(share)):
            share = replace(share, value=paths.guarded(share.value, seed))
        adjoint.shares.append(self._with_reciprocals(share))

    def _with_reciprocals(self, share: Statement) -> Statement:
        """A divisor that many iterations have in common, such as a row's sum, is inverted once."""

        def invert(node: Expr) -> Expr:
            if is_op(node, "divide") and isinstance(divisor := node.args[1], Access):
                if divisor.array in self.active and divisor.array in self.steps:
                    if not divisor.names.issuperset(share.inames):
                        return Op("multiply", (node.args[0], Op("divide", (ONE, divisor))))
            return node

        return replace(share, value=rewriter(invert)(share.value))
