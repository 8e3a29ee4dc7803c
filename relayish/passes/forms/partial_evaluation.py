"""What is known of values before the program runs: counters, sizes, and the cells of lists.

This is the straight-line half of unrolling. It copies bindings, and works out those that decide
how often a loop runs. A length that it has to assume is checked when the program runs.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from relayish import limits
from relayish.diagnostics import Error, Span, error
from relayish.ir import graph, walk
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.lists import CONS, NIL, element_of
from relayish.ops.folding import fold
from relayish.ops.record import REGISTRY, Family
from relayish.passes import traits
from relayish.passes.emit import Emitter, integer

_DEEPEST = 40


def too_large(span: Span) -> Error:
    message = f"unrolling this takes more than {limits.UNROLL.value:,} operations"
    hint = f"unroll by a factor, or keep the loop. {limits.UNROLL.advice}"
    return error("cannot-unroll", message, span, hint=hint)


class PartialEvaluator(walk.Renamer):
    """`facts` holds what a new variable was found to be after it was bound."""

    def __init__(self, length: int | None) -> None:
        super().__init__()
        self.length = length
        self.made: dict[ir.Atom, ir.Let] = {}
        self.facts: dict[ir.Atom, ir.Atom] = {}
        self.decisions = 0
        """How many tests that may end the current loop were settled ahead of time."""
        self._types: dict[Hashable, ty.Type] = {}

    def atom(self, atom: ir.Atom) -> ir.Atom:
        atom = self.mapping.get(atom, atom)
        return self.facts.get(atom, atom)

    def source(self, atom: ir.Atom) -> ir.Expr | None:
        let = self.made.get(self.facts.get(atom, atom))
        return let.expr if let else None

    def emit(self, out: Emitter, expr: ir.Expr, type_: ty.Type, name: str = "") -> ir.Var:
        var = out.let(expr, type_, name)
        self.made[var] = out.lets[-1]
        return var

    def alias(self, out: Emitter, targets: Sequence[ir.Var], values: Sequence[ir.Atom]) -> None:
        for target, value in zip(targets, values, strict=True):
            if traits.narrows(given := ir.type_of(value), wanted := ir.type_of(target)):
                value = out.let(ir.Copy((value,)), meet(wanted, given), target.name)
            self.mapping[target] = value

    def plain(self, let: ir.Let, out: Emitter) -> None:
        """Copy a binding that holds no block."""
        expr = self.expr(let.expr)
        if isinstance(expr, ir.Copy):
            self.alias(out, let.targets, expr.args)
        elif isinstance(expr, ir.Unpack):
            self._unpack(let, expr, out)
        elif isinstance(expr, ir.Prim) and (value := self._fold(expr, let, out)) is not None:
            self.alias(out, let.targets, [value])
        else:
            (target,), type_ = let.targets, ir.type_of(let.targets[0])
            if isinstance(expr, ir.Pack):
                type_ = ty.TupleType(tuple(map(ir.type_of, expr.args)), expr.names)
            elif isinstance(expr, ir.Prim):
                type_ = self._refined(expr, type_, let.span)
            self.mapping[target] = self.emit(out, expr, type_, target.name)

    def _unpack(self, let: ir.Let, expr: ir.Unpack, out: Emitter) -> None:
        whole = self.source(expr.args[0])
        if isinstance(whole, ir.Pack):
            self.alias(out, let.targets, [self.facts.get(a, a) for a in whole.args])
            return
        pairs = zip(let.targets, ty.children(ir.type_of(expr.args[0])), strict=True)
        fields = tuple(ir.Var(v.name, meet(ir.type_of(v), t), v.span) for v, t in pairs)
        out.lets.append(ir.Let(fields, expr, let.span))
        self.made.update(dict.fromkeys(fields, out.lets[-1]))
        self.mapping.update(zip(let.targets, fields, strict=True))
        if whole is not None and traits.is_op(whole, "shape"):
            for target, size in zip(let.targets, ir.tensor_of(whole.args[0]).shape, strict=True):
                if size.value is not None:
                    self.mapping[target] = integer(size.value)

    def _fold(self, expr: ir.Prim, let: ir.Let, out: Emitter) -> ir.Atom | None:
        first, result = expr.args[0], ir.type_of(let.targets[0])
        if element_of(ir.type_of(first)) is not None:
            return self._fold_list(expr, let, out)
        if not isinstance(result, ty.TensorType) or result.rank:
            return None
        if expr.op in ("logical_and", "logical_or", "bitwise_and", "bitwise_or"):
            for fixed, other in (expr.args, expr.args[::-1]):
                if isinstance(fixed, ir.Const) and result == ty.BOOL:
                    self.decisions += 1
                    return other if bool(fixed.value) == expr.op.endswith("and") else fixed
        return _evaluated(expr, expr.args)

    def _fold_list(self, expr: ir.Prim, let: ir.Let, out: Emitter) -> ir.Atom | None:
        if expr.op not in ("len", "getitem", "stack", "concatenate"):
            return None
        items, last = self.items(expr.args[0], out), expr.args[-1]
        if items is None:
            return None
        if expr.op == "len":
            return integer(len(items))
        if expr.op == "getitem":
            inside = isinstance(last, ir.Const) and -len(items) <= last.value < len(items)
            return items[int(last.value)] if inside and isinstance(last, ir.Const) else None
        result = ir.tensor_of(let.targets[0])
        if not items:
            sizes, axis = list(result.shape), expr.attrs["axis"]
            empty = ty.tensor([*sizes[:axis], 0, *sizes[axis:][1:]], result.dtype)
            return self.emit(out, expr, empty, let.targets[0].name)
        whole = self.emit(out, ir.Pack(tuple(items)), ty.TupleType(tuple(map(ir.type_of, items))))
        expr = ir.Prim((whole,), expr.op, expr.attrs)
        return self.emit(out, expr, self._refined(expr, result, let.span), let.targets[0].name)

    def _refined(self, expr: ir.Prim, declared: ty.Type, span: Span) -> ty.Type:
        """The result's type, with the sizes that its operands now decide."""
        if all(size.value is not None for size in ty.dims_in(declared)):
            return declared

        def shown(atom: ir.Atom) -> Any:
            return atom.value.item() if isinstance(atom, ir.Const) else atom.type

        def parts(atom: ir.Atom) -> Sequence[ir.Atom]:
            whole = self.source(atom)
            return [self.facts.get(a, a) for a in whole.args] if isinstance(whole, ir.Pack) else ()

        def build(*_: Any) -> Any:
            operands = [tuple(graph.wrap(p) for p in parts(a)) or graph.wrap(a) for a in expr.args]
            return graph.prim(expr.op, *operands, **expr.attrs)

        atoms = [part for atom in expr.args for part in parts(atom) or [atom]]
        key = (expr.op, repr(expr.attrs), declared, *map(shown, atoms))
        if key not in self._types:
            try:
                found = Emitter(span).inferred(build, atoms)
            except Error:
                found = None  # Left to fail where it runs, if it does.
            self._types[key] = declared if found is None else meet(declared, ir.type_of(found))
        return self._types[key]

    def items(
        self, atom: ir.Atom, out: Emitter, length: int | None = None, depth: int = 0
    ) -> list[ir.Atom] | None:
        """A list's items, if their number is known. If not, it is taken to be `length`."""
        found: list[ir.Atom] = []
        while isinstance(expr := self.source(atom), ir.Construct):
            if expr.constructor is NIL:
                return found
            found.append(expr.args[0])
            atom = expr.args[1]
        whole, order = atom, 1
        if isinstance(expr, ir.Prim) and expr.op == "unstack" and depth < _DEEPEST:
            whole, order = expr.args[0], -1 if expr.attrs["reverse"] else 1
            if not isinstance(whole.type, ty.TensorType):
                inner = self.items(whole, out, length, depth + 1)
                return None if inner is None else found + inner[::order]
        count = whole.type.shape[0].value if isinstance(whole.type, ty.TensorType) else None
        if count is None:
            if length is None:
                return None
            self.require(out, out.prim("len", [whole], ty.INT), count := length)
        if count > limits.UNROLL.value:
            raise too_large(out.span)
        item = element_of(ir.type_of(atom))
        assert item is not None
        if isinstance(whole.type, ty.TensorType):
            item = meet(item, ty.tensor(whole.type.shape[1:], whole.type.dtype))
        reads = (ir.Prim((whole, integer(i)), "getitem", {"index": ("i",)}) for i in range(count))
        rows = [_evaluated(r, r.args) or self.emit(out, r, item) for r in reads][::order]
        self.spell(out, atom, rows)
        return found + rows

    def spell(self, out: Emitter, atom: ir.Atom, items: Sequence[ir.Atom]) -> None:
        """From here on, the list `atom` is these items, cell by cell."""
        cell = self.emit(out, ir.Construct((), NIL), ir.type_of(atom))
        for item in reversed(items):
            cell = self.emit(out, ir.Construct((item, cell), CONS), ir.type_of(atom))
        self.facts[atom] = cell

    def require(self, out: Emitter, size: ir.Atom, length: int) -> None:
        differs = out.prim("not_equal", [size, integer(length)], ty.BOOL)
        message = f"this model was unrolled for a sequence of length {length}"
        failure = ir.Block((), ir.Exit(ir.Jump.RAISE, (), out.span, message))
        onward = ir.Block((), ir.Exit(ir.Jump.YIELD, (), out.span))
        out.lets.append(ir.Let((), ir.If((differs,), failure, onward), out.span))

    def assume(self, atom: ir.Atom, out: Emitter) -> ir.Atom:
        """The value of a scalar that only open sizes decide, with those taken to be `length`."""
        sizes: list[ir.Atom] = []
        values: dict[ir.Atom, ir.Atom] = {}

        def value(part: ir.Atom, depth: int, length: int) -> ir.Atom | None:
            part = values.get(part) or self.facts.get(part, part)
            expr = self.source(part)
            if expr is None or depth > _DEEPEST:
                return part if isinstance(part, ir.Const) else None
            measured = isinstance(expr, ir.Unpack) and self.source(expr.args[0])
            if traits.is_op(measured or expr, "shape" if measured else "len"):
                sizes.append(part)
                values[part] = integer(length)
            elif isinstance(expr, ir.Prim) and REGISTRY[expr.op].family is Family.ELEMENTWISE:
                args = [v for a in expr.args if (v := value(a, depth + 1, length)) is not None]
                if len(args) == len(expr.args) and (found := _evaluated(expr, args)):
                    values[part] = found
            return values.get(part)

        if self.length is None or (found := value(atom, 0, self.length)) is None:
            return atom
        for size in sizes:
            self.require(out, size, self.length)
        self.facts.update(values)
        return found


def _evaluated(expr: ir.Prim, args: Sequence[ir.Atom]) -> ir.Atom | None:
    """The scalar that an operator gives on constants."""
    result = fold(expr.op, [getattr(arg, "value", None) for arg in args], expr.attrs)
    return None if result is None or np.ndim(result) else ir.constant(result)


def meet(declared: ty.Type, found: ty.Type) -> ty.Type:
    """`declared`, with each open size that `found` fixes."""
    if isinstance(declared, ty.TensorType) and isinstance(found, ty.TensorType):
        if not isinstance(found.extent, ty.Shape):
            return declared
        pairs = zip(declared.shape, found.shape, strict=True)
        sizes = [b if a.value is None and b.value is not None else a for a, b in pairs]
        return ty.tensor(sizes, declared.dtype)
    if isinstance(declared, ty.TupleType) and isinstance(found, ty.TupleType):
        return ty.TupleType(tuple(map(meet, declared.fields, found.fields)), declared.names)
    return declared
