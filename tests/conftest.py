import gc
import itertools
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from relayish.formats import rly
from tests.service import processes

# Both peers would otherwise report their use to their makers.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

ROOT = Path(__file__).parent.parent

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Compile into a cache of this run's own, which worker processes inherit."""
    if "RELAYISH_CACHE" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="relayish-tests-")
        os.environ["RELAYISH_CACHE"] = folder.name
        config.add_cleanup(folder.cleanup)


def pytest_collection_finish():
    """With torch and JAX imported, a full collection takes longer than most tests."""
    gc.freeze()
    gc.set_threshold(20_000, 20, 50)


@pytest.fixture(scope="session", autouse=True)
def _every_saved_model_opens_in_a_fresh_process(tmp_path_factory):
    folder, numbers, save = tmp_path_factory.mktemp("saved"), itertools.count(), rly.save

    def save_and_keep(module, path, *options):
        save(module, path, *options)
        shutil.copy(path, folder / f"{next(numbers)}_{path.parent.name}.rly")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rly, "save", save_and_keep)
        yield
    if saved := list(folder.iterdir()):
        processes.run(folder, "for path in sys.argv[1:]: ry.load(path)", *saved)


@pytest.fixture(scope="session")
def assets():
    folder = Path(os.environ.get("RELAYISH_ASSETS", ROOT.parent / "shared"))
    if not (folder / "models").is_dir():
        reason = f"no published models in {folder}: set RELAYISH_ASSETS"
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
    return folder


@pytest.fixture
def normal():
    """Seeded float32 arrays: `normal(2, 3)`."""
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape).astype(np.float32)
