import subprocess
import sys

import numpy as np
import pytest

import relayish as ry
from relayish.passes.pipeline import STAGES
from relayish.repl.commands import COMMANDS
from tests.repl.transcripts import SAMPLE, SETUP, converse, say


def test_a_real_pipe():
    script = "ops.sum(ops.ones((3, 2)))\n1 / 0\nf = ry.function(lambda é: é * 2)\nf(21)\nexit(3)\n7"
    done = subprocess.run(
        [sys.executable, "-m", "relayish", "repl"], input=script.encode(), capture_output=True
    )
    lines = done.stdout.decode().splitlines()
    assert (lines[0], lines[-1], done.returncode, done.stderr) == ("6.0", "42", 3, b"")
    assert b"ZeroDivisionError" in done.stdout and b"\x1b" not in done.stdout


def test_the_names_that_are_loaded():
    out = say("""
        foldl(ry.function(lambda a, b: a + b), 0, map(ry.function(lambda x: x * x), [1, 2, 3]))
        list(range(1, 3)), sum([1, 2]), len(prelude.range(5))
        nn.__name__, np.__name__
    """)
    assert out.splitlines() == ["14", "([1, 2], 3, 5)", "('relayish.nn', 'numpy')"]


def test_blocks_need_no_blank_line_and_may_hold_some():
    out = say('''
        @ry.function
        def f(n):
            """A text

        with a margin."""
            if n < 2:
                return 1

        # a comment
            return n * f(n - 1)
        f(
            5
        )
        if f(1) == 2:
            print("no")
        else:
            print("yes")
        for i in range(2): print(i)
        _ + 1
        class Shape(ry.Data): ...
        class Square(Shape):
            side: float
        :type Square(2.0)
    ''')
    assert out.splitlines() == ["120", "yes", "0", "1", "121", "Shape"]


def test_redefinition_reaches_callers():
    out = say("""
        g = ry.function(lambda x: x + 1)
        f = ry.function(lambda x: g(x) * 2)
        f(1)
        g = ry.function(lambda x: x + 10)
        f(1)
    """)
    assert out.split() == ["4", "22"]


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("def f(:", "error[syntax]"),
        ("x = (1,\n:help", "error[syntax]"),
        ("ops.tanhh(1.0)", "did you mean `tanh`"),
        ("opz", "did you mean `ops`"),
        ("ops.ones((2, 3)) @ ops.ones((2, 3))", "ValueError"),
        ("ops.matmul(np.ones((2, 3)), np.ones((2, 3)))", "error[shape-mismatch]"),
        ("raise KeyboardInterrupt", "interrupted"),
        ("def f(): return f()\nf()", "RecursionError"),
        (":tpye 1", "did you mean `type`"),
        (":", "no command"),
        (":ir 3", "not a int"),
        (":ir", "name a model"),
        (":ir (", "error[syntax]"),
        (":type print", "cannot take"),
        (":step", "no run is stopped"),
        (":postmortem", "no call of a model has failed"),
        (":load missing.py", "no such file"),
        (":time foldl", "needs arguments"),
        (":break 12", "no current file"),
        (":break foldl if x >", "not an expression"),
        (":delete 4", "no breakpoint 4"),
    ],
)
def test_a_mistake_is_a_report_and_the_session_goes_on(entry, expected):
    out = say(entry + "\n\n'alive'")
    assert expected in out and out.endswith("'alive'\n")
    assert "Traceback" not in out and "relayish/" not in out and "fault in relayish" not in out


def test_an_interrupt_while_a_function_is_read_leaves_no_trace():
    out = say("""
        from relayish.ir.graph import here, staging
        held = staging(here()); held.__enter__(); raise KeyboardInterrupt
        ops.add(1, 2)
    """)
    assert out.split() == ["interrupted", "3"]


def test_a_report_shows_lines_typed_earlier():
    out = say("""
        @ry.function
        def f(x: Tensor[2, 3]):
            return x @ x
        f(np.ones((2, 3)))
    """)
    assert "return x @ x" in out and ":postmortem" not in out


def test_type():
    out = say(":type lookup\n:type rnn(xs, h)\n:type xs\n:type (1, [2.0])\n:type zip\n", SETUP)
    lookup, rnn, xs, pair, zipped = out.splitlines()
    assert lookup == "lookup(table: Tensor[3, 2], i: int) -> Tensor[2]"
    assert rnn == "rnn(xs: List[Tensor[2]], h: Tensor[2]) -> List[Tensor[2]]"
    assert (xs, pair) == ("Tensor[4, 2]", "tuple[int, List[float]]")
    assert zipped.endswith("-> List[tuple[T0, T1]]")


@pytest.mark.parametrize("stage", STAGES)
def test_ir_at_each_stage_reads_back_and_runs(stage):
    text, names = converse(f":ir {stage} logs(xs + 2)", SETUP)
    np.testing.assert_allclose(ry.parse(text)(names["xs"] + 2), np.log(names["xs"] + 1).sum(), 1e-6)
    assert ("Tensor[" in text) == (stage != "source")
    assert "Tensor[" not in say(f":ir {stage} untyped logs(xs)", SETUP)


def test_source_explain_and_time():
    out, names = converse(":source rnn(xs, h)", SETUP)
    run = ry.compile(names["rnn"])
    assert out.strip() == run.source(names["xs"], names["h"]).strip()
    assert say(":explain rnn(xs, h)", SETUP).strip() == run.explain(names["xs"], names["h"]).strip()
    out = say(":time rnn(xs, h)\nslow = ry.interpret(rnn)\n:time slow(xs, h)\n:time 1 + 1", SETUP)
    assert [line.split(": median")[0] for line in out.splitlines()] == [
        "compiled",
        "interpreted",
        "Python",
    ]


def test_load_again_sees_the_edit(tmp_path):
    path = tmp_path / "my model.py"
    path.write_text("import relayish as ry\nf = ry.function(lambda x: x + 1)\n")
    edited = path.read_text().replace("+ 1", "+ 2")
    edit = f"n = open({str(path)!r}, 'w').write({edited!r})"
    lines = say(f":load {path}\nf(1)\n{edit}\n:load\nf(1)").splitlines()
    assert (lines[1], lines[3]) == ("2", "3")


def test_load_a_model_file_and_a_workload(tmp_path):
    ry.save(ry.function(lambda x: x * 3), tmp_path / "m.rly")
    assert say(f":load {tmp_path}/m.rly\nmodel(2)").splitlines()[-1] == "6"
    out = say(":load lstm:steps=3,batch=2,input=5,hidden=4\n:type\n:nan model(*inputs)")
    assert "Tensor[2, 1]" in out and "no operation made a NaN" in out


def test_a_large_result_is_summarised():
    out = say("np.arange(1000.0)\nnp.ones(2)\nlist(range(100))[-1]")
    assert out.splitlines() == ["float64[1000] in [0, 999], 0 NaN", "array([1., 1.])", "99"]


def test_help_and_the_manual_list_every_command():
    out, manual = say(":help"), (SAMPLE.parents[2] / "docs" / "repl.md").read_text()
    assert all(f":{name}" in out and f"`:{name}" in manual for name in COMMANDS)
