import numpy as np
import pytest

import relayish as ry
from relayish import workloads
from tests.workloads.oracles import SMALL, assert_matches

each_workload = pytest.mark.parametrize("name", workloads.WITH_PEERS)


def small(name, **changes):
    return getattr(workloads, name)(**(SMALL[name] | changes))


@each_workload
@pytest.mark.parametrize("backend", [ry.interpret, ry.compile], ids=["interpreted", "compiled"])
def test_matches_torch(name, backend):
    # One block a stage has every kind of layer, and compiles in half the time.
    workload = small(name, **{"blocks": 1} if name == "resnet" and backend is ry.compile else {})
    run = backend(workload.module, workload.params)
    for inputs in workload.examples:
        assert_matches(run(*inputs), workload, inputs)


@each_workload
def test_matches_torch_when_sizes_coincide(name):
    sizes = dict.fromkeys(SMALL[name], 2) | ({"height": 8} if name == "crnn" else {})
    module, params, inputs = workload = small(name, **sizes, seed=1)
    assert_matches(ry.interpret(module, params)(*inputs), workload, inputs)


@each_workload
def test_matches_torch_at_the_smallest_sizes(name):
    least = {"crnn": {"height": 8}, "seq2seq": {"vocabulary": 2}}.get(name, {})
    module, params, inputs = workload = small(name, **dict.fromkeys(SMALL[name], 1) | least)
    assert_matches(ry.interpret(module, params)(*inputs), workload, inputs)


def test_some_beams_end_early_and_some_do_not():
    lengths = set()
    for seed in range(6):
        module, params, inputs = workload = small("seq2seq", seed=seed)
        result = ry.interpret(module, params)(*inputs)
        assert_matches(result, workload, inputs)
        lengths.update(result[1].tolist())
    assert min(lengths) < SMALL["seq2seq"]["length"] == max(lengths)


@each_workload
def test_weights_are_parameters_and_follow_the_seed(name):
    first, again, other = small(name), small(name), small(name, seed=1)
    assert first.name == name and first.sizes == SMALL[name]
    assert first.module.inputs[len(first.inputs) :] == tuple(first.params)
    assert not first.module.weights
    values = [ry.Record(inputs=w.inputs, **w.params) for w in (first, again, other)]
    assert values[0] == values[1] != values[2]


@pytest.mark.parametrize("name", [name for name in SMALL if {"steps", "leaves"} & {*SMALL[name]}])
def test_neither_code_nor_weights_depend_on_the_length(name):
    short, long = small(name), small(name, **{"leaves" if name == "tree_lstm" else "steps": 3000})
    assert str(short.module) == str(long.module)
    assert ry.Record(**short.params) == ry.Record(**long.params)


def test_default_sizes():
    module, params, (xs,) = workloads.lstm()
    assert xs.shape == (43, 16, 256) and params["cell"].weight_hh.shape == (256, 64)
    assert ry.interpret(module, params)(xs).shape == (16, 1)
    assert workloads.tree_lstm().params["cell"].leaf.weight.shape == (3 * 150, 300)


def test_a_numpy_integer_is_a_size():
    assert small("seq2seq", beam=np.int32(2)).sizes["beam"] == 2


@pytest.mark.parametrize(
    ("name", "sizes", "words"),
    [
        ("lstm", {"steps": 0}, "`steps` must be a whole number of at least 1, not 0"),
        ("lstm", {"hidden": -4}, "`hidden`"),
        ("lstm", {"batch": 2.0}, "not 2.0"),
        ("lstm", {"batch": True}, "not True"),
        ("lstm", {"input": "8"}, "not '8'"),
        ("lstm", {"seed": -1}, "`seed`"),
        ("lstm", {"seed": None}, "`seed`"),
        ("lstm", {"hiden": 8}, "did you mean `hidden`"),
        ("lstm", {"hidden": 10**30}, "at most"),
        ("lstm", {"steps": 10**7, "batch": 10**7}, "too large"),
        ("attention", {"hidden": 10, "heads": 4}, "multiple of `heads`"),
        ("crnn", {"height": 7}, "at least 8"),
        ("seq2seq", {"beam": 9, "vocabulary": 5}, "`vocabulary`"),
        ("mlp", {"layers": 10**6}, "at most"),
        ("tree_lstm", {"treebank": 3}, "path"),
        ("tree_lstm", {"treebank": "trees.txt", "leaves": 4}, "for random trees"),
    ],
)
def test_bad_sizes_are_refused_at_the_call(name, sizes, words):
    with pytest.raises(ry.Error, match=words) as caught:
        getattr(workloads, name)(**sizes)
    assert caught.value.diagnostics[0].labels[0].span.file == __file__


def test_sizes_go_by_name():
    with pytest.raises(ry.Error, match="by name"):
        workloads.lstm(43)
