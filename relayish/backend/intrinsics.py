"""What generated control code calls. Every value there is one int64 word.

A check that fails returns from inside LLVM, so numba sees straight-line code and compiles it fast.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from relayish.backend.kernels import heap, shadow, signals
from relayish.backend.kernels.code import Code
from relayish.backend.kernels.strided import Step
from relayish.backend.kernels.vectors import Value
from relayish.runtime import abi

__all__ = [
    "bound", "check", "element", "enter", "kernel", "leave", "load", "max", "min", "need",
    "pick", "planned", "poll", "position", "retain", "same", "scalar", "store", "tag", "times",
    "unless",
]  # fmt: skip


def _on_words(count: int, body: Callable[..., Any], name: str = "") -> Any:
    """An intrinsic of `count` words. `body` takes the code, a way to fail, and the words."""
    signature = types.int64(*[types.int64] * count)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        code = Code(builder)

        def fail(condition: Value, ws: Value, *report: Value) -> None:
            with cgutils.if_unlikely(builder, condition.raw):
                for slot, word in enumerate(report, heap.FAULT):
                    code.store(ws, slot, word)
                builder.ret(builder.function.ftype.return_type(1))

        result = body(code, fail, *map(code.word, args))
        return code.number(0 if result is None else result).raw

    typers: dict[int, Any] = {
        1: lambda _, a: (signature, generate),
        2: lambda _, a, b: (signature, generate),
        3: lambda _, a, b, c: (signature, generate),
        4: lambda _, a, b, c, d: (signature, generate),
        5: lambda _, a, b, c, d, e: (signature, generate),
    }
    typers[count].__name__ = name or body.__name__
    return intrinsic(typers[count])


def _define(body: Callable[..., Any]) -> Any:
    return _on_words(body.__code__.co_argcount - 2, body)


@_define
def load(k: Code, fail: Any, address: Value, slot: Value) -> Value:
    return k.load(address, slot)


@_define
def store(k: Code, fail: Any, address: Value, slot: Value, word: Value) -> None:
    k.store(address, slot, word)


@_define
def check(k: Code, fail: Any, ws: Value, site: Value, holds: Value, a: Value, b: Value) -> None:
    fail(holds == 0, ws, site, a, b)


@_define
def same(k: Code, fail: Any, ws: Value, site: Value, a: Value, b: Value) -> None:
    fail(a != b, ws, site, a, b)


@_define
def need(k: Code, fail: Any, ws: Value, site: Value, result: Value) -> Value:
    """The result of a kernel that gives -1 when it fails."""
    fail(result < 0, ws, site)
    return result


@_define
def unless(k: Code, fail: Any, ws: Value, failed: Value) -> None:
    """For a kernel that has reported its failure itself."""
    fail(failed != 0, ws)


@_define
def poll(k: Code, fail: Any, ws: Value) -> None:
    """Stands on every way back round a loop or a recursion."""
    k.store(ws, heap.PASSES, passes := k.load(ws, heap.PASSES) + 1)
    with k.when((passes & signals.PASSES_BETWEEN_LOOKS - 1) == 0, False):
        fail(k.call(signals.handle_signals, ws) != 0, ws, k.number(abi.INTERRUPTED))


@_define
def enter(k: Code, fail: Any, ws: Value, site: Value, frame: Value, most: Value) -> Value:
    """Count a new stack frame, which `allocate` may have failed to give."""
    k.store(ws, heap.DEPTH, depth := k.load(ws, heap.DEPTH) + 1)
    fail((frame < 0) | (depth > most), ws, site)
    return frame


@_define
def leave(k: Code, fail: Any, ws: Value, frame: Value) -> Value:
    """The frame below."""
    k.store(ws, heap.DEPTH, k.load(ws, heap.DEPTH) - 1)
    return k.load(frame, 2)


@_define
def position(k: Code, fail: Any, ws: Value, site: Value, index: Value, size: Value) -> Value:
    """An index, checked, and counted from the front."""
    fail((index < -size) | (index >= size), ws, site, index, size)
    return (index < 0).select(index + size, index)


@_define
def bound(k: Code, fail: Any, index: Value, size: Value, low: Value) -> Value:
    """A slice's bound, counted from the front and clamped. `low` is -1 for a backward slice."""
    return (index < 0).select(index + size, index).maximum(low).minimum(size + low)


@_define
def times(k: Code, fail: Any, a: Value, b: Value) -> Value:
    """The product of two sizes, which stops growing far beyond any memory."""
    pair = k.builder.umul_with_overflow(a.raw, b.raw)
    product, over = k.word(k.builder.extract_value(pair, 0)), k.builder.extract_value(pair, 1)
    large = product.like(over, "bool") | (product < 0) | (product > heap.SATURATED)
    return large.select(k.number(heap.SATURATED), product)


@_define
def pick(k: Code, fail: Any, condition: Value, yes: Value, no: Value) -> Value:
    return (condition != 0).select(yes, no)


# numba's own come as libraries to link.
max = _on_words(2, lambda k, fail, a, b: a.maximum(b), "max")
min = _on_words(2, lambda k, fail, a, b: a.minimum(b), "min")


@_define
def planned(k: Code, fail: Any, owner: Value, size: Value) -> Value:
    """In the debug mode, where a temporary with a planned place begins its life."""
    shadow.fresh(k, owner + heap.HEADER, size)
    return owner


@_define
def tag(k: Code, fail: Any, value: Value) -> Value:
    found = cgutils.alloca_once_value(k.builder, value.raw)
    with k.when(value >= heap.SMALL):
        k.builder.store((k.load(value, 1) >> 32).raw, found)
    return k.word(k.builder.load(found))


@_define
def retain(k: Code, fail: Any, block: Value) -> None:
    heap.add_reference(k, block)


@functools.cache
def scalar(op: str, dtypes: tuple[str, ...], to: str | None = None) -> Any:
    """An elementwise operator on scalars. Whether it can fail has been checked before."""

    def body(k: Code, fail: Any, *words: Value) -> Value:
        values = [word.from_word(dtype) for word, dtype in zip(words, dtypes, strict=True)]
        return Step(op, tuple(range(len(values))), to).apply(k, values).to_word()

    return _on_words(len(dtypes), body, op)


@functools.cache
def element(dtype: str) -> Any:
    """Reads the scalar at an address."""
    return _on_words(1, lambda k, fail, address: k.load(address, 0, dtype).to_word(), "element")


def kernel(symbol: str, arity: int) -> Any:
    return types.ExternalFunction(symbol, types.int64(*[types.int64] * arity))


def procedure(symbol: str) -> Any:
    """Another function of the control code. Its failure is its caller's."""
    return _on_words(2, lambda k, fail, ws, state: fail(k.call(symbol, ws, state) != 0, ws), symbol)
