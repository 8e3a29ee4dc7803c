"""Where in Python a traced call comes from, and whether that code only validates."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, TracebackType

import torch

from relayish.diagnostics import Span
from relayish.diagnostics.spans import NOWHERE, Source, _position, cached_source, is_library
from relayish.formats.from_torch import syntax

_TORCH = os.path.dirname(torch.__file__) + os.sep
_RECURRENT = torch.nn.modules.rnn.__file__
# These only hand a call on, from the code that makes it.
_PLUMBING = {
    _TORCH + os.path.join(*name.split("/"))
    for name in ("overrides.py", "_tensor.py", "nn/modules/container.py")
}
Site = tuple[CodeType, int]


def in_torch(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_TORCH)


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not is_library(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def _is_users(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    own = in_torch(frame) or is_library(frame.f_code.co_filename)
    return not own and package not in ("contextlib", "copy", "functools", "numpy")


def users_frames() -> Iterator[FrameType]:
    return filter(_is_users, _callers())


def user_span() -> Span:
    """The expression that the innermost of the user's frames is running."""
    frame = next(users_frames(), None)
    return _position(frame.f_code.co_filename, frame.f_code, frame.f_lasti) if frame else NOWHERE


def failure_span(trace: TracebackType | None) -> Span:
    span = user_span()
    while trace is not None:
        if _is_users(frame := trace.tb_frame):
            span = _position(frame.f_code.co_filename, frame.f_code, trace.tb_lasti)
        trace = trace.tb_next
    return span


def observer() -> FrameType:
    """The Python code that asks for a value."""
    return next(_callers())


def _source(frame: FrameType) -> Source:
    return cached_source(frame.f_code.co_filename, frame.f_globals)


def validates(frame: FrameType) -> bool:
    """Whether the frame is testing an `assert`, or an `if` that leads straight to a `raise`."""
    return frame.f_lineno in syntax.tests_in(_source(frame))


def _expression(frame: FrameType) -> syntax.Position:
    return next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))


def only_reports() -> bool:
    """Whether the text that is being made goes no further than a print, a log or an exception."""
    for frame in _callers():
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in ("logging", "warnings", "traceback", "pdb", "bdb"):
            return True
        if in_torch(frame) and frame.f_code.co_filename not in _PLUMBING:
            return True  # torch's own layers and functions make text only to warn or to raise.
        if _is_users(frame) and package not in sys.stdlib_module_names:
            return _expression(frame) in syntax.uses_in(_source(frame)).messages
    return True


def users_site() -> Site | None:
    """The instruction that is making a number, unless it is torch's own."""
    frame = _maker()
    return None if in_torch(frame) else (frame.f_code, frame.f_lasti)


def _maker() -> FrameType:
    return next(frame for frame in _callers() if frame.f_code.co_filename not in _PLUMBING)


def meets_is() -> bool:
    """Whether the source shows that the number which is being made goes on to an `is`."""
    frame = _maker()
    return not in_torch(frame) and _expression(frame) in syntax.uses_in(_source(frame)).identified


def is_redundant(frame: FrameType) -> bool:
    """Whether this is one of torch's own checks of a layer's operands, which the rules repeat."""
    return frame.f_code.co_filename == _RECURRENT or (in_torch(frame) and validates(frame))
