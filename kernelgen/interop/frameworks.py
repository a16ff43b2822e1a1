"""`to_torch` and `to_jax`, which import their frameworks."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kernelgen.analysis.arguments import require_kernel
from kernelgen.errors import import_optional
from kernelgen.ir.cached import cached
from kernelgen.ir.kernel import Kernel
from kernelgen.runtime.arrays import DeviceArray
from kernelgen.runtime.foreign import Torch, library_of
from kernelgen.runtime.tracing import is_traced
from kernelgen.schedule.scheduler import Scheduler, autoschedule


def to_torch(
    knl: Kernel, schedule: Scheduler = autoschedule, *, inplace: bool = False
) -> Callable[..., Any]:
    """A function of tensors that autograd, `torch.func`, `torch.compile` and CUDA graphs can take.

    It takes the kernel's inputs by name, or in the order of `knl.args`, and returns new tensors.
    With `inplace`, it changes those that the kernel writes. A kernel with no tags, and its
    derivatives, go through `schedule(knl, device, sizes)`.
    """
    import_optional("torch", "torch")
    from kernelgen.interop.torch_functions import TorchFunction

    return TorchFunction(require_kernel(knl), schedule, bool(inplace))


def to_jax(knl: Kernel, schedule: Scheduler = autoschedule) -> Callable[..., Any]:
    """A function of JAX's arrays that `jax.jit`, `grad`, `jvp` and `vmap` can all take.

    It is called and scheduled like the function of `to_torch`, and returns new arrays.
    """
    import_optional("jax", "jax")
    from kernelgen.interop.jax_functions import JaxFunction

    return JaxFunction(require_kernel(knl), schedule)


class TracedKernel:
    """Stands for a compiled kernel, where a framework follows what is done with its arrays.

    `check` raises an error if the kernel is out of date.
    """

    def __init__(
        self, knl: Kernel, schedule: Scheduler, check: Callable[[], None] = lambda: None
    ) -> None:
        self._knl, self._schedule, self._check = knl, schedule, check

    def __call__(self, args: Mapping[str, Any], like: Any = None) -> Any:
        """`like` is an array that is traced, by default one of `args`."""
        like = next(filter(is_traced, args.values())) if like is None else like
        if not isinstance(library := library_of(like), Torch):
            return self._in_jax(**args)
        inputs = args.keys() - self._knl.written
        tables = (name for name in inputs if isinstance(args[name], np.ndarray | DeviceArray))
        tensors = {name: library.adopt(args[name], like).to(like.device) for name in tables}
        return self._in_torch(**{**args, **tensors})

    @cached
    def _in_jax(self) -> Callable[..., Any]:
        return to_jax(self._knl, self._schedule)

    @cached
    def _in_torch(self) -> Callable[..., Any]:
        from kernelgen.interop.torch_functions import TorchFunction

        return TorchFunction(self._knl, self._schedule, True, self._check)
