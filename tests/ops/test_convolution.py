import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

import relayish as ry
from relayish import Tensor, ops
from tests.ops.expansions import check, fails_at_run_time, refusal

T = torch.from_numpy


@st.composite
def geometries(draw):
    rank = draw(st.integers(1, 2))

    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(rank))

    groups, inner, outer, batch = (draw(st.integers(1, 3)) for _ in range(4))
    options = {"stride": each(1, 3), "padding": each(0, 2), "dilation": each(1, 2)}
    return (batch, groups * inner, *each(1, 9)), (inner, outer), each(1, 3), groups, options


def arrays(*shapes):
    rng = np.random.default_rng(1)
    return [rng.standard_normal(shape).astype(np.float32) for shape in shapes]


@settings(max_examples=25)
@given(geometries())
def test_conv_matches_torch(geometry):
    shape, (inner, outer), taps, groups, options = geometry
    axes = zip(shape[2:], taps, options["padding"], options["dilation"], strict=True)
    assume(all(size + 2 * pad > dilation * (k - 1) for size, k, pad, dilation in axes))
    args = arrays(shape, (groups * outer, inner, *taps), groups * outer)
    expected = getattr(F, f"conv{len(taps)}d")(*map(T, args), groups=groups, **options)
    check(lambda *a: ops.conv(*a, groups=groups, **options), args, expected)


@settings(max_examples=20)
@given(geometries(), st.integers(0, 2))
def test_conv_transpose_matches_torch(geometry, extra):
    shape, (_, outer), taps, groups, options = geometry
    axes = zip(shape[2:], taps, *options.values(), strict=True)
    assume(all((n - 1) * s + d * (k - 1) >= 2 * p for n, k, s, p, d in axes))
    options |= {"groups": groups, "output_padding": tuple(extra % s for s in options["stride"])}
    args = arrays(shape, (shape[1], outer, *taps), groups * outer)
    expected = getattr(F, f"conv_transpose{len(taps)}d")(*map(T, args), **options)
    check(lambda *a: ops.conv_transpose(*a, **options), args, expected)


@pytest.mark.parametrize("padding", ["same", "same_lower", "valid", ((0, 2), (3, 1))])
@pytest.mark.parametrize("stride", [(1, 1), (2, 3)])
def test_named_and_uneven_padding_match_jax(padding, stride):
    x, w = arrays((2, 3, 7, 10), (4, 3, 2, 4))
    named = padding.upper() if isinstance(padding, str) else padding
    expected = lax.conv_general_dilated(x, w, stride, named)
    check(lambda x: ops.conv(x, w, stride=stride, padding=padding), [x], expected)


@pytest.mark.parametrize(("taps", "stride"), [(3, 2), (4, 2), (2, 3), (4, 1)])
def test_same_transpose_is_the_adjoint_of_same_conv(taps, stride):
    y, w = arrays((1, 3, 5), (3, 2, taps))
    basis = np.eye(2 * 5 * stride, dtype=np.float32).reshape(-1, 2, 5 * stride)
    columns = np.asarray(lax.conv_general_dilated(basis, w, (stride,), "SAME"))
    expected = (columns * y).sum((1, 2)).reshape(1, 2, -1)
    check(lambda y: ops.conv_transpose(y, w, stride=stride, padding="same"), [y], expected)


def test_depthwise_three_axes_float64_and_an_empty_batch():
    x, w, b = arrays((2, 4, 6, 5), (4, 1, 3, 2), 4)
    expected = F.conv2d(T(x), T(w), T(b), padding=1, groups=4)
    check(lambda x: ops.conv(x, w, b, padding=1, groups=4), [x], expected)
    x, w = (a.astype(np.float64) for a in arrays((1, 2, 4, 5, 3), (3, 2, 2, 3, 1)))
    check(lambda x: ops.conv(x, w), [x], F.conv3d(T(x), T(w)))
    check(lambda x: ops.conv(x, w), [x[:0]], np.zeros((0, 3, 3, 3, 3)))


def test_sizes_stay_symbolic():
    B, L = ry.dims("B L")
    w = np.ones((8, 3, 5), np.float32)

    @ry.function
    def model(x: Tensor[B, 3, L]):
        return ops.conv(x, w, padding="same"), ops.conv(x, w)

    assert str(ry.infer(model).result) == "tuple[Tensor[B, 8, L], Tensor[B, 8, L - 4]]"


@pytest.mark.parametrize(
    ("shapes", "options", "words"),
    [
        ([(1, 9, 3), (4, 3, 2)], {}, "channels come first"),
        ([(3, 9), (4, 3, 2)], {}, "[batch, channels, ...sizes]"),
        ([(1, 3, 9), (4, 3, 2, 2)], {}, "differ in rank"),
        ([(1, 3, 2), (4, 3, 5)], {}, "a window of 5 does not fit in an axis of size 2"),
        ([(1, 3, 9), (4, 1, 2)], {"groups": 3}, "4 channels do not split into 3 groups"),
        ([(1, 3, 9), (4, 3, 2), (5,)], {}, "the size of the bias differ: 4 and 5"),
        ([(1, 3, 9), (4, 3, 2)], {"padding": (1, 2)}, "`padding` has 2 items"),
        ([(1, 3, 9), (4, 3, 2)], {"stride": 0}, "`stride`"),
        ([(1, 3, 9), (4, 3, 2)], {"padding": "full"}, "'full'"),
        ([(1, 3, 9), (4, 3, 0)], {}, "cannot be empty"),
    ],
)
def test_mistakes(shapes, options, words):
    assert words in refusal(lambda *a: ops.conv(*a, **options), *arrays(*shapes))


def test_a_short_input_fails_when_its_size_is_left_to_run_time():
    x, short, w = arrays((2, 3, 9), (2, 3, 3), (5, 3, 4))
    fails_at_run_time(lambda x: ops.conv(x, w), [x], [short])
    fails_at_run_time(ops.conv, [x, w], [short, w])
    u = w.transpose(1, 0, 2)
    fails_at_run_time(lambda x: ops.conv_transpose(x, u, padding=4), [x], [short])
