"""`ry.grad` as its users meet it: conventions, mistakes, modules, and long sequences."""

import functools
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import relayish as ry
from relayish import Cons, Nil, Tensor, nn, ops
from relayish.ir.printer import Printer
from tests.compare import assert_same
from tests.dsl.oracles import define
from tests.repl.transcripts import say

X, Y = np.float32([1, 2, 3]), np.float32([4, -5, 6])


@ry.function
def product(x, y, scale=1.0, *, square=False):
    total = ops.sum(x * y) * scale
    return total * total if square else total


@ry.function
def with_extras(x, y):
    return product(x, y), {"largest": ops.argmax(x), "twice": 2 * x}


def test_calling_conventions():
    assert_same(ry.grad(product)(X, Y), Y)
    assert_same(ry.grad(product, 1)(X, y=Y, scale=2.0), 2 * X)
    assert_same(ry.grad(product, (1, 0))(X, Y), (X, Y))
    assert_same(ry.grad(product, [0])(X, Y, square=True), (24 * Y,))
    assert_same(ry.grad(product, -1)(X, Y, 5), 12.0)
    assert_same(ry.value_and_grad(product)(X, X), (14.0, X))
    assert_same(ry.interpret(ry.grad(product), {"x": X})(Y), Y)
    assert_same(ry.grad(functools.partial(product, Y, scale=3.0))(X), 3 * Y)
    assert_same(ry.grad(with_extras, has_aux=True)(X, Y), (Y, (2, 2 * X)))
    assert_same(ry.value_and_grad(with_extras, (0,), True)(X, Y), ((12.0, (2, 2 * X)), (Y,)))
    assert ry.grad(ry.grad(ry.grad(ops.sin)))(0.0) == -1


def test_a_gradient_has_its_arguments_structure():
    @ry.function
    def f(w):
        return w.pair[0][1] * w.items[1][0]

    w = {"pair": (X, 7), "items": [X, Y, X], "tree": nn.Branch(nn.Leaf(X), nn.Leaf(Y))}
    slope, zero = ry.grad(f)(w), np.zeros(3, np.float32)
    assert list(slope.keys()) == list(w)
    assert_same(slope.pair, (np.float32([0, 4, 0]), 0))
    assert_same(slope["items"], [zero, np.float32([2, 0, 0]), zero])
    assert_same(slope.tree, nn.Branch(nn.Leaf(zero), nn.Leaf(zero)))
    assert not ry.grad(ry.function(lambda xs, y: len(xs) * y))(Nil(), 1.0)


def test_stop_gradient():
    @ry.function
    def f(x):
        a, items = ops.stop_gradient((x, Cons(x, Nil())))
        return x * x * a * items[0]

    assert ry.interpret(f)(3.0) == 81 and ry.grad(f)(3.0) == 54
    assert ry.grad(ry.grad(f))(3.0) == 18
    assert ry.grad(ry.function(lambda x: ops.stop_gradient(x) // 2.0 * x))(5.0) == 2


def test_an_inner_gradient_is_not_confused_with_an_outer_one():
    @ry.function
    def f(x):
        return x * ry.grad(lambda y: x + y)(x) + ry.grad(lambda y: x * y * y)(x)

    assert ry.grad(f)(3.0) == 1 + 4 * 3


def test_a_gradient_can_be_captured_and_passed():
    @ry.function
    def both(f, x):
        of_value, of_lambda = ry.grad(f), ry.grad(lambda v: v * v * x)
        slopes = ry.prelude.map(lambda v: of_value(v) + of_lambda(v), Cons(x, Nil()))
        return ry.prelude.head(ry.prelude.map(of_lambda, slopes))

    assert ry.function(lambda x: both(lambda v: v * x, x))(3.0) == 2 * (3 + 18) * 3


def test_a_whole_descent_is_one_function():
    @ry.function
    def descend(loss, w, steps):
        for _ in range(steps):
            w = w - 0.25 * ry.grad(loss)(w)
        return w

    @ry.function
    def fit(target, far):
        loss = (lambda w: ops.sum((w - target) ** 2)) if far else (lambda w: ops.sum(w * w))
        near = descend(lambda w: ops.sum((w - target) ** 2), target * 0, 2)
        return near, descend(loss, target * 2, 1)

    assert_same(ry.interpret(fit)(X, True), (0.75 * X, 1.5 * X))
    assert_same(ry.interpret(fit)(X, False), (0.75 * X, X))
    assert_same(ry.grad(ry.function(lambda x: ops.sum(fit(x, True)[0])))(X), np.float32([0.75] * 3))


@ry.function
def running(w, xs):
    h = xs[0]
    for x in xs:
        h = ops.tanh(h @ w + x)
    return ops.sum(h)


def test_it_is_ordinary_ir(normal, tmp_path):
    args, slope = (normal(3, 3), normal(4, 3)), ry.grad(running)
    expected = slope(*args)
    assert str(ry.infer(slope, *args).result) == "Tensor[3, 3]"
    general = ry.infer(ry.grad(product))
    assert general.result == general.params[0]
    assert_same(ry.parse(str(ry.Module(slope)))(*args), expected)
    core = Printer(ry.compile(slope).program(*args, stage="core"))
    assert "value_and_grad" not in core.text() and "tape" in core.text()
    assert_same(ry.parse(core.text(), core.weights)(*args), expected)
    ry.save(slope, tmp_path / "slope.rly")
    assert_same(ry.load(tmp_path / "slope.rly")(*args), expected)
    assert_same(pickle.loads(pickle.dumps(ry.interpret(slope)))(*args), expected)


def test_the_debugger_steps_forward_and_then_back():
    source = "@ry.function\ndef f(x):\n    y = x * x\n    z = ops.sin(y)\n    return z + 1\n\n"
    out = say(source + "g = ry.grad(f)\n:debug g(2.0)\n" + "step\n" * 7)
    stops = re.findall(r"^in ([\w ]+) at .*\n-> +\d+ \| +([yz]) =", out, re.M)
    back = "the backward pass of f"
    assert stops == [("f", "y"), ("f", "z"), (back, "z"), (back, "y")]


def test_100000_steps_in_linear_memory(normal, monkeypatch):
    @ry.function
    def total(w: Tensor[4, 4], xs, h):
        match xs:
            case Nil():
                return 0.0
            case Cons(x, rest):
                h = ops.tanh(h @ w + x)
                return ops.sum(h) + total(w, rest, h)

    w, xs, hs = normal(4, 4) / 4, normal(100_000, 4), [np.zeros(4)]
    for x in xs:
        hs.append(np.tanh(hs[-1] @ w + x))
    carried, inner = np.zeros(4), np.zeros(xs.shape)
    for t in reversed(range(len(xs))):
        inner[t] = (carried + 1) * (1 - hs[t + 1] ** 2)
        carried = w @ inner[t]
    monkeypatch.setenv("RELAYISH_MEMORY_LIMIT", str(2000 * len(xs)))
    dw, dxs = ry.compile(ry.grad(total, (0, 1)))(w, xs, np.zeros(4, np.float32))
    np.testing.assert_allclose(np.asarray(dxs), inner, atol=1e-4)
    np.testing.assert_allclose(dw, np.array(hs[:-1]).T @ inner, rtol=1e-3, atol=0.05)


def test_a_table_that_is_read_and_written_is_not_kept_for_each_step(monkeypatch):
    @ry.function
    def fill(rate, table):
        for t in range(1, len(table)):
            table = ops.scatter(table, t, table[t - 1] * rate)
        return ops.sum(table[-1])

    table = np.ones((20_000, 4), np.float32)
    monkeypatch.setenv("RELAYISH_MEMORY_LIMIT", str(2000 * len(table)))
    assert ry.compile(ry.grad(fill))(1.0, table) == 4 * (len(table) - 1)


def test_a_modules_weights_can_be_trained(normal):
    w, xs = normal(3, 3), normal(4, 3)

    @ry.function
    def model(xs):
        return running(w, ry.prelude.map(lambda x: x * X, xs))

    module = ry.Module(model)
    takes_weights, weights = module.trainable()
    assert takes_weights.inputs == ("weights", "xs") and sorted(weights.keys()) == ["X", "w"]
    assert_same(ry.grad(takes_weights)(weights, xs).w, ry.grad(running)(w, xs * X))
    assert list(module.trainable(["X"])[1].keys()) == ["X"]
    assert_same(module.with_weights({"w": w.T})(xs), running(w.T, xs * X))
    for message, attempt in {
        "has no weight `v`": lambda: module.trainable(["v"]),
        r"has shape \[3, 3\], not \[3\]": lambda: module.with_weights({"w": X}),
        "is float32, not int64": lambda: module.with_weights({"X": np.arange(3)}),
        "no weights to train": ry.Module(running).trainable,
    }.items():
        with pytest.raises(ry.Error, match=message):
            attempt()


def test_an_imported_model_is_fine_tuned_as_torch_would(normal):
    torch.manual_seed(0)
    layer, xs = torch.nn.GRU(3, 4), normal(5, 2, 3)
    module = ry.from_torch(layer, (torch.tensor(xs),))
    model, weights = module.trainable()
    slope = ry.grad(ry.function(lambda w, xs: ops.sum(model(w, xs)[0] ** 2)))(weights, xs)
    tuned = module.with_weights({name: weights[name] - slope[name] / 8 for name in weights.keys()})
    layer(torch.tensor(xs))[0].square().sum().backward()
    torch.optim.SGD(layer.parameters(), 1 / 8).step()
    assert_same(tuned(xs)[0], layer(torch.tensor(xs))[0].detach().numpy())


@ry.function
def doubled(x, y):
    return x * 2 + y


@ry.function
def rounded(x):
    return ops.sum(x * x // 2.0)


@ry.function
def position(x):
    return ops.argmax(x).astype(ry.float32)


@ry.function
def circular(x):
    return x if x < 0 else ry.grad(circular)(x - 1)


MISTAKES = {
    r"has shape \[3\]": (lambda: ry.grad(doubled)(X, Y), "return x * 2 + y"),
    "has_aux=True": (lambda: ry.grad(with_extras)(X, Y), "return product(x, y), {"),
    "must return a pair": (lambda: ry.grad(product, has_aux=True)(X, Y), "has_aux=True"),
    "needs a float result": (lambda: ry.grad(ops.argmax)(X), "ry.grad"),
    "an integer or a bool": (lambda: ry.grad(ry.function(lambda i, x: x[i]))(1, X), "ry.grad"),
    "`floor_divide` has no gradient": (lambda: ry.grad(rounded)(X), "x * x // 2.0"),
    "`argmax` has no gradient": (lambda: ry.compile(ry.grad(position))(X), "ops.argmax(x)"),
    "its own gradient": (lambda: circular(1.0), "ry.grad(circular)"),
    "has no argument there": (lambda: ry.grad(product, 3), "ry.grad"),
    "twice": (lambda: ry.grad(product, (0, -3)), "ry.grad"),
    "an integer or a tuple": (lambda: ry.grad(product, "x"), "ry.grad"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_located(message):
    attempt, text = MISTAKES[message]
    with pytest.raises(ry.Error, match=message) as caught:
        attempt()
    spans = [label.span for label in caught.value.diagnostics[0].labels]
    lines = Path(__file__).read_text("utf-8").splitlines()
    assert any(span.file == __file__ and text in lines[span.line - 1] for span in spans)


def test_the_manual_runs():
    page = (Path(__file__).parents[2] / "docs" / "gradients.md").read_text("utf-8")
    define("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)))
