"""Running a loop again on the way back, from copies of its state, so as to store less."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

from kernelgen.analysis.accesses import Site
from kernelgen.analysis.ranges import Span, implies, solved_for
from kernelgen.frontend.builder import between, reversed_loop
from kernelgen.gradients.blocks import Workspace, assign, over_box, renamed, when, with_each
from kernelgen.gradients.derivatives import fill
from kernelgen.gradients.gathers import ONE, ZERO, Outside
from kernelgen.ir import source
from kernelgen.ir.affine import (
    Affine,
    affine,
    condition_of,
    constant,
    constraints_of,
    substitution,
    variable,
    within,
)
from kernelgen.ir.expr import FALSE, Access, Const, Expr, Op, Var, all_of, conjuncts, fold
from kernelgen.ir.source import Block, For, Line, While

SLOTS = 32
"""The copies of its state that a loop of unknown length gets."""
PRECAUTION = frozenset({"precaution"})
"""The tag of a first value that only the checker may need, since it cannot see through a tape."""


class Sweeps(NamedTuple):
    """Some statements, and those that take their gradient back."""

    forward: Block = ()
    backward: Block = ()
    tapes: frozenset[str] = frozenset()
    """The temporaries that pass from the one to the other."""

    def then(self, later: "Sweeps") -> "Sweeps":
        tapes = self.tapes | later.tapes
        return Sweeps(self.forward + later.forward, later.backward + self.backward, tapes)

    def with_axis(self, work: Workspace, at: Expr, extent: Affine) -> "Sweeps":
        """With a new axis on each tape, of which the statements use the element `at`."""
        names = work.with_axis(self.tapes, extent)
        forward, backward = (renamed(block, names, at) for block in self[:2])
        return Sweeps(forward, backward, frozenset(names.values()))

    def precautions(self, work: Workspace, line: Line) -> Block:
        zeros = tuple(
            node for tape in sorted(self.tapes) for node in work.filled(tape, FALSE, line)
        )
        return with_each(zeros, lambda a: replace(a, tags=PRECAUTION))

    def there_and_back(self, work: Workspace, line: Line) -> Block:
        return self.precautions(work, line) + self.forward + self.backward


def snapshot(work: Workspace, writes: Iterable[Site], outside: Outside, line: Line) -> Sweeps:
    """Copies out, and back, all that the `writes` may touch at this point of the outer loops."""
    windows = dict.fromkeys(
        (site.access.array, tuple(_fixed(form, outside) for form in site.index)) for site in writes
    )
    copies = Sweeps()
    for name, fixed in windows:
        array = work.variables[name]
        if any(fixed) and (name, (None,) * len(fixed)) in windows:
            continue
        free = {axis: work.namer.name("e") for axis, form in enumerate(fixed) if form is None}
        shape = tuple(array.shape[axis] for axis in free)
        index = [Var(free[axis]) if form is None else form for axis, form in enumerate(fixed)]
        copy = work.temporary(f"{name}_saved", shape, array.dtype)
        there, here = Access(copy, tuple(map(Var, free.values()))), Access(array.name, tuple(index))
        ranges = (within(affine(s), 0, n) for s, n in zip(fixed, array.shape, strict=True) if s)
        test = condition_of(c for both in ranges for c in both if not implies(outside.facts, c))
        save, restore = (
            when([test], over_box(list(free.values()), shape, (assign(*pair, line),)), line)
            for pair in ((there, here), (here, there))
        )
        copies = copies.then(Sweeps(save, restore, frozenset({copy})))
    return copies


def _fixed(subscript: Affine, outside: Outside) -> Expr | None:
    is_fixed = subscript.names <= outside.sizes and not subscript.reads_data
    return subscript.expr if is_fixed and subscript.expr.is_index else None


def backwards(work: Workspace, loop: For, body: Block, start: Affine | None = None) -> Block:
    steps = work.namer.name(f"{loop.iname}_back")
    return (reversed_loop(replace(loop, body=body), steps, start),) if body else ()


def in_stretches(work: Workspace, loop: For, values: Span, body: Sweeps, state: Sweeps) -> Sweeps:
    """About sqrt(n) stretches of as many steps. Each starts from a copy, and reuses the tapes."""
    length, line = affine(Op("isqrt", (values.length.expr,))) + 1, loop.line
    number, step = (work.namer.name(f"{loop.iname}_{part}") for part in ("stretch", "step"))
    locate = substitution({loop.iname: values.start + variable(number) * length + variable(step)})
    domain = all_of([between(ZERO, step, length.expr), locate(loop.domain)])
    plain, forward, backward = (source.rewritten(part, locate) for part in (loop.body, *body[:2]))
    taped = Sweeps(forward, backward, body.tapes).with_axis(work, Var(step), length)
    there = For(step, domain, taped.forward, line)
    again = Sweeps((there,), backwards(work, there, taped.backward), taped.tapes)
    copies = work.with_axis(state.tapes, length)
    save, restore = (renamed(block, copies, Var(number)) for block in state[:2])
    stretches = For(
        number, between(ZERO, number, length.expr), (*save, replace(there, body=plain)), line
    )
    way_back = backwards(work, stretches, restore + again.there_and_back(work, line), Affine())
    at_start = renamed(state.backward, copies, ZERO)
    return Sweeps((stretches,), way_back + at_start, frozenset(copies.values()))


def ends_of(loop: For) -> tuple[Expr, Expr]:
    """Its least value, and one more than its greatest."""
    constraints = [c for part in conjuncts(loop.domain) for c in constraints_of(part) or ()]
    lowers, uppers = solved_for(tuple(c for c in constraints if c.factor(loop.iname)), loop.iname)

    def pick(name: str, forms: Collection[Affine]) -> Expr:
        return fold(name, (Op("cast", (form.expr,), "int") for form in forms))

    return pick("maximum", lowers), pick("minimum", [upper + 1 for upper in uppers])


def by_slots(work: Workspace, loop: For, body: Sweeps, state: Sweeps) -> Block:
    """The way back through a loop of any length, from its first state, with a stack of copies.

    The copies are spaced as in Griewank's binomial checkpointing. So each step runs again r times,
    where `binomial(SLOTS - 1 + r, r)` is the first to reach the loop's length.
    """
    line, stack = loop.line, work.temporary("places", (constant(SLOTS),))
    top, gap, free, runs, reach, first, stop = (
        work.scalar(stem) for stem in ("top", "gap", "free", "runs", "reach", "first", "stop")
    )
    names = {"top": top, "gap": gap, "free": free, "runs": runs, "reach": reach, "first": first}
    names |= {"place": Access(stack, (top,))}

    def formula(text: str) -> Expr:
        return fill(text, step=Var(loop.iname), last=Const(SLOTS - 1), **names)

    def let(target: Access, text: str) -> source.Assign:
        return assign(target, formula(text), line)

    slots = work.with_axis(state.tapes, constant(SLOTS))
    push, load = (renamed(block, slots, top) for block in state[:2])
    ahead = work.namer.name(loop.iname)
    (steps,) = source.rewritten((loop,), substitution({loop.iname: Var(ahead)}))
    assert isinstance(steps, For)
    count_runs = let(runs, "runs + 1"), let(reach, "reach*(free + runs)//runs")
    advance: Block = (
        let(first, "place"),
        let(gap, "step - first"),
        let(free, "last - top"),
        let(runs, "1"),
        let(reach, "free + 1"),
        While(formula("reach <= gap"), count_runs, line),
        let(stop, "first + max(gap*runs//(free - 1 + runs), 1)"),
        For(ahead, all_of([steps.domain, between(first, ahead, stop)]), steps.body, line),
        let(top, "top + 1"),
        assign(names["place"], stop, line),
        *push,
    )
    one_step = (
        While(formula("place > step"), (let(top, "top - 1"),), line),
        *load,
        While(formula("place < step"), advance, line),
        *body.there_and_back(work, line),
    )
    empty = [node for slot in slots.values() for node in work.filled(slot, FALSE, line)]
    start = *empty, *work.filled(stack, ends_of(loop)[0], line), let(top, "0"), *push
    return (*start, *backwards(work, loop, one_step))


def counted(work: Workspace, loop: While) -> tuple[Sweeps, For]:
    """A `while` that counts its rounds, and the loop that repeats them."""
    rounds, iname = work.scalar("rounds"), work.namer.name("round")
    count = assign(rounds, Op("add", (rounds, ONE)), loop.line)
    forward = assign(rounds, ZERO, loop.line), replace(loop, body=(*loop.body, count))
    again = For(iname, between(ZERO, iname, rounds), loop.body, loop.line)
    return Sweeps(forward, (), frozenset({rounds.array})), again
