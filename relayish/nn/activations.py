"""Activations by name, so that a composite can hold one as an attribute."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from relayish import ops
from relayish.diagnostics import error, suggest
from relayish.dsl.statics import at_read_time
from relayish.ir import graph
from relayish.ops.differential import clamp


def _elu(x: Any, alpha: float = 1.0) -> Any:
    return ops.where(ops.greater(x, 0), x, alpha * ops.expm1(x))


_saturated = functools.partial(clamp, strict=True)

# At a kink each has the slope that torch gives it.
ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "tanh": ops.tanh,
    "sigmoid": ops.sigmoid,
    "relu": ops.relu,
    "linear": lambda x: x,
    "affine": lambda x, alpha=1.0, beta=0.0: alpha * x + beta,
    "clip": lambda x, low=-1.0, high=1.0: _saturated(x, low, high),
    "elu": _elu,
    "gelu": lambda x: ops.gelu(x),
    "hard_sigmoid": lambda x, alpha=1 / 6, beta=0.5: _saturated(alpha * x + beta, 0, 1),
    "leaky_relu": lambda x, alpha=0.01: ops.where(ops.greater(x, 0), x, alpha * x),
    "relu6": lambda x: _saturated(x, 0, 6),
    "scaled_tanh": lambda x, alpha=1.0, beta=1.0: alpha * ops.tanh(beta * x),
    "selu": lambda x: 1.0507009873554805 * _elu(x, 1.6732632423543772),
    "silu": ops.silu,
    "softplus": ops.softplus,
    "softsign": lambda x: x / (1 + ops.abs(x)),
    "thresholded_relu": lambda x, alpha=1.0: ops.where(ops.less_equal(x, alpha), 0, x),
}


def resolve(activation: Any) -> Callable[[Any], Any]:
    """The function for a name, or for a tuple of a name and its numbers."""
    listed = isinstance(activation, tuple | list) and activation
    name, *numbers = activation if listed else (activation,)
    if not isinstance(name, str):
        message = "an activation is a name, or a tuple of a name and its numbers"
        hint = "for a function of your own, write a cell and pass it to nn.recurrent"
        raise error("bad-attribute", message, graph.here(), hint=hint)
    if name not in ACTIVATIONS:
        hint = suggest(name.lower(), ACTIVATIONS) or f"there are {', '.join(ACTIVATIONS)}"
        raise error("bad-attribute", f"there is no activation {name!r}", graph.here(), hint=hint)
    function = ACTIVATIONS[name]
    takes = list(inspect.signature(function).parameters)[1:]
    if len(numbers) > len(takes) or not all(isinstance(n, int | float) for n in numbers):
        wanted = f"the numbers ({', '.join(takes)})" if takes else "no numbers"
        raise error("bad-attribute", f"the activation {name!r} takes {wanted}", graph.here())
    return lambda x: function(x, *numbers)


@at_read_time
def activate(x: Any, activation: Any) -> Any:
    """Apply an activation by name: `"relu"`, or with its numbers `("hard_sigmoid", 0.2, 0.5)`."""
    return resolve(activation)(x)
