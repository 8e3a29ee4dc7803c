"""Runs DSL source as the plain Python that it also is, and compares results."""

import importlib.util
import itertools
import linecache
import textwrap
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import relayish as ry

NUMPY_OPS = SimpleNamespace(**vars(np), sigmoid=lambda x: 1 / (1 + np.exp(-x)))
_serial = itertools.count()


def as_plain_python(module):
    """A second copy of `module`, in which `ry.function` does nothing and `ops` is NumPy."""
    spec = importlib.util.spec_from_file_location("plain", module.__file__)
    copy = importlib.util.module_from_spec(spec)
    with mock.patch.multiple(ry, function=lambda f: f, ops=NUMPY_OPS):
        spec.loader.exec_module(copy)
    return copy


def define(source, **names):
    """Run `source` as a notebook runs a cell, and give its namespace."""
    file, source = f"<cell {next(_serial)}>", textwrap.dedent(source).lstrip("\n")
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)
    public = {name: getattr(ry, name) for name in ("Cons", "Nil", "Some", "Nothing", "Tensor")}
    space = {"ry": ry, "np": np, "ops": ry.ops, "prelude": ry.prelude, **public, **names}
    exec(compile(source, file, "exec"), space)
    return SimpleNamespace(**space)


def assert_same(actual, expected):
    if isinstance(expected, ry.List | tuple | list):
        assert len(actual) == len(expected)
        for a, e in zip(actual, expected, strict=True):
            assert_same(a, e)
    elif isinstance(expected, ry.Data):
        assert type(actual).__name__ == type(expected).__name__
        for name in expected.__match_args__:
            assert_same(getattr(actual, name), getattr(expected, name))
    else:
        assert np.shape(actual) == np.shape(expected)
        assert np.asarray(actual).dtype.kind == np.asarray(expected).dtype.kind
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def mistakes(action, *args, **kwargs):
    with pytest.raises(ry.Error) as caught:
        action(*args, **kwargs)
    return caught.value.diagnostics


def mistake(action, *args, **kwargs):
    """The one diagnostic that a call raises."""
    found = mistakes(action, *args, **kwargs)
    assert len(found) == 1, "\n".join(map(str, found))
    return found[0]


def marked(label):
    """The text that a label underlines."""
    span = label.span
    return span.source.line(span.line)[span.column - 1 : span.end_column - 1]
