"""Every kind of kernel at every edge size and vector width, with no access out of bounds."""

import ctypes
import mmap
import os
import signal

import numpy as np
import pytest

import relayish as ry
from relayish import ops
from tests.compare import assert_same
from tests.service import processes

THOROUGH = bool(os.environ.get("RELAYISH_THOROUGH"))
_ROOM = 16 * mmap.PAGESIZE


class Fenced:
    """Room for one array, between two pages that cannot be touched."""

    def __init__(self):
        self.map = mmap.mmap(-1, _ROOM + 2 * mmap.PAGESIZE)
        whole, protect = np.frombuffer(self.map, np.uint8), ctypes.CDLL(None).mprotect
        for page in (whole[: mmap.PAGESIZE], whole[-mmap.PAGESIZE :]):
            assert protect(ctypes.c_void_p(page.ctypes.data), mmap.PAGESIZE, 0) == 0
        self.room = whole[mmap.PAGESIZE : -mmap.PAGESIZE]

    def holding(self, array, at_end):
        start = _ROOM - array.nbytes if at_end else 0
        placed = self.room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        placed[...] = array
        return placed


@ry.function
def kernels(x, w, v, ids):
    """x is [m, n], w is [3, n], v is [n], and ids is [m]."""
    return (
        ops.tanh(x + v), x[:, ::-1] * x, x > 0, x.T, x @ w.T, x[:, :1] @ w[:1], x @ v,
        x.sum(0), x.max(1), ops.softmax(x), x.argmax(1), ops.cumsum(x, 1), w[ids],
        ops.scatter(w, ids, x, mode="add"), ops.concatenate([x, w]),
    )  # fmt: skip


def sweep(dtype, heights, widths):
    run, reference = ry.compile(kernels), ry.interpret(kernels)
    rng, fences = np.random.default_rng(0), [Fenced() for _ in range(4)]
    for m in heights:
        for n in widths:
            args = [rng.standard_normal(s).astype(dtype) for s in [(m, n), (3, n), (n,)]]
            args.append(rng.integers(-3, 3, m))
            expected = reference(*args)
            for at_end in (False, True):
                placed = [f.holding(a, at_end) for f, a in zip(fences, args, strict=True)]
                assert_same(run(*placed), expected)
    return run


@pytest.mark.parametrize("dtype", ["float32", "float64"][: 1 + THOROUGH])
@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_beside_guard_pages(lanes, dtype, monkeypatch):
    monkeypatch.setenv("RELAYISH_VECTOR_BITS", str(32 * lanes))
    widths = range(4 * lanes + 2, 0 if THOROUGH else 1, -1)  # a size of 1 compiles again
    run = sweep(dtype, [7, 2, 6, 13, 0, 1] if THOROUGH else [7, 2], widths)
    assert f"{32 * lanes}-bit" in run.explain()


def test_the_guard_pages_guard(tmp_path):
    script = """
        from tests.backend.test_edges import Fenced
        x = Fenced().holding(np.ones(5, np.float32), at_end=True)
        print(np.lib.stride_tricks.as_strided(x, (6,)).sum())
    """
    (process := processes.start(tmp_path, script)).communicate(timeout=60)
    assert process.returncode in (-signal.SIGSEGV, -signal.SIGBUS)


def test_in_the_debug_mode(tmp_path):
    script = """
        from tests.backend.test_edges import sweep
        from tests.generated import fuzz
        sweep("float32", [7, 2], range(35, 1, -1))
        fuzz.run(1, native=1, shrink=False)
    """
    processes.run(tmp_path, script, RELAYISH_DEBUG="1", RELAYISH_VECTOR_BITS="256")


def test_the_debug_mode_catches_planted_faults(tmp_path):
    """Each is planted in a child of its own, with a cache of its own."""
    script = """
        from relayish.backend import builder
        from relayish.backend.kernels.code import Code

        def overrun():
            first = Code.first
            Code.first = lambda k, count, lanes: first(k, count + 1, lanes)

        def write_to_an_argument():
            copy = builder.Builder.copy
            builder.Builder.copy = lambda b, target, source: copy(b, source, target)

        def no_write():
            builder.Builder.copy = lambda b, target, source: None

        run = ry.compile(ry.function(lambda x: ops.concatenate([x, x])))
        for plant in (overrun, write_to_an_argument, no_write):
            if not (child := os.fork()):
                os.dup2(1, 2)
                os.environ["RELAYISH_CACHE"] = plant.__name__
                plant()
                print("gives", run(np.ones(3, np.float32)), flush=True)
                os._exit(0)
            print("status", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    """
    overrun, written, unset, _ = processes.run(tmp_path, script, RELAYISH_DEBUG="1").split("status")
    assert "the kernel " in overrun and "reads 4 bytes" in overrun
    assert written.startswith(f" {-signal.SIGABRT}") and "writes 4 bytes" in written
    assert "gives [nan nan nan nan nan nan]" in unset
