"""What rewritten code calls. Outside a trace, each does just what Python would."""

from __future__ import annotations

import builtins
import contextlib
import math
import threading
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

import torch

from relayish.formats.from_torch import places
from relayish.formats.from_torch.flow import steps as _steps
from relayish.formats.from_torch.flow.lists import Growing
from relayish.formats.from_torch.flow.plans import Site
from relayish.formats.from_torch.flow.regions import Flow, Jump, Returned, Side, in_python
from relayish.formats.from_torch.scalars import Scalar

BREAK, CONTINUE, FOREVER = Jump.BREAK, Jump.CONTINUE, _steps.FOREVER
BUILTINS = {"bool", "float", "int", "len", "list", "max", "min", "sum", "tuple"}
_thread = threading.local()


@contextlib.contextmanager
def reaching(flow: Flow) -> Iterator[None]:
    outer, _thread.flow = getattr(_thread, "flow", None), flow
    try:
        yield
    finally:
        _thread.flow = outer


def current() -> Flow | None:
    flow: Flow | None = getattr(_thread, "flow", None)
    return None if flow is None or flow.tracer.passive else flow


def is_tracing() -> bool:
    return getattr(_thread, "flow", None) is not None


def _site(key: Hashable) -> Site:
    span = places.user_span()
    return Site(span, key or (span.file, span.line, span.column, span.end_column))


def _truth(value: Any) -> Any:
    """A symbolic bool if the model decides it, and else the value as it is."""
    if (flow := current()) is None:
        return value
    if isinstance(value, Growing):
        value = value.length()
    elif isinstance(value, torch.Tensor):
        with flow.untraced():
            is_one = flow.tracer.aliases.slot(value).traced and value.numel() == 1
        value = value.item() if is_one else value
    return value != 0 if isinstance(value, Scalar) and type(value.example) is not bool else value


class _GoesOn:
    """A test that is kept even if only sizes decide it, as a `while`'s is."""

    def __init__(self, test: Any) -> None:
        self.test = test


goes_on = _GoesOn


def branch(
    test: Any, then: Side, otherwise: Side, live: Collection[str], key: Hashable = None
) -> Any:
    is_loops, flow = isinstance(test, _GoesOn), current()
    test = _truth(test.test if is_loops else test)
    if (
        flow
        and isinstance(test, Scalar)
        and (is_loops or test.of_data or flow.keeps_tests_of_sizes)
    ):
        site = _site(key)
        if (site := Site(site.span, ("if", site.key))) not in flow.plans.levels:
            return flow.branch(site, test, (then, otherwise), live)
        flow.tracer.guards.reason = flow.plans.reasons[site]
    return then() if test else otherwise()


def choose(
    test: Any, then: Callable[[], Any], otherwise: Callable[[], Any], key: Hashable = None
) -> Any:
    return branch(test, lambda: Returned(then()), lambda: Returned(otherwise()), (), key).value


def short_circuit(first: Any, second: Callable[[], Any], is_or: bool) -> Any:
    is_bool = isinstance(first, bool) or getattr(first, "dtype", None) == torch.bool
    if not isinstance(test := _truth(first), Scalar) or not is_bool:
        return first if bool(test) == is_or else second()

    def other() -> Any:
        value = second()
        is_flag = isinstance(value, torch.Tensor) and value.dtype == torch.bool
        return builtin(bool, value) if is_flag else value

    sides = (lambda: True, other) if is_or else (other, lambda: False)
    return choose(goes_on(test), *sides)


def negated(value: Any) -> Any:
    test = _truth(value)
    return torch.sym_not(test) if isinstance(test, Scalar) else not test


def steps(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if current() is None:
        return function(*map(_steps.plain, args), **kwargs)
    return _steps.called(function, *args, **kwargs)


def loop(
    items: Any, step: Callable[[Any], Any], live: Collection[str], key: Hashable = None
) -> None:
    flow = current()
    return flow.loop(_site(key), items, step, live) if flow else in_python(items, step)


def collect(items: Any, make: Callable[[Any], Any]) -> list[Any]:
    made: list[Any] = []
    loop(items, lambda item: made.append(make(item)), ["made"])
    return made


def builtin(function: Any, /, *args: Any) -> Any:
    """A builtin, on what may be symbolic."""
    first, flow = args[0] if args else None, current()
    if flow and len(args) == 1:
        if function is bool:
            return test if isinstance(test := _truth(first), Scalar) else bool(test)
        if function in (int, float):
            first = first.item() if isinstance(first, torch.Tensor) else first
            if isinstance(first, Scalar):
                return math.trunc(first) if function is int else torch.sym_float(first)
        elif (
            getattr(function, "__name__", "") in ("len", "_length")
            and (given := _steps.of(first)) is not None
        ):
            (_, stop, _), *_ = given.counters
            return stop if given.is_counted else len(given)
        elif isinstance(first, Growing) and function in (list, tuple, sum):
            return torch.stack(first).sum(0) if function is sum else first.copy()
    if flow and function in (builtins.min, builtins.max) and len(args) == 2:
        if all(isinstance(x, int | float) for x in args) and any(
            isinstance(x, Scalar) for x in args
        ):
            symbolic, other = args if isinstance(first, Scalar) else args[::-1]
            return getattr(symbolic, f"__sym_{function.__name__}__")(other)
    return function(*args)
