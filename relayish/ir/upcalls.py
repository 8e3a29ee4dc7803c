"""The three things that the IR's objects ask of the layers above, which it may not import."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any


def _on_use(module: str, name: str) -> Callable[..., Any]:
    return lambda *args: getattr(importlib.import_module(f"relayish.{module}"), name)(*args)


interpret = _on_use("driver.interpreted", "call")
"""A definition is called on plain values."""
evaluate = _on_use("driver.interpreted", "evaluate")
"""An operator is applied to plain values."""
html: Callable[[Any], str] = _on_use("display.notebook", "html")
"""Jupyter shows a definition, or what `ry.compile` or `ry.interpret` gave."""
