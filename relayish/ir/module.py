"""A module: functions, data types and weights, with one entry point."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from relayish import limits
from relayish.diagnostics import Error, Span, caller_span, error, provenance, suggest
from relayish.ir import frozen, graph, pickling, state, walk  # noqa: F401 (pickling registers its reducers)
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.data import Record
from relayish.ir.equality import same_program
from relayish.ir.linker import Definition, Linker, Parameters, link
from relayish.ir.lowering import Lowering, as_definition
from relayish.ir.printer import Printer
from relayish.ir.weights import as_argument, stored_arrays, with_values

UNROLLED = "unrolled"
"""The attribute of an entry whose user had its steps written out."""
_OF_THE_FILE = (UNROLLED, "outputs", "narrow_inputs", "narrow_outputs", state.KEY)


class Stored(NamedTuple):
    """A program that is read only if it is needed. Equal digests mean equal programs."""

    parameters: Parameters
    digest: bytes | None
    program: Callable[[], ir.Program]


class Module(Definition):
    """`Module(f)` gathers all that `f` reaches, as it is now. `params` binds arguments as weights.

    Given a dict of functions, the entry is the one named `entry`. `str()` is the DSL source, and
    two modules are equal if they differ only in names.
    """

    def __init__(
        self, main: Any, params: Mapping[str, Any] | None = None, *, entry: str = "main"
    ) -> None:
        if isinstance(main, Mapping):
            if entry not in main and len(main) != 1:
                message = f"this module has no function `{entry}`"
                raise error("unknown-name", message, hint=suggest(entry, main))
            main = main[entry] if entry in main else next(iter(main.values()))
        if isinstance(main, ir.Program):
            program = main
        else:
            definition = definition_of(main)
            if params:
                definition = _Bound(definition, params)
            with limits.reporting_memory("to hold this module's weights"):
                program, problems = link(definition, definition.parameters.defaults)
            if problems:
                raise Error(*problems)
        self.__setstate__({"_program": program, "name": program.main.title or program.entry})

    def __getstate__(self) -> dict[str, Any]:
        return {"_program": self._program, "name": self.name}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._contents: ir.Program | Stored = state["_program"]
        self.name = state["name"]

    @property
    def _program(self) -> ir.Program:
        return self._contents.program() if isinstance(self._contents, Stored) else self._contents

    @property
    def parameters(self) -> Parameters:
        if isinstance(self._contents, Stored):
            return self._contents.parameters
        main, taken = self._program.main, dict[str, None]()
        for position, param in enumerate(main.params):
            taken[walk.unique(param.name or f"_{position}", taken)] = None
        return Parameters(self.name, tuple(taken), main.span)

    @property
    def inputs(self) -> tuple[str, ...]:
        """The entry point's parameter names."""
        return self.parameters.names

    @property
    def weights(self) -> dict[str, np.ndarray]:
        """The constant tensors by name, as they are stored. They are read-only.

        Beside the integers of a quantized `w` are `w.scale` and, unless that is 0, `w.zero`.
        """
        return {name: frozen.in_c_order(x) for name, x in stored_arrays(self._program).items()}

    @property
    def initial_state(self) -> Any:
        """The first `state` of a model that was loaded with `stateful=True`, or the empty cache of
        an imported one. For any other it is None."""
        return state.first_state(self._program.main)

    def trainable(self, names: Iterable[str] | None = None) -> tuple[Module, Record]:
        """A module that takes these weights as a record, before its inputs, and that record.

        By default they are all the float weights, and a quantized one comes as float32.
        `with_weights` puts trained ones back.
        """
        program, fields = as_argument(self._program, names)
        return Module(program), Record(**{name: x.value.copy() for name, x in fields.items()})

    def with_weights(self, weights: Mapping[str, Any] | Record) -> Module:
        """A copy with other values for some of the weights, by name."""
        return Module(with_values(self._program, weights))

    @property
    def types(self) -> SimpleNamespace:
        """The classes of the module's data types and constructors: `module.types.Leaf(x)`."""
        printer = Printer(self._program)
        printer.text()
        found: dict[str, Any] = {}
        for thing in printer.globals:
            if isinstance(thing, ty.Constructor) and thing.cls is not None:
                found.setdefault(thing.data.name, thing.cls.__mro__[1])
                found[thing.name] = thing.cls
        return SimpleNamespace(**found)

    def link(self, linker: Linker, options: Mapping[str, Any]) -> str:
        if options:
            name, value = next(iter(options.items()))
            message = f"`{name}` of `{self.name}` cannot be {value!r}"
            raise error("bad-argument", message, graph.here())

        def add(name: str) -> str:
            function = self._program.functions[name]
            return linker.function((id(self), name), name, lambda new: copy(function, new))

        module = self

        class Relinker(walk.Renamer):
            def atom(self, atom: ir.Atom) -> ir.Atom:
                if isinstance(atom, ir.Weight):
                    return linker.weight_of(module, atom)
                return super().atom(atom)

            def expr(self, expr: ir.Expr) -> ir.Expr:
                expr = super().expr(expr)
                if isinstance(expr, ir.Call | ir.Closure):
                    return type(expr)(expr.args, add(expr.function))
                return expr

        def copy(function: ir.Function, name: str) -> ir.Function:
            return replace(Relinker().function(function), name=name)

        return add(self._program.entry)

    def __str__(self) -> str:
        return Printer(self._program).text()

    def __repr__(self) -> str:
        return f"<Module {self.name}({', '.join(self.inputs)})>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Module) and same_program(self._program, other._program)

    def __hash__(self) -> int:
        return len(self.inputs)


def program_in(module: Module) -> ir.Program:
    """Not a member, since those of `Module` are public."""
    return module._program


def of_stored(stored: Stored) -> Module:
    module = object.__new__(Module)
    module.__setstate__({"_program": stored, "name": stored.parameters.function})
    return module


def stored_digest(definition: Definition) -> bytes | None:
    contents = definition._contents if isinstance(definition, Module) else None
    return contents.digest if isinstance(contents, Stored) else None


def definition_of(value: Any) -> Definition:
    definition = as_definition(value)
    if definition is None:
        hint = None
        if isinstance(value, graph.Node):
            hint = "make it a function: ry.Function(ry.free_vars(body), body)"
        elif callable(value):
            hint = "decorate it with @ry.function"
        message = f"expected a ry.function or a Module, not a {type(value).__name__}"
        raise error("bad-argument", message, hint=hint)
    return definition


class _Bound(Definition):
    """A function with some arguments fixed."""

    def __init__(self, inner: Definition, given: Mapping[str, Any]) -> None:
        self.inner, self.name, self.span = inner, inner.name, caller_span()
        self.given = inner.parameters.bind((), given, partial=True)

    @property
    def parameters(self) -> Parameters:
        inner = self.inner.parameters
        names = tuple(n for n in inner.names if n not in self.given and n not in inner.defaults)
        return Parameters(self.name, names, inner.span)

    def link(self, linker: Linker, options: Mapping[str, Any]) -> str:
        def locate(path: provenance.Path) -> tuple[str, Span]:
            return ".".join(map(str, path)), [*provenance.weight(self.span, path), self.span][0]

        linker.introduce(self.given, locate)

        def build(name: str) -> ir.Function:
            params = tuple(ir.Var(n, None, self.span) for n in self.parameters.names)
            given = self.given | {param.name: graph.wrap(param) for param in params}
            lowering = Lowering(linker)
            with graph.staging(self.span):
                result = lowering.call(self.inner, (), given, self.span)
            body = ir.Block(tuple(lowering.lets), ir.Exit(ir.Jump.RETURN, (result,), self.span))
            inner = self.inner._program.main.attrs if isinstance(self.inner, Module) else {}
            attrs = {key: value for key, value in inner.items() if key in _OF_THE_FILE}
            return ir.Function(name, params, body, None, attrs, self.span, title="main")

        return linker.function(self, "main", build)
