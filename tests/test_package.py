"""The source package, and the wheel that is built from it, in an environment of their own."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
THOROUGH = bool(os.environ.get("RELAYISH_THOROUGH"))


def run(*command, **options):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(command, env=env, capture_output=True, text=True, **options)


def succeed(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "relayish", source / "relayish")
    for name in ("setup.cfg", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    succeed(sys.executable, "-m", "build", "--no-isolation", source)
    return source / "dist"


def link_requirements(site):
    """Those that the installed package declares, from this environment: it saves a download."""
    pending, linked = list(metadata.distributions(name="relayish", path=[str(site)])), set()
    for package in pending:
        for needed in map(Requirement, package.requires or ()):
            wanted = needed.marker is None or needed.marker.evaluate({"extra": ""})
            if wanted and (found := metadata.distribution(needed.name)).name not in linked:
                linked.add(found.name)
                pending.append(found)
                for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                    (site / top).symlink_to(found.locate_file(top))


def test_the_wheel_holds_every_module(built):
    with zipfile.ZipFile(next(built.glob("*.whl"))) as wheel:
        held = {name for name in wheel.namelist() if name.startswith("relayish/")}
    modules = {path.relative_to(ROOT).as_posix() for path in (ROOT / "relayish").rglob("*.py")}
    assert held == modules | {"relayish/py.typed", "relayish/deploy/runtimes/module.mjs"}


@pytest.mark.parametrize("kind", ["whl", "tar.gz"][: 1 + THOROUGH])
def test_it_runs_with_only_its_required_dependencies(built, kind, tmp_path):
    venv.create(home := tmp_path / "env", symlinks=True)
    python, command = home / "bin" / "python", home / "bin" / "relayish"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"]
    succeed(*install, *["--no-deps"] * (not THOROUGH), next(built.glob(f"*.{kind}")))
    if not THOROUGH:
        link_requirements(Path(sysconfig.get_path("purelib", vars={"base": home})))
    where = succeed(python, "-c", "import relayish; print(relayish.__file__)", cwd=tmp_path)
    assert where.startswith(str(home))
    succeed(command, "convert", "mlp", "mlp.rly", cwd=tmp_path)
    assert "float32" in succeed(command, "run", "lstm", cwd=tmp_path)
    refusal = run(command, "convert", "mlp.rly", "mlp.onnx", cwd=tmp_path).stderr
    assert "missing-dependency" in refusal and "[onnx]" in refusal
