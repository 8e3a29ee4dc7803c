"""A saved model opens in a process that has read nothing else."""

import contextlib
import pickle
from pathlib import Path

import pytest
import torch

import relayish as ry
from relayish import workloads
from tests.damaged import specimens
from tests.service.processes import run

STRETCH = Path(__file__).with_name("version1_stretch.rly")
"""Saved by 0.1.0, from an ONNX model of `(a - b) / 2`. It must never be written again."""


def test_a_released_file_that_broadcasts_open_sizes(tmp_path):
    script = """
        model = ry.load(sys.argv[1])
        assert "internal.stretch" in str(model)
        print(model([3.0, 5.0], [1.0]), model([1.0], [3.0, 5.0]))
    """
    assert run(tmp_path, script, STRETCH) == "[1. 2.] [-1. -2.]\n"


def test_no_module_registers_an_operator_that_importing_the_package_does_not(tmp_path):
    script = """
        import importlib, pkgutil
        from relayish.ops.record import REGISTRY

        before = set(REGISTRY)
        for module in pkgutil.walk_packages(ry.__path__, "relayish."):
            if not module.name.startswith(("relayish.bench.", "relayish.__main__")):
                importlib.import_module(module.name)
        print(sorted(set(REGISTRY) - before))
    """
    assert run(tmp_path, script) == "[]\n"


@pytest.mark.filterwarnings("ignore")
def test_models_from_every_source(assets, tmp_path):
    specimens.write(tmp_path)
    models = [getattr(workloads, name)().module for name in workloads.WITH_PEERS]
    models.append(ry.from_torch(torch.nn.GRU(2, 3).eval(), (torch.ones(4, 1, 2),)))
    files = [path for path in sorted(tmp_path.iterdir()) if path.suffix != ".py"]
    for path in (*files, *(assets / "models/silero").glob("*.onnx")):
        with contextlib.suppress(ry.Error):  # Some of the Keras files are there to be refused.
            models.append(ry.load(path))
    assert len(models) > len(files)
    (folder := tmp_path / "saved").mkdir()
    for number, model in enumerate(models):
        ry.save(model, folder / f"{number}.rly")
        (folder / f"{number}.pickle").write_bytes(pickle.dumps(ry.Module(model)))
    script = """
        from pathlib import Path

        for path in Path("saved").glob("*.rly"):
            assert ry.load(path) == pickle.loads(path.with_suffix(".pickle").read_bytes()), path
        assert not [name for name in sys.modules if name.endswith(".importing")]
    """
    run(tmp_path, script)


def test_a_lack_of_memory_is_a_report(tmp_path):
    script = """
        import resource, psutil

        w = np.ones((4000, 4000), np.float32)
        ry.save(ry.function(lambda x: x @ w), "large.rly")
        room = psutil.Process().memory_info().vms + w.nbytes // 2
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        try:
            ry.load("large.rly")
        except ry.Error as failure:
            print(failure)
    """
    assert "large.rly: there is not enough memory" in run(tmp_path, script, RUST_BACKTRACE="0")
