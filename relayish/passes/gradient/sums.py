"""The cotangents that are known at one point of the backward code. One that is absent is zero.

A value from outside a loop or a recursion is *shared*: each step only adds to its cotangent, so the
sum is carried from step to step. A share that is an `Outer` or `Rows` is then just listed, and when
the sum is read, the whole list becomes one matrix product or one scatter-add.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from relayish import ops
from relayish.ir import graph
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.dims import UNKNOWN
from relayish.ir.lists import list_of
from relayish.passes.code import Code
from relayish.passes.gradient.activity import Activity
from relayish.passes.gradient.cotangents import Cotangents
from relayish.passes.gradient.residuals import Forward
from relayish.passes.gradient.rules import Outer, Rows
from relayish.passes.notes import Notes

Slot = tuple[str, int]
"""One part of a sum: the plain one, a side of the listed products, or listed rows along an axis."""
Key = tuple[ir.Atom, Slot]
DENSE = ("dense", 0)
_FACTORS = {1: "factor", 0: "turned_factor", None: "finite_factor"}
"""Products are listed apart by which side is `Outer.cotangent`."""


@dataclass
class Frame:
    """A loop or a recursion. Values up to `depth` are shared, and their sums come in `carried`."""

    depth: int
    carried: dict[Key, ir.Var] = field(default_factory=dict)


@dataclass
class Sums:
    out: Code
    forward: Forward
    active: Activity
    cotangents: Cotangents
    notes: Notes
    frame: Frame | None = None
    parts: dict[ir.Atom, dict[Slot, ir.Atom]] = field(default_factory=dict)

    def branch(self) -> Sums:
        return replace(self, out=Code(self.out.span), parts=dict(self.parts))

    def inside(self, frame: Frame) -> Sums:
        return replace(self, out=Code(self.out.span), frame=frame, parts={})

    def items(self) -> Iterator[tuple[Key, ir.Atom]]:
        return (((v, slot), x) for v, parts in self.parts.items() for slot, x in parts.items())

    def is_shared(self, value: ir.Atom) -> bool:
        depth = self.forward.depth.get(value)
        return self.frame is not None and depth is not None and depth <= self.frame.depth

    def is_invariant(self, value: ir.Atom) -> bool:
        return self.frame is not None and self.forward.is_invariant(value, self.frame.depth)

    def shape(self, value: ir.Atom) -> list[Any]:
        sizes = self.forward.sizes(value)
        return [int(s.value) if isinstance(s, ir.Const) else graph.wrap(s) for s in sizes]

    def type(self, key: Key) -> ty.Type:
        value, (kind, axis) = key
        if kind == "dense":
            return self.cotangents.type(ir.type_of(value))
        if kind == "positions":
            return list_of(ty.tensor([UNKNOWN], ty.int64))
        shape, dtype = ir.tensor_of(value).shape, ir.tensor_of(value).dtype
        if kind in _FACTORS.values():
            return list_of(ty.tensor([UNKNOWN, shape[axis]], dtype))
        return list_of(ty.tensor([*shape[:axis], UNKNOWN, *shape[axis + 1 :]], dtype))

    def zero(self, out: Code, value: ir.Atom) -> ir.Atom:
        if isinstance(value.type, ty.TensorType):
            return out.zeros(value.type, self.forward.sizes(value))
        return self.cotangents.nothing(out, ir.type_of(value))

    def find(self, key: Key) -> ir.Atom | None:
        value, slot = key
        found = self.parts.get(value, {}).get(slot)
        if found is None and self.frame and self.is_shared(value):
            if key not in self.frame.carried:
                self.frame.carried[key] = ir.Var(self.name(key), self.type(key), self.out.span)
            return self.frame.carried[key]
        return found

    def name(self, key: Key) -> str:
        name, (kind, _) = getattr(key[0], "name", ""), key[1]
        return name and f"d_{name}" + f"_{kind}" * (kind != "dense")

    def get(self, key: Key) -> ir.Atom:
        if (found := self.find(key)) is not None:
            return found
        return self.zero(self.out, key[0]) if key[1] == DENSE else self.out.nil(self.type(key))

    def put(self, key: Key, part: ir.Atom) -> None:
        value, slot = key
        self.parts[value] = self.parts.get(value, {}) | {slot: self.out.typed(part, self.type(key))}

    def add(self, value: ir.Atom, share: ir.Atom) -> None:
        if value in self.active:
            key = (value, DENSE)
            share, before = self.out.typed(share, self.type(key)), self.find(key)
            self.put(key, self.cotangents.add(self.out, before, share) if before else share)

    def contribute(self, value: ir.Atom, share: Any) -> None:
        """Add what a rule gave."""
        if isinstance(share, Outer):
            self._outer(value, share)
        elif isinstance(share, Rows):
            self._rows(value, share)
        else:
            self.add(value, self.out.computed(lambda: share))

    def _list(self, key: Key, item: Any) -> None:
        self.put(key, self.out.cons(self.out.computed(lambda: item), self.get(key)))

    def _outer(self, value: ir.Atom, share: Outer) -> None:
        # A transposed matrix hands its products on, so that they come out in its source's layout.
        while isinstance(made := self.forward.definition(value), ir.Prim):
            if made.op != "transpose" or made.attrs["axes"] not in (None, (1, 0)):
                break
            value, share = made.args[0], share.transposed
        kind = _FACTORS[share.cotangent]
        if self.is_shared(value) or (kind, 0) in self.parts.get(value, {}):
            self._list((value, (kind, 0)), share.left)
            self._list((value, (kind, 1)), share.right)
            self.notes.add(self.out.span, "its matrix's gradient is one product, after all steps")
        else:
            self.contribute(value, share.product())

    def _rows(self, value: ir.Atom, share: Rows) -> None:
        axis, at, values = share.axis, share.positions, share.values
        if not self.is_shared(value):
            total = graph.wrap(self.get((value, DENSE)))
            updated = ops.scatter(total, at, values, axis, "add")
            self.put((value, DENSE), self.out.computed(lambda: updated))
            return
        flat = graph.wrap(self.out.computed(lambda: ops.astype(ops.ravel(at), ty.int64)))
        self._list((value, ("positions", axis)), flat)
        self._list((value, ("rows", axis)), self._as_rows(value, values, flat, axis))
        self.notes.add(self.out.span, "its table's gradient is one scatter-add, after all steps")

    def _as_rows(self, value: ir.Atom, rows: Any, positions: Any, axis: int) -> Any:
        shape = self.shape(value)
        return ops.reshape(rows, (*shape[:axis], positions.shape[0], *shape[axis + 1 :]))

    def take(self, value: ir.Atom) -> ir.Atom | None:
        """The whole cotangent of a value, at its definition: nothing adds to it from there on."""
        parts = self.parts.get(value, {})
        with graph.staging(self.out.span):
            total: Any = graph.wrap(parts[DENSE]) if DENSE in parts else None
            for cotangent, kind in _FACTORS.items():
                if (kind, 0) not in parts:
                    continue
                # Only the reshapes give an empty list its other sizes.
                sides = [ops.concatenate(graph.wrap(parts[kind, side])) for side in (0, 1)]
                pairs = zip(sides, self.shape(value), strict=True)
                left, right = (ops.reshape(x, (x.shape[0], size)) for x, size in pairs)
                product = Outer(left, right, cotangent).product()
                total = product if total is None else total + product
            for kind, axis in parts:
                if kind == "rows":
                    at = ops.concatenate(graph.wrap(parts["positions", axis]))
                    rows = ops.concatenate(graph.wrap(parts[kind, axis]), axis)
                    total = graph.wrap(self.zero(self.out, value)) if total is None else total
                    total = ops.scatter(
                        total, at, self._as_rows(value, rows, at, axis), axis, "add"
                    )
        self.parts.pop(value, None)
        if total is None:
            return None
        return self.out.typed(self.out.computed(lambda: total), self.type((value, DENSE)))

    def take_or_zero(self, value: ir.Atom) -> ir.Atom:
        return self.take(value) or self.zero(self.out, value)
