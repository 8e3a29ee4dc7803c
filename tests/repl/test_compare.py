"""A difference is planted by changing what one operator means to the interpreter."""

import dataclasses

import numpy as np
import pytest

from relayish import Record, Some
from relayish.ir.lists import Nothing, from_items
from relayish.ops.record import REGISTRY
from relayish.repl.compare import first_difference
from tests.repl.transcripts import SETUP, line_of, say


def spoil(monkeypatch, name, above):
    op = REGISTRY[name]
    wrong = dataclasses.replace(op, evaluate=lambda x: op.evaluate(x) + (x > above).astype(x.dtype))
    monkeypatch.setitem(REGISTRY, name, wrong)


def test_agreement():
    assert "the interpreter and native code agree" in say(":compare rnn(xs, h)", SETUP)


def test_a_difference_is_narrowed_to_its_step_function_and_line(monkeypatch):
    spoil(monkeypatch, "tanh", above=10)
    out = say(":compare rnn(xs, h)", SETUP)
    assert "first differ at result[2, 0] (step 2): 2.0 interpreted, 1.0 native" in out
    assert f"sample.py:{line_of('ops.tanh')}:" in out and "is in cell" in out


def test_a_difference_is_narrowed_inside_a_loop(monkeypatch):
    spoil(monkeypatch, "log", above=0)
    out = say(":compare logs(xs + 2)", SETUP)
    assert f"sample.py:{line_of('ops.log')}:33" in out


def test_a_failure_on_both_sides_is_shown():
    out = say(":compare lookup(xs[:3], 7)", SETUP)
    assert "the interpreter fails" in out and "native code fails" in out


ONE, NAN, INF = np.float32([1, np.nan, np.inf])


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        ((ONE, NAN, INF), (ONE + 1e-6, NAN, INF), None),
        ((ONE, Record(h=INF)), (ONE, Record(h=ONE)), "r[1].h: inf interpreted, 1.0 native"),
        (ONE, NAN, "r: 1.0 interpreted, nan native"),
        (np.int64(10**9), np.int64(10**9 + 1), "r: 1000000000 interpreted, 1000000001 native"),
        (from_items([ONE]), from_items([ONE, ONE]), "r: 1 items interpreted, 2 native"),
        (from_items([]), from_items([ONE]), "r: 0 items interpreted, 1 native"),
        (Some(ONE), Nothing(), "r: Some interpreted, Nothing native"),
    ],
)
def test_first_difference(left, right, expected):
    assert first_difference(left, right, "r") == expected
