import os

import pytest

from relayish import cache
from tests.service import processes


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RELAYISH_CACHE", str(tmp_path))
    monkeypatch.setenv("RELAYISH_CACHE_LIMIT", "10K")


def test_the_least_recently_used_go_first_and_other_files_stay(tmp_path):
    (tmp_path / "notes.txt").write_bytes(bytes(50_000))
    names = [cache.name("test", number) for number in range(4)]
    for age, name in enumerate(names[:3]):
        cache.write(name, bytes(3000))
        os.utime(tmp_path / name, (age, age))
    assert cache.read(names[0]) == bytes(3000)
    cache.write(names[3], bytes(3000))
    assert [cache.has(name) for name in names] == [True, False, True, True]
    cache.trim(0)
    assert os.listdir(tmp_path) == ["notes.txt"]


def test_an_entry_over_the_limit_evicts_nothing():
    cache.write(small := cache.name("test", "small"), b"kept")
    cache.write(large := cache.name("test", "large"), bytes(20_000))
    assert cache.read(small) == b"kept" and cache.read(large) is None


def test_an_entry_under_another_s_name_is_not_read(tmp_path):
    cache.write(one := cache.name("test", 1), b"one")
    (tmp_path / one).rename(tmp_path / (two := cache.name("test", 2)))
    assert cache.read(two) is None


CHURN = """
from relayish import cache
found = 0
for turn in range(3000):
    number = turn * int(sys.argv[1]) % 11
    name, content = cache.name("test", number), bytes([number]) * 2000
    assert (read := cache.read(name)) in (None, content)
    cache.write(name, content)
    found += cache.read(name) == content
print(found)
"""


def test_processes_read_write_and_evict_at_once(tmp_path):
    running = [processes.start(tmp_path, CHURN, stride) for stride in (1, 3, 7)]
    assert all(int(processes.finish(process)) for process in running)
    assert sum(entry.size for entry in cache.entries()) <= 10 * 1024


CLEARED = """
from relayish import cache
w = np.eye(1200, dtype=np.float32)
x = ry.var("x", Tensor["batch", 1200])
ry.save(ry.Module(ry.Function([x], x @ w)), "model.onnx")
run = ry.compile(ry.load("model.onnx"))
for batch in (1, 2):
    assert run(np.ones((batch, 1200), np.float32)).sum() == batch * 1200
    cache.trim(0)
"""


def test_a_running_model_outlives_its_entries(tmp_path):
    processes.run(tmp_path, CLEARED, RELAYISH_CACHE_LIMIT="1G")
    assert not cache.entries()
