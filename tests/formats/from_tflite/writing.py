"""Writes small files operator by operator, without the exporter, and runs them in LiteRT."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import relayish as ry
from relayish.formats.flatbuffer import packed, schema
from tests.compare import assert_same

RELU, RELU_N1_TO_1, RELU6, TANH, SIGN_BIT = range(1, 6)


def table(name, /, **fields):
    made = schema(name + "T")()
    assert fields.keys() <= vars(made).keys()
    vars(made).update(fields)
    return made


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(0, 0.6, shape).astype(np.float32)


class Ref(int):
    """A tensor's index, as opposed to a constant integer."""


class Graph:
    """`Graph()` starts a file, and `Graph(other)` adds a subgraph to it."""

    def __init__(self, other=None):
        empty = {"subgraphs": [], "operatorCodes": [], "buffers": [table("Buffer")]}
        self.model = other.model if other else table("Model", version=3, **empty)
        self.table = table("SubGraph", tensors=[], inputs=[], outputs=[], operators=[])
        self.index = len(self.model.subgraphs)
        self.model.subgraphs.append(self.table)

    def tensor(self, shape=(), dtype="float32", data=None, **fields):
        """A size of None is open."""
        if data is not None:
            fields["buffer"] = len(self.model.buffers)
            self.model.buffers.append(table("Buffer", data=np.frombuffer(data.tobytes(), np.uint8)))
        if None in shape:
            fields["shapeSignature"] = [-1 if size is None else size for size in shape]
        code = getattr(schema("TensorType"), str(dtype).upper())
        sizes = [1 if size is None else size for size in shape]
        fields.setdefault("name", f"t{len(self.table.tensors)}")
        self.table.tensors.append(table("Tensor", shape=sizes, type=code, **fields))
        return Ref(len(self.table.tensors) - 1)

    def input(self, shape=(), dtype="float32", **fields):
        self.table.inputs.append(self.tensor(shape, dtype, **fields))
        return self.table.inputs[-1]

    def variable(self, *shape):
        return self.tensor(shape, isVariable=True)

    def operand(self, value):
        """Python's numbers are int32 and float32."""
        if value is None or isinstance(value, Ref):
            return -1 if value is None else value
        array = np.asarray(value)
        if not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32 if array.dtype.kind == "f" else np.int32)
        return self.tensor(array.shape, array.dtype, array)

    def op(self, kind, *operands, options=None, gives="float32", **fields):
        """`gives` is a dtype or a tensor, or a list of them. `fields` are those of `options`."""
        custom = None if kind.isupper() else kind
        code = getattr(schema("BuiltinOperator"), "CUSTOM" if custom else kind)
        codes = {"builtinCode": code, "deprecatedBuiltinCode": min(code, 127), "customCode": custom}
        version = 2 if kind == "BROADCAST_TO" else 1
        self.model.operatorCodes.append(table("OperatorCode", version=version, **codes))
        wanted = gives if isinstance(gives, list) else [gives]
        outputs = [t if isinstance(t, Ref) else self.tensor((), t) for t in wanted]
        operator = table("Operator", inputs=list(map(self.operand, operands)), outputs=outputs)
        operator.opcodeIndex = len(self.model.operatorCodes) - 1
        if options:
            operator.builtinOptions = table(options + "Options", **fields)
            operator.builtinOptionsType = getattr(schema("BuiltinOptions"), options + "Options")
        self.table.operators.append(operator)
        return outputs if isinstance(gives, list) else outputs[0]

    def returns(self, *outputs):
        self.table.outputs = list(outputs)
        return self

    def save(self, folder, extension=".tflite"):
        path = folder / f"model{extension}"
        path.write_bytes(packed(self.model, extension))
        return path


def litert(path, *args, kernels="BUILTIN_WITHOUT_DEFAULT_DELEGATES"):
    """One call on a fresh interpreter, with inputs and outputs in the subgraph's order."""
    kind = OpResolverType[kernels]
    interpreter = Interpreter(model_content=path.read_bytes(), experimental_op_resolver_type=kind)
    inputs = [found["index"] for found in interpreter.get_input_details()]
    for index, arg in zip(inputs, args, strict=True):
        interpreter.resize_tensor_input(index, np.shape(arg))
    interpreter.allocate_tensors()
    for index, arg in zip(inputs, args, strict=True):
        interpreter.set_tensor(index, arg)
    interpreter.invoke()
    results = [interpreter.get_tensor(found["index"]) for found in interpreter.get_output_details()]
    return results[0] if len(results) == 1 else tuple(results)


def agrees(path, *args, run=ry.interpret):
    module = ry.load(path)
    assert_same(run(module)(*args), litert(path, *args))
    return module
