"""`print` and the f-strings of failures show what Python's would, in both engines."""

import numpy as np
import pytest

import relayish as ry
from tests.dsl.oracles import mistake

ENGINES = pytest.mark.parametrize("engine", [ry.interpret, ry.compile])
W = np.eye(2, dtype=np.float32) * 2


def chatty(xs, d):
    print("start", xs.shape, xs.dtype, sep="|")
    h, hs = xs[0], []
    for t, x in enumerate(xs):
        print("same")
        h = x @ W + h
        print(f"{t}: {h.sum():6.2f} {h} {{}}", end=" ;\n")
        hs.append(t)
    for key, value in d.items():
        print(key, value, value > 1)
    print(hs, len(hs) > 2)
    print()
    return h.sum()


@ENGINES
def test_print_comes_in_order(engine, capsys):
    args = np.arange(6, dtype=np.float32).reshape(3, 2), {"a": np.float32(0.1), "b": 3}
    chatty(*args)
    expected = capsys.readouterr().out
    run = engine(ry.function(chatty))
    for _ in range(2):
        run(*args)
        assert capsys.readouterr().out == expected


@ENGINES
def test_a_gradient_prints_once(engine, capsys):
    @ry.checkpoint
    def step(x):
        print("step", x)
        return x * x

    assert engine(ry.grad(ry.function(lambda x: step(step(x)))))(2.0) == 32
    assert capsys.readouterr().out == "step 2.0\nstep 4.0\n"


@ENGINES
def test_a_failure_shows_the_values_of_its_step(engine):
    @ry.function
    def f(xs):
        for t, x in enumerate(xs):
            assert x.sum() < 3, f"row {t} is {x}"
        return xs

    run = engine(f)
    assert mistake(run, np.float32([[1, 1], [2, 2], [3, 3]])).message == "row 1 is [2. 2.]"
    assert run(np.float32([[1, 1]])).shape == (1, 2)


def test_what_printing_raises_reaches_the_caller(monkeypatch):
    @ry.function
    def f(x):
        print(x)
        return x + 1

    run = ry.compile(f)
    run.prepare(float)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("builtins.print", lambda *args, **kwargs: 1 / 0)
        run(1.0)
    assert run(1.0) == 2


def test_a_file_cannot_format_its_way_to_other_objects():
    text = "from relayish import internal\ndef f(x):\n    return internal.show((x,), {})"
    for template in ("{0.__class__}", "{:99999999999}"):
        module = ry.parse(text.format(f"template={template!r}, raises=False"))
        assert mistake(module, 1.0).code == "bad-attribute"
