"""Imported models against the outputs that Keras itself gave."""

import os
import tarfile
import warnings
from pathlib import Path

import numpy as np
import pytest

import relayish as ry
from relayish.formats.importing import Notice
from tests.compare import assert_same

THOROUGH = bool(os.environ.get("RELAYISH_THOROUGH"))
# A `.h5` file is read in a process of its own. These have the weights that are hard to match up.
LISTS = ("attention", "cells", "masks", "nested", "normalisation", "operations", "shared", "tensor")
with tarfile.open(Path(__file__).with_name("recorded.tar.xz")) as archive:
    MODELS = [
        name
        for name in archive.getnames()
        if not name.endswith((".npz", ".weights.h5")) and not name.startswith("refused")
        if THOROUGH or name.endswith(".keras") or name.startswith(LISTS)
    ]
CASES = [
    f"k{version}_{name}"
    for version in (2, 3)
    for name in (
        "bilstm_last", "bilstm_seq", "gru_dynB", "gru_dynT", "gru_last", "gru_reset_before",
        "gru_seq", "gru_zero_bias", "lstm_cellclip", "lstm_dynB", "lstm_seq", "lstm_state",
    )
] + ["k2_lstm_hardsigmoid"]  # fmt: skip


def arrays(path):
    """The inputs that were recorded beside a model, and its one output or a tuple of them."""
    with np.load(path.with_suffix(".npz")) as saved:
        xs, ys = ([saved[key] for key in saved if key[0] == letter] for letter in "xy")
    return xs, tuple(ys) if ys[1:] else ys[0]


def matches(path, engine=ry.interpret):
    with warnings.catch_warnings():
        is_told = "stateful" in path.name or "narrow" in path.name
        warnings.simplefilter("ignore" if is_told else "error", Notice)
        module = ry.load(path)
    xs, ys = arrays(path)
    assert_same(engine(module)(*xs), ys)
    return module


def composites(module):
    main = module._program.main
    called = [getattr(let.expr, "function", None) for let in main.body.lets]
    return [module._program.functions[name].attrs for name in called if name]


@pytest.mark.parametrize("name", MODELS)
def test_recorded_models_match_keras(recorded, name):
    matches(recorded / name)


@pytest.mark.parametrize("name", MODELS if THOROUGH else ["masking-2.22.h5", "crnn-3.16.keras"])
def test_recorded_models_match_compiled(recorded, name):
    matches(recorded / name, ry.compile)


@pytest.mark.parametrize("name", CASES)
def test_shared_cases_match_keras_and_are_composites(assets, name):
    module = matches(assets / "keras_cases" / f"{name}.keras")
    wanted = ["gru"] if "gru" in name else ["lstm"] * (2 if "bilstm" in name else 1)
    assert [attrs["composite"] for attrs in composites(module)] == wanted


@pytest.mark.parametrize(
    "name", CASES if THOROUGH else ["k2_lstm_hardsigmoid", "k3_bilstm_last", "k3_gru_reset_before"]
)
def test_shared_cases_match_compiled(assets, name):
    matches(assets / "keras_cases" / f"{name}.keras", ry.compile)


@pytest.mark.parametrize("name", [case[3:] for case in CASES if case.startswith("k3")])
def test_both_versions_give_the_same_composite(assets, name):
    two, three = (ry.load(assets / "keras_cases" / f"k{v}_{name}.keras") for v in (2, 3))
    assert composites(two) == composites(three)


@pytest.mark.parametrize(("release", "expected"), [("2.22", 0.7), ("3.16", 2 / 3)])
def test_hard_sigmoid_is_that_of_the_version(recorded, release, expected):
    module = ry.load(recorded / f"activations-{release}.keras")
    outputs = ry.interpret(module)(np.ones((1, 7, 4), np.float32))
    np.testing.assert_allclose(outputs[3], expected, rtol=1e-6)


def test_go_backwards_is_in_the_order_of_processing(edited, recorded, normal):
    def forwards(config):
        for layer in config["config"]["layers"]:
            layer["config"].update({"go_backwards": False} if "LSTM" in layer["class_name"] else {})

    name, x = "recurrent_options-3.16.keras", normal(2, 5, 3)
    backward = ry.interpret(ry.load(recorded / name))(x)[3]
    assert_same(backward, ry.interpret(ry.load(edited(name, forwards)))(x[:, ::-1])[3])


def test_holes_in_a_mask_are_skipped(recorded, normal):
    run, x = ry.interpret(ry.load(recorded / "masking-2.22.keras")), normal(2, 3, 3)
    holed = np.zeros((2, 6, 3), np.float32)
    holed[0, [1, 2, 4]], holed[1, [0, 3, 5]] = x
    assert_same(run(holed), run(x))


def test_states_passed_on_continue_a_sequence(recorded, normal):
    run = ry.interpret(ry.load(recorded / "states_in-3.16.keras"))
    x, h, c = normal(2, 4, 3), normal(2, 4), normal(2, 4)
    assert_same(run(x[:, 2:], *run(x[:, :2], h, c)[1:3])[:3], run(x, h, c)[:3])


def test_free_sizes_take_any_value_and_fixed_ones_are_kept(recorded, normal):
    run = ry.interpret(ry.load(recorded / "masking-3.16.keras"))
    for steps in (1, 7, 300):
        x = normal(3, steps, 3)
        assert_same(run(x)[1:2], run(x[1:2]))
    with pytest.raises(ry.Error, match=r"shape-mismatch[\s\S]*input `input_layer`"):
        ry.interpret(ry.load(recorded / "autoencoder-3.16.keras"))(normal(2, 5, 3))


def test_inputs_go_by_name_and_dictionaries_by_sorted_key(recorded):
    path = recorded / "dictionaries-3.16.keras"
    (a, z), ys = arrays(path)
    module = ry.load(path)
    assert_same(ry.interpret(module)(z=z, a=a), ys)
    assert module._program.main.attrs["outputs"] == ("b", "y")


def test_token_ids_may_be_integers_where_the_file_says_float(recorded):
    path = recorded / "built_by_call-2.22.keras"
    (ids,), ys = arrays(path)
    assert_same(ry.interpret(ry.load(path))(ids.astype(np.int64)), ys)


def test_an_unknown_token_is_reported_at_its_layer(recorded):
    with pytest.raises(ry.Error, match=r"layer `embedding` \(Embedding\)"):
        ry.interpret(ry.load(recorded / "masks-2.22.keras"))([[1, 6]])


def test_a_stateful_layer_starts_afresh_and_says_so(recorded):
    path = recorded / "stateful-3.16.keras"
    with pytest.warns(Notice, match="stateful layers .`lstm`"):
        run = ry.interpret(ry.load(path))
    xs, ys = arrays(path)
    assert_same((run(*xs), run(*xs)), (ys, ys))


def test_a_layer_that_is_called_twice_has_its_weights_once(recorded):
    weights = ry.load(recorded / "seq2seq-3.16.keras").weights
    assert [name for name in weights if "embeddings" in name] == ["embedding/embeddings"]


@pytest.mark.parametrize("name", ["seq2seq-2.22.keras", "convolutional_lstm-3.16.keras"])
def test_an_imported_model_can_be_saved(recorded, tmp_path, name):
    ry.save(ry.load(recorded / name), tmp_path / "model.rly")
    xs, ys = arrays(recorded / name)
    assert_same(ry.interpret(ry.load(tmp_path / "model.rly"))(*xs), ys)
