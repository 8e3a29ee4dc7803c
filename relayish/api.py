"""The public functions."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from relayish import formats, limits
from relayish.ir import types as ty
from relayish.ir.module import Module, definition_of

if TYPE_CHECKING:
    from relayish.driver.compiled import Compiled
    from relayish.driver.interpreted import Interpreted


def infer(f: Any, /, *args: Any, **kwargs: Any) -> ty.FuncType:
    """The type of `f`: general with no arguments, specific with example values or types.

    It has `.params` and `.result`; a tensor's type has `.shape` and `.dtype`.
    """
    from relayish.driver.binding import Binding

    if not args and not kwargs:
        from relayish.typeinfer.ranks import likeliest

        likeliest((general := Binding(f).in_general()).typed)  # It raises if no rank will do.
        return general.signature()
    return Binding(f, lenient=True).check(args, kwargs).signature()


def interpret(f: Any, params: Mapping[str, Any] | None = None) -> Interpreted:
    """A callable that runs `f` on the reference interpreter. `params` binds arguments by name."""
    from relayish.driver.interpreted import Interpreted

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
    from relayish.dsl import text

    with limits.reporting_memory("to hold this module's weights"):
        return Module(text.parse(source, dict((weights or {}).items())))


def save(m: Any, path: str | os.PathLike[str], recurrence: str = "fused") -> None:
    """Write a module or a function, with its weights, in the format that the extension names.

    `recurrence` is the form of recurrent layers: "fused", "loop" or "unrolled". If saving fails,
    the file that was at `path` is left whole.
    """
    formats.save(m if isinstance(m, Module) else Module(definition_of(m)), path, recurrence)


def load(path: str | os.PathLike[str], *, stateful: bool = False) -> Module:
    """Read a model file, in the format that its extension names. No code from it is run.

    With `stateful`, what a TFLite, Circle or Keras file keeps between calls is one more input,
    `state`, and one more output, both last. `module.initial_state` is the first.
    """
    return formats.load(path, stateful)
