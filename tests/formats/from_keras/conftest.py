import io
import json
import tarfile
import zipfile
from pathlib import Path

import h5py
import pytest


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """The folder of models that Keras saved, which record.py describes."""
    folder = tmp_path_factory.mktemp("keras")
    with tarfile.open(Path(__file__).with_name("recorded.tar.xz")) as archive:
        for member in archive:
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


@pytest.fixture
def edited(recorded, tmp_path):
    """A copy of a recorded file, after functions have changed its JSON and its HDF5."""

    def changed(text, change):
        value = json.loads(text)
        change(value)
        return json.dumps(value)

    def edit(name, config=id, weights=id, metadata=id):
        path = tmp_path / name
        if name.endswith(".h5"):
            path.write_bytes((recorded / name).read_bytes())
            with h5py.File(path, "r+") as file:
                file.attrs["model_config"] = changed(file.attrs["model_config"], config)
                weights(file)
            return path
        with zipfile.ZipFile(recorded / name) as old, zipfile.ZipFile(path, "w") as new:
            with h5py.File(data := io.BytesIO(old.read("model.weights.h5")), "r+") as file:
                weights(file)
            new.writestr("metadata.json", changed(old.read("metadata.json"), metadata))
            new.writestr("config.json", changed(old.read("config.json"), config))
            new.writestr("model.weights.h5", data.getvalue())
        return path

    return edit
