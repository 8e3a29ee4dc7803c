"""Gathers the definitions that an entry point reaches into one program."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from relayish.diagnostics import Diagnostic, Error, Label, Span, error, suggest
from relayish.diagnostics.provenance import Path
from relayish.ir import collector, walk
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.data import Record, record_items

if TYPE_CHECKING:
    from relayish.ir.graph import Node

MOST_FUNCTIONS = 20_000
Locate = Callable[[Path], tuple[str, Span]]


@dataclass(frozen=True)
class Parameters:
    """A function's calling convention. Names may be any text, as those in model files are."""

    function: str
    names: tuple[str, ...]
    span: Span
    defaults: Mapping[str, Any] = field(default_factory=dict)
    keyword_only: frozenset[str] = frozenset()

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
        return name in self.keyword_only and _is_option(value)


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
    if value is None or isinstance(value, bool | int | float | str | ty.DType | np.generic):
        return repr(value)
    return value.key if isinstance(value, Definition) else id(value)


class Definition:
    """Anything that a model can call: a DSL function, a built function or a module."""

    run: ClassVar[Callable[..., Any]]
    """Calls a definition on plain values. The top layer sets it, since it needs the interpreter."""

    name: str

    @property
    def parameters(self) -> Parameters:
        raise NotImplementedError

    def link(self, linker: Linker, options: Mapping[str, Any]) -> str:
        """Add the function with `options` fixed; it takes `captures()`, then the other names."""
        raise NotImplementedError

    def captures(self) -> Sequence[Node]:
        return ()

    @property
    def key(self) -> Hashable:
        """Equal for definitions that link to the same code."""
        return id(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        from relayish.ir import graph

        if graph.is_staged((*args, *kwargs.values())) or self.captures():
            return graph.call(self, args, kwargs)
        return Definition.run(self, args, kwargs)


class Linker:
    """Reads each function once, in a loop, so that a long chain of calls needs no stack.

    Mistakes are collected in `problems`: the program is still made, for inference to add its own.
    """

    def __init__(self) -> None:
        self.problems: list[Diagnostic] = []
        self._names: dict[Hashable, str] = {}
        self._taken: set[str] = set()
        self._queue: deque[tuple[str, Callable[[str], ir.Function]]] = deque()
        self._functions: dict[str, ir.Function] = {}
        self._held: list[Any] = []
        self._weights: dict[int, tuple[Any, ir.Const | ir.Weight]] = {}
        self._weight_names: set[str] = set()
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
            if isinstance(part, Mapping | Record):
                pending += (
                    (item, (*path, key)) for key, item in (record_items(part) or {}).items()
                )
            elif isinstance(part, tuple | list):
                pending += ((item, (*path, i)) for i, item in enumerate(part))
            elif not is_array(part):
                continue
            self._introduced[id(part)] = part, path, locate

    def weight(self, value: Any, name: str, span: Span) -> ir.Const | ir.Weight:
        """One weight for each array, however often it is used."""
        if id(value) not in self._weights:
            if id(value) in self._introduced:
                _, path, locate = self._introduced[id(value)]
                name, span = locate(path)
            array = value if isinstance(value, ir.Weight) else as_array(value, span)
            name = walk.unique(name, self._weight_names)
            self._weight_names.add(name)
            if isinstance(array, ir.Weight):
                atom: ir.Const | ir.Weight = ir.Weight(name, array.value, array.span)
            else:
                atom = ir.constant(array, name, span)
            self._weights[id(value)] = (value, atom)
        return self._weights[id(value)][1]

    def report(self, failure: Error) -> None:
        self.problems.extend(d for d in failure.diagnostics if d not in self.problems)

    @collector.paused()
    def finish(self, entry: str) -> ir.Program:
        while self._queue:
            name, build = self._queue.popleft()
            self._functions[name] = build(name)
        return ir.Program(dict(self._functions), entry)


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (
        hasattr(type(value), "__dlpack__") and hasattr(type(value), "__array__")
    )


_WIDER = {"f": "float32", "i": "int32", "u": "int64"}


def as_array(value: Any, span: Span | None = None) -> np.ndarray:
    """A NumPy, torch or JAX value as an array of one of the five dtypes, widened if need be."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = (value.float() if "bfloat" in str(value.dtype) else value).numpy()
    if isinstance(value, np.ma.MaskedArray):
        raise error("bad-argument", "a masked array cannot enter a model", span, hint="fill it")
    array = np.asarray(value)
    if array.dtype.name in ty.ALL_DTYPES:
        return array if array.dtype.isnative else array.astype(array.dtype.name)
    fits = array.dtype.kind != "u" or array.size == 0 or array.max() < 2**63
    if array.dtype.kind in _WIDER and array.dtype.itemsize <= 8 and fits:
        return array.astype(_WIDER[array.dtype.kind])
    raise error(
        "bad-argument",
        f"a model cannot hold this array of {array.dtype}",
        span,
        hint="the dtypes are float32, float64, int32, int64 and bool",
    )


def link(definition: Definition, options: Mapping[str, Any]) -> tuple[ir.Program, list[Diagnostic]]:
    if free := definition.captures():
        raise error(
            "unknown-name",
            f"`{definition.name}` uses variables that are not its parameters",
            definition.parameters.span,
            also=[Label(node.span, f"`{node.name}` is free") for node in free[:4]],
            hint="close it over them: ry.Function(ry.free_vars(body), body)",
        )
    linker = Linker()
    program = linker.finish(definition.link(linker, options))
    return program, linker.problems
