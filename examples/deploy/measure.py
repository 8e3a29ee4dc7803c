"""Measures built models beside onnxruntime, on one thread, with the engines taking turns.

    npm install onnxruntime-web
    python examples/deploy/measure.py silero_vad.onnx

It needs Linux, a C compiler, Node, and the extras `bench` and `linker`.
"""

import argparse
import ctypes
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

import relayish as ry
from relayish import Tensor, nn, ops

HERE, BLOCK = Path(__file__).parent, 1000
SILERO = Tensor[1, 576], Tensor[2, 1, 128], int
FIRST_RESULT = """
import sys, numpy as np, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
zeros = {"input": np.zeros((1, 576), "f"), "state": np.zeros((2, 1, 128), "f")}
zeros["sr"] = np.array(16000)
onnxruntime.InferenceSession(sys.argv[1], options).run(None, zeros)
print(*(line for line in open("/proc/self/status") if "VmHWM" in line))
"""


@ry.function
def amplifier(xs: Tensor[64, 1, 1], h: Tensor[1, 32], c: Tensor[1, 32], cell, head):
    ys, (h, c) = nn.lstm(xs, cell, (h, c))
    return ops.dense(ys, head) + xs, h, c


def from_c(folder, module, types, args, cpu):
    """Gives a function that times so many calls. `folder` gets the library, and a program."""
    folder.mkdir()
    library = ry.build(module, folder / "m.a", *types, cpu=cpu)
    for options in (["-shared", "-fPIC", "-o", "timer.so"], ["-o", "first"]):
        words = ["cc", "-O2", "-I.", HERE.resolve() / "timer.c", library, "-lm", *options]
        subprocess.run(words, cwd=folder, check=True)
    timer, shapes = ctypes.CDLL(folder / "timer.so"), [np.int64(x.shape) for x in args]
    timer.m_create.restype = ctypes.c_void_p
    model = ctypes.c_void_p(timer.m_create())

    def timed(count):
        pairs, seconds = zip(args, shapes, strict=True), np.empty(count)
        ports = np.int64([[x.ctypes.data, x.ndim, shape.ctypes.data] for x, shape in pairs])
        if timer.time_calls(model, ports.ctypes, count, seconds.ctypes):
            sys.exit("the built model failed")
        return seconds

    return timed


def from_python(function, *args):
    def timed(count):
        seconds, now = [], time.perf_counter
        for _ in range(count):
            start = now()
            function(*args)
            seconds.append(now() - start)
        return seconds

    return timed


def compare(title, folder, module, file, types, args, calls):
    """Prints each engine's percentiles, and gives the median of the first."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, compiled = onnxruntime.InferenceSession(file, options), ry.compile(module, threads=1)
    feed = {port.name: x for port, x in zip(session.get_inputs(), args, strict=True)}
    np.testing.assert_allclose(compiled(*args)[0], session.run(None, feed)[0], atol=1e-4)
    folder.mkdir()
    engines = {
        'C, cpu="native"': from_c(folder / "native", module, types, args, "native"),
        "C, the default cpu": from_c(folder / "default", module, types, args, None),
        "ry.compile": from_python(compiled, *args),
        "onnxruntime": from_python(session.run, None, feed),
    }
    blocks = [[timed(BLOCK) for timed in engines.values()] for _ in range(calls // BLOCK)]
    figures = np.percentile(blocks, [50, 99, 99.9], axis=(0, 2)).T * 1e6
    print(f"{title}, {calls:,} calls: p50, p99 and p99.9 in µs, and the speed over onnxruntime's")
    for name, row in zip(engines, figures, strict=True):
        print(f"  {name:20}", *(f"{x:7.1f}" for x in row), f"{figures[-1, 0] / row[0]:6.2f}x")
    return figures[0, 0] / 1e6


def launches(*commands):
    """The median seconds and peak kilobytes of each."""

    def launch(command):
        start = time.perf_counter()
        said = subprocess.run(command, capture_output=True, check=True).stdout
        return time.perf_counter() - start, int(said.split()[1])

    return np.median([[launch(command) for command in commands] for _ in range(15)], axis=0)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("silero", type=Path)
    parser.add_argument("--calls", type=int, default=100_000)
    options, rng = parser.parse_args(), np.random.default_rng(0)

    def normal(*shape):
        return rng.normal(0, 0.1, shape).astype(np.float32)

    with tempfile.TemporaryDirectory() as scratch:
        folder, vad, calls = Path(scratch), ry.load(options.silero), max(options.calls, BLOCK)
        args = normal(1, 576), normal(2, 1, 128), np.array(16000)
        compare("Silero VAD", folder / "vad", vad, options.silero, SILERO, args, calls)
        built, weights = folder / "vad/default", sum(x.nbytes for x in vad.weights.values())
        print(f"Size beyond the weights: {((built / 'm.a').stat().st_size - weights) / 1e3:.0f} KB")
        ours, theirs = launches(
            [built / "first"], [sys.executable, "-c", FIRST_RESULT, options.silero]
        )
        print(f"Launch to first result: {ours[0] * 1e3:.1f} ms against {theirs[0] * 1e3:.0f} ms")
        print(f"Peak memory: {ours[1] / 1024:.1f} MiB against {theirs[1] / 1024:.1f} MiB")

        cell = {"weight_ih": normal(128, 1), "weight_hh": normal(128, 32), "bias_ih": normal(128)}
        amp = ry.Module(amplifier, {"cell": cell, "head": normal(1, 32)})
        ry.save(amp, file := folder / "amp.onnx")
        args = normal(64, 1, 1), normal(1, 32), normal(1, 32)
        seconds = compare("An amplifier's LSTM", folder / "amp", amp, file, (), args, calls)
        print(f"  At 48 kHz, the first is {64 / 48_000 / seconds:.0f} times real time")

        ry.build(vad, folder / "m.wasm", *SILERO)
        command = ["node", shutil.copy(HERE / "timer.mjs", folder), options.silero]
        node = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        ours, theirs = np.median(node["seconds"], axis=1) * 1e6
        print(
            f"Silero VAD in Node: {ours:.0f} µs against {theirs:.0f} µs in onnxruntime-web "
            f"{node['version']}: {theirs / ours:.2f}x"
        )


if __name__ == "__main__":
    main()
