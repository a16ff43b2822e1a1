"""The calls in a function: helpers are inlined, and the rest go to their handlers."""

import ast
import inspect
from collections.abc import Hashable, Mapping, Sequence
from functools import partial, reduce
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from kernelgen.errors import LimitError, ParseError
from kernelgen.frontend.reducers import UserReducer
from kernelgen.ir.dtypes import DTYPES
from kernelgen.ir.kernel import Kernel
from kernelgen.ir.primitives import FUNCTIONS
from kernelgen.python.arithmetic import astype, call_ufunc
from kernelgen.python.arrays import make_range
from kernelgen.python.definitions import definition_of
from kernelgen.python.emitter import Emitter
from kernelgen.python.expressions import computed
from kernelgen.python.extras import Formatted
from kernelgen.python.flow import RESULT, RETURNED, flow_of, has_flag
from kernelgen.python.frames import Closure, Frame, lasting
from kernelgen.python.generators import function_for
from kernelgen.python.kernel_calls import call_kernel
from kernelgen.python.numba_helpers import converted, declared_signature, is_numbas
from kernelgen.python.outside import Outside
from kernelgen.python.python_builtins import extremum, steps_of
from kernelgen.python.reducer_calls import reduce_arrays
from kernelgen.python.reductions import require_elements
from kernelgen.python.registry import HANDLERS, STAND_INS
from kernelgen.python.statements import Executor, Raised
from kernelgen.python.values import Grid, Method, is_number, is_static

_DEEPEST_CALL = 40
_OPAQUE_PACKAGES = ("numpy", "numba", "scipy", "torch", "random")
"""Their Python functions are not inlined: an error about their insides would help no one."""
_PURE_MODULES = ("numpy", "numpy.linalg", "math", "cmath", "operator", "_operator")
_PURE_BUILTINS = (abs, bool, complex, divmod, float, int, len, max, min, pow, round, sorted, sum)
_IMPURE = frozenset("load loadtxt genfromtxt fromfile save savetxt savez seterr memmap".split())


def run_function(outside: Outside, closure: Closure, arguments: Mapping[str, Any]) -> Any:
    """What the function returns. An exception that it is sure to raise is raised here."""
    outermost = Frame(outside.emitter, closure, flow_of(closure.definition.node), frozenset())
    try:
        return Inliner(outside, outermost).enter(closure, arguments)
    except Raised as raised:
        raise raised.args[0] from None


class Inliner(Executor):
    def call(self, node: ast.Call) -> Any:
        function = self.evaluate(node.func)
        if any(function is each for each in (sum, min, max, any, all)):
            return self._consume(function, node)
        if isinstance(function, UserReducer) and len(node.args) == 1 and not node.keywords:
            if isinstance(terms := node.args[0], ast.GeneratorExp | ast.ListComp):
                return self.reduce_generator(self.outside.reduction(function), terms)
        if function is print and any(isinstance(arg, ast.JoinedStr) for arg in node.args):
            options = {str(keyword.arg): self.evaluate(keyword.value) for keyword in node.keywords}
            return self.apply(print, list(map(self._printed, node.args)), options, "print")
        if any(keyword.arg is None for keyword in node.keywords):
            raise ParseError("a kernel cannot pass `**keywords`. Name each of them.")
        nodes = [*node.args, *(keyword.value for keyword in node.keywords)]
        if node.args and isinstance(node.args[0], ast.ListComp) and _takes_array(function):
            values = [self.tabulate(node.args[0]), *self.evaluate_all(nodes[1:])]
        else:
            values = self.evaluate_all(nodes)
        count = len(values) - len(node.keywords)
        keywords = {str(k.arg): v for k, v in zip(node.keywords, values[count:], strict=True)}
        return self.apply(function, values[:count], keywords, ast.unparse(node.func))

    def _printed(self, node: ast.expr) -> Any:
        if isinstance(node, ast.JoinedStr):
            return Formatted(map(self._printed, node.values))
        if isinstance(node, ast.FormattedValue) and node.format_spec:
            raise ParseError("a kernel prints all of a number's digits. Leave the format out.")
        value = self.evaluate(node.value if isinstance(node, ast.FormattedValue) else node)
        return lasting(self.emitter, value, "value")

    def apply(self, function: Any, args: Sequence[Any], keywords: dict[str, Any], name: str) -> Any:
        if isinstance(function, UserReducer):
            function = Method(reduce_arrays, (self.outside.reduction(function),))
        if isinstance(function, Method):
            return self._handle(function.handler, [*function.receiver, *args], keywords, name)
        if isinstance(function, Closure):
            return self.enter(function, _arguments(function, args, keywords))
        if isinstance(function, Kernel):
            return call_kernel(self.emitter, function, *args, **keywords)
        is_computable = is_static((*args, *keywords.values())) and _is_pure(function)
        handler = _handler_of(function)
        if is_computable and (handler is None or not _makes_array(function, args)):
            return self.outside.as_new(computed(partial(function, **keywords), *args))
        if function is np.where and len(args) == 1:
            return self.apply(np.nonzero, args, keywords, name)
        if handler:
            return self._handle(handler, args, keywords, name)
        return self._apply_pythons(function, args, keywords, name)

    def _apply_pythons(
        self, function: Any, args: Sequence[Any], keywords: dict[str, Any], name: str
    ) -> Any:
        """Inlines the Python function that a callable is, or stands for."""
        if is_numbas(function) and hasattr(function, "py_func"):
            return self._inline_numbas(function, args, keywords)
        if isinstance(function, partial):
            given = self.outside.adopted(function.args, "argument")
            named = {key: self.outside.adopted(v, key) for key, v in function.keywords.items()}
            return self.apply(function.func, [*given, *args], named | keywords, name)
        if isinstance(function, type) and hasattr(function, "_fields"):
            return computed(partial(function, **keywords), *args)
        if isinstance(function, MethodType):
            return self.apply(function.__func__, [function.__self__, *args], keywords, name)
        function = getattr(function, "py_func", function)
        call_method = inspect.getattr_static(type(function), "__call__", None)
        if isinstance(call_method, FunctionType):
            return self.apply(call_method, [function, *args], keywords, name)
        if isinstance(function, Hashable):
            function = STAND_INS.get(function, function)
        package = str(getattr(function, "__module__", "")).partition(".")[0]
        if not isinstance(function, FunctionType) or package in _OPAQUE_PACKAGES:
            raise ParseError(
                f"a kernel cannot call '{name}'. Write it as a Python function with loops, or call "
                "it outside and pass its result."
            )
        return self.apply(closure_of(function, self.outside), args, keywords, name)

    def _handle(
        self, handler: Any, args: Sequence[Any], keywords: dict[str, Any], name: str
    ) -> Any:
        try:
            inspect.signature(handler).bind(self.emitter, *args, **keywords)
        except TypeError as error:
            raise ParseError(
                f"in a kernel, '{name}' cannot be called like this: {error}."
            ) from None
        return handler(self.emitter, *args, **keywords)

    def _inline_numbas(self, dispatcher: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        emitter, closure = self.emitter, closure_of(dispatcher.py_func, self.outside)
        arguments = _arguments(closure, args, keywords)
        signature = declared_signature(emitter, dispatcher, list(arguments.values()))
        if signature is None:
            return self.enter(closure, arguments, is_numbas=True)
        for name, numba_type in zip(arguments, signature.args, strict=True):
            arguments[name] = converted(emitter, arguments[name], numba_type)
        result = self.enter(closure, arguments, is_numbas=True)
        return converted(emitter, result, signature.return_type)

    def enter(self, closure: Closure, arguments: Mapping[str, Any], is_numbas: bool = False) -> Any:
        if self.depth > _DEEPEST_CALL:
            raise LimitError(
                f"helpers call each other more than {_DEEPEST_CALL} deep. Make a recursion a loop."
            )
        (node, file), emitter = closure.definition, self.emitter
        expanded = (line.number for line in emitter.hindsight.expanded if line.file == file.name)
        flow = flow_of(node, frozenset(expanded))
        is_under_numba = is_numbas or self.frame.is_under_numba
        frame = Frame(emitter, closure, flow, frozenset(emitter.arrays), is_under_numba)
        frame.values = {RETURNED: False, **dict.fromkeys(map(has_flag, frame.flow.doubtful), False)}
        for name, value in arguments.items():
            frame.bind(name, value)
        callee = Inliner(self.outside, frame)
        callee.depth, name = self.depth + 1, emitter.target_name
        callee.run(frame.flow.body)
        emitter.target_name = name
        return frame.read(RESULT)

    def _consume(self, function: Any, call: ast.Call) -> Any:
        """The result of `sum`, `min`, `max`, `any` or `all`."""
        name = function.__name__
        if call.keywords and [(name, k.arg) for k in call.keywords] != [("sum", "start")]:
            raise ParseError(f"in a kernel, '{name}' takes no keywords. Write a loop.")
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        are_listed = len(arguments) != 1 or isinstance(arguments[0], ast.Starred)
        if name in ("min", "max") and are_listed:
            return self._extremum_of(function, tuple(self.evaluate_all(arguments)))
        if not 1 <= len(arguments) <= 1 + (name == "sum"):
            raise ParseError(f"'{name}' cannot take {len(arguments)} arguments.")
        first = arguments[0]
        is_generator = isinstance(first, ast.GeneratorExp | ast.ListComp)
        items = self.evaluate(first.generators[0].iter if is_generator else first)  # type: ignore[attr-defined]
        if name in ("min", "max") and isinstance(items, tuple) and not is_generator:
            return self._extremum_of(function, items)
        outer = self.frame.closure
        definition = outer.definition._replace(node=function_for(name, first))
        given = {
            "%items": items,
            "%start": self.evaluate(arguments[1]) if arguments[1:] else 0,
            "%pick": Method(extremum, (name,)),
            "%first": Method(_first_item),
        }
        return self.enter(Closure(definition, {}, outer.function, self.frame), given)

    def _extremum_of(self, function: Any, items: tuple[Any, ...]) -> Any:
        if is_static(items):
            return computed(function, items)
        return reduce(partial(extremum, self.emitter, function.__name__), items)


def closure_of(function: FunctionType, outside: Outside) -> Closure:
    outside.watch(function)
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    defaults = {
        name: outside.adopted(parameter.default, name)
        for name, parameter in parameters.items()
        if parameter.default is not parameter.empty
    }
    return Closure(definition_of(function), defaults, function)


def _handler_of(function: Any) -> Any:
    name, package = getattr(function, "__name__", ""), str(getattr(function, "__module__", ""))
    if isinstance(function, np.ufunc) and name in FUNCTIONS:
        return partial(call_ufunc, name)
    if package.startswith("numba") and name == "prange":
        return make_range
    is_numpys_type = isinstance(function, type) and issubclass(function, np.generic)
    if is_numpys_type or (package.startswith("numba") and str(function) in DTYPES):
        return lambda emitter, value: astype(emitter, value, function)
    return HANDLERS.get(function) if isinstance(function, Hashable) else None


def _takes_array(function: Any) -> bool:
    return any(function is each for each in (np.array, np.asarray, np.sum, np.mean, np.max, np.min))


def _is_pure(function: Any) -> bool:
    """Whether it can be called once, now, in place of at every call."""
    if isinstance(function, np.ufunc) or any(function is each for each in _PURE_BUILTINS):
        return True
    name = getattr(function, "__name__", "")
    return getattr(function, "__module__", "") in _PURE_MODULES and name not in _IMPURE


def _makes_array(function: Any, args: Sequence[Any]) -> bool:
    """An array that a function makes may be large, or changed, so the kernel makes it."""
    is_on_numbers = isinstance(function, np.ufunc | type) or function.__module__ != "numpy"
    return not (is_on_numbers and function is not np.ndindex and all(map(is_number, args)))


def _first_item(emitter: Emitter, items: Any) -> tuple[Any]:
    if isinstance(items, tuple) and items:
        return (items[0],)
    axes = items.axes if isinstance(items, Grid) else (steps_of(emitter, items),)
    for steps in axes:
        require_elements(emitter, steps.stop - steps.start)
    firsts = tuple(steps.item(steps.start.expr) for steps in axes)
    return (firsts if isinstance(items, Grid) else firsts[0],)


def _arguments(closure: Closure, args: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    node = closure.definition.node
    if node.args.kwarg:
        raise ParseError(
            f"a kernel's function cannot take `**{node.args.kwarg.arg}`. Name each one."
        )
    kinds = inspect.Parameter
    groups = {
        kinds.POSITIONAL_ONLY: node.args.posonlyargs,
        kinds.POSITIONAL_OR_KEYWORD: node.args.args,
        kinds.VAR_POSITIONAL: [node.args.vararg] if node.args.vararg else [],
        kinds.KEYWORD_ONLY: node.args.kwonlyargs,
    }
    parameters = [
        inspect.Parameter(arg.arg, kind, default=closure.defaults.get(arg.arg, kinds.empty))
        for kind, group in groups.items()
        for arg in group
    ]
    try:
        bound = inspect.Signature(parameters).bind(*args, **keywords)
    except TypeError as error:
        name = getattr(node, "name", "the lambda").lstrip("_")
        raise ParseError(f"'{name}' cannot be called like this: {error}.") from None
    bound.apply_defaults()
    return dict(bound.arguments)
