"""Scores a folder of sequences on a Dask cluster. It needs `pip install ".[dask]"`.

    python examples/score_folder.py sequences/ --make 200 > scores.csv
    python examples/score_folder.py sequences/ --model mine.onnx --scheduler tcp://HOST:8786

A sequence is a `.npy` file of [steps, features]. A model takes one and gives one tensor. The
workers must have relayish, and see the folder at the same path. They need nothing of this file.
"""

import argparse
import contextlib
import csv
import sys
from pathlib import Path

import numpy as np
from dask.distributed import Client, LocalCluster, as_completed

import relayish as ry
from relayish import ops

FEATURES, HIDDEN = 8, 32


@ry.function
def rnn_score(xs, w, u, v):
    h = ops.zeros(HIDDEN)
    for x in xs:
        h = ops.tanh(x @ w + h @ u)
    return ops.sigmoid(h @ v)


def seeded_weights():
    rng = np.random.default_rng(0)
    shapes = {"w": (FEATURES, HIDDEN), "u": (HIDDEN, HIDDEN), "v": (HIDDEN,)}
    return {name: np.float32(rng.standard_normal(shape) / 8) for name, shape in shapes.items()}


def make_sequences(folder, count):
    rng = np.random.default_rng(1)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        with (folder / f"{number:05}.npy").open("xb") as file:
            np.save(file, rng.standard_normal((rng.integers(1, 300), FEATURES), np.float32))


def scores(client, model, paths, per_task=16):
    """Yields (path, scores, problem) for each file, in the order that they finish."""

    def work(batch, model):
        rows = []
        for path in batch:
            try:
                rows.append((path, np.ravel(model(np.load(path))).tolist(), ""))
            except ry.Error as failure:
                rows.append((path, [], failure.diagnostics[0].message))
            except (OSError, ValueError, EOFError) as cause:
                rows.append((path, [], str(cause)))
        return rows

    # As a task's result, and not scattered, the model outlives the workers that hold it.
    shared = client.submit(lambda: model, pure=False)
    batches = [paths[start : start + per_task] for start in range(0, len(paths), per_task)]
    for done in as_completed(client.map(work, batches, model=shared, pure=False)):
        yield from done.result()


def local_cluster(workers):
    return LocalCluster(
        n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", help="a model file; by default, a small RNN with seeded weights")
    parser.add_argument("--scheduler", help="its address; by default, a cluster on this machine")
    parser.add_argument("--workers", type=int, default=2, help="of the local cluster")
    parser.add_argument("--make", type=int, metavar="N", help="first write N random sequences")
    options = parser.parse_args(argv)
    try:
        if options.make:
            make_sequences(options.folder, options.make)
        source = (ry.load(options.model), None) if options.model else (rnn_score, seeded_weights())
        model = ry.compile(*source, threads=1)
    except (ry.Error, OSError) as cause:
        sys.exit(str(cause))
    paths = sorted(str(path.resolve()) for path in options.folder.glob("*.npy"))
    if not paths:
        sys.exit(f"there is no .npy file in {options.folder}: `--make 200` writes some")
    out, failures = csv.writer(sys.stdout, lineterminator="\n"), 0
    with contextlib.ExitStack() as stack:
        cluster = options.scheduler or stack.enter_context(local_cluster(options.workers))
        for path, values, problem in scores(stack.enter_context(Client(cluster)), model, paths):
            if problem:
                failures += 1
                print(f"{path}: {problem}", file=sys.stderr)
            else:
                out.writerow([Path(path).name, *(f"{value:.7g}" for value in values)])
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
