"""Activations, as an option of a layer and as layers of their own."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from relayish import ops
from relayish.formats.from_keras.rules import Call, rule
from relayish.nn.activations import resolve
from relayish.ops.differential import clamp

# Keras's names for those that a composite can hold.
_NAMED: dict[str | None, Any] = {
    **{name: name for name in ("linear", "tanh", "sigmoid", "relu", "relu6", "elu", "selu")},
    **{name: name for name in ("gelu", "silu", "softplus", "softsign", "hard_sigmoid")},
    None: "linear",
    "swish": "silu",
    "leaky_relu": ("leaky_relu", 0.2),
    "hard_tanh": ("clip", -1.0, 1.0),
}
_softplus, _hard_sigmoid = resolve("softplus"), resolve("hard_sigmoid")


def _glu(x: Any) -> Any:
    halves = ops.split(x, 2, axis=-1)
    return halves[0] * ops.sigmoid(halves[1])


_OTHERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("softmax", "softmax_v2"), ops.softmax),
    **dict.fromkeys(("hard_silu", "hard_swish"), lambda x: x * _hard_sigmoid(x)),
    "celu": resolve("elu"),
    "exponential": ops.exp,
    "glu": _glu,
    "hard_shrink": lambda x: ops.where(ops.abs(x) > 0.5, x, 0),
    "log_sigmoid": lambda x: -_softplus(-x),
    "log_softmax": ops.log_softmax,
    "mish": lambda x: x * ops.tanh(_softplus(x)),
    "soft_shrink": lambda x: x - clamp(x, -0.5, 0.5, strict=False),
    "squareplus": lambda x: (x + ops.sqrt(x * x + 4)) / 2,
    "tanh_shrink": lambda x: x - ops.tanh(x),
}
NAMES = [name for name in (*_NAMED, *_OTHERS) if name]


def _layer(kind: str, options: dict[str, Any]) -> Any:
    """The activation that a layer without weights is, if a composite can hold it."""
    slope = options.get("negative_slope", options.get("alpha"))
    match kind:
        case "LeakyReLU":
            return "leaky_relu", float(0.3 if slope is None else slope)
        case "ELU":
            return "elu", float(1 if slope is None else slope)
        case "ThresholdedReLU":
            return "thresholded_relu", float(options.get("theta", 1))
        case "ReLU" if not slope and not options.get("threshold"):
            most = options.get("max_value")
            return "relu" if most is None else "relu6" if most == 6 else ("clip", 0.0, float(most))
    return None


def _unwrapped(activation: Any) -> Any:
    """A name, unless the option is a layer or a function from outside Keras."""
    if isinstance(activation, dict):
        module = (activation.get("module") or "").partition(".")[0]
        if activation["class_name"] == "Activation":
            return _unwrapped(activation["config"]["activation"])
        if activation["class_name"] == "function" and module in ("keras", "tensorflow"):
            return activation["config"]
    return activation


def named(activation: Any, version: int) -> Any:
    """The activation as an option of a composite, or None if it cannot be one."""
    found = _unwrapped(activation)
    if isinstance(found, dict):
        return _layer(found["class_name"], found["config"])
    return ("hard_sigmoid", 0.2) if (found, version) == ("hard_sigmoid", 2) else _NAMED.get(found)


def unknown(activation: Any) -> str | None:
    """What to call an activation that is not supported."""
    found = _unwrapped(activation)
    if isinstance(found, dict):
        if isinstance(found["config"], str):
            return found["config"]
        return None if named(found, 3) else str(found["class_name"])
    return None if found in _NAMED or found in _OTHERS else str(found)


@rule("Activation", masks="keep")
def activate(call: Call, x: Any, *, activation: Any) -> Any:
    known = named(activation, call.version)
    return (resolve(known) if known else _OTHERS[_unwrapped(activation)])(x)


@rule("LeakyReLU", "ELU", "ThresholdedReLU", masks="keep")
def _with_a_number(
    call: Call, x: Any, *, alpha: Any = None, negative_slope: Any = None, theta: Any = None
) -> Any:
    return resolve(_layer(call.layer.kind, call.layer.options))(x)


@rule("ReLU", masks="keep")
def _relu(
    call: Call, x: Any, *, max_value: Any = None, negative_slope: float = 0, threshold: float = 0
) -> Any:
    if plain := _layer("ReLU", call.layer.options):
        return resolve(plain)(x)
    above = ops.minimum(x, math.inf if max_value is None else max_value)
    return ops.where(x > threshold, above, negative_slope * (x - threshold))


@rule("PReLU", slots=lambda _: ["alpha"], masks="keep")
def _prelu(call: Call, x: Any, *, shared_axes: Any = None) -> Any:
    return ops.where(x < 0, call.weight("alpha") * x, x)


def masked_softmax(call: Call, x: Any, axis: Any, mask: Any) -> Any:
    """Keras 3 gives zeros for a row with nothing left, and Keras 2 equal shares."""
    if mask is None or call.version == 3:
        return ops.softmax(x, axis, mask)
    return ops.softmax(ops.where(mask, x, -1e9), axis)


@rule("Softmax", masks="keep")
def _softmax(
    call: Call, x: Any, mask: Any = None, *, axis: Any = -1, robust_masking: bool = False
) -> Any:
    axis = axis if isinstance(axis, int) else axis[0] if len(axis) == 1 else tuple(axis)
    return masked_softmax(call, x, axis, call.mask(x, mask))
