"""The C interface: its header, its symbols, its failures and its use of memory."""

import ctypes
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import relayish as ry
from relayish import Cons, List, Nil, Tensor, nn, ops, prelude, workloads
from relayish.formats.importing import Builder
from tests.deploy.running import STRICT, VALGRIND, Call, Nested, Output, Program, assert_arrays, run

N = ry.dims("N")
TABLE = np.arange(15, dtype=np.float32).reshape(5, 3)


@ry.function
def fragile(x: Tensor[N, 3], y: Tensor[N], at: int, count: int):
    assert at != 4, "not the {last} row"
    row = ops.take(TABLE, at, 0)
    return x + row, ops.cumsum(ops.ones(count), 0)[-1] + y.sum()


def test_each_failure_has_its_number_and_its_line_and_leaves_the_model_working(tmp_path):
    x, y, program = TABLE[:2], TABLE[0, :2], Program(tmp_path, fragile)
    good = Call((x, y, 1, 3), (x + TABLE[1], np.float32(4)))
    failures = [
        (Call((y, y, 1, 3)), "RANK_MISMATCH", "input `x` needs rank 2, not 1", "def fragile"),
        (Call((x.T, y, 1, 3)), "SHAPE_MISMATCH", "axis 1 of input `x` needs the size 3, not 2", ""),
        (Call((x, x[0], 1, 3)), "SHAPE_MISMATCH", "needs the size 2 (N), not 3", "def fragile"),
        (Call((x, y, Nested(-1, (0,), []), 3)), "RANK_MISMATCH", "input `at`", "def fragile"),
        (Call((x, y, -(2**63), 3)), "INDEX_OUT_OF_RANGE", f"{-(2**63)}", "row = ops.take"),
        (Call((x, y, 4, 3)), "RAISED", "not the {last} row", "assert at != 4"),
        (Call((x, y, 1, 2**50)), "LIMIT", "not enough memory", "return x + row"),
        (Call((x, y, 1, 2**20), allowed=2**19), "LIMIT", "not enough memory", "return x + row"),
        (Call((np.ones((9999, 3), "f"), np.ones(9999, "f"), 1, 3), allowed=0), "LIMIT", "", ""),
    ]
    outcomes = program(*(call for bad, *_ in failures for call in (bad, good)), under=VALGRIND)
    header = (tmp_path / "m.h").read_text()
    for (_, code, message, line), failed, after in zip(
        failures, outcomes[::2], outcomes[1::2], strict=True
    ):
        assert f"RY_ERROR_{code} = {failed.status}" in header
        assert message in failed.report and line in failed.report
        assert re.search(r"--> test_library.py:\d+:", failed.report)
        assert_arrays(after.arrays, good.result)


def test_an_output_may_be_the_next_input_also_after_a_failure(tmp_path):
    @ry.function
    def step(x: Tensor[None], y: Tensor[None], fails: bool):
        assert not fails
        return ops.concatenate([y, x + 1, y]), x

    calls, pair = [], (TABLE[0], TABLE[1])
    for number in range(14):
        given = (Output(0), Output(1)) if number else pair
        pair = np.concatenate([pair[1], pair[0] + 1, pair[1]]), pair[0]
        calls += [Call((*given, True)), Call((*given, False), pair)]
    assert_arrays(Program(tmp_path, step)(*calls, under=VALGRIND)[-1].arrays, pair, 0)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("bilstm", {"steps": 300, "batch": 16}), ("seq2seq", {}), ("resnet", {"blocks": 1})],
)
def test_with_fixed_sizes_no_call_allocates(tmp_path, name, sizes):
    module, params, args = getattr(workloads, name)(**sizes)
    result = ry.compile(module, params)(*args)
    outcomes = Program(tmp_path, ry.Module(module, params), *args)(*[Call(args, result)] * 3)
    assert [outcome.requests for outcome in outcomes] == [0, 0, 0]
    assert_arrays(outcomes[-1].arrays, result, 1e-4)


def test_with_open_sizes_only_a_larger_call_allocates(tmp_path):
    module, params, (xs,) = workloads.bilstm(steps=2000, input=8, hidden=32)
    run, lengths = ry.compile(module, params), [700, 700, 700, 3, 650, 2000, 2000, 1999, 700, 1]
    program = Program(tmp_path, ry.Module(module, params), Tensor[None, 1, 8])
    outcomes = program(*(Call((xs[:n],), run(xs[:n])) for n in lengths), under=VALGRIND)
    assert [at for at, outcome in enumerate(outcomes) if outcome.requests] == [0, 5]


def test_a_deep_tree_is_built_with_the_headers_constructors(tmp_path):
    @ry.function
    def total(tree: nn.BinaryTree[Tensor[2]]):
        match tree:
            case nn.Leaf(x):
                return x
            case nn.Branch(left, right):
                return total(left) + total(right)

    ry.build(total, tmp_path / "sum.a")
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "sum.h"
        enum { DEPTH = 300000 };
        static ry_tensor rooms[DEPTH][sum_Branch_FIELDS], room[sum_Leaf_FIELDS];
        int main(void) {
            float x[] = {1, -2};
            int64_t shape[] = {2};
            ry_tensor vector = {x, 1, shape}, leaf = sum_Leaf(room, vector), tree = leaf, out;
            for (int i = 0; i < DEPTH; i++) tree = sum_Branch(rooms[i], tree, leaf);
            sum_model *m = sum_create();
            if (sum_run(m, &tree, &out)) return 1;
            printf("%g %g\\n", ((float *)out.data)[0], ((float *)out.data)[1]);
            shape[0] = 1;
            if (sum_run(m, &tree, &out)) puts(sum_error(m));
            if (sum_run(m, &vector, &out)) puts(sum_error(m));
            if (sum_run(m, NULL, &out) && sum_run(m, &tree, NULL)) puts(sum_error(m));
            sum_destroy(m);
        }
    """)
    run("gcc", "-std=c99", *STRICT, "main.c", "sum.a", "-lm", cwd=tmp_path)
    said = run(tmp_path / "a.out").stdout.decode()
    assert said.startswith("300001 -600002\n") and "needs the size 2, not 1" in said
    assert "needs a case of `BinaryTree`" in said and "`outputs` is NULL" in said


def test_two_models_link_into_one_cpp_program_and_need_only_libc(tmp_path):
    ry.build(ry.function(lambda x: ops.sin(x)), tmp_path / "one.a", Tensor[ry.float64])
    ry.build(ry.function(lambda x: x * 3), tmp_path / "two-b.a", Tensor[ry.float64])
    ry.build(ry.function(lambda x: x - 1), tmp_path / "three.so", Tensor[ry.float64])
    for file, options in (("one.a", "-g"), ("three.so", "-D")):
        listed = run("nm", options, "--defined-only", tmp_path / file).stdout.decode()
        names = {f"{file.partition('.')[0]}_{x}" for x in ("create", "run", "error", "destroy")}
        assert set(re.findall(r" [A-Z] (\w+)", listed)) == names
    needed = re.findall(r"U (\w+)", run("nm", "-u", tmp_path / "one.a").stdout.decode())
    assert set(needed) <= {"malloc", "free", "memcpy", "memset", "sysconf", "sin"}
    calls = "".join(f"{x}_run({x}_create(), &x, &x);" for x in ("one", "two_b", "three"))
    (tmp_path / "main.cpp").write_text(f"""
        #include <cstdio>
        #include "one.h"
        #include "two-b.h"
        #include "three.h"
        int main() {{
            double first = 0.5;
            ry_tensor x = {{&first, 0, nullptr}};
            {calls}
            std::printf("%.9f", *static_cast<double *>(x.data));
        }}
    """)
    run("g++", *STRICT, "main.cpp", "one.a", "two-b.a", "./three.so", cwd=tmp_path)
    assert run(tmp_path / "a.out", cwd=tmp_path).stdout.decode() == f"{3 * np.sin(0.5) - 1:.9f}"


def test_names_stay_text(tmp_path):
    names = ["*/ #error\n/* x", "trigraph??/", "back\\", "%s {} é\u202e\x01"]
    b = Builder("names.onnx")
    inputs = [b.input(name, "float32", [name, 2]) for name in names]
    ry.build(b.finish(inputs, names=[f"{name}!" for name in names]), tmp_path / "m.so")
    header = (tmp_path / "m.h").read_text("ascii")
    assert '1  "trigraph?\\?/"  float32 [' in header
    run("gcc", "-std=c99", *STRICT, "-fsyntax-only", tmp_path / "m.h")
    library = ctypes.CDLL(tmp_path / "m.so")
    library.m_create.restype, library.m_error.restype = ctypes.c_void_p, ctypes.c_char_p
    model, x, shape = ctypes.c_void_p(library.m_create()), np.ones(2, "f"), np.array([1, 2])
    ports = np.array([[x.ctypes.data, rank, shape.ctypes.data] for rank in (2, 2, 2, 1)])
    assert library.m_run(model, ports.ctypes, ports.ctypes)
    assert "`%s {} é\u202e?` needs rank 2" in library.m_error(model).decode()


def test_a_build_gives_the_same_bytes_in_any_process_and_folder(tmp_path):
    for seed in "12":
        (folder := tmp_path / seed).mkdir()
        code = (
            "import relayish as ry; w = ry.workloads.tree_lstm(input=40, hidden=40)\n"
            "m = ry.quantize(ry.Module(w.module, w.params))\n"
            "for kind in ('a', 'whl'): ry.build(m, 'm.' + kind, *w.inputs)"
        )
        (folder / "make.py").write_text(code)
        environment = os.environ | {"PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "make.py"], cwd=folder, env=environment, check=True)
    first, second = ({p.name: p.read_bytes() for p in (tmp_path / x).iterdir()} for x in "12")
    assert len(first) == 4 and first == second


@ry.function
def repeated(x: Tensor[1000], count: int):
    xs: List[Tensor[1000]] = Nil()
    for _ in range(count):
        x = x + 1
        xs = Cons(x, xs)
    return prelude.length(xs)


def test_the_memory_limit_is_built_in(tmp_path, monkeypatch):
    monkeypatch.setenv("RELAYISH_MEMORY_LIMIT", "8M")
    x = np.ones(1000, np.float32)
    failed, after = Program(tmp_path, repeated)(Call((x, 10**9)), Call((x, 50), 50))
    assert "not enough memory" in failed.report and after.arrays == [50]


@pytest.mark.parametrize(
    ("file", "args", "options", "message"),
    [
        ("m.onnx", (), {}, "one of .a, .so, .wasm, .whl"),
        ("3d.a", (), {}, "cannot begin a C name"),
        ("json.whl", (), {}, "its own use for `json`"),
        ("nowhere/m.a", (), {}, "folder does not exist"),
        ("m.a", (), {"target": "riscv64"}, "no target 'riscv64'"),
        ("m.a", (), {"cpu": "znver9"}, "no cpu 'znver9'"),
        ("m.a", (), {"target": "aarch64", "cpu": "haswell"}, "no cpu 'haswell'"),
        ("m.a", (), {"target": "wasm32", "cpu": "native"}, "this processor"),
        ("m.so", (), {"target": "wasm32"}, "cannot hold code for wasm32"),
        ("m.wasm", (), {"target": "x86_64"}, "cannot hold code for x86_64"),
        ("m.a", (TABLE.T, TABLE[0], 1, 1), {}, "does not fit"),
    ],
)
def test_a_refusal_leaves_the_old_files(tmp_path, file, args, options, message):
    for name in ("m.a", "m.h"):
        (tmp_path / name).write_text("old")
    with pytest.raises(ry.Error, match=message):
        ry.build(fragile, tmp_path / file, *args, **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old", "old"]


def test_a_header_that_cannot_be_written_leaves_the_old_library(tmp_path):
    (tmp_path / "m.a").write_text("old")
    (tmp_path / "m.h").mkdir()
    with pytest.raises(ry.Error, match="m.h: it is a folder"):
        ry.build(fragile, tmp_path / "m.a")
    assert (tmp_path / "m.a").read_text() == "old"


def test_only_linking_needs_a_tool(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "ziglang", None)
    assert ry.build(fragile, tmp_path / "m.a").stat().st_size
    for kind in ("so", "wasm", "whl"):
        with pytest.raises(ry.Error, match=r"\[linker\]"):
            ry.build(fragile, tmp_path / f"m.{kind}")


def test_open_ranks_are_asked_for(tmp_path):
    with pytest.raises(ry.Error, match="rank of every tensor in `x`"):
        ry.build(ry.function(lambda x: x), tmp_path / "m.a")


def test_related_sizes_are_checked_and_shape_an_empty_list(tmp_path):
    @ry.function
    def wider(xs: List[Tensor[N]], y: Tensor[2 * N + 1]):
        return prelude.map(lambda x: y, xs)

    xs, y = TABLE[:0], np.ones(7, np.float32)
    calls = Call((xs, y), np.ones((0, 7), np.float32)), Call((TABLE, y[1:]))
    assert "2 * N + 1 is 6, where 7 is needed" in Program(tmp_path, wider)(*calls)[1].report
