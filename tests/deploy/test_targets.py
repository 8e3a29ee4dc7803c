"""Real models on each kind of processor: x86-64 under valgrind, Arm under qemu, and in Node."""

import os
import sys
import zipfile

import numpy as np
import onnxruntime
import pytest

import relayish as ry
from relayish import Tensor, workloads
from tests.backend.test_integer_products import products
from tests.deploy.running import Call, Program, agrees, assert_arrays, run
from tests.workloads.oracles import assert_matches

everywhere = pytest.mark.parametrize("where", ["x86_64", "aarch64", "wasm32"])


def reference(workload, args):
    """The interpreter's result, once torch has agreed."""
    result = ry.interpret(workload.module, workload.params)(*args)
    assert_matches(result, workload, args)
    return result


@everywhere
def test_silero(assets, tmp_path, where):
    path, calls = assets / "models/silero/silero_vad.onnx", []
    session, state = onnxruntime.InferenceSession(path), np.zeros((2, 1, 128), np.float32)
    for frame in np.random.default_rng(0).normal(0, 0.1, (3, 1, 576)).astype(np.float32):
        given = {"input": frame, "state": state, "sr": np.array(16000)}
        calls.append((tuple(given.values()), result := tuple(session.run(None, given))))
        state = result[1]
    agrees(where, tmp_path, ry.load(path), (Tensor[1, 576], Tensor[2, 1, 128], int), calls, 1e-4)


SIZES = {
    "tree_lstm": {"leaves": 9, "trees": 3, "input": 20, "hidden": 13},
    "seq2seq": {"steps": 6, "length": 5, "vocabulary": 30, "input": 9, "hidden": 21},
}


@everywhere
@pytest.mark.parametrize("name", SIZES)
def test_trees_and_a_beam_search(tmp_path, name, where):
    made = getattr(workloads, name)(**SIZES[name])
    calls = [(args, reference(made, args)) for args in made.examples]
    agrees(where, tmp_path, ry.Module(made.module, made.params), made.inputs, calls)


@everywhere
def test_an_int8_gru(tmp_path, where):
    made = workloads.gru(steps=9, input=70, hidden=45, outputs=30)
    small, (xs,) = ry.quantize(ry.Module(made.module, made.params)), made.inputs
    calls = [((xs[:steps],), small(xs[:steps])) for steps in (9, 2)]
    np.testing.assert_allclose(calls[0][1], reference(made, made.inputs), atol=0.01)
    agrees(where, tmp_path, small, [Tensor[None, 1, 70]], calls, 1e-4)


@pytest.mark.parametrize(("cpu", "has_sdot"), [("cortex-a76", True), ("cortex-a53", False)])
def test_arms_integer_sums_are_exact(tmp_path, cpu, has_sdot):
    module, args, expected = products()
    expected = tuple(x.astype(np.float32) for x in expected)
    program = Program(tmp_path, module, target="aarch64", cpu=cpu)
    (outcome,) = program(Call(tuple(args), expected), under=["qemu-aarch64", "-cpu", cpu])
    assert_arrays(outcome.arrays, expected, 0)
    assert (b"sdot" in run("aarch64-linux-gnu-objdump", "-d", tmp_path / "m.a").stdout) == has_sdot


def test_webassemblys_integer_sums_are_exact(tmp_path):
    module, args, expected = products()
    agrees("wasm32", tmp_path, module, (), [(tuple(args), tuple(expected))], 0)


double = ry.function(lambda x: x + x)
X = np.arange(40, dtype=np.float32)


@pytest.mark.parametrize(
    ("target", "cpu", "emulated", "lacks"),
    [
        ("x86_64", None, "Nehalem", "AVX2"),
        ("x86_64", None, "Haswell,-xsave", "AVX2"),
        ("x86_64", None, "Haswell", None),
        ("x86_64", "x86-64-v4", "Haswell", "AVX-512"),
        ("x86_64", "alderlake", "Haswell", "AVX-VNNI"),
        ("x86_64", "x86-64", "Opteron_G1", None),
        ("aarch64", "neoverse-n1", "cortex-a53", "dot product"),
    ],
)
def test_create_asks_the_processor(tmp_path, target, cpu, emulated, lacks):
    program, emulator = Program(tmp_path, double, X, target=target, cpu=cpu), f"qemu-{target}"
    done = program.start(Call((X,), X), under=[emulator, "-cpu", emulated], check=not lacks)
    if lacks:
        assert done.returncode == 2
        assert "this processor lacks" in done.stderr.decode() and lacks in done.stderr.decode()
    else:
        assert done.stdout.endswith((X + X).tobytes())


def test_for_this_processor_it_gives_the_bits_that_compile_does(tmp_path):
    module, params, args = workloads.layernorm_lstm(steps=7, input=33, hidden=40)
    expected = ry.compile(module, params, threads=1)(*args)
    program = Program(tmp_path, ry.Module(module, params), *args, cpu="native")
    for outcome in program(*[Call(args, expected)] * 3):
        assert_arrays(outcome.arrays, expected, 0)


_MACOS = "cc -shared -Wl,-u,_m_run -o out --target="
LINKERS = {
    "arm64-apple-macos": f"{_MACOS}aarch64-macos",
    "x86_64-apple-darwin": f"{_MACOS}x86_64-macos",
    "x86_64-pc-windows-msvc": "lld-link /dll /noentry /force:unresolved /include:m_run /out:out",
}


@pytest.mark.parametrize("target", LINKERS)
def test_other_systems_linkers_take_the_library(tmp_path, target):
    made = workloads.gru(steps=3, input=8, hidden=8)
    ry.build(ry.Module(made.module, made.params), tmp_path / "m.a", *made.inputs, target=target)
    run(sys.executable, "-m", "ziglang", *LINKERS[target].split(), "m.a", cwd=tmp_path)
    linked = (tmp_path / "out").read_bytes()
    assert b"needs rank 3" in linked and made.params["head"].bias.tobytes() in linked


@pytest.mark.skipif(
    not os.environ.get("RELAYISH_THOROUGH"),
    reason="the linker first builds Windows' C library, for minutes: set RELAYISH_THOROUGH",
)
def test_a_wheel_links_for_windows(tmp_path):
    made = workloads.gru(steps=3, input=8, hidden=8)
    module = ry.Module(made.module, made.params)
    wheel = ry.build(module, tmp_path / "m.whl", *made.inputs, target="x86_64-windows")
    assert zipfile.ZipFile(wheel).read("m/model.dll").startswith(b"MZ")
