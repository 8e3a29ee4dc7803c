"""Shows on a terminal what a long compile is doing."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

_PATIENCE = 2.0  # seconds before anything shows


@contextlib.contextmanager
def compiling(name: str) -> Iterator[Callable[[str], None]]:
    """Gives a function that takes the current step. The line is gone again at the end."""
    stream = sys.stderr
    if not getattr(stream, "isatty", bool)():
        yield lambda step: None
        return
    steps, ended = ["optimising"], threading.Event()

    def show() -> None:
        if ended.wait(_PATIENCE):
            return
        from rich.console import Console
        from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

        columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False))
        with Progress(
            *columns, TimeElapsedColumn(), console=Console(file=stream),
            transient=True, redirect_stdout=False, redirect_stderr=False,
        ) as bar:  # fmt: skip
            task = bar.add_task(f"compiling {name}: {steps[-1]}")
            while not ended.wait(0.1):
                bar.update(task, description=f"compiling {name}: {steps[-1]}")

    (shower := threading.Thread(target=show, daemon=True)).start()
    try:
        yield steps.append
    finally:
        ended.set()
        shower.join()
