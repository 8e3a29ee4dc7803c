"""`torch.cond` and `torch.while_loop`, as a branch and a loop."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from relayish import ops
from relayish.diagnostics import Error, error
from relayish.formats.from_torch import places
from relayish.formats.from_torch.heap import Trimmer
from relayish.formats.from_torch.scalars import DTYPES, Scalar, as_dtype, scalar
from relayish.formats.importing import Traced
from relayish.ir import dtypes as dt

if TYPE_CHECKING:
    from relayish.formats.from_torch.tracer import Tracer

_MOST_PASSES = 100_000


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Inside, both functions call their operator at once, where they would first start dynamo."""
    original, thread = torch.compiler.is_dynamo_compiling, threading.get_ident()

    def is_compiling() -> bool:
        caller = sys._getframe(1)
        ours = threading.get_ident() == thread and caller.f_code.co_name in RULES
        return (ours and places.in_torch(caller)) or bool(original())

    torch.compiler.is_dynamo_compiling = is_compiling
    try:
        yield
    finally:
        torch.compiler.is_dynamo_compiling = original


def _example(leaf: Any) -> Any:
    return leaf.example if isinstance(leaf, Scalar) else leaf


def value_of(tracer: Tracer, leaf: Any) -> Traced:
    if isinstance(leaf, torch.Tensor | Scalar):
        return tracer.b.value(tracer.operand(leaf))
    if type(leaf) not in DTYPES:
        message = f"a branch or a loop gives tensors and numbers, not a {type(leaf).__name__}"
        raise tracer.b.error("type-mismatch", message)
    return as_dtype(tracer.b, leaf, DTYPES[type(leaf)])


def standing_for(tracer: Tracer, value: Traced | None, example: Any) -> Any:
    """A new tensor or number that holds the example, and is `value` in the model."""
    if not isinstance(example, torch.Tensor):
        plain = _example(example)
        return plain if value is None else scalar(tracer, value, plain, of_data=True)
    with tracer.watch.expecting():
        tensor = example.clone()
    tracer.aliases.add(tensor, value=value, lost=value is None)
    return tensor


@contextlib.contextmanager
def _inside(tracer: Tracer) -> Iterator[None]:
    tracer.aliases.depth += 1
    try:
        yield
    finally:
        tracer.aliases.depth -= 1


def _traced(tracer: Tracer, function: Callable[..., Any], args: Sequence[Any]) -> Any:
    try:
        with tracer:
            return function(*args)
    except Error:
        raise
    except Exception as cause:
        hint = "each side of a branch, and a loop's body, runs once: the example must suit them all"
        message = f"PyTorch fails on the example: {cause}"
        span = places.failure_span(cause.__traceback__)
        raise error("bad-argument", message, span, hint=hint) from cause


def _run(tracer: Tracer, function: Callable[..., Any], args: Sequence[Any]) -> Any:
    outer, tracer.passive = tracer.passive, True
    try:
        with tracer:
            return function(*args)
    finally:
        tracer.passive = outer


def _holds(tracer: Tracer, condition: Any) -> bool:
    with tracer.watch.expecting():
        return bool(_example(condition))


def _truth(tracer: Tracer, condition: Any) -> Any:
    value = value_of(tracer, condition)
    return value if value.element == dt.BOOL else ops.not_equal(value, 0)


def cond(tracer: Tracer, pred: Any, true_fn: Any, false_fn: Any, operands: Sequence[Any]) -> Any:
    taken = true_fn if _holds(tracer, pred) else false_fn
    if tracer.passive:
        return _run(tracer, taken, operands)
    layouts, results = set(), {}

    def side(function: Any) -> list[Traced]:
        with _inside(tracer):
            results[function] = _traced(tracer, function, operands)
            flat, layout = pytree.tree_flatten(results[function])
            layouts.add(layout)
            if len(layouts) > 1:
                raise tracer.b.error("branch-mismatch", "the branches' results differ in structure")
            return [value_of(tracer, leaf) for leaf in flat]

    values: Sequence[Traced | None] = ()
    with tracer.building():
        test = _truth(tracer, pred)
        values = tracer.b.branch(test, lambda: side(true_fn), lambda: side(false_fn))
    result = results[taken] if taken in results else _run(tracer, taken, operands)
    flat, layout = pytree.tree_flatten(result)
    lost: Sequence[Traced | None] = [None] * len(flat)
    pairs = zip(values or lost, flat, strict=True)
    return pytree.tree_unflatten([standing_for(tracer, *pair) for pair in pairs], layout)


def while_loop(
    tracer: Tracer, cond_fn: Any, body_fn: Any, carried: Sequence[Any], shared: Sequence[Any]
) -> Any:
    def call(function: Any, state: Sequence[Traced]) -> Any:
        args = [standing_for(tracer, *pair) for pair in zip(state, carried, strict=True)]
        return _traced(tracer, function, [*args, *shared])

    def body(*state: Traced) -> list[Traced]:
        flat = pytree.tree_leaves(call(body_fn, state))
        if len(flat) != len(state):
            message = f"this loop carries {len(state)} values, but its body gives {len(flat)}"
            raise tracer.b.error("loop-state", message)
        return [value_of(tracer, leaf) for leaf in flat]

    values: Sequence[Traced | None] = [None] * len(carried)
    if not tracer.passive:
        with tracer.building():
            initial = [value_of(tracer, leaf) for leaf in carried]
            with _inside(tracer):
                values = tracer.b.loop(initial, lambda *s: _truth(tracer, call(cond_fn, s)), body)
        if tracer.problems:
            raise Error(*tracer.problems.values())

    final = [standing_for(tracer, None, leaf) for leaf in carried]
    # What follows needs only an example of the loop's result, so an endless one may be cut short.
    for _ in range(_MOST_PASSES):
        if not _holds(tracer, _run(tracer, cond_fn, [*final, *shared])):
            break
        final = pytree.tree_leaves(_run(tracer, body_fn, [*final, *shared]))
    else:
        tracer.endless = True
    results = [standing_for(tracer, *pair) for pair in zip(values, final, strict=True)]
    return _like_carried(body_fn, results)


def _like_carried(body_fn: Any, flat: list[Any]) -> Any:
    """`torch.while_loop` hands its operator flat values; their nesting is in the body's closure."""
    cells = [cell.cell_contents for cell in getattr(body_fn, "__closure__", None) or ()]
    for layout in cells:
        if isinstance(layout, pytree.TreeSpec):
            return tuple(pytree.tree_unflatten(flat, layout)[0])
    return tuple(flat)


RULES: dict[str, Callable[..., Any]] = {"cond": cond, "while_loop": while_loop}


class InPython(TorchFunctionMode):
    """Runs both as the `if` and the `while` that torch defines them by, and traces nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._heap = Trimmer()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, torch._ops.HigherOrderOperator) or func.__name__ not in RULES:
            return self._heap.count(func(*args, **(kwargs or {})))
        with self:
            if func.__name__ == "cond":
                pred, true_fn, false_fn, operands = args
                return _copied((true_fn if pred else false_fn)(*operands))
            cond_fn, body_fn, carried, shared = args
            state = _copied(list(carried))
            while cond_fn(*state, *shared):
                state = pytree.tree_leaves(body_fn(*state, *shared))
            return _like_carried(body_fn, _copied(state))


def _copied(tree: Any) -> Any:
    """The results of a branch or a loop share no memory with its operands."""
    return pytree.tree_map_only(torch.Tensor, torch.clone, tree)
