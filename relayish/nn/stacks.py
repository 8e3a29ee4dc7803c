"""`torch.nn.LSTM`, `GRU` and `RNN`: their options, their state dicts and their stacked states."""

from __future__ import annotations

import functools
from typing import Any

from relayish import ops
from relayish.diagnostics import error
from relayish.dsl.statics import at_read_time
from relayish.ir import graph
from relayish.ir.data import Record
from relayish.nn import cells, combinators
from relayish.nn.definitions import Wiring
from relayish.nn.options import check
from relayish.ops.nested import with_fields


def _stack(
    name: str,
    layer: Any,
    sizes: tuple[Any, ...],
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    merge: str = "concatenate",
    batch_first: bool = False,
    bias: bool = True,
    return_sequences: bool = True,
    fill: str = "zero",
    **options: Any,
) -> Any:
    known = layer.parameters.keyword_only - {"time_major", "reverse"}
    if sizes or not options.keys() <= known:
        what = "sizes" if sizes else f"`{min(options.keys() - known)}`"
        own = {*_stack.__kwdefaults__, *known}  # type: ignore[misc]
        hint = f"sizes come from the weights; the options are {', '.join(sorted(own))}"
        raise error("arity", f"`{name}` takes no {what}", graph.here(), hint=hint)
    shared = {"return_sequences": return_sequences, "fill": fill}
    layout = {"bidirectional": bidirectional, "batch_first": batch_first, "bias": bias}
    check(name, {"num_layers": num_layers, "merge": merge, **layout, **shared, **options})
    one = functools.partial(layer, **options)
    level = combinators.bidirectional(one, merge) if bidirectional else one
    whole = combinators.stacked(*[level] * num_layers)
    names = [*cells.MATRICES, *(cells.BIASES if bias else ())]
    names += ["weight_hr"] if options.get("projection") else []
    names += ["peephole"] if options.get("peepholes") else []
    directions = ("", "_reverse") if bidirectional else ("",)
    suffixes = [f"_l{k}{direction}" for k in range(num_layers) for direction in directions]
    has_cell = layer is cells.lstm

    def by_level(items: list[Any], pair: Any) -> tuple[Any, ...]:
        return tuple(map(pair, items[::2], items[1::2])) if bidirectional else tuple(items)

    def rows(state: Any) -> list[Any]:
        return [ops.squeeze(row, 0) for row in ops.split(state, len(suffixes))]

    def body(xs: Any, w: Any, state: Any = None, lengths: Any = None, mask: Any = None) -> Any:
        hint = "check `num_layers`, `bidirectional`, `bias` and `projection`"
        w = with_fields(w, [n + suffix for suffix in suffixes for n in names], (), hint)
        records = [Record(**{n: w[n + suffix] for n in names}) for suffix in suffixes]
        weights = by_level(records, lambda a, b: Record(forward=a, backward=b))
        if state is not None:
            parts = (
                list(zip(*map(rows, cells.fields(state, 2)), strict=True))
                if has_cell
                else rows(state)
            )
            state = by_level(parts, lambda a, b: (a, b))
        result = whole(xs, weights, state, lengths, mask, time_major=not batch_first, **shared)
        finals = [result[1][k] for k in range(num_layers)]
        if bidirectional:
            finals = [pair[direction] for pair in finals for direction in range(2)]
        if has_cell:
            return result[0], tuple(ops.stack([final[i] for final in finals]) for i in range(2))
        return result[0], ops.stack(finals)

    return Wiring(body, name)


@at_read_time
def LSTM(*sizes: Any, **options: Any) -> Any:
    """`torch.nn.LSTM`, as a function `(xs, w, state=None, lengths=None, mask=None)`.

    `w` is its state dict, and the result `(ys, (h, c))`. The options are `num_layers`,
    `bidirectional`, `merge`, `batch_first`, `bias`, and those of `nn.lstm`. Sizes come from `w`.
    """
    return _stack("LSTM", cells.lstm, sizes, **options)


@at_read_time
def GRU(*sizes: Any, **options: Any) -> Any:
    """`torch.nn.GRU`, made as `nn.LSTM` is, with the options of `nn.gru`. It gives `(ys, h)`."""
    return _stack("GRU", cells.gru, sizes, **options)


@at_read_time
def RNN(*sizes: Any, **options: Any) -> Any:
    """`torch.nn.RNN`, made as `nn.LSTM` is, with the options of `nn.rnn`. It gives `(ys, h)`."""
    return _stack("RNN", cells.rnn, sizes, **options)
