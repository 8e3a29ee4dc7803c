"""LSTM, GRU and RNN with their weights as one record: a single step, and a single layer."""

from __future__ import annotations

from typing import Any

from relayish import ops
from relayish.diagnostics import error
from relayish.ir import graph
from relayish.ir import nodes as ir
from relayish.nn import composites
from relayish.nn.definitions import wiring
from relayish.ops.nested import field_or, with_fields

MATRICES, BIASES = ("weight_ih", "weight_hh"), ("bias_ih", "bias_hh")


def _tensors(w: Any, projection: bool = False, peepholes: bool = False) -> dict[str, Any]:
    """A record's fields as a composite's arguments. A bias that is left out is zero."""
    extra = {"w_hr": "weight_hr"} if projection else {}
    extra |= {"peephole": "peephole"} if peepholes else {}
    hint = "see `projection` and `peepholes`; names that end in _l0 are for nn.LSTM() and the like"
    w = with_fields(w, (*MATRICES, *extra.values()), BIASES, hint)
    zeros = ops.zeros(w["weight_ih"].shape[0], w["weight_ih"].dtype)
    return {
        "w_ih": w["weight_ih"],
        "w_hh": w["weight_hh"],
        "b_ih": field_or(w, "bias_ih", zeros),
        "b_hh": field_or(w, "bias_hh", zeros),
        **{argument: w[field] for argument, field in extra.items()},
    }


def _lstm_tensors(w: Any, projection: bool, peepholes: bool, options: Any) -> dict[str, Any]:
    if options["projection_clip"] is not None and not projection:
        raise error("bad-attribute", "`projection_clip` needs projection=True")
    return _tensors(w, projection, peepholes)


def fields(value: Any, count: int) -> list[Any]:
    """The fields of a tuple that must have exactly `count`."""

    def make(lowering: Any, node: graph.Node) -> ir.Atom:
        targets = tuple(ir.Var("", None, node.span) for _ in range(count))
        whole = lowering.atom(value, node.span)
        lowering.lets.append(ir.Let(targets, ir.Unpack((whole,)), node.span))
        packed: ir.Atom = lowering.bind(ir.Pack(targets), node.span)
        return packed

    checked = graph.Node(make, (value,))
    return [checked[i] for i in range(count)]


@wiring(composites.lstm_step)
def lstm_cell(
    x: Any, state: Any, w: Any, *, projection: bool = False, peepholes: bool = False, **options: Any
) -> Any:
    """One step of an LSTM, as `torch.nn.LSTMCell`: from `(h, c)` to the next `(h, c)`."""
    tensors = _lstm_tensors(w, projection, peepholes, options)
    return composites.lstm_step(x, *fields(state, 2), **tensors, **options)


@wiring(composites.gru_step)
def gru_cell(x: Any, state: Any, w: Any, **options: Any) -> Any:
    """One step of a GRU, as `torch.nn.GRUCell`: from `h` to the next `h`."""
    return composites.gru_step(x, state, **_tensors(w), **options)


@wiring(composites.rnn_step)
def rnn_cell(x: Any, state: Any, w: Any, **options: Any) -> Any:
    """One step of an RNN, as `torch.nn.RNNCell`: from `h` to the next `h`."""
    return composites.rnn_step(x, state, **_tensors(w), **options)


@wiring(composites.lstm)
def lstm(
    xs: Any, w: Any, state: Any = None, lengths: Any = None, mask: Any = None, *,
    projection: bool = False, peepholes: bool = False, **options: Any,
) -> Any:  # fmt: skip
    """One LSTM layer in one direction, on [steps, batch, input]. Gives `(ys, (h, c))`.

    `w` has `weight_ih` [4H, I], `weight_hh` [4H, H], and perhaps `bias_ih` and `bias_hh` [4H]. With
    `projection` it also has `weight_hr` [P, H], and with `peepholes` `peephole` [3H].
    """
    h, c = (None, None) if state is None else fields(state, 2)
    tensors = _lstm_tensors(w, projection, peepholes, options)
    return composites.lstm(xs, h=h, c=c, lengths=lengths, mask=mask, **tensors, **options)


@wiring(composites.gru)
def gru(
    xs: Any, w: Any, state: Any = None, lengths: Any = None, mask: Any = None, **options: Any
) -> Any:
    """One GRU layer in one direction, on [steps, batch, input]. Gives `(ys, h)`.

    `w` has `weight_ih` [3H, I], `weight_hh` [3H, H], and perhaps `bias_ih` and `bias_hh` [3H].
    """
    return composites.gru(xs, h=state, lengths=lengths, mask=mask, **_tensors(w), **options)


@wiring(composites.rnn)
def rnn(
    xs: Any, w: Any, state: Any = None, lengths: Any = None, mask: Any = None, **options: Any
) -> Any:
    """One RNN layer in one direction, on [steps, batch, input]. Gives `(ys, h)`.

    `w` has `weight_ih` [H, I], `weight_hh` [H, H], and perhaps `bias_ih` and `bias_hh` [H].
    """
    return composites.rnn(xs, h=state, lengths=lengths, mask=mask, **_tensors(w), **options)
