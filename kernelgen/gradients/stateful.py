"""The gradient of a program that has state, from its spelling to its last names."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from kernelgen.analysis.coverage import is_read_first
from kernelgen.check.bounds import find_uninitialised
from kernelgen.frontend.assembly import rebuilt
from kernelgen.gradients import blocks
from kernelgen.gradients.activity import find_useful, find_varied
from kernelgen.gradients.adjoints import Adjoints
from kernelgen.gradients.blocks import Workspace
from kernelgen.gradients.checkpoints import PRECAUTION
from kernelgen.gradients.derivatives import find_sources
from kernelgen.gradients.distribution import Distributor
from kernelgen.gradients.gathers import Outside
from kernelgen.gradients.inlining import inline_temporaries
from kernelgen.gradients.signatures import dual
from kernelgen.gradients.spelling import Speller
from kernelgen.gradients.state import State
from kernelgen.gradients.tapes import Taper
from kernelgen.ir import source
from kernelgen.ir.affine import without_rules
from kernelgen.ir.dtypes import WEAK, is_narrow, is_tuple
from kernelgen.ir.expr import FALSE, Access, Const, is_op, walk
from kernelgen.ir.kernel import Kernel, Namer
from kernelgen.ir.propagation import with_indices_propagated
from kernelgen.ir.source import Assign, Block, For, If, Line, assignments
from kernelgen.ir.variable import ArrayArgument, Temporary, UserTemporary, Variable

_CHOICES = ("where", "minimum", "maximum", "fmin", "fmax", "and", "or")
Assemble = Callable[[Block, Sequence[Variable]], Kernel]
"""Makes the gradient's kernel of a program and its temporaries."""


def through_state(
    knl: Kernel,
    dtypes: Mapping[str, str],
    results: Mapping[str, Variable],
    seeds: Mapping[str, Variable],
    taken: Collection[str],
    may_be_complex: bool,
    assemble: Assemble,
) -> Kernel:
    """The program from the `seeds` of some outputs to the `results`."""
    state = State(_spelled_out(knl, dtypes, results, taken))
    work, outside = _workspace(state.knl, dtypes, taken), Outside(knl.facts, knl.sizes)
    work.variables |= {v.name: v for v in (*results.values(), *seeds.values())}
    program, line = state.program(), knl.statements[0].line
    taper = _taper(work, state, program, dtypes, results, seeds)
    sweeps = taper.sweep(program, outside)

    # The gradient changes none of its inputs, so it works on copies.
    start: list[source.Node] = []
    copies = {
        name: work.temporary(name, knl.named[name].shape, work.variables[name].dtype)
        for name in knl.outputs
    }
    for name, copy in copies.items():
        if name in state.sites and is_read_first(state.knl, state.sites[name]):
            start += work.filled(copy, name, line)
    forward, backward = (blocks.renamed(sweep, copies) for sweep in sweeps[:2])
    backward = _with_gradients(work, taper.adjoints, backward, results, seeds, may_be_complex)
    whole = (*start, *forward, *backward)
    whole, _ = blocks.without_dead_code(whole, frozenset(v.name for v in results.values()))
    whole = Distributor(work, taper.parallel).block(whole, outside)
    return _finished(work, whole, taken, assemble)


def _workspace(knl: Kernel, dtypes: Mapping[str, str], taken: Collection[str]) -> Workspace:
    """A temporary keeps its dtype, though some of the statements that decide it may be left out."""
    namer = knl.namer()
    namer.taken.update(taken)
    variables: dict[str, Variable] = {}
    for declared in knl.variables:
        dtype = dtypes.get(declared.label)
        if isinstance(declared, UserTemporary):
            if not dtype or dtype in WEAK or is_narrow(dtype) or is_tuple(dtype):
                dtype = declared.dtype
            variables[declared.name] = UserTemporary(declared.name, dtype, declared.shape)
        elif not isinstance(declared, Temporary):
            is_array = isinstance(declared, ArrayArgument)
            variables[declared.name] = replace(declared, dtype=dtype) if is_array else declared
    return Workspace(namer, knl.sizes, variables)


def _spelled_out(
    knl: Kernel, dtypes: Mapping[str, str], inputs: Collection[str], taken: Collection[str]
) -> Kernel:
    work = _workspace(knl, dtypes, taken)
    for declared in knl.source.temporaries:
        work.variables.setdefault(declared.name, declared)
    block = source.rewritten(knl.source.body, without_rules)
    block, _ = with_indices_propagated(block, knl.source.indices)
    speller = Speller(work, dtypes, find_varied(block, inputs, dtypes), blocks.written_in(block))
    block = inline_temporaries(speller.block(block, Outside(knl.facts, knl.sizes)), work, dtypes)
    block, _ = blocks.without_dead_code(block, frozenset(knl.outputs))
    variables = _variables_of(work, block)
    block = blocks.with_own_names(block, Namer([*work.variables, *taken]), Namer(()))
    return rebuilt(knl.name, block, variables, knl.assumptions)


def _variables_of(work: Workspace, block: Block) -> list[Variable]:
    used = source.variables_in(block)
    return [v for v in work.variables.values() if v.name in used or not isinstance(v, Temporary)]


def _taper(
    work: Workspace,
    state: State,
    program: Block,
    dtypes: Mapping[str, str],
    inputs: Collection[str],
    outputs: Collection[str],
) -> Taper:
    assigned = list(assignments(program))
    declared = {name: v.dtype for name, v in work.variables.items() if v.dtype}
    varied = find_varied(program, inputs, {**dtypes, **declared})
    active = sorted(varied & find_useful(program, outputs))
    names = {name: work.temporary(f"d_{name}", work.variables[name].shape) for name in active}
    writes = [state.write_of(n) for n in assigned if not varied.isdisjoint(find_sources(n.value))]
    parallel = set(_parallel_loops(state, program, 0))
    adjoints = Adjoints(work, state, names, inputs, writes, parallel, _has_choices(program, active))
    return Taper(work, state, adjoints, {n.id: adjoints.rule(n) for n in assigned}, parallel)


def _parallel_loops(state: State, block: Block, depth: int) -> Iterator[str]:
    for node in block:
        if isinstance(node, If):
            yield from _parallel_loops(state, node.body + node.otherwise, depth)
        elif not isinstance(node, Assign):
            if isinstance(node, For) and state.is_parallel(node, depth):
                yield node.iname
            yield from _parallel_loops(state, node.body, depth + 1)


def _has_choices(program: Block, active: Collection[str]) -> bool:
    for node in source.nodes(program):
        if isinstance(node, If) and node.condition.arrays:
            if not blocks.written_in((node,)).isdisjoint(active):
                return True
    choices = (e for e in walk(*(n.value for n in assignments(program))) if is_op(e, *_CHOICES))
    by_data = (e for e in choices if e.children[0].arrays or not is_op(e, "where"))
    return any(not find_sources(choice).isdisjoint(active) for choice in by_data)


def _with_gradients(
    work: Workspace,
    adjoints: Adjoints,
    backward: Block,
    results: Mapping[str, Variable],
    seeds: Mapping[str, Variable],
    may_be_complex: bool,
) -> Block:
    """The sweep, between what gives the gradients their first values and what stores them."""
    line, changed = Line(0, "the gradients"), blocks.written_in(backward)
    arguments: dict[str, str] = {}
    first: list[source.Node] = []
    last: list[source.Node] = []

    def copy(target: str, origin: str | None, like: str | None) -> Block:
        def convert(node: Assign) -> Assign:
            element = Access(str(like), node.target.index)
            return replace(node, value=dual(node.value, element, work.variables[str(like)].dtype))

        block = work.filled(target, origin or Const(0.0), line)
        is_converted = origin and may_be_complex
        return blocks.with_each(block, convert) if is_converted else block

    for name, gradient in adjoints.names.items():
        result, seed = results.get(name), seeds.get(name)
        if result and result.dtype and not (is_narrow(result.dtype) or may_be_complex):
            arguments[gradient] = result.name
        elif seed and not (result or gradient in changed or may_be_complex):
            arguments[gradient] = seed.name
        origin = seed.name if seed else None
        is_seeded = origin and origin == arguments.get(gradient)
        # A result has to be written, even if it is its own seed.
        if gradient not in work.owners and (not is_seeded or (result and gradient not in changed)):
            first += copy(arguments.get(gradient, gradient), origin, origin)
    for name, result in results.items():
        if result.name not in arguments.values():
            like = seeds[name].name if name in seeds else name
            last += copy(result.name, adjoints.names.get(name), like)
    return (*first, *blocks.renamed(backward, arguments), *last)


def _finished(work: Workspace, block: Block, taken: Collection[str], assemble: Assemble) -> Kernel:
    """Gives a first value to just those temporaries that the checker cannot see are written."""
    variables = _variables_of(work, block)
    old = [v for v in variables if isinstance(v, Temporary)]
    namer = Namer([*taken, *(v.name for v in variables if not isinstance(v, Temporary))])
    names = {v.name: namer.name(blocks.stem_of(v.name)) for v in old}

    def built(start: Block, needy: Collection[str]) -> Kernel:
        kept = blocks.with_only(block, lambda n: n.tags != PRECAUTION or n.target.array in needy)
        kept = blocks.with_each(kept, lambda node: replace(node, tags=frozenset()))
        kept = blocks.renamed(start + kept, names)
        used = blocks.written_in(kept)
        temporaries = [replace(v, name=names[v.name]) for v in old if names[v.name] in used]
        return assemble(blocks.with_own_names(kept, Namer(namer.taken), Namer(())), temporaries)

    def unproved(knl: Kernel) -> list[str]:
        labels = {knl.named[name].label for name in find_uninitialised(knl)}
        return [name for name, label in names.items() if label in labels]

    if not (doubtful := unproved(knl := built((), ()))):
        return knl
    if not (others := unproved(knl := built((), doubtful))):
        return knl
    zeros = (work.filled(name, FALSE, Line(0, "first values")) for name in others)
    return built(tuple(node for block in zeros for node in block), doubtful)
