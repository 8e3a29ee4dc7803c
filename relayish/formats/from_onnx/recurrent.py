"""LSTM, GRU and RNN, as one composite for each direction."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from relayish import ops
from relayish.formats.from_onnx.node import Node, converts
from relayish.formats.importing import Traced
from relayish.ir import dtypes as dt
from relayish.nn import composites

_ACTIVATIONS: dict[str, tuple[Any, ...]] = {
    "relu": ("relu",), "tanh": ("tanh",), "sigmoid": ("sigmoid",), "softsign": ("softsign",),
    "softplus": ("softplus",), "affine": ("affine", 0.0, 0.0), "leakyrelu": ("leaky_relu", 0.01),
    "thresholdedrelu": ("thresholded_relu", 0.0), "scaledtanh": ("scaled_tanh", 0.0, 0.0),
    "hardsigmoid": ("hard_sigmoid", 0.2, 0.5), "elu": ("elu", 1.0),
}  # fmt: skip
"""Each with onnxruntime's defaults for its alpha and its beta."""
_DEFAULTS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
_GATES = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
"""Where ONNX keeps each of the composite's gates: i f g o among i o f g, and r z n among z r n."""
_PEEPHOLES = (0, 2, 1)
_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
CHOICES: dict[str, Any] = {
    "activations": tuple(_ACTIVATIONS), "direction": tuple(_DIRECTIONS), "layout": (0, 1),
    "input_forget": (0, 1),
}  # fmt: skip
Floats = list[float] | None


def _activations(
    n: Node, names: list[str] | None, alphas: Floats, betas: Floats, directions: int
) -> Iterator[dict[str, Any]]:
    """The options of each direction. Only an activation that takes a number uses one up."""
    count = len(_DEFAULTS[n.op])
    names = names or _DEFAULTS[n.op] * directions
    # The default in RNN's schema lists two whatever the direction, and some writers copy it.
    if len(names) != count * directions and (n.op, len(names)) != ("RNN", 2):
        raise n.invalid(f"{count * directions} activations are needed, not {len(names)}")
    supplies, chosen = (iter(alphas or ()), iter(betas or ())), []
    for given in names:
        name, *defaults = _ACTIVATIONS[given.lower()]
        numbers = [next(supply, d) for supply, d in zip(supplies, defaults, strict=False)]
        chosen.append((name, *numbers) if numbers else name)
    for start in range(0, count * directions, count):
        own = chosen[start : start + count]
        if count == 1:
            yield {"activation": own[0]}
        else:
            last = {"output_activation": own[2]} if own[1:] != own[-1:] * (count - 1) else {}
            yield {"recurrent_activation": own[0], "activation": own[1], **last}


def _reordered(n: Node, x: Any, order: tuple[int, ...]) -> Traced:
    if len(order) == 1:
        return n.b.value(x)
    parts = n.b.values(ops.split(x, len(order)))
    return n.b.value(ops.concatenate([parts[i] for i in order]))


def _expect(n: Node, name: str, x: Traced | None, *sizes: Any) -> None:
    """Refuse another shape: the composites would broadcast some of them."""
    if x is None:
        return
    wanted = [n.b.dim(size) for size in sizes]
    differ = x.rank != len(wanted) or any(
        None not in (a.value, b.value) and a != b for a, b in zip(x.dims, wanted, strict=True)
    )
    if x.rank == len(wanted) and not any(size == 1 for size in x.dims[1:]):
        n.b.value(ops.broadcast_to(x, sizes))  # whose report has the origin of each size
    if differ:
        code = "shape-mismatch" if x.rank == len(wanted) else "rank-mismatch"
        shape = ", ".join(map(str, wanted))
        raise n.b.error(code, f"`{name}` of this {n.op} must be [{shape}], not {x.type}")


def _is_zero(x: Traced | None) -> bool:
    return x is None or (x.constant is not None and not x.constant.any())


@converts("LSTM", "GRU", "RNN", **CHOICES)
def _recurrent(
    n: Node, x: Traced, w: Traced, r: Traced, bias: Traced | None = None,
    lengths: Traced | None = None, h: Traced | None = None, c: Traced | None = None,
    peepholes: Traced | None = None, *,
    activation_alpha: Floats = None, activation_beta: Floats = None,
    activations: list[str] | None = None, clip: float | None = None, direction: str = "forward",
    hidden_size: int | None = None, input_forget: int = 0, layout: int = 0,
    linear_before_reset: int = 0,
) -> Any:  # fmt: skip
    b, gates, reversals = n.b, _GATES[n.op], _DIRECTIONS[direction]
    for name, operand in (("X", x), ("R", r)):
        if operand.rank != 3:
            raise b.error("rank-mismatch", f"`{name}` of {n.op} needs 3 axes, not {operand.type}")
    if clip is not None and not clip > 0:
        raise n.invalid(f"`clip` must be positive, not {clip}")
    count, hidden = len(reversals), b.sizes(r)[2] if hidden_size is None else hidden_size
    steps, batch, width = (b.sizes(x)[axis] for axis in (layout, 1 - layout, 2))
    _expect(n, "R", r, count, len(gates) * hidden, hidden)
    _expect(n, "W", w, count, len(gates) * hidden, width)
    _expect(n, "B", bias, count, 2 * len(gates) * hidden)
    _expect(n, "P", peepholes, count, 3 * hidden)
    _expect(n, "sequence_lens", lengths, batch)
    for name, state in (("initial_h", h), ("initial_c", c)):
        _expect(n, name, state, *((batch, count) if layout else (count, batch)), hidden)
    shared: dict[str, Any] = {
        "return_sequences": n.wants(0),
        "time_major": not layout,
        "clip": clip,
    }
    if lengths is not None:
        shared["lengths"] = lengths = n.cast(lengths, dt.INT64)
    if n.op == "GRU":
        shared["reset_after"] = bool(linear_before_reset)
    if input_forget:
        shared["coupled"] = "f=1-i"
    results = []
    chosen = _activations(n, activations, activation_alpha, activation_beta, count)
    for d, (reverse, options) in enumerate(zip(reversals, chosen, strict=True)):
        tensors = [w[d], r[d], *(() if bias is None else b.values(ops.split(bias[d], 2)))]
        for name, state in (("h", h), ("c", c)):
            if state is not None and not _is_zero(state):
                options[name] = n.reshape(state[:, d] if layout else state[d], (batch, hidden))
        if peepholes is not None:
            options["peephole"] = _reordered(n, peepholes[d], _PEEPHOLES)
        weights = [_reordered(n, tensor, gates) for tensor in tensors]
        layer = getattr(composites, n.op.lower())
        y, state = b.values(layer(x, *weights, reverse=reverse, **shared, **options))
        results.append([y, *(state if isinstance(state, tuple) else [state])])
    ys, *states = zip(*results, strict=True)
    if not (_is_zero(h) and _is_zero(c)) and (lengths is not None or not b.dim(steps).value):
        # onnxruntime gives a row with no steps a state of zeros, and not its initial one.
        started = ops.greater(steps, 0) if lengths is None else (lengths > 0)[:, None]
        states = [tuple(ops.where(started, part, 0) for part in state) for state in states]
    return [_joined(ys, 1 + layout), *(_joined(state, layout) for state in states)]


def _joined(directions: tuple[Any, ...], axis: int) -> Any:
    if len(directions) == 1:
        return ops.expand_dims(directions[0], axis)
    return ops.stack(directions, axis)
