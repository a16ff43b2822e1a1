"""What loopy infers for each instruction: the loops around it, and what it waits for."""

from fnmatch import fnmatchcase

from kernelgen.compat.description import Description, Instruction
from kernelgen.compat.errors import LoopyError
from kernelgen.errors import did_you_mean


def settled(description: Description) -> Description:
    """`description` with all of that written out, so that it survives a change of instructions.

    As in loopy, an instruction may still come to wait for a new only writer of what it reads.
    """
    instructions = description.instructions
    if changed := [each for each in instructions if not isinstance(each.predicates, tuple)]:
        raise LoopyError(f"the predicates of '{changed[0]}' cannot be replaced. Make it anew.")
    reduced = {each: each.reduction_inames() for each in instructions}
    inames = {each: _stated_inames(description, each, reduced[each]) for each in instructions}
    ids, is_growing = {each.id for each in instructions}, True
    while is_growing:
        is_growing = False
        for each in (each for each in instructions if not each.inames_are_final):
            if new := _inherited_inames(description, each, inames) - inames[each] - reduced[each]:
                inames[each], is_growing = inames[each] | new, True

    def written_out(each: Instruction) -> Instruction:
        earlier = _dependences(description, each, inames[each] | reduced[each], ids)
        return each.copy(within_inames=inames[each], inames_are_final=True, depends_on=earlier)

    return description.with_each(written_out)


def _stated_inames(
    description: Description, instruction: Instruction, reduced: frozenset[str]
) -> frozenset[str]:
    """Those that it names, and those that their domains are nested in."""
    inames, loops = instruction.within_inames, description.home.keys() - reduced
    while outer := (description.parameters(inames | reduced) & loops) - inames:
        inames |= outer
    return inames


def _inherited_inames(
    description: Description, reader: Instruction, inames: dict[Instruction, frozenset[str]]
) -> set[str]:
    """The loops in which a value that it needs is set anew."""
    writers, inherited = description.writers, set[str]()
    for name in reader.reads & writers.keys():
        repeating = (inames[w].difference(*(t.names for t in w.targets)) for w in writers[name])
        inherited |= frozenset.intersection(*repeating)
    for bound in description.parameters(inames[reader]):
        inherited.update(*(inames[writer] for writer in writers.get(bound, ())))
    return inherited


def _dependences(
    description: Description, waiter: Instruction, inames: frozenset[str], ids: set[str]
) -> frozenset[str]:
    earlier = set()
    for pattern in sorted(waiter.depends_on):
        if pattern in ids:
            earlier.add(pattern)
        elif ":" in pattern:
            earlier.update(each.id for each in description.matching(pattern))
        elif matches := [id for id in ids if fnmatchcase(id, pattern)]:
            earlier.update(matches)
        else:
            raise LoopyError(
                f"'{waiter}' depends on '{pattern}', but no instruction has that id."
                + did_you_mean(pattern, ids)
            )
    needed = description.parameters(inames)
    if not waiter.dependences_are_final:
        needed |= waiter.reads
    writers = (description.writers.get(name, []) for name in needed)
    earlier.update(only[0].id for only in writers if len(only) == 1)
    return frozenset(earlier - {waiter.id})
