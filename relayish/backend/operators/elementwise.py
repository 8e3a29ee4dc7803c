"""Elementwise operators: scalars in line, and tensors as one loop for a whole fused group."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from relayish.backend import words as w
from relayish.backend.builder import Builder, strided
from relayish.backend.kernels.rows import REDUCTIONS, Rows
from relayish.backend.kernels.strided import Step, work_of
from relayish.backend.layout import Held, Tensor, memory_order, to_word
from relayish.backend.operators.use import Use, joint_shape, lowers, stretch
from relayish.backend.operators.views import axes_of, merged, viewed
from relayish.backend.words import Word
from relayish.ir import dtypes as dt
from relayish.ir import graph
from relayish.ir import nodes as ir
from relayish.ops.elementwise import DIVISION_BY_ZERO, NEGATIVE_POWER
from relayish.ops.record import REGISTRY, Family, fails_on_values, normal_axes

_AS_IN_PYTHON = {
    "add",
    "subtract",
    "multiply",
    "less",
    "less_equal",
    "greater",
    "greater_equal",
    "equal",
    "not_equal",
}


def _dtype(expr: ir.Prim) -> str | None:
    return expr.attrs["dtype"].name if expr.attrs else None


def _repeats_nothing(x: Tensor) -> bool:
    return all(size == 1 or stride != 0 for size, stride in zip(x.shape, x.strides, strict=True))


def _message(expr: ir.Prim) -> str:
    return NEGATIVE_POWER if expr.op == "power" else DIVISION_BY_ZERO


@lowers(*(name for name, op in REGISTRY.items() if op.family is Family.ELEMENTWISE))
def _one(use: Use) -> Held:
    b, expr = use.b, use.expr
    target = ir.Var("", use.result)
    if ir.tensor_of(target).rank:
        return group(b, [ir.Let((target,), expr, b.span)], [target], use.lookup)[0]
    words = [use.value(i) for i in range(len(expr.args))]
    dtypes = tuple(use.type(i).element for i in range(len(words)))
    if fails_on_values(expr):
        holds = w.compare(words[1], ">=" if expr.op == "power" else "!=", 0)
        b.check(holds, "arithmetic", _message(expr))
    if dtypes[0] == dt.INT64 and (size := _of_sizes(b, expr.op, words)) is not None:
        return size
    if (
        expr.op in _AS_IN_PYTHON
        and dtypes[0] == dt.INT64
        and all(abs(x) < 2**62 for x in words if isinstance(x, int))
    ):
        return b.let(w.apply(graph.BINARY[expr.op], *words), pure=True)
    name = "_".join(filter(None, (expr.op, dtypes[-1], _dtype(expr))))
    return b.let(
        b.helper(name, f"scalar({expr.op!r}, {dtypes}, {_dtype(expr)!r})", *words), pure=True
    )


def _of_sizes(b: Builder, op: str, words: Sequence[Word]) -> Word | None:
    """Arithmetic whose result can stay a term, so that equal sizes are still seen to be."""
    first, last = words[0], words[-1]
    if (op == "abs" and b.is_size(first)) or (op in ("multiply", "floor_divide") and last == 1):
        return first
    if op == "multiply" and first == 1:
        return last
    if op in ("add", "subtract") and isinstance(last, int) and b.is_size(first):
        result = w.add(first, last if op == "add" else -last)
        return result if abs(result if isinstance(result, int) else result.offset) < 2**31 else None
    return None


def group(
    b: Builder,
    lets: Sequence[ir.Let],
    results: Sequence[ir.Atom],
    lookup: Callable[[ir.Atom], Held],
) -> tuple[Held, ...]:
    """Operators that all give one shape, or reduce its last axes, as one kernel."""
    made = {let.targets[0] for let in lets}
    inputs = list(
        dict.fromkeys(
            a
            for let in lets
            for a in let.expr.args
            if a not in made and not isinstance(a, ir.Const)
        )
    )
    values = {atom: lookup(atom) for atom in inputs}
    shapes: dict[ir.Atom, Sequence[Word]] = {a: getattr(v, "shape", ()) for a, v in values.items()}
    numbers: dict[ir.Atom, int] = {atom: number for number, atom in enumerate(inputs)}
    steps, span = list[Step](), b.span
    full: Sequence[Word] = ()
    depth = 0
    for let in lets:
        expr, (target,) = let.expr, let.targets
        assert isinstance(expr, ir.Prim)
        b.span, numbers[target] = let.span, len(inputs) + len(steps)
        if expr.op in REDUCTIONS:
            full = shapes[expr.args[0]]
            depth = len(normal_axes(expr.attrs["axis"], len(full)))
            shapes[target] = [*full[:-depth], *[1] * depth * expr.attrs.get("keepdims", True)]
            steps.append(Step(expr.op, (numbers[expr.args[0]],), ir.tensor_of(target).element))
            continue
        shape = joint_shape(b, [(shapes.get(a, ()), ir.tensor_of(a).shape) for a in expr.args])
        declared = ir.tensor_of(target).shape
        shapes[target] = [
            s if d.value is None else b.same(s, d.value)
            for s, d in zip(shape, declared, strict=True)
        ]
        args = tuple(
            (a.value.dtype.name, to_word(a.value)) if isinstance(a, ir.Const) else numbers[a]
            for a in expr.args
        )
        steps.append(Step(expr.op, args, _dtype(expr)))
    b.span, shape = span, list(full or shapes[lets[-1].targets[0]])
    operands: list[Tensor | tuple[str, Word]] = []
    for atom, value in values.items():
        type_ = ir.tensor_of(atom)
        assert not isinstance(value, tuple)
        operands.append(
            stretch(b, value, type_.shape, shape)
            if isinstance(value, Tensor)
            else (type_.element, value)
        )
    if depth:
        outputs = [b.empty(ir.tensor_of(result).element, shapes[result]) for result in results]
        _by_rows(b, shape, depth, operands, outputs, steps, [numbers[r] for r in results])
        return tuple(map(b.result, outputs))
    # Results lie in memory as the first whole operand does, so a transposed one is not gathered.
    whole = (x for x in operands if isinstance(x, Tensor) and _repeats_nothing(x))
    order = next(map(memory_order, whole), list(range(len(shape))))
    outputs = [b.empty_like(ir.tensor_of(result).element, shape, order) for result in results]
    # An operator that can fail is never fused, so it is the only one here.
    can_fail = isinstance(last := lets[-1].expr, ir.Prim) and fails_on_values(last)
    call = b.map(shape, operands, outputs, steps, [numbers[r] for r in results], can_fail)
    owners = [t.owner for t in (*operands, *outputs) if isinstance(t, Tensor)]
    if can_fail and isinstance(last, ir.Prim):
        b.check(w.compare(b.let(call, owners), "==", 0), "arithmetic", _message(last))
    else:
        b.do(call, owners)
    return tuple(map(b.result, outputs))


def _by_rows(
    b: Builder,
    shape: Sequence[Word],
    depth: int,
    inputs: Sequence[Tensor | tuple[str, Word]],
    outputs: Sequence[Tensor],
    steps: Sequence[Step],
    results: Sequence[int],
) -> None:
    """The last `depth` axes of `shape` are a row. An output has them, or 1s, or nothing there."""
    outer, length = shape[:-depth], w.times(*shape[-depth:])

    def as_rows(x: Tensor) -> Tensor:
        inner = merged(axes_of(x)[len(outer) :])
        if len(inner) > 1:
            return as_rows(b.dense(x))
        return viewed(x, 0, [*axes_of(x)[: len(outer)], (length, inner[0][1] if inner else 0)])

    operands = [as_rows(x) if isinstance(x, Tensor) else x for x in (*inputs, *outputs)]
    sizes, described, args = strided([*outer, length], operands, keep_last=True)
    kernel = Rows(b.unit.vectors, sizes, described, tuple(steps), tuple(results))
    rooms = (b.unit.threads * len(kernel.kept), w.add(length, 16))
    room = b.empty(dt.INT64, rooms) if kernel.kept else outputs[0]
    owners = [t.owner for t in (*operands, room) if isinstance(t, Tensor)]
    work = w.times(*shape, work_of(steps, len(operands))) if len(sizes) > 1 else 0
    b.do(b.shared(kernel, work, *args, room.address), owners)
