"""Values at the boundary, for both kinds of callable."""

import collections
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import relayish as ry
from relayish import Cons, Nil, Tensor, ops, prelude
from tests.compare import assert_same

backends = pytest.mark.parametrize("backend", [ry.interpret, ry.compile])


@ry.function
def project(xs, w):
    match xs:
        case Nil():
            return Nil()
        case Cons(x, rest):
            return Cons(x @ w, project(rest, w))


@backends
def test_every_way_to_give_a_list(backend, normal):
    import torch

    w, xs = normal(3, 4), np.arange(30, dtype=np.float32).reshape(5, 2, 3)
    run = backend(project, {"w": w})
    cells, frozen = Nil(), xs.copy()
    for x in xs[::-1]:
        cells = Cons(x, cells)
    frozen.flags.writeable = False
    forms = [xs, list(xs), tuple(xs), xs.tolist(), cells, frozen, np.asfortranarray(xs)]
    forms += [
        np.repeat(xs, 2, 0)[::2],
        torch.tensor(xs, requires_grad=True),
        prelude.reverse(xs[::-1]),
    ]
    forms += [xs.astype(dtype) for dtype in ("float64", "int32", ">f4", "float16", "uint8")]
    for form in forms:
        assert_same(np.asarray(run(form)), xs @ w)
    assert len(run([])) == 0 and np.asarray(run(xs[:0])).shape[::2] == (0, 4)


@backends
def test_a_list_result(backend, normal):
    w, xs = normal(3, 4), normal(2, 3)
    ys = backend(project)(xs=xs, w=w)
    assert len(ys) == 2
    assert_same(ys, list(xs @ w))
    match ys:
        case Cons(_, Cons(second, Nil())):
            assert_same(second, xs[1] @ w)
        case _:
            pytest.fail("a list result matches as Cons and Nil")


@backends
def test_results_share_nothing(backend, normal):
    w, x = normal(3), normal(3)
    kept_w, kept_x = w.copy(), x.copy()
    run = backend(ry.function(lambda x, w: (x, w, ops.scatter(x, 0, 9.0))), {"w": w})
    w[:] = 0
    first = run(x)
    for part in run(x):
        part[:] = -1
    run(x + 1)
    assert_same((x, *first[:2], run(x)[1]), (kept_x, kept_x, kept_w, kept_w))


@backends
def test_dtypes_follow_the_arguments_where_the_model_allows(backend):
    run = backend(ry.function(lambda x: x * 2))
    for dtype in ("float32", "float64", "int32", "int64"):
        assert_same(run(np.ones(2, dtype)), np.full(2, 2, dtype))


@backends
def test_a_size_of_one_broadcasts(backend, normal):
    run = backend(ry.function(lambda a, b: a + b))
    for shapes in [((2, 3), (2, 3)), ((1, 3), (4, 3)), ((2, 1), (1, 5)), ((1, 1), (1, 1))]:
        a, b = (normal(*shape) for shape in shapes)
        assert_same(run(a, b), a + b)
    with pytest.raises(ry.Error, match="differ: 2 and 4"):
        run(normal(2, 3), normal(4, 3))


@backends
def test_options_defaults_records_and_functions(backend, normal):
    @ry.function
    def model(x, p, f, bias=None, *, axis=0):
        y = ops.sum(f(x * p.scale), axis=axis)
        return y if bias is None else y + bias

    x, run = normal(2, 3), backend(model)
    pair = collections.namedtuple("Pair", "scale other")(2.0, 1)
    assert_same(run(x, {"scale": 2.0}, ops.tanh), np.tanh(x * 2).sum(0))
    assert_same(run(x, pair, ops.exp, bias=1.0, axis=1), np.exp(x * 2).sum(1) + 1)


@backends
def test_a_long_list_as_a_weight(backend):
    run = backend(
        ry.function(lambda x, ws: prelude.foldl(ops.add, x, ws)), {"ws": list(range(1000))}
    )
    assert run(1) == run(1) == 499501


class Chain(ry.Data): ...


class End(Chain):
    x: Tensor[2]


class Link(Chain):
    others: ry.List[Chain]


@backends
def test_wrong_arguments(backend):
    @ry.function
    def count(chain: Chain, n: Tensor[ry.int32]):
        match chain:
            case End(x):
                return x
            case Link(_):
                return ops.zeros(2) + n.astype(ry.float32)

    run, end = backend(count), End(np.ones(2))
    ring = Link([])
    ring.others.append(ring)
    for args, words in [
        ((Link([End(np.ones(3))]), 1), r"argument `chain`: Tensor\[2\] is needed"),
        ((Link([1]), 1), "a Chain is needed"),
        ((ring, 1), "contains itself"),
        ((end, 2**40), "does not fit in int32"),
        ((end, 1.5), "dtype-mismatch"),
        ((end, object()), "cannot take"),
        ((end, None), "argument `n`"),
        ((end, "one"), "argument `n`"),
        ((end,), "is missing `n`"),
    ]:
        with pytest.raises(ry.Error, match=words):
            run(*args)
    assert_same(run(end, 1), np.ones(2, np.float32))


def test_threads_share_one_compiled_model(normal):
    w, inputs = normal(8, 8), [normal(n, 8) for n in range(1, 200)]
    run = ry.compile(project, {"w": w})
    with ThreadPoolExecutor(8) as pool:
        for xs, ys in zip(inputs, pool.map(run, inputs), strict=True):
            assert_same(np.asarray(ys), xs @ w)


def test_source_and_explain_before_any_call(normal):
    run = ry.compile(project, {"w": normal(3, 4)})
    assert "def main" in run.source()
    assert "batched" in run.explain()


def test_users_text_stays_text_in_generated_code():
    names = ["a/b:0", "a.b", "a_b", "0", "def", "größe", "'\"\nraise SystemExit#"]
    params = [ry.var(name) for name in names]
    sb = ry.ScopeBuilder()
    sb.ret(
        sum(sb.let(name, p * 10**i) for i, (name, p) in enumerate(zip(names, params, strict=True)))
    )
    assert (
        ry.compile(ry.Function(params, sb.get()))(**{n: i for i, n in enumerate(names)}) == 6543210
    )


def test_a_tree_is_typed_afresh_when_it_differs_from_the_last(normal):
    @ry.function
    def total(tree):
        return prelude.tree_fold(lambda x, below: prelude.foldl(ops.add, x, below), tree)

    run = ry.compile(total)
    for value in (1, 2, 0.5, np.float64(0.1), 3, normal(2), normal(3), np.int32(4)):
        tree = prelude.Rose(value, [prelude.Rose(value, [])])
        assert_same(run(tree), ry.interpret(total)(tree), tolerance=0)


def test_unpickled_arrays_count_as_they_are(normal, monkeypatch):
    """Their dtypes are equal to NumPy's own, but are other objects."""
    from relayish import nn

    @ry.function
    def total(tree, w):
        match tree:
            case nn.Leaf(x):
                return x @ w
            case nn.Branch(left, right):
                return total(left, w) + total(right, w)

    w, x = normal(3, 2), normal(3)
    tree = pickle.loads(pickle.dumps(nn.Branch(nn.Leaf(x), nn.Leaf(x))))
    run = ry.compile(total, {"w": w})
    run(tree)
    monkeypatch.setattr(run, "_find", lambda *_: pytest.fail("the tree was typed again"))
    assert_same(run(tree), 2 * x @ w)
