"""Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from relayish import ops
from relayish.diagnostics import Error
from relayish.formats.from_onnx.graphs import call
from relayish.formats.from_onnx.lists import emitted
from relayish.formats.from_onnx.node import Node, converts
from relayish.formats.importing import Traced
from relayish.ops.padding import pad_axis

Ints = list[int] | None


def _is_true(value: Any) -> bool:
    return isinstance(value, Traced) and value.constant is not None and bool(value.constant.all())


def _never_breaks(n: Node, body: Any) -> bool:
    """Whether the body's condition is plainly true, or the one that it was given."""
    makers = {name: node for node in body.node for name in node.output}
    name = body.output[0].name
    while name in makers and makers[name].op_type == "Identity" and makers[name].input:
        name = makers.pop(name).input[0]
    if name in makers:
        maker, file = makers[name], n.scope.model.file
        values = [a.t for a in maker.attribute if maker.op_type == "Constant" and a.HasField("t")]
        return bool(values and file.array(values[0]).all())
    if name in [value.name for value in body.input]:
        return bool(name == body.input[1].name)
    _, weights = n.scope.model.prepared(body)
    return _is_true(weights[name] if name in weights else n.scope.values.get(name))


def _as_declared(n: Node, scalar: Any, declared: Any) -> Traced:
    """A body may take its counter and its condition as vectors of one element."""
    return n.reshape(scalar, [1] * len(declared.type.tensor_type.shape.dim))


@converts("Loop")
def _loop(n: Node, count: Traced | None, going: Traced | None, *initial: Any, body: Any) -> Any:
    """As in onnxruntime, the body's condition counts even where the node is given none."""
    b = n.b
    if len(body.input) < 2 + len(initial) or len(body.output) < 1 + len(initial):
        message = f"the body lacks inputs or outputs for this loop's {len(initial)} carried values"
        raise b.error("arity", message)
    limit = None if count is None else n.item(count)
    start = b.value(True) if going is None else n.scalar(going)
    counted = limit is not None and _never_breaks(n, body)
    if counted and not _is_true(start):
        limit = b.value(ops.where(start, limit, 0))
    flags = [] if counted else [start]

    def condition(i: Traced, *carried: Traced) -> Any:
        if limit is None:
            return carried[0]
        return i < limit if counted else ops.logical_and(i < limit, carried[0])

    def step(i: Traced, *carried: Traced) -> list[Any]:
        given = [_as_declared(n, v, d) for v, d in zip((i, True), body.input, strict=False)]
        with b.counting(i):
            again, *results = emitted(b, call(n, "body", [*given, *carried[len(flags) :]]))
        return [i + 1, *(n.scalar(again) for _ in flags), *results]

    length = None
    if counted and not b.dim(limit).unknown:
        length = limit if b.dim(limit).nonnegative else ops.maximum(limit, 0)
    return _iterate(n, [0, *flags, *emitted(b, initial)], condition, step, length)[1 + len(flags) :]


def _iterate(n: Node, initial: list[Any], condition: Any, step: Any, length: Any) -> list[Any]:
    """A loop. Where its first step changes a rank, as `0 + vector` does, that step comes before."""
    b, count = n.b, len(initial)
    try:
        return list(b.loop(initial, condition, step, length))
    except Error as failure:
        if (
            failure.diagnostics[0].code != "loop-state"
            or failure.diagnostics[0].labels[0].span != b.span
        ):
            raise
    first = [b.value(value) for value in initial]
    b.check(condition(*first), "this loop changes a rank in its first step, so it needs one")
    second = [b.value(value) for value in step(*first)]
    rest = b.loop(second[:count], condition, step, None if length is None else length - 1)
    rows = zip(second[count:], rest[count:], strict=True)
    return [*rest[:count], *(ops.concatenate([row[None], later]) for row, later in rows)]


def _each(n: Node, name: str, given: Ints, count: int) -> list[int]:
    if given and len(given) != count:
        raise n.invalid(f"`{name}` has {len(given)} items, and needs {count}")
    return given or [0] * count


def _sweep(n: Node, states: Sequence[Traced], xs: Sequence[Any], directions: Ints) -> list[Traced]:
    """Run the body along the first axis of each of `xs`."""
    backwards = _each(n, "scan_input_directions", directions, len(xs))
    inputs = [
        n.b.value(ops.flip(x, 0) if back else x) for x, back in zip(xs, backwards, strict=True)
    ]
    length = n.b.sizes(inputs[0])[n.axis(0, inputs[0].rank)]
    for x in inputs[1:]:
        # The broadcast only compares the lengths, and has the origin of each if they differ.
        n.b.value(ops.broadcast_to(x, [length, *n.b.sizes(x)[1:]]))
        n.b.check(x.shape[0] == length, "the inputs of this Scan differ in length")

    def step(i: Traced, *carried: Traced) -> list[Any]:
        with n.b.counting(i):
            return [i + 1, *emitted(n.b, call(n, "body", [*carried, *(x[i] for x in inputs)]))]

    return n.b.loop([0, *states], lambda i, *_: i < length, step, length)[1:]


@converts("Scan", directions=(0, 1), scan_input_directions=(0, 1), scan_output_directions=(0, 1))
def _scan(
    n: Node, *operands: Any, body: Any, num_scan_inputs: int, directions: Ints = None,
    scan_input_axes: Ints = None, scan_input_directions: Ints = None,
    scan_output_axes: Ints = None, scan_output_directions: Ints = None,
) -> Any:  # fmt: skip
    lengths, operands = (operands[0], operands[1:]) if n.opset < 9 else (None, operands)
    if not 0 < num_scan_inputs <= len(operands):
        raise n.invalid(f"`num_scan_inputs` is {num_scan_inputs}, of {len(operands)} inputs")
    states, xs = operands[:-num_scan_inputs], operands[-num_scan_inputs:]
    if n.opset < 9:
        return _batched_scan(n, lengths, states, xs, directions)
    axes = _each(n, "scan_input_axes", scan_input_axes, len(xs))
    moved = [ops.moveaxis(x, axis, 0) if axis else x for x, axis in zip(xs, axes, strict=True)]
    results: list[Any] = _sweep(n, states, moved, scan_input_directions)
    count = len(results) - len(states)
    axes = _each(n, "scan_output_axes", scan_output_axes, count)
    backwards = _each(n, "scan_output_directions", scan_output_directions, count)
    for i, (axis, back) in enumerate(zip(axes, backwards, strict=True), len(states)):
        y = ops.flip(results[i], 0) if back else results[i]
        results[i] = ops.moveaxis(y, 0, axis) if axis else y
    return results


def _batched_scan(
    n: Node,
    lengths: Traced | None,
    states: Sequence[Traced],
    xs: Sequence[Traced],
    directions: Ints,
) -> list[Traced]:
    """Opset 8's form: each row of a batch is scanned alone, and its outputs padded with zeros."""
    batch, steps = n.b.sizes(xs[0])[:2]
    if lengths is not None:
        n.b.check(ops.all((lengths >= 0) & (lengths <= steps)), "a length is outside the sequence")

    def row(i: Traced) -> list[Any]:
        inputs = [x[i] if lengths is None else x[i, : lengths[i]] for x in xs]
        results: list[Any] = _sweep(
            n, [n.b.value(state[i]) for state in states], inputs, directions
        )
        for k, y in enumerate(results[len(states) :] if lengths is not None else (), len(states)):
            sizes = n.b.sizes(y)
            padded = pad_axis(y, list(sizes), 0, 0, steps - sizes[0], ops.astype_like(0, y))
            results[k] = padded.reshape((steps, *sizes[1:]))
        return [i + 1, *results]

    return n.b.loop([0], lambda i: i < batch, row, batch)[1:]
