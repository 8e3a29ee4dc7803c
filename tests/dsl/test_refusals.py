"""Python outside the subset is refused once, at its place, with what to write instead."""

import textwrap

import numpy as np
import pytest

from tests.dsl.oracles import define, marked, mistake

UNSUPPORTED = [
    ("return [y for y in x]", "[y for y in x]", "prelude.map"),
    ("return sum(y for y in x)", "sum(y for y in x)", "ops.sum"),
    ("return {x}", "{x}", "tuple"),
    ("return {n: x}", "{n: x}", "Record"),
    ("return f'{x}'", "f'{x}'", "outside"),
    ("yield x", "yield x", "Cons"),
    ("return (y := x) + y", "y := x", "own"),
    ("try:\n    return x\nexcept ValueError:\n    return x", "try", "Nothing"),
    ("with x:\n    y = x\nreturn y", "with x", "around"),
    ("global g\nreturn x", "global g", "argument"),
    ("del n\nreturn x", "del n", "leave it out"),
    ("import math\nreturn x * math.pi", "import math", "outside"),
    ("class A: ...\nreturn x", "class A: ...", "outside"),
    ("x[0] = 1\nreturn x", "x[0]", "ops.scatter"),
    ("x[0] += 1\nreturn x", "x[0]", "ops.scatter"),
    ("x.a = 1\nreturn x", "x.a", "new one"),
    ("print(x)\nreturn x", "print(x)", "repl"),
    ("ops.tanh(x)\nreturn x", "ops.tanh(x)", "assign"),
    ("return np.tanh(x)", "np.tanh(x)", "ops.tanh"),
    ("return np.sum(x)", "np.sum(x)", "ops.sum"),
    ("return np.zeros(3) + x", "np.zeros(3)", "ops.zeros"),
    ("return np.random.rand(3)", "np.random.rand(3)", "outside"),
    ("return helper(x)", "helper(x)", "@ry.function"),
    ("return prelude.map(helper, x)", "prelude.map(helper, x)", "@ry.function"),
    ("ys = []\nfor y in x:\n    ys.append(y)\nreturn ys", "ys.append(y)", "Cons"),
    ("ys = []\nfor y in x:\n    ys = ys + [y]\nreturn ys", "ys + [y]", "Cons"),
    ("return x.tanh()", "x.tanh()", "ops.tanh"),
    ("return isinstance(x, int)", "isinstance(x, int)", "match"),
    ("return n << 1", "n << 1", "power of 2"),
    ("return x is n", "x is n", "=="),
    ("return n in x", "n in x", "ops.any"),
    ("return 1j * x", "1j", "real"),
    ("return x, None", "x, None", "Nothing()"),
    ("for c in 'ab':\n    x = x + 1\nreturn x", "'ab'", "List"),
    ("for y in (1, x):\n    break\nreturn x", "break", "range"),
    ("match x:\n    case 'a':\n        return x", "'a'", "constructors"),
    ("match x:\n    case {'a': y}:\n        return y", "{'a': y}", "field"),
    ("def g(*ys):\n    return ys\nreturn g(x)", "def g(*ys)", "tuple"),
    ("def g():\n    nonlocal x\n    x = x + 1\n    return x\nreturn g()", "nonlocal x", "return"),
]
WRONG = [
    ("return ops.sigmod(x)", "unknown-name", "`sigmoid`"),
    ("hidden = x\nreturn hiden", "unknown-name", "`hidden`"),
    ("return tanh(x)", "unknown-name", "`ops.tanh`"),
    ("return ry.Record(weight=x).wieght", "unknown-name", "`weight`"),
    ("if n > 0:\n    y = x\nreturn y", "unknown-name", "beforehand"),
    ("for y in x:\n    pass\nreturn y", "unknown-name", "beforehand"),
    ("return ops.sum(x, dim=0)", "arity", "`axis`"),
    ("return ops.sum(x, axis=n)", "bad-attribute", "keyword-only"),
    ("if n > 0:\n    return x", "missing-return", "every path"),
    ("if n:\n    return x\nreturn x", "dtype-mismatch", "!= 0"),
    ("if x > 0:\n    return x\nreturn x", "rank-mismatch", "ops.all"),
    ("return x[x > 0]", "dtype-mismatch", "ops.where"),
    ("a, b = x\nreturn a", "type-mismatch", "ops.split"),
    ("return ry.List(x)", "arity", "Nil or Cons"),
]


def refusal(body):
    source = "def helper(x): ...\n@ry.function\ndef f(x, n):\n" + textwrap.indent(body, "    ")
    return mistake(define(source).f, np.ones(2, np.float32), 1)


@pytest.mark.parametrize(("body", "place", "hint"), UNSUPPORTED)
def test_unsupported_python(body, place, hint):
    found = refusal(body)
    assert (found.code, marked(found.labels[0])) == ("unsupported-python", place)
    assert hint in found.hint


@pytest.mark.parametrize(("body", "code", "hint"), WRONG)
def test_common_slips(body, code, hint):
    found = refusal(body)
    assert found.code == code and hint in found.hint


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("assert n > 1, 'too small'\nreturn x", "too small"),
        ("if n == 1:\n    raise ValueError('no')\nreturn x", "no"),
        ("for a, b in zip(x, range(n), strict=True):\n    x = x + a\nreturn x", "length"),
        ("for i in range(0, 3, n - 1):\n    x = x + i\nreturn x", "step"),
    ],
)
def test_a_model_fails_where_python_would(body, message):
    assert message in refusal(body).message
