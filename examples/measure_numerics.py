"""Times Fourier transforms beside SciPy's, a Kalman filter beside JAX's, and `ry.checkpoint`.

taskset -c 0 python examples/measure_numerics.py
"""

import functools
import re
import statistics
import timeit
from pathlib import Path

import jax
import numpy as np
import scipy.fft

import relayish as ry
from relayish import ops, workloads
from relayish.workloads import linear

random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape, np.float32)


def compare(title, ours, theirs, *args):
    """Checks the results, and prints the medians of 31 rounds that are taken in turn."""
    runs = [functools.partial(f, *args) for f in (ours, theirs)]
    got, expected = (jax.tree.leaves(ry.leaves(run())) for run in runs)
    for a, b in zip(got, expected, strict=True):
        assert np.abs(a - b).max() <= 1e-4 * np.abs(b).max(), title
    calls = max(1, int(0.01 / timeit.timeit(runs[0], number=1)))
    rounds = [[timeit.timeit(run, number=calls) / calls for run in runs] for _ in range(31)]
    own, other = map(statistics.median, zip(*rounds, strict=True))
    print(f"| {title} | {other / own:.2f}x | {own * 1e6:,.1f} µs | {other * 1e6:,.1f} µs |")


def memory(run, args):
    """The KiB that a first call adds to the process at its peak, as Linux counts them."""

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    run(*args)
    return peak() - before


def transforms():
    for name, rows, length in [
        ("rfft", 1, 512),
        ("rfft", 1000, 512),
        ("rfft", 1000, 400),
        ("irfft", 1, 512),
        ("irfft", 1000, 512),
        ("rfft", 100, 1009),
    ]:
        x = normal(rows, length)
        x = scipy.fft.rfft(x) if name == "irfft" else x
        given = ry.var("x", shape=x.shape, dtype=x.dtype)
        run = ry.compile(ry.Function([given], getattr(ops.fft, name)(given)), threads=1)
        compare(f"`{name}`, {rows} by {length}", run, getattr(scipy.fft, name), x)


def kalman(states=4, seen=2, steps=1000):
    move, look = 0.9 * np.linalg.qr(normal(states, states))[0], normal(seen, states)
    drift, noise = (0.1 * np.eye(n, dtype=np.float32) for n in (states, seen))
    first = np.zeros(states, np.float32), np.eye(states, dtype=np.float32)

    def stepper(library):
        def step(state, y):
            x, p = move @ state[0], move @ state[1] @ move.T + drift
            gain = library.linalg.solve(look @ p @ look.T + noise, look @ p).T
            x = x + gain @ (y - look @ x)
            return (x, p - gain @ look @ p), x

        return step

    step = ry.function(stepper(ops))

    @ry.function
    def ours(ys):
        state, xs = first, []
        for y in ys:
            state, x = step(state, y)
            xs.append(x)
        return ops.stack(xs)

    scan = jax.jit(lambda ys: jax.lax.scan(stepper(jax.numpy), first, ys)[1])
    title = f"Kalman filter, {states} states, {steps} steps"
    compare(
        title, ry.compile(ours, threads=1), lambda ys: np.asarray(scan(ys)), normal(steps, seen)
    )


def checkpoint(steps=4096, stretch=64):
    scan = linear.selective_scan
    again = ry.checkpoint(scan)

    @ry.function
    def whole(a, h, xs, deltas, bs, cs):
        return ops.sum(scan(h, xs, deltas, bs, cs, a)[1] ** 2)

    @ry.function
    def in_stretches(a, h, xs, deltas, bs, cs):
        total = 0.0
        for at in range(0, len(xs), stretch):
            parts = [x[at : at + stretch] for x in (xs, deltas, bs, cs)]
            h, ys = again(h, *parts, a)
            total = total + ops.sum(ys**2)
        return total

    a = -np.exp(workloads.mamba().params["w"].a_log)
    xs, deltas = normal(steps, 1, len(a)), abs(normal(steps, 1, len(a))) / 8
    args = a, normal(1, *a.shape), xs, deltas, *normal(2, steps, 1, a.shape[1])
    runs = [ry.compile(ry.grad(loss), threads=1).prepare(*args) for loss in (in_stretches, whole)]
    small, large = (memory(run, args) for run in runs)
    compare(f"Gradient of Mamba's scan, {steps} steps, with `checkpoint`", *runs, *args)
    print(f"It takes {small / 1024:.1f} MiB, against {large / 1024:.1f} MiB.")


if __name__ == "__main__":
    transforms()
    kalman()
    checkpoint()
