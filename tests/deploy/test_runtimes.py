"""What the wheel and the ES module do themselves."""

import subprocess
import sys
import threading
import venv
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import relayish as ry
from relayish import Record, Tensor, ops
from tests.deploy.running import in_node, package
from tests.deploy.test_values import TERM, State, X, data

Picks = Record[{"x": Tensor[None, 3], "ids": Tensor[None, ry.int32]}]


@ry.function
def spin(p: Picks, steps: int):
    x = p.x[p.ids]
    for _ in range(steps):
        x = ops.sin(x)
    return Record(x=x, steps=steps)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return package(tmp_path_factory.mktemp("wheel"), spin)


def test_the_wheel_installs_and_runs_with_only_numpy(tmp_path):
    wheel = ry.build(spin, tmp_path / "My_Spin.whl")
    assert wheel.parent == tmp_path and wheel.name.startswith("my_spin-1.0-py3-none-")
    venv.create(tmp_path / "clean")
    python = tmp_path / "clean/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python, "-q"]
    (packages,) = (tmp_path / "clean").glob("lib/*/site-packages")
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / part.name).symlink_to(part)
    subprocess.run([*pip, "install", "--no-index", wheel], check=True)
    code = (
        "import importlib.util, My_Spin; assert not importlib.util.find_spec('relayish')\n"
        "print(My_Spin.run({'x': [[1, 2, 3]], 'ids': [0]}, steps=0).x)"
    )
    done = subprocess.run([python, "-I", "-c", code], capture_output=True, check=True, cwd=tmp_path)
    assert done.stdout.strip() == b"[[1. 2. 3.]]"


def test_it_converts_as_compiled_code_does(built):
    pair = namedtuple("Pair", "ids x")([3, 1], np.float64(X.T).T[:, ::-1])
    first, second = built.run(steps=np.int8(1), p=pair), built.run((X, []), 0)
    np.testing.assert_allclose(first["x"], np.sin(X[[3, 1], ::-1]), 1e-6)
    assert first.x.dtype == np.float32 and first.steps == 1 and second.x.shape == (0, 3)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (((X, [0]),), r"takes \(p, steps\)"),
        (({"x": X}, 1), r"a record of \(x, ids\)"),
        (((X, [0.5]), 1), "`p.ids` needs int32, not float64"),
        (((X, [2**31]), 1), "does not fit in int32"),
        (((X, [[0], []]), 1), "needs a tensor"),
        (((X, [0]), None), "needs int64"),
        (((X.T, [0]), 1), "needs the size 3, not 4"),
        (((X, [4]), 1), r"(?s)out of range.*x = p.x\[p.ids\]"),
    ],
)
def test_mistakes(built, args, message):
    with pytest.raises(built.Error, match=message):
        built.run(*args)


def test_other_threads_run_during_a_call(built):
    interval, ticks, ended = sys.getswitchinterval(), [], threading.Event()
    sys.setswitchinterval(100)  # So only a call that gives up the GIL lets this thread go on.
    try:
        with ThreadPoolExecutor(2) as pool:
            work = pool.submit(lambda: (built.run((X, [0] * 99), 50_000), ended.set()))
            ticks += [ended.is_set(), pool.submit(built.run, (X, [1]), 0).result().x]
    finally:
        sys.setswitchinterval(interval)
    assert not ticks[0] and np.all(ticks[1] == X[1]) and work.result()[0].steps == 50_000


def test_its_own_classes_make_trees_of_any_depth(tmp_path):
    m = package(tmp_path, data)
    term = m.Blank()
    for depth in range(5000):
        term = m.Phrase([term], flags=(True, depth))
    mirrored, _, state = m.run(term, m.Some(X[0]), m.State(X[1], 1))
    assert mirrored.flags == (False, 4999) and m.run(TERM, m.Nothing(), state)[2].count == 2
    term.parts.append(term)
    with pytest.raises(m.Error, match="contains itself"):
        m.run(term, m.Nothing(), State(X[1], 1))
    with pytest.raises(m.Error, match="one of Blank, Word, Phrase"):
        m.run(X, m.Nothing(), state)


def test_the_es_module_takes_bare_arrays_and_reports_mistakes(tmp_path):
    ry.build(spin, tmp_path / "m.wasm")
    six = [1, 2, 3, 4, 5, 6]
    calls = {
        "takes (p, steps)": [{"x": six, "ids": [0]}],
        "the fields x, ids": [{"x": six}, 0],
        "fills [?,3], not 4": [{"x": six[:4], "ids": [0]}, 0],
        "needs integers": [{"x": six, "ids": [0.5]}, 0],
        "fit in int32": [{"x": six, "ids": [2**31]}, 0],
        "needs rank 2, not 1": [{"x": {"data": six, "shape": [6]}, "ids": [0]}, 0],
        "x = p.x[p.ids]": [{"x": six, "ids": [2]}, 0],
    }
    *failures, result = in_node(tmp_path, [*calls.values(), [{"x": six, "ids": [1]}, 0]])
    assert all(wanted in said for wanted, said in zip(calls, failures, strict=True)), failures
    assert result["x"] == {"data": ["4", "5", "6"], "shape": [1, 3]}
