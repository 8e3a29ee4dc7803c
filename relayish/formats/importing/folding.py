"""Emits typed bindings, working out on the way what constants and sizes already decide.

Model files compute shapes with ordinary tensor operators. A small tensor that is built from
scalars is followed element by element, so a size that goes through a gather and a concatenation
reaches its reshape as the scalar that it was. The tensors between are left dead.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from relayish import limits
from relayish.boundary.pairs import holds_complex
from relayish.diagnostics import Span, error
from relayish.formats.importing.typer import Typer
from relayish.ir import dtypes as dt
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.arrays import as_array, is_array
from relayish.ir.dims import Dim
from relayish.ir.linker import Linker
from relayish.ir.lowering import Lowering
from relayish.ir.quantized import Quantized, widened
from relayish.ops.folding import IN_A_FILE, OF_INDICES, elements, fold
from relayish.ops.record import REGISTRY, Family
from relayish.ops.structure import MEASURES
from relayish.passes.traits import has_effect

MOST_ITEMS = 64
MOST_BINDINGS = 1_000_000
_MOVES = {
    "getitem", "take", "reshape", "expand_dims", "squeeze", "transpose", "flip", "broadcast_to",
    "concatenate", "stack",
}  # fmt: skip
_TOTALS = {"prod": "multiply", "sum": "add", "all": "logical_and", "any": "logical_or"}
_TOTALS |= {"max": "maximum", "min": "minimum"}
# The outcome of each comparison where its left side is less, equal and greater.
_OUTCOMES = {
    "equal": (False, True, False), "not_equal": (True, False, True),
    "less": (True, False, False), "less_equal": (True, True, False),
    "greater": (False, False, True), "greater_equal": (False, True, True),
}  # fmt: skip


def _count(type_: ty.Type) -> int | None:
    """The number of elements, if the type fixes it and the dtype."""
    if not isinstance(type_, ty.TensorType) or not isinstance(type_.extent, ty.Shape):
        return None
    sizes = [size.value for size in type_.shape if size.value is not None]
    fixed = len(sizes) == type_.rank and isinstance(type_.dtype, ty.DType)
    return math.prod(sizes) if fixed else None


class Folder(Lowering):
    def __init__(self, span: Span) -> None:
        super().__init__(Linker())
        self.typer = Typer(self.linker, span)
        self.fields: dict[ir.Atom, tuple[ir.Atom, ...]] = {}
        self.items: dict[ir.Atom, np.ndarray] = {}
        """The scalar atoms that a small tensor consists of."""
        self.of_sizes: set[ir.Atom] = set()
        """The variables that depend on nothing but sizes and constants."""
        self.derived: set[ir.Atom] = set()
        self.hidden_from = 0
        """The symbolic sizes of tensors that are bound above this depth are read as None."""
        self._depths: dict[ir.Atom, int] = {}
        self._filled: dict[ir.Atom, np.ndarray] = {}
        self._sizes: set[ir.Atom] = set()

    def declare(self, var: ir.Var, type_: ty.Type | None = None) -> ir.Var:
        self.typer.declare(var, type_)
        self._depths[var] = self.depth
        return var

    def leaf(self, value: Any, span: Span, name: str) -> ir.Atom:
        if isinstance(value, np.generic) or is_array(value):
            return self.held(as_array(value, span), "constant", span)
        return super().leaf(value, span, name)

    def held(self, array: Any, name: str, span: Span) -> ir.Atom:
        """A complex constant is held as floats, with a last axis for its parts."""
        if array.dtype.kind != "c":
            return ir.constant(array, name, span)
        pairs = ir.constant(np.stack([array.real, array.imag], -1), name, span)
        return self.bind(ir.Prim((pairs,), "of_pairs"), span)

    def constant(self, atom: ir.Atom) -> Any:
        """The value of a tensor or a tuple, or None."""
        if atom in self.fields:
            parts = tuple(map(self.constant, self.fields[atom]))
            return None if any(part is None for part in parts) else parts
        if isinstance(atom, ir.Var):
            return self._filled.get(atom)
        return ir.quantized_of(atom) or np.asarray(atom.value)[()]

    def emit(self, expr: ir.Expr, span: Span, annotation: ty.Type | None = None) -> ir.Let:
        if len(self._depths) > MOST_BINDINGS:
            raise error("limit", f"this model needs more than {MOST_BINDINGS} operations", span)
        let = ir.Let((ir.Var("", annotation, span),), expr, span)
        self.typer.infer(let)
        self.lets.append(let)
        self._depths[let.targets[0]] = self.depth
        return let

    def cast(self, atom: ir.Atom, type_: ty.Type, span: Span) -> ir.Atom:
        """The same value, with some of its sizes forgotten."""
        return self.emit(ir.Copy((atom,)), span, self.typer.annotation(type_)).targets[0]

    def _visible(self, atom: ir.Atom, span: Span) -> ir.Atom:
        if self._depths.get(atom, self.hidden_from) >= self.hidden_from:
            return atom
        if id(atom) not in self.known:
            type_ = self.typer.type(atom)
            if not isinstance(type_, ty.TensorType) or _count(type_) is not None:
                return atom
            sizes = [size.value for size in type_.shape]
            self.remember(atom, self.cast(atom, ty.Tensor[(*sizes, type_.dtype)], span))
        return self.known[id(atom)][1]

    def bind(self, expr: ir.Expr, span: Span) -> ir.Atom:
        if self.hidden_from and not (isinstance(expr, ir.Prim) and expr.op in MEASURES):
            args = tuple(self._visible(arg, span) for arg in expr.args)
            fields: tuple[str, ...] = expr.__match_args__
            expr = type(expr)(args, *(getattr(expr, name) for name in fields[1:]))
        let = self.emit(expr, span)
        (var,) = let.targets
        measures = isinstance(expr, ir.Prim) and expr.op in MEASURES
        of_sizes = all(not isinstance(a, ir.Var) or a in self.of_sizes for a in expr.args)
        if measures or (of_sizes and not has_effect(expr)):
            self.of_sizes.add(var)
        if isinstance(expr, ir.Pack):
            self.fields[var] = expr.args
        if not isinstance(expr, ir.Prim):
            return var
        if measures or (expr.op == "getitem" and expr.args[0] in self._sizes):
            self._sizes.add(var)
        return self._fold(let, expr) or var

    def _fold(self, let: ir.Let, expr: ir.Prim) -> ir.Atom | None:
        (var,), first = let.targets, expr.args[0]
        type_ = self.typer.type(var)
        if first in self.fields and expr.op == "getitem" and expr.attrs["index"] == ("i",):
            return self.fields[first][self.typer.static(expr.args[1]).value or 0]
        if expr.op == "split" and isinstance(first, ir.Weight):
            parts = fold("split", [first.stored], expr.attrs)
            pieces = tuple(ir.constant(part, first.name, let.span) for part in parts)
            self.derived.update(pieces)
            return self.bind(ir.Pack(pieces), let.span)
        if has_effect(expr) or holds_complex(type_):
            return None
        if (count := _count(type_)) is None:
            return self._shortcut(expr, type_)
        assert isinstance(type_, ty.TensorType)
        if count > IN_A_FILE + sum(_count(self.typer.type(arg)) or 0 for arg in expr.args):
            limits.TENSOR.check_bytes(
                count * np.dtype(type_.element).itemsize, "this tensor", let.span
            )
        if not type_.rank and type_.element in ty.INTS:
            number = self.typer.static(var).value
            if number is not None and abs(number) < 2 ** (31 if type_.element == dt.INT32 else 63):
                return ir.Const(type_.dtype.dtype.type(number), let.span)  # type: ignore[union-attr]
        args = self._constants(let)
        if all(arg is not None for arg in args):
            return self._computed(let, expr, args, type_, count)
        if found := self._shortcut(expr, type_):
            return found
        if count > MOST_ITEMS or (items := self._follow(let, expr, args, type_)) is None:
            return None
        if not type_.rank:
            return items.item()
        if all(isinstance(item, ir.Const) for item in items.flat):
            numbers = np.array([item.value for item in items.flat], type_.element)
            return ir.constant(numbers.reshape(items.shape), span=let.span)
        self.items[var] = items
        return None

    def _constants(self, let: ir.Let) -> list[Any]:
        def typed(value: Any, type_: ty.Type) -> Any:
            if value is None or isinstance(value, Quantized):
                return value
            if isinstance(type_, ty.TupleType):
                return tuple(map(typed, value, type_.fields))
            dtype = getattr(type_, "dtype", None)
            return value.astype(dtype.name, copy=False) if isinstance(dtype, ty.DType) else value

        with np.errstate(all="ignore"):
            return list(
                map(typed, map(self.constant, let.expr.args), self.typer.operand_types(let))
            )

    def _computed(
        self, let: ir.Let, expr: ir.Prim, args: Sequence[Any], type_: ty.TensorType, count: int
    ) -> ir.Atom | None:
        growth = OF_INDICES if type_.element in ty.INTS else IN_A_FILE
        if (result := fold(expr.op, args, expr.attrs, count, growth, type_)) is None:
            return None
        operands = [part for arg in expr.args for part in self.fields.get(arg, (arg,))]
        weights = [a for a in operands if isinstance(a, ir.Weight)]
        source = max(weights, key=lambda w: (w.name != "constant", w.stored.size), default=None)
        if type_.rank and type_.element in ty.FLOATS:
            if source is None or count > elements(tuple(args)):
                # Zeros for a state, or a repeated row, are not something to store or to train.
                self._filled[let.targets[0]] = result
                return None
        atom = ir.constant(result, source.name if source else "constant", let.span)
        self.derived.add(atom)
        return atom

    def _shortcut(self, expr: ir.Prim, type_: ty.Type) -> ir.Atom | None:
        """An operand that the operator leaves as it is, or a comparison that sizes decide."""
        op, args = expr.op, expr.args

        def unchanged(atom: ir.Atom) -> ir.Atom | None:
            exact = atom.type is not None or isinstance(atom, ir.Var)
            same = self.typer.type(atom) == type_ and not any(d.unknown for d in ty.dims_in(type_))
            return atom if exact and same else None

        if op == "astype" and args[0] not in self.of_sizes:
            return unchanged(args[0])
        if op == "where" and isinstance(args[0], ir.Const):
            picked = args[1 if args[0].value else 2]
            # Between two sizes the result's dtype is still open.
            sizes = all(arg in self.of_sizes and self.typer.type(arg) == ty.INT for arg in args[1:])
            return picked if sizes else unchanged(picked)
        if op in ("logical_and", "logical_or"):
            for known, other in (args, args[::-1]):
                if isinstance(known, ir.Const):
                    return unchanged(other if known.value == (op == "logical_and") else known)
        if op in _OUTCOMES and type_ == ty.BOOL:
            outcomes = zip(_OUTCOMES[op], self._orders(*args), strict=True)
            possible = {outcome for outcome, can_be in outcomes if can_be}
            if len(possible) == 1:
                return ir.Const(np.bool_(possible.pop()), args[0].span)
        return None

    def _orders(self, left: ir.Atom, right: ir.Atom) -> tuple[bool, bool, bool]:
        """Whether `left` can be less than `right`, equal to it, and greater."""
        a, b = self.typer.static(left), self.typer.static(right)
        if a.unknown and left in self._sizes and b.value is not None and b.value <= 0:
            return False, b.value == 0, True
        gap: Dim = a - b
        apart = (gap - 1).nonnegative or (-gap - 1).nonnegative
        return not gap.nonnegative, not apart, not (-gap).nonnegative

    def contents(self, atom: ir.Atom) -> np.ndarray | None:
        """The scalars of a small tensor, as an array of atoms."""
        if atom in self.items:
            return self.items[atom]
        type_ = self.typer.type(atom)
        if not isinstance(type_, ty.TensorType):
            return None
        if not type_.rank:
            return np.array(atom, object)
        known = self.constant(atom)
        if known is None or known.size > MOST_ITEMS:
            return None
        items = [ir.Const(number, atom.span) for number in widened(known).flat]
        return np.array(items, object).reshape(known.shape)

    def _follow(
        self, let: ir.Let, expr: ir.Prim, args: Sequence[Any], type_: ty.TensorType
    ) -> np.ndarray | None:
        op, first = REGISTRY[expr.op], expr.args[0]
        if op.name in _MOVES:
            parts = self.fields.get(first, (first,))
            from_data = type_.element in ty.FLOATS and first not in self.of_sizes
            if from_data or any(arg is None for arg in args[1:]):
                return None
            return self._moved(expr, parts, args[1:], type_)
        if not any(arg in self.items for arg in expr.args):
            return None
        typed = [
            ir.Const(value, arg.span) if isinstance(arg, ir.Const) else arg
            for arg, value in zip(expr.args, args, strict=True)
        ]
        operands = [found for arg in typed if (found := self.contents(arg)) is not None]
        if len(operands) < len(expr.args):
            return None

        def apply(name: str, attrs: ir.Attrs, *scalars: ir.Atom) -> ir.Atom:
            self.typer.settle(result := self.bind(ir.Prim(scalars, name, attrs), let.span))
            return result

        if op.family is Family.ELEMENTWISE:
            each = np.broadcast(*operands, np.array(0))
            made = [apply(op.name, expr.attrs, *scalars[:-1]) for scalars in each]
        elif op.name in _TOTALS and _count(type_) == 1 and operands[0].size:
            if ty.tensor((), type_.dtype) != self.typer.type(operands[0].flat[0]):
                return None
            combine = functools.partial(apply, _TOTALS[op.name], {})
            made = [functools.reduce(combine, operands[0].flat)]
        else:
            return None
        return np.array(made, object).reshape([size.value or 0 for size in type_.shape])

    def _moved(
        self, expr: ir.Prim, parts: Sequence[ir.Atom], rest: Sequence[Any], type_: ty.TensorType
    ) -> np.ndarray | None:
        """Run an operator that only moves elements on their positions."""
        table: list[ir.Atom] = []
        positions = []
        for part in parts:
            if (found := self.contents(part)) is None:
                return None
            positions.append(np.arange(found.size).reshape(found.shape) + len(table))
            table += found.flat
        scalar = np.dtype(type_.element).type
        table = [ir.Const(scalar(a.value), a.span) if isinstance(a, ir.Const) else a for a in table]
        first = tuple(positions) if expr.args[0] in self.fields else positions[0]
        moved = fold(expr.op, [first, *rest], expr.attrs, result=type_)
        return None if moved is None else np.array(np.array(table, object)[moved], object)
