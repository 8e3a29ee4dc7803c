"""The names that printed IR uses beyond the public ones.

They are not for users' programs, but saved files hold them: none may go, or change its meaning.
Every operator is registered by `import relayish`, so that any process can read any file.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from relayish.diagnostics import error
from relayish.dsl import functions, text
from relayish.ops.record import REGISTRY

value, float_from_bits = text.value, text.float_from_bits


def function(inputs: Sequence[str] | None = None, /, **attrs: Any) -> Callable[[Any], Any]:
    return lambda definition: functions.from_python(definition, attrs, inputs)


def weight(name: str, type_: Any, **stored: Any) -> Any:
    hint = "ry.save keeps a model with its weights; ry.parse(text, weights) joins the two"
    raise error("unknown-name", f"printed IR does not hold the values of {name!r}", hint=hint)


def __getattr__(name: str) -> Any:
    if name not in REGISTRY or name == "poison":
        raise AttributeError(name)
    return text.operator(name)
