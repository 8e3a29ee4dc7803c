"""Emits operations through a target's rules. Constants fold, and equal operations are shared."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from relayish.diagnostics import NOWHERE, Error, Span, error
from relayish.formats.exporting.graph import Body, Made, Node, Spec, Tensor, next_serial
from relayish.ir.quantized import Quantized
from relayish.ops.folding import IN_A_FILE, fold
from relayish.ops.record import REGISTRY

_SMALL = 16
_EVALUATE: dict[str, Callable[..., Any]] = {
    "reshape": lambda x, sizes: x.reshape(sizes),
    "broadcast_to": lambda x, sizes: np.broadcast_to(x, sizes),
    "concatenate": np.concatenate,
    "split": lambda x, parts, axis: np.split(x, parts, axis),
    "slice": lambda x, cuts: x[tuple(slice(*cut) for cut in cuts)],
    "take": lambda x, at, axis, wraps: np.take(x, at, axis),
    "astype": lambda x, dtype: REGISTRY["astype"].evaluate(x, np.dtype(dtype)),
}
"""The operations whose operands or attributes differ from those of the operator of that name."""
_MOVES = ("reshape", "concatenate", "split", "slice", "take")


class Declined(Exception):
    """The target has no fused operator for this use of a composite. It says why."""


@dataclass
class Target:
    """What a format supplies.

    rules       for each operation `(writer, result's spec, *inputs, **attrs)`, giving its result
    composites  for each composite `(writer, call)`; it may raise `Declined`
    loop        the name of the format's loop
    counter     the dtype of sizes and of loop counters
    stacks      whether a loop can stack a row from each pass
    lacks       a dtype that it cannot compute in
    """

    name: str
    loop: str
    counter: str
    stacks: bool
    lacks: str = ""
    rules: dict[str, Callable[..., Any]] = field(default_factory=dict)
    composites: dict[str, Callable[..., Any]] = field(default_factory=dict)

    def rule(self, *names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        return _registering(self.rules, names)

    def composite(self, *names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        return _registering(self.composites, names)


def _registering(table: dict[str, Any], names: Sequence[str]) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        table.update(dict.fromkeys(names, function))
        return function

    return register


class Writer:
    def __init__(self, target: Target) -> None:
        self.target, self.main = target, Body()
        self.span: Span = NOWHERE
        self.bodies = [self.main]
        self._constants: dict[Hashable, Tensor] = {}

    def refuse(self, what: str, hint: str | None = None) -> Error:
        message = f"{self.target.name} cannot express {what}"
        return error(
            "cannot-export", message, self.span, hint=hint or "a .rly file holds any model"
        )

    @contextlib.contextmanager
    def inside(self, body: Body) -> Iterator[Body]:
        self.bodies.append(body)
        try:
            yield body
        finally:
            self.bodies.pop()

    def splice(self, body: Body) -> None:
        """Make the nodes of a body that takes no inputs part of the current one."""
        self.bodies[-1].nodes += body.nodes
        self.bodies[-1].seen.update(body.seen)

    def constant(self, value: Any, dtype: str | None = None, name: str = "") -> Tensor:
        if isinstance(value, Quantized):
            return Tensor(value.dtype.name, value.shape, value.widened(), name, stored=value)
        array = np.asarray(value, dtype)
        fresh = Tensor(array.dtype.name, array.shape, array, name)
        if array.size > _SMALL:
            return fresh
        return self._constants.setdefault((fresh.spec, array.tobytes()), fresh)

    def nodes(
        self, op: str, inputs: Sequence[Tensor | None], results: Sequence[Spec], **attrs: Any
    ) -> list[Tensor]:
        """Add one of the target's own nodes."""
        if self.target.lacks in {x.dtype for x in inputs if x} | {x.dtype for x in results}:
            raise self.refuse(f"arithmetic in {self.target.lacks}", "cast it to float32")
        outputs = [Tensor(*spec) for spec in results]
        self.bodies[-1].nodes.append(Node(op, list(inputs), outputs, attrs))
        return list(outputs)

    def node(self, op: str, inputs: Sequence[Tensor | None], result: Spec, **attrs: Any) -> Tensor:
        return self.nodes(op, inputs, [result], **attrs)[0]

    def apply(self, op: str, result: Spec, *inputs: Tensor, **attrs: Any) -> Any:
        """Carry out an operation. One that gives several tensors gives a list, all of `result`."""
        if op not in self.target.rules:
            raise self.refuse(f"the operator `{op}`")
        key = (op, inputs, *attrs.values())
        for body in self.bodies:
            if key in body.seen:
                return body.seen[key]
        if (made := self._folded(op, result, inputs, attrs)) is None:
            mark = next_serial()
            made = self.target.rules[op](self, result, *inputs, **attrs)
            if isinstance(made, Tensor) and made.serial > mark and made.value is None:
                made.made, made.shape = Made(op, inputs, attrs), sharpest(made.shape, result.shape)
            for part in made if isinstance(made, list) else ():
                part.made = Made(op, inputs, attrs)
        self.bodies[-1].seen[key] = made
        return made

    def _folded(
        self, op: str, result: Spec, inputs: Sequence[Tensor], attrs: Mapping[str, Any]
    ) -> Any:
        if (op not in _EVALUATE and op not in REGISTRY) or _holds_tensor(tuple(attrs.values())):
            return None
        count = math.prod(n or 1 for n in result.shape)
        given: list[Any] = [x.stored or x.value for x in inputs]
        if op == "concatenate" and all(x is not None for x in given):
            given = [tuple(given)]
        value = fold(_EVALUATE.get(op, op), given, attrs, count, IN_A_FILE, moves=op in _MOVES)
        if value is None:
            return None
        name = next((x.name for x in inputs if x.name), "")
        if isinstance(value, list):
            return [self.constant(part, result.dtype, name) for part in value]
        return self.constant(value, result.dtype, name)

    def check(self, holds: Tensor, message: str) -> None:
        """Neither format has assertions, so a failed check reads past the end of a tensor."""
        if holds.value is not None and holds.value:
            return
        self.target.rules["check"](self, holds)
        self.bodies[-1].nodes[-1].check = message or "a check failed"


def _holds_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) or (
        isinstance(value, tuple) and any(map(_holds_tensor, value))
    )


def sharpest(*shapes: Sequence[int | None]) -> tuple[int | None, ...]:
    """One shape, from several descriptions of it."""
    columns = zip(*shapes, strict=True)
    return tuple(next((n for n in sizes if n is not None), None) for sizes in columns)
