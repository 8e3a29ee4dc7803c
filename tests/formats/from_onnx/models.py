"""Small ONNX models, and onnxruntime as their reference."""

import os

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

THOROUGH = bool(os.environ.get("RELAYISH_THOROUGH"))


def parse(graph, opset=18, **weights):
    """A model from a graph in ONNX's text form."""
    header = f'<ir_version: 9, opset_import: ["": {opset}, "own": 1]>'
    model = onnx.parser.parse_model(f"{header} main {graph}")
    for name, value in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def one_node(op, inputs, weights=None, outputs=1, opset=18, open_sizes=False, **attributes):
    """`inputs` are arrays by name, and `weights` follow them. None leaves an input out."""

    def declared(name, x):
        shape = [f"{name}{i}" for i in range(x.ndim)] if open_sizes and name == "x" else x.shape
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)

    weights = weights or {}
    names = ["" if value is None else name for name, value in (inputs | weights).items()]
    results = [f"y{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, "the_node", **attributes)],
        "main",
        [declared(name, np.asarray(x)) for name, x in inputs.items() if x is not None],
        [onnx.ValueInfoProto(name=name) for name in results],
        [
            numpy_helper.from_array(np.asarray(x), name)
            for name, x in weights.items()
            if x is not None
        ],
    )
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", opset)])


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def by_onnxruntime(model, args):
    peer = session(model)
    feed = {given.name: arg for given, arg in zip(peer.get_inputs(), args, strict=True)}
    return tuple(peer.run(None, feed))
