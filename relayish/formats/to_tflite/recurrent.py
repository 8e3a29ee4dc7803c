"""The fused recurrent operators: TFLite's LSTM and RNN, and Circle's GRU."""

from __future__ import annotations

from collections.abc import Sequence

from relayish.formats.exporting.calls import Call, title_of
from relayish.formats.exporting.graph import Made, Spec, Tensor
from relayish.formats.exporting.tensors import Tensors
from relayish.formats.exporting.values import Value
from relayish.formats.exporting.writer import Declined
from relayish.formats.flatbuffer import CIRCLE_GRU_OPERANDS, schema
from relayish.ir import dtypes as dt

VARIABLE = Made("variable", (), {})
"""The source of a tensor in which an operator keeps its state."""
_ACTIVATIONS = {
    "linear": "NONE", "relu": "RELU", "relu6": "RELU6", "tanh": "TANH",
    "clip": "RELU_N1_TO_1", ("clip", -1, 1): "RELU_N1_TO_1", ("clip", 0, 6): "RELU6",
}  # fmt: skip


def _activation(call: Call, operator: str) -> int:
    cell, gates = call["activation"], call["recurrent_activation"] or "sigmoid"
    if gates != "sigmoid":
        raise Declined(f"the gates of {operator} are always sigmoid, not {gates!r}")
    if (call["output_activation"] or cell) != cell:
        raise Declined(f"{operator} has one activation for both the candidate and the output")
    if cell not in _ACTIVATIONS:
        raise Declined(f"{operator} has no activation {cell!r}")
    return int(getattr(schema("ActivationFunctionType"), _ACTIVATIONS[cell]))


class _Sequence:
    """A layer's input, with a batch axis and in the order of processing; and the way back."""

    def __init__(self, g: Tensors, call: Call, time_major: bool) -> None:
        self.g, self.call, self.time = g, call, int(not time_major)
        self.batched = call["xs"].rank == 3
        self.given = int(self.batched and not call["time_major"])
        xs = g.move(call["xs"] if self.batched else g.expand(call["xs"], 1), self.given, self.time)
        self.xs = g.flip(xs, self.time) if call["reverse"] else xs
        self.end = (self.given, 0 if call["reverse"] else -1)
        self.batch = xs.shape[1 - self.time]
        if xs.shape[self.time] == 0:
            raise Declined("the sequence is empty")

    def results(self, ys: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's output and its last `h`, from the operator's output."""
        g, call = self.g, self.call
        last = g.take(ys, -1, self.time)
        ys = g.move(g.flip(ys, self.time) if call["reverse"] else ys, self.time, self.given)
        if not self.batched:
            ys, last = g.squeeze(ys, 1), g.squeeze(last, 0)
        return ys if call["return_sequences"] else last, last


def _stateful(g: Tensors, call: Call, operator: str) -> tuple[_Sequence, int]:
    """What the two operators that keep their own state ask of a layer."""
    hidden = call.check_layer(operator, "mask", "lengths", "clip")
    if call.state("h") or call.state("c"):
        raise Declined(f"{operator} cannot take an initial state")
    if call.name == "lstm" and call.is_read(1, 1):
        raise Declined(f"{operator} cannot give its final cell state")
    if len(g.bodies) > 1:
        raise Declined(f"inside a loop or a branch, {operator} would keep its state between uses")
    steps = _Sequence(g, call, call["time_major"] or call["xs"].rank == 2)
    if steps.batch is None:
        raise Declined(f"{operator} needs a fixed batch size; annotate it, or give example inputs")
    call.written = operator
    call.warnings.append(
        f"{operator} keeps its state between calls in LiteRT: call "
        "`interpreter.reset_all_variables()` before each new sequence"
    )
    return steps, hidden


def _variable(name: str, *shape: int | None) -> Tensor:
    return Tensor(dt.FLOAT32, shape, name=name, made=VARIABLE)


def _biases(g: Tensors, call: Call, order: str) -> list[Tensor]:
    pairs = zip(call.gates(g, "b_ih", order), call.gates(g, "b_hh", order), strict=True)
    return [g.each("add", a, b) for a, b in pairs]


def lstm(g: Tensors, call: Call) -> Value:
    operator = "UNIDIRECTIONAL_SEQUENCE_LSTM"
    activation = _activation(call, operator)
    if call["coupled"] == "f=1-i":
        raise Declined(f"{operator} derives the input gate from the forget gate, not the reverse")
    if call["activation"] == "linear":
        raise Declined(f"LiteRT computes {operator} wrongly with no activation")
    steps, hidden = _stateful(g, call, operator)

    def coupled(gates: Sequence[Tensor]) -> list[Tensor | None]:
        return [None if call["coupled"] else gates[0], *gates[1:]]

    def operands(name: str, order: str = "ifgo") -> Sequence[Tensor | None]:
        return [None] * len(order) if call[name] is None else coupled(call.gates(g, name, order))

    width = call["w_hh"].shape[1]
    inputs = [steps.xs, *operands("w_ih"), *operands("w_hh"), *operands("peephole", "ifo")]
    inputs += [*coupled(_biases(g, call, "ifgo")), call["w_hr"], call["w_hr"] and call["b_hr"]]
    inputs += [_variable("h", steps.batch, width), _variable("c", steps.batch, hidden)]
    ys = g.node(
        operator,
        [*inputs, *operands("gain")],
        Spec(dt.FLOAT32, (*steps.xs.shape[:2], width)),
        fusedActivationFunction=activation,
        cellClip=float(call["cell_clip"] or 0),
        projClip=float(call["projection_clip"] or 0),
        timeMajor=not steps.time,
    )
    output, last = steps.results(ys)
    return output, (last, ())  # Nothing reads the cell state.


def rnn(g: Tensors, call: Call) -> Value:
    operator = "UNIDIRECTIONAL_SEQUENCE_RNN"
    activation = _activation(call, operator)
    steps, hidden = _stateful(g, call, operator)
    inputs = [steps.xs, call["w_ih"], call["w_hh"], *_biases(g, call, "h")]
    ys = g.node(
        operator,
        [*inputs, _variable("h", steps.batch, hidden)],
        Spec(dt.FLOAT32, (*steps.xs.shape[:2], hidden)),
        fusedActivationFunction=activation,
        timeMajor=not steps.time,
    )
    return steps.results(ys)


def gru(g: Tensors, call: Call) -> Value:
    """Always time-major, and [1, batch, hidden] for the last step, as ONE's kernel expects."""
    operator = "Circle's GRU"
    hidden = call.check_layer(operator, "mask", "lengths", "clip")
    if not call["reset_after"]:
        raise Declined(f"{operator} applies the reset gate after the recurrent product, not before")
    activation = _activation(call, operator)
    if call["activation"] == "linear":
        raise Declined(f"{operator} takes no activation to mean tanh")
    steps = _Sequence(g, call, time_major=True)
    sequences = bool(call["return_sequences"] and call.is_read(0, last=steps.end))
    state, sizes = call.state("h"), [g.size(steps.xs, 1), hidden]
    given = {
        "xs": steps.xs,
        "h": g.broadcast_to(state, sizes) if state else g.zeros(sizes, dt.FLOAT32),
    }
    for name in ("w_ih", "b_ih", "w_hh", "b_hh"):
        given[name] = call[name] and g.concatenate(call.gates(g, name, "zrn"), 0)
    ys = g.node(
        "GRU",
        [given[name] for name in CIRCLE_GRU_OPERANDS],
        Spec(dt.FLOAT32, (steps.xs.shape[0] if sequences else 1, steps.batch, hidden)),
        fusedActivationFunction=activation,
        returnSequences=sequences,
        timeMajor=True,
    )
    beyond = {
        "gives only the last step, and not the sequence": sequences,
        f"computes one row, and not a batch of {steps.batch}": steps.batch not in (1, None),
        "needs every size fixed": None in steps.xs.shape,
        f"always uses tanh, and not {call['activation']!r}": call["activation"] != "tanh",
    }
    call.written = "GRU"
    if limits := [limit for limit, exceeded in beyond.items() if exceeded]:
        call.warnings.append(
            f"ONE's micro runtime supports less than the file says of {title_of(call.function)}: "
            f"its kernel {'; it '.join(limits)}"
        )
    return steps.results(ys)
