"""What `ry.interpret` and `ry.compile` give: a model that Python can call."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from relayish.boundary.convert import convert
from relayish.diagnostics import Error, Label, caller_span, error
from relayish.driver import forks, shipping
from relayish.driver.model import Model, is_option, is_type, snapshot
from relayish.interp.machine import Machine, Observer
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.data import record_items
from relayish.ir.linker import option_key
from relayish.ir.module import Module, definition_of
from relayish.passes.gradient import differentiate
from relayish.passes.monomorphise import monomorphise
from relayish.passes.notes import Notes
from relayish.typeinfer.entry import Typed

Runner = Callable[[Sequence[Any]], Any]
_MOST_REMEMBERED = 4096
_PLAIN = (np.ndarray, int, float, bool)


@dataclass(frozen=True, slots=True)
class Eager:
    """A runner with a quick way, which checks its own arguments and gives None if they differ."""

    quick: Callable[[tuple[Any, ...]], Any]
    otherwise: Runner

    def __call__(self, inputs: Sequence[Any]) -> Any:
        result = self.quick(tuple(inputs))
        return self.otherwise(inputs) if result is None else result


class Runnable:
    """Binds a call's arguments, and keeps a runner for each kind of call that it has seen."""

    _settings: tuple[tuple[Any, ...], dict[str, Any]]
    """What else it was made with, to make it again in another process."""

    def __new__(cls, function: Any, params: Any, /, *others: Any, **keywords: Any) -> Self:
        self = super().__new__(cls)
        self._settings = others, keywords
        return self

    def __init__(
        self, function: Any, params: Mapping[str, Any] | None, lenient: bool = False
    ) -> None:
        self._definition = definition = definition_of(function)
        self._site, self._lenient = caller_span(), lenient
        named = {} if params is None else record_items(params)
        if named is None and hasattr(params, "keys"):
            named = {key: params[key] for key in params.keys()}  # type: ignore[index,union-attr]
        if named is None:
            raise error("bad-argument", "`params` maps parameter names to values")
        parameters = definition.parameters
        self._params = snapshot(parameters.bind((), named, partial=True))
        self._parameters = parameters.without(self._params)
        self._models: dict[Hashable, Model] = {}
        self._runners: dict[Hashable, Runner] = {}
        self._quick: Callable[[tuple[Any, ...]], Any] = lambda inputs: None
        self._orders: dict[tuple[Any, ...], list[str]] = {}
        self._lock = forks.new_lock()
        self._token = secrets.token_hex(16)
        self._plain = self._model({})
        self._count = len(self._plain.inputs)
        if self._parameters.keyword_only or self._parameters.defaults:
            self._count = -1

    def _model(self, given: Mapping[str, Any]) -> Model:
        """The program for a call that names `given`: which defaults and options it has matters."""
        definition, everything = self._definition, {**self._params, **given}
        options = {k: v for k, v in definition.parameters.defaults.items() if k not in everything}
        options |= {k: v for k, v in everything.items() if is_option(definition, k, v)}
        key = option_key(sorted(options.items()))
        if key not in self._models:
            weights = {k: v for k, v in self._params.items() if k not in options}
            try:
                self._models[key] = Model(definition, options, weights, self._site, self._lenient)
            except Error as failure:
                raise self._blame(failure, everything) from None
        return self._models[key]

    def _blame(self, failure: Error, given: Mapping[str, Any]) -> Error:
        """None or a string is an option, unless the model turns out to compute with it."""
        parameters = self._definition.parameters
        for name, value in given.items():
            declared = name in parameters.keyword_only or name in parameters.defaults
            if (value is None or isinstance(value, str)) and not declared:
                used = [Label(failure.diagnostics[0].labels[0].span, "it fails here")]
                message = f"argument `{name}`: this model cannot take {value!r}"
                return error("bad-argument", message, also=used)
        return failure

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Model, list[Any]]:
        given = self._parameters.bind(args, kwargs)
        with self._lock:
            model = self._model(given)
        return model, [given[name] for name in model.inputs]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Most calls are like the one before.
        if not kwargs:
            result = self._quick(args)
        elif names := self._orders.get((len(args), *kwargs)):
            args, kwargs = (*args, *[kwargs[name] for name in names]), {}
            result = self._quick(args)
        else:
            result = None
        if result is None:
            runner, inputs = self._dispatch(args, kwargs)
            return runner(inputs)
        return result

    def _dispatch(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[Runner, Sequence[Any]]:
        # Arrays and numbers by position are the usual call, and their forms alone find the runner.
        forms: Any = tuple([(x.shape, x.dtype) if type(x) is np.ndarray else type(x) for x in args])
        runner = None if kwargs else self._runners.get(forms)
        inputs: Sequence[Any] = args
        if runner is not None:
            pass
        elif kwargs or len(args) != self._count or any(map(_may_be_option, args)):
            model, inputs = self._bind(args, kwargs)
            runner = self._find(model, inputs)
            by_position = list(self._parameters.names[: len(inputs)]) == model.inputs
            by_position &= set(self._parameters.keyword_only).isdisjoint(model.inputs)
            if model is not self._plain or not by_position:
                return runner, inputs
            if kwargs and len(args) + len(kwargs) == len(inputs):
                self._orders[len(args), *kwargs] = model.inputs[len(args) :]
        else:
            runner = self._find(self._plain, args)
            if all([type(x) in _PLAIN for x in args]):
                self._runners[forms] = runner
            elif shortcut := self._shortcut(self._plain, args):
                self._runners[forms] = shortcut
        if isinstance(runner, Eager):
            self._quick = runner.quick
        return runner, inputs

    def _find(self, model: Model, inputs: Sequence[Any]) -> Runner:
        named = zip(model.inputs, inputs, strict=True)
        key = (
            model,
            *[
                (x.shape, x.dtype) if type(x) is np.ndarray else model.describe(n, x)
                for n, x in named
            ],
        )
        if (runner := self._runners.get(key)) is None:
            with self._lock:
                if len(self._runners) >= _MOST_REMEMBERED:
                    self._runners.clear()
                runner = self._runners[key] = self._prepare(model, inputs)
        return runner

    def _shortcut(self, model: Model, inputs: Sequence[Any]) -> Runner | None:
        """A runner for any call whose arguments are of the same Python classes."""
        return None

    def _prepare(self, model: Model, inputs: Sequence[Any]) -> Runner:
        raise NotImplementedError

    def _check(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], general: bool = False
    ) -> tuple[Model, Typed]:
        """Type a call whose arguments may be annotations in place of values."""
        types = {id(v): v for v in (*args, *kwargs.values()) if is_type(v)}
        hidden = [_Hidden(v) if id(v) in types else v for v in args]
        model, inputs = self._bind(
            hidden, {k: _Hidden(v) if id(v) in types else v for k, v in kwargs.items()}
        )
        return model, model.check(
            [v.type if isinstance(v, _Hidden) else v for v in inputs], general
        )

    def __reduce__(self) -> Any:
        weights, (others, keywords) = dict(self._plain.weights), self._settings
        sent = self._definition
        if not isinstance(sent, Module | shipping.Shipped):
            options = {k: v for k, v in self._params.items() if k not in weights}
            sent = shipping.Shipped(sent, options, self._plain.program)
        return shipping.receive, (self._token, type(self), (sent, weights, *others), keywords)

    def __repr__(self) -> str:
        names = ", ".join(self._parameters.names)
        return f"<{type(self).__name__.lower()} {self._definition.name}({names})>"


def _may_be_option(value: Any) -> bool:
    return value is None or callable(value) or isinstance(value, str | np.dtype)


class _Hidden:
    """Keeps a type such as `int` from being taken for a dtype option."""

    def __init__(self, type_: Any) -> None:
        self.type = type_


def core_of(typed: Typed, notes: Notes | None = None) -> ir.Program:
    """With `notes`, the program is meant for native code, so its gradients are of batched code."""
    program = monomorphise(typed)
    main = program.main
    if any(isinstance(part, ty.FuncType) for part in ty.parts(main.result or ty.UNIT)):
        hint = "apply it inside the model, and return its result"
        raise error(
            "bad-argument", "a model cannot return a function to Python", main.span, hint=hint
        )
    return differentiate(program, notes)


class Interpreted(Runnable):
    """Runs on the reference interpreter, with every size concrete."""

    def _prepare(self, model: Model, inputs: Sequence[Any]) -> Runner:
        program = core_of(model.check(inputs))
        return lambda inputs: run_on(Machine(program, self._observer()), model, inputs)

    def _observer(self) -> Observer | None:
        return None


def run_on(
    machine: Machine, model: Model, inputs: Sequence[Any], names: Sequence[str] | None = None
) -> Any:
    """`names` are the program's parameters, if some of the model's have been written into it."""
    main = machine.program.main
    given = {**model.weights, **dict(zip(model.inputs, inputs, strict=True))}
    pairs = zip(model.names if names is None else names, main.params, strict=True)
    result = machine.run([model.convert(name, given[name], ir.type_of(p)) for name, p in pairs])
    return convert(result, main.result or ty.UNIT, copy=True)
