"""The public functions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from relayish.driver.callables import Interpreted
from relayish.dsl import text
from relayish.ir import types as ty
from relayish.ir.builder import Function
from relayish.ir.graph import Node
from relayish.ir.linker import Definition, as_array
from relayish.ir.module import Module

if TYPE_CHECKING:
    from relayish.driver.compiled import Compiled


def infer(f: Any, /, *args: Any, **kwargs: Any) -> ty.FuncType:
    """The type of `f`: general with no arguments, specific with example values or types.

    It has `.params` and `.result`; a tensor's type has `.shape` and `.dtype`.
    """
    specific = bool(args or kwargs)
    model = Interpreted(f, None, lenient=specific)
    return (model._check(args, kwargs)[1] if specific else model._plain.general).signature()


def interpret(f: Any, params: Mapping[str, Any] | None = None) -> Interpreted:
    """A callable that runs `f` on the reference interpreter. `params` binds arguments by name."""
    return Interpreted(f, params)


def compile(
    f: Any, params: Mapping[str, Any] | None = None, threads: int | None = None
) -> Compiled:
    """A callable that runs `f` as native code. `params` binds arguments by name, as weights.

    Code is made at the first call, for its ranks and dtypes; the sizes that the weights leave open
    stay open. `threads` is the most that it may use.
    """
    from relayish.driver.compiled import Compiled

    return Compiled(f, params, threads)


def parse(source: str, weights: Mapping[str, Any] | None = None) -> Module:
    """Read printed IR, or other DSL source, without running it. The last function is the entry."""
    return Module(text.parse(source, {k: as_array(v) for k, v in (weights or {}).items()}))


Definition.run = lambda f, args, kwargs: Interpreted(f, None, lenient=True)(*args, **kwargs)
Node.evaluate = lambda node: Interpreted(Function([], node), None)()
