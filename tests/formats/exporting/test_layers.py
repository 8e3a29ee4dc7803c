"""Recurrent layers with each of their options, fused where the format can, and a loop where not."""

import numpy as np
import pytest

import relayish as ry
from relayish.nn import composites
from tests.formats.exporting.runtimes import agree, operators
from tests.ops.expansions import traced

GATES = {"lstm": 4, "gru": 3, "rnn": 1}
SEQUENCE = {"lstm": "UNIDIRECTIONAL_SEQUENCE_LSTM", "rnn": "UNIDIRECTIONAL_SEQUENCE_RNN"}
# A layer, what is special about it, and whether ONNX and TFLite have an operator for that.
CASES = [
    ("lstm", {}, "onnx tflite"),
    ("lstm", {"time_major": False, "reverse": True}, "onnx tflite"),
    ("lstm", {"return_sequences": False, "reverse": True}, "onnx tflite"),
    ("lstm", {"b_ih": None, "b_hh": None}, "onnx tflite"),
    ("lstm", {"unbatched": True}, "onnx tflite"),
    ("lstm", {"h": True, "c": True}, "onnx"),
    ("lstm", {"states": True}, "onnx"),
    ("lstm", {"peephole": True}, "onnx tflite"),
    ("lstm", {"w_hr": True, "b_hr": True, "projection_clip": 0.3}, "tflite"),
    ("lstm", {"gain": True}, "tflite"),
    ("lstm", {"cell_clip": 0.2}, "tflite"),
    ("lstm", {"clip": 0.4}, "onnx"),
    ("lstm", {"coupled": "f=1-i"}, "onnx"),
    ("lstm", {"coupled": "i=1-f", "peephole": True}, "tflite"),
    ("lstm", {"activation": "relu"}, "onnx tflite"),
    ("lstm", {"activation": "linear"}, "onnx"),
    ("lstm", {"activation": "gelu"}, ""),
    ("lstm", {"recurrent_activation": "hard_sigmoid", "output_activation": "leaky_relu"}, "onnx"),
    ("lstm", {"lengths": True, "h": True, "c": True, "states": True, "reverse": True}, "onnx"),
    ("lstm", {"lengths": True, "fill": "repeat"}, ""),
    ("lstm", {"mask": True}, ""),
    ("gru", {"h": True}, "onnx"),
    ("gru", {"reset_after": False, "time_major": False}, "onnx"),
    ("gru", {"clip": 0.4, "lengths": True, "b_hh": None}, "onnx"),
    ("gru", {"activation": ("scaled_tanh", 1.5, 0.5), "recurrent_activation": "softsign"}, "onnx"),
    ("rnn", {"reverse": True}, "onnx tflite"),
    ("rnn", {"activation": "relu", "time_major": False}, "onnx tflite"),
    ("rnn", {"activation": "linear"}, "onnx tflite"),
    ("rnn", {"activation": ("elu", 0.5), "clip": 0.7, "h": True}, "onnx"),
]


def layer(kind, special, normal, steps=5, batch=3, width=4, hidden=6):
    """A model of one layer, and its inputs. A tensor that `special` asks for is made here."""
    options, rows = dict(special), GATES[kind] * hidden
    out = hidden - 1 if "w_hr" in options else hidden
    lead = (steps, batch) if options.get("time_major", True) else (batch, steps)
    states, lead = options.pop("states", False), lead[: 1 if options.pop("unbatched", 0) else 2]
    shapes = {"w_ih": (rows, width), "w_hh": (rows, out), "b_ih": (rows,), "b_hh": (rows,)}
    options = dict.fromkeys(shapes, True) | options
    shapes |= {"peephole": (3 * hidden,), "gain": (rows,), "w_hr": (out, hidden), "b_hr": (out,)}
    options |= {name: normal(*shape) / 2 for name, shape in shapes.items() if options.get(name)}
    inputs = {"h": normal(batch, out), "c": normal(batch, hidden), "mask": normal(*lead) > 0}
    inputs["lengths"] = np.int64([steps, 0, 2, 1, 3][:batch])
    inputs = {name: x for name, x in inputs.items() if options.pop(name, False)}

    def build(xs, *given):
        result = getattr(composites, kind)(xs, **dict(zip(inputs, given, strict=True)), **options)
        return result if states or kind != "lstm" else (result[0], result[1][0])

    return traced(build, 1 + len(inputs)), (normal(*lead, width), *inputs.values())


@pytest.mark.parametrize("kind, special, fused", CASES, ids=str)
def test_each_option(path, normal, kind, special, fused):
    model, args = layer(kind, special, normal)
    (outcome,) = agree(model, path, args).outcomes
    own, loop = (kind.upper(), "Loop") if path.suffix == ".onnx" else (SEQUENCE.get(kind), "WHILE")
    written = own if path.suffix[1:] in fused else loop
    assert {op: n for op, n in operators(path).items() if op in (own, loop)} == {written: 1}
    assert (outcome.written, bool(outcome.why)) == (written, written == loop)


@pytest.mark.parametrize("recurrence", ["fused", "loop", "unrolled"])
@pytest.mark.parametrize("kind", GATES)
def test_sizes_that_hide_a_swap(path, normal, kind, recurrence):
    model, args = layer(kind, {"time_major": False}, normal, steps=3, batch=3, width=4, hidden=4)
    agree(model, path, args, recurrence=recurrence)


@pytest.mark.parametrize("recurrence", ["fused", "loop"])
def test_one_file_takes_every_length(path, normal, recurrence):
    model, args = layer("lstm", {"reverse": True}, normal)
    agree(model, path, args, *((normal(n, 3, 4),) for n in (1, 7, 300)), recurrence=recurrence)


def test_a_layer_in_a_loop_starts_afresh_each_time(path, normal):
    inner, _ = layer("lstm", {}, normal, width=6)

    @ry.function
    def again(xs, times):
        for _ in range(times):
            xs = inner(xs)[0]
        return xs

    agree(again, path, (normal(5, 3, 6), np.int64(3)))
