"""Writes ONNX graphs by calls: `g.Relu(g.Gemm(x, w, b, transB=1))`. Arrays become constants."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

FLOAT, INT, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
INT32 = TensorProto.INT32
_OPSET, _IR_VERSION = 17, 8


class Graph:
    def __init__(self, names: Iterator[int] | None = None) -> None:
        self._names = names or itertools.count()
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._inputs: list[Any] = []

    def _name(self) -> str:
        return f"v{next(self._names)}"

    def input(self, kind: int, shape: Sequence[int | None] | None) -> str:
        self._inputs.append(helper.make_tensor_value_info(self._name(), kind, shape))
        return str(self._inputs[-1].name)

    def _operand(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self._constants.append(numpy_helper.from_array(array, self._name()))
        return str(self._constants[-1].name)

    def __getattr__(self, operator: str) -> Callable[..., Any]:
        """`outputs` is a count, or for each output whether it is wanted."""

        def add(*operands: Any, outputs: int | Sequence[bool] = 1, **attributes: Any) -> Any:
            wanted = [True] * outputs if isinstance(outputs, int) else outputs
            names = [self._name() if keep else "" for keep in wanted]
            inputs = [self._operand(operand) for operand in operands]
            self._nodes.append(helper.make_node(operator, inputs, names, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def loop(
        self,
        count: Any,
        state: Sequence[tuple[Any, int, Sequence[int | None]]],
        body: Callable[..., tuple[Sequence[str], Sequence[tuple[str, int]]]],
        stops: bool = False,
    ) -> list[str]:
        """Each of `state` is a first value, its element type and its shape.

        `body(g, step, *state)` gives the next state, and values to stack, each with its element
        type. If the loop `stops` early, whether to go on comes before the next state.
        """
        inner = Graph(self._names)
        step, going = inner.input(INT, []), inner.input(BOOL, [])
        after, stacked = body(inner, step, *[inner.input(kind, shape) for _, kind, shape in state])
        types = [(BOOL, []), *((kind, shape) for _, kind, shape in state)]
        carried = zip(after if stops else [going, *after], types, strict=True)
        results = [(name, *type_) for name, type_ in carried]
        graph = inner._finish([*results, *((name, kind, None) for name, kind in stacked)])
        first = [value for value, _, _ in state]
        wanted = [True] * (len(state) + len(stacked))
        return list(self.Loop(count, True, *first, body=graph, outputs=wanted))

    def _finish(self, results: Sequence[tuple[str, int, Any]]) -> Any:
        outputs: list[Any] = []
        for name, kind, shape in results:
            # One value may be two results, or an input, and ONNX wants a name for each.
            taken = any(value.name == name for value in (*self._inputs, *outputs))
            name = self.Identity(name) if taken else name
            outputs.append(helper.make_tensor_value_info(name, kind, shape))
        return helper.make_graph(self._nodes, self._name(), self._inputs, outputs, self._constants)

    def serialise(self, results: Sequence[tuple[str, int]]) -> bytes:
        model = helper.make_model(
            self._finish([(name, kind, None) for name, kind in results]),
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
        )
        return bytes(model.SerializeToString())
