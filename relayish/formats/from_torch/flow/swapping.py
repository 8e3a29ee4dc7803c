"""Finds the functions in which Python needs a value, and gives them rewritten code for a while."""

from __future__ import annotations

import contextlib
import gc
import inspect
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType

from relayish.diagnostics import Span
from relayish.formats.from_torch import places
from relayish.formats.from_torch.flow.rewriting import Unreadable, is_rewritten, rewritten


def _functions(frame: FrameType) -> list[FunctionType]:
    """Those whose code it runs. The collector alone would miss what `gc.freeze` has put aside."""
    code = frame.f_code
    owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    tables = [frame.f_globals, *(getattr(x, "__dict__", {}) for x in (owner, *type(owner).__mro__))]
    named = (
        x for table in tables for x in table.values() if type(x) in (FunctionType, staticmethod)
    )
    found = (*map(inspect.unwrap, named), *gc.get_referrers(code))
    return [x for x in found if type(x) is FunctionType and x.__code__ is code]


class Swaps:
    def __init__(self) -> None:
        self.codes: dict[FunctionType, CodeType] = {}
        self.unreadable: dict[Span, str] = {}
        self._seen: set[tuple[CodeType, str]] = set()

    def want(self) -> None:
        """The user's function that is running, and those that it is written inside."""
        inner = None
        for frame in places.users_frames():
            code = frame.f_code
            if inner is not None and inner not in code.co_consts:
                continue
            inner, key = code, (code, code.co_filename)
            if (
                is_rewritten(code)
                or key in self._seen
                or code.co_name.endswith(("comp>", "expr>", "module>"))
            ):
                continue
            self._seen.add(key)
            try:
                new = rewritten(*key)
            except Unreadable as cause:
                self.unreadable[places.user_span()] = str(cause)
                continue
            self.codes.update(dict.fromkeys(_functions(frame), new))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        old = {function: function.__code__ for function in self.codes}
        try:
            for function, code in self.codes.items():
                function.__code__ = code
            yield
        finally:
            for function, code in old.items():
                function.__code__ = code
