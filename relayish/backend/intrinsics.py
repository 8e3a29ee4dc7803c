"""What generated control code calls. Every value there is one int64 word.

A check that fails returns from inside LLVM, so numba sees straight-line code and compiles it fast.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from relayish.backend.kernels import heap, shadow, signals
from relayish.backend.kernels.code import Code
from relayish.backend.kernels.strided import Step
from relayish.backend.kernels.vectors import Value
from relayish.runtime import abi

__all__ = [
    "abs", "bound", "check", "element", "enter", "kernel", "leave", "load", "max", "min", "need",
    "pick", "planned", "poll", "position", "retain", "same", "scalar", "store", "tag", "times",
    "unless",
]  # fmt: skip


class Intrinsic(NamedTuple):
    """`body` takes the code, a way to fail, and the words. With no body it is a call by name."""

    name: str
    body: Callable[..., Any] | None = None
    can_fail: bool = False
    """If so, its result is never negative."""

    def inline(self, k: Code, words: list[Value], leave: Callable[[], None]) -> Value:
        """`leave` ends the function, after a failure."""

        def fail(condition: Value, ws: Value, *report: Value) -> None:
            with k.when(condition, False):
                for slot, word in enumerate(report, heap.FAULT):
                    k.store(ws, slot, word)
                leave()

        if self.body is None:
            return k.call(self.name, *words)
        result = self.body(k, fail, *words)
        return k.number(0 if result is None else result)

    def outlined(self, k: Code, words: list[Value]) -> Value:
        """A call, which gives -1 for a failure. It is far less for LLVM to compile."""
        name = self.name if self.body is None else f"intrinsic.{self.name}"
        if self.body is not None and name not in k.builder.module.globals:
            inner, params = k.function(name, len(words))
            inner.give(self.inline(inner, params, lambda: inner.give(-1)))
        return k.call(name, *words)


def _define(body: Callable[..., Any]) -> Intrinsic:
    return Intrinsic(body.__name__, body)


def _failing(body: Callable[..., Any]) -> Intrinsic:
    return Intrinsic(body.__name__, body, can_fail=True)


@_define
def load(k: Code, fail: Any, address: Value, slot: Value) -> Value:
    return k.load(address, slot)


@_define
def store(k: Code, fail: Any, address: Value, slot: Value, word: Value) -> None:
    k.store(address, slot, word)


@_failing
def check(k: Code, fail: Any, ws: Value, site: Value, holds: Value, a: Value, b: Value) -> None:
    fail(holds == 0, ws, site, a, b)


@_failing
def same(k: Code, fail: Any, ws: Value, site: Value, a: Value, b: Value) -> None:
    fail(a != b, ws, site, a, b)


@_failing
def need(k: Code, fail: Any, ws: Value, site: Value, result: Value) -> Value:
    """The result of a kernel that gives -1 when it fails."""
    fail(result < 0, ws, site)
    return result


@_failing
def unless(k: Code, fail: Any, ws: Value, failed: Value) -> None:
    """For a kernel that has reported its failure itself."""
    fail(failed != 0, ws)


@_failing
def poll(k: Code, fail: Any, ws: Value) -> None:
    """Stands on every way back round a loop or a recursion."""
    if k.target.standalone:
        return
    k.store(ws, heap.PASSES, passes := k.load(ws, heap.PASSES) + 1)
    with k.when((passes & signals.PASSES_BETWEEN_LOOKS - 1) == 0, False):
        fail(k.call(signals.handle_signals, ws) != 0, ws, k.number(abi.INTERRUPTED))


@_failing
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


@_failing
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
    return heap.times(k, a, b)


@_define
def pick(k: Code, fail: Any, condition: Value, yes: Value, no: Value) -> Value:
    return (condition != 0).select(yes, no)


abs = Intrinsic("abs", lambda k, fail, a: a.maximum(-a))
max = Intrinsic("max", lambda k, fail, a, b: a.maximum(b))
min = Intrinsic("min", lambda k, fail, a, b: a.minimum(b))
QUOTIENT = Intrinsic("quotient", lambda k, fail, a, b: (b == 0).select(k.number(0), a // b))
REMAINDER = Intrinsic("remainder", lambda k, fail, a, b: a % b)


@_define
def planned(k: Code, fail: Any, owner: Value, size: Value) -> Value:
    """In the debug mode, where a temporary with a planned place begins its life."""
    shadow.fresh(k, owner + heap.HEADER, size)
    return owner


@_define
def tag(k: Code, fail: Any, value: Value) -> Value:
    found = k.variable(value)
    with k.when(value >= heap.SMALL):
        found.set(k.load(value, 1) >> 32)
    return found.get()


@_define
def retain(k: Code, fail: Any, block: Value) -> None:
    heap.add_reference(k, block)


@functools.cache
def scalar(op: str, dtypes: tuple[str, ...], to: str | None = None) -> Any:
    """An elementwise operator on scalars. Whether it can fail has been checked before."""

    def body(k: Code, fail: Any, *words: Value) -> Value:
        values = [word.from_word(dtype) for word, dtype in zip(words, dtypes, strict=True)]
        return Step(op, tuple(range(len(values))), to).apply(k, values).to_word()

    return Intrinsic("_".join([op, *dtypes, to or ""]), body)


@functools.cache
def element(dtype: str) -> Any:
    """Reads the scalar at an address."""
    return Intrinsic(f"element_{dtype}", lambda k, fail, at: k.load(at, 0, dtype).to_word())


def kernel(symbol: str, arity: int) -> Intrinsic:
    return Intrinsic(symbol)


def procedure(symbol: str) -> Intrinsic:
    """Another function of the control code. Its failure is its caller's."""
    return Intrinsic(
        symbol, lambda k, fail, ws, state: fail(k.call(symbol, ws, state) != 0, ws), True
    )
