"""Reading loopy's instructions, as text or as objects. Blocks are only shorthand for options."""

import ast
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from kernelgen.compat.declarations import TemporaryVariable, auto, to_loopy_type
from kernelgen.compat.description import Description, Instruction
from kernelgen.compat.errors import InvalidValueError, LoopyError
from kernelgen.compat.reductions import SEGMENTED
from kernelgen.compat.syntax import parse_loopy
from kernelgen.errors import did_you_mean
from kernelgen.frontend.expressions import BUILT_IN, Scope, convert, convert_assignment
from kernelgen.frontend.syntax import array_of, loop_inames
from kernelgen.frontend.text import NAME, logical_lines
from kernelgen.ir.expr import Expr, negate
from kernelgen.ir.kernel import Namer
from kernelgen.ir.source import Line, on_line

_HEADER = re.compile(r"(for|if|elif|else|with|end)\b\s*(.*)")
_RULE = re.compile(r"(\w+)\s*(?:\(([^()]*)\))?\s*:=(.*)")
_ASSIGNS = re.compile(r"(?<![=!<>])=(?!=)")
_DECLARES = re.compile(r"<\s*(?:np\.|numpy\.)?(\w*)\s*>\s*(\w+)")
_SPECIAL = {"nop": None, "gbarrier": "global", "lbarrier": "local"}
_NEEDLESS = ("nosync", "nosync_query", "mem_kind", "groups")
"""The checker finds out where synchronisation is needed, and a group counts only in a conflict."""
_OPTIONS = ("id", "id_prefix", "dep", "dep_query", "inames", "dup", "if", "priority", "tags")

Settings = dict[str, Any]
"""Fields of an `Instruction`. Its expressions are not read yet: `left`, `right` and `tests`."""
Rules = Mapping[str, tuple[tuple[str, ...], Any]]


@dataclass
class _OtherNames:
    """Whatever is called, and is neither built in nor a rule, may be a kernel that is merged in."""

    known: frozenset[str]

    def __contains__(self, name: object) -> bool:
        return bool(name) and name not in self.known

    def __iter__(self) -> Iterator[str]:
        return iter(())

    def __len__(self) -> int:
        return 0


def convert_instructions(
    statements: Sequence[Settings], rules: Rules, inames: Iterable[str], variables: Iterable[str]
) -> tuple[Instruction, ...]:
    parsed = {name: (parameters, parse_loopy(body)) for name, (parameters, body) in rules.items()}
    kernels = _OtherNames(BUILT_IN.union(rules, SEGMENTED))
    scope = Scope(frozenset(inames), (), frozenset(variables), parsed, kernels, SEGMENTED)
    return tuple(_instruction(dict(settings), scope) for settings in statements)


def with_instructions(description: Description, items: Sequence[Any]) -> Description:
    """Other instructions for a kernel. Each item is one that it has, or is to be read."""
    kept = [item for item in items if isinstance(item, Instruction)]
    added = [item for item in items if not isinstance(item, Instruction)]
    read = Reader(added, taken_ids=[each.id for each in kept])
    temporaries = {n: TemporaryVariable(n, dtype, auto) for n, dtype in read.temporaries.items()}
    declared = {**description.declared, **temporaries}
    new = convert_instructions(read.statements, read.rules, description.home, declared)
    return description.copy(instructions=(*kept, *new), declared=declared)


def _instruction(settings: Settings, scope: Scope) -> Instruction:
    with on_line(settings["line"]):
        left, right = (parse_loopy(settings.pop(side, "")) for side in ("left", "right"))
        tests = [parse_loopy(test) for test in settings.pop("tests", ())]
        scope.require_inames(inames := settings.pop("within_inames", frozenset()))
        inames |= loop_inames(ast.Tuple([left, right, *tests]), scope.inames, SEGMENTED)
        is_empty = isinstance(right, ast.Tuple) and not right.elts
        targets, values = ([], []) if is_empty else convert_assignment(left, right, scope, inames)
        predicates = [_predicate(test, scope, inames) for test in tests]
        # A rule may use loops that its user does not name.
        inames = inames.union(*(e.names for e in (*targets, *values, *predicates)))
        instruction = Instruction(
            **settings,
            targets=tuple(targets),
            values=tuple(values),
            predicates=tuple(predicates),
            within_inames=inames,
        )
        if instruction.atomic and instruction.reads.isdisjoint(instruction.written):
            # A plain store is an ordinary access, which the checker judges.
            instruction = instruction.copy(atomic=False)
        tested = {name for test in predicates for name in test.arrays}
        if changed := tested.intersection(instruction.written):
            raise LoopyError(
                f"this changes '{min(changed)}', which its own condition reads. Each instruction "
                "tests the condition anew, so keep it in a temporary first."
            )
    return instruction


def _predicate(test: ast.expr, scope: Scope, inames: frozenset[str]) -> Expr:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return negate(convert(test.operand, scope, inames))
    return convert(test, scope, inames)


class Reader:
    """Gathers what the text and the objects hold. It reads loopy's own objects too."""

    def __init__(
        self, items: Any, rules: Iterable[Any] = (), taken_ids: Iterable[str] = ()
    ) -> None:
        self.rules: dict[str, tuple[tuple[str, ...], Any]] = {}
        self.temporaries: dict[str, Any] = {}
        self.block_orders: list[tuple[str, ...]] = []
        self.statements: list[Settings] = []
        self.duplications: list[tuple[str, str, str | None]] = []
        """An id, an iname, and the new name that the option `dup` gives it."""
        self._blocks: list[Settings] = [{}]
        """The settings of each open block; an `if` also has its `test`, a `for` its `order`."""
        for rule in rules:
            self._add_rule(rule.name, tuple(rule.arguments), rule.expression)
        listed = items if isinstance(items, list | tuple) else [items]
        for is_text, run in groupby(listed, lambda item: isinstance(item, str)):
            for item in logical_lines("\n".join(run)) if is_text else run:
                if is_text:
                    with on_line(item):
                        self._read(item)
                else:
                    self._read_object(item)
        if self._blocks[1:]:
            raise InvalidValueError("a block has no 'end'.")
        self._give_ids(taken_ids)

    def _add_rule(self, name: str, parameters: tuple[str, ...], body: Any) -> None:
        if self.rules.setdefault(name, (parameters, body)) != (parameters, body):
            raise LoopyError(f"the rule '{name}' is defined twice.")

    def _inherited(self) -> Settings:
        return {k: v for k, v in self._blocks[-1].items() if k not in ("test", "order")}

    def _read_object(self, item: Any) -> None:
        if hasattr(item, "arguments"):
            return self._add_rule(item.name, tuple(item.arguments), item.expression)
        if not hasattr(item, "within_inames_is_final"):
            raise InvalidValueError(f"{item!r:.60} is neither text nor an instruction.")
        if hasattr(item, "code") or item.conflicts_with_groups:
            raise LoopyError(f"kernelgen cannot check the instruction {item}")
        settings = _with_attributes(self._inherited(), item)
        text = f"... {settings['barrier'][0]}barrier" if settings["barrier"] else "... nop"
        if hasattr(item, "expression"):
            settings |= {"left": tuple(item.assignees), "right": item.expression}
            text = f"{', '.join(map(str, item.assignees))} = {item.expression}"
            types = getattr(item, "temp_var_types", None) or [getattr(item, "temp_var_type", ())]
            for target, given in zip(item.assignees, types, strict=False):
                if getattr(given, "has_value", given not in (None, ())):
                    dtype = to_loopy_type(getattr(given, "value", given) or auto)
                    self.temporaries[array_of(parse_loopy(target))] = dtype
        self.statements.append({**settings, "line": Line(len(self.statements) + 1, text)})

    def _give_ids(self, taken: Iterable[str]) -> None:
        given = [*taken, *(settings["id"] for settings in self.statements if "id" in settings)]
        namer = Namer(given)
        if len(namer.taken) < len(given):
            repeated = next(name for name in given if given.count(name) > 1)
            raise LoopyError(f"two instructions have the id '{repeated}'.")
        counts: dict[str, int] = {}
        for settings in self.statements:
            stem = name = settings.pop("id_prefix", "insn")
            if "id" not in settings:
                while name in namer.taken:
                    counts[stem] = counts.get(stem, -1) + 1
                    name = f"{stem}_{counts[stem]}"
                settings["id"] = namer.name(name)
            for old, _, new in (entry.partition("->") for entry in settings.pop("dup", ())):
                self.duplications.append((settings["id"], old.strip(), new.strip() or None))

    def _read(self, line: Line) -> None:
        header = _HEADER.fullmatch(line.text)
        if header and not (header[1] == "end" and header[2]):
            self._header(header[1], header[2])
        elif ":=" in line.text and (rule := _RULE.fullmatch(line.text)):
            self._add_rule(rule[1], tuple(re.findall(NAME, rule[2] or "")), rule[3])
        else:
            code, brace, options = line.text.partition("{")
            settings = _with_options(self._inherited(), brace + options)
            self.statements.append({**settings, **self._statement(code.strip()), "line": line})

    def _header(self, word: str, rest: str) -> None:
        tests: tuple[str, ...] = ()
        if word in ("end", "elif", "else"):
            if not self._blocks[1:] or (word != "end" and not self._blocks[-1].get("test")):
                raise InvalidValueError(f"this '{word}' follows no block that it can end.")
            closed = self._blocks.pop()
            if word == "end":
                return
            tests = (*closed["tests"][:-1], f"not ({closed['test']})")
        block: Settings = {**self._blocks[-1], "test": None}
        if word == "for":
            if not re.fullmatch(r"\w+(\s*,\s*\w+)*", rest):
                raise InvalidValueError("a loop starts with `for i` or `for i, j`.")
            inames = block.get("within_inames", frozenset()) | set(re.findall(NAME, rest))
            self.block_orders.append(order := (*block.get("order", ()), *re.findall(NAME, rest)))
            block |= {"within_inames": inames, "inames_are_final": True, "order": order}
        elif word == "with":
            block = _with_options(block, rest)
        elif word == "else":
            if rest:
                raise InvalidValueError("'else' stands alone on its line.")
            block["tests"] = tests
        else:
            block["test"] = rest
            block["tests"] = (*(tests or block.get("tests", ())), block["test"])
        self._blocks.append(block)

    def _statement(self, code: str) -> Settings:
        if code.startswith("..."):
            if (kind := code[3:].strip()) not in _SPECIAL:
                raise InvalidValueError(f"there is no '... {kind}'.{did_you_mean(kind, _SPECIAL)}")
            return {"barrier": _SPECIAL[kind]}
        *left, value = _ASSIGNS.split(code, maxsplit=1)
        if not value.strip():
            raise InvalidValueError("expected an assignment, like out[i] = 2*a[i].")
        for dtype, name in _DECLARES.findall(targets := "".join(left)):
            self.temporaries[name] = dtype or self.temporaries.get(name)
        return {"left": _DECLARES.sub(r"\2", targets), "right": value}


def _with_attributes(outer: Settings, item: Any) -> Settings:
    """The settings of an instruction object in a block that has the settings `outer`."""
    settings, earlier = dict(outer), item.depends_on or item.happens_after or ()
    if isinstance(earlier, str):
        settings |= _option("dep", earlier.replace(",", ":"), settings)
    else:
        settings["depends_on"] = frozenset(earlier).union(outer.get("depends_on", ()))
    if isinstance(item.id, str):
        settings["id"] = item.id
    elif item.id:
        settings["id_prefix"] = item.id.name
    if item.depends_on_is_final:
        settings["dependences_are_final"] = True
    if item.within_inames_is_final:
        settings["inames_are_final"] = True
    tags = (getattr(tag, "value", tag) for tag in item.tags or ())
    return settings | {
        "within_inames": frozenset(item.within_inames or ()).union(outer.get("within_inames", ())),
        "tests": (*outer.get("tests", ()), *sorted(item.predicates or (), key=str)),
        "tags": frozenset(map(tag_name, tags)).union(outer.get("tags", ())),
        "priority": item.priority or outer.get("priority", 0),
        "barrier": getattr(item, "synchronization_kind", None),
        "atomic": any(type(a).__name__ == "AtomicUpdate" for a in getattr(item, "atomicity", ())),
    }


def tag_name(tag: Any) -> str:
    """An instruction's tag, which may be any object, as a word for a match."""
    return tag if isinstance(tag, str) else re.sub(r"\W", "_", repr(tag))


def _with_options(outer: Settings, text: str) -> Settings:
    settings = dict(outer)
    if text and not (text.startswith("{") and text.endswith("}")):
        raise InvalidValueError("options go last, in braces: {id=name, dep=first:second}.")
    for entry in filter(None, map(str.strip, re.split(r",(?![^\[(]*[\])])", text[1:-1]))):
        key, _, value = (part.strip() for part in entry.partition("="))
        if key == "atomic":
            # Loads and initial stores are ordinary accesses, which the checker judges.
            settings["atomic"] = value not in ("init", "load")
        elif key not in (*_OPTIONS, *_NEEDLESS):
            raise InvalidValueError(f"there is no option '{key}'.{did_you_mean(key, _OPTIONS)}")
        elif not value and key not in ("inames", "dep"):
            raise InvalidValueError(f"the option '{key}' takes a value.")
        else:
            settings |= _option(key, value, settings)
    return settings


def _option(key: str, value: str, settings: Settings) -> Settings:
    items = tuple(filter(None, map(str.strip, value.lstrip("*+").split(":"))))
    if key in ("dep", "dep_query"):
        final = value.startswith("*") or settings.get("dependences_are_final", False)
        added = items if key == "dep" else (value.lstrip("*"),)
        return {
            "depends_on": frozenset(added).union(settings.get("depends_on", ())),
            "dependences_are_final": final,
        }
    if key == "inames":
        # They replace those of the blocks around it, as tags do.
        return {"within_inames": frozenset(items), "inames_are_final": not value.startswith("+")}
    if key == "if":
        tests = (f"not ({test[1:]})" if test[0] == "!" else test for test in items)
        return {"tests": (*settings.get("tests", ()), *tests)}
    if key == "tags":
        return {"tags": frozenset(items)}
    if key == "priority":
        if not re.fullmatch(r"[-+]?\d+", value):
            raise InvalidValueError(f"a priority is an integer, not '{value}'.")
        return {"priority": int(value)}
    return {} if key in _NEEDLESS else {key: items if key == "dup" else value}
