"""What `ry.interpret` gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from relayish.boundary import ports
from relayish.boundary.convert import convert
from relayish.driver import checked
from relayish.driver.binding import Binding
from relayish.driver.callables import Runnable, Runner
from relayish.driver.model import Model
from relayish.interp.machine import Machine, Observer
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.builder import Function
from relayish.ir.graph import Node
from relayish.ir.linker import Definition
from relayish.ir.weights import dequantized


class Interpreted(Runnable):
    """Runs on the reference interpreter, with every size concrete that can be."""

    def __init__(
        self, function: Any, params: Mapping[str, Any] | None, lenient: bool = False
    ) -> None:
        super().__init__(Binding(function, params, lenient))

    def _prepare(self, model: Model, inputs: Sequence[Any]) -> tuple[Model, Runner]:
        return runner_for(model, inputs, self._observer)

    def _observer(self) -> Observer | None:
        return None


def runner_for(
    model: Model, inputs: Sequence[Any], observer: Callable[[], Observer | None] = lambda: None
) -> tuple[Model, Runner]:
    found = checked.check(model, inputs, checked.TO_INTERPRET)
    program = dequantized(found.core(to_run=True))
    return found.model, lambda given: run_on(Machine(program, observer()), model, given)


def run_on(
    machine: Machine, model: Model, inputs: Sequence[Any], names: Sequence[str] | None = None
) -> Any:
    """`names` are the program's parameters, if some of the model's have been written into it."""
    main = machine.program.main
    given = {**model.weights, **dict(zip(model.inputs, inputs, strict=True))}
    names, inner = model.names if names is None else names, [*map(ir.type_of, main.params)]
    args = []
    for name, type_, outer in zip(
        names, inner, ports.outer_inputs(model.program, names, inner), strict=True
    ):
        value = model.convert(name, given[name], outer)
        args.append(value if outer is type_ else convert(value, type_))
    result = ports.outer_result(model.program, main.result or ty.UNIT)
    return convert(machine.run(args), result, copy=True)


def call(definition: Definition, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return Interpreted(definition, None, lenient=True)(*args, **kwargs)


def evaluate(node: Node) -> Any:
    return Interpreted(Function([], node), None)()
