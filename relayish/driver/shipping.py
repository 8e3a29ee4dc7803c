"""Sends a model to another process: its program and weights go, and its machine code does not.

The receiver compiles for its own processor. It keeps the latest models that it was sent, so that
a scheduler may send one again with every task.
"""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from relayish.diagnostics import error
from relayish.ir import nodes as ir
from relayish.ir.equality import same_program
from relayish.ir.linker import Definition, Linker, Parameters, link, option_key
from relayish.ir.module import Module, program_in

_MOST_KEPT = 8
_received: dict[str, Any] = {}


class _Default:
    """Stands for a default that is no plain constant. The program already holds it."""


class Shipped(Definition):
    """A function as it was linked when its model was made, with its bound options fixed.

    Other options need the function itself, which the receiver may or may not be able to import.
    """

    def __init__(self, original: Definition, bound: Mapping[str, Any], program: ir.Program) -> None:
        self.name, self._module = original.name, Module(program)
        parameters = original.parameters.without(bound)
        defaults = {
            name: value if isinstance(value, bool | int | float | str | None) else _Default()
            for name, value in parameters.defaults.items()
        }
        self._parameters = replace(parameters, defaults=defaults)
        try:
            self._original = pickle.dumps((original, dict(bound)))
        except (pickle.PicklingError, TypeError, AttributeError, KeyError, RecursionError):
            self._original = b""

    @property
    def parameters(self) -> Parameters:
        return self._parameters

    def link(self, linker: Linker, options: Mapping[str, Any]) -> str:
        usual = self._parameters.defaults
        if option_key(sorted(options.items())) == option_key(sorted(usual.items())):
            return self._module.link(linker, {})
        try:
            original, bound = pickle.loads(self._original)
        except (EOFError, ImportError, AttributeError):
            raise self._refusal("its function cannot be imported here") from None
        fixed = {**{name: original.parameters.defaults[name] for name in usual}, **bound}
        if not same_program(link(original, fixed)[0], program_in(self._module)):
            raise self._refusal("its function, or an array that it names, is different here")
        given = {k: fixed[k] if isinstance(v, _Default) else v for k, v in options.items()}
        name: str = original.link(linker, {**bound, **given})
        return name

    def _refusal(self, cause: str) -> Exception:
        message = f"the unpickled `{self.name}` cannot take other options: {cause}"
        return error("bad-argument", message, hint="give them in `params` before pickling")


def receive(token: str, kind: type, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if (model := _received.get(token)) is None:
        made = kind(*arguments, **keywords)
        made._token = token
        model = _received.setdefault(token, made)
    for stale in list(_received)[:-_MOST_KEPT]:
        _received.pop(stale, None)
    return model
