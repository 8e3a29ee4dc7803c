"""Independent recurrent layers: torch's, and onnxruntime's for what torch lacks."""

import os

import numpy as np
import torch
from onnx import TensorProto, helper
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

GATES = {"lstm": 4, "gru": 3, "rnn": 1}
ONNX_ORDER = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2], "rnn": [0]}


def seeded(kind, *args, **options):
    """A torch layer in which no weight is left at a constant such as 0 or 1."""
    layer, generator = kind(*args, **options).eval(), torch.Generator().manual_seed(0)
    for weight in layer.requires_grad_(False).parameters():
        weight.uniform_(-0.7, 0.7, generator=generator)
    return layer


def to_torch(value):
    if isinstance(value, tuple):
        return tuple(map(to_torch, value))
    return None if value is None else torch.from_numpy(np.array(value))


def run_torch(layer, xs, state=None, lengths=None):
    if lengths is None:
        return layer(to_torch(xs), to_torch(state))
    first = layer.batch_first
    packed = pack_padded_sequence(to_torch(xs), lengths, first, enforce_sorted=False)
    ys, state = layer(packed, to_torch(state))
    return pad_packed_sequence(ys, first, total_length=xs.shape[first])[0], state


def cell_weights(normal, kind, inputs, hidden):
    rows = GATES[kind] * hidden
    return {
        "weight_ih": normal(rows, inputs) / 2,
        "weight_hh": normal(rows, hidden) / 2,
        "bias_ih": normal(rows) / 2,
        "bias_hh": normal(rows) / 2,
    }


def run_onnx(kind, xs, w, state, lengths=None, **attributes):
    """One direction of ONNX's operator, taking and giving what `nn.lstm` and its like do."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    def reordered(name, order=ONNX_ORDER[kind]):
        parts = np.split(w[name], len(order))
        return np.concatenate([parts[i] for i in order])[None]

    states = state if kind == "lstm" else (state,)
    feeds = {
        "X": xs,
        "W": reordered("weight_ih"),
        "R": reordered("weight_hh"),
        "B": np.concatenate([reordered("bias_ih"), reordered("bias_hh")], 1),
        "lengths": np.array(lengths or [len(xs)] * xs.shape[1], np.int32),
        **{f"state{i}": part[None] for i, part in enumerate(states)},
        **({"P": reordered("peephole", [0, 2, 1])} if "peephole" in w else {}),
    }
    results = ["Y", "h", "c"][: 1 + len(states)]
    hidden = w["weight_hh"].shape[1]
    graph = helper.make_graph(
        [helper.make_node(kind.upper(), feeds, results, hidden_size=hidden, **attributes)],
        kind,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in results],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    ys, *finals = session.run(None, feeds)
    return ys[:, 0], tuple(final[0] for final in finals)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))
