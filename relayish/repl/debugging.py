"""The debugger as the user meets it: breakpoints, stops, and the frame that is selected."""

from __future__ import annotations

import ast
import contextlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from relayish.diagnostics import Error, error, suggest
from relayish.diagnostics.spans import cached_source
from relayish.driver.callables import Runnable, binding_of
from relayish.driver.interpreted import run_on
from relayish.interp.debugger import Activation, Breakpoint, Debugger, Resume, Stop, float_tensors
from relayish.ir.builder import Function
from relayish.ir.linker import Definition
from relayish.loading import views
from relayish.loading.models import Subject, is_model, subject_of
from relayish.repl import stops

if TYPE_CHECKING:
    from relayish.repl.session import Session

_BARE = re.compile(
    r"(s|step|n|next|finish|c|continue|bt|where|backtrace|locals|list|q|quit|help)"
    r"|(up|down|delete|clear)( \d+)?|(break|b)( [\w./].*)?"
)


class Abandoned(BaseException):
    """Unwinds a stopped run. It is no Exception, so that the user's own `except` lets it by."""


@dataclass
class _Pause:
    debugger: Debugger
    stop: Stop
    selected: int
    resume: Resume | None = None
    abandoned: bool = False

    @property
    def call(self) -> Activation:
        return self.stop.stack[self.selected]


class Debugging:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.breakpoints: list[Breakpoint] = []
        self._numbered = 0
        self._watch_nan = False
        self._pause: _Pause | None = None
        self._running = False
        self._failed: Subject | None = None
        self._unopened: Error | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Inside, each call of a model comes here first, as `sys.settrace` would have it.

        Replacing `__call__` for the time of one entry keeps any check out of compiled calls.
        """
        classes = [c for c in (Runnable, *Runnable.__subclasses__()) if "__call__" in vars(c)]
        originals = {} if self._running else {cls: vars(cls)["__call__"] for cls in classes}
        try:
            for cls, original in originals.items():
                setattr(cls, "__call__", self._watched(original))  # noqa: B010
            yield
        finally:
            for cls, original in originals.items():
                setattr(cls, "__call__", original)  # noqa: B010

    def _watched(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def call(runnable: Runnable, /, *args: Any, **kwargs: Any) -> Any:
            definition = binding_of(runnable).definition
            one_operator = isinstance(definition, Function) and not definition.parameters.names
            if self._running or one_operator:
                return original(runnable, *args, **kwargs)
            subject = replace(subject_of(runnable), inputs=args, keywords=kwargs)
            if self.breakpoints or self._watch_nan:
                return self.run(subject, watch_nan=self._watch_nan)
            try:
                return original(runnable, *args, **kwargs)
            except Error as failure:
                with contextlib.suppress(Error):
                    views.debuggable(subject)
                    self._failed, self._unopened = subject, failure
                raise

        return call

    def offer(self, failure: Error) -> None:
        if failure is self._unopened:
            print("`:postmortem` opens the failing frame")

    def run(
        self,
        subject: Subject,
        first_line: bool = False,
        watch_nan: bool = False,
        breaks: bool = True,
    ) -> Any:
        model, inputs, program = views.debuggable(subject)
        points = self.breakpoints if breaks else ()

        def pause(debugger: Debugger, stop: Stop) -> Resume:
            if stop.failure is not None:
                self._failed = subject
            return self._stopped(debugger, stop)

        debugger = Debugger(program, pause, self._holds, points, first_line, watch_nan)
        if watch_nan:
            stops.show_tainted({**model.weights, **dict(zip(model.inputs, inputs, strict=True))})
        outer, self._running = self._running, True
        try:
            result = debugger.run(lambda machine: run_on(machine, model, inputs))
        finally:
            self._running = outer
        if watch_nan and not debugger.found and not self._watch_nan:
            passed = any(not np.isfinite(tensor).all() for tensor in float_tensors(result))
            print("no operation made a NaN or an infinity")
            if passed:
                print("those in the result came in with an argument, a weight or a constant")
        return result

    def _holds(self, debugger: Debugger, point: Breakpoint) -> bool:
        scope = {**self.session.names, **_names(debugger, len(debugger.stack) - 1)}
        try:
            return bool(eval(point.condition, scope))
        except Exception as cause:
            message = cause.diagnostics[0].message if isinstance(cause, Error) else repr(cause)
            print(f"the condition of breakpoint {point.number} failed: {message}")
            return True

    def _stopped(self, debugger: Debugger, stop: Stop) -> Resume:
        own = [i for i, call in enumerate(stop.stack) if not call.frame.function.span.in_library]
        named = stop.breakpoint is not None or not own
        pause = _Pause(debugger, stop, len(stop.stack) - 1 if named else own[-1])
        outer, self._pause = self._pause, pause
        try:
            stops.show_stop(debugger, stop)
            if self.session.reader is None:
                self.show_locals("")
                raise Abandoned
            self.session.interact(
                lambda: f"({pause.call.title}) >>> ", lambda: bool(pause.resume or pause.abandoned)
            )
        except EOFError:
            raise Abandoned from None
        finally:
            self._pause = outer
        if pause.resume is None or stop.reason == "error":
            raise Abandoned
        return pause.resume

    def _paused(self) -> _Pause:
        if self._pause is None:
            hint = "start one with `:debug f(x)`, or set a breakpoint and call the model"
            raise error("bad-argument", "no run is stopped", hint=hint)
        return self._pause

    def local_names(self) -> dict[str, Any] | None:
        pause = self._pause
        return _names(pause.debugger, pause.selected) if pause else None

    def spelled_out(self, text: str) -> str:
        """While stopped, a command needs no colon, unless a variable has its name."""
        if self._pause is not None and _BARE.fullmatch(text):
            if text.split()[0] not in self.session.scope():
                return ":" + text
        return text

    def debug(self, text: str) -> None:
        if not text and self._failed is not None and self.session.model is None:
            return self.postmortem(text)
        subject = self.session.subject(text, ":debug")
        return self.session.show(self.run(subject, first_line=True, watch_nan=self._watch_nan))

    def nan(self, text: str) -> None:
        model = self.session.model
        if text in ("on", "off") or (not text and (model is None or model.inputs is None)):
            self._watch_nan = text == "on" if text else not self._watch_nan
            print(f"calls now {'stop at' if self._watch_nan else 'run past'} a NaN or an infinity")
        else:
            self.session.show(self.run(self.session.subject(text, ":nan"), watch_nan=True))

    def postmortem(self, text: str) -> None:
        """Models are pure, so running the call again, interpreted, rebuilds the failing frames."""
        if self._failed is None:
            raise error("bad-argument", "no call of a model has failed while running")
        self.run(self._failed, breaks=False)
        print("the interpreter runs this call without an error; `:compare` may show why")

    def add_breakpoint(self, text: str) -> None:
        if not text:
            print("\n".join(map(stops.breakpoint_text, self.breakpoints)) or "no breakpoints")
            return
        place, *rest = re.split(r",?\s+if\s+|,\s*", text, maxsplit=1)
        condition = "".join(rest)
        try:
            ast.parse(condition or "True", mode="eval")
        except SyntaxError as cause:
            raise error("syntax", f"the condition is not an expression: {cause.msg}") from None
        point = Breakpoint(self._numbered + 1, condition=condition)
        owner, _, line = place.strip().rpartition(":")
        if line.isdecimal():
            point.file, point.line = self._file(owner), int(line)
            count = len(cached_source(point.file).lines)
            if not 1 <= point.line <= count:
                raise error("bad-argument", f"{point.file} has lines 1 to {count}, not {line}")
        else:
            self._aim(point, line)
        self._numbered += 1
        self.breakpoints.append(point)
        self._breakpoints_changed()
        print(stops.breakpoint_text(point))

    def _aim(self, point: Breakpoint, name: str) -> None:
        if not all(part.isidentifier() or part == "lambda" for part in name.split(".")):
            hint = "write `:break f`, `:break 12` or `:break file.py:12`, then `if` and a test"
            raise error("bad-argument", f"`{name}` is neither a function nor a line", hint=hint)
        scope = self.session.scope()
        if name.split(".")[0] in scope and is_model(value := self.session.parse(name)[0]):
            definition = subject_of(value).module
            if definition.name == "lambda":
                span = definition.parameters.span
                point.file, point.line = span.file, span.line
            else:
                point.function = definition.name
            return
        near = suggest(name, [key for key, value in scope.items() if isinstance(value, Definition)])
        print(f"`{name}` is not a function here: {near or 'a nested or a later one will match'}")
        point.function = name

    def _file(self, owner: str) -> str:
        if not owner:
            file = self._pause.call.span.file if self._pause else self.session.file
            if not file:
                raise error("bad-argument", "there is no current file", hint="write file.py:12")
            return file
        if is_model(value := self.session.scope().get(owner)):
            return subject_of(value).module.parameters.span.file
        if owner.startswith("<") and cached_source(owner).lines:
            return owner
        if os.path.isfile(owner):
            return os.path.abspath(owner)
        if self.session.file.endswith(os.sep + owner):
            return self.session.file
        raise error("bad-argument", f"`{owner}` is neither a file nor a function")

    def delete(self, text: str) -> None:
        kept = [point for point in self.breakpoints if text and str(point.number) != text]
        if text and len(kept) == len(self.breakpoints):
            raise error(
                "bad-argument", f"there is no breakpoint {text}", hint="`:break` lists them"
            )
        print(f"deleted {f'breakpoint {text}' if text else 'all breakpoints'}")
        self.breakpoints = kept
        self._breakpoints_changed()

    def _breakpoints_changed(self) -> None:
        if self._pause is not None:
            self._pause.debugger.set_breakpoints(self.breakpoints)

    def resume(self, how: Resume) -> None:
        pause = self._paused()
        pause.resume, pause.debugger.focus = how, pause.selected + 1

    def abandon(self) -> bool:
        """Give up the stopped run, if there is one."""
        if self._pause is not None:
            self._pause.abandoned = True
        return self._pause is not None

    def backtrace(self, text: str) -> None:
        pause = self._paused()
        stops.show_backtrace(pause.debugger, pause.selected)

    def show_locals(self, text: str) -> None:
        stops.show_values(self._paused().call.names.items())

    def list_source(self, text: str) -> None:
        stops.show_lines(self._paused().call.span, around=5)

    def up(self, text: str) -> None:
        self._move(text, -1, "outermost")

    def down(self, text: str) -> None:
        self._move(text, 1, "innermost")

    def _move(self, text: str, direction: int, end: str) -> None:
        pause = self._paused()
        if text and not text.isdecimal():
            raise error("bad-argument", f"a number of frames is needed, not `{text}`")
        target = min(max(pause.selected + direction * int(text or 1), 0), len(pause.stop.stack) - 1)
        if target == pause.selected:
            print(f"this is the {end} frame")
        pause.selected = target
        stops.show_place(pause.debugger, target)


def _names(debugger: Debugger, index: int) -> dict[str, Any]:
    """A frame's variables, and `_step`: the count of the innermost loop or recursion."""
    count, _ = next(debugger.steps(index), (0, ""))
    return {"_step": count, **debugger.stack[index].names}
