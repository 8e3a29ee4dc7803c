"""Walks a subgraph, and hands each operator to its rule as a `Node`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from relayish import ops
from relayish.diagnostics import Error
from relayish.formats import flatbuffer
from relayish.formats.from_tflite.reading import File, Graph, Operator, Tensor
from relayish.formats.importing import Builder, Traced
from relayish.formats.importing.state import State
from relayish.ir import dtypes as dt
from relayish.ir import nodes as ir
from relayish.nn.activations import resolve

Rule = Callable[["Node"], Any]
ACTIVATIONS = {
    "NONE": "linear", "RELU": "relu", "RELU6": "relu6", "TANH": "tanh",
    "RELU_N1_TO_1": ("clip", -1.0, 1.0),
}  # fmt: skip


def activation_name(options: Any) -> str:
    code = getattr(options, "fusedActivationFunction", 0)
    return flatbuffer.names("ActivationFunctionType").get(code, str(code))


@dataclass(frozen=True)
class Handle:
    """What a tensor of the type `resource` holds: the name of a variable."""

    container: bytes | None
    name: bytes | None


class Importer:
    """Besides the builder, it holds what one rule leaves for another."""

    def __init__(self, file: File, rule: Rule, coded: set[Tensor], state: State) -> None:
        self.builder, self.rule, self.state = Builder(file.path), rule, state
        self.coded = coded
        """The quantized activations. `integers` says how they are held."""
        self.variables: dict[Handle, Traced] = {}
        self.first: dict[Handle, Traced] = {}
        """What the variables hold when the first call begins."""
        self.initialised: set[Graph] = set()
        self.counters: set[ir.Atom] = set()
        """The integers that are known never to be negative."""
        self.wide: dict[ir.Atom, Traced] = {}
        """For a loop's counter, the int64 that it was cast from."""
        self.successors: dict[ir.Atom, ir.Atom] = {}
        """For the result of `t + 1`, `t`."""
        self.slices: dict[ir.Atom, tuple[Traced, list[Any], list[Any]]] = {}
        """For the result of a SLICE, its operand, starts and sizes."""
        self._constants: dict[Tensor, Traced] = {}

    def call(self, graph: Graph, args: Sequence[Any]) -> list[Any]:
        if len(args) != len(graph.inputs):
            message = f"a subgraph that takes {len(graph.inputs)} values is given {len(args)}"
            raise self.builder.error("bad-file", message)
        return self.run(graph, dict(zip(graph.inputs, args, strict=True)), graph.outputs)

    def run(self, graph: Graph, values: dict[Tensor, Any], outputs: Sequence[Tensor]) -> list[Any]:
        builder = self.builder
        for operator in graph.operators:
            names = ", ".join(f"`{tensor.name}`" for tensor in operator.outputs)
            with builder.at(f"{operator.place}: {operator.kind}" + f" gives {names}" * bool(names)):
                node = Node(self, operator, values)
                results = self.rule(node)
                results = results if isinstance(results, list | tuple) else [results]
                if len(results) != len(operator.outputs):
                    raise node.invalid(f"gives {len(results)} values, not {len(operator.outputs)}")
                for tensor, result in zip(operator.outputs, results, strict=True):
                    values[tensor] = result if isinstance(result, Handle) else builder.value(result)
        return [self.read(tensor, values) for tensor in outputs]

    def read(self, tensor: Tensor, values: Mapping[Tensor, Any]) -> Any:
        if tensor in values:
            return values[tensor]
        if tensor.stored is not None:
            if tensor not in self._constants:
                self._constants[tensor] = self.builder.constant(tensor.contents(), tensor.name)
            return self._constants[tensor]
        if tensor.variable:
            return self.builder.value(
                ops.zeros(tensor.shape, dt.FLOAT32 if tensor.is_quantized else tensor.dtype)
            )
        message = f"`{tensor.name}` is read, but has no contents and nothing has written it"
        raise self.builder.error("bad-file", message)

    def first_value(self, tensor: Tensor) -> np.ndarray:
        """Of a variable tensor, as it is held."""
        first = self.read(tensor, {}).constant
        dtype = dt.FLOAT32 if tensor.is_quantized else tensor.dtype
        return np.zeros(tensor.shape, dtype) if first is None else np.asarray(first, dtype)

    def is_natural(self, item: Any) -> bool:
        """Whether a number or an integer tensor is known never to be negative."""
        if not isinstance(item, Traced):
            return bool(item >= 0)
        if item.constant is not None:
            return bool(np.all(item.constant >= 0))
        return item.atom in self.counters or (not item.rank and self.builder.dim(item).nonnegative)


@dataclass
class Node:
    """One operator, with the values of its subgraph so far. `node[i]` is an operand."""

    importer: Importer
    operator: Operator
    values: dict[Tensor, Any]

    @property
    def builder(self) -> Builder:
        return self.importer.builder

    @property
    def dtype(self) -> str:
        """That of the first result, as declared."""
        return self.operator.outputs[0].dtype

    def tensor(self, position: int) -> Tensor | None:
        inputs = self.operator.inputs
        return inputs[position] if position < len(inputs) else None

    def get(self, position: int) -> Any:
        """An operand that may be left out."""
        tensor = self.tensor(position)
        return tensor and self.importer.read(tensor, self.values)

    def __getitem__(self, position: int) -> Any:
        if self.tensor(position) is None:
            raise self.invalid(f"lacks its operand {position}")
        return self.get(position)

    def operands(self) -> list[Any]:
        return [self[position] for position in range(len(self.operator.inputs))]

    def ints(self, position: int, what: str) -> list[int]:
        return self.builder.ints(self[position], f"the {what} of {self.operator.kind}")

    def items(self, position: int) -> list[Any]:
        return self.builder.items(self[position])

    def axis(self, number: int, rank: int) -> int:
        if not -rank <= number < rank:
            raise self.invalid(f"names axis {number} of a tensor of rank {rank}")
        return number % rank

    def option(self, name: str, default: Any = 0) -> Any:
        """LiteRT reads an operator with no options as having zeros."""
        return getattr(self.operator.options, name, default)

    @property
    def activation(self) -> Any:
        return ACTIVATIONS[activation_name(self.operator.options)]

    def activated(self, x: Any) -> Any:
        return resolve(self.activation)(x)

    def factor(self, x: Any) -> Any:
        """The operand of a product that is not its weight, just as the product reads it."""
        return x

    def invalid(self, fault: str) -> Error:
        return self.builder.error("bad-file", f"this {self.operator.kind} {fault}")
