"""Prints a program as DSL source, which `dsl.text` reads back to an equal program.

Names from users are made into identifiers, and where the original matters it is quoted.
"""

from __future__ import annotations

import itertools
import re
from collections import ChainMap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from relayish.ir import graph, walk
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.dims import Dim, Symbol
from relayish.ir.lists import BUILTIN_TYPES
from relayish.ir.spelling import (
    IMPORTS,
    PUBLIC_OPERATORS,
    RESERVED,
    identifier,
    literal,
    operator_call,
    tuple_text,
)

_LEVELS = ["== != < <= > >=", "|", "^", "&", "+ -", "* / // % @", "-x ~x", "**"]
_BINDING = {symbol: level for level, row in enumerate(_LEVELS) for symbol in row.split()}
_ATOMIC = len(_LEVELS)
_WIDEST = 72
_MOST_PENDING = 30
_IN_SYNTAX = ("getitem", "field", "len", "shape", "size", "ndim")
_LOOP = "while True:"
Joins = dict[ir.Jump, tuple[ir.Var, ...]]

__all__ = ["PUBLIC_OPERATORS", "Printer"]


@dataclass
class _Text:
    text: str
    level: int = _ATOMIC

    def within(self, level: int) -> str:
        return self.text if self.level >= level else f"({self.text})"


class Printer:
    """`types=False` leaves the annotations out. `weights` maps printed names to arrays."""

    def __init__(self, program: ir.Program, types: bool = True) -> None:
        self.program, self.types = walk.reachable(program), types
        self.taken = dict.fromkeys(RESERVED)
        self.globals: dict[object, str] = {}
        self.weights: dict[str, np.ndarray] = {}
        self._data: list[ty.DataDef] = []
        self._symbols: dict[str, str] = {}
        self._variables: dict[str, str] = {}
        self._texts: dict[ty.Type, str] = {}

    def claim(self, thing: object, name: str) -> str:
        if thing not in self.globals:
            self.globals[thing] = walk.unique(identifier(name), self.taken)
            self.taken[self.globals[thing]] = None
        return self.globals[thing]

    def data(self, data: ty.DataDef) -> str:
        if data not in self.globals:
            self._data.append(data.complete())
            for thing in _members(data):
                if data.builtin and thing.name in RESERVED:
                    self.globals[thing] = thing.name
                elif thing is not data and thing.name == data.name:
                    self.globals[thing] = self.globals[data]
                else:
                    self.claim(thing, thing.name)
            for constructor in () if data.builtin else data.constructors:
                for field in constructor.field_types:
                    self.type(field)
        return self.globals[data]

    def constructor(self, constructor: ty.Constructor) -> str:
        self.data(constructor.data)
        return self.globals[constructor]

    def type(self, type_: ty.Type) -> str:
        def size(variable: Any) -> Any:
            name = self._symbols[variable.name] = self.claim(Symbol(variable.name), variable.name)
            return Dim.of(Symbol(name))

        def renamed(part: ty.Type) -> ty.Type:
            if isinstance(part, ty.TypeVar) and part.name:
                self._variables[part.name] = self.claim(("type", part.name), part.name)
                return ty.TypeVar(self._variables[part.name])
            part = ty.map_children(part, renamed)
            bare = isinstance(part, ty.DataType) and part.sizes is None
            return part if bare else ty.map_dims(part, lambda d: d.substitute(size))

        if type_ not in self._texts:
            self._texts[type_] = ty.format_type(renamed(type_), self.data)
        return self._texts[type_]

    def text(self) -> str:
        functions = list(self.program.functions.values())
        self.claim(self.program.entry, self.program.main.name)
        for function in functions:
            self.claim(function.name, function.name)
            for type_ in walk.annotations(function) if self.types else ():
                self.type(type_)
            for let in walk.all_lets(function.body):
                arms = let.expr.arms if isinstance(let.expr, ir.Match) else ()
                for part in [let.expr, *(p for a in arms for p in walk.subpatterns(a.pattern))]:
                    if constructor := getattr(part, "constructor", None):
                        self.constructor(constructor)
        weights = self._declare_weights()
        definitions = [_FunctionPrinter(self, function).text() for function in functions]
        classes = [text for data in self._data if not data.builtin for text in self._classes(data)]
        declared = [f'{name} = ry.dims("{name}")' for name in self._symbols.values()]
        declared += [f'{name} = TypeVar("{name}")' for name in self._variables.values()]
        body = ["\n".join(declared + weights), *classes, *definitions]
        return "\n\n\n".join(filter(None, [self._imports("\n".join(body)), *body])) + "\n"

    def _declare_weights(self) -> list[str]:
        named = walk.named_weights(self.program)
        # A weight is found by either name, so no identifier may be another weight's own name.
        for name, weight in named.items():
            if identifier(name) == name and name not in self.taken:
                self.claim(weight, name)
        parts = {place: name for name, place in walk.named_parts(named).items()}
        lines = []

        def declare(weight: ir.Weight, name: str, array: np.ndarray, *options: str) -> str:
            self.weights[printed := self.claim(weight, name)] = array
            arguments = ", ".join([repr(name), str(weight.type), *options])
            lines.append(f"{printed} = internal.weight({arguments})")
            return printed

        for name, weight in named.items():
            if (stored := weight.quantized) is None:
                declare(weight, name, weight.value)
                continue
            options = [f"stored={str(stored.stored)!r}"]
            for key, part in stored.parts.items():
                options.append(f"{key}={declare(ir.Weight('', part), parts[name, key], part)}")
            declare(weight, name, stored.codes, *options, *["rounds=True"] * stored.rounds)
        return lines

    def _imports(self, body: str) -> str:
        words = set(re.findall(r"\w+", body))
        lines = ["import relayish as ry"]
        for module, names in IMPORTS.items():
            if used := [name for name in names if name in words]:
                lines.append(f"from {module} import {', '.join(used)}")
        for data in BUILTIN_TYPES:
            for thing in _members(data) if data in self.globals else ():
                if thing.name not in RESERVED:
                    alias = f" as {self.globals[thing]}" * (self.globals[thing] != thing.name)
                    lines.append(f"from relayish.prelude import {thing.name}{alias}")
        return "\n".join(lines)

    def _classes(self, data: ty.DataDef) -> list[str]:
        name = self.globals[data]
        variables = ", ".join(self.type(param) for param in data.params)
        header = f"class {name}(ry.Data{f', Generic[{variables}]' if variables else ''}):"
        texts = [header + " ..."]
        for constructor in data.constructors:
            pairs = zip(constructor.field_names, constructor.field_types, strict=True)
            fields = "".join(f"\n    {field}: {self.type(type_)!r}" for field, type_ in pairs)
            if self.globals[constructor] == name:
                return [header + fields]
            texts.append(f"class {self.globals[constructor]}({name}):{fields or ' ...'}")
        return texts


class _FunctionPrinter:
    """Temporaries that are read once, right after they are made, are written in place."""

    def __init__(self, printer: Printer, function: ir.Function) -> None:
        self.printer, self.function = printer, function
        self.taken = ChainMap[str, None]({}, printer.taken)
        self.temporaries = itertools.count(1)
        self.names: dict[ir.Var, str] = {}
        self.versions: dict[str, int] = {}
        self.uses = walk.use_counts(function.body)
        self.lines: list[str] = []
        self.pending: list[tuple[ir.Let, _Text]] = []
        self.indent = 1

    def name(self, var: ir.Var) -> str:
        if var not in self.names:
            if var.name:
                self.names[var] = self.fresh(identifier(var.name))
            else:
                self.names[var] = f"_{next(self.temporaries)}"
        return self.names[var]

    def fresh(self, name: str) -> str:
        count, found = self.versions.get(name, 0), name
        while found in self.taken:
            count += 1
            found = f"{name}_{count}"
        self.versions[name], self.taken[found] = count, None
        return found

    def annotation(self, type_: ty.Type | None, lead: str = ": ") -> str:
        return lead + self.printer.type(type_) if type_ is not None and self.printer.types else ""

    def text(self) -> str:
        function = self.function
        params = [self.name(param) + self.annotation(param.type) for param in function.params]
        options = [f"{key}={literal(value)}" for key, value in function.attrs.items()]
        inputs = tuple(param.name or self.name(param) for param in function.params)
        if function.name == self.printer.program.entry and len(set(inputs)) == len(inputs):
            if inputs != tuple(map(self.name, function.params)):
                options.insert(0, repr(inputs))
        self.block(function.body, {})
        listed = ", ".join(params)
        if len(listed) > _WIDEST:
            listed = "".join(f"\n    {param}," for param in params) + "\n"
        result = self.annotation(function.result, " -> ")
        decorator = f"@internal.function({', '.join(options)})" if options else "@ry.function"
        header = f"def {self.printer.globals[function.name]}({listed}){result}:"
        return "\n".join([decorator, header, *self.lines])

    def write(self, line: str) -> None:
        self.flush()
        self.lines.append("    " * self.indent + line)

    def flush(self) -> None:
        pending, self.pending = self.pending, []
        for let, text in pending:
            self.bind(let, text)

    def bind(self, let: ir.Let, value: _Text) -> None:
        if isinstance(let.expr, ir.Unpack):
            self.declare(let.targets)
            names = [self.name(var) for var in let.targets]
            self.write(f"{', '.join(names) if names[1:] else tuple_text(names)} = {value.text}")
            return
        (var,), expr = let.targets, let.expr
        note = self.annotation(var.type)
        if isinstance(expr, ir.Copy) and not note:
            note = ": Any"
        if not note and _is_known(expr):
            value = _Text(f"internal.value({value.text})")
        self.write(f"{self.name(var)}{note} = {value.text}")

    def declare(self, variables: Iterable[ir.Var]) -> None:
        for var in variables:
            if note := self.annotation(var.type):
                self.write(self.name(var) + note)

    def operands(self, atoms: Sequence[ir.Atom], data: bool = True) -> list[_Text]:
        """`data=False` keeps tuples and closures named, where the reader would fold them away."""
        texts: list[_Text] = []
        for atom in reversed(atoms):
            top = self.pending[-1][0] if self.pending else None
            folds = top is not None and isinstance(top.expr, ir.Pack | ir.Closure)
            if top and top.targets[0] is atom and (data or not folds):
                texts.append(self.pending.pop()[1])
            elif isinstance(atom, ir.Var):
                if self.is_pending(atom):
                    self.flush()
                texts.append(_Text(self.name(atom)))
            elif isinstance(atom, ir.Weight):
                texts.append(_Text(self.printer.globals[atom]))
            else:
                text = literal(atom.value)
                texts.append(_Text(text, _BINDING["-x"] if text[0] == "-" else _ATOMIC))
        return texts[::-1]

    def is_pending(self, atom: ir.Atom) -> bool:
        return any(let.targets[0] is atom for let, _ in self.pending)

    def goes_in_place(self, let: ir.Let) -> bool:
        if isinstance(let.expr, ir.Unpack | ir.Copy):
            return False
        (var,) = let.targets
        return not var.name and self.uses[var] == 1 and not self.annotation(var.type)

    def block(self, block: ir.Block, joins: Joins, ends_loop: bool = False) -> None:
        for let in block.lets:
            if walk.blocks_of(let.expr):
                self.control(let, joins)
                continue
            value = self.expression(let.expr)
            if self.goes_in_place(let) and len(value.text) < _WIDEST:
                if len(self.pending) > _MOST_PENDING:
                    self.flush()
                self.pending.append((let, value))
            else:
                self.bind(let, value)
        exit_ = block.exit
        if exit_.jump is ir.Jump.RETURN:
            self.write(f"return {self.operands(exit_.args)[0].text}")
        elif exit_.jump is ir.Jump.RAISE:
            self.write(f"raise ry.Error({exit_.message!r})")
        elif exit_.jump in joins:
            self.assign(joins[exit_.jump], exit_.args)
            if exit_.jump is not (ir.Jump.CONTINUE if ends_loop else ir.Jump.YIELD):
                self.write(exit_.jump.value)
        self.flush()

    def assign(self, targets: Sequence[ir.Var], atoms: Sequence[ir.Atom]) -> None:
        if targets:
            values = ", ".join(text.text for text in self.operands(atoms))
            self.write(f"{', '.join(map(self.name, targets))} = {values}")

    def suite(
        self, header: str, block: ir.Block, joins: Joins, opening: Sequence[str] = ()
    ) -> None:
        self.write(header)
        self.indent += 1
        count = len(self.lines)
        for line in opening:
            self.write(line)
        self.block(block, joins, ends_loop=header == _LOOP)
        if len(self.lines) == count:
            self.write("pass")
        self.indent -= 1

    def control(self, let: ir.Let, joins: Joins) -> None:
        expr = let.expr
        if isinstance(expr, ir.Loop):
            opening = []
            self.assign(expr.params, expr.args)
            self.declare((*expr.params, *let.targets))
            if expr.params and not any(walk.exits(expr.body, ir.Jump.CONTINUE)):
                # Only a name that a loop assigns reads back as its parameter.
                names = ", ".join(map(self.name, expr.params))
                opening = [f"{names} = {names}"]
            inner = {ir.Jump.BREAK: let.targets, ir.Jump.CONTINUE: expr.params}
            self.suite(_LOOP, expr.body, inner, opening)
            return
        (subject,) = self.operands(expr.args, data=isinstance(expr, ir.Match))
        self.declare(walk.binders(let))
        joins = {**joins, ir.Jump.YIELD: let.targets}
        if isinstance(expr, ir.If):
            if _does_nothing(expr.then):
                self.suite(f"if not {subject.text}:", expr.otherwise, joins)
                return
            self.suite(f"if {subject.text}:", expr.then, joins)
            if not _does_nothing(expr.otherwise):
                self.suite("else:", expr.otherwise, joins)
        elif isinstance(expr, ir.Match):
            self.write(f"match {subject.text}:")
            self.indent += 1
            for arm in expr.arms:
                self.suite(f"case {self.pattern(arm.pattern)}:", arm.body, joins)
            self.indent -= 1

    def pattern(self, pattern: ir.Pattern) -> str:
        match pattern:
            case ir.Var():
                return self.name(pattern)
            case ir.Const(value):
                number = value.item() if isinstance(value, np.generic) else value
                return repr(number).replace("inf", "1e999")
            case ir.Alias():
                return f"({self.pattern(pattern.pattern)} as {self.name(pattern.var)})"
            case ir.Destructure(constructor, fields):
                inner = [self.pattern(field) for field in fields]
                if constructor is None:
                    return tuple_text(inner)
                return f"{self.printer.constructor(constructor)}({', '.join(inner)})"
        return "_"

    def expression(self, expr: ir.Expr) -> _Text:
        if isinstance(expr, ir.Prim):
            return self.prim(expr)
        if isinstance(expr, ir.Apply | ir.Copy) and self.is_pending(expr.args[0]):
            self.flush()  # or `layer.relu(x)` would read as a method, and a copy as one binding
        args = self.operands(expr.args, data=not isinstance(expr, ir.Unpack | ir.Apply | ir.Copy))
        texts = [arg.text for arg in args]
        match expr:
            case ir.Call():
                return _call(self.printer.globals[expr.function], texts)
            case ir.Closure():
                name = self.printer.globals[expr.function]
                return _call("partial", [name, *texts]) if texts else _Text(name)
            case ir.Apply():
                return _call(args[0].within(_ATOMIC), texts[1:])
            case ir.Construct():
                return _call(self.printer.constructor(expr.constructor), texts)
            case ir.Pack(names=None):
                return _Text(tuple_text(texts))
            case ir.Pack(names=()):
                return _Text("internal.value(None)")
            case ir.Pack(names=tuple(names)):
                pairs = list(zip(names, texts, strict=True))
                if all(identifier(name) == name for name in names):
                    return _call("Record", [f"{name}={text}" for name, text in pairs])
                return _call("Record", ["**{" + ", ".join(f"{k!r}: {v}" for k, v in pairs) + "}"])
        return args[0]

    def prim(self, expr: ir.Prim) -> _Text:
        op, attrs = expr.op, expr.attrs
        symbol = graph.BINARY.get(op) or {"negative": "-x", "invert": "~x"}.get(op)
        args = self.operands(expr.args, data=not symbol and op not in _IN_SYNTAX)
        # Python's own syntax only where the reader would not work the result out itself.
        if symbol and any(not isinstance(a, ir.Const) or a.type for a in expr.args):
            level = _BINDING[symbol]
            if len(args) == 1:
                return _Text(symbol[0] + args[0].within(level), level)
            left = level + (symbol == "**" or level == 0)
            return _Text(f"{args[0].within(left)} {symbol} {args[1].within(level + 1)}", level)
        texts = [arg.text for arg in args]
        if expr.args and not isinstance(expr.args[0], ir.Const):
            owner = args[0].within(_ATOMIC)
            if op == "getitem" and attrs["index"]:
                return _Text(f"{owner}[{_subscript(attrs['index'], texts[1:])}]")
            if op == "field":
                key = attrs["key"]
                taken = key in graph.Node.methods or key in graph.Node.properties
                plain = identifier(key) == key and not taken
                return _Text(f"{owner}.{key}" if plain else f"{owner}[{key!r}]")
            if op == "len":
                return _call("len", texts)
            if op in ("shape", "size", "ndim") and isinstance(expr.args[0], ir.Var):
                return _Text(f"{owner}.{op}")
        function, rest = operator_call(expr)
        return _call(function, texts + rest)


def _members(data: ty.DataDef) -> list[ty.DataDef | ty.Constructor]:
    return [data, *data.constructors]


def _call(function: str, args: Sequence[str]) -> _Text:
    return _Text(f"{function}({', '.join(args)})")


def _is_known(expr: ir.Expr) -> bool:
    """Whether the reader would keep this value to itself, and so could work out its uses."""
    if isinstance(expr, ir.Pack):
        return expr.names is None and not any(isinstance(arg, ir.Var) for arg in expr.args)
    return isinstance(expr, ir.Closure) and not expr.args


def _does_nothing(block: ir.Block) -> bool:
    return not block.lets and block.exit.jump is ir.Jump.YIELD and not block.exit.args


def _subscript(index: Sequence[Any], operands: Sequence[str]) -> str:
    supply, items = iter(operands), []
    for item in index:
        if isinstance(item, tuple):
            start, stop = (next(supply) if given else "" for given in item[:2])
            items.append(f"{start}:{stop}" + (f":{item[2]}" if item[2] != 1 else ""))
        else:
            items.append(next(supply) if item == "i" else str(item))
    return ", ".join(items)
