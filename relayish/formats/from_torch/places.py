"""Where in Python a traced call comes from, and whether that code only validates."""

from __future__ import annotations

import ast
import functools
import os
import sys
from collections.abc import Iterator
from types import FrameType, TracebackType

import torch

from relayish.diagnostics import Span
from relayish.diagnostics.spans import NOWHERE, Source, _position, cached_source, is_library

_TORCH = os.path.dirname(torch.__file__) + os.sep
_RECURRENT = torch.nn.modules.rnn.__file__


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


def user_span() -> Span:
    """The expression that the innermost of the user's frames is running."""
    frame = next(filter(_is_users, _callers()), None)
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


@functools.lru_cache(maxsize=16)
def _tests(source: Source) -> frozenset[int]:
    try:
        tree = ast.parse("\n".join(source.lines))
    except (SyntaxError, ValueError):
        return frozenset()
    lines: set[int] = set()
    for node in ast.walk(tree):
        raises = isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise)
        if isinstance(node, ast.Assert | ast.If) and (raises or isinstance(node, ast.Assert)):
            lines.update(range(node.lineno, (node.test.end_lineno or node.lineno) + 1))
    return frozenset(lines)


def validates(frame: FrameType) -> bool:
    """Whether the frame is testing an `assert`, or an `if` that leads straight to a `raise`."""
    file = frame.f_code.co_filename
    return frame.f_lineno in _tests(cached_source(file, frame.f_globals))


def is_redundant(frame: FrameType) -> bool:
    """Whether this is one of torch's own checks of a layer's operands, which the rules repeat."""
    return frame.f_code.co_filename == _RECURRENT or (in_torch(frame) and validates(frame))
