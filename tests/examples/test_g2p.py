import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import relayish as ry
from examples import g2p, quantized_accuracy

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def wheel():
    found = next((ROOT / ".downloads").glob("g2p_en-*.whl"), None)
    if found is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "`make test` fetches g2p-en's weights"
        )
    return found


@pytest.mark.parametrize("backend", [ry.interpret, ry.compile])
def test_the_packages_own_predictions(assets, wheel, backend):
    expected = json.loads((assets / "models/g2p/expected.json").read_text())
    assert (expected["graphemes"], expected["phonemes"]) == (g2p.LETTERS, g2p.PHONEMES)
    run = backend(g2p.pronounce, params=g2p.load_weights(wheel))
    said = {word: [g2p.PHONEMES[p] for p in run(g2p.spell(word))] for word in expected["pred"]}
    assert len(said) == 196 and said == expected["pred"]


def test_the_demo(wheel):
    command = [sys.executable, "-m", "examples.g2p", wheel, "bankrupt", ""]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert "(List[int]) -> List[int]" in output
    assert "B AE1 NG K R AH0 P T" in output


def test_quantizing_changes_few_answers(assets, wheel, tmp_path, capsys, monkeypatch):
    words = json.loads((assets / "models/g2p/expected.json").read_text())["pred"]
    (tmp_path / "words.txt").write_text("\n".join(words))
    silero, wavs = assets / "models/silero/silero_vad.onnx", (assets / "data/speech").glob("*.wav")
    monkeypatch.setattr(quantized_accuracy, "SCHEMES", ["int8"])
    quantized_accuracy.main(list(map(str, [wheel, tmp_path / "words.txt", silero, *wavs])))
    same, _, agreed, frames = map(int, re.findall(r" (\d+) ", capsys.readouterr().out))
    assert same >= 186 and agreed >= 0.99 * frames
