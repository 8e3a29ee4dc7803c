"""A kernel is a frozen description that can write its own code. Equal ones share machine code.

Each is a native function from int64 words to one word, compiled once for a target and cached.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from llvmlite import ir as ll

from relayish.backend import codegen, linker
from relayish.backend.kernels.code import Code, shadow, start
from relayish.backend.kernels.vectors import WORD, Value
from relayish.backend.target import Target, host
from relayish.runtime import abi, image


class Kernel:
    @property
    def arity(self) -> int:
        raise NotImplementedError

    @property
    def title(self) -> str:
        return type(self).__name__.lower()

    def emit(self, code: Code, *args: Value) -> None:
        raise NotImplementedError

    @property
    def symbol(self) -> str:
        return _symbol(self)

    def needs(self) -> tuple[Kernel, ...]:
        """The kernels that this one calls."""
        return ()

    def module(self, target: Target) -> codegen.Module:
        module = codegen.Module(self.symbol, target)
        type_ = ll.FunctionType(WORD, [WORD] * self.arity)
        code, args = start(ll.Function(module, type_, self.symbol))
        self.emit(code, *args)
        if not code.builder.block.is_terminated:
            code.give()
        return module

    def job(self, target: Target) -> codegen.Job:
        return codegen.Job(self.symbol, lambda: self.module(target))

    def from_python(self) -> Callable[..., int]:
        """By itself, outside any model."""
        files = codegen.object_files([k.job(host()) for k in closure([self, *implied()])], host())
        exports = image.load(linker.link(files, {"alone": self.symbol}))
        return image.callable_at(exports["alone"], self.arity)


@dataclass(frozen=True)
class Routine(Kernel):
    """A kernel with no options."""

    name: str
    body: Callable[..., None] = field(repr=False)
    calls: tuple[Kernel, ...] = ()

    @property
    def arity(self) -> int:
        return self.body.__code__.co_argcount - 1

    @property
    def title(self) -> str:
        return self.name

    def needs(self) -> tuple[Kernel, ...]:
        return self.calls

    def emit(self, code: Code, *args: Value) -> None:
        self.body(code, *args)


def routine(*calls: Kernel) -> Callable[[Callable[..., None]], Routine]:
    return lambda body: Routine(body.__name__, body, calls)


@functools.cache
def _symbol(kernel: Kernel) -> str:
    return f"relayish_{kernel.title}_{hashlib.sha256(repr(kernel).encode()).hexdigest()[:32]}"


def implied() -> tuple[Kernel, ...]:
    """What any kernel may call without saying so: the debug mode's checks."""
    return (shadow().mark, shadow().unmark_block, shadow().check_lanes) if abi.DEBUG else ()


def closure(kernels: Iterable[Kernel]) -> list[Kernel]:
    """These and all that they call, each once."""
    found: dict[str, Kernel] = {}
    for kernel in (pending := list(kernels)):
        if kernel.symbol not in found:
            found[kernel.symbol] = kernel
            pending += kernel.needs()
    return list(found.values())
