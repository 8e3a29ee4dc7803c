"""More threads give the same numbers, and the pool survives what a service does to it."""

import concurrent.futures
import ctypes
import multiprocessing
import os
import time

import numpy as np
import pytest

import relayish as ry
from relayish import ops, workloads
from relayish.runtime import threads
from tests.compare import assert_same


@pytest.fixture(autouse=True)
def three_cores(monkeypatch):
    monkeypatch.setattr(threads, "cores", lambda: 3)


@ry.function
def wide(x, w, images, kernels):
    y = ops.softmax(x @ w)
    return y, ops.tanh(y.reshape(-1)), x[:1] @ w, ops.conv(images, kernels, padding=1)


@ry.function
def two_loops(xs, table, first, second, w):
    h = g = xs[0]
    for at in first:
        h = ops.tanh(h @ w + xs[at])
    for at in second:
        g = ops.tanh(g @ w + table[at])
    return h - g


@pytest.fixture
def pair(normal):
    w, xs, table = 0.1 * normal(64, 64), normal(500, 64), normal(7, 64)
    args = xs, table, np.arange(3000) % 500, np.arange(3000) % 7
    return ry.compile(two_loops, {"w": w}, threads=2), args


def test_kernels_in_uneven_parts(normal):
    params = {"w": normal(300, 1031) / 17, "kernels": normal(21, 5, 3, 3)}
    alone, shared = (ry.compile(wide, params, threads=n) for n in (1, 3))
    for rows, batch in (2, 2), (37, 1), (200, 13), (5, 3):
        args = normal(rows, 300), normal(batch, 5, 31, 29)
        first = shared(*args)
        assert_same(first, alone(*args))
        assert_same(shared(*args), first, tolerance=0)
    assert shared.source().count('= kernel("relayish_shared') >= 4
    assert "shared" not in alone.source() and "up to 3 threads" in shared.explain()


def test_both_directions_at_once():
    work = workloads.bilstm(steps=60, input=96, hidden=80)
    run = ry.compile(work.module, work.params, threads=2)
    for _ in range(3):
        assert_same(run(*work.inputs), ry.interpret(work.module, work.params)(*work.inputs))
    assert "may run on another thread" in run.explain()


def test_a_failure_on_either_side_is_located_and_harmless(pair):
    run, args = pair
    expected = run(*args)
    assert "start_task" in run.source()
    for side, text in ((2, "xs[at]"), (3, "table[at]")):
        for step in (0, -1):
            wrong = list(args)
            wrong[side] = args[side].copy()
            wrong[side][step] = 999
            with pytest.raises(ry.Error, match="999") as caught:
                run(*wrong)
            assert text in str(caught.value)
            assert_same(run(*args), expected, tolerance=0)


def test_concurrent_callers_share_the_workers(pair):
    run, args = pair
    expected = run(*args)
    with concurrent.futures.ThreadPoolExecutor(6) as callers:
        for result in callers.map(lambda _: run(*args), range(60)):
            assert_same(result, expected, tolerance=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::RuntimeWarning")
def test_a_forked_child_starts_workers_of_its_own(pair):
    run, args = pair
    expected = run(*args)

    def child():
        assert_same(run(*args), expected, tolerance=0)
        assert len(os.listdir("/proc/self/task")) == 2

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_idle_workers_sleep(pair):
    run, args = pair
    run(*args)
    asleep = (ctypes.c_int64 * 6).from_address(threads.pool_address())
    for _ in range(2000):
        if asleep[5]:
            break
        time.sleep(0.01)
    assert asleep[5]


def test_the_default_count(monkeypatch):
    monkeypatch.setenv("RELAYISH_THREADS", "2")
    assert [threads.thread_count(n) for n in (None, 1, 8)] == [2, 1, 3]
    monkeypatch.setenv("RELAYISH_THREADS", "many")
    with pytest.raises(ry.Error, match="RELAYISH_THREADS"):
        threads.thread_count(None)
