"""Every kind of input and result, through C, the wheel and the ES module."""

import numpy as np
import pytest
import torch

import relayish as ry
from relayish import Cons, List, Nil, Nothing, Option, Record, Some, Tensor, ops, prelude
from tests.deploy.running import agrees, package

Switches = Record[{"on": Tensor[2, ry.bool]}]
X = np.arange(12, dtype=np.float32).reshape(4, 3) / 7


class Term(ry.Data): ...


class Blank(Term): ...


class Word(Term):
    vector: Tensor[3]
    weight: float


class Phrase(Term):
    parts: List[Term]
    flags: tuple[bool, int]


class State(ry.Data):
    h: Tensor[3]
    count: int


@ry.function
def mirrored(term):
    match term:
        case Blank():
            return term
        case Word(vector, weight):
            return Word(vector * weight, -weight)
        case Phrase(parts, flags):
            return Phrase(prelude.reverse(prelude.map(mirrored, parts)), (not flags[0], flags[1]))


@ry.function
def data(term: Term, maybe: Option[Tensor[3]], state: State):
    match maybe:
        case Some(x):
            return mirrored(term), Nothing(), State(state.h + x, state.count + 1)
        case Nothing():
            return term, Some(state.h), state


@ry.function
def lists(
    rows: List[Tensor[None]], pairs: List[tuple[Tensor[3], int]], nested: List[List[Tensor[3]]],
    counts: List[int],
):  # fmt: skip
    states = prelude.map(lambda pair: State(pair[0] * 2, pair[1]), pairs)
    grown = Cons(ops.ones(2), rows)
    return Record(rows=rows, grown=grown, states=states, nested=Cons(Nil(), nested), counts=counts)


@ry.function
def dtypes(a: Tensor[None, ry.float64], b: Tensor[ry.int32], p: Switches):
    scalars = a.sum(), b - 3, p.on[1], ops.astype(a[0], ry.float32)
    return ops.exp(a) ** a % 1.5, ops.erf(ops.sin(a)), scalars, ~p.on, ()


TERM = Phrase(
    [Word(X[0], 2.0), Phrase([Blank(), Word(X[1], -0.5)], (True, 7)), Blank()], (False, -1)
)
CASES = {
    data: [(TERM, Some(X[2]), State(X[3], 4)), (Blank(), Nothing(), State(X[0], 2**40))],
    lists: [
        ([X[0], X[1]], [(X[0], 1), (X[1], 2)], [[X[0]], [X[1], X[2]]], [5, 6, 7]),
        ([X[0, :2], X.ravel()], [(X[3], -1)], [[X[0]]], [1]),
    ],
    dtypes: [(np.float64([0.5, 1.25, 2]), np.int32(-2), Record(on=np.array([True, False])))],
}


@pytest.mark.parametrize("where", ["x86_64", "wheel", "wasm32"])
@pytest.mark.parametrize("model", CASES, ids=lambda model: model.name)
def test_values_go_in_and_come_out(tmp_path, model, where):
    agrees(where, tmp_path, model, (), [(args, model(*args)) for args in CASES[model]])


@pytest.mark.parametrize("where", ["x86_64", "wheel", "wasm32"])
def test_an_integer_model_takes_and_gives_bytes(assets, tmp_path, where):
    module = ry.load(assets / "models/mnist_lstm/trained_lstm_int8.tflite")
    x = np.random.default_rng(0).integers(-128, 128, (1, 28, 28), np.int8)
    agrees(where, tmp_path, module, (), [((x,), ry.interpret(module)(x))], 0)


def test_a_half_precision_result(tmp_path):
    module = ry.from_torch(torch.nn.Linear(3, 2).half(), torch.ones(4, 3).half())
    agrees("wheel", tmp_path, module, [X], [((X,), ry.interpret(module)(X))], 1e-3)


def test_complex_numbers_are_pairs(tmp_path, normal):
    @ry.function
    def transform(z: Tensor[None, ry.complex64]):
        return ops.fft.fft(z * z)

    pairs = normal(12, 2)
    expected = np.fft.fft(pairs.view(np.complex64) ** 2, axis=0).view(np.float32)
    np.testing.assert_allclose(package(tmp_path, transform).run(pairs), expected, atol=1e-5)
