import pickle
from typing import Generic, TypeVar

import numpy as np
import pytest
import torch

import relayish as ry
from relayish import Tensor, nn, prelude
from relayish.bench.own import arrays
from tests.compare import assert_same, every_way

T = TypeVar("T")


class Gate(ry.Data, Generic[T]):
    width: int
    scale: Tensor[2]
    rest: T


def weights(seed):
    normal = np.random.default_rng(seed).standard_normal
    return {"cell": {"w": normal((3, 4)), "b": normal(4)}, "pair": (normal(2), np.array(normal()))}


def floats(value):
    return [x for x in arrays(ry.function(lambda x: x)(value)) if x.dtype.kind == "f"]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1, "clip_norm": 4.0}),
        ("SGD", {"momentum": 0.5, "nesterov": True, "clip_value": 0.5}),
        ("Adam", {}),
        ("Adam", {"betas": (0.5, 0.9), "eps": 0.1, "weight_decay": 0.1, "clip_norm": 4.0}),
        ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "betas": (0.0, 0.5)}),
    ],
)
def test_updates_are_torchs(kind, options):
    ours, w = getattr(nn, kind)(0.1, **options), weights(0)
    tensors = [torch.tensor(x, requires_grad=True) for x in floats(w)]
    shared = {name: value for name, value in options.items() if not name.startswith("clip")}
    theirs = getattr(torch.optim, kind)(tensors, 0.1, **shared)
    state, update = ours.init(w), ry.interpret(ours.update)
    for seed in range(1, 7):
        rate = np.float64(0.3 / seed) if seed > 3 else None
        w, state = update(w, gradient := weights(seed), state, rate)
        for tensor, part in zip(tensors, floats(gradient), strict=True):
            tensor.grad = torch.tensor(part)
        torch.nn.utils.clip_grad_value_(tensors, options.get("clip_value", np.inf))
        torch.nn.utils.clip_grad_norm_(tensors, options.get("clip_norm", np.inf))
        theirs.param_groups[0]["lr"] = rate or 0.1
        theirs.step()
        assert_same(tuple(floats(w)), tuple(t.detach().numpy() for t in tensors), 1e-12)
    assert state.step == 6


def structure(seed, layers=2):
    rng = np.random.default_rng(seed)

    def normal(*shape):
        return rng.standard_normal(shape).astype(np.float32)

    return {
        "layers": [{"w": normal(3, 2 + i)} for i in range(layers)],
        "tree": nn.Branch(nn.Leaf(normal(2)), nn.Branch(nn.Leaf(normal(2)), nn.Leaf(normal(2)))),
        "gate": Gate(7, normal(2), normal(3).astype(np.float64)),
    }


ADAM = nn.Adam(0.1, clip_norm=1.0)


@ry.function
def first_update(w, gradient):
    return ADAM.update(w, gradient, ADAM.init(w))


def test_lists_and_trees_are_weights_too():
    w, gradient = structure(0), structure(1)
    run = every_way(first_update, w, dict(reversed(gradient.items())))
    moved, state = run(w, dict(reversed(gradient.items())))
    flat, flat_state = first_update(tuple(floats(w)), tuple(floats(gradient)))
    assert_same(tuple(floats(moved)), flat)
    assert_same(tuple(floats(state.exp_avg)), flat_state.exp_avg)
    assert moved.gate.width == 7 and isinstance(moved.tree.right, nn.Branch)

    for other in (structure(1, layers=3), gradient | {"tree": gradient["tree"].right}):
        for backend in (run, first_update):
            with pytest.raises(ry.Error, match="built alike"):
                backend(w, dict(reversed(other.items())))


def test_a_part_may_be_absent():
    w = {"layers": [], "bias": ry.Nothing(), "gain": np.float32([1, 1])}
    moved, _ = every_way(first_update, w, w)(w, w)
    assert_same(moved, ([], ry.Nothing(), np.float32([0.9, 0.9])))


def test_an_optimiser_pickles_and_can_be_made_in_a_model():
    @ry.function
    def halved(w):
        sgd = nn.SGD(0.5)
        return sgd.update(w, w, sgd.init(w))[0]

    assert halved(3.0) == 1.5
    assert ADAM.init(1.0).step == 0 and pickle.loads(pickle.dumps(ADAM)) == ADAM


def test_a_deep_tree_needs_no_stack():
    tree = prelude.Rose(1.0, [])
    for _ in range(3000):
        tree = prelude.Rose(1.0, [tree])
    sgd = nn.SGD(0.25)
    moved, _ = sgd.update(tree, tree, sgd.init(tree))
    assert [float(x) for x in floats(moved) if x.size] == [0.75] * 3001


def test_a_huge_gradient_is_clipped_without_overflow():
    sgd, w = nn.SGD(1, clip_norm=5), np.zeros(2, np.float32)
    assert_same(sgd.update(w, np.float32([3e30, 4e30]), sgd.init(w))[0], np.float32([-3, -4]))


def test_an_update_survives_a_file(tmp_path):
    ry.save(first_update, tmp_path / "update.rly")
    args = weights(0), weights(1)
    assert_same(ry.load(tmp_path / "update.rly")(*args), first_update(*args), 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cell": {"w": np.zeros((4, 3)), "b": np.zeros(4)}}, "axis 0 of the weights at `cell.w`"),
        ({"cell": {"w": np.zeros(4), "b": np.zeros(4)}}, "ranks of the weights at `cell.w`"),
        ({"cell": {"w": np.zeros((3, 4))}}, "only one has `cell.b`"),
    ],
)
def test_a_gradient_that_does_not_fit_is_named(change, message):
    with pytest.raises(ry.Error, match=message):
        first_update(weights(0), weights(1) | change)


def test_another_optimisers_state_is_refused():
    w = weights(0)
    with pytest.raises(ry.Error, match="exp_avg(.|\n)*this optimiser's `init`"):
        ADAM.update(w, w, nn.SGD().init(w))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.SGD, {"lr": -1}),
        (nn.SGD, {"lr": np.nan}),
        (nn.SGD, {"lr": weights(0)}),
        (nn.SGD, {"nesterov": True}),
        (nn.Adam, {"betas": (0.9, 1)}),
        (nn.Adam, {"clip_norm": 0}),
    ],
)
def test_a_bad_setting_is_refused(kind, options):
    with pytest.raises(ry.Error, match=f"`{next(iter(options))}`"):
        kind(**options)
