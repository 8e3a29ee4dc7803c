"""What other systems lack, taken away from this one."""

from tests.service import processes

MODEL = """
@ry.function
def rnn(xs, h, w):
    for x in xs:
        assert x[0, 0] < 5, "too large"
        h = ops.tanh(x @ w + h)
    return h

w, xs = np.eye(512, dtype=np.float32), np.ones((3, 64, 512), np.float32)
run = ry.compile(rnn, {"w": w}, threads=2)
np.testing.assert_allclose(run(xs, xs[0] * 0), np.tanh(1 + np.tanh(1 + np.tanh(1))), 1e-5)
try:
    run(xs * 9, xs[0])
except ry.Error as failure:
    print(failure.diagnostics[0].message)
"""
NOT_ELF = """
from relayish.backend import linker
def unusual(file):
    raise linker._Unusual
linker._laid_out = unusual
"""
NOT_POSIX = """
import ctypes, numba
del os.register_at_fork, os.fork, os.sched_getaffinity, os.sysconf
loaded = ctypes.CDLL.__init__
def by_name_only(self, name, *args, **options):
    assert name is not None, "Windows has no CDLL(None)"
    loaded(self, name, *args, **options)
ctypes.CDLL.__init__ = by_name_only
for name in [name for name in sys.modules if name.startswith("relayish")]:
    del sys.modules[name]
import relayish as ry
from relayish import ops
"""


def test_object_files_that_only_llvm_can_link_run_cold_and_warm(tmp_path):
    for _ in range(2):
        (tmp_path / "script0.py").unlink(missing_ok=True)
        assert "too large" in processes.run(tmp_path, NOT_ELF + MODEL, RELAYISH_CACHE="cache")


def test_without_the_calls_that_only_posix_has(tmp_path):
    assert "too large" in processes.run(tmp_path, NOT_POSIX + MODEL)
