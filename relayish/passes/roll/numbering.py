"""Value numbering of one block: equal computations are one node, however they are spelt.

Axes of size 1 are seen through, so that a cell is arithmetic on [batch, width]. Every way to read
one row of a sequence is one kind of node. Weights are equal if their elements are.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from relayish.diagnostics import NOWHERE, Span
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.dims import UNKNOWN, Dim
from relayish.ir.lists import element_of
from relayish.ops.record import Family
from relayish.ops.view import permutation
from relayish.passes import traits
from relayish.passes.emit import integer
from relayish.passes.roll.units import Shape, numbers, plain, spare_axes, squeezed, without
from relayish.passes.views import WHOLE, key_of

LEAF, UNITS, ROW, FIELD = "a leaf", "other axes of size 1", "a row", "a field"
COMMUTATIVE = ("add", "multiply")
_SAMPLE = 16


@dataclass(eq=False)
class Node:
    """`op` is an operator's name, or one of this module's. `label` is all but the operands.

    A row's operands are a sequence and a position, and its `detail` is the axis among those whose
    size is not 1. `atom` is the first to have this value, if any has; its shape may be another.
    """

    op: str
    label: Hashable
    operands: tuple[Node, ...]
    type: ty.Type
    order: int
    detail: Any = None
    span: Span = NOWHERE
    atom: ir.Atom | None = None

    @property
    def shape(self) -> Shape:
        return self.type.shape if isinstance(self.type, ty.TensorType) else ()

    @property
    def bare(self) -> Node:
        return self.operands[0] if self.op == UNITS else self

    @property
    def number(self) -> Any:
        return self.atom.value if self.op == LEAF and isinstance(self.atom, ir.Const) else None

    @property
    def is_constant(self) -> bool:
        return self.op == LEAF and not isinstance(self.atom, ir.Var)


def ancestors(nodes: Iterable[Node], since: int = 0) -> set[Node]:
    """With the nodes themselves, and without those that were made before `since`."""
    found, work = set[Node](), list(nodes)
    while work:
        if (node := work.pop()) not in found and node.order >= since:
            found.add(node)
            work += node.operands
    return found


def sequence_shape(node: Node) -> Shape:
    """A list counts as the stack of its items."""
    item = element_of(node.type)
    return (UNKNOWN, *item.shape) if isinstance(item, ty.TensorType) else node.shape


class Numbering:
    def __init__(self, block: ir.Block, functions: Mapping[str, ir.Function]) -> None:
        self._functions, self._draws = functions, traits.draws(ir.Program(functions, ""))
        self.nodes: list[Node] = []
        self.of: dict[ir.Atom, Node] = {}
        self.views: set[ir.Let] = set()
        """The bindings that only select from a tensor, and cannot fail."""
        self._keyed: dict[Hashable, Node] = {}
        self._weights: dict[Hashable, list[Node]] = {}
        self._span = NOWHERE
        for let in block.lets:
            self._span = let.span
            for target, node in zip(let.targets, self._numbered(let), strict=False):
                self.of[target] = node
                node.atom = node.atom or target

    def node(self, atom: ir.Atom) -> Node:
        if isinstance(atom, ir.Const):
            return self._leaf(atom, (atom.value.dtype, atom.value.tobytes()))
        if atom not in self.of:
            self.of[atom] = self._weight(atom) if isinstance(atom, ir.Weight) else self._leaf(atom)
        return self.of[atom]

    def find(self, like: Node, operands: Sequence[Node]) -> Node | None:
        """The node that does what `like` does, to other operands."""
        if like.op == UNITS:
            return self.shaped(operands[0], like.shape)
        if like.op == ROW:
            operands = [operands[0].bare, operands[1]]
        return self._keyed.get(_key(like.op, like.label, operands))

    def shaped(self, node: Node, shape: Shape) -> Node:
        bare = node.bare
        if not isinstance(bare.type, ty.TensorType) or bare.shape == shape:
            return bare
        return self._made(UNITS, None, [bare], ty.tensor(shape, bare.type.dtype))

    def _exact(self, atom: ir.Atom) -> Node:
        return self.shaped(self.node(atom), getattr(atom.type, "shape", ()))

    def _plain(self, atom: ir.Atom) -> Node:
        return self.shaped(self.node(atom), plain(ir.tensor_of(atom).shape))

    def _made(self, op: str, detail: Any, operands: Sequence[Node], type_: ty.Type) -> Node:
        label = (op, _described(detail, self._functions), type_)
        if (key := _key(op, label, operands)) not in self._keyed:
            order = len(self.nodes)
            self.nodes.append(Node(op, label, tuple(operands), type_, order, detail, self._span))
            self._keyed[key] = self.nodes[-1]
        return self._keyed[key]

    def _leaf(self, atom: ir.Atom, key: Hashable = None) -> Node:
        if (key := key or atom) not in self._keyed:
            self.nodes.append(Node(LEAF, key, (), ir.type_of(atom), len(self.nodes), atom=atom))
            self._keyed[key] = self.nodes[-1]
        return self._keyed[key]

    def _weight(self, atom: ir.Weight) -> Node:
        first = _arrays(atom)[0]
        alike = self._weights.setdefault((atom.type, first.flat[:_SAMPLE].tobytes()), [])
        for other in alike:
            if all(map(_identical, _arrays(atom), _arrays(other.atom))):
                return other
        alike.append(self._leaf(atom))
        return alike[-1]

    def _numbered(self, let: ir.Let) -> Sequence[Node]:
        expr = let.expr
        if isinstance(expr, ir.Unpack):
            return self._fields(self.node(expr.args[0]), let)
        if not isinstance(expr, ir.Prim | ir.Call | ir.Pack | ir.Copy | ir.Construct):
            return ()
        if traits.has_effect(expr) or (isinstance(expr, ir.Call) and self._draws):
            return ()
        type_ = ir.type_of(let.targets[0])
        if isinstance(expr, ir.Copy) and expr.args[0].type == type_:
            return [self.node(expr.args[0])]
        if isinstance(expr, ir.Prim) and isinstance(type_, ty.TensorType):
            if node := self._selected(let, expr, type_) or self._on_last_axis(let, expr, type_):
                return [node]
        op = expr.op if isinstance(expr, ir.Prim) else type(expr).__name__
        return [self._made(op, expr, list(map(self._exact, expr.args)), type_)]

    def _fields(self, whole: Node, let: ir.Let) -> list[Node]:
        types = list(map(ir.type_of, let.targets))
        if whole.op == "split":
            source = whole.operands[0]
            axis = whole.detail.attrs["axis"] % len(source.shape)
            if length := source.shape[axis].value:
                width, leading = length // len(types), [WHOLE] * axis
                parts = [
                    self._part(source, [*leading, slice(at, at + width, 1)], type_)
                    for at, type_ in zip(range(0, length, width), types, strict=True)
                ]
                if all(parts):
                    return [part for part in parts if part]
        return [self._made(FIELD, i, [whole], type_) for i, type_ in enumerate(types)]

    def _selected(self, let: ir.Let, expr: ir.Prim, type_: ty.TensorType) -> Node | None:
        """If this is a tensor with other axes of size 1, one of its rows, or some columns."""
        if expr.op in ("getitem", "take") and all(isinstance(a, ir.Const) for a in expr.args[1:]):
            source = self._exact(expr.args[0])
            rank = len(shape := sequence_shape(source))
            if not rank or (shape != source.shape and numbers(shape[1:]) is None):
                return None
            if expr.op == "take":
                key: list[object] = [*[WHOLE] * (expr.attrs["axis"] % rank), expr.args[1]]
            else:
                key = [item for item in key_of(expr) if item is not None]
            part = self._part(source, list(map(_in_numbers, key)), type_)
            if part and numbers(shape) is not None:
                self.views.add(let)
            return part
        if expr.op not in ("reshape", "transpose"):
            return None
        shape = ir.tensor_of(expr.args[0]).shape
        if expr.op == "transpose":
            moved = [a for a in permutation(expr.op, len(shape), expr.attrs) if shape[a] != 1]
            return self.node(expr.args[0]) if moved == sorted(moved) else None
        same = squeezed(shape) == squeezed(type_.shape) and shape.count(UNKNOWN) < 2
        return self.node(expr.args[0]) if same else None

    def _part(self, source: Node, key: Sequence[Any], type_: ty.Type) -> Node | None:
        assert isinstance(type_, ty.TensorType)
        shape, cuts = sequence_shape(source), dict[int, int | range]()
        for axis, (item, size) in enumerate(zip(key, shape, strict=False)):
            if item == WHOLE:
                continue
            if size.value is None:
                if isinstance(item, slice) or item < 0:
                    return None
                cuts[axis] = item
            elif isinstance(item, int) and not -size.value <= item < size.value:
                return None
            elif (taken := range(size.value)[item]) != range(size.value) and (
                size != 1 or taken != 0
            ):
                cuts[axis] = taken[0] if isinstance(taken, range) and len(taken) == 1 else taken
        if not cuts:
            return source.bare if squeezed(shape) == squeezed(type_.shape) else None
        (axis, taken), *others = cuts.items()
        if others:
            return None
        if isinstance(taken, int):
            if squeezed(without(shape, [axis])) != squeezed(type_.shape):
                return None
            operands = [source.bare, self.node(integer(taken))]
            row = ty.tensor(squeezed(type_.shape), type_.dtype)
            return self._made(ROW, len(squeezed(shape[:axis])), operands, row)
        wanted = (*plain(shape)[:-1], Dim.of(len(taken)))
        if axis != len(shape) - 1 or taken.step < 0 or squeezed(wanted) != squeezed(type_.shape):
            return None
        index = (*[(False, False, 1)] * (len(wanted) - 1), (True, True, taken.step))
        bounds = [self.node(integer(bound)) for bound in (taken.start, taken.stop)]
        operands = [self.shaped(source, plain(shape)), *bounds]
        expr = ir.Prim((), "getitem", {"index": index})
        return self._made(expr.op, expr, operands, ty.tensor(wanted, type_.dtype))

    def _on_last_axis(self, let: ir.Let, expr: ir.Prim, type_: ty.TensorType) -> Node | None:
        """An operator that does the same without the spare axes."""
        first, spare = expr.args[0], spare_axes(type_.shape)
        if traits.family(let) is Family.ELEMENTWISE:
            operands = []
            for arg in expr.args:
                shape = ir.tensor_of(arg).shape
                own = [axis - type_.rank + len(shape) for axis in spare]
                operands.append(self.shaped(self.node(arg), without(shape, own)))
        elif expr.op == "matmul" and ir.tensor_of(expr.args[1]).rank == 2:
            operands = [self._plain(first), self._exact(expr.args[1])]
        elif expr.op == "reshape" and type_.rank and (sizes := numbers(plain(type_.shape))):
            operands = [self.node(first), self._pack([self.node(integer(n)) for n in sizes])]
        elif expr.op == "concatenate" and (parts := self.node(first)).op == "Pack":
            if expr.attrs["axis"] % type_.rank != type_.rank - 1:
                return None
            operands = [self._pack([self.shaped(p, plain(p.shape)) for p in parts.operands])]
            expr = replace(expr, attrs={"axis": -1})
        else:
            return None
        return self._made(expr.op, expr, operands, ty.tensor(plain(type_.shape), type_.dtype))

    def _pack(self, fields: Sequence[Node]) -> Node:
        return self._made("Pack", ir.Pack(()), fields, ty.TupleType(tuple(f.type for f in fields)))


def _key(op: str, label: Hashable, operands: Sequence[Node]) -> Hashable:
    orders = [operand.order for operand in operands]
    return label, *(sorted(orders) if op in COMMUTATIVE else orders)


def _described(detail: Any, functions: Mapping[str, ir.Function]) -> Hashable:
    match detail:
        case ir.Prim():
            return repr(detail.attrs) if detail.attrs else ""
        case ir.Call():
            # Each call of a composite has a copy of it.
            callee = functions[detail.function]
            return (callee.span, repr(callee.attrs)) if "composite" in callee.attrs else callee.name
        case ir.Construct():
            return id(detail.constructor)
    return None if isinstance(detail, ir.Expr) else detail


def _in_numbers(item: Any) -> int | slice:
    if not isinstance(item, slice):
        return int(item.value)
    start, stop = (bound and int(bound.value) for bound in (item.start, item.stop))
    return slice(start, stop, item.step)


def _arrays(weight: Any) -> list[Any]:
    held = weight.quantized
    if held is None:
        return [weight.stored, None, None, None]
    return [held.codes, held.scale, held.zero, np.asarray(held.rounds)]


def _identical(a: Any, b: Any) -> bool:
    if a is None or b is None:
        return a is b
    if a.__array_interface__ == b.__array_interface__:
        return True
    return a.dtype == b.dtype and np.array_equal(a, b)
