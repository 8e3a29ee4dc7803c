"""Gathers the definitions that an entry point reaches into one program."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import field, is_dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from relayish.diagnostics import Diagnostic, Error, Label, Span, error, suggest
from relayish.diagnostics.provenance import Path
from relayish.immutable import immutable
from relayish.ir import collector, upcalls, walk
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.arrays import is_array
from relayish.ir.data import Record, record_items
from relayish.ir.outside import Outside, is_fixed
from relayish.ir.quantized import same_bits

if TYPE_CHECKING:
    from relayish.ir.graph import Node

MOST_FUNCTIONS = 20_000
Locate = Callable[[Path], tuple[str, Span]]


@immutable()
class Parameters:
    """A function's calling convention. Names may be any text, as those in model files are."""

    function: str
    names: tuple[str, ...]
    span: Span
    defaults: Mapping[str, Any] = field(default_factory=dict)
    keyword_only: frozenset[str] = frozenset()
    constants: frozenset[str] = frozenset()
    """Those that are options too if they are given whole numbers or a function."""

    def bind(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        span: Span | None = None,
        partial: bool = False,
    ) -> dict[str, Any]:
        """The given arguments by name, in declared order. Defaults are left out."""
        positional = [name for name in self.names if name not in self.keyword_only]
        given = dict(zip(positional, args, strict=False))
        problem = hint = None
        if len(args) > len(positional):
            plural = "s" * (len(positional) != 1)
            problem = f"takes {len(positional)} argument{plural}, but is given {len(args)}"
        for name, value in kwargs.items():
            if name not in self.names:
                problem, hint = f"has no parameter `{name}`", suggest(name, self.names)
            elif name in given:
                problem = f"is given `{name}` twice"
            given[name] = value
        missing = [n for n in self.names if n not in given and n not in self.defaults]
        if missing and not partial and not problem:
            problem = "is missing " + ", ".join(f"`{name}`" for name in missing)
        if problem:
            takes = f"takes ({', '.join(self.names)})"
            defined = [] if self.span.in_library else [Label(self.span, takes)]
            notes = [] if defined else [f"`{self.function}` {takes}"]
            message = f"`{self.function}` {problem}"
            raise error("arity", message, span, hint=hint, also=defined, notes=notes)
        return {name: given[name] for name in self.names if name in given}

    def without(self, bound: Mapping[str, Any]) -> Parameters:
        defaults = {name: value for name, value in self.defaults.items() if name not in bound}
        names = tuple(name for name in self.names if name not in bound)
        return replace(
            self, names=names, defaults=defaults, keyword_only=self.keyword_only - set(bound)
        )

    def bakes(self, name: str, value: Any) -> bool:
        """Whether an argument is a compile-time option, and not a value that the model holds."""
        if value is None or isinstance(value, str | np.dtype) or ty.as_dtype(value) is not None:
            return True
        if is_fixed(value) or (name in self.constants and _is_constant(value)):
            return True
        return name in self.keyword_only and _is_option(value)


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(isinstance(item, int) for item in value)
    return not isinstance(value, list | float) and _is_option(value)


def _is_option(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_option, value))
    if isinstance(value, Definition):
        return not value.captures()
    return value is None or isinstance(value, int | float | str) or hasattr(value, "__code__")


def option_key(value: Any) -> Hashable:
    """Equal for options that give the same code. Whoever holds the key must hold the value."""
    if isinstance(value, tuple | list):
        return type(value), tuple(map(option_key, value))
    if isinstance(value, dict | Record):
        return dict, tuple(value.keys()), tuple(option_key(value[key]) for key in value.keys())
    if isinstance(value, functools.partial):
        return functools.partial, option_key((value.func, value.args, value.keywords))
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    if value is None or isinstance(value, bool | int | float | complex | str | ty.DType | np.dtype):
        return repr(value)
    return value.key if isinstance(value, Definition) else id(value)


class Definition:
    """Anything that a model can call: a DSL function, a built function or a module."""

    name: str

    @property
    def parameters(self) -> Parameters:
        raise NotImplementedError

    def link(self, linker: Linker, options: Mapping[str, Any]) -> str:
        """Add the function with `options` fixed; it takes `captures()`, then the other names."""
        raise NotImplementedError

    def captures(self) -> Sequence[Node]:
        return ()

    def _named_values(self, outside: Outside) -> Iterable[Any]:
        """The Python values that it may use, whatever its options."""
        return [getattr(self, "inner", None)]

    def _repr_html_(self) -> str:
        return upcalls.html(self)

    @property
    def key(self) -> Hashable:
        """Equal for definitions that link to the same code."""
        return id(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        from relayish.ir import graph

        if graph.is_staged((*args, *kwargs.values())) or self.captures():
            return graph.call(self, args, kwargs)
        return upcalls.interpret(self, args, kwargs)


class Linker:
    """Reads each function once, in a loop, so that a long chain of calls needs no stack.

    Mistakes are collected in `problems`: the program is still made, for inference to add its own.
    """

    def __init__(self, outside: Outside | None = None) -> None:
        self.outside = outside or Outside()
        self.problems: list[Diagnostic] = []
        self._names: dict[Hashable, str] = {}
        self._taken: set[str] = set()
        self._queue: deque[tuple[str, Callable[[str], ir.Function]]] = deque()
        self._functions: dict[str, ir.Function] = {}
        self._held: list[Any] = []
        self._weights: dict[int, tuple[Any, ir.Const | ir.Weight]] = {}
        self._weight_names: set[str] = set()
        self._of_modules: dict[Hashable, list[tuple[object, ir.Weight]]] = {}
        self._introduced: dict[int, tuple[Any, Path, Locate]] = {}

    def function(self, key: Hashable, title: str, build: Callable[[str], ir.Function]) -> str:
        if key not in self._names:
            if len(self._names) >= MOST_FUNCTIONS:
                message = f"`{title}` keeps calling for new versions of itself, one for each option"
                raise error("limit", message, hint="make the option that changes a plain parameter")
            self._names[key] = name = walk.unique(title, self._taken)
            self._taken.add(name)
            self._queue.append((name, build))
            self._held.append(build)
        return self._names[key]

    def introduce(self, value: Any, locate: Locate) -> None:
        """Say how the arrays in `value` are named and where they are made, should they be used."""
        pending: list[tuple[Any, Path]] = [(value, ())]
        for part, path in pending:
            if id(part) in self._introduced:
                continue
            if isinstance(part, Mapping | Record) or is_dataclass(part):
                pending += (
                    (item, (*path, key)) for key, item in (record_items(part) or {}).items()
                )
            elif isinstance(part, tuple | list):
                pending += ((item, (*path, i)) for i, item in enumerate(part))
            elif not is_array(part):
                continue
            self._introduced[id(part)] = part, path, locate

    def is_introduced(self, value: Any) -> bool:
        """Whether this array or container comes from outside the model."""
        return id(value) in self._introduced

    def weight(self, value: Any, name: str, span: Span) -> ir.Const | ir.Weight:
        """One weight for each array, however often it is used."""
        if id(value) not in self._weights:
            if id(value) in self._introduced:
                _, path, locate = self._introduced[id(value)]
                name, span = locate(path)
            name = walk.unique(name, self._weight_names)
            self._weight_names.add(name)
            if isinstance(value, ir.Weight):
                atom: ir.Const | ir.Weight = ir.Weight(name, value.stored, value.span)
            else:
                atom = ir.constant(self.outside.array(value, span), name, span)
            self._weights[id(value)] = (value, atom)
        return self._weights[id(value)][1]

    def pairs_of(self, atom: ir.Const | ir.Weight) -> ir.Const | ir.Weight:
        """A complex constant is held as floats, with a last axis for its parts."""
        if id(atom) not in self._weights:
            pairs = np.stack([atom.value.real, atom.value.imag], -1)
            name = (
                atom.name
                if isinstance(atom, ir.Weight)
                else walk.unique("constant", self._weight_names)
            )
            self._weight_names.add(name)
            self._weights[id(atom)] = (atom, ir.constant(pairs, name, atom.span))
        return self._weights[id(atom)][1]

    def weight_of(self, module: object, weight: ir.Weight) -> ir.Const | ir.Weight:
        """Two modules' weights are one if they have the same name and the same bits, as those of
        one layer that was imported twice do. Equal values alone may be trained apart."""
        if id(weight) not in self._weights:
            namesakes = self._of_modules.setdefault((weight.name, weight.type), [])
            for owner, other in namesakes:
                if owner is not module and same_bits(other.stored, weight.stored):
                    self._weights[id(weight)] = (weight, self._weights[id(other)][1])
                    break
            else:
                namesakes.append((module, weight))
        return self.weight(weight, weight.name, weight.span)

    def report(self, failure: Error) -> None:
        self.problems.extend(d for d in failure.diagnostics if d not in self.problems)

    @collector.paused()
    def finish(self, entry: str) -> ir.Program:
        while self._queue:
            name, build = self._queue.popleft()
            self._functions[name] = build(name)
        return ir.Program(dict(self._functions), entry)


def link(
    definition: Definition, options: Mapping[str, Any], outside: Outside | None = None
) -> tuple[ir.Program, list[Diagnostic]]:
    if free := definition.captures():
        raise error(
            "unknown-name",
            f"`{definition.name}` uses variables that are not its parameters",
            definition.parameters.span,
            also=[Label(node.span, f"`{node.name}` is free") for node in free[:4]],
            hint="close it over them: ry.Function(ry.free_vars(body), body)",
        )
    linker = Linker(outside)
    program = linker.finish(definition.link(linker, options))
    return program, linker.problems
