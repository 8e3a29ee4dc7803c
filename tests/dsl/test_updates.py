"""An update that Python would show under another name is refused at its line."""

import textwrap

import numpy as np
import pytest

import relayish as ry
from tests.dsl.oracles import define, mistake

SHARED = {
    "an argument": "x[0] = 1  # here\nreturn x",
    "an argument that is not read again": "x[0] = 1  # here\nreturn n",
    "a view of an argument": "y = x.T\ny[0] = 1  # here\nreturn y",
    "a list argument": "ys.append(x)  # here\nreturn ys",
    "a list argument, in a loop": "for _ in range(n):\n    ys += [x]  # here\nreturn ys",
    "a dict argument": "d['b'] = x  # here\nreturn d",
    "a field of a dict argument": "e = {**d}\ne['a'][0] = 1  # here\nreturn e",
    "a weight": "y = W\ny[0] = 1  # here\nreturn y",
    "a global": "W[0] = 1  # here\nreturn x",
    "a global list": "L.append(x)  # here\nreturn x",
    "a global list by another name": "m = L\nm.append(x)  # here\nreturn m",
    "another name": "y = x * 2\nz = y\ny[0] = 1  # here\nreturn z",
    "a row": "y = x * 2\nr = y[0]\ny[0] = 1  # here\nreturn r",
    "through a row": "y = x * 2\nr = y[0]\nr[1] = 1  # here\nreturn y",
    "the rows of a loop": "y = x * 2\nfor r in y:\n    r[0] = 1  # here\nreturn y",
    "a swap of rows": "y = x * 2\ny[0], y[1] = y[1], y[0]  # here\nreturn y",
    "on one path": "y = x * 2\nz = y if n > 0 else -y\ny[0] = 1  # here\nreturn z",
    "what a helper hands back": "y = x * 2\nz = same(y)\nz[0] = 1  # here\nreturn y",
    "a helper's two results": "y, z = twice(x)\nz[0] = 1  # here\nreturn y",
    "an earlier step": (
        "h, hs = x * 0, []\nfor t in range(n):\n    h[0] = t  # here\n    hs.append(h)\nreturn hs"
    ),
    "the next step": (
        "h = x * 0\nold = x * 1\nfor t in range(n):\n    h[0] = t  # here\n"
        "    h = h + 0 if old[0, 0] > 0 else h\n    old = h\nreturn h"
    ),
    "items that are one tensor": "hs = [x * 0] * 2\nhs[0][0] = 1  # here\nreturn hs",
    "items that are one list": "g = [[0.0] * 2] * 2\ng[0][0] = 1.0  # here\nreturn g",
    "fields that are one tensor": (
        "z = x * 0\ns = {'h': z, 'c': z}\ns['h'][0] = 1  # here\nreturn s"
    ),
    "a list": "a = []\nb = a\na.append(x)  # here\nreturn b",
    "a list in a loop": "a = []\nb = a\nfor r in x:\n    a.append(r)  # here\nreturn b",
    "a list that a loop made": "a = [x for r in x]\nb = a\na += ys  # here\nreturn b",
    "a list in a list": (
        "row, rows = [], []\nfor r in x:\n    row.append(r)  # here\n"
        "    rows.append(row)\nreturn rows"
    ),
    "a list that a branch chose": (
        "a, b = [x], [x]\nif n > 0:\n    b = a\na.append(x)  # here\nreturn b"
    ),
    "a dict": "a = {'h': x}\nb = a\na['h'] = -x  # here\nreturn b",
    "a captured list": (
        "a = []\ndef add(y):\n    a.append(y)  # here\n    return y\nadd(x) + 1\nreturn a"
    ).replace("add(x) + 1", "z = add(x)"),
}
HEAD = """\
def same(x):
    return x

def twice(x):
    y = x + 1
    return y, y[::-1]

@ry.function
def f(x, n, ys, d):
"""


@pytest.mark.parametrize("name", SHARED)
def test_a_shared_update_is_refused(name):
    x = np.ones((2, 3), np.float32)
    space = define(HEAD + textwrap.indent(SHARED[name], "    "), W=x.copy(), L=[x])
    found = mistake(space.f, x, 2, [x], {"a": x})
    span = found.labels[0].span
    assert found.code == "shared-update" and span.source.line(span.line).endswith("# here")
    assert ".copy()" in found.hint


def test_a_saved_model_still_refuses_it(tmp_path):
    space = define(HEAD + "    y = x * 2\n    z = y\n    y[0] = 1\n    return z")
    ry.save(space.f, tmp_path / "m.rly")
    x = np.ones(2, np.float32)
    assert mistake(ry.load(tmp_path / "m.rly"), x, 1, [x], {}).code == "shared-update"


def test_a_table_is_filled_where_it_lies():
    @ry.function
    def table(x):
        out = np.zeros((1 << 12, 1 << 10, 4))
        for t in range(len(x)):
            out[t] = x[t]
            out[t, :, 1] += out[t - 1, :, 1]
            out[t, t % 8, 2] = 5.0
        return out[:, 0].sum()

    # A copy of these 64 MB at each step would take many minutes.
    assert ry.compile(table)(np.ones(1 << 12, np.float32)) == 3 * 4096 + 4 * 512 + 4096 * 4097 / 2
