"""What the runtimes of small devices run: onert 0.1 for Circle, and tflite-micro for TFLite.

Each table lists the operators that have been seen to give the right values, by the dtype of the
tensors that they work on.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from relayish.formats.exporting.graph import Body, Node, all_nodes
from relayish.ir import dtypes as dt

_EITHER = "CAST CONCATENATION EQUAL IF NOT_EQUAL RESHAPE"
_ORDERED = "GREATER GREATER_EQUAL LESS LESS_EQUAL"
_NETWORKS = (
    "ABS AVERAGE_POOL_2D BATCH_MATMUL CONV_2D COS DEPTHWISE_CONV_2D DIV EXP FLOOR FLOOR_DIV "
    "FLOOR_MOD FULLY_CONNECTED GATHER LOG LOGISTIC LOG_SOFTMAX MAXIMUM MAX_POOL_2D MEAN PAD PADV2 "
    "REDUCE_MAX RELU REVERSE_V2 ROUND SELECT_V2 SIN SOFTMAX SQRT SUM TANH TRANSPOSE NEG"
)
_NUMBERS = f"{_EITHER} {_ORDERED} ADD BROADCAST_TO MINIMUM MUL SPLIT STRIDED_SLICE SUB WHILE"
_LOGIC = "CAST EQUAL IF LOGICAL_AND LOGICAL_NOT LOGICAL_OR NOT_EQUAL REDUCE_ALL RESHAPE"
_RUNS = {
    "onert": {
        dt.FLOAT32: f"{_NUMBERS} {_NETWORKS} ARG_MAX ARG_MIN POW REDUCE_PROD SLICE",
        dt.INT32: f"{_NUMBERS} ARG_MAX ARG_MIN FLOOR_DIV GATHER NEG REDUCE_MAX TRANSPOSE",
        dt.INT64: f"{_EITHER} {_ORDERED} ADD FLOOR_MOD MUL NEG SPLIT STRIDED_SLICE SUB",
        dt.BOOL: f"{_LOGIC} REDUCE_ANY",
    },
    "tflite-micro": {
        dt.FLOAT32: f"{_NUMBERS} {_NETWORKS} CEIL CUMSUM DYNAMIC_UPDATE_SLICE EXPAND_DIMS "
        "MIRROR_PAD REDUCE_MIN SQUEEZE UNIDIRECTIONAL_SEQUENCE_LSTM",
        dt.INT32: f"{_NUMBERS} DYNAMIC_UPDATE_SLICE MAXIMUM PAD REVERSE_V2",
        dt.INT64: f"{_ORDERED} CONCATENATION EQUAL IF MAXIMUM MINIMUM NOT_EQUAL RESHAPE",
        dt.BOOL: f"{_LOGIC} BROADCAST_TO CONCATENATION REVERSE_V2 STRIDED_SLICE",
    },
}
_LSTM_EXTRAS = (9, 10, 11, 16, 17, 20, 21, 22, 23)  # peepholes, a projection and norms
_TANH = 4


def _unrun(node: Node, runtime: str) -> Iterator[str]:
    place = int(node.op in ("SPLIT", "SELECT_V2", "FILL"))
    x = node.inputs[place] or node.outputs[0]
    dtypes = {x.dtype, *(w.dtype for w in node.inputs if w and w.dtype in dt.NARROW)}
    if runtime == "tflite-micro" and node.op in ("CAST", "GATHER"):
        dtypes |= {y.dtype for y in (*node.inputs, *node.outputs) if y and y.dtype == dt.INT64}
    for dtype in sorted(dtypes):
        if node.op not in _RUNS[runtime].get(dtype, "").split():  # type: ignore[call-overload]
            yield node.op if dtype == dt.FLOAT32 else f"{node.op} of {dtype}"
    if node.op == "UNIDIRECTIONAL_SEQUENCE_LSTM":
        is_plain = node.inputs[1] and not any(node.inputs[at] for at in _LSTM_EXTRAS)
        if not is_plain or node.attrs["fusedActivationFunction"] != _TANH:
            yield f"{node.op} with these options"


def limits(main: Body, extension: str) -> Sequence[str]:
    runtime = "onert" if extension == ".circle" else "tflite-micro"
    found = dict.fromkeys(what for node in all_nodes(main) for what in _unrun(node, runtime))
    if runtime == "onert" and any(not x.rank for x in (*main.inputs, *main.outputs)):
        found["an input or an output of rank 0"] = None
    is_fused = any(what.endswith(("GRU", "LSTM", "RNN")) for what in found)
    advice = '; recurrence="loop" writes a recurrent layer without its operator' * is_fused
    return [f"{runtime} does not run {', '.join(found)}{advice}"] if found else []
