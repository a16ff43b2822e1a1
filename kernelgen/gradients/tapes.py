"""Reverse mode through state: the program runs, and then its statements are taken back in turn.

A value that a derivative needs and a later statement overwrites goes on a *tape*: a temporary with
an axis for each loop around. Where the tapes would outgrow the arrays that a loop works on, the
loop is run again instead.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kernelgen.analysis.accesses import Site
from kernelgen.analysis.ranges import Span
from kernelgen.gradients import checkpoints
from kernelgen.gradients.adjoints import Adjoints, Rule
from kernelgen.gradients.blocks import (
    Workspace,
    assign,
    inside,
    read_in,
    written_in,
)
from kernelgen.gradients.checkpoints import Sweeps, backwards
from kernelgen.gradients.gathers import Outside
from kernelgen.gradients.state import State
from kernelgen.ir import source
from kernelgen.ir.affine import Affine, variable
from kernelgen.ir.expr import Access, Const, walk
from kernelgen.ir.source import Assign, Block, For, If, While, assignments

_SHORT = 64
"""The tapes of a loop with no more iterations are kept, whatever their size."""


class _Place(NamedTuple):
    """Where a block stands."""

    outside: Outside
    loops: tuple[str, ...] = ()
    needed: tuple[Site, ...] = ()
    """The reads that have to find their values again."""
    restored: frozenset[str] = frozenset()
    """The arrays that a loop around has copied whole."""


@dataclass
class Taper:
    work: Workspace
    state: State
    adjoints: Adjoints
    rules: Mapping[str, Rule]
    """By the ids of the assignments."""
    parallel: set[str]
    """The loops whose iterations may run in any order."""
    repeated: dict[str, For | While] = field(default_factory=dict)
    """The loops that are run again from a copy of their state, by the names of `_name_of`."""
    subscripts: dict[Site, None] = field(default_factory=dict)
    """The reads that say where an overwritten value belongs."""

    def sweep(self, block: Block, outside: Outside) -> Sweeps:
        """To repeat a loop or to restore a value needs more values, so this takes a few tries."""
        while True:
            before = len(self.repeated), len(self.subscripts)
            sweeps = self._block(block, _Place(outside, needed=self._needed_in(block)))
            if before == (len(self.repeated), len(self.subscripts)):
                return sweeps

    def _needed_in(self, block: Block) -> tuple[Site, ...]:
        needed = [site for node in assignments(block) for site in self.rules[node.id].needed]
        needed += (site for site in self.state.sites_in(block) if site in self.subscripts)
        for loop in source.nodes(block):
            if isinstance(loop, For | While) and _name_of(loop) in self.repeated:
                if any(self.rules[node.id].backward for node in assignments(loop.body)):
                    needed += (site for site in self.state.sites_in(loop.body) if not site.writes)
        return tuple(dict.fromkeys(needed))

    def _block(self, block: Block, place: _Place) -> Sweeps:
        sweeps = Sweeps()
        for node in block:
            if isinstance(node, Assign):
                sweeps = sweeps.then(self._assignment(node, place))
            elif isinstance(node, If):
                sweeps = sweeps.then(self._branch(node, place))
            else:
                sweeps = sweeps.then(self._loop(node, place))
        return sweeps

    def _assignment(self, node: Assign, place: _Place) -> Sweeps:
        rule, target = self.rules[node.id], node.target
        write = self.state.write_of(node)
        if target.array in place.restored or not self.state.overwrites(write, place.needed):
            return Sweeps(rule.forward, rule.backward, rule.tapes)
        reads = (e for e in walk(*target.index) if isinstance(e, Access))
        self.subscripts |= dict.fromkeys(self.state.reads_of(node, reads))
        old = self.work.scalar(f"{target.array}_old", self.work.variables[target.array].dtype)
        return Sweeps(
            (assign(old, target, node.line), *rule.forward),
            (assign(target, old, node.line), *rule.backward),
            rule.tapes | {old.array},
        )

    def _branch(self, node: If, place: _Place) -> Sweeps:
        then = self._block(node.body, place._replace(outside=inside(node, place.outside)))
        otherwise = self._block(node.otherwise, place)
        forward = replace(node, body=then.forward, otherwise=otherwise.forward)
        backward = replace(node, body=then.backward, otherwise=otherwise.backward)
        is_used = then.backward or otherwise.backward
        return Sweeps((forward,), (backward,) if is_used else (), then.tapes | otherwise.tapes)

    def _body(self, loop: For | While, place: _Place) -> Sweeps:
        """One iteration. Its own temporaries count as tapes, if the way back reads them."""
        loops = (*place.loops, _name_of(loop))
        body = self._block(
            loop.body, place._replace(outside=inside(loop, place.outside), loops=loops)
        )
        owned = sorted(n for n in written_in(loop.body) if self.state.depth_of(n) == len(loops))
        gradients = [self.adjoints.names[name] for name in owned if name in self.adjoints.names]
        self.work.owners |= dict.fromkeys((*owned, *gradients, *body.tapes), loops)
        for node in _outside_loops(loop.body):
            self.work.owners |= dict.fromkeys(self.rules[node.id].scalars, loops)
        if not body.backward:
            return body
        backward = body.backward
        for name in gradients:
            backward = _before_first_use(
                backward, name, self.work.filled(name, Const(0.0), loop.line)
            )
        tapes = body.tapes | read_in(body.backward).intersection(owned)
        return Sweeps(body.forward, backward, tapes)

    def _loop(self, loop: For | While, place: _Place) -> Sweeps:
        if (name := _name_of(loop)) not in self.repeated:
            sums, within = Sweeps(), place
            if isinstance(loop, For) and name in self.parallel:
                # One copy of a total does for all the additions to it.
                totals = set(self.state.sums_in(loop, len(place.loops))) - place.restored
                writes = (s for s in self.state.sites_in(loop.body) if s.access.array in totals)
                sums = self._snapshot(loop, writes, place.needed, place)
                within = place._replace(restored=place.restored | totals)
            if taped := self._taped(loop, self._body(loop, within), place):
                return sums.then(taped)
            self.repeated[name] = loop
        return self._repeated(loop, place)

    def _taped(self, loop: For | While, body: Sweeps, place: _Place) -> Sweeps | None:
        """The loop with a place on the tapes for each iteration, unless that takes too much."""
        if not body.backward:
            return Sweeps((loop,))
        if isinstance(loop, While):
            if body.tapes:
                return None
            count, again = checkpoints.counted(self.work, loop)
            return count._replace(backward=backwards(self.work, again, body.backward))
        if body.tapes:
            values = self.work.span_of(loop, place.outside)
            if not (values and self._keeps_tapes(loop, values, body.tapes)):
                return None
            at = variable(loop.iname) - values.start
            body = body.with_axis(self.work, at.expr, values.length)
        if loop.iname in self.parallel:
            backward: Block = (replace(loop, body=body.backward),)
        else:
            backward = backwards(self.work, loop, body.backward)
        return Sweeps((replace(loop, body=body.forward),), backward, body.tapes)

    def _keeps_tapes(self, loop: For, values: Span, tapes: Collection[str]) -> bool:
        """Whether they would be no larger than some array that the loop goes through."""
        inner = (node for node in source.nodes(loop.body) if isinstance(node, For | While))
        if loop.iname in self.parallel and any(_name_of(n) not in self.parallel for n in inner):
            # Each thread then has one short tape, which stays in its cache.
            return False
        if not values.length.terms and values.length.const <= _SHORT:
            return True
        slices = [
            _sizes_in(self.work.variables[site.access.array].shape, but=axis)
            for site in self.state.sites_in(loop.body)
            for axis, subscript in enumerate(site.index)
            if subscript.factor(loop.iname)
        ]
        shapes = (self.work.variables[tape].shape for tape in tapes)
        return all(any(_sizes_in(shape) <= each for each in slices) for shape in shapes)

    def _snapshot(
        self, loop: For | While, sites: Iterator[Site], reads: Collection[Site], place: _Place
    ) -> Sweeps:
        writes = [site for site in sites if site.writes and self.state.overwrites(site, reads)]
        return checkpoints.snapshot(self.work, writes, place.outside, loop.line)

    def _repeated(self, loop: For | While, place: _Place) -> Sweeps:
        body = self._body(loop, place._replace(needed=self._needed_in(loop.body)))
        shared = self.state.shared_sites(loop, len(place.loops)).values()
        own_reads = [site for sites in shared for site in sites if site.reads and body.backward]
        sites = (site for sites in shared for site in sites)
        state = self._snapshot(loop, sites, [*place.needed, *own_reads], place)
        if taped := self._taped(loop, body, place):
            return state.then(taped)
        plain = Sweeps((loop,))
        if isinstance(loop, While):
            plain, loop = checkpoints.counted(self.work, loop)
        if loop.iname in self.parallel:
            backward: Block = (replace(loop, body=body.there_and_back(self.work, loop.line)),)
        elif values := self.work.span_of(loop, place.outside):
            return checkpoints.in_stretches(self.work, loop, values, body, state)
        else:
            backward = checkpoints.by_slots(self.work, loop, body, state)
        return state.then(plain._replace(backward=state.backward + backward))


def _name_of(loop: For | While) -> str:
    return loop.iname if isinstance(loop, For) else min(loop.condition.arrays)


def _before_first_use(block: Block, name: str, start: Block) -> Block:
    users = [at for at, node in enumerate(block) if name in source.variables_in((node,))]
    if not users:
        return block
    first = block[at := users[0]]
    if len(users) == 1 and isinstance(first, If) and not first.otherwise:
        first = replace(first, body=_before_first_use(first.body, name, start))
        return (*block[:at], first, *block[at + 1 :])
    return (*block[:at], *start, *block[at:])


def _outside_loops(block: Block) -> Iterator[Assign]:
    for node in block:
        if isinstance(node, Assign):
            yield node
        elif isinstance(node, If):
            yield from _outside_loops(node.body + node.otherwise)


def _sizes_in(shape: tuple[Affine, ...], but: int | None = None) -> Counter[frozenset[str]]:
    return Counter(
        extent.names for axis, extent in enumerate(shape) if axis != but and extent.names
    )
