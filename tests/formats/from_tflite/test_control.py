"""WHILE, IF and variables; and which loops `recognise` may fuse."""

import numpy as np
import pytest

import relayish as ry
from relayish.formats.flatbuffer import schema
from tests.compare import assert_same
from tests.formats.from_tflite.writing import Graph, agrees, litert, normal, table
from tests.passes.forms.checks import composites, count, loops

INT = {"gives": "int32"}


def while_(g, first, types, test, step):
    """`test` and `step` take a subgraph and its inputs, whose shapes and dtypes are `types`."""
    graphs = Graph(g), Graph(g)
    for graph, build in zip(graphs, (test, step), strict=True):
        graph.returns(*build(graph, *(graph.input(*type_) for type_ in types)))
    calls = {"condSubgraphIndex": graphs[0].index, "bodySubgraphIndex": graphs[1].index}
    return g.op("WHILE", *first, options="While", gives=[g.tensor(*t) for t in types], **calls)


def vector(g, first, *rest):
    parts = g.op("RESHAPE", first, [1], **INT), list(rest)
    return g.op("CONCATENATION", *parts, options="Concatenation", **INT)


def gru(g, xs, shape, seed=0, sequences=True, update_slice=False, **changes):
    """A time-major GRU as the converter spells it, but for `changes`."""
    _, batch, width = shape
    given = {"step": 1, "start": 0, "one": 1.0, "order": (0, 1, 2)} | changes

    def test(c, t, buffer, h, xs, bound):
        return [c.op("LESS", t, bound, gives="bool")]

    def step(s, t, buffer, h, xs, bound):
        def binary(kind, a, b, **fields):
            return s.op(kind.upper(), a, b, options=kind, **fields)

        def split(x, size, seed):
            weights = normal(12, size, seed=seed), normal(12, seed=seed)
            whole = s.op("FULLY_CONNECTED", x, *weights, options="FullyConnected")
            return s.op("SPLIT", 1, whole, options="Split", numSplits=3, gives=["float32"] * 3)

        x_z, x_r, x_n = split(s.op("GATHER", xs, t, options="Gather"), width, seed)
        parts = split(h, 4, seed + 1)
        h_z, h_r, h_n = (parts[i] for i in given["order"])
        z, r = (s.op("LOGISTIC", binary("Add", *pair)) for pair in ((x_z, h_z), (x_r, h_r)))
        n = s.op("TANH", binary("Add", x_n, binary("Mul", r, h_n)))
        h = binary("Add", binary("Mul", z, h), binary("Mul", binary("Sub", given["one"], z), n))
        written = row = s.op("RESHAPE", h, [1, batch or -1, 4])
        if update_slice:
            written = s.op("DYNAMIC_UPDATE_SLICE", buffer, row, vector(s, t, 0, 0))
        elif sequences:
            later = vector(s, binary("Add", t, given.get("skip", 1), **INT), 0, 0)
            before = s.op("SLICE", buffer, [0, 0, 0], vector(s, t, -1, -1))
            pieces = before, row, s.op("SLICE", buffer, later, [-1, -1, -1])
            pieces = pieces[::-1] if given.get("swapped") else pieces
            written = s.op("CONCATENATION", *pieces, options="Concatenation")
        return binary("Add", t, given["step"], **INT), written, h, xs, bound

    def size(axis):
        sizes = g.op("SHAPE", xs, options="Shape", outType=2, **INT)
        return shape[axis] or g.op("GATHER", sizes, axis, options="Gather", **INT)

    def zeros(*sizes):
        return g.op(
            "FILL", g.op("PACK", *sizes, options="Pack", valuesCount=len(sizes), **INT), 0.0
        )

    buffer = zeros(size(0) if sequences else 1, size(1), 4)
    state = normal(batch, 4) if given.get("state") else zeros(size(1), 4)
    first = [given["start"], buffer, state, xs, given.get("bound", size(0))]
    types = [((), "int32"), ((None, batch, 4),), ((batch, 4),), (shape,), ((), "int32")]
    return while_(g, first, types, test, step)[1]


def recognised(path, xs):
    module = ry.recognise(agrees(path, xs))
    assert_same(ry.interpret(module)(xs), litert(path, xs))
    return module


@pytest.mark.parametrize("shape", [(5, 2, 3), (4, 4, 4), (5, 1, 3), (1, 1, 3), (1, 2, 4)])
@pytest.mark.parametrize("sequences", [False, True])
def test_two_stacked_grus_become_two_calls(tmp_path, shape, sequences):
    g = Graph()
    middle = gru(g, g.input(shape), shape, state=True)
    g.returns(gru(g, middle, (*shape[:2], 4), 2, sequences))
    module = recognised(g.save(tmp_path), normal(*shape))
    assert [found["composite"] for found in composites(module)] == ["gru", "gru"]
    assert composites(module)[1]["return_sequences"] == sequences and not loops(module)


@pytest.mark.parametrize("shape", [(None, 3, 2), (None, None, 2), (7, None, 2)])
@pytest.mark.parametrize("sequences", [False, True])
def test_stacked_grus_with_open_sizes(tmp_path, shape, sequences):
    g = Graph()
    ys = gru(g, gru(g, g.input(shape), shape), (*shape[:2], 4), 2, sequences)
    module = recognised(g.returns(ys).save(tmp_path), normal(7, 3, 2))
    assert len(composites(module)) == 2 and not loops(module)


@pytest.mark.parametrize("update_slice", [False, True])
def test_a_backward_gru(tmp_path, update_slice):
    g, shape = Graph(), (5, 2, 3)
    ys = gru(g, g.op("REVERSE_V2", g.input(shape), [0]), shape, update_slice=update_slice)
    module = recognised(g.returns(ys).save(tmp_path), normal(*shape))
    assert [found["reverse"] for found in composites(module)] == [True] and not loops(module)


@pytest.mark.parametrize("sequences", [False, True])
@pytest.mark.parametrize(
    "change", [{"step": 2}, {"bound": 4}, {"bound": 0}, {"start": 1}, {"one": 2.0}]
)
def test_a_near_miss_stays_a_loop_and_keeps_its_values(tmp_path, change, sequences):
    g, shape = Graph(), (5, 2, 3)
    g.returns(gru(g, g.input(shape), shape, sequences=sequences, **change))
    assert not composites(recognised(g.save(tmp_path), normal(*shape)))


@pytest.mark.parametrize(
    "change", [{"order": (1, 0, 2)}, {"order": (2, 1, 0)}, {"swapped": True}, {"skip": 0}]
)
def test_swapped_slices_keep_their_values(tmp_path, change):
    g, shape = Graph(), (4, 4, 4)
    recognised(g.returns(gru(g, g.input(shape), shape, **change)).save(tmp_path), normal(*shape))


def test_a_rebuilt_buffer_is_a_row_write_whatever_the_cell(tmp_path):
    g, shape = Graph(), (5, 2, 3)
    path = g.returns(gru(g, g.input(shape), shape, one=2.0)).save(tmp_path)
    module = agrees(path, normal(*shape))
    assert count(module, "scatter") == 1 and not count(module, "concatenate")
    assert ry.infer(module).result.shape == (5, 2, 4)


def test_a_long_loop_does_not_copy_its_buffer_at_each_step(tmp_path):
    """Copying would move four terabytes."""
    g, shape, xs = Graph(), (None, 1, 3), normal(500_000, 1, 3)
    path = g.returns(gru(g, g.input(shape), shape, one=0.9)).save(tmp_path)
    run = ry.compile(ry.load(path))
    assert_same(run(xs)[:50], litert(path, xs[:50]))
    assert "hoisted out of the loop and batched" in run.explain()


def test_a_bound_past_the_length_is_an_error(tmp_path):
    g, shape = Graph(), (5, 2, 3)
    module = ry.load(g.returns(gru(g, g.input(shape), shape, bound=6)).save(tmp_path))
    with pytest.raises(ry.Error, match="index 5 is out of range"):
        ry.interpret(ry.recognise(module))(normal(*shape))


@pytest.mark.parametrize("limit", [0.0, 30.0])
def test_a_loop_that_its_data_ends_and_whose_value_grows(tmp_path, limit):
    g = Graph()

    def test(c, x, limit):
        return [c.op("LESS", c.op("SUM", x, [0], options="Reducer"), limit, gives="bool")]

    def step(s, x, limit):
        return s.op("CONCATENATION", x, s.op("EXP", x), options="Concatenation"), limit

    results = while_(g, [g.input((2,)), g.input()], [((None,),), ((),)], test, step)
    agrees(g.returns(results[0]).save(tmp_path), np.float32([0.1, 0.2]), np.float32(limit))


@pytest.mark.parametrize("flag", [False, True])
def test_if(tmp_path, flag):
    g = Graph()
    sides = Graph(g), Graph(g)
    for side, kind in zip(sides, ("TANH", "EXP"), strict=True):
        x = side.input((3,))
        side.returns(side.op(kind, x, gives=side.tensor((3,))), side.op("NEG", x))
    calls = {"thenSubgraphIndex": 1, "elseSubgraphIndex": 2, "gives": ["float32"] * 2}
    g.returns(*g.op("IF", g.input((1,), "bool"), g.input((3,)), options="If", **calls))
    agrees(g.save(tmp_path), np.array([flag]), normal(3))


def test_a_resource_variable_starts_each_call_from_its_first_value(tmp_path):
    def handle(graph):
        return graph.op("VAR_HANDLE", options="VarHandle", sharedName="v", gives="resource")

    g, x = Graph(), normal(3)
    start = Graph(g)
    start.op("ASSIGN_VARIABLE", handle(start), normal(3, seed=1), gives=[])
    g.op("CALL_ONCE", options="CallOnce", initSubgraphIndex=1, gives=[])
    old = g.op("READ_VARIABLE", v := handle(g), gives=g.tensor((3,)))
    g.op("ASSIGN_VARIABLE", v, g.op("ADD", old, g.input((3,)), options="Add"), gives=[])
    run = ry.interpret(agrees(g.returns(g.op("READ_VARIABLE", v)).save(tmp_path), x))
    np.testing.assert_array_equal(run(x), run(x))


def test_a_stablehlo_composite_is_its_decomposition(tmp_path):
    g = Graph()
    inner = Graph(g)
    inner.returns(inner.op("TANH", inner.input((3,))))
    g.returns(g.op("STABLEHLO_COMPOSITE", g.input((3,))))
    (call,) = g.table.operators
    call.builtinOptions2 = table("StableHLOCompositeOptions", decompositionSubgraphIndex=1)
    call.builtinOptions2Type = schema("BuiltinOptions2").StableHLOCompositeOptions
    assert_same(ry.interpret(ry.load(g.save(tmp_path)))(normal(3)), np.tanh(normal(3)))
