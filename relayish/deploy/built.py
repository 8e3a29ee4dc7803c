"""From a model and the types of its inputs to one object file, and what its callers must know."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from relayish.backend.lowered import Lowered
from relayish.backend.standalone import objects
from relayish.backend.standalone.entry import Call
from relayish.backend.target import Target
from relayish.boundary import flat, ports
from relayish.boundary.pairs import paired
from relayish.diagnostics import error
from relayish.driver.callables import Runnable, binding_of
from relayish.driver.compiled import Compiled, unloaded_version
from relayish.driver.model import is_type
from relayish.ir import collector, walk
from relayish.ir import types as ty
from relayish.ir.module import Module
from relayish.ir.state import KEY, Leaf, leaves_of
from relayish.passes import pipeline
from relayish.runtime import abi


@dataclass(frozen=True)
class Built:
    name: str
    target: Target
    object_file: bytearray
    params: Sequence[tuple[str, ty.Type]]
    result: ty.Type
    output_names: Sequence[str]
    """Those that an imported file declares."""
    state: Sequence[Leaf] = ()
    """The tensors of the model's `initial_state`."""
    state_name: str = ""

    @property
    def symbols(self) -> list[str]:
        return objects.symbols(self.name)

    @property
    def inputs(self) -> list[flat.Port]:
        return [port for name, type_ in self.params for port in flat.ports(name, type_)]

    @property
    def outputs(self) -> list[flat.Port]:
        found = list(flat.ports("output", self.result, of_result=True))
        names = [*self.output_names]
        if self.state_name and names:
            names[-1:] = (port.name for port in self.inputs[len(self.inputs) - len(self.state) :])
        if len(found) != len(names):
            return found
        return [port._replace(name=name) for port, name in zip(found, names, strict=True)]

    @property
    def data_types(self) -> list[ty.DataType]:
        return flat.data_types([*(type_ for _, type_ in self.params), self.result])


@collector.paused()
def built(
    m: Any, args: Sequence[Any], name: str, target: Target, report: Callable[[str], None]
) -> Built:
    if abi.DEBUG:
        raise error("bad-argument", "a model cannot be built while RELAYISH_DEBUG is set")
    if isinstance(m, Runnable):
        m = Module(binding_of(m).definition, binding_of(m).params)
    version = unloaded_version(Compiled(m, None, 1), args)
    core, model = version.core(), version.model
    main, signature, guard = model.program.main, core.interface.signature, core.interface.guard
    types = [*map(paired, ports.outer_inputs(model.program, model.names, signature.params))]
    if any(isinstance(part, ty.FuncType) for type_ in types for part in ty.parts(type_)):
        raise error("bad-argument", "a built model cannot take a function", main.span)
    params = [(n, t, p.span) for n, t, p in zip(model.names, types, main.params, strict=True)]
    names: Any = guard.symbols.get
    equations = [
        (left.substitute(names), right.substitute(names)) for left, right in guard.equations
    ]
    # Examples say that calls of their sizes are to come, even where other sizes would serve.
    by_example = (
        [not is_type(arg) for arg in args] if len(args) == len(types) else [False] * len(types)
    )
    fixed = all(
        example or all(size.value is not None for size in ty.dims_in(type_))
        for example, type_ in zip(by_example, types, strict=True)
    )
    spare = objects.spare_bytes(walk.reachable(core.program)) * (
        fixed and target.pointer_bytes == 8
    )
    program = pipeline.advance(core.program, "optimised", core.notes)
    lowered = Lowered(program, core.interface, "", target, 1)
    call = Call(params, equations, result := paired(signature.result), main.span)
    file = objects.object_file(lowered, name, call, spare, report)
    named = [(own, type_) for own, type_, _ in params]
    outputs, state = main.attrs.get("outputs", ()), main.attrs.get(KEY, ("",))[0]
    return Built(name, target, file, named, result, outputs, leaves_of(main), state)
