"""The process in which one engine runs: `python worker.py MODULE THREADS CACHE [CORE]`.

It is run as a script, and imports nothing of relayish itself, so that a peer's start-up time and
memory are its own. Requests and replies are pickles of plain values, on standard input and output.

An engine is a module with `version()`, `load(job, threads, cache)`, which gives a function and the
argument tuples to call it on, and optionally `export(job)`, for work that a user would do once,
ahead of time, and `arrays(result)`, which flattens a result. If the function has an attribute
`checked`, that gives the outputs to compare.
"""

from __future__ import annotations

import gc
import importlib
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable
from typing import Any


class Session:
    """The requests are its public methods."""

    def __init__(self, module: str, threads: int, cache: str) -> None:
        self._module, self._threads, self._cache = module, threads, cache or None
        self._function: Callable[..., Any] = tuple
        self._examples: list[tuple[Any, ...]] = []

    @property
    def _engine(self) -> Any:
        return importlib.import_module(self._module)

    def version(self) -> str:
        return str(self._engine.version())

    def export(self, job: Any) -> Any:
        return self._engine.export(job) if hasattr(self._engine, "export") else job

    def load(self, job: Any) -> None:
        """Get ready, as far as the first result."""
        self._function, self._examples = self._engine.load(job, self._threads, self._cache)
        if not getattr(self._engine, "RUNS_ON_LOAD", False):
            self._function(*self._examples[0])

    def count(self) -> int:
        return len(self._examples)

    def outputs(self) -> list[list[Any]]:
        flatten = getattr(self._engine, "arrays", lambda r: r if isinstance(r, tuple) else (r,))
        function = getattr(self._function, "checked", self._function)
        return [list(flatten(function(*example))) for example in self._examples]

    def time(self, passes: int) -> tuple[float, float]:
        """Seconds a call, by the clock and of processor time, over `passes` of the examples."""
        function, calls = self._function, self._examples * passes
        # The engine before this one has had the processor's caches.
        function(*calls[-1])
        gc.disable()
        try:
            busy, start = time.process_time(), time.perf_counter()
            for arguments in calls:
                function(*arguments)
            elapsed, busy = time.perf_counter() - start, time.process_time() - busy
        finally:
            gc.enable()
        if self._threads > 1:
            _wait_until_idle()
        return elapsed / len(calls), busy / len(calls)

    def memory(self) -> int | None:
        """The most bytes that this process has had resident."""
        # On Linux getrusage would report the parent's peak, which survives exec.
        if sys.platform == "linux":
            with open("/proc/self/status") as status:
                return next((int(s.split()[1]) * 1024 for s in status if "VmHWM:" in s), None)
        if sys.platform == "darwin":
            import resource

            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return None


def _wait_until_idle() -> None:
    """Thread pools spin for a while after their work, which would slow the next engine.

    The system may count another thread's time only at its next tick, so each look outlasts one.
    """
    for _ in range(50):
        before = time.process_time()
        time.sleep(0.011)
        if time.process_time() - before < 0.0005:
            return


def main(module: str, threads: str, cache: str, core: str = "") -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends its workers.
    if core and sys.platform == "linux":
        os.sched_setaffinity(0, {int(core)})
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    session = Session(module, int(threads), cache)
    while True:
        try:
            request, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            reply = ("done", getattr(session, request)(*arguments))
        except NotImplementedError as reason:
            reply = ("unsupported", str(reason))
        except Exception as failure:
            reply = ("failed", f"{type(failure).__name__}: {failure}")
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
