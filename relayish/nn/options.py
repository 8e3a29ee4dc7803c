"""What each option of a layer may be. A name means the same in every layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from relayish.diagnostics import error
from relayish.ir import graph
from relayish.nn import activations
from relayish.ops.record import is_flag, is_int

Check = tuple[Callable[[Any], Any], str]
MERGES = ("concatenate", "sum", "product", "mean")


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _one_of(*choices: Any) -> Check:
    return lambda value: value in choices, " or ".join(map(repr, choices))


_FLAGS = (
    "batch_first bias bidirectional causal peepholes projection reset_after return_sequences "
    "reverse time_major zero_infinity"
)
_LIMIT: Check = lambda v: v is None or (is_number(v) and v > 0), "a positive number, or None"
_CHECKS: dict[str, Check] = {
    **dict.fromkeys(_FLAGS.split(), (is_flag, "True or False")),
    **dict.fromkeys(("clip", "cell_clip", "projection_clip"), _LIMIT),
    **dict.fromkeys(("activation", "recurrent_activation"), (activations.resolve, "")),
    **dict.fromkeys(
        ("heads", "num_layers", "width"), (lambda v: is_int(v) and v > 0, "a positive integer")
    ),
    "output_activation": (lambda v: v is None or activations.resolve(v), ""),
    "axes": (lambda v: is_int(v) and v > 0, "a positive integer"),
    "axis": (is_int, "an integer"),
    "blank": (is_int, "an integer"),
    "coupled": _one_of(None, "f=1-i", "i=1-f"),
    "eps": (lambda v: is_number(v) and v >= 0, "a number that is not negative"),
    "fill": _one_of("zero", "repeat"),
    "ignore_index": (is_int, "an integer"),
    "label_smoothing": (lambda v: is_number(v) and 0 <= v <= 1, "a number from 0 to 1"),
    "length_penalty": (is_number, "a number"),
    "merge": _one_of(*MERGES),
    "reduction": _one_of("mean", "sum", "none"),
    "scale": (lambda v: v is None or is_number(v), "a number, or None"),
}


def check(layer: str, options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name in _CHECKS and not _CHECKS[name][0](value):
            message = f"`{name}` of `{layer}` must be {_CHECKS[name][1]}, not {value!r}"
            raise error("bad-attribute", message, graph.here())
