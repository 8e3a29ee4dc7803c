"""Start-up beside a trivial cached numba function, and how times grow with the size of the work."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import relayish as ry
from relayish import workloads

TRIVIAL = """
import numba

@numba.njit(cache=True)
def add(a, b):
    return a + b

add(1, 2)
"""
LSTM = """
import sys
import relayish as ry
from relayish.bench.suite import recursive_lstm

work = recursive_lstm(43, 1, 256, int(sys.argv[1]))
ry.compile(work.module, work.params)(*work.inputs)
"""


def launch(script, *args):
    began = time.perf_counter()
    subprocess.run([sys.executable, script, *map(str, args)], check=True)
    return time.perf_counter() - began


def start_up(folder):
    trivial, lstm = folder / "trivial.py", folder / "lstm.py"
    trivial.write_text(TRIVIAL)
    lstm.write_text(LSTM)
    launch(trivial)
    launch(lstm, 64)
    rounds = [(launch(trivial), launch(lstm, 64), launch(lstm, 80 + 16 * i)) for i in range(7)]
    base, again, new = map(statistics.median, zip(*rounds, strict=True))
    print(f"A trivial cached numba function: {base:.2f} s")
    print(f"An LSTM in a second process: {again:.2f} s, {again / base:.2f}x that")
    print(f"An LSTM of a new size: {new:.2f} s, {new / base:.2f}x that")


def first_call(work):
    began = time.perf_counter()
    ry.compile(work.module, work.params, threads=1)(*work.inputs)
    return time.perf_counter() - began


def later_call(work):
    run = ry.compile(work.module, work.params, threads=1)
    return min(timeit.repeat(lambda: run(*work.inputs), number=1, repeat=15))


def tenfold(what, measure, make, size):
    measure(make(size // 2))
    small, large = measure(make(size)), measure(make(10 * size))
    print(f"{what}, {size:,} and {10 * size:,}: {small:.3g} s, {large:.3g} s, {large / small:.1f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        os.environ["RELAYISH_CACHE"] = name
        start_up(Path(name))
        tenfold("Compiling layers", first_call, lambda n: workloads.mlp(layers=n, hidden=16), 25)
        tenfold("LSTM steps", later_call, lambda n: workloads.lstm(steps=n, batch=1), 2000)
        tenfold("Tree leaves", later_call, lambda n: workloads.tree_lstm(leaves=n), 1000)
