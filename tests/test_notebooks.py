"""Runs every notebook in notebooks/, on a kernel of this interpreter."""

import os
from pathlib import Path

import nbclient
import nbformat
import pytest

ROOT = Path(__file__).parent.parent
SHOWS = {
    "lstm_to_native_code": ["List[Tensor[16, 64]]", "while True:", "<details", "compiled: median"],
    "training_curves": ["test accuracy at the root: relayish", "held-out loss", "read right"],
    "shape_bug_and_nan": [
        "error[shape-mismatch]", "weight `w`", "`divide` made a NaN", "at step 6 of the recursion",
        "no operation made a NaN", "native code agree",
    ],
}  # fmt: skip


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs(path, tmp_path, monkeypatch):
    notebook = nbformat.read(path, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells), "clear the outputs"
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("NO_COLOR", "1")
    resources = {"metadata": {"path": tmp_path}}
    nbclient.NotebookClient(notebook, timeout=600, resources=resources).execute()

    shown = []
    for cell in cells:
        failures = [output for output in cell.outputs if output.output_type == "error"]
        assert bool(failures) == ("raises-exception" in cell.metadata.get("tags", ()))
        assert all(failure.traceback[0].startswith("error[") for failure in failures)
        for output in cell.outputs:
            shown += [output.get("text", ""), *output.get("traceback", ())]
            shown += map(str, output.get("data", {}).values())
    text = "".join(shown)
    assert "Traceback" not in text
    assert [part for part in SHOWS.get(path.stem, ()) if part not in text] == []
