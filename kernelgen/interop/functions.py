"""What `to_torch` and `to_jax` give: a function that takes a kernel's arguments by position too."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from kernelgen.analysis.accesses import sites_by_array
from kernelgen.analysis.arguments import normalise_names, result_maker
from kernelgen.analysis.coverage import is_read_first
from kernelgen.errors import ArgumentError
from kernelgen.frontend.assembly import unscheduled
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.unfold import with_rules_expanded
from kernelgen.ir.variable import ArrayArgument, OpenExtent, Size
from kernelgen.schedule.scheduler import Scheduler


class KernelFunction(ABC):
    """Its parameters are the kernel's inputs, then the arrays that it updates, then its sizes.

    Other outputs can be passed by name. It checks the arguments, since the frameworks' messages
    name none of them.
    """

    def __init__(self, knl: Kernel, schedule: Scheduler) -> None:
        self.kernel, self._schedule = knl, schedule
        self.__name__ = self.__qualname__ = knl.name
        plain = with_rules_expanded(unscheduled(knl))
        sites = sites_by_array(plain.statements)
        updated = [name for name in knl.outputs if is_read_first(plain, sites[name])]
        inputs = [a.name for a in knl.args if not isinstance(a, Size) and a.name not in knl.written]
        sizes = [a.name for a in knl.args if isinstance(a, Size) and not isinstance(a, OpenExtent)]
        self._parameters = (*inputs, *updated, *sizes)
        self._keywords = frozenset({*self._parameters, *knl.outputs})
        self._required = tuple(name for name in inputs if sites[name])
        self._arrays = frozenset(arg.name for arg in knl.args if isinstance(arg, ArrayArgument))
        self._result = result_maker(knl.outputs)

    def __deepcopy__(self, memo: object) -> "KernelFunction":
        return self

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        return self._result(*self.apply(self._bind(positional, named)))

    def _bind(self, positional: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
        if not self._keywords.issuperset(named):
            named = normalise_names(named)
        given = dict(zip(self._parameters, positional, strict=False)) | named
        is_valid = len(given) == len(positional) + len(named) and self._keywords.issuperset(named)
        args = {n: self._convert(n, value) for n, value in given.items() if value is not None}
        if not (is_valid and all(name in args for name in self._required)):
            raise ArgumentError(
                f"this operator takes {', '.join(self._parameters)}; it needs "
                f"{', '.join(self._required)}."
            )
        return args

    @abstractmethod
    def _convert(self, name: str, value: Any) -> Any:
        """The argument as one of the framework's arrays or as a Python number."""

    @abstractmethod
    def apply(self, args: dict[str, Any]) -> Sequence[Any]:
        """The outputs, for arguments that have been converted."""
