import numpy as np
import pytest

import relayish as ry
from relayish import Tensor, ops
from tests.compare import assert_same, every_way

B, H = ry.dims("B H")


@ry.function
def cell(x, h, c, w, u):
    c = 0.5 * c + ops.tanh(x @ w + h @ u)
    h = ops.tanh(c)
    y = h.sum(-1)
    return c, y, h


def by_hand(xs, h, c, w, u):
    ys = []
    for x in xs:
        c = 0.5 * c + np.tanh(x @ w + h @ u)
        h = np.tanh(c)
        ys.append(h.sum(-1))
    return c, np.array(ys, np.float32).reshape(len(xs), len(h)), h


@pytest.fixture
def inputs(normal):
    return normal(7, 2, 3), normal(2, 4), normal(2, 4), normal(3, 4), normal(4, 4)


@pytest.mark.parametrize("state", [{"h": "h", "c": "c"}, {1: 2, 2: 0}, {"c": 0, "h": -1}])
def test_states_are_carried_by_name_or_position(state, inputs):
    assert_same(ry.stream(cell, state)(*inputs), by_hand(*inputs))


def test_the_loop_is_batched_and_a_chunk_continues_the_last(inputs):
    xs, h, c, w, u = inputs
    streamed, expected = ry.stream(cell, {"h": "h", "c": "c"}), by_hand(*inputs)
    run = every_way(streamed, xs, h, c, params={"w": w, "u": u}, expected=expected)
    assert "hoisted out of the loop and batched" in str(run.explain())
    c, first, h = run(xs[:3], h, c)
    c, rest, h = run(list(xs[3:]), h, c)
    assert_same((c, np.concatenate([first, rest]), h), expected)


def test_no_frames_leave_the_state_as_it_was(inputs):
    xs, *others = inputs
    streamed = ry.stream(cell, {"h": "h", "c": "c"})
    assert_same(streamed(xs[:0], *others), by_hand(xs[:0], *others))


@ry.function
def mixer(x: Tensor[B, H], total: Tensor[B, H], gain: Tensor[H], rate: int):
    total = total + x * gain
    return {"y": total * float(rate), "next": total}


@pytest.mark.parametrize("gains", [(3,), (5, 3)])
def test_a_declared_rank_tells_a_sequence_from_a_constant(gains, normal):
    xs, start, gain = normal(5, 2, 3), normal(2, 3), normal(*gains)
    totals = start + np.cumsum(xs * gain.reshape(-1, 1, 3), 0)
    streamed = ry.stream(mixer, {"total": "next"})
    result = every_way(streamed, xs, start, gain, 2, expected=(2 * totals, totals[-1]))
    assert_same(result(xs, start, list(gain), 2).next, totals[-1])


@ry.function
def weigh(x, weight, total):
    return total + x * weight


@pytest.mark.parametrize("over", [None, ("x", "weight")])
def test_sequences_must_have_one_length(over, normal):
    xs, weights, streamed = normal(4, 3), normal(4, 3), ry.stream(weigh, {"total": 0}, over=over)
    assert_same(streamed(xs, weights, np.zeros(3, np.float32)), (xs * weights).sum(0))
    with pytest.raises(ry.Error, match="`x` and `weight` differ in their number of frames"):
        streamed(xs, weights[:3], np.zeros(3, np.float32))


def test_over_leaves_the_other_inputs_constant(normal):
    xs, weight = normal(3, 3), normal(3)
    streamed = ry.stream(weigh, {"total": 0}, over="x")
    assert_same(streamed(xs, weight, np.zeros(3, np.float32)), (xs * weight).sum(0))


def test_a_state_may_be_a_tuple_or_lie_inside_one():
    @ry.function
    def whole(x, state):
        a, b = state
        return x * a, (b, a + x)

    @ry.function
    def apart(x, a, b):
        return x * a, (b, a + x)

    expected = np.array([1, 20, 6]), (12, 5)
    assert_same(ry.stream(whole, {"state": 1})([1, 2, 3], (1, 10)), expected)
    assert_same(ry.stream(apart, {"a": (1, 0), "b": (1, 1)})([1, 2, 3], 1, 10), expected)


def test_outputs_whose_size_depends_on_data_come_as_a_list():
    @ry.function
    def count(n: int):
        return ops.arange(n)

    assert_same(ry.stream(count)([2, 0, 1]), [np.arange(2), np.arange(0), np.arange(1)])


def test_it_prints_parses_and_saves(tmp_path, normal):
    streamed = ry.stream(mixer, {"total": "next"})
    assert ry.parse(str(streamed)) == streamed
    ry.save(streamed, tmp_path / "mixer.rly")
    args = normal(5, 2, 3), normal(2, 3), normal(3), 2
    assert_same(ry.load(tmp_path / "mixer.rly")(*args), streamed(*args))


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        ({"totl": "next"}, {}, "did you mean `total`"),
        ({"total": "nxt"}, {}, "did you mean `next`"),
        ({"total": 2}, {}, "has no output 2"),
        ({4: 0}, {}, "has no input 4"),
        ({"total": 1, 1: 1}, {}, "lists `total` twice"),
        (["total"], {}, "maps each carried input"),
        ({"total": 1}, {"over": "total"}, "both a state and a sequence"),
        ({"total": 1}, {"over": []}, "no input to loop over"),
        ({"gain": "next"}, {}, "loop-state"),
    ],
)
def test_mistakes_are_named(state, options, message):
    with pytest.raises(ry.Error, match=message):
        ry.stream(mixer, state, **options)


def test_a_bound_step_keeps_the_names_of_what_it_returns(inputs):
    xs, h, c, w, u = inputs
    clip = ry.stream(ry.Module(cell, {"w": w, "u": u}), state={"h": "h", "c": "c"})
    assert_same(clip(xs, h, c), by_hand(*inputs))
