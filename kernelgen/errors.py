"""Every error that a user can cause."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from typing import Any


class KernelgenError(Exception):
    """The base of every error that a user can cause."""


class ParseError(KernelgenError):
    """The text or the declarations given to `make_kernel` do not describe a kernel."""


class DTypeError(KernelgenError):
    """A dtype is unknown or missing, or does not suit an operation."""


class TransformError(KernelgenError):
    """A transform's arguments do not fit the kernel."""


class ScheduleError(KernelgenError):
    """The checker cannot prove that the kernel computes what was written.

    `witness`, where there is one, holds the sizes and iterations at which it goes wrong.
    """

    def __init__(self, message: str, witness: object = None) -> None:
        super().__init__(message)
        self.witness = witness


REQUIREMENT_FAILED = "Python would raise an exception here."


class BoundsError(KernelgenError):
    """A subscript lies outside its array, or an integer outside what its type holds."""


class ArgumentError(KernelgenError):
    """The arguments of a call do not fit."""


class DeviceError(KernelgenError):
    """A device is missing, broken, or too small for the kernel."""


class LimitError(KernelgenError):
    """The kernel exceeds one of the limits in `kernelgen.limits`."""


def did_you_mean(name: object, known: Iterable[str]) -> str:
    """A sentence to append to an error about the unknown `name`."""
    choices = sorted(set(known))
    if close := get_close_matches(str(name), choices, n=1):
        return f" Did you mean '{close[0]}'?"
    if 0 < len(choices) <= 16:
        return f" Choose from: {', '.join(choices)}."
    return ""


@contextmanager
def reading(what: str, error_type: type[KernelgenError] = ParseError) -> Iterator[None]:
    """Says what was being read when a `ParseError` came."""
    try:
        yield
    except ParseError as error:
        raise error_type(f"cannot read {what}: {error}") from None


def import_optional(
    module: str, extra: str, error_type: type[KernelgenError] = KernelgenError
) -> Any:
    """A module that one of kernelgen's extras brings."""
    try:
        return import_module(module)
    except ImportError as error:
        cure = f"Install kernelgen's `{extra}` extra: pip install '.[{extra}]'."
        raise error_type(f"{module} cannot be loaded ({error}). {cure}") from None
