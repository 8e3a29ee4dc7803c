"""Past a limit the refusal is a located error. The worst cases run under a cap on memory."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, save

import relayish as ry
from relayish import Cons, Nil, Tensor, limits, nn, ops
from relayish.cli.arrays import read_arrays
from tests.dsl.oracles import marked, mistake
from tests.service import processes

RUNAWAYS = """
    @ry.function
    def runaway(n, kind):
        if kind == 0:
            return runaway(n + 1, kind) * runaway(n + 2, kind)
        if kind == 1:
            return len(ops.ones((n, n)) * 2 + ops.arange(n).astype(ry.float32).sum())
        if kind == 2:
            return chain(n)
        return len(upwards(n)) if kind == 3 else n

    @ry.function
    def chain(n):
        return n + chain(n + 1) // 2

    @ry.function
    def upwards(n):
        return Nil() if n < 0 else Cons(n, upwards(n + 1))

    def refusal(run, *args):
        try:
            run(*args)
        except ry.Error as failure:
            (found,) = failure.diagnostics
            assert found.code == "limit", failure
            span = found.labels[0].span
            return span.source.line(span.line)
"""


def test_runaway_programs_end_under_a_cap_on_memory(tmp_path):
    script = """
    native, interpreted = ry.compile(runaway), ry.interpret(runaway)
    assert "runaway(n + 1" in refusal(native, 0, 0)
    assert "chain(n" in refusal(native, 0, 2)
    assert "upwards(n + 1" in refusal(native, 0, 3)
    for run in native, interpreted:
        for size in 10**5, 10**9, 2**62:
            assert "ops.ones" in refusal(run, size, 1)
    os.environ["RELAYISH_DEPTH_LIMIT"] = "20K"
    assert "runaway(n + 1" in refusal(interpreted, 0, 0)
    assert native(7, 4) == interpreted(7, 4) == 7
    """
    processes.run(tmp_path, RUNAWAYS + script, memory=1 << 29)


@ry.function
def nested(n):
    return 0 if n == 0 else 1 + nested(n - 1) * (nested(0) + 1)


@pytest.mark.parametrize("backend", [ry.interpret, ry.compile])
def test_depth(backend, monkeypatch):
    monkeypatch.setenv("RELAYISH_DEPTH_LIMIT", "100")
    run = backend(nested)
    found = mistake(run, 110)
    assert "RELAYISH_DEPTH_LIMIT" in found.message and marked(found.labels[0]) == "nested(n - 1)"
    assert run(90) == 90


@ry.function
def repeated(x, n):
    xs = Nil()
    for _ in range(n):
        xs = Cons(x, xs)
    return xs, Cons((n, xs), Nil())


@pytest.mark.parametrize("backend", [ry.interpret, ry.compile])
def test_a_result_that_repeats_one_tensor_counts_in_full(backend, monkeypatch):
    monkeypatch.setenv("RELAYISH_MEMORY_LIMIT", "8M")
    run, x = backend(repeated), np.ones(1 << 16, np.float32)
    found = mistake(run, x, 100)
    assert found.code == "limit" and "RELAYISH_MEMORY_LIMIT" in str(found)
    assert len(run(x, 3)[0]) == 3


@pytest.mark.parametrize(
    "f",
    [
        lambda x, n: x[:n, None] * x[:n],
        lambda x, n: x[:n, None] @ x[None, :n],
        lambda x, n: ops.broadcast_to(x, (n, 2000)),
        lambda x, n: ops.arange(n * n),
        lambda x, n: x[None][ops.zeros(n, ry.int64)],
        lambda x, n: ops.stack(ry.prelude.repeat(x, n)),
        lambda x, n: ops.outer(x, x),
    ],
)
def test_the_interpreter_foresees_a_large_result(f, monkeypatch):
    monkeypatch.setenv("RELAYISH_MEMORY_LIMIT", "8M")
    assert "it needs" in mistake(ry.function(f), np.ones(2000, np.float32), 2000).message


def branches(depth):
    x, sb = ry.var("x"), ry.ScopeBuilder()

    def level(left):
        if left:
            with sb.if_scope(x > left):
                level(left - 1)
        sb.ret(x + left)

    level(depth)
    return ry.Function([x], sb.get())


def test_nesting(monkeypatch):
    assert "RELAYISH_NESTING_LIMIT" in mistake(branches(81), 1).hint
    monkeypatch.setenv("RELAYISH_NESTING_LIMIT", "1000")
    deepest = branches(limits.NESTING.highest)
    assert deepest(500) == 500 and "def main" in ry.compile(deepest).source(500)
    assert mistake(branches(limits.NESTING.highest + 1), 1).code == "limit"


def test_unrolling(monkeypatch):
    @ry.function
    def steps(xs):
        h = ops.zeros(2)
        for x in xs:
            h = ops.tanh(x + h)
        return h

    assert "RELAYISH_UNROLL_LIMIT" in mistake(ry.unroll, steps, Tensor[10**9, 2]).hint
    ry.unroll(steps, Tensor[50, 2])
    monkeypatch.setenv("RELAYISH_UNROLL_LIMIT", "60")
    assert "more than 60" in mistake(ry.unroll, steps, Tensor[50, 2]).message


def test_files_that_declare_giant_tensors_under_a_cap_on_memory(tmp_path):
    def write(name, node, **contents):
        output = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
        save(
            helper.make_model(helper.make_graph([node], "g", [], [output], **contents)),
            tmp_path / name,
        )

    sizes, one = [1 << 20, 1 << 20], numpy_helper.from_array(np.float32([1]), "w")
    shape = numpy_helper.from_array(np.int64(sizes), "shape")
    sparse = helper.make_sparse_tensor(one, numpy_helper.from_array(np.int64([5])), sizes)
    write("a.onnx", helper.make_node("ConstantOfShape", ["shape"], ["y"]), initializer=[shape])
    write("b.onnx", helper.make_node("Expand", ["w", "shape"], ["y"]), initializer=[one, shape])
    write("c.onnx", helper.make_node("Neg", ["w"], ["y"]), sparse_initializer=[sparse])
    script = """
        for name in "abc":
            try:
                ry.load(name + ".onnx")
            except ry.Error as failure:
                print(failure)
    """
    assert processes.run(tmp_path, script, memory=1 << 30).count("RELAYISH_TENSOR_LIMIT") == 3


@pytest.mark.parametrize("read", [nn.load_weights, read_arrays])
def test_an_archive_of_arrays(read, tmp_path, monkeypatch):
    monkeypatch.setenv("RELAYISH_ARCHIVE_LIMIT", "1M")
    np.savez(stored := tmp_path / "stored.npz", w=np.zeros(1 << 18))
    np.savez_compressed(packed := tmp_path / "packed.npz", w=np.zeros(1 << 18))
    assert read(stored)["w"].shape == (1 << 18,)
    assert "RELAYISH_ARCHIVE_LIMIT" in mistake(read, packed).hint


def test_a_limit_that_is_no_number(monkeypatch):
    monkeypatch.setenv("RELAYISH_MEMORY_LIMIT", "lots")
    assert "RELAYISH_MEMORY_LIMIT must be a number" in mistake(nested, 1).message
