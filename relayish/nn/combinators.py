"""Layers from cells, and layers from layers.

A *cell* is `cell(x, state, w) -> state`, and its output is the first tensor of its state. A *layer*
is `layer(xs, w, state=None, lengths=None, mask=None, *, return_sequences, time_major, reverse,
fill) -> (output, state)`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from relayish import ops
from relayish.diagnostics import error
from relayish.dsl.statics import at_read_time
from relayish.ir import graph
from relayish.ir.linker import Definition
from relayish.nn.cells import fields
from relayish.nn.definitions import Wiring
from relayish.nn.options import check
from relayish.nn.sequences import in_order, run_cell, zero_state
from relayish.ops.nested import with_fields
from relayish.ops.record import is_int

_SHARED = ("return_sequences", "time_major", "reverse", "fill")
_MERGE: dict[str, Callable[[Any, Any], Any]] = {
    "concatenate": lambda a, b: ops.concatenate([a, b], -1),
    "sum": ops.add,
    "product": ops.multiply,
    "mean": lambda a, b: (a + b) / 2,
}


def _unwrapped(part: Any) -> Any:
    while isinstance(part, functools.partial):
        part = part.func
    return part


def _made(name: str, body: Callable[..., Any], parts: Sequence[Any], zero_start: bool) -> Any:
    """A function of its own, unless a part uses variables of the model that it is written in."""
    made = Wiring(body, name, run_cell, required=() if zero_start else ("state",))
    if all(isinstance(p, Definition) and not p.captures() for p in map(_unwrapped, parts)):
        return made

    @functools.wraps(made, updated=())
    def inline(*args: Any, **kwargs: Any) -> Any:
        given = {**made.parameters.defaults, **made.parameters.bind(args, kwargs, graph.here())}
        check(name, given)
        return body(**given)

    inline.parameters = made.parameters  # type: ignore[attr-defined]
    return at_read_time(inline)


def _names(part: Any, combinator: str) -> tuple[str, ...]:
    parameters = getattr(_unwrapped(part), "parameters", None)
    if not hasattr(parameters, "names"):
        message = f"`{combinator}` takes a cell or a layer, not a {type(part).__name__}"
        hint = "decorate it with @ry.function" if callable(part) else None
        raise error("bad-argument", message, graph.here(), hint=hint)
    if isinstance(part, functools.partial) and (fixed := set(part.keywords) & set(_SHARED)):
        message = f"`{combinator}` sets `{min(fixed)}` of its layers itself"
        raise error("bad-argument", message, graph.here(), hint="give it in the call of the result")
    return parameters.names  # type: ignore[union-attr]


def _start_at_zero(layers: Sequence[Any]) -> bool:
    return all("state" in _unwrapped(layer).parameters.defaults for layer in layers)


def _as_layer(part: Any, combinator: str) -> Any:
    return part if "lengths" in _names(part, combinator) else recurrent(part)


@at_read_time
def recurrent(cell: Any, state_size: Any = None) -> Any:
    """The layer that runs `cell(x, state, w) -> state` along a sequence.

    A state is a tensor, or tuples and records of them, and the first is the step's output. With
    `state_size`, a number or a tuple of numbers, the state starts as zeros unless it is given.
    """
    if "lengths" in _names(cell, "recurrent"):
        raise error("bad-argument", "`recurrent` takes a cell, but this is a layer", graph.here())
    sizes = state_size if isinstance(state_size, tuple) else (state_size,)
    if state_size is not None and not all(is_int(size) and size > 0 for size in sizes):
        message = "`state_size` must be a positive integer, or a tuple of them"
        raise error("bad-attribute", message, graph.here())

    def body(
        xs: Any, w: Any, state: Any = None, lengths: Any = None, mask: Any = None, **options: Any
    ) -> Any:
        if state is None:
            steps = in_order(xs, time_major=options["time_major"], reverse=False)
            zeros = tuple(zero_state(steps, size) for size in sizes)
            state = zeros if isinstance(state_size, tuple) else zeros[0]
        return run_cell(cell, xs, w, state, lengths, mask, **options)

    return _made("recurrent", body, [cell], state_size is not None)


@at_read_time
def bidirectional(layer: Any, merge: str = "concatenate") -> Any:
    """Run a layer or a cell in both directions, and merge the outputs of each step.

    The weights are a record of `forward` and `backward`, and the state a pair in that order.
    `merge` is "concatenate", "sum", "product" or "mean".
    """
    check("bidirectional", {"merge": merge})
    layer = _as_layer(layer, "bidirectional")

    def body(
        xs: Any, w: Any, state: Any = None, lengths: Any = None, mask: Any = None, **options: Any
    ) -> Any:
        w = with_fields(w, ("forward", "backward"))
        states = (None, None) if state is None else fields(state, 2)
        turned = options | {"reverse": not options["reverse"]}
        forward = layer(xs, w["forward"], states[0], lengths, mask, **options)
        backward = layer(xs, w["backward"], states[1], lengths, mask, **turned)
        return _MERGE[merge](forward[0], backward[0]), (forward[1], backward[1])

    return _made("bidirectional", body, [layer], _start_at_zero([layer]))


@at_read_time
def stacked(*layers: Any) -> Any:
    """Feed each layer or cell the outputs of the one before.

    The weights and the state are tuples, with one item for each layer.
    """
    if not layers:
        raise error("arity", "`stacked` needs at least one layer", graph.here())
    parts = [_as_layer(layer, "stacked") for layer in layers]

    def body(
        xs: Any, w: Any, state: Any = None, lengths: Any = None, mask: Any = None, **options: Any
    ) -> Any:
        count = len(parts)
        finals: list[Any] = []
        states = [None] * count if state is None else fields(state, count)
        for part, weights, first in zip(parts, fields(w, count), states, strict=True):
            inner = {"return_sequences": True} if len(finals) + 1 < count else {}
            result = part(xs, weights, first, lengths, mask, **(options | inner))
            xs = result[0]
            finals.append(result[1])
        return xs, tuple(finals)

    return _made("stacked", body, parts, _start_at_zero(parts))
