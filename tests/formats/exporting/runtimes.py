"""Writes a model, and runs the file in its format's own runtime."""

import importlib
from collections import Counter

import numpy as np
import onnx
import onnxruntime

import relayish as ry
from relayish.formats.exporting import Request
from relayish.formats.flatbuffer import names, schema
from relayish.ir.data import fields_of
from tests.formats.exporting import devices

onnxruntime.set_default_logger_severity(4)


def flat(value):
    """The tensors of a value, as a file has them: a list is the stack of its items."""
    if isinstance(value, list | ry.List):
        return [np.stack(column) for column in zip(*map(flat, value), strict=True)] or [None]
    if isinstance(value, dict | ry.Data):
        value = tuple(value.values() if isinstance(value, dict) else fields_of(value))
    if isinstance(value, tuple | ry.Record):
        return [tensor for part in value for tensor in flat(part)]
    return [np.asarray(value.detach() if hasattr(value, "detach") else value)]


def write(model, path, *examples, recurrence="fused"):
    writer = "to_onnx" if path.suffix == ".onnx" else "to_tflite"
    module = model if isinstance(model, ry.Module) else ry.Module(model)
    request = Request(recurrence, examples)
    return importlib.import_module(f"relayish.formats.{writer}").write(module, path, request)


def _onnx_runner(path):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    inputs = onnx.load(path).graph.input
    dtypes = [onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type) for x in inputs]

    def run(*args):
        given = zip(inputs, flat(args), dtypes, strict=True)
        return session.run(None, {x.name: np.asarray(value, dtype) for x, value, dtype in given})

    return run


def _litert_runner(path):
    from ai_edge_litert.interpreter import Interpreter

    def run(*args):
        interpreter = Interpreter(str(path), num_threads=1)
        given = list(zip(interpreter.get_input_details(), flat(args), strict=True))
        for port, value in given:
            if tuple(port["shape"]) != value.shape:
                interpreter.resize_tensor_input(port["index"], value.shape)
        interpreter.allocate_tensors()
        for port, value in given:
            interpreter.set_tensor(port["index"], np.asarray(value, port["dtype"]))
        interpreter.invoke()
        return [_read(interpreter, port) for port in interpreter.get_output_details()]

    return run


def _read(interpreter, port):
    empty = 0 in port["shape"]  # LiteRT's Python side will not read a tensor with no data
    return (
        np.zeros(port["shape"], port["dtype"]) if empty else interpreter.get_tensor(port["index"])
    )


def runner(path):
    return _onnx_runner(path) if path.suffix == ".onnx" else _litert_runner(path)


def assert_gives(results, expected, tolerance=1e-5):
    wanted = flat(expected)
    if any(x is None for x in wanted) and len(wanted) < len(results):
        wanted = [None] * len(results)
    for got, value in zip(flat(tuple(results)), wanted, strict=True):
        if value is None:
            assert len(got) == 0
        else:
            assert (got.shape, got.dtype) == (value.shape, value.dtype)
            np.testing.assert_allclose(got, value, rtol=tolerance, atol=tolerance)


def flatbuffer(path):
    return schema("ModelT").InitFromPackedBuf(path.read_bytes())


def operator_name(model, operator):
    return names("BuiltinOperator")[model.operatorCodes[operator.opcodeIndex].builtinCode]


def operators(path):
    """How many nodes of each kind the file holds, read without the exporter's help."""
    if path.suffix != ".onnx":
        model = flatbuffer(path)
        return Counter(operator_name(model, x) for g in model.subgraphs for x in g.operators or ())
    graphs, found = [onnx.load(path).graph], Counter()
    for graph in graphs:
        found.update(node.op_type for node in graph.node)
        graphs += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    return found


def agree(model, path, *calls, recurrence="fused", tolerance=1e-5):
    """Export for the first call. The file must give the interpreter's results on all of them."""
    report = write(model, path, *calls[0], recurrence=recurrence)
    run, reference = runner(path), ry.interpret(model)
    for args in calls:
        assert_gives(run(*args), reference(*args), tolerance)
    for runtime in devices.installed() if path.suffix == ".tflite" else ():
        on_device(runtime, model, path, calls[0], recurrence, tolerance)
    return report


def on_device(runtime, model, path, args, recurrence="fused", tolerance=1e-5, expected=None):
    """It gives the right values there, unless the report says otherwise. Gives what that says."""
    path = path.with_name("device.circle" if runtime == "onert" else "device.tflite")
    if said := write(model, path, *args, recurrence=recurrence).limits:
        assert runtime in said[0]
        return said
    graph = flatbuffer(path).subgraphs[0]
    dtypes = (names("TensorType")[graph.tensors[i].type].lower() for i in graph.inputs)
    got = devices.run(runtime, path, [*map(np.array, flat(args), dtypes)])
    assert not isinstance(got, str), f"{runtime}: {got}"
    expected = ry.interpret(model)(*args) if expected is None else expected
    got = [x.reshape(wanted.shape) for x, wanted in zip(got, flat(expected), strict=True)]
    assert_gives(got, expected, max(tolerance, 1e-4))
    return said
