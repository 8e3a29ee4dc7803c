"""The `relayish` command. Exit status: 0 for success, 1 for a report, 2 for wrong usage."""

from __future__ import annotations

import argparse
import functools
import importlib
import io
import os
import shlex
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import relayish as ry
from relayish.diagnostics import render
from relayish.loading.models import resolve
from relayish.loading.usercode import placed, report_of

_COMMANDS = {
    "check": ("relayish.cli.check", "check a model's types and shapes, without running it"),
    "show": ("relayish.cli.show", "print a model's IR or generated source, or draw it"),
    "run": ("relayish.cli.run", "run a model on .npy or .npz inputs"),
    "repl": ("relayish.cli.repl", "start a prompt, with a debugger"),
    "bench": ("relayish.cli.bench", "time a model beside other runtimes"),
    "convert": ("relayish.cli.convert", "write a model in another format, or another form"),
    "build": ("relayish.cli.build", "make a C library, a WebAssembly module or a wheel"),
    "verify": ("relayish.cli.verify", "compare a model file's outputs and speed with its runtime"),
    "cache": ("relayish.cli.cache", "show what the cache holds, or clear it"),
}
"""Each module has `add_arguments(parser)` and `run(args, resolve)`, and loads only if chosen."""


def _show_warning(usual: Callable[..., None], message: Any, kind: type, *place: Any) -> None:
    """relayish's own warnings are about a model, so they need no line of Python."""
    if kind.__module__.startswith("relayish."):
        print(f"warning: {message}", file=sys.stderr)
    else:
        usual(message, kind, *place)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(
        "relayish",
        description="A compiler for neural networks with control flow.",
        epilog="A model is file.py:function, a model file, or a workload's name.",
    )
    parser.add_argument("--version", action="version", version=f"relayish {ry.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    parsers = {
        name: commands.add_parser(name, help=purpose, description=purpose.capitalize() + ".")
        for name, (_, purpose) in _COMMANDS.items()
    }
    if not words or words[0] not in parsers:
        parser.parse_args(words or ["--help"])
        parser.error("the command comes first")
    command = importlib.import_module(_COMMANDS[words[0]][0])
    command.add_arguments(parsers[words[0]])
    args = parsers[words[0]].parse_intermixed_args(words[1:])
    try:
        line = shlex.join(["relayish", *words])
        with warnings.catch_warnings():
            warnings.showwarning = functools.partial(_show_warning, warnings.showwarning)
            status = placed("<command line>", line, lambda: command.run(args, resolve))
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python would flush again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as cause:
        render.show(report_of(cause).diagnostics, sys.stderr)
        return 1
    return int(status or 0)
