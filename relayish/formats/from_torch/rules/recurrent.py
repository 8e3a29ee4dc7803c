"""Recurrent layers as the `nn` composites, their cells, and packed sequences.

A packed sequence is built as torch defines it. Beside it the rules keep the padded tensor and the
lengths, which the composites take, so where a model only packs, runs and unpacks it is dead code.
"""

from __future__ import annotations

from typing import Any

from relayish import ops
from relayish.formats.from_torch.rules.call import Call, rule
from relayish.formats.from_torch.rules.creation import ZEROS
from relayish.formats.from_torch.rules.indexing import true_positions
from relayish.formats.importing import Traced
from relayish.nn import composites
from relayish.ops.nested import where_rows
from relayish.ops.padding import pad_axis

_PADDED, _LENGTHS = "padded", "lengths"


def _options(c: Call) -> dict[str, Any]:
    return {"activation": "relu"} if "relu" in c.name.base else {}


@rule("lstm gru rnn_tanh rnn_relu")
def _layers(c: Call, x: Traced, *rest: Any) -> Any:
    lengths = None
    if isinstance(rest[2], tuple | list):
        batch_sizes, hx, params, has_biases, layers, _, _, bidirectional = rest
        batch_first, (x, lengths) = False, _unpacked(c, x, batch_sizes)
    else:
        hx, params, has_biases, layers, _, _, bidirectional, batch_first = rest
    kind, directions = c.name.base.partition("_")[0], 1 + bool(bidirectional)
    states = dict(zip("hc", hx if kind == "lstm" else [hx], strict=False))
    names = ["w_ih", "w_hh", *(["b_ih", "b_hh"] if has_biases else []), "w_hr"]
    each, finals = len(params) // (layers * directions), []
    given = {name: _rows(c, state, layers * directions) for name, state in states.items()}
    for layer in range(layers):
        halves = []
        for row in range(layer * directions, (layer + 1) * directions):
            tensors = dict(zip(names, params[row * each : (row + 1) * each], strict=False))
            tensors |= {name: rows[row] for name, rows in given.items() if rows}
            ys, state = c.b.values(
                getattr(composites, kind)(
                    x, **tensors, lengths=lengths, time_major=not batch_first,
                    reverse=bool(row % directions), **_options(c),
                )
            )  # fmt: skip
            halves.append(ys)
            finals.append(state if kind == "lstm" else (state,))
        x = c.b.value(ops.concatenate(halves, -1)) if bidirectional else halves[0]
    stacked = [ops.stack(rows) for rows in zip(*finals, strict=True)]
    return x if lengths is None else _packed(c, x, lengths), *stacked


def _rows(c: Call, state: Traced, count: int) -> list[Any]:
    """The state of each layer and direction, or none if they all start at zero."""
    if c.facts.get((ZEROS, state.atom)) or (
        state.constant is not None and not state.constant.any()
    ):
        return []
    if count == 1:
        return [ops.squeeze(state, 0)]
    checked = c.b.value(ops.broadcast_to(state, [count, *c.b.sizes(state)[1:]]))
    return [checked[row] for row in range(count)]


@rule("lstm_cell")
def _lstm_cell(
    c: Call, x: Traced, hx: Any, w_ih: Traced, w_hh: Traced, b_ih: Any = None, b_hh: Any = None
) -> Any:
    return c.b.values(composites.lstm_step(x, *hx, w_ih, w_hh, b_ih, b_hh))


@rule("gru_cell rnn_tanh_cell rnn_relu_cell")
def _cell(
    c: Call, x: Traced, hx: Traced, w_ih: Traced, w_hh: Traced, b_ih: Any = None, b_hh: Any = None
) -> Any:
    step = composites.gru_step if c.name.base == "gru_cell" else composites.rnn_step
    return step(x, hx, w_ih, w_hh, b_ih, b_hh, **_options(c))


def _live(steps: Any, lengths: Any) -> Any:
    return ops.arange(steps)[:, None] < lengths


def _packed(c: Call, padded: Traced, lengths: Traced) -> Traced:
    """The real steps of [steps, batch, ...], in the order of time."""
    steps, batch, *rest = c.b.sizes(padded)
    rows = ops.reshape(padded, [steps * batch, *rest])
    data = c.b.value(ops.take(rows, true_positions(c, _live(steps, lengths)), 0))
    c.facts[_PADDED, data.atom] = padded
    return data


def _unpacked(c: Call, data: Traced, batch_sizes: Traced) -> tuple[Traced, Traced]:
    """The time-major tensor and the lengths. What lies at a padded step is not defined."""
    lengths = c.facts.get((_LENGTHS, batch_sizes.atom))
    if lengths is None:
        lengths = c.b.value(ops.sum(ops.arange(batch_sizes[0]) < batch_sizes[:, None], 0))
    if (_PADDED, data.atom) in c.facts:
        return c.facts[_PADDED, data.atom], lengths
    live = c.b.value(_live(ops.max(lengths), lengths))
    rows = ops.reshape(ops.maximum(ops.cumsum(live) - 1, 0), c.b.sizes(live))
    return c.b.value(ops.take(data, rows, 0)), lengths


@rule("_pack_padded_sequence")
def _pack(c: Call, x: Traced, lengths: Traced, batch_first: bool) -> Any:
    padded = c.b.value(ops.swapaxes(x, 0, 1)) if batch_first else x
    lengths = c.b.value(ops.reshape(lengths, [c.size(padded, 1)]))
    batch_sizes = c.b.value(ops.sum(_live(ops.max(lengths), lengths), 1))
    c.facts[_LENGTHS, batch_sizes.atom] = lengths
    return _packed(c, padded, lengths), batch_sizes


@rule("_pad_packed_sequence")
def _pad(
    c: Call, data: Traced, batch_sizes: Traced, batch_first: bool, padding_value: Any,
    total_length: Any,
) -> Any:  # fmt: skip
    padded, lengths = _unpacked(c, data, batch_sizes)
    sizes, total, fill = c.b.sizes(padded), c.number(total_length), c.cast(padding_value)
    steps = sizes[0]
    padded = where_rows(_live(steps, lengths), padded, ops.broadcast_to(fill, sizes))
    if (wanted := c.b.dim(total)).unknown or wanted != c.b.dim(steps):
        c.b.check(ops.max(lengths) <= total, "`total_length` is less than the longest sequence")
        longer = pad_axis(padded, list(sizes), 0, 0, ops.maximum(total - steps, 0), fill)
        padded = ops.reshape(longer[:total], [total, *sizes[1:]])
    return ops.swapaxes(padded, 0, 1) if batch_first else padded, lengths
