"""Files that keep state between calls, beside Keras's results and LiteRT's."""

import importlib
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import relayish as ry
from tests.compare import assert_same
from tests.deploy.running import STRICT, run

FOLDER = Path(__file__).with_name("converted")
CALLS = np.load(FOLDER / "k3_stateful.npz")
FILES = pytest.mark.parametrize("name", ["k3_stateful.keras", "k3_stateful.tflite"])


@FILES
def test_three_calls(name, tmp_path):
    ry.save(ry.load(FOLDER / name, stateful=True), tmp_path / "m.rly")
    model = ry.load(tmp_path / "m.rly")
    assert model.inputs[-1] == "state"
    state = model.initial_state
    for x, expected in zip(CALLS["x"], CALLS["y"], strict=True):
        y, state = model(x, state)
        assert_same(y, expected)
    streamed = ry.stream(model)
    assert_same(ry.compile(streamed)(CALLS["x"], streamed.initial_state), (CALLS["y"], state))


@FILES
def test_without_it_loading_warns(name):
    with pytest.warns(match="stateful=True"):
        model = ry.load(FOLDER / name)
    assert model.initial_state is None and len(model.inputs) == 1


def test_other_formats_have_no_state(tmp_path):
    with pytest.raises(ry.Error, match="keeps nothing between calls"):
        ry.load(tmp_path / "m.onnx", stateful=True)


@pytest.mark.parametrize(
    "name", ["microwakeword/okay_nabu.tflite", "dtln_int8/dtln_noise_suppression.tflite"]
)
def test_a_whole_clip_matches_litert(assets, name):
    path, kernels = assets / "models" / name, OpResolverType.BUILTIN_REF
    litert = Interpreter(str(path), experimental_op_resolver_type=kernels)
    litert.allocate_tensors()
    (given,), (made,) = litert.get_input_details(), litert.get_output_details()
    frames = np.random.default_rng(0).integers(-128, 40, (60, *given["shape"])).astype(np.int8)
    expected = []
    for frame in frames:
        litert.set_tensor(given["index"], frame)
        litert.invoke()
        expected.append(litert.get_tensor(made["index"]))
    model = ry.stream(ry.load(path, stateful=True))
    ys, state = ry.compile(model)(frames, model.initial_state)
    np.testing.assert_array_equal(ys, expected)
    assert all((a != b).any() for a, b in zip(state, model.initial_state, strict=True))


PROGRAM = """
#include <stdio.h>
#include "m.h"
int main(void) {
    static float x[3][%(count)d] = {%(values)s};
    int64_t shape[] = {%(shape)s};
    ry_tensor in[m_INPUTS] = {{0, 3, shape}}, out[m_OUTPUTS];
    m_model *m = m_create();
    m_initial_state(in);
    for (int call = 0; call < 3; call++) {
        in[0].data = x[call];
        if (m_run(m, in, out)) return 1;
        for (int i = 0; i < m_STATES; i++) in[m_STATE + i] = out[m_OUTPUTS - m_STATES + i];
        printf("%%.7f\\n", *(float *)out[0].data);
    }
    return 0;
}
"""


def test_a_built_model_gives_its_first_state(tmp_path, monkeypatch):
    model, xs = ry.load(FOLDER / "k3_stateful.keras", stateful=True), CALLS["x"]
    ry.build(model, tmp_path / "m.a")
    rows = ("{" + ", ".join(map(str, x.ravel().tolist())) + "}" for x in xs)
    parts = {"count": xs[0].size, "values": ", ".join(rows), "shape": str(xs.shape[1:])[1:-1]}
    (tmp_path / "main.c").write_text(PROGRAM % parts)
    run("gcc", "-std=c99", *STRICT, "main.c", "m.a", "-lm", cwd=tmp_path)
    printed = run(tmp_path / "a.out").stdout.split()
    assert_same(np.float32([*map(float, printed)]), CALLS["y"].reshape(3, -1)[:, 0])

    zipfile.ZipFile(ry.build(model, tmp_path / "with_state.whl")).extractall(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    package = importlib.import_module("with_state")
    assert_same(
        package.run(xs[1], package.run(xs[0], package.initial_state())[1])[0], CALLS["y"][1]
    )
    del sys.modules["with_state"]


def test_the_first_state_in_javascript(tmp_path):
    ry.build(ry.load(FOLDER / "k3_stateful.keras", stateful=True), tmp_path / "m.wasm")
    (tmp_path / "main.mjs").write_text(f"""
        import load from "./m.mjs";
        const model = await load();
        let y, state = model.initialState();
        for (const data of {CALLS["x"].reshape(3, -1).tolist()}) {{
          [y, state] = model.run({{ data, shape: {list(CALLS["x"].shape[1:])} }}, state);
          console.log(y.data[0]);
        }}
    """)
    printed = run("node", tmp_path / "main.mjs").stdout.split()
    assert_same(np.float32([*map(float, printed)]), CALLS["y"].reshape(3, -1)[:, 0])
