"""The three forms by name, on whole models."""

import numpy as np
import pytest
import torch

import relayish as ry
from relayish import Tensor, nn, ops, workloads
from relayish.transforms.recurrence import decompose, in_form, recognise, unroll
from tests.passes.forms.checks import assert_close, assert_same, composites, count, loops, normal


def torch_layer(kind, **options):
    torch.manual_seed(0)
    theirs = getattr(torch.nn, kind)(4, 3, **options)
    weights = {name: value.numpy() for name, value in theirs.state_dict().items()}

    def expected(xs):
        with torch.no_grad():
            return theirs(torch.tensor(xs))[0].numpy()

    layer = getattr(nn, kind)(**options)
    return ry.function(lambda xs: layer(xs, weights)[0]), expected


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_each_form_of_a_bidirectional_stack_matches_torch(kind):
    f, expected = torch_layer(kind, num_layers=2, bidirectional=True, batch_first=True)
    xs, other = normal(2, 3, 4), normal(5, 6, 4)
    loop, steps = decompose(f, xs), unroll(f, xs)
    again = recognise(loop)
    assert (composites(loop), loops(loop)) == ([], 4)
    assert (composites(steps), loops(steps)) == ([], 0)
    assert [a["composite"] for a in composites(again)] == [kind.lower()] * 4 and not loops(again)
    assert_close(steps(xs), expected(xs))
    for module in (loop, again, unroll(f, xs, factor=4)):
        assert_close(module(other), expected(other))


@pytest.mark.parametrize("form", ["fused", "loop", "unrolled"])
def test_each_form_compiles(form):
    f, expected = torch_layer("GRU")
    xs = normal(3, 2, 4)
    module = in_form(decompose(f, xs), form, xs)
    assert_close(ry.compile(module)(xs), expected(xs))


def test_padded_rows_in_each_form():
    weights = {"weight_ih": normal(12, 4), "weight_hh": normal(12, 3)}
    f = ry.function(lambda xs, lengths: nn.lstm(xs, weights, lengths=lengths, reverse=True))
    args = normal(4, 3, 4), np.array([4, 1, 2])
    for module in (decompose(f, *args), unroll(f, *args), recognise(decompose(f, *args))):
        assert_same(module, f, *args)


def test_a_workload_unrolls_to_one_step_for_each_item():
    module, params, inputs = workloads.lstm()
    bound = ry.Module(module, params)
    steps = unroll(bound, *inputs)
    assert count(steps, "tanh") == 2 * 43
    assert_close(steps(*inputs), bound(*inputs))


@ry.function
def weighted(xs, scales):
    total = 0.0
    for x in ops.unstack(xs):
        for scale in scales:
            total = total + scale * ops.softmax(x)[0]
    return total


@ry.function
def products(xs: ry.List[Tensor[3]], ws: ry.List[Tensor[3]]):
    total = ops.zeros(3)
    for x in xs:
        for w in ws:
            total = ops.tanh(total + x * w)
    return total


def test_each_list_takes_its_length_from_its_example():
    xs, ws = list(normal(4, 3)), list(normal(2, 3))
    module = unroll(products, xs, ws)
    assert (loops(module), count(module, "tanh")) == (0, 8)
    assert_same(module, products, xs, ws)
    with pytest.raises(ry.Error, match="unrolled for a sequence of length 2"):
        module(xs, xs)


def test_an_example_fixes_a_length_that_an_annotation_leaves_open():
    @ry.function
    def f(xs: Tensor[None, 3], h):
        return h if len(xs) == 0 else f(xs[1:], ops.tanh(h + xs[0]))

    args = normal(4, 3), normal(3)
    module = unroll(f, *args)
    assert (loops(module), count(module, "tanh")) == (0, 4)
    assert_same(module, f, *args)


def test_an_input_whose_width_is_left_open_is_still_recognised():
    f, expected = torch_layer("GRU")
    flat = ry.function(lambda xs: f(ops.reshape(xs, (len(xs), xs.shape[1], -1))))
    xs = normal(3, 2, 2, 2)
    module = recognise(decompose(flat, xs))
    assert len(composites(module)) == 1 and not loops(module)
    assert_close(module(xs), expected(xs.reshape(3, 2, 4)))


def test_annotations_stand_for_examples():
    assert count(unroll(products, length=3), "tanh") == 9
    with pytest.raises(ry.Error, match="cannot-unroll"):
        unroll(products)


def test_only_decompose_opens_a_composite_that_has_no_loop():
    args = normal(2, 3), normal(2)
    for form in ("fused", "loop", "unrolled"):
        module = in_form(weighted, form, *args)
        assert {a["composite"] for a in composites(module)} == {"softmax"}
        assert_same(module, weighted, *args)
    assert not composites(decompose(weighted, *args))


def test_with_no_ranks_only_decompose_can_work():
    f, expected = torch_layer("LSTM")
    module, xs = decompose(f), normal(3, 2, 4)
    assert "composite" not in str(module)
    assert_close(module(xs), expected(xs))
    for change in (unroll, recognise):
        with pytest.raises(ry.Error, match="give an example value or a type for each of .xs."):
            change(f)


@pytest.mark.parametrize("change", [decompose, unroll, recognise])
def test_bad_arguments(change):
    with pytest.raises(ry.Error, match="expected a ry.function"):
        change(np.tanh)
    with pytest.raises(ry.Error, match="is missing `ws`"):
        change(products, normal(2, 3))
    with pytest.raises(ry.Error, match="shape-mismatch"):
        change(products, normal(2, 3), normal(2, 4))


@pytest.mark.parametrize("change", [recognise, decompose, unroll])
def test_each_form_leaves_convolutions_and_pools_whole(change):
    layer, expected = torch_layer("GRU")
    kernel, x = normal(4, 2, 3), normal(1, 2, 8)
    f = ry.function(lambda x: layer(ops.max_pool(ops.conv(x, kernel), 2).transpose(2, 0, 1)))
    changed = change(f, x)
    assert (count(changed, "conv"), count(changed, "max_pool")) == (1, 1)
    features = torch.max_pool1d(torch.conv1d(torch.tensor(x), torch.tensor(kernel)), 2)
    assert_close(changed(x), expected(features.permute(2, 0, 1).numpy()))


@pytest.mark.parametrize("change", [recognise, decompose, unroll])
def test_each_form_keeps_a_stopped_gradient_stopped(change):
    x = normal(3)
    changed = change(ry.function(lambda x: (x * ops.stop_gradient(x)).sum()), x)
    assert_close(ry.grad(changed)(x), x)
