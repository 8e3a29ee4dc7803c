"""Every Python example in docs/ runs. A fragment is given the names and files that it assumes."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from relayish import ops
from tests.dsl.oracles import define

ROOT = Path(__file__).parent.parent
EXAMPLES = {
    page.stem: code
    for page in sorted((ROOT / "docs").glob("*.md"))
    if (code := "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)))
}
RUN_ELSEWHERE = {
    "errors": "tests/diagnostics/test_docs.py",
    "language": "tests/diagnostics/test_docs.py",
    "nn": "tests/nn/test_native.py",
    "training": "tests/nn/test_training.py",
    "gradients": "tests/transforms/test_gradients.py",
}


def zeros(*shape):
    return np.zeros(shape, np.float32)


def assumed(page, request):
    def published(source, name):
        shutil.copy(request.getfixturevalue("assets") / source, name)

    match page:
        case "export":
            import torch

            return {"net": torch.nn.LSTM(3, 4).eval(), "x": torch.zeros(5, 1, 3)}
        case "files":
            from tests.passes.test_pipeline import recursive

            return {"lstm": recursive, "w": zeros(3, 8), "u": zeros(2, 8), "b": zeros(8)}
        case "keras" | "tflite":
            published(
                f"keras_cases/k3_gru_seq.{page}", "model.keras" if page == "keras" else "gru.tflite"
            )
            return {
                "x": np.load(request.getfixturevalue("assets") / "keras_cases/k3_gru_seq.npz")["x"]
            }
        case "onnx" | "streaming":
            published("models/silero/silero_vad.onnx", "silero_vad.onnx")
            return {"frame": zeros(1, 576), "state": zeros(2, 1, 128)}
        case "softmax":
            return {"x": zeros(2, 3), "axis": -1} | {
                n: getattr(ops, n) for n in ("max", "exp", "sum", "log")
            }
        case "workloads":
            Path("dev.txt").write_text("(3 (2 good) (2 (2 enough) (2 film)))\n" * 200)
            return {"vectors": dict.fromkeys(["good", "enough", "film"], zeros(4))}
    return {}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", EXAMPLES)
def test_a_pages_examples_run(page, request, tmp_path, monkeypatch):
    if page in RUN_ELSEWHERE:
        assert f'"{page}.md"' in (ROOT / RUN_ELSEWHERE[page]).read_text("utf-8")
        return
    monkeypatch.chdir(tmp_path)
    define(EXAMPLES[page], **assumed(page, request))


def test_the_tutorials_report_is_exact(tmp_path):
    (tmp_path / "model.py").write_text(EXAMPLES["tutorial"].partition("print(report)")[0] + "raise")
    done = subprocess.run(
        [sys.executable, "model.py"], cwd=tmp_path, capture_output=True, text=True
    )
    page = (ROOT / "docs/tutorial.md").read_text("utf-8")
    assert re.findall(r"```text\n(.*?)```", page, re.S)[0] in done.stderr
