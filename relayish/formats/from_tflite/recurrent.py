"""The fused recurrent operators, as calls of the composites.

Unless it is part of the model's `state`, a variable tensor starts every call from its reset value.
 Within a call it holds what the last
operator left in it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from relayish import ops
from relayish.formats.from_tflite.graphs import Node, Rule
from relayish.formats.importing import Traced, notice
from relayish.ir import nodes as ir
from relayish.nn import composites

Direction = Callable[[Any, bool, Any], Any]
"""From the input, whether to run backward, and the first operand of any auxiliary weights."""


def _state(node: Node, position: int) -> Any:
    """None for zeros, so that the batch is the input's."""
    tensor = node.tensor(position)
    if tensor is None or (tensor.variable and tensor.stored is None and tensor not in node.values):
        return None
    state = node[position]
    return None if state.constant is not None and not state.constant.any() else state


def _run(node: Node, layer: Any, xs: Any, states: dict[str, int], **given: Any) -> Traced:
    first = {name: _state(node, position) for name, position in states.items()}
    for name, value in given.items():
        if name.startswith(("w_", "b_")) and value is not None:
            given[name] = node.builder.name(node.builder.value(value), name)
    ys, last = node.builder.values(layer(xs, **given, **first))
    finals = last if isinstance(last, tuple) else (last,)
    for position, final in zip(states.values(), finals, strict=True):
        if (tensor := node.tensor(position)) and tensor.variable and node.operator.kind != "GRU":
            node.values[tensor] = final
    return ys


def _gates(node: Node, first: int, count: int = 4, each: Callable[[Any], Any] | None = None) -> Any:
    """A tensor for each gate, joined. A coupled input gate has none, and gets unused zeros."""
    if node.tensor(first + 1) is None:
        return None
    parts = [node.get(first), *(node[first + i] for i in range(1, count))]
    parts[0] = ops.zeros_like(parts[1]) if parts[0] is None else parts[0]
    joined = node.builder.value(ops.concatenate([each(p) if each else p for p in parts]))
    stays = joined.constant is None or isinstance(joined.atom, ir.Weight)
    return joined if stays else node.builder.constant(joined.constant)


def _limit(node: Node, name: str) -> float | None:
    limit = node.option(name)
    if not limit >= 0:
        raise node.invalid(f"has a {name} of {limit}")
    return limit if 0 < limit < float("inf") else None


def _lstm(
    node: Node, xs: Any, first: int, states: int, auxiliary: int | None = None, **options: Any
) -> Traced:
    """The weights are the 17 operands from `first`, and h and c the two from `states`."""
    w_ih, w_hr = _gates(node, first), node.get(first + 15)
    if w_ih is None or node.tensor(first + 5) is None:
        raise node.invalid("lacks the weights of its forget gate")
    if node.activation == "linear":
        notice(
            f"{node.operator.place}, {node.operator.kind}, has no activation: it is loaded as a "
            "linear cell, which LiteRT's kernel does not compute"
        )
    if auxiliary is not None:
        w_ih = ops.concatenate([w_ih, _gates(node, auxiliary)], 1)
    size = node.builder.sizes(node[first + 1])[0]
    diagonal = (lambda v: ops.eye(size) * v) if node[first + 5].rank == 1 else None
    return _run(
        node, composites.lstm, xs, {"h": states, "c": states + 1},
        w_ih=w_ih, w_hh=_gates(node, first + 4, each=diagonal), b_ih=_gates(node, first + 11),
        peephole=_gates(node, first + 8, 3),
        w_hr=w_hr, b_hr=None if w_hr is None else node.get(first + 16),
        activation=node.activation, cell_clip=_limit(node, "cellClip"),
        projection_clip=None if w_hr is None else _limit(node, "projClip"),
        coupled="i=1-f" if node.tensor(first) is None else None, **options,
    )  # fmt: skip


def _sequence(node: Node, position: int = 0) -> Any:
    if node[position].rank != 3:
        raise node.invalid(f"needs an input of rank 3, not {node[position].type}")
    return node[position]


def _layout(node: Node) -> dict[str, bool]:
    return {"time_major": bool(node.option("timeMajor"))}


def _sequence_lstm(node: Node) -> Any:
    return _lstm(node, _sequence(node), 1, 18, gain=_gates(node, 20), **_layout(node))


def _step_lstm(node: Node) -> Any:
    if not node.option("kernelType"):
        return _lstm(node, node[0][None], 1, 18, gain=_gates(node, 20), return_sequences=False)
    # The "basic" kernel: one matrix, gates i, g, f, o, and its temporaries as further results.
    joined = ops.concatenate([node[0], node[1]], -1)
    gates = node.builder.value(ops.dense(joined, node[2], node[3]))
    i, g, f, o = node.builder.values(ops.split(gates, 4, -1))
    c = node.builder.value(ops.sigmoid(f) * node[4] + ops.sigmoid(i) * ops.tanh(g))
    return ops.sigmoid(o) * ops.tanh(c), c, joined, gates


def _rnn(node: Node, xs: Any, first: int, auxiliary: int | None = None, **options: Any) -> Traced:
    w_ih = node[first] if auxiliary is None else ops.concatenate([node[first], node[auxiliary]], 1)
    weights = {"w_ih": w_ih, "w_hh": node[first + 1], "b_ih": node.get(first + 2)}
    states = {"h": first + 3}
    return _run(node, composites.rnn, xs, states, activation=node.activation, **weights, **options)


def _both_ways(node: Node, one_way: Direction, extra: int, weights: Sequence[int]) -> Any:
    """An `extra` input with `weights` of its own feeds both directions; without, the backward."""
    inputs = [_sequence(node)] * 2
    weighted = node.tensor(extra) is not None and node.tensor(weights[1] - 1) is not None
    if weighted:
        inputs = [ops.concatenate([inputs[0], _sequence(node, extra)], -1)] * 2
    elif node.tensor(extra) is not None:
        inputs[1] = _sequence(node, extra)
    ys = [one_way(inputs[i], bool(i), weights[i] if weighted else None) for i in range(2)]
    return ops.concatenate(ys, -1) if node.option("mergeOutputs") else ys


def _bidirectional_lstm(node: Node) -> Any:
    def one_way(xs: Any, back: bool, auxiliary: int | None) -> Any:
        first, states = (18, 37) if back else (1, 35)
        return _lstm(node, xs, first, states, auxiliary, reverse=back, **_layout(node))

    return _both_ways(node, one_way, 39, (40, 44))


def _bidirectional_rnn(node: Node) -> Any:
    def one_way(xs: Any, back: bool, auxiliary: int | None) -> Any:
        return _rnn(node, xs, 5 if back else 1, auxiliary, reverse=back, **_layout(node))

    return _both_ways(node, one_way, 9, (10, 11))


def _gru(node: Node) -> Any:
    """Circle's. The operands mean what `flatbuffer.CIRCLE_GRU_OPERANDS` says, not their names."""
    xs, last = _sequence(node), len(node.operator.inputs) - 1
    if last not in (3, 5):
        raise node.invalid(f"has {last + 1} operands, and not 6")
    if last == 5:
        given = {"w_ih": node[1], "b_ih": node.get(2), "w_hh": node[3], "b_hh": node.get(4)}
    else:
        # The early form has no biases, and was written with its matrices either way round.
        swapped = node[1].dims[-1] != xs.dims[-1]
        given = {"w_ih": node[1 + swapped], "w_hh": node[2 - swapped]}
    for name, tensor in given.items():
        if tensor is not None:
            z, r, n = node.builder.values(ops.split(tensor, 3))
            given[name] = ops.concatenate([r, z, n])
    # ONE's own pass leaves `time_major` false on [steps, 1, input], as the state's batch shows.
    batch = state.sizes[0] if (state := node.tensor(last)) and len(state.sizes) == 2 else None
    by_state = xs.dims[1] == batch == 1 and xs.dims[0] != 1
    time_major, sequences = node.option("timeMajor") or by_state, node.option("returnSequences")
    ys = _run(
        node, composites.gru, xs, {"h": last}, **given,
        time_major=bool(time_major), return_sequences=bool(sequences),
        activation="tanh" if node.activation == "linear" else node.activation,
    )  # fmt: skip
    declared = node.operator.outputs[0].sizes
    if sequences or len(declared) != 3:
        return ys
    return ops.expand_dims(ys, 0 if declared[0] == 1 and (time_major or declared[1] != 1) else 1)


RULES: dict[str, Rule] = {
    "BIDIRECTIONAL_SEQUENCE_LSTM": _bidirectional_lstm,
    "BIDIRECTIONAL_SEQUENCE_RNN": _bidirectional_rnn,
    "GRU": _gru,
    "LSTM": _step_lstm,
    "RNN": lambda node: _rnn(node, node[0][None], 1, return_sequences=False),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _sequence_lstm,
    "UNIDIRECTIONAL_SEQUENCE_RNN": lambda node: _rnn(node, _sequence(node), 1, **_layout(node)),
}
