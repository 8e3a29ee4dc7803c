"""The table of colon commands, and those that look at a model without stopping in it."""

from __future__ import annotations

import builtins
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import relayish as ry
from relayish import prelude
from relayish.boundary.describe import Misfit, describe
from relayish.diagnostics import error
from relayish.display.code import show_code
from relayish.driver.callables import Runnable
from relayish.formats import RECURRENCES
from relayish.interp.debugger import Resume
from relayish.ir.lowering import as_definition
from relayish.ir.printer import Printer
from relayish.loading import models, views
from relayish.loading.usercode import run_file
from relayish.passes.pipeline import STAGES
from relayish.repl.compare import compare
from relayish.repl.debugging import Debugging

if TYPE_CHECKING:
    from relayish.repl.session import Session

_TIMING_SECONDS, _MOST_RUNS = 0.3, 10_000


@dataclass(frozen=True)
class Command:
    usage: str
    help: str
    run: Callable[[Session, str], object]
    short: tuple[str, ...] = ()


def find(word: str) -> Command | None:
    return COMMANDS.get(word) or next((c for c in COMMANDS.values() if word in c.short), None)


def _type(session: Session, text: str) -> None:
    if not text:
        print(views.signature_of(session.subject(text)))
        return
    value, args, kwargs = session.parse(text)
    if text in prelude.__all__ and value is getattr(builtins, text, None):
        value = getattr(prelude, text)
    if models.is_model(value) or as_definition(value):
        subject = models.subject_of(value)
        called = subject if args is None else replace(subject, inputs=args, keywords=kwargs)
        print(views.signature_of(called))
        return
    try:
        describe(value)
    except Misfit as cause:
        raise error("bad-argument", cause.message) from None
    item = ry.var("value")
    print(ry.infer(ry.Function([item], item), value).result)


def _ir(session: Session, text: str) -> None:
    options = []
    while (words := text.split(None, 1)) and words[0] in (*STAGES, *RECURRENCES, "untyped"):
        if len(words) == 1 and words[0] in session.scope():
            break
        options.append(words[0])
        text = "".join(words[1:])
    stage = next((word for word in options if word in STAGES), None)
    recurrence = next((word for word in options if word in RECURRENCES), None)
    program = views.program_of(session.subject(text), stage, recurrence)
    show_code(Printer(program, "untyped" not in options).text(), sys.stdout)


def _source(session: Session, text: str) -> None:
    subject = session.subject(text)
    show_code(views.compiled(subject).source(*subject.args, **subject.keywords), sys.stdout)


def _explain(session: Session, text: str) -> None:
    subject = session.subject(text)
    print(views.compiled(subject).explain(*subject.args, **subject.keywords))


def _load(session: Session, text: str) -> None:
    spec = text.strip("\"'") or session.loaded
    if not spec:
        raise error("bad-argument", "name a Python file, a model file or a workload")
    if found := models.python_file(spec):
        path, name = found
        session.loaded, session.file = spec, os.path.abspath(path)
        space = run_file(path)
        session.names.update((k, v) for k, v in space.items() if not k.startswith("__"))
        defined = models.defined_in(space)
        print(f"loaded {path}: {', '.join(defined) or 'no models'}")
        chosen = name or len(defined) == 1 or "main" in defined
        session.model = models.pick(space, path, name) if chosen else None
        return
    session.model = subject = models.resolve(spec)
    session.loaded = spec
    names: dict[str, Any] = {"model": subject.module}
    if subject.inputs is not None:
        names = {
            "model": views.compiled(subject),
            "params": subject.params,
            "inputs": subject.inputs,
        }
    session.names.update(names)
    print(f"loaded {spec} as {', '.join(names)}")


def _time(session: Session, text: str) -> None:
    value, args, kwargs = session.parse(text) if text else (session.subject("", ":time"), None, {})
    if not models.is_model(value):
        _measure("Python", lambda: session.parse(text))
        return
    subject = models.subject_of(value)
    args = subject.inputs if args is None else args
    if args is None:
        hint = f"write the call: :time {text or subject.name}(...)"
        raise error("bad-argument", f"`{subject.name}` needs arguments here", hint=hint)
    run = value if isinstance(value, Runnable) else views.compiled(subject)
    _measure(type(run).__name__.lower(), lambda: run(*args, **kwargs))


def _measure(kind: str, action: Callable[[], object]) -> None:
    def once() -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    first, times = once(), [once()]
    deadline = time.perf_counter() + _TIMING_SECONDS - times[0]
    while time.perf_counter() < deadline and len(times) < _MOST_RUNS:
        times.append(once())
    median, best = _duration(statistics.median(times)), _duration(min(times))
    print(f"{kind}: median {median}, best {best}, of {len(times)}; first call {_duration(first)}")


def _duration(seconds: float) -> str:
    unit, scale = (
        ("s", 1) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 9.995e-4 else ("µs", 1e6)
    )
    return f"{seconds * scale:.3g} {unit}"


def _compare(session: Session, text: str) -> None:
    compare(session.subject(text, ":compare"))


def _help(session: Session, text: str) -> None:
    asked = find(text.lstrip(":"))
    for name, command in COMMANDS.items():
        if asked in (None, command):
            short = f" ({', '.join(':' + s for s in command.short)})" if command.short else ""
            print(f"{f':{name} {command.usage}':<29} {command.help}{short}")
    if asked is None:
        print(
            "\nAnything else is Python. MODEL is a function or a call to one, `f(x, h)`; a CALL"
            "\nhas its arguments. Left out, either is the model that was loaded."
            f"\nA STAGE is one of {', '.join(STAGES)}; `untyped` and {', '.join(RECURRENCES)}"
            "\nmay be given too. While stopped, Python runs in the frame and the colon is optional."
        )


def _quit(session: Session, text: str) -> None:
    if not session.debugging.abandon():
        raise SystemExit(0)


def _resume(how: Resume) -> Callable[[Session, str], object]:
    return lambda session, text: session.debugging.resume(how)


def _on(method: Callable[[Debugging, str], None]) -> Callable[[Session, str], object]:
    return lambda session, text: method(session.debugging, text)


COMMANDS = {
    "type": Command("MODEL | VALUE", "the inferred type", _type, ("t",)),
    "ir": Command("[STAGE] MODEL", "the program as IR", _ir),
    "source": Command("MODEL", "the generated source", _source),
    "explain": Command("MODEL", "the optimisations that applied, and why not", _explain),
    "load": Command("FILE | WORKLOAD", "load it; alone, load the last one again", _load),
    "time": Command("CALL", "time it, as native code", _time),
    "compare": Command("CALL", "where native code and the interpreter first differ", _compare),
    "nan": Command("CALL | on | off", "stop at the first NaN or infinity made", _on(Debugging.nan)),
    "debug": Command("CALL", "stop at its first line", _on(Debugging.debug)),
    "postmortem": Command(
        "", "open the frame of the last run-time error", _on(Debugging.postmortem), ("pm",)
    ),
    "break": Command(
        "PLACE [if TEST]",
        "stop at f, 12, file.py:12 or f:12; alone, list",
        _on(Debugging.add_breakpoint),
        ("b",),
    ),
    "delete": Command("[NUMBER]", "remove a breakpoint, or all", _on(Debugging.delete), ("clear",)),
    "step": Command("", "run to the next line, entering calls", _resume(Resume.STEP), ("s",)),
    "next": Command("", "run to the next line of this call", _resume(Resume.NEXT), ("n",)),
    "finish": Command("", "run until this call returns", _resume(Resume.FINISH)),
    "continue": Command("", "run to the next breakpoint", _resume(Resume.CONTINUE), ("c",)),
    "backtrace": Command("", "the open calls", _on(Debugging.backtrace), ("bt", "where")),
    "locals": Command("", "the frame's variables", _on(Debugging.show_locals)),
    "list": Command("", "the source around the line", _on(Debugging.list_source)),
    "up": Command("[COUNT]", "select the caller's frame", _on(Debugging.up)),
    "down": Command("[COUNT]", "select the callee's frame", _on(Debugging.down)),
    "help": Command("[COMMAND]", "this list", _help, ("h", "?")),
    "quit": Command("", "abandon the stopped run, or else leave", _quit, ("q",)),
}
