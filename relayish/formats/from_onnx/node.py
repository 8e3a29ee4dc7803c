"""The table of converters, and what a converter knows of its node.

A converter takes the node, then its inputs by position and its attributes by name. An attribute
that its signature lacks is refused, so none is ignored. Where a later opset turned an attribute
into an input, one parameter takes either.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from relayish.diagnostics import Error
from relayish.formats.importing import Builder, Traced
from relayish.ir import dtypes as dt
from relayish.ir import types as ty
from relayish.ir.dims import UNKNOWN, product

if TYPE_CHECKING:
    from relayish.formats.from_onnx.graphs import Scope

Converter = TypeVar("Converter", bound=Callable[..., Any])
CONVERTERS: dict[str, Callable[..., Any]] = {}
CHOICES: dict[tuple[str, str], Sequence[Any]] = {}
"""For an operator and an attribute, the values that are supported."""
CONTRIBUTED: set[str] = set()
"""Those that are not ONNX's own, but onnxruntime's. They have no schema."""


class Narrowed(NamedTuple):
    """A converter's result, where no input has its dtype."""

    value: Any
    dtype: dt.Element | None


def converts(*operators: str, **choices: Sequence[Any]) -> Callable[[Converter], Converter]:
    def register(converter: Converter) -> Converter:
        for operator in operators:
            CONVERTERS[operator] = converter
            CHOICES.update({(operator, name): values for name, values in choices.items()})
        return converter

    return register


@dataclass(frozen=True)
class Node:
    b: Builder
    proto: Any
    opset: int
    scope: Scope
    inputs: Sequence[Any]
    attributes: dict[str, Any]

    @property
    def op(self) -> str:
        return str(self.proto.op_type)

    def wants(self, output: int) -> bool:
        """Whether anything reads this output."""
        names = self.proto.output
        return output < len(names) and self.scope.model.uses[names[output]] > 0

    def maker(self, position: int) -> Node | None:
        """The node of this graph that gives an input."""
        return self.scope.makers.get(self.proto.input[position])

    def narrow(self, position: int) -> dt.Element | None:
        """An input's dtype in the file, if the model holds it in a wider one."""
        names = self.proto.input
        return self.scope.narrow.get(names[position]) if position < len(names) else None

    def feeder(self) -> Node | None:
        """The node that gives the first input, if nothing else reads that."""
        return self.maker(0) if self.scope.model.uses[self.proto.input[0]] == 1 else None

    def invalid(self, message: str) -> Error:
        return self.b.error("bad-attribute", message)

    def axis(self, axis: int, rank: int) -> int:
        if not -rank <= axis < rank:
            message = f"there is no axis {axis} in a tensor of rank {rank}"
            raise self.b.error("rank-mismatch", message)
        return axis % rank

    def items(self, given: Traced | Sequence[int] | int) -> list[Any]:
        """An input or an attribute, as numbers and scalar int64 values."""
        if not isinstance(given, Traced):
            return [given] if isinstance(given, int) else list(given)
        return self.b.items(self.cast(given, dt.INT64))

    def item(self, given: Traced | int) -> Any:
        items = self.items(given)
        if len(items) != 1:
            raise self.b.error("shape-mismatch", f"one number is needed here, not {len(items)}")
        return items[0]

    def cast(self, x: Any, dtype: str) -> Traced:
        x = self.b.value(x)
        return x if x.element == dtype else self.b.value(x.astype(np.dtype(dtype)))

    def reshape(self, x: Any, sizes: Sequence[Any]) -> Traced:
        """Emits nothing where the shape is known to be that already."""
        x = self.b.value(x)
        wanted = tuple(map(self.b.dim, sizes))
        same = wanted == tuple(x.dims) and not any(size.unknown for size in wanted)
        if same:
            return x
        counts = product(x.dims), product(wanted)
        if -1 not in wanted and counts[0] != counts[1] and all(c.value is None for c in counts):
            # Inference refuses `N * M = 5 * N`, which some sizes do satisfy. The model checks it.
            x = self.b.widened(x, ty.tensor([UNKNOWN] * x.rank, x.element))
        return self.b.value(x.reshape(tuple(sizes)))

    def scalar(self, x: Traced) -> Traced:
        return self.reshape(x, ())


def are_fixed(items: Sequence[Any]) -> bool:
    return all(isinstance(item, int) for item in items)
