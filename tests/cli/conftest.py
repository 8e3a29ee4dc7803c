import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from relayish.cli import main
from tests.repl.transcripts import SAMPLE


@pytest.fixture
def relayish(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder that holds model.py, xs.npy and h.npy."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copy(SAMPLE, "model.py")
    np.save("xs.npy", np.arange(8.0).reshape(4, 2) / 8)
    np.save("h.npy", np.float32([0.5, -0.5]))

    def run(*words):
        status = main(words)
        out, err = capsys.readouterr()
        assert "Traceback" not in err and "fault in relayish" not in err, err
        return SimpleNamespace(status=status, out=out, err=err)

    return run
