"""What the passes can look up while they rewrite a launch."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kernelgen.check.checker import Proof
from kernelgen.ir.affine import Affine
from kernelgen.ir.cached import cached
from kernelgen.ir.kernel import Kernel
from kernelgen.lower.context import Context
from kernelgen.lower.fragments import Fragment
from kernelgen.lower.machine import Machine
from kernelgen.lower.outline import LaunchOutline
from kernelgen.lower.program import Buffer
from kernelgen.lower.rings import Ring
from kernelgen.lower.symbols import Symbols
from kernelgen.lower.values import Values


@dataclass(frozen=True)
class Environment:
    """Each launch has its own. Only `symbols`, which they share, changes from pass to pass."""

    symbols: Symbols
    machine: Machine
    proof: Proof
    lengths: Mapping[str, Affine]
    """Of the thread loops and the unrolled ones."""
    aligned: bool
    """Whether every array starts on a multiple of 16 bytes."""
    flushed: frozenset[str]
    """The private accumulators of sums that may be long."""
    outline: LaunchOutline
    rings: tuple[Ring, ...]
    """Those that this launch fills asynchronously."""
    fragments: Mapping[str, Fragment]
    """The tiles that stay in registers."""
    _values: dict[Context, Values] = field(default_factory=dict)

    @property
    def knl(self) -> Kernel:
        return self.symbols.knl

    @property
    def buffers(self) -> dict[str, Buffer]:
        return self.symbols.buffers

    @property
    def threads(self) -> Mapping[str, Affine]:
        return self.outline.threads

    @cached
    def written(self) -> frozenset[str]:
        statements = self.proof.placement.knl.statements
        return frozenset(statements[at].target.array for at in self.outline.members)

    @cached
    def is_tensorized(self) -> bool:
        statements = self.proof.placement.knl.statements
        return any(statements[at].mma for at in self.outline.members)

    def rings_via(self, way: str) -> list[Ring]:
        return [ring for ring in self.rings if ring.plan.via == way]

    def values(self, context: Context) -> Values:
        if context not in self._values:
            self._values[context] = Values(self.symbols, context)
        return self._values[context]
