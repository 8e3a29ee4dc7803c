"""Starts engines in processes of their own, held to a number of threads, and talks to them."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from relayish.bench.peers import Engine

_HERE = Path(__file__).resolve().parent
_POOLS = (
    "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS",
    "PJRT_NPROC",
)  # fmt: skip


class Refused(Exception):
    """An engine did not do what was asked. `status` is "unsupported" or "failed"."""

    def __init__(self, status: str, reason: str) -> None:
        super().__init__(reason)
        self.status, self.reason = status, reason


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def current_core() -> int | None:
    """The core that this process last ran on, where the system says."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        core = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[36])
        if sys.platform == "linux" and core in os.sched_getaffinity(0):
            return core
    return None


def environment(threads: int, cache: str | None) -> dict[str, str]:
    """Libraries size their pools when they are imported, so the limits have to be set out here."""
    env = os.environ | dict.fromkeys(_POOLS, str(threads))
    # Both libraries report to their makers by default, from a thread that would also be timed.
    env |= {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1", "JAX_PLATFORMS": "cpu"}
    if threads == 1:
        env["XLA_FLAGS"] = f"{env.get('XLA_FLAGS', '')} --xla_cpu_multi_thread_eigen=false".strip()
    if cache:
        env["RELAYISH_CACHE"] = cache
    # The worker finds `peers` beside itself, and this copy of relayish even if it is not installed.
    paths = [str(_HERE), env.get("PYTHONPATH", "")]
    if (_HERE.parent.parent / "setup.cfg").exists():
        paths.insert(1, str(_HERE.parent.parent))
    env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return env


class Worker:
    """One engine's process. With `cache`, the engine keeps its compiled code in that folder."""

    def __init__(
        self, engine: Engine, threads: int, core: int | None = None, cache: str | None = None
    ) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, str(_HERE / "worker.py"), engine.module, str(threads)]
        self._process = subprocess.Popen(
            [*command, cache or "", "" if core is None else str(core)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment(threads, cache),
        )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: str, *arguments: Any) -> Any:
        """Call a method of the worker's `Session`."""
        process = self._process
        assert process.stdin and process.stdout
        try:
            process.stdin.write(pickle.dumps((request, arguments)))
            process.stdin.flush()
            status, value = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            process.kill()
            code = process.wait()
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            reason = f"its process ended with status {code}" + (f": {last}" if last else "")
            raise Refused("failed", reason) from None
        if status != "done":
            raise Refused(status, value)
        return value

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for file in (self._process.stdin, self._process.stdout, self._log):
            with contextlib.suppress(OSError):
                if file:
                    file.close()
