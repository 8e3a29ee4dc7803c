"""Questions that passes ask about a binding in core."""

from __future__ import annotations

from collections.abc import Sequence

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.dims import ONE, UNKNOWN, Dim
from relayish.ops.randomness import FRESH
from relayish.ops.record import REGISTRY, Family, fails_on_values

_ANY_SHAPE = {"transpose", "shape", "prepack", "sum", "prod", "any", "all", "len", "fake_quantize"}


def family(let: ir.Let) -> Family | None:
    return REGISTRY[let.expr.op].family if isinstance(let.expr, ir.Prim) else None


def is_op(expr: ir.Expr | None, *names: str) -> bool:
    return isinstance(expr, ir.Prim) and expr.op in names


def is_pure(let: ir.Let) -> bool:
    """Whether it may be dropped if unused: it ends, and no value of its operands makes it fail."""
    if isinstance(let.expr, ir.Prim):
        return not fails_on_values(let.expr) and not _checks_sizes(let, strictly=True)
    if isinstance(let.expr, ir.Copy):
        return not narrows(ir.type_of(let.expr.args[0]), ir.type_of(let.targets[0]))
    return isinstance(let.expr, ir.Pack | ir.Unpack | ir.Construct | ir.Closure)


def is_safe(let: ir.Let) -> bool:
    """Whether it may run where it would not have: it cannot fail, not even on a size."""
    return is_pure(let) and not _checks_sizes(let, strictly=False)


def prints(program: ir.Program) -> bool:
    """If so, all its work stays in the order in which it is written."""
    exprs = (let.expr for f in program.functions.values() for let in walk.all_lets(f.body))
    return any(map(is_print, exprs))


def draws(program: ir.Program) -> bool:
    """If so, no two items or calls may share their work."""
    exprs = (let.expr for f in program.functions.values() for let in walk.all_lets(f.body))
    return any(is_op(expr, FRESH) for expr in exprs)


def has_effect(expr: ir.Expr) -> bool:
    return isinstance(expr, ir.Prim) and REGISTRY[expr.op].effect


def is_print(expr: ir.Expr) -> bool:
    return isinstance(expr, ir.Prim) and expr.op == "show" and not expr.attrs["raises"]


def alone(let: ir.Let) -> ir.Block:
    return ir.Block((let,), ir.Exit(ir.Jump.NONE))


def is_assertion(let: ir.Let) -> bool:
    if not isinstance(let.expr, ir.If) or let.targets:
        return False
    jumps = {side.exit.jump for side in walk.blocks_of(let.expr) if not side.lets}
    return jumps == {ir.Jump.YIELD, ir.Jump.RAISE}


def is_guard(let: ir.Let) -> bool:
    """Whether the program can choose here not to go on: by an exit, an `assert` or in a call."""
    if not walk.blocks_of(let.expr):
        return isinstance(let.expr, ir.Call | ir.Apply)
    jumps = (ir.Jump.RAISE, ir.Jump.RETURN, ir.Jump.BREAK, ir.Jump.CONTINUE)
    calls = (isinstance(inner.expr, ir.Call | ir.Apply) for inner in walk.all_lets(alone(let)))
    return any(walk.exits(alone(let), *jumps)) or any(calls)


def failures(block: ir.Block) -> int:
    """The number of places in it where a value can cause an error."""
    plain = (let for let in walk.all_lets(block) if not walk.blocks_of(let.expr))
    return sum(not is_pure(let) for let in plain) + len(list(walk.exits(block, ir.Jump.RAISE)))


def can_stop(let: ir.Let) -> bool:
    """Whether what follows it may not run, so that nothing else that can fail may pass it."""
    return is_guard(let) or failures(alone(let)) > 0


def _checks_sizes(let: ir.Let, strictly: bool) -> bool:
    """With `strictly`, only a check of an open size against a fixed one counts."""
    expr = let.expr
    if not isinstance(expr, ir.Prim) or expr.op in _ANY_SHAPE:
        return False
    # An operand has the same sizes as itself.
    operands = dict.fromkeys(expr.args) if family(let) is Family.ELEMENTWISE else expr.args
    types = [ir.type_of(arg) for arg in operands]
    tensors = [t for t in types if isinstance(t, ty.TensorType) and t.rank]
    if family(let) is Family.ELEMENTWISE:
        result = ir.tensor_of(let.targets[0])
        if any(narrows_sizes(t.shape[::-1], result.shape[::-1]) for t in tensors):
            return True
        rank = 0 if strictly else result.rank
        axes = ([t.shape[-i] for t in tensors if t.rank >= i] for i in range(1, rank + 1))
        return any(sum(size.value is None for size in axis) > 1 for axis in axes)
    if expr.op == "matmul" and tensors[1].rank <= 2:
        inner = [size.value is None for size in (tensors[0].shape[-1], tensors[1].shape[0])]
        return inner[0] != inner[1] if strictly else any(inner)
    if strictly or expr.op in ("getitem", "unstack"):
        return False
    sizes = [size for t in (*types, ir.type_of(let.targets[0])) for size in ty.dims_in(t)]
    given = expr.op in ("reshape", "broadcast_to", "stretch")
    return given or any(size.value is None for size in sizes)


def narrows_sizes(given: Sequence[Dim], wanted: Sequence[Dim]) -> bool:
    pairs = zip(given, wanted, strict=False)
    return any(a.value is None and b.value is not None for a, b in pairs)


def narrows(given: ty.Type, wanted: ty.Type) -> bool:
    """Whether `wanted` fixes a size that `given` leaves open."""
    return narrows_sizes(list(ty.dims_in(given)), list(ty.dims_in(wanted)))


def broadcast_type(a: ty.TensorType, b: ty.TensorType) -> ty.TensorType:
    rank = max(a.rank, b.rank)
    shapes = [(ONE,) * (rank - t.rank) + t.shape for t in (a, b)]
    sizes = [
        y if x == 1 or (x.value is None and y != 1) else x for x, y in zip(*shapes, strict=True)
    ]
    return ty.tensor(sizes, a.dtype)


def with_rows(type_: ty.TensorType) -> ty.TensorType:
    return ty.tensor((UNKNOWN, *type_.shape), type_.dtype)


def leaf_types(*types: ty.Type) -> list[ty.Type]:
    """The types, with each tuple replaced by what is in it."""
    return [x for t in types for x in (leaf_types(*t.fields) if type(t) is ty.TupleType else [t])]


def size(block: ir.Block) -> int:
    return sum(1 for _ in walk.all_lets(block))


def definitions(block: ir.Block) -> dict[ir.Atom, ir.Let]:
    return {target: let for let in walk.all_lets(block) for target in let.targets}
