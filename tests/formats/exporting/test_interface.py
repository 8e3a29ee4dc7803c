"""What `ry.save` makes of a model's inputs and outputs, and what it refuses."""

import warnings

import numpy as np
import onnx
import pytest

import relayish as ry
from relayish import Cons, Nil, Tensor, workloads
from tests.dsl.programs import CASES
from tests.formats.exporting.runtimes import assert_gives, flatbuffer, operators, runner, write
from tests.formats.from_onnx.models import parse

lstm = CASES["lstm"][0]


def port_names(path):
    if path.suffix == ".onnx":
        graph = onnx.load(path).graph
        return [[x.name for x in side] for side in (graph.input, graph.output)]
    (signature,) = flatbuffer(path).signatureDefs
    return [[x.name.decode() for x in side] for side in (signature.inputs, signature.outputs)]


@pytest.mark.parametrize("recurrence", ["fused", "loop"])
def test_a_model_with_no_annotation(path, normal, recurrence):
    model = ry.Module(lstm, {"w": normal(4, 24), "u": normal(6, 24), "b": normal(24)})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ry.save(model, path, recurrence)
    assert any("were taken to be xs: List[Tensor[n0, 4]]" in str(w.message) for w in caught)
    assert ("LSTM" in operators(path)) == ((path.suffix, recurrence) == (".onnx", "fused"))
    for steps, batch in ((5, 3), (1, 1)):
        args = normal(steps, batch, 4), normal(batch, 6), normal(batch, 6)
        assert_gives(runner(path)(*args), ry.interpret(model)(*args))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["gru", "char_rnn", "mlp"])
def test_guessed_ranks_are_those_of_a_workloads_example(path, name):
    module, params, inputs = getattr(workloads, name)(hidden=8)
    ry.save(model := ry.Module(module, params), path)
    assert_gives(runner(path)(*inputs), ry.interpret(model)(*inputs), 1e-4)


def test_names_structures_and_results_that_nothing_computes(path, normal):
    names = ["a/b:0", "a.b", "größe", 'q"\n', "output_0"]
    params = [ry.var(name, Tensor[2]) for name in names]
    total = sum(params[1:], params[0])
    model = ry.Function(params, (total, (params[1], total), np.float32([1, 2, 3]), 7))
    ry.save(model, path)
    inputs, outputs = port_names(path)
    assert inputs == names and len({*inputs, *outputs}) == 10
    args = [normal(2) for _ in names]
    assert_gives(runner(path)(*args), model(*args))


def test_a_record_gives_its_names(path, normal):
    both = ry.Record[{"a": Tensor[2], "b": Tensor[3]}]

    @ry.function
    def swap(pair: both):
        return ry.Record(first=pair.b * 2, second=-pair.a)

    ry.save(swap, path)
    assert port_names(path) == [["pair.a", "pair.b"], ["first", "second"]]


@ry.function
def fib(n: int):
    return n if n < 2 else fib(n - 1) + fib(n - 2)


@ry.function
def ragged(x: Tensor[4]):
    short: Tensor[None] = x[:1]
    long: Tensor[None] = x[:2]
    return Cons(short, Cons(long, Nil()))


@ry.function
def maybe(x: Tensor[4]):
    return ry.Some(x)


@pytest.mark.parametrize(
    "model, cause, line",
    [(fib, "recursion", 2), (ragged, "differ in shape", 1), (maybe, "Option", 1)],
)
def test_a_refusal_has_its_place_and_leaves_the_old_file(path, model, cause, line):
    path.write_bytes(b"old")
    with pytest.raises(ry.Error, match=cause) as caught:
        ry.save(model, path)
    (problem,) = caught.value.diagnostics
    span = problem.labels[0].span
    assert (problem.code, span.file) == ("cannot-export", __file__)
    assert span.line == model.__wrapped__.__code__.co_firstlineno + line
    assert path.read_bytes() == b"old" and list(path.parent.iterdir()) == [path]


def test_a_tree_is_refused_where_it_is_taken_apart(path):
    model, calls = CASES["generic_data"]
    with pytest.raises(ry.Error, match="cannot express a tree") as caught:
        write(model, path, *calls[0])
    span = caught.value.diagnostics[0].labels[0].span
    assert span.source.line(span.line).lstrip().startswith("match ")


def test_unrolling_needs_a_length(path, normal):
    model = ry.Module(lstm, {"w": normal(4, 24), "u": normal(6, 24), "b": normal(24)})
    with pytest.raises(ry.Error, match="(?s)cannot-unroll.*example"):
        ry.save(model, path, "unrolled")
    args = normal(5, 3, 4), normal(3, 6), normal(3, 6)
    ry.save(ry.unroll(model, *args), path, "unrolled")
    assert not {"Loop", "LSTM", "WHILE"} & set(operators(path))
    assert_gives(runner(path)(*args), ry.interpret(model)(*args))
    with pytest.raises(Exception, match="(?i)unrolled for a sequence of length 5|gather"):
        runner(path)(normal(6, 3, 4), *args[1:])


def test_binding_an_input_keeps_the_names_of_the_outputs(tmp_path):
    graph = """(float[2] x, float[2] total, float rate) => (float[2] scaled, float[2] next) {
        next = Add(x, total)
        scaled = Mul(next, rate)
    }"""
    onnx.save(parse(graph), tmp_path / "step.onnx")
    bound = ry.Module(ry.load(tmp_path / "step.onnx"), {"rate": np.float32(3)})
    ry.save(bound, tmp_path / "bound.onnx")
    assert port_names(tmp_path / "bound.onnx") == [["x", "total"], ["scaled", "next"]]
    scaled, _ = ry.stream(bound, state={"total": "next"})(np.ones((2, 2), "f"), np.zeros(2, "f"))
    assert scaled.tolist() == [[3, 3], [6, 6]]
