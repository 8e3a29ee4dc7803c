"""On a real cluster of two worker processes, on loopback."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from dask.distributed import Client

import relayish as ry
from examples import score_folder


def by_numpy(path, w, u, v):
    h = np.zeros(len(u))
    for x in np.load(path):
        h = np.tanh(x @ w + h @ u)
    return 1 / (1 + np.exp(-h @ v))


@pytest.fixture(scope="module")
def client():
    with score_folder.local_cluster(2) as cluster, Client(cluster) as connected:
        yield connected


def test_no_result_is_lost_when_a_worker_is_killed(client, tmp_path):
    score_folder.make_sequences(tmp_path, 60)
    paths, weights = sorted(map(str, tmp_path.iterdir())), score_folder.seeded_weights()
    model = ry.compile(score_folder.rnn_score, weights)
    fatal, first_run = np.load(paths[30]), tmp_path / "first run"
    first_run.touch()

    def dying(xs):
        """Kills its own worker in mid-task, once."""
        if np.array_equal(xs, fatal) and first_run.exists():
            first_run.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return model(xs)

    before = set(client.run(os.getpid).values())
    found = list(score_folder.scores(client, dying, paths, per_task=2))
    client.wait_for_workers(2)
    assert len(before - set(client.run(os.getpid).values())) == 1
    assert sorted(path for path, _, _ in found) == paths
    for path, values, problem in found:
        assert not problem
        np.testing.assert_allclose(values, [by_numpy(path, **weights)], atol=1e-5)


def test_the_script_takes_a_scheduler_and_reports_a_bad_file(client, tmp_path):
    np.save(tmp_path / "narrow.npy", np.zeros((4, 3), np.float32))
    script = [sys.executable, score_folder.__file__, tmp_path, "--make", "5"]
    done = subprocess.run(
        [*script, "--scheduler", client.scheduler.address], capture_output=True, text=True
    )
    assert done.returncode == 1 and "narrow.npy: " in done.stderr
    rows = dict(line.split(",") for line in done.stdout.splitlines())
    assert len(rows) == 5
    for name, score in rows.items():
        expected = by_numpy(tmp_path / name, **score_folder.seeded_weights())
        assert float(score) == pytest.approx(expected, abs=1e-5)
