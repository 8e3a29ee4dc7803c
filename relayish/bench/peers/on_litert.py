"""LiteRT, with its default delegate, XNNPACK. It runs only `.tflite` files."""

from __future__ import annotations

from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from . import Job


def version() -> str:
    return metadata.version("ai-edge-litert")


def export(job: Job) -> Job:
    """Adds the tensors of the first signature, in the file's order, which LiteRT does not keep."""
    from ai_edge_litert.schema_py_generated import Model, TensorType

    model = Model.GetRootAs(Path(job["path"]).read_bytes())
    signature = model.SignatureDefs(0) if model.SignatureDefsLength() else None
    graph = model.Subgraphs(signature.SubgraphIndex() if signature else 0)
    if signature is None:
        inputs = [graph.Inputs(i) for i in range(graph.InputsLength())]
        outputs = [graph.Outputs(i) for i in range(graph.OutputsLength())]
    elif signature.SubgraphIndex():
        raise NotImplementedError("the first signature is not that of the first subgraph")
    else:
        inputs = [signature.Inputs(i).TensorIndex() for i in range(signature.InputsLength())]
        outputs = [signature.Outputs(i).TensorIndex() for i in range(signature.OutputsLength())]
    variables = any(graph.Tensors(i).IsVariable() for i in range(graph.TensorsLength()))
    made = (
        graph.Tensors(graph.Operators(i).Outputs(0))
        for i in range(graph.OperatorsLength())
        if graph.Operators(i).OutputsLength()
    )
    integer = any(x.Type() in (TensorType.INT8, TensorType.UINT8, TensorType.INT16) for x in made)
    return {**job, "inputs": inputs, "outputs": outputs, "variables": variables, "integer": integer}


def load(job: Job, threads: int, cache: str | None) -> tuple[Callable[..., Any], list[Any]]:
    if "inputs" not in job:
        raise NotImplementedError("it runs only .tflite files")
    call: Any = _caller(job, num_threads=threads)
    if job["integer"]:
        # XNNPACK rounds in its own way, which can end many steps from the reference kernels.
        kernels = OpResolverType.BUILTIN_REF
        call.checked = lambda *args: _caller(job, experimental_op_resolver_type=kernels)(*args)
    return call, job["examples"]


def _caller(job: Job, **options: Any) -> Callable[..., Any]:
    interpreter = Interpreter(job["path"], **options)
    inputs, outputs, variables = job["inputs"], job["outputs"], job["variables"]
    shapes = {found["index"]: tuple(found["shape"]) for found in interpreter.get_input_details()}
    for index, example in zip(inputs, job["examples"][0], strict=True):
        if example.shape != shapes[index]:
            interpreter.resize_tensor_input(index, example.shape)
    interpreter.allocate_tensors()

    def call(*args: Any) -> tuple[np.ndarray, ...]:
        # A fused LSTM would otherwise start from the state of the call before.
        if variables:
            interpreter.reset_all_variables()
        for index, value in zip(inputs, args, strict=False):
            interpreter.set_tensor(index, value)
        interpreter.invoke()
        return tuple([interpreter.get_tensor(index) for index in outputs])

    return call
