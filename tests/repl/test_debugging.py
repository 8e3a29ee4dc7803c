import re

import numpy as np
import pytest

from relayish.driver.callables import Runnable
from tests.repl.transcripts import SETUP, converse, line_of, say

W = np.float32([[0.5, -1.0], [2.0, 0.25]])
XS = np.arange(8, dtype=np.float32).reshape(4, 2)


def visited(out):
    return [text.strip() for text in re.findall(r"^-> +\d+ \| (.*)", out, re.M)]


def states():
    found = [np.zeros(2, np.float32)]
    for x in XS:
        found.append(np.tanh(x @ W + found[-1]))
    return found


def test_step_enters_calls_and_next_does_not():
    start = ["match xs:", "h = cell(x, h)"]
    assert visited(say(":debug rnn(xs, h)\n" + "step\n" * 4, SETUP)) == [
        *start, "mixed = x @ W + h", "return ops.tanh(same)", "return Cons(h, rnn(rest, h))",
    ]  # fmt: skip
    out = say(":debug rnn(xs, h)\n" + "next\n" * 3, SETUP)
    assert visited(out) == [*start, "return Cons(h, rnn(rest, h))"]
    assert out.splitlines()[-1].startswith("List([")


def test_next_goes_round_a_loop():
    body = ["for x in xs:", "shifted = x - 1.0", "total = total + ops.sum(ops.log(shifted))"]
    out = say(":debug logs(xs[2:])\n" + "n\n" * 8, SETUP)
    assert visited(out) == [*body, *body, "for x in xs:", "return total"]


def test_a_loop_on_one_line_stops_each_round():
    script = "@ry.function\ndef f(n):\n    for i in range(3): n = n + i\n    return n\n"
    out = say(script + ":break 3 if _step > 0\nf(10)\nc\nc\nc\n")
    assert re.findall(r"step (\d)", out) == ["1", "2", "3"] and out.endswith("13\n")


def test_finish_shows_the_result_then_next_stops_in_the_caller():
    out = say(":break cell\nrnn(xs, h)\nfinish\nnext\n", SETUP)
    assert f"returns float32[2] [{states()[1][0]:.5g}, {states()[1][1]:.5g}]" in out
    assert visited(out)[-1] == "return Cons(h, rnn(rest, h))"


def test_finish_applies_to_the_selected_frame():
    out = say(":break cell\nrnn(xs, h)\ndelete\nup\nfinish\n", SETUP)
    assert "returns List of 4 float32[2]" in out


@pytest.mark.parametrize(
    "call", ["rnn(xs, h)", "ry.interpret(rnn)(xs, h)", "ry.compile(rnn, {'h': h})(xs)"]
)
def test_a_condition_picks_the_step_and_the_run_goes_on(call):
    out, names = converse(f":break cell if x[0] == 4\nys = {call}\nseen = h\ncontinue\n", SETUP)
    assert out.count("breakpoint 1, in cell") == 1 and "step 2" in out
    np.testing.assert_allclose(names["seen"], states()[2], 1e-6)
    np.testing.assert_allclose(np.asarray(names["ys"]), states()[1:], 1e-6)
    assert "_watched" not in Runnable.__call__.__qualname__


def test_a_line_with_no_work_moves_to_the_next_and_aliases_show():
    line = line_of("same = mixed")
    out, names = converse(f":break sample.py:{line}\ncell(xs[1], h)\nlocals\nkept = same\n", SETUP)
    assert visited(out) == ["return ops.tanh(same)"] and "mixed = float32[2] [7, -1.25]" in out
    np.testing.assert_array_equal(names["kept"], XS[1] @ W)


def test_backtrace_up_and_evaluation_in_a_frame():
    script = (
        ":break cell if _step == 2\nrnn(xs, h)\nbt\nup 2\nlen(rest)\ndown\nlen(rest)\nup 99\nup"
    )
    out = say(script, SETUP)
    frames = re.findall(r"#(\d) (\w+) at .*, step (\d)", out)
    assert frames == [("0", "cell", "2"), ("1", "rnn", "2"), ("2", "rnn", "1"), ("3", "rnn", "0")]
    assert re.findall(r"^\d$", out, re.M) == ["2", "1"] and "outermost frame" in out


def test_a_deep_backtrace_is_short():
    out = say(":break cell if _step == 1500\nrnn(np.ones((2000, 2)), h)\nbt", SETUP)
    assert "1482 more calls" in out and len(out.splitlines()) < 30


def test_a_variable_wins_over_a_bare_command():
    out = say("f = ry.function(lambda c: c + 1)\n:debug f(41)\nc\n:c\n")
    assert out.splitlines()[-2:] == ["41", "42"]


def test_a_breakpoint_on_one_lambda_spares_the_others():
    script = "f = ry.function(lambda x: x + 1)\ng = ry.function(lambda x: x + 2)\n:break g\n"
    assert say(script + "f(1)\ng(1)\nc").count("breakpoint 1, in") == 1


def test_large_tensors_show_as_shape_dtype_range_and_nan_count():
    script = "big = np.float32([[1, -2], [np.nan, 5]] * 50)\n:debug cell(big, h)\nlocals\nx"
    assert say(script, SETUP).count("float32[100, 2] in [-2, 5], 50 NaN") == 2


def test_a_failing_condition_stops_and_says_so():
    out = say(":break cell if nope\nrnn(xs, h)\nquit\n'out'", SETUP)
    assert "condition of breakpoint 1 failed" in out and out.endswith("'out'\n")


def test_breakpoints_are_listed_and_deleted():
    out = say(":break cell\n:break logs:3\n:delete 1\n:break\nlen(rnn(xs, h))\n:break cel", SETUP)
    assert out.count("breakpoint 2 at") == 2 and "\n4\n" in out and "did you mean `cell`" in out


@pytest.mark.parametrize("model", ["twice", "ry.compile(twice)"])
def test_postmortem_opens_the_failing_frame(model):
    out = say(f"{model}(xs[:3], 2)\n:postmortem\ni\nup\ni\nquit\n'out'", SETUP)
    assert "`:postmortem` opens" in out and visited(out)[0] == "row = table[i]"
    assert re.findall(r"^\d$", out, re.M) == ["3", "2"] and out.endswith("'out'\n")


def test_an_error_under_the_debugger_opens_its_frame_at_once():
    out = say(":debug twice(xs[:3], 2)\nc\ni\nc\n:locals", SETUP)
    assert out.count("error[") == 2 and "\n3\n" in out and "no run is stopped" in out


def test_nan_names_the_line_the_step_and_the_element():
    out = say(":nan logs(xs[::-1])\nshifted", SETUP)
    assert "`log` made a NaN" in out and f"sample.py:{line_of('ops.log')}:" in out
    assert "at step 3 of the loop in logs" in out and "nan at [0], the first of 2" in out
    assert out.endswith("array([-1.,  0.], dtype=float32)\n")


def test_nan_finds_an_overflow_in_a_recursion():
    script = """
        @ry.function
        def grow(x, n):
            return x if n == 0 else grow(x * 1e10, n - 1)
        :nan on
        grow(1.0, 9)
    """
    out = say(script)
    assert "`multiply` made an infinity" in out and "at step 3 of the recursion in grow" in out


def test_nan_in_library_code_is_shown_at_the_users_line():
    out = say("f = ry.function(lambda xs: map(ops.sqrt, xs))\n:nan f([4.0, 1.0, -1.0])\nx")
    assert "`sqrt` made a NaN" in out and "relayish/" not in out and out.endswith("\n-1.0\n")


def test_nan_does_not_blame_a_mask_or_a_nan_that_came_in():
    script = """
        f = ry.function(lambda x: ops.exp(ops.where(x > 0, x, -np.inf)) + x)
        :nan f(np.float32([1, -1]))
        :nan f(np.float32([1, np.nan]))
    """
    out = say(script)
    assert out.count("no operation made") == 2 and out.count("`x` holds NaN") == 1


def test_nan_in_a_backward_pass_names_the_forward_step_and_operator():
    out = say("""
        @ry.function
        def loss(w, xs):
            h = 0.0
            for x in xs:
                h = ops.tanh(h + ops.sqrt(ops.sum((x * w) ** 2)))
            return h

        xs = np.ones((10, 2), np.float32); xs[2] = 0
        :nan ry.grad(loss)(np.ones(2, np.float32), xs)
    """)
    assert "step 2" in out and "`sqrt`" in out


def test_nan_goes_on_watching_after_an_infinity():
    out = say("""
        f = ry.function(lambda x, mask: ops.softmax(x + ops.log(mask)) / ops.sum(x))
        :nan f(np.zeros(2, np.float32), np.float32([1, 0]))
        :continue
    """)
    assert out.index("`log` made") < out.index("`divide` made")
