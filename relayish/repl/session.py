"""Reads entries and carries them out: Python, or a command that starts with a colon."""

from __future__ import annotations

import ast
import io
import itertools
import sys
import textwrap
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

import relayish as ry
from relayish import prelude
from relayish.diagnostics import error, render, suggest
from relayish.display.values import result_text
from relayish.ir import graph
from relayish.loading.models import Subject, is_model, seeded, subject_of
from relayish.loading.usercode import placed, remember, report_of
from relayish.repl import commands
from relayish.repl.debugging import Abandoned, Debugging
from relayish.repl.reading import PipeReader, Reader

_PYTHONS_OWN = ("range", "sum", "zip")
"""Models use these as Python's, so code from a file must mean the same at the prompt."""
_entries = itertools.count(1)


def starting_names() -> dict[str, Any]:
    names = {name: getattr(prelude, name) for name in prelude.__all__ if name not in _PYTHONS_OWN}
    names |= {"ry": ry, "ops": ry.ops, "nn": ry.nn, "np": np, "prelude": prelude}
    names |= {"Tensor": ry.Tensor, "Record": ry.Record}
    return {"__name__": "__main__", **names}


class Session:
    """`reader` is None where nobody can answer a prompt, as in a notebook."""

    def __init__(self, names: dict[str, Any], reader: Reader | None = None) -> None:
        self.names, self.reader = names, reader
        self.debugging = Debugging(self)
        self.model: Subject | None = None
        """What `:load` last loaded: commands use it when they are given no model."""
        self.loaded = ""
        self.file = ""
        """The file or entry that `:break 12` means."""
        self._entry = 0

    def scope(self) -> dict[str, Any]:
        """What names mean now: while the debugger is stopped, the frame's come first."""
        local = self.debugging.local_names()
        return self.names if local is None else {**self.names, **local}

    def interact(self, prompt: Callable[[], str], done: Callable[[], bool]) -> None:
        """Carry out entries until `done`. Raises EOFError when there are no more."""
        assert self.reader is not None
        while not done():
            try:
                sys.stdout.flush()
                self.execute(self.reader.read(prompt()))
            except KeyboardInterrupt:
                print("interrupted")

    def execute(self, text: str) -> None:
        """One entry. Whatever goes wrong in it is reported, and the session goes on."""
        text = textwrap.dedent(text).strip("\n")
        # Ctrl-C can land between entering `graph.staging` and its cleanup; calls would then give
        # graph nodes for the rest of the session.
        graph._site.set(None)
        try:
            self.perform(text)
        except Abandoned:
            pass
        except BrokenPipeError:
            raise
        except Exception as cause:
            failure = report_of(cause)
            render.show(failure.diagnostics, sys.stdout)
            self.debugging.offer(failure)

    def perform(self, text: str) -> None:
        text = self.debugging.spelled_out(text)
        if not text.strip():
            return
        self._entry = next(_entries)
        name = f"<input {self._entry}>"
        if text.startswith(":"):
            placed(name, text, lambda: self._command(text[1:]))
        else:
            with self.debugging.watching():
                self.show(self.run(text, name))

    def _command(self, text: str) -> None:
        word, *rest = text.split(None, 1) or [""]
        command = commands.find(word)
        if command is None:
            hint = suggest(word, commands.COMMANDS) or "`:help` lists the commands"
            raise error("unknown-name", f"there is no command `:{word}`", hint=hint)
        command.run(self, "".join(rest).strip())

    def show(self, value: Any) -> None:
        if value is not None:
            self.names["_"] = value
            print(result_text(value))

    def run(self, text: str, name: str) -> Any:
        """Run statements, and give the value of the last if it is an expression."""
        remember(name, text)
        body = ast.parse(text, name).body
        last = body.pop() if body and isinstance(body[-1], ast.Expr) else None
        if any(isinstance(node, ast.FunctionDef) for node in body) and not self.loaded:
            self.file = name
        scope = self.scope()
        before = scope if scope is self.names else dict(scope)
        exec(compile(ast.Module(body, []), name, "exec", dont_inherit=True), scope)
        if scope is not self.names:
            changed = {k: v for k, v in scope.items() if k not in before or before[k] is not v}
            self.names.update(changed)
            for key in changed.keys() & (self.debugging.local_names() or {}).keys():
                print(f"`{key}` is kept for after the run; the model's own `{key}` is unchanged")
        return self._value(last.value, name, scope) if isinstance(last, ast.Expr) else None

    def _value(self, node: ast.expr, name: str, scope: dict[str, Any]) -> Any:
        return eval(compile(ast.Expression(node), name, "eval", dont_inherit=True), scope)

    def parse(self, text: str) -> tuple[Any, tuple[Any, ...] | None, dict[str, Any]]:
        """For a call to a model: the model and the arguments, with the call not made.

        For any other expression: its value, and None for the arguments.
        """
        name, scope = f"<argument {self._entry}>", self.scope()
        remember(name, text)
        node = ast.parse(text, name, "eval").body
        if not isinstance(node, ast.Call):
            return self._value(node, name, scope), None, {}
        callee = self._value(node.func, name, scope)
        node.func = ast.copy_location(ast.Name("_callee", ast.Load()), node.func)
        held = (lambda *args, **kwargs: (args, kwargs)) if is_model(callee) else callee
        value = self._value(node, name, {**scope, "_callee": held})
        return (callee, *value) if is_model(callee) else (value, None, {})

    def subject(self, text: str, example: str = "") -> Subject:
        """The model that a command is about. With `example`, it needs arguments too."""
        if not text and self.model is None:
            raise error("bad-argument", "name a model, or `:load` one first")
        value, args, kwargs = self.parse(text) if text else (self.model, None, {})
        subject = subject_of(value)
        if args is not None:
            return replace(subject, inputs=args, keywords=kwargs)
        if example and subject.inputs is None and subject.path:
            print("on seeded inputs")
            return seeded(subject)
        if example and subject.inputs is None:
            hint = f"write the call: {example} {text or subject.name}(...)"
            raise error("bad-argument", f"`{subject.name}` needs arguments here", hint=hint)
        return subject


def start(model: str | None) -> int:
    """Run a session on standard input, which may be a terminal or a pipe."""
    sys.path.insert(0, "")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    session = Session(starting_names(), PipeReader(sys.stdin))
    if sys.stdin.isatty() and sys.stdout.isatty():
        from relayish.repl.terminal import NameCompleter, TerminalReader

        session.reader = TerminalReader(NameCompleter(session.scope, commands.COMMANDS))
        print(f"relayish {ry.__version__}. `:help` lists the commands; Ctrl-D leaves.")
    if model:
        session.execute(f":load {model}")
    try:
        session.interact(lambda: ">>> ", lambda: False)
    except EOFError:
        return 0
    except SystemExit as leaving:
        return leaving.code if isinstance(leaving.code, int) else int(leaving.code is not None)
    return 0
