import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "relayish", source / "relayish")
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = ["-m", "pip", "install", "--quiet", "--no-deps", "--target", site, source]
    subprocess.run([sys.executable, *install], check=True, capture_output=True)

    def run(*command):
        env = os.environ | {"PYTHONPATH": str(site)}
        options = {"cwd": tmp_path, "env": env, "check": True, "capture_output": True, "text": True}
        return subprocess.run(command, **options).stdout

    assert str(site) in run(sys.executable, "-c", "import relayish; print(relayish.__file__)")
    assert "float32" in run(site / "bin" / "relayish", "run", "lstm")
    modules = [{p.relative_to(r) for p in (r / "relayish").rglob("*.py")} for r in (ROOT, site)]
    assert modules[0] == modules[1]
