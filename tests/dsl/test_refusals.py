"""Python outside the subset is refused once, at its place, with what to write instead."""

import textwrap

import numpy as np
import pytest
import torch
from jax import lax

from tests.dsl.oracles import define, marked, mistake

UNSUPPORTED = [
    ("return {x}", "{x}", "tuple"),
    ("return f'{x}'", "f'{x}'", "outside"),
    ("yield x", "yield x", "Cons"),
    ("try:\n    return x\nexcept ValueError:\n    return x", "try", "Nothing"),
    ("with x:\n    y = x\nreturn y", "with x", "around"),
    ("global g\nreturn x", "global g", "argument"),
    ("del n\nreturn x", "del n", "leave it out"),
    ("import math\nreturn x * math.pi", "import math", "outside"),
    ("class A: ...\nreturn x", "class A: ...", "outside"),
    ("ops.tanh(x)\nreturn x", "ops.tanh(x)", "assign"),
    ("return np.random.rand(3)", "np.random.rand(3)", "ry.random.uniform"),
    ("return np.median(x)", "np.median(x)", "outside"),
    ("return np.append(x, x)", "np.append(x, x)", "ops.concatenate"),
    ("return {1: x}", "{1: x}", "list"),
    ("return x.unsqueeze(0)", "x.unsqueeze(0)", "expand_dims"),
    ("return lax.scan(f, x, x)", "lax.scan(f, x, x)", "prelude.scan"),
    ("return torch.cat([x, x], dim=0)", "torch.cat([x, x], dim=0)", "ops.concatenate"),
    ("return torch.tanh(x)", "torch.tanh(x)", "ops.tanh"),
    ("return [x].append(x)", "[x].append(x)", "statement"),
    ("y = n > 0 and (z := x[0]) > 0\nreturn z", "n > 0 and (z := x[0]) > 0", "`if`"),
    ("return x.tanh()", "x.tanh()", "ops.tanh"),
    ("return isinstance(x, int)", "isinstance(x, int)", "match"),
    ("return x is n", "x is n", "=="),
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
    ("return x.sum(dim=0)", "arity", "`axis`"),
    ("return ops.softmax(x, dim=0)", "arity", "`axis`"),
    ("return ops.cat([x, x])", "unknown-name", "ops.concatenate"),
    ("return ops.einsun('i->', x)", "unknown-name", "`einsum`"),
    ("return x.masked_fill(x > 0, 1)", "unknown-name", "ops.where"),
    ("return x * ops.arange(2).astype(ry.int64)", "dtype-mismatch", "astype"),
    ("return [k * x for k in {'a': x}]", "type-mismatch", ".values()"),
    ("return ry.List(x)", "arity", "Nil or Cons"),
]


def refusal(body):
    source = "@ry.function\ndef f(x, n):\n" + textwrap.indent(body, "    ")
    return mistake(define(source, lax=lax, torch=torch).f, np.ones(2, np.float32), 1)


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
        ("assert n > 1, f'{n} and {x.sum():.1f} of {x.shape}'\nreturn x", "1 and 2.0 of (2,)"),
        ("if n > 0:\n    raise ValueError(f'{{{x}}} {x.dtype}')\nreturn x", "{[1. 1.]} float32"),
        ("a, b, c = x\nreturn a", "3 names"),
        ("a, b = [y for y in x if y > n]\nreturn a", "2 names"),
        ("h = None\nfor y in x[n + 1 :]:\n    h = y\nreturn h", "`h` is None"),
        ("return x[None][ops.array([0]), ops.array([n + 1])]", "index 2 is out of range"),
        ("if n == 1:\n    raise ValueError('no')\nreturn x", "no"),
        ("for a, b in zip(x, range(n), strict=True):\n    x = x + a\nreturn x", "length"),
        ("for i in range(0, 3, n - 1):\n    x = x + i\nreturn x", "step"),
    ],
)
def test_a_model_fails_where_python_would(body, message):
    assert message in refusal(body).message
