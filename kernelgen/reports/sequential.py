"""Why a nest runs in one thread."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from kernelgen.frontend.assembly import unscheduled
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.source import Line
from kernelgen.ir.tags import AUTO, AXES
from kernelgen.ir.unfold import with_rules_expanded
from kernelgen.schedule.survey import Freedom, Survey

_FEW_INSTANCES = 256
"""A statement that runs no more often than this is not worth a remark."""


@dataclass(frozen=True)
class SequentialLine:
    """A line that no loop of its own spreads over threads or blocks, and why not."""

    line: Line
    reasons: tuple[str, ...]

    def lines(self) -> Iterator[str]:
        yield str(self.line)
        yield from (f"    {reason}" for reason in self.reasons)


def find_sequential_lines(knl: Kernel, sizes: Mapping[str, int]) -> tuple[SequentialLine, ...]:
    """The reasons speak of the source's loops. Lines that share their loops are named once."""
    concurrent = {iname for iname, tag in knl.tags.items() if tag in (*AXES, AUTO)}
    statements = with_rules_expanded(knl).statements
    spread = {s.line for s in statements if concurrent & set(s.inames)}
    # A temporary that has been inlined is computed in no loops of its own.
    running = {s.id for s in statements}
    survey = Survey(with_rules_expanded(unscheduled(knl)), sizes, {})
    around_spread = {loop for s in survey.knl.statements if s.line in spread for loop in s.loops}
    named, lines = set(around_spread), []
    for position in sorted(range(len(survey.knl.statements)), key=survey.instances, reverse=True):
        statement = survey.knl.statements[position]
        is_dear = statement.id in running and survey.instances(position) > _FEW_INSTANCES
        if is_dear and not named.issuperset(statement.loops):
            named.update(statement.loops)
            inames = (loop.iname for loop in statement.loops if not loop.flag)
            reasons = tuple(_reason(survey, iname, position) for iname in inames)
            lines.append(SequentialLine(statement.line, reasons))
    return tuple(sorted(lines, key=lambda each: each.line))


def _reason(survey: Survey, iname: str, position: int) -> str:
    def is_in_this_loop(other: int) -> bool:
        return any(node.loop.iname == iname for node in survey.nest.shared(position, other))

    for first, second in survey.hindrances.get(iname, ()):
        if is_in_this_loop(first.position):
            earlier, later = ("writes" if site.writes else "reads" for site in (first, second))
            reason = f"'{iname}' {earlier} {first.access}, and later {later} {second.access}."
            if any(form.reads_data for form in first.index + second.index):
                reason += " See {atomic} and assume_independent."
            return reason
    if survey.freedom[iname] == Freedom.ATOMIC:
        return f"'{iname}' makes atomic updates, for which threads may queue."
    return f"'{iname}' could be spread, but has no tag."
