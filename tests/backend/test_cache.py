import os
import subprocess
import sys

PROGRAM = """
import numpy as np, relayish as ry
from relayish import cache
written, write = [], cache.write
cache.write = lambda *entry: (written.append(entry), write(*entry))
run = ry.compile(ry.function(lambda x, w: x * w + {}), dict(w=np.float32([{}, 2])))
print(run(np.ones(2))[0], len(written) > 0)
"""


def run(folder, constant=1, weight=1):
    command = [sys.executable, "-c", PROGRAM.format(constant, weight)]
    env = os.environ | {"RELAYISH_CACHE": str(folder)}
    return subprocess.run(
        command, env=env, capture_output=True, text=True, check=True
    ).stdout.split()


def test_the_cache_is_used_never_stale_and_mended(tmp_path):
    assert run(tmp_path) == ["2.0", "True"]
    assert run(tmp_path, weight=5) == ["6.0", "False"]
    assert run(tmp_path, constant=3) == ["4.0", "True"]
    for file in tmp_path.iterdir():
        file.write_bytes(file.read_bytes()[:-9])
    assert run(tmp_path) == ["2.0", "True"]


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    assert run(tmp_path / "file" / "cache") == ["2.0", "True"]
