"""Every workload's gradients against torch's, and the form of the code that computes them."""

import collections
import os

import numpy as np
import pytest
import torch

import relayish as ry
from relayish import nn, ops, workloads
from relayish.ir import nodes as ir
from relayish.ir import walk
from relayish.passes import traits
from tests.passes.gradient.checks import batched, mapped
from tests.workloads import oracles

THOROUGH = bool(os.environ.get("RELAYISH_THOROUGH"))
OUTPUT = {"crnn": 0, "char_rnn": 1, "attention": 1, "seq2seq": 2}


def loss_of(workload):
    w, inputs = ry.var("w"), [ry.var(f"x{i}") for i in range(len(workload.inputs))]
    y = workload.module(*inputs, **{name: w[name] for name in workload.params})
    y = y[OUTPUT[workload.name]] if workload.name in OUTPUT else y
    return ry.Function([w, *inputs], ops.sum(ops.sin(y)))


@pytest.fixture
def torch_gradients(monkeypatch):
    """After a backward pass through the oracles: the gradient of each array, by its id."""
    found = collections.defaultdict(float)
    plain_tensor, plain_loaded = oracles.tensor, oracles.loaded

    def watch(tensor, key):
        def add(gradient):
            found[key] = found[key] + gradient.numpy()

        tensor.register_hook(add)

    def tensor(array):
        value = plain_tensor(array)
        if value.is_floating_point():
            value.key = id(array)
            watch(value.requires_grad_(), value.key)
        return value

    def loaded(module, weights):
        weights = weights if isinstance(weights, dict) else oracles.flat(weights)
        for name, parameter in plain_loaded(module, weights).named_parameters():
            watch(parameter, weights[name].key)
        return module

    monkeypatch.setattr(oracles, "tensor", tensor)
    monkeypatch.setattr(oracles, "loaded", loaded)
    return found


def beam_scores(w, source, rows, lengths):
    """The scores of the beams that were found, with their tokens forced."""
    gru, d, scores = torch.nn.GRU, w.decoder, []
    memory, first = oracles.layer(gru, w.encoder.cell)(
        oracles.embedding(w.encoder.embedding)(source)
    )
    for row, length in zip(rows, lengths, strict=True):
        tokens = torch.tensor([0, *row[:length], 1][: oracles.SMALL["seq2seq"]["length"] + 1])
        h = oracles.layer(gru, d.cell)(oracles.embedding(d.embedding)(tokens[:-1]), first)[0]
        context = (h @ memory.T / h.shape[1] ** 0.5).softmax(1) @ memory
        logits = oracles.linear(d.head)(oracles.linear(d.mix)(torch.cat([h, context], 1)).tanh())
        scores.append(logits.log_softmax(1).gather(1, tokens[1:, None]).sum())
    return torch.stack(scores)


def assert_gradients(values, gradients, expected):
    compared = []

    def compare(value, gradient):
        assert gradient.dtype == value.dtype
        if id(value) in expected:
            scale = np.abs(expected[id(value)]).max()
            np.testing.assert_allclose(gradient, expected[id(value)], 0, 2e-5 * scale + 1e-6)
            compared.append(id(value))

    mapped(compare, values, gradients)
    return compared


@pytest.mark.parametrize("name", workloads.WITH_PEERS)
def test_matches_torch(name, torch_gradients):
    sizes = oracles.SMALL[name] | ({"blocks": 1} if name == "resnet" else {})
    workload = getattr(workloads, name)(**sizes)
    w, inputs = ry.Record(**workload.params), workload.inputs
    given = [x if isinstance(x, ry.Data) else oracles.tensor(x) for x in inputs]
    if name == "seq2seq":
        y = beam_scores(w, given[0], *ry.interpret(workload.module, w)(*inputs)[:2])
    else:
        y = getattr(oracles, name)(w, workload.sizes, *given)[OUTPUT.get(name, 0)]
    (loss := y.sin().sum()).backward()

    argnums = (0,) if name in ("char_rnn", "attention", "seq2seq") else (0, 1)
    both = ry.value_and_grad(loss_of(workload), argnums)
    native = THOROUGH or name == "tree_lstm"
    results = [ry.compile(both)(w, *inputs) if native else batched(both, w, *inputs)]
    for value, gradients in results + [ry.interpret(both)(w, *inputs)] * THOROUGH:
        np.testing.assert_allclose(value, loss.item(), atol=1e-5, rtol=1e-5)
        compared = assert_gradients((w, *inputs)[: len(argnums)], gradients, torch_gradients)
        assert set(compared) == set(torch_gradients)


@ry.function
def padded_bilstm(cells, xs, lengths):
    ys, ((h, _), (_, c)) = nn.bidirectional(nn.lstm)(xs, cells, lengths=lengths)
    return ops.sum(ops.sin(ys)) + ops.sum(h * c)


BILSTM = ry.compile(ry.grad(padded_bilstm, (0, 1)))


@pytest.mark.parametrize("lengths", [[5, 2, 3], [5], [3]])
def test_a_bilstm_with_unequal_lengths(lengths, torch_gradients):
    workload = workloads.bilstm(**oracles.SMALL["bilstm"] | {"batch": len(lengths)})
    cells, (xs,), rnn = workload.params["cells"], workload.inputs, torch.nn.utils.rnn
    packed = rnn.pack_padded_sequence(oracles.tensor(xs), lengths, enforce_sorted=False)
    ys, (h, c) = oracles.layer(torch.nn.LSTM, cells.forward, cells.backward)(packed)
    (ys.data.sin().sum() + (h[0] * c[1]).sum()).backward()
    gradients = BILSTM(cells, xs, np.array(lengths))
    assert len(assert_gradients((cells, xs), gradients, torch_gradients)) == 9
    for direction in gradients[0]:
        assert direction.weight_ih.all() and direction.weight_hh.all()


def loops_of(f, *args):
    """For each loop with a product in it, how often each operator stands there."""
    program = ry.compile(f).program(*args)
    lets = (let for function in program.functions.values() for let in walk.all_lets(function.body))
    bodies = (let.expr.body for let in lets if isinstance(let.expr, ir.Loop))
    found = [collections.Counter(traits.family(x) for x in walk.all_lets(b)) for b in bodies]
    return [
        {f.value: n for f, n in c.items() if f} for c in found if traits.Family.CONTRACTION in c
    ]


@pytest.mark.parametrize("name", ["lstm", "gru", "bilstm", "layernorm_lstm"])
def test_a_step_has_one_product_each_way(name):
    workload = getattr(workloads, name)(**oracles.SMALL[name])
    both = ry.grad(loss_of(workload), (0, 1))
    loops = loops_of(both, ry.Record(**workload.params), *workload.inputs)
    assert [loop["contraction"] for loop in loops] == [1, 1] * (1 + (name == "bilstm"))
    assert not any("gather" in loop for loop in loops)
    # The others sum a bias that is not added to the input's product, or normalise.
    assert name not in ("lstm", "bilstm") or not any("reduction" in loop for loop in loops)


def test_a_loop_on_a_counter_too(normal):
    @ry.function
    def f(w, xs):
        h = xs[0]
        for t in range(1, len(xs)):
            h = ops.tanh(xs[t] @ w.input + h @ w.state)
        return ops.sum(h)

    w = ry.Record(input=normal(3, 3), state=normal(3, 3))
    assert [x["contraction"] for x in loops_of(ry.grad(f, (0, 1)), w, normal(5, 2, 3))] == [1, 1]


class Parse(ry.Data): ...


class Word(Parse):
    token: int
    label: int


class Phrase(Parse):
    left: Parse
    right: Parse
    label: int


@ry.function
def sentiment(parse, w):
    match parse:
        case Word(token, label):
            state, below = nn.tree_lstm_leaf(w.table[token], w.cell.leaf), 0.0
        case Phrase(left, right, label):
            (a, first), (b, second) = sentiment(left, w), sentiment(right, w)
            state, below = nn.tree_lstm_branch(a, b, w.cell.branch), first + second
    logits = nn.dense(state[0], w.head)
    return state, below + nn.cross_entropy(logits, label) - logits[label] / 10


def test_a_tree_with_a_loss_at_every_node_is_batched_both_ways(normal):
    w = ry.Record(table=normal(9, 7), **workloads.tree_lstm(**oracles.SMALL["tree_lstm"]).params)
    small = Phrase(Word(3, 0), Word(8, 1), 2)
    parse = Phrase(Phrase(small, Word(3, 3), 0), small, 1)
    slope = ry.grad(ry.function(lambda w, parse: sentiment(parse, w)[1]))
    # The branch layer and the head, for all the nodes of one height. None is for a weight.
    assert [loop["contraction"] for loop in loops_of(slope, w, parse)] == [2, 2]
    expected = ry.interpret(slope)(w, parse)
    assert list(np.flatnonzero(expected.table.any(1))) == [3, 8]
    mapped(lambda *x: np.testing.assert_allclose(*x, atol=1e-5), batched(slope, w, parse), expected)
    with pytest.raises(ry.Error, match="a label is not one of the classes"):
        batched(slope, w, Phrase(small, small, 4))


def test_a_recursion_that_is_not_batched_lists_its_outer_products(normal):
    w = workloads.lstm(**oracles.SMALL["lstm"]).params["cell"]
    leaves = [ry.prelude.Rose(x, []) for x in normal(3, 7)]
    tree = ry.prelude.Rose(normal(7), [ry.prelude.Rose(normal(7), leaves), leaves[0]])
    slope = ry.grad(ry.function(lambda w, tree: ops.sum(nn.child_sum_tree_lstm(tree, w)[0])))
    program = ry.compile(slope).program(w, tree)
    for name in walk.recursive_groups(program):
        lets = walk.all_lets(body := program.functions[name].body)
        made = [x.targets[0].type for x in lets if traits.family(x) is traits.Family.CONTRACTION]
        assert made and all(type_.rank == 1 or type_.shape[0].unknown for type_ in made)
        assert "prepack" not in [getattr(x.expr, "op", "") for x in walk.all_lets(body)]
    expected = ry.interpret(slope)(w, tree)
    mapped(lambda *x: np.testing.assert_allclose(*x, atol=1e-5), batched(slope, w, tree), expected)
