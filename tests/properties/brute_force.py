"""Confirming a refusal by listing the schedule's accesses, with none of the checker's logic."""

from collections import defaultdict
from typing import NamedTuple

from kernelgen.analysis.accesses import sites_by_array
from kernelgen.analysis.ranges import constant_range
from kernelgen.ir.affine import equal, variable
from kernelgen.ir.evaluate import evaluate
from kernelgen.ir.nest import Nest
from kernelgen.ir.statement import Coordinate
from kernelgen.ir.unfold import with_rules_expanded
from kernelgen.ir.variable import ScanTotal
from kernelgen.lower.plan import settle


class Event(NamedTuple):
    site: object
    point: dict

    def numbers(self, exprs):
        return tuple(evaluate(e, self.point) if e.is_index else None for e in exprs)

    def value(self, access):
        return access.array, self.numbers(access.index), self.numbers(access.key)

    def source_time(self):
        return tuple(
            s if isinstance(s, int) else evaluate(s.value, self.point) for s in self.site.time
        )

    def is_instance(self, instance):
        steps = (step for step in self.site.time if isinstance(step, Coordinate))
        iteration = tuple((step.iname, evaluate(step.value, self.point)) for step in steps)
        own = self.site.statement.id, iteration, self.site.writes
        return own == (instance.statement, instance.iteration, instance.writes)


def points(domain, inames, known):
    """Loops that the sizes do not bound, such as `while` loops, get a few iterations."""
    if not all(evaluate(c, known) >= 0 for c in domain if c.names <= known.keys()):
        return
    if not inames:
        yield known
        return
    fixed = tuple(c for name, value in known.items() for c in equal(variable(name), value))
    values = constant_range(domain + fixed, variable(inames[0]))
    for value in range(12) if values is None else values:
        yield from points(domain, inames[1:], known | {inames[0]: value})


def events_on(sites, sizes):
    for site in sites:
        domain = tuple(c for c in site.statement.domain if not c.reads_data)
        for point in points(domain, site.statement.inames, sizes):
            if all(evaluate(c, point) for c in site.conditions if c.is_test):
                yield Event(site, point)


def confirms_wrong_order(knl, witness):
    """Whether the two instances do conflict, in this order, and the schedule does not keep it."""
    knl = settle(with_rules_expanded(knl))[0]
    sizes = dict.fromkeys(knl.sizes, 0) | dict(witness.sizes)
    nest, sites = Nest(knl.statements, knl.tags), sites_by_array(knl.statements)
    uses = {}

    def originals(event):
        """The source's accesses that a copy to or from a staged temporary stands for."""
        served = event.site.statement.serves
        if served is None or served.array == event.site.access.array:
            return [event]
        if served.array not in uses:
            uses[served.array] = defaultdict(list)
            for use in events_on(sites[served.array], sizes):
                if (
                    use.site.statement.serves is None
                    or use.site.statement.serves.array != served.array
                ):
                    uses[served.array][use.value(use.site.access)].append(use)
        return [e for use in uses[served.array][event.value(served)] for e in originals(use)]

    def surely_before(first, second):
        loops = [node.loop.iname for node in nest.shared(first.site.position, second.site.position)]
        own, other = ([*(e.point[i] for i in loops), e.site.position] for e in (first, second))
        return own < other or (own == other and first.point == second.point)

    namesakes = [name for name in sites if knl.named[name].label == witness.array]
    events = [e for name in namesakes for e in events_on(sites[name], sizes)]
    pairs = [(event, original) for event in events for original in originals(event)]
    # A witness on an accumulator names the fill itself, whose time is still that of its uses.
    sources, sinks = (
        [pair for pair in pairs if any(event.is_instance(instance) for event in pair)]
        for instance in witness.instances
    )
    # The source has no such variable, and so no order for it.
    is_running_total = isinstance(knl.named.get(witness.array), ScanTotal)
    return any(
        first.value(first.site.access)[:2] == second.value(second.site.access)[:2]
        and (first.site.writes or second.site.writes)
        and (is_running_total or earlier.source_time() < later.source_time())
        and not surely_before(first, second)
        for first, earlier in sources
        for second, later in sinks
    )
