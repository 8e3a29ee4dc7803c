"""The recurrent composites as LSTM, GRU and RNN nodes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from relayish.formats.exporting.calls import Call
from relayish.formats.exporting.graph import Body, Node, Spec, Tensor, captured, prune
from relayish.formats.exporting.tensors import Tensors, with_size
from relayish.formats.exporting.values import Value
from relayish.formats.exporting.writer import Declined
from relayish.ir import dtypes as dt
from relayish.ir.quantized import joined
from relayish.nn.activations import ACTIVATIONS

_GATES = {"lstm": "iofg", "gru": "zrn", "rnn": "h"}
_DEFAULTS = {"lstm": ["Sigmoid", "Tanh", "Tanh"], "gru": ["Sigmoid", "Tanh"], "rnn": ["Tanh"]}
_ACTIVATIONS = {
    "tanh": "Tanh", "sigmoid": "Sigmoid", "relu": "Relu", "affine": "Affine", "elu": "Elu",
    "hard_sigmoid": "HardSigmoid", "leaky_relu": "LeakyRelu", "scaled_tanh": "ScaledTanh",
    "softplus": "Softplus", "softsign": "Softsign", "thresholded_relu": "ThresholdedRelu",
}  # fmt: skip
_PER_DIRECTION = ("activations", "activation_alpha", "activation_beta")


def _activations(call: Call, op: str) -> dict[str, Any]:
    cell = call["activation"]
    given = [call["recurrent_activation"], cell, call["output_activation"] or cell]
    names, alphas, betas = list[str](), list[float](), list[float]()
    for activation in [cell] if call.name == "rnn" else given[: len(_DEFAULTS[call.name])]:
        name, *numbers = (activation,) if isinstance(activation, str) else activation
        name = "affine" if name == "linear" else name
        if name not in _ACTIVATIONS:
            raise Declined(f"{op} has no activation `{name}`")
        # The defaults are written out, since ONNX's differ.
        takes = list(inspect.signature(ACTIVATIONS[name]).parameters.values())[1:]
        numbers += [parameter.default for parameter in takes[len(numbers) :]]
        names.append(_ACTIVATIONS[name])
        alphas += map(float, numbers[:1])
        betas += map(float, numbers[1:])
    if names == _DEFAULTS[call.name]:
        return {}
    return {key: xs for key, xs in zip(_PER_DIRECTION, (names, alphas, betas), strict=True) if xs}


def _attributes(call: Call, op: str, hidden: int) -> dict[str, Any]:
    attrs: dict[str, Any] = {
        "hidden_size": hidden,
        "direction": "reverse" if call["reverse"] else "forward",
    }
    if call["clip"] is not None:
        attrs["clip"] = float(call["clip"])
    if call["coupled"] == "i=1-f":
        raise Declined(f"{op} derives the forget gate from the input gate, and not the reverse")
    if call["coupled"]:
        attrs["input_forget"] = 1
    if call["reset_after"]:
        attrs["linear_before_reset"] = 1
    return attrs | _activations(call, op)


def _layer(g: Tensors, call: Call) -> Value:
    op = call.written = call.name.upper()
    hidden = call.check_layer(f"ONNX's {op}", "mask", "w_hr", "gain", "cell_clip")
    attrs, lengths = _attributes(call, f"ONNX's {op}", hidden), call["lengths"]
    if lengths is not None and call["fill"] != "zero" and call["return_sequences"]:
        raise Declined(f"ONNX's {op} fills padding with zeros")
    batched, names = call["xs"].rank == 3, "hc" if call.name == "lstm" else "h"
    # onnxruntime refuses `layout=1`, so time always goes first.
    xs = call["xs"] if call["time_major"] else g.move(call["xs"], -2, 0)
    xs = xs if batched else g.expand(xs, 1)
    steps, batch, _ = xs.shape

    def per_row(x: Tensor, *width: int) -> Tensor:
        x = g.raised(x, 1 + len(width))
        return g.broadcast_to(x, [g.size(xs, 1), *width]) if x.shape[0] == 1 != batch else x

    def weight(*parts: str, order: str = _GATES[call.name]) -> Tensor | None:
        if all(call[name] is None for name in parts):
            return None
        return g.expand(g.concatenate([x for n in parts for x in call.gates(g, n, order)], 0), 0)

    lengths = lengths and per_row(lengths)
    first = [state and per_row(state, hidden) for state in map(call.state, names)]
    inputs = [xs, weight("w_ih"), weight("w_hh"), weight("b_ih", "b_hh")]
    inputs += [lengths and g.cast(lengths, dt.INT32), *(x and g.expand(x, 0) for x in first)]
    inputs.append(weight("peephole", order="iof"))
    state = Spec(xs.dtype, (1, batch, hidden))
    results = [Spec(xs.dtype, (steps, *state.shape)), *[state] * len(names)]
    ys, *lasts = g.nodes(op, inputs, results, **attrs)
    ys, lasts = g.squeeze(ys, 1), [g.squeeze(last, 0) for last in lasts]
    if lengths is not None:
        # A row of length 0 keeps its initial state, where onnxruntime gives zeros.
        ran = g.expand(g.each("greater", lengths, 0), 1)
        lasts = [
            g.each("where", ran, x, old) if old else x for x, old in zip(lasts, first, strict=True)
        ]
    if not batched:
        ys, lasts = g.squeeze(ys, 1), [g.squeeze(last, 0) for last in lasts]
    ys = ys if call["time_major"] else g.move(ys, 0, -2)
    return ys if call["return_sequences"] else lasts[0], tuple(lasts) if lasts[1:] else lasts[0]


RULES: dict[str, Callable[..., Any]] = dict.fromkeys(_GATES, _layer)


def pair_directions(g: Tensors, body: Body) -> None:
    """Make one bidirectional node of two that run opposite ways over the same input."""
    for node in list(body.nodes):
        for inner in node.bodies:
            pair_directions(g, inner)
        if node.attrs.get("direction") == "forward":
            other = next((n for n in body.nodes if _is_mirror(node, n, body)), None)
            if other is not None:
                _merge(g, body, node, other)
    if body is g.main:
        prune(body)


def _is_mirror(ahead: Node, back: Node, body: Body) -> bool:
    if back.op != ahead.op or back.attrs != ahead.attrs | {"direction": "reverse"}:
        return False
    pairs = list(zip(ahead.inputs, back.inputs, strict=True))
    shared = all(pairs[k][0] is pairs[k][1] for k in (0, 4))
    alike = all((a and a.spec) == (b and b.spec) for a, b in pairs)
    return shared and alike and _meeting_place(body, ahead, back) is not None


def _meeting_place(body: Body, *pair: Node) -> tuple[list[Node], list[Node]] | None:
    """The nodes that go before both and after both, unless one of the two feeds the other."""
    later, before, after = {x for node in pair for x in node.outputs}, [], []
    end = max(map(body.nodes.index, pair))
    for node in body.nodes[: end + 1]:
        waits = not later.isdisjoint([*node.inputs, *captured(*node.bodies)])
        if node in pair:
            if waits:
                return None
        elif waits:
            later.update(node.outputs)
            after.append(node)
        else:
            before.append(node)
    return before, after + body.nodes[end + 1 :]


def _merge(g: Tensors, body: Body, ahead: Node, back: Node) -> None:
    place = _meeting_place(body, ahead, back)
    assert place is not None
    attrs = ahead.attrs | {"direction": "bidirectional"}
    attrs |= {key: attrs[key] * 2 for key in _PER_DIRECTION if key in attrs}
    axes: Sequence[int] = [1, 0, 0][: len(ahead.outputs)]
    with g.inside(Body()) as middle:
        inputs = [
            a if k in (0, 4) or a is None or b is None else _joined(g, a, b)
            for k, (a, b) in enumerate(zip(ahead.inputs, back.inputs, strict=True))
        ]
        specs = [
            Spec(x.dtype, with_size(x.shape, axis, 2))
            for x, axis in zip(ahead.outputs, axes, strict=True)
        ]
        results = g.nodes(ahead.op, inputs, specs, **attrs)
        for whole, axis, *halves in zip(results, axes, ahead.outputs, back.outputs, strict=True):
            middle.nodes.append(Node("Split", [whole, g.vector([1, 1])], halves, {"axis": axis}))
    body.nodes = [*place[0], *middle.nodes, *place[1]]


def _joined(g: Tensors, a: Tensor, b: Tensor) -> Tensor:
    if a.value is not None and b.value is not None:
        return g.constant(joined([a.stored or a.value, b.stored or b.value], 0), name=a.name)
    return g.node("Concat", [a, b], Spec(a.dtype, with_size(a.shape, 0, 2)), axis=0)
