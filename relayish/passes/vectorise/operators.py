"""One binding with no blocks, for a batch: by its batching rule, or on lists of one length."""

from __future__ import annotations

from dataclasses import replace

from relayish import ops
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.dims import UNKNOWN
from relayish.ir.lists import CONS, element_of, list_of
from relayish.passes import traits
from relayish.passes.batching_rules import Batcher
from relayish.passes.code import Code
from relayish.passes.vectorise import layouts
from relayish.passes.vectorise.layouts import INTS, LISTED, SHARED, STACKED, Batch, Layout, Spine
from relayish.passes.vectorise.scope import Scope


def batched(let: ir.Let, scope: Scope) -> bool:
    """False if each item must do it by itself."""
    expr, held = let.expr, [scope.layout(arg) for arg in let.expr.args]
    if isinstance(expr, ir.Pack | ir.Unpack | ir.Copy):
        return _structure(let, scope)
    if isinstance(expr, ir.Construct):
        return expr.constructor is CONS and held[1] is not LISTED and _cons(let, scope)
    if isinstance(expr, ir.Prim) and (expr.op == "unstack" or isinstance(held[0], Spine)):
        return _on_lists(let, expr, scope)
    if traits.is_op(expr, "matmul") and held == [LISTED, SHARED]:
        return _ragged_product(let, scope)
    if not {leaf for one in held for leaf in layouts.leaves(one)} <= {SHARED, STACKED}:
        return False
    if traits.is_op(expr, "shape"):
        sizes = scope.out.sizes(scope.value(expr.args[0]).atom)[1:]
        scope.define(let.targets[0], layouts.shared(scope.out.pack(sizes)))
        return True
    return _by_rule(let, scope)


def _stacked(type_: ty.Type) -> Layout:
    is_tuple = isinstance(type_, ty.TupleType)
    return tuple(map(_stacked, ty.children(type_))) if is_tuple else STACKED


def _by_rule(let: ir.Let, scope: Scope) -> bool:
    varying = [arg for arg in let.expr.args if scope.layout(arg) is not SHARED]
    batcher = Batcher(lambda atom: atom not in varying)
    batcher.never_empty = True
    types = traits.leaf_types(*map(ir.type_of, (*varying, *let.targets)))
    if not all(isinstance(t, ty.TensorType) for t in types) or not batcher.has_rule(let):
        return False
    batcher.chunks.update((x, scope.value(x, _stacked(ir.type_of(x))).atom) for x in varying)
    args = tuple(x if x in varying else scope.value(x).atom for x in let.expr.args)
    batcher.batched(scope.out, replace(let, expr=replace(let.expr, args=args)))
    for var in let.targets:
        scope.env[var] = Batch(batcher.chunks[var], _stacked(ir.type_of(var)), ir.type_of(var))
    return True


def _structure(let: ir.Let, scope: Scope) -> bool:
    """What is being made for each item stays in that loop, unless it meets a stack."""
    expr = let.expr
    if any(map(scope.is_awaited, expr.args)):
        others = (scope.layout(arg) for arg in expr.args if not scope.is_awaited(arg))
        if {leaf for one in others for leaf in layouts.leaves(one)} <= {SHARED, LISTED}:
            return False
    if isinstance(expr, ir.Copy) and LISTED in layouts.leaves(scope.layout(expr.args[0])):
        if not traits.is_pure(let):
            return False
    values = [scope.value(arg) for arg in expr.args]
    if isinstance(expr, ir.Pack):
        values = [layouts.packed(scope.out, values, expr.names)]
    elif isinstance(expr, ir.Unpack):
        values = layouts.fields(scope.out, values[0])
    for var, value in zip(let.targets, values, strict=True):
        scope.define(var, value)
    return True


def _cons(let: ir.Let, scope: Scope) -> bool:
    (head, tail), (target,) = let.expr.args, let.targets
    item = layouts.join(scope.layout(head), getattr(scope.layout(tail), "item", SHARED))
    cell = scope.value(head, item).atom, scope.value(tail, Spine(item)).atom
    scope.out.lets.append(
        ir.Let(scope.bind([target], [Spine(item)]), ir.Construct(cell, CONS), let.span)
    )
    return True


def _on_lists(let: ir.Let, expr: ir.Prim, scope: Scope) -> bool:
    (source, *others), (target,), out = expr.args, let.targets, scope.out
    held = scope.layout(source)
    if held is LISTED or any(scope.layout(arg) is not SHARED for arg in others):
        return False
    x, args = scope.value(source), [scope.value(arg).atom for arg in others]
    if expr.op in ("unstack", "len", "getitem"):
        whole = x.atom if isinstance(held, Spine) else _swapped(out, x.atom)
        held = held if isinstance(held, Spine) else Spine(STACKED)
        layout: Layout = held if expr.op == "unstack" else SHARED if expr.op == "len" else held.item
        new = replace(expr, args=(whole, *args))
        out.lets.append(ir.Let(scope.bind([target], [layout]), new, let.span))
        return True
    if held != Spine(STACKED) or expr.op not in ("stack", "concatenate"):
        return False
    item, result = element_of(ir.type_of(x.atom)), ir.tensor_of(target)
    assert isinstance(item, ty.TensorType)
    if expr.op == "stack":
        made: ir.Atom = _swapped(out, out.prim("stack", [x.atom], traits.with_rows(item), axis=0))
    else:
        axis = expr.attrs["axis"] % result.rank + 1
        made = out.prim("concatenate", [x.atom], traits.with_rows(result), axis=axis)
    # Only the reshape gives an empty list its axis of items.
    shape = out.pack([scope.count, *out.sizes(made)[1:]])
    made = out.prim("reshape", [made, shape], ir.type_of(made))
    scope.define(target, Batch(made, STACKED, result))
    return True


def _swapped(out: Code, x: ir.Atom) -> ir.Var:
    first, second, *rest = (type_ := ir.tensor_of(x)).shape
    axes = (1, 0, *range(2, type_.rank))
    return out.prim("transpose", [x], ty.tensor((second, first, *rest), type_.dtype), axes=axes)


def _ragged_product(let: ir.Let, scope: Scope) -> bool:
    """The rows of all the items, however many each has, make one matrix."""
    (left, matrix), (target,), out = let.expr.args, let.targets, scope.out
    given, weights, result = (ir.tensor_of(x) for x in (left, matrix, target))
    if weights.rank != 2 or ir.quantized_of(matrix) or not (inner := weights.shape[0]).value:
        return False

    def flattened(step: Code, x: ir.Atom) -> list[ir.Atom]:
        x = step.typed(x, ty.tensor((*given.shape[:-1], inner), given.dtype))
        rows = step.computed(lambda x: ops.reshape(x, (-1, inner.value)), x)
        rows = step.typed(rows, ty.tensor((UNKNOWN, inner), given.dtype))
        return [rows, step.sizes(rows)[0], step.pack(step.sizes(x)[:-1])]

    def own_rows(step: Code, stop: ir.Atom, count: ir.Atom, leading: ir.Atom) -> list[ir.Atom]:
        bounds = step.prim("subtract", [stop, count], ty.INT), stop
        rows = step.prim("getitem", [product, *bounds], type_, index=((True, True, 1),))
        shape = step.pack([*step.unpack(leading), step.sizes(product)[1]])
        return [step.prim("reshape", [rows, shape], result)]

    if all(size.value is not None for size in given.shape[:-1]):
        fixed = ty.tensor((*given.shape[:-1], inner), given.dtype)
        (rows,) = layouts.one_by_one(
            out, scope.count, [scope.value(left)], lambda c, x: [c.typed(x, fixed)]
        )
        stacked = layouts.converted(out, rows, STACKED, scope.count).atom
        made = out.prim("matmul", [stacked, scope.value(matrix).atom], traits.with_rows(result))
        scope.define(target, Batch(made, STACKED, result))
        return True
    rows, counts, leading = layouts.one_by_one(out, scope.count, [scope.value(left)], flattened)
    assert rows.atom.type == list_of(rows.type)
    whole = out.prim("concatenate", [rows.atom], rows.type, axis=0)
    type_ = ty.tensor((UNKNOWN, result.shape[-1]), result.dtype)
    product = out.prim("matmul", [whole, scope.value(matrix).atom], type_)
    stops = counts._replace(atom=out.prim("cumsum", [counts.atom], INTS, axis=0))
    scope.define(target, *layouts.one_by_one(out, scope.count, [stops, counts, leading], own_rows))
    return True
