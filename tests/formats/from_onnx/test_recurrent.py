"""ONNX's own tests use constant weights, so gate order and every attribute are checked here."""

import itertools

import numpy as np
import pytest
from onnx import numpy_helper

import relayish as ry
from tests.compare import assert_same
from tests.formats.from_onnx.models import by_onnxruntime, one_node

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
ACTIVATIONS = {"LSTM": 3, "GRU": 2, "RNN": 1}
PLAIN = "Relu Tanh Sigmoid Softsign Softplus"
WITH_NUMBERS = "Affine LeakyRelu ThresholdedRelu ScaledTanh HardSigmoid Elu"
DIRECTIONS = ["forward", "reverse", "bidirectional"]
SIZES = [(5, 3, 4, 6), (3, 3, 4, 4)]  # steps, batch, input, hidden
cells = pytest.mark.parametrize("op", GATES)


def layer(op, sizes=SIZES[0], bias=True, state=True, lengths=None, peepholes=False, **attributes):
    """The model and its arguments. The same sizes give the same numbers."""
    steps, batch, width, hidden = sizes
    count, rng = 1 + (attributes.get("direction") == "bidirectional"), np.random.default_rng(1)

    def draw(*shape):
        return rng.normal(0, 0.6, shape).astype(np.float32)

    rows = GATES[op] * hidden
    w, r, b = draw(count, rows, width), draw(count, rows, hidden), draw(count, 2 * rows)
    p, h, c = draw(count, 3 * hidden), draw(count, batch, hidden), draw(count, batch, hidden)
    x = draw(steps, batch, width)
    if attributes.get("layout"):
        x, h, c = (v.swapaxes(0, 1) for v in (x, h, c))
    operands = {"x": x, "w": w, "r": r, "b": b if bias else None}
    operands |= {"lengths": lengths and np.int32(lengths), "h": h if state else None}
    if op == "LSTM":
        operands |= {"c": c if state else None, "p": p if peepholes else None}
    model = one_node(op, operands, outputs=2 + (op == "LSTM"), hidden_size=hidden, **attributes)
    return with_weights(model, operands)


def with_weights(model, operands):
    given = {name: value for name, value in operands.items() if value is not None}
    for name in given.keys() & set("wrbp"):
        model.graph.initializer.append(numpy_helper.from_array(given.pop(name), name))
    kept = [value for value in model.graph.input if value.name in given]
    del model.graph.input[:]
    model.graph.input.extend(kept)
    return model, list(given.values())


def open_up(model):
    """Name the steps and the batch."""
    for value in model.graph.input:
        names = {"x": ("T", "B"), "lengths": ("B",)}.get(value.name, (None, "B"))
        for dim, name in zip(value.type.tensor_type.shape.dim, names, strict=False):
            if name:
                dim.dim_param = name
    return model


@cells
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("sizes", SIZES)
def test_every_optional_input(agree, op, direction, sizes):
    # Each pair of the three is there and absent in all four ways.
    for bias, state in itertools.product((True, False), repeat=2):
        lengths = [2, 0, 3] if bias == state else None
        agree(*layer(op, sizes, bias, state, lengths, direction=direction))


@pytest.mark.parametrize(
    ("op", "change"),
    [
        *((op, {"clip": 0.4}) for op in GATES),
        ("LSTM", {"input_forget": 1}),
        ("LSTM", {"peepholes": True}),
        ("LSTM", {"activations": ["Sigmoid", "Tanh", "Softsign"]}),
        ("LSTM", {"activations": ["HardSigmoid", "Relu", "Relu"]}),
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"activations": ["HardSigmoid", "Softsign"]}),
        ("RNN", {"activations": ["Relu"]}),
    ],
    ids=str,
)
def test_each_attribute_changes_the_output_and_matches(agree, op, change):
    assert np.abs(agree(*layer(op, **change))[0] - agree(*layer(op))[0]).max() > 0.01


@cells
@pytest.mark.parametrize("name", [*PLAIN.split(), *WITH_NUMBERS.split()])
def test_each_activation_with_and_without_its_numbers(agree, op, name):
    names = ["Sigmoid", name, "Tanh"][: ACTIVATIONS[op]] if op != "RNN" else [name]
    agree(*layer(op, SIZES[1], activations=names))
    agree(*layer(op, SIZES[1], activations=names, activation_alpha=[0.3], activation_beta=[0.6]))


@pytest.mark.parametrize(
    ("op", "names", "more"),
    [
        ("LSTM", "HardSigmoid Tanh LeakyRelu Sigmoid ScaledTanh Elu", {"peepholes": True}),
        (
            "LSTM",
            "Sigmoid Tanh Tanh HardSigmoid Tanh Affine",
            {"peepholes": True, "input_forget": 1},
        ),
        ("GRU", "HardSigmoid Tanh Sigmoid ScaledTanh", {"linear_before_reset": 1}),
        ("GRU", "Sigmoid LeakyRelu HardSigmoid Elu", {}),
        ("RNN", "Tanh ScaledTanh", {}),
    ],
)
def test_all_attributes_together(agree, op, names, more):
    model, args = layer(
        op, lengths=[5, 2, 3], direction="bidirectional", clip=1.5, activations=names.split(),
        activation_alpha=[0.25, 0.1, 0.7, 0.9], activation_beta=[0.45, 1.3], **more,
    )  # fmt: skip
    agree(model, args, native="linear_before_reset" in more)


@cells
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_batch_first_is_the_transposed_run(load, op, direction):
    model, args = layer(op, lengths=[5, 2, 3], direction=direction, layout=1)
    y, *states = by_onnxruntime(*layer(op, lengths=[5, 2, 3], direction=direction))
    expected = (y.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states))
    assert_same(ry.interpret(load(model))(*args), expected)


@cells
def test_two_halves_equal_the_whole_and_no_state_equals_zeros(load, op):
    model, (x, *state) = layer(op, (4, 3, 5, 6))
    run = ry.interpret(load(open_up(model)))
    first, *between = run(x[:2], *state)
    second, *last = run(x[2:], *between)
    assert_same((np.concatenate([first, second]), *last), run(x, *state))
    stateless = load(layer(op, (4, 3, 5, 6), state=False)[0])
    assert_same(ry.interpret(stateless)(x), run(x, *map(np.zeros_like, state)))


@cells
def test_each_row_equals_its_own_unpadded_run(load, op):
    model, (x, lengths) = layer(op, state=False, lengths=[5, 2, 3], direction="bidirectional")
    run = ry.interpret(load(open_up(model)))
    for row, length in enumerate(lengths):
        x[length:, row] = np.nan
    y, *states = run(x, lengths)
    for row, length in enumerate(lengths):
        alone = run(x[:length, row : row + 1], [length])
        assert_same((y[:length, :, row : row + 1], *(s[:, row : row + 1] for s in states)), alone)
        assert not y[length:, :, row].any()


def test_one_import_serves_every_length_and_batch(agree):
    sizes = [(1, 3), (7, 1), (1000, 3)]
    calls = [layer("LSTM", (*pair, 4, 6))[1] for pair in sizes]
    agree(open_up(layer("LSTM", (5, 1, 4, 6))[0]), *calls, native=True)


@cells
def test_no_steps_give_a_state_of_zeros(load, op):
    model, args = layer(op, (0, 2, 4, 6))
    y, *states = ry.interpret(load(open_up(model)))(*args)
    assert y.shape == (0, 1, 2, 6) and not np.any(states)


def test_a_fixed_length_is_an_error_at_the_input_and_costs_no_code(load):
    short, long = (load(layer("GRU", (steps, 1, 4, 6))[0]) for steps in (5, 500))
    assert len(str(short).splitlines()) == len(str(long).splitlines())
    with pytest.raises(ry.Error, match=r"input `x`: Tensor\[5, 1, 4\]"):
        ry.interpret(short)(*layer("GRU", (7, 1, 4, 6))[1])


@cells
def test_a_node_is_a_composite_with_its_weights_in_place(load, op):
    text = str(load(layer(op, direction="bidirectional")[0]))
    assert text.count(f"composite='{op.lower()}'") == 2
    assert "concatenate" not in text


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"activations": ["Sigmoid", "Swish", "Tanh"]}, "activations='Swish'"),
        ({"activations": ["Sigmoid"]}, "3 activations are needed"),
        ({"direction": "sideways"}, "direction='sideways'"),
        ({"clip": -1.0}, "must be positive"),
        ({"linear_before_reset": 1}, "the attribute `linear_before_reset` of LSTM"),
        ({"lengths": [9, 1, 1]}, "greater than the number of steps"),
        ({"lengths": [2]}, "`sequence_lens` of this LSTM must be [3]"),
    ],
)
def test_mistakes(load, change, expected):
    model, args = layer("LSTM", **change)
    with pytest.raises(ry.Error) as caught:
        ry.interpret(load(model))(*args)
    assert expected in str(caught.value) and "the_node" in str(caught.value)
