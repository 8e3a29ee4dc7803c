"""Reads Keras models: `.keras` archives of Keras 2 and 3, and whole-model `.h5` files.

Only JSON and arrays are read. Nothing that a file names is imported, and none of its code is run.
"""

from __future__ import annotations

from pathlib import Path

from relayish.formats.from_keras import archive, description, network, survey, weights
from relayish.ir.module import Module


def load(path: Path, stateful: bool = False) -> Module:
    with archive.opened(path) as saved:
        model = description.read(saved.config, saved.release[0])
        notices = survey.check(model, path, stateful)
        weights.attach(model, saved)
    return network.build(model, path, saved.release, notices, stateful)
