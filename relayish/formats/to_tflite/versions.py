"""The version that TensorFlow gives an operator: the oldest that has the features in use."""

from __future__ import annotations

from relayish.formats.exporting.graph import Node
from relayish.ir import dtypes as dt

_NARROW = {
    "CAST": 3, "CONV_2D": 5, "DEQUANTIZE": 5, "FULLY_CONNECTED": 12, "GATHER": 2,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": 3, "UNIDIRECTIONAL_SEQUENCE_RNN": 3,
}  # fmt: skip
_BY_DTYPE: dict[str, dict[str, int]] = {
    dt.INT64: {"ADD": 4, "MUL": 5, "RANGE": 2, "SUB": 4},
    dt.INT32: {"SPLIT": 3},
    dt.FLOAT32: {"FLOOR_DIV": 2},
    dt.BOOL: {
        "ARG_MAX": 3, "ARG_MIN": 3, "FILL": 2, "GATHER": 3, "PAD": 5, "PADV2": 5, "REVERSE_V2": 2,
        "STRIDED_SLICE": 3, "TRANSPOSE": 3,
    },
}  # fmt: skip
_PAST_FOUR_AXES = {"PAD": 4, "PADV2": 4, "SLICE": 5, "STRIDED_SLICE": 4, "TRANSPOSE": 4}
_BROADCASTING_PAST_FOUR = {"DIV": 2, "MAXIMUM": 3, "MINIMUM": 3, "SUB": 3}


def version(node: Node) -> int:
    op, given = node.op, [x for x in node.inputs if x]
    if not given:
        return 1
    x, rank = given[op in ("SPLIT", "FILL")], max(one.rank for one in given)
    found = [1, _BY_DTYPE.get(x.dtype, {}).get(op, 1)]
    if any(one.dtype in dt.NARROW for one in given):
        found.append(_NARROW.get(op, 1))
    if rank > 4:
        found.append(6 if op == "TRANSPOSE" and rank > 5 else _PAST_FOUR_AXES.get(op, 1))
        found += [_BROADCASTING_PAST_FOUR.get(op, 1)] * (len({one.shape for one in given}) > 1)
    match op:
        case "CONV_2D" if x.shape[3] != given[1].shape[3]:
            found.append(6)
        case "DEPTHWISE_CONV_2D" if (
            node.attrs["dilationHFactor"] * node.attrs["dilationWFactor"] > 1
        ):
            found.append(2)
        case "FULLY_CONNECTED" if node.attrs["keepNumDims"]:
            found.append(5)
        case "BROADCAST_TO":
            found.append(2)
    return max(found)
