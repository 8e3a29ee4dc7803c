"""A short run of each training example, whose loss has to follow its torch twin's."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest

FOLDER = Path(__file__).parents[2] / "examples" / "training"


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)

    def main(name, *words):
        short = ["--steps", 30, "--batch", 8, "--hidden", 16]
        return importlib.import_module(name).main([str(word) for word in (*short, *words)])

    return main


def assert_follows(result):
    ours, theirs = result["losses"]["relayish"], result["losses"]["torch"]
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    assert len(ours) == 30 and np.mean(ours[-5:]) < 0.9 * np.mean(ours[:5])


def test_sentiment(run, assets, tmp_path):
    for name in ("train.txt", "test.txt"):
        lines = (assets / "data/sst" / name).read_bytes().splitlines(keepends=True)
        (tmp_path / name).write_bytes(b"".join(lines[:150]))
    assert_follows(result := run("sentiment", tmp_path, "--curves", tmp_path / "curves.json"))
    accuracy = result["figures"]["test accuracy at the root"]
    assert accuracy["relayish"] == pytest.approx(accuracy["torch"], abs=0.01)
    assert json.loads((tmp_path / "curves.json").read_text())["figures"] == result["figures"]


def test_characters_with_a_stop_halfway(run, assets, tmp_path, monkeypatch):
    text, runs = assets / "data/text/tinyshakespeare.txt", importlib.import_module("runs")
    words = ("characters", text, "--write", 40, "--checkpoint", tmp_path / "run.ckpt")
    rate, numbers = runs.rate, []

    def stopping(optimiser, number, steps):
        numbers.append(number)
        if len(numbers) == 15:
            raise KeyboardInterrupt
        return rate(optimiser, number, steps)

    monkeypatch.setattr(runs, "SAVE_EVERY", 10)
    monkeypatch.setattr(runs, "rate", stopping)
    with pytest.raises(KeyboardInterrupt):
        run(*words)
    assert_follows(result := run(*words))
    assert numbers[15] == 10
    unseen = result["figures"]["held-out loss"]
    assert unseen["relayish"] == pytest.approx(unseen["torch"], rel=1e-3)
    assert result["sample"].startswith("First Citizen:") and len(result["sample"]) == 55


def test_digits(run, tmp_path):
    assert_follows(result := run("digits", tmp_path / "digits.onnx"))
    assert result["figures"]["strings read as relayish reads them"] == {"onnxruntime": 1}
    assert result["figures"]["largest difference of a logit"]["onnxruntime"] < 1e-4
