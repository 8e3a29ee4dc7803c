import subprocess
import sys

SCRIPT = """
import sys
import relayish as ry
heavy = {"numba", "pygments", "prompt_toolkit", "safetensors", "relayish.nn", "relayish.workloads"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
assert ry.Module(ry.Function([x := ry.var("x")], x + 1))(2) == 3 and "numpy.ma" not in sys.modules
from relayish import nn
assert nn is ry.nn and "lstm" in ry.workloads.NAMES
assert all(hasattr(ry, name) for name in ry.__all__) and not hasattr(ry, "nothing")
"""


def test_importing_the_package_loads_nothing_heavy():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
