"""A call of a composite, as a target's rule sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from relayish.formats.exporting.graph import Spec, Tensor
from relayish.formats.exporting.operators import spec_of
from relayish.formats.exporting.tensors import Tensors, is_zero
from relayish.formats.exporting.values import Value
from relayish.formats.exporting.writer import Declined
from relayish.ir import dtypes as dt
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ops.windows import Slide, each_axis, slides

RECURRENT = {"lstm": "ifgo", "gru": "rzn", "rnn": "h"}
"""Each layer's gates, in the order of its weights."""
_FEATURES = {
    "mask": "a mask", "lengths": "lengths", "w_hr": "a projection", "gain": "layer norm",
    "cell_clip": "a clipped cell", "clip": "clipped gates", "peephole": "peepholes",
}  # fmt: skip


@dataclass
class Call:
    """`call[name]` is a tensor or an option; one that was left out is None.

    `is_read(*path)` says whether a field of the result is used; with `last=(axis, position)`,
    for more than that one row. A rule for a recurrent layer sets
    `written` to the name of its operator, and may add `warnings`.
    """

    function: ir.Function
    given: Mapping[str, Any]
    args: Sequence[Value]
    type: ty.Type
    is_read: Callable[..., bool]
    written: str = ""
    warnings: list[str] = field(default_factory=list)

    @staticmethod
    def of(
        function: ir.Function, args: Sequence[Value], let: ir.Let, is_read: Callable[..., bool]
    ) -> Call:
        given = {
            **function.attrs,
            **{p.name: x for p, x in zip(function.params, args, strict=True)},
        }
        return Call(function, given, args, ir.type_of(let.targets[0]), is_read)

    def __getitem__(self, name: str) -> Any:
        return self.given.get(name)

    @property
    def name(self) -> str:
        return str(self["composite"])

    @property
    def result(self) -> Spec:
        return spec_of(self.type)

    def check_layer(self, operator: str, *lacking: str) -> int:
        """Decline what `operator` cannot do, and give the hidden size."""
        for name in lacking:
            if self[name] is not None:
                raise Declined(f"{operator} cannot take {_FEATURES[name]}")
        xs, rows = self["xs"], self["w_ih"].shape[0]
        if xs.dtype != dt.FLOAT32:
            raise Declined(f"{operator} runs only in float32")
        if xs.rank > 3:
            raise Declined(f"{operator} takes one batch axis")
        if rows is None:
            raise Declined(f"{operator} needs a fixed hidden size")
        return int(rows) // len(RECURRENT[self.name])

    def state(self, name: str) -> Tensor | None:
        """An initial state, unless it is all zeros."""
        given: Tensor | None = self[name]
        return None if given is None or is_zero(given) else given

    def gates(self, g: Tensors, name: str, order: str) -> list[Tensor]:
        """The blocks of a weight or a bias, in this order. A bias that is left out is zeros."""
        own = "ifo" if name == "peephole" else RECURRENT[self.name]
        whole = self[name] or g.zeros(self["w_ih"].shape[:1], dt.FLOAT32)
        parts = g.split(whole, len(own), 0)
        return [parts[own.index(gate)] for gate in order]

    def slides(self) -> list[Slide]:
        """The geometry of a convolution or a pool, in numbers."""
        x = self.args[0]
        size = self["kernel_size"]
        taps = self.args[1].shape[2:] if size is None else each_axis(size, x.rank - 2)
        if x.dtype != dt.FLOAT32 or None in taps:
            raise Declined
        return slides(x.shape[2:], taps, self.given)


def title_of(layer: ir.Function) -> str:
    """A recurrent composite for people, as `LSTM(256 -> 64)`."""
    widths = (ir.tensor_of(p).shape[1] for p in layer.params if p.name in ("w_ih", "w_hh"))
    sizes = " -> ".join(str(size.value or "?") for size in widths)
    return f"{layer.attrs['composite'].upper()}({sizes}{', backward' * layer.attrs['reverse']})"


def fixed_edges(move: Slide) -> tuple[int, int] | None:
    """The padding of an axis, unless it depends on a size that is open."""
    if move.size is None and move.stride > 1 and move.padding in ("same", "same_lower"):
        return None
    return move.shared_out(move.span - 1) if move.size is None else move.edges
