"""One model among threads and processes, for a long time."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import relayish as ry
from relayish import Cons, Nil, ops
from tests.compare import assert_same
from tests.service import processes


@ry.function
def lookup(ids, table, u):
    """It allocates, recurses on the heap stack, and fails on a bad id."""

    def halves(low, high):
        if high - low <= 1:
            return table[ids[low]]
        middle = (low + high) // 2
        return ops.tanh(halves(low, middle) @ u + halves(middle, high))

    return Cons(halves(0, len(ids)), Nil()), table[ids]


def by_numpy(ids, table, u):
    def halves(part):
        cut = len(part) // 2
        return np.tanh(halves(part[:cut]) @ u + halves(part[cut:])) if cut else table[part[0]]

    return [halves(ids)], table[ids]


def weights():
    rng = np.random.default_rng(0)
    return {
        "table": np.float32(rng.normal(size=(9, 5))),
        "u": np.float32(rng.normal(size=(5, 5)) / 4),
    }


MODEL = """
    from tests.compare import assert_same
    from tests.service.test_sharing import by_numpy, lookup, weights

    def works(run, ids=np.arange(7)):
        assert_same(run(ids), by_numpy(ids, **weights()))
        return True
"""


@pytest.mark.parametrize("threads", [1, 2])
def test_eight_threads_from_the_first_call_on(threads):
    run, start = ry.compile(lookup, weights(), threads), threading.Barrier(8)

    def client(number):
        rng, kept = np.random.default_rng(number), []
        start.wait()
        for _ in range(100):
            ids = rng.integers(0, 9, rng.integers(1, 40))
            kept.append((ids, run(ids)))
            with pytest.raises(ry.Error, match=f"index {100 + number} is"):
                run(np.append(ids, 100 + number))
        return kept

    with ThreadPoolExecutor(8) as pool:
        for kept in pool.map(client, range(8)):
            for ids, result in kept:
                assert_same(result, by_numpy(ids, **weights()))


def test_a_call_releases_the_gil():
    @ry.function
    def long(n):
        x = 1
        for _ in range(n):
            x = (x * 31 + 7) % 1_000_003
        return x

    run, entered, finished = ry.compile(long), threading.Event(), []
    run(1)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so only a thread that lets go of the GIL can lose it
    try:
        worker = threading.Thread(target=lambda: (entered.set(), finished.append(run(10**8))))
        worker.start()
        entered.wait()
        assert not finished
    finally:
        sys.setswitchinterval(interval)
        worker.join()
    assert finished


def test_fork_and_spawn(tmp_path):
    script = """
    import multiprocessing, threading
    from relayish.backend import jit

    def in_child(method, check, run):
        child = multiprocessing.get_context(method).Process(target=check, args=(run,), daemon=True)
        child.start()
        child.join(40)
        assert child.exitcode == 0, (method, child.exitcode)

    @ry.function
    def large(x):
        return ops.tanh(x @ x)

    def works_in_parallel(run):
        x = np.float32(np.random.default_rng(0).normal(size=(400, 400)) / 20)
        assert_same(run(x), np.tanh(x @ x))

    if __name__ == "__main__":
        # Fork while another thread is compiling, and so holds our locks and numba's.
        run, compiling = ry.compile(lookup, weights()), threading.Event()
        original = jit.job
        jit.job = lambda *given: (compiling.set(), original(*given))[1]
        threading.Thread(target=run, args=(np.arange(7),)).start()
        assert compiling.wait(60)
        in_child("fork", works, run)
        in_child("spawn", works, run)
        works_in_parallel(parallel := ry.compile(large, threads=2))
        in_child("fork", works_in_parallel, parallel)
        works_in_parallel(parallel)
    """
    processes.run(tmp_path, MODEL + script, RELAYISH_CACHE=str(tmp_path / "cache"))


def test_memory_is_flat_over_a_million_calls(tmp_path):
    script = """
    import gc, psutil
    run, process = ry.compile(lookup, weights()), psutil.Process()
    good, bad = np.arange(3), np.array([1, 2, 99])

    def serve(rounds):
        for number in range(rounds):
            for _ in range(97):
                run(good)
            run([1, 2, 3])
            run(good[:: 1 + number % 2])
            try:
                run(bad if number % 200 else good.astype(float))
            except ry.Error:
                continue
            raise AssertionError("it should have failed")
        gc.collect()
        return process.memory_info().rss, sys.getallocatedblocks()

    before, after = serve(500), serve(10_000)
    # One word for each call would be 8 MB, and one object for each failure 10,000 blocks.
    assert after[0] - before[0] < 2 << 20 and after[1] - before[1] < 3000, (before, after)
    works(run)
    """
    processes.run(tmp_path, MODEL + script, memory=1 << 30)


def test_processes_share_a_cache_and_one_dies_in_mid_write(tmp_path):
    script = """
    import signal
    from relayish import cache

    def die(draft, target, replace=os.replace):
        if "artefact" not in str(target):
            return replace(draft, target)
        os.truncate(draft, os.path.getsize(draft) // 2)
        os.kill(os.getpid(), signal.SIGKILL)

    if sys.argv[1] == "dies":
        os.replace = die
    written, write = [], cache.write
    cache.write = lambda name, *content: (written.append(name), write(name, *content))
    assert ry.compile(ry.function(lambda x: x * 3 + 1))(np.float32([1, 2])).tolist() == [4, 7]
    print(len(written))
    """
    cache = {"RELAYISH_CACHE": str(tmp_path / "cache")}
    doomed = processes.start(tmp_path, script, "dies", **cache)
    doomed.communicate(timeout=60)
    assert doomed.returncode == -signal.SIGKILL and list((tmp_path / "cache").glob("*.part"))
    rivals = [processes.start(tmp_path, script, "lives", **cache) for _ in range(3)]
    assert any([int(processes.finish(rival)) for rival in rivals])
    again = subprocess.run(rivals[0].args, env=os.environ | cache, capture_output=True, text=True)
    assert again.stdout == "0\n", again.stderr
