"""Tagged loops that store through index arrays, or subscripts that are not affine.

loopy trusts the indices not to collide. Here such a loop runs in order, which is right if they
do not, and defined if they do.
"""

import kernelgen.api as kg
from kernelgen.analysis.polyhedra import opaque_atoms
from kernelgen.ir.affine import affine
from kernelgen.ir.statement import coordinates_in
from kernelgen.ir.tags import AUTO, AXES, INNERMOST


def with_scatters_in_order(knl: kg.Kernel, lockstep: frozenset[str] | None) -> kg.Kernel | None:
    """None unless such stores are all that is wrong with the schedule.

    With barriers, order keeps the meaning only for the loops in `lockstep`; without, pass None.
    """
    scatters = [
        statement
        for statement in knl.statements
        if statement.target.array in knl.outputs and not statement.atomic
        if any(opaque_atoms(map(affine, statement.target.index)))
    ]
    parallel = {
        iname
        for statement in scatters
        for iname in statement.inames
        if knl.tags.get(iname) in (*AXES, *INNERMOST, AUTO)
    }
    steps = (step for s in scatters for step in coordinates_in(s.time))
    in_text = {step.iname for step in steps if step.value.names & parallel}
    if not in_text or (lockstep is not None and not in_text <= lockstep):
        return None
    trusting = knl
    for iname in sorted(in_text):
        trusting = kg.assume_independent(trusting, iname)
    kg.verify(trusting)
    return kg.untag_inames(knl, sorted(parallel))
