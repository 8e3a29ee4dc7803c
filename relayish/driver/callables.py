"""What `ry.interpret` and `ry.compile` have in common: a model that Python can call."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from relayish.diagnostics import Error, Span, caller_span, error
from relayish.driver import forks
from relayish.driver.binding import Binding
from relayish.driver.checked import OF_SIZES
from relayish.driver.model import Model
from relayish.immutable import immutable
from relayish.ir import upcalls
from relayish.ir.module import Module
from relayish.ir.outside import is_fixed

Runner = Callable[[Sequence[Any]], Any]
_MOST_REMEMBERED = 4096
_PLAIN = (np.ndarray, int, float, bool)


@immutable(slots=True)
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

    def __init__(self, binding: Binding) -> None:
        self._binding, self._plain = binding, binding.plain
        self._runners: dict[Hashable, Runner] = {}
        self._unproven: set[Hashable] = set()
        self._known = {binding.plain}
        self._quick: Callable[[tuple[Any, ...]], Any] = lambda inputs: None
        self._orders: dict[tuple[Any, ...], list[str]] = {}
        self._lock = forks.new_lock()
        self._token = os.urandom(16).hex()
        has_options = binding.parameters.keyword_only or binding.parameters.defaults
        self._count = -1 if has_options else len(binding.plain.inputs)

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Model, list[Any]]:
        with self._lock:
            model, inputs = self._binding.bind(args, kwargs)
            if model not in self._known:
                live = {self._plain, *self._binding.others.values()}
                for stale in self._known - live:
                    self._forget({stale, *stale.readings.values()})
                self._known = live
        return model, inputs

    def _forget(self, models: set[Model]) -> None:
        """Lets go of what was made for options that are no longer remembered."""
        kept = list[Any](self._runners.items())
        self._runners = {key: run for key, run in kept if not key or key[0] not in models}
        self._unproven.clear()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        running = True
        try:
            # Most calls are like the one before.
            if not kwargs:
                result = self._quick(args)
            elif names := self._orders.get((len(args), *kwargs)):
                args, kwargs = (*args, *[kwargs[name] for name in names]), {}
                result = self._quick(args)
            else:
                result = None
            if result is not None:
                return result
            running = False
            runner, inputs = self._dispatch(args, kwargs)
            running = True
            return runner(inputs)
        except MemoryError:
            message = "there is not enough memory for this call"
            raise error("limit", message) from None
        except Error as failure:
            if running:
                first = self._as_written(args, kwargs) or failure
                if (report := self._proven(first, args, kwargs) or first) is not failure:
                    raise report from None
            raise

    def _as_written(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Error | None:
        """The failure of this call in the order of the source, if it ran in another."""
        return None

    def _proven(
        self, failure: Error, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Error | None:
        """Inference's fuller report, if it foresees this failure from the call's sizes. So the
        report is the same whichever sizes the code has left open."""
        if failure.diagnostics[0].code not in OF_SIZES:
            return None
        with self._lock:
            model, inputs = self._bind(args, kwargs)
            place = _place(failure.diagnostics[0].labels[0].span)
            if (key := (place, self._kind(model, inputs))) in self._unproven:
                return None
            site = caller_span()
            try:
                model.raise_problems(model.infer(model.arguments(inputs, site), site))
            except Error as foreseen:
                if same := [d for d in foreseen.diagnostics if _place(d.labels[0].span) == place]:
                    return Error(*same)
            if len(self._unproven) >= _MOST_REMEMBERED:
                self._unproven.clear()
            self._unproven.add(key)
        return None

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
            runner, parameters = self._find(model, inputs), self._binding.parameters
            by_position = list(parameters.names[: len(inputs)]) == model.inputs
            by_position &= set(parameters.keyword_only).isdisjoint(model.inputs)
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

    def _kind(self, model: Model, inputs: Sequence[Any]) -> Hashable:
        named = zip(model.inputs, inputs, strict=True)
        forms = [
            (x.shape, x.dtype) if type(x) is np.ndarray else model.describe(n, x) for n, x in named
        ]
        return (model, *forms)

    def _find(self, model: Model, inputs: Sequence[Any]) -> Runner:
        if (runner := self._runners.get(key := self._kind(model, inputs))) is None:
            with self._lock:
                if len(self._runners) >= _MOST_REMEMBERED:
                    self._runners.clear()
                reading, made = self._prepare(model, inputs)
                runner = self._runners[self._kind(reading, inputs)] = made
                if reading is not model:
                    # It may tell apart calls that the model's own reading does not.
                    runner = self._runners[key] = lambda given: self._find(reading, given)(given)
        return runner

    def _shortcut(self, model: Model, inputs: Sequence[Any]) -> Runner | None:
        """A runner for any call whose arguments are of the same Python classes."""
        return None

    def _prepare(self, model: Model, inputs: Sequence[Any]) -> tuple[Model, Runner]:
        """The reading of the model that takes these inputs, and its runner for all like them."""
        raise NotImplementedError

    def __reduce__(self) -> Any:
        from relayish.driver import shipping

        weights, (others, keywords) = dict(self._plain.weights), self._settings
        sent = self._binding.definition
        if not isinstance(sent, Module | shipping.Shipped):
            options = {k: v for k, v in self._binding.params.items() if k not in weights}
            sent = shipping.Shipped(sent, options, self._plain.program)
        return shipping.receive, (self._token, type(self), (sent, weights, *others), keywords)

    def __repr__(self) -> str:
        names = ", ".join(self._binding.parameters.names)
        return f"<{type(self).__name__.lower()} {self._binding.definition.name}({names})>"

    def _repr_html_(self) -> str:
        return upcalls.html(self)


def binding_of(runnable: Runnable) -> Binding:
    """Not a member, since those of a `Runnable` are public."""
    return runnable._binding


def _may_be_option(value: Any) -> bool:
    return value is None or callable(value) or isinstance(value, str | np.dtype) or is_fixed(value)


def _place(span: Span) -> tuple[str, int, int, int]:
    return span.file, span.line, span.column, span.end_column


def __getattr__(name: str) -> Any:
    """Pickles from version 0.1.0 look for `Interpreted` here."""
    if name != "Interpreted":
        raise AttributeError(name)
    from relayish.driver.interpreted import Interpreted

    return Interpreted
