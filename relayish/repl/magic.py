"""`%relayish COMMAND` in IPython and Jupyter: the prompt's commands, on the notebook's names."""

from __future__ import annotations

import contextlib
from typing import Any

from relayish.diagnostics import error
from relayish.repl.debugging import Abandoned
from relayish.repl.session import Session

_COMMANDS = ("type", "ir", "source", "explain", "time", "compare", "nan", "load")


def register(shell: Any) -> None:
    session = Session(shell.user_ns)

    def relayish(line: str) -> None:
        """%relayish type|ir|source|explain|time|compare|nan|load ..., as in `relayish repl`."""
        text = line.strip().removeprefix(":")
        word = text.split(" ")[0]
        if word not in _COMMANDS or text.split() in (["nan", "on"], ["nan", "off"]):
            message = f"%relayish takes one of {', '.join(_COMMANDS)}, and then a model or a call"
            raise error("bad-argument", message, hint="stepping needs `relayish repl`")
        with contextlib.suppress(Abandoned):
            session.perform(":" + text)

    shell.register_magic_function(relayish, "line")
