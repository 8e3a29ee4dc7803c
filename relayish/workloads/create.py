"""Makes a workload of any function: seeded values for the types that its parameters have."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from relayish.diagnostics import Error, Label, error, suggest
from relayish.driver.model import is_option, is_type
from relayish.ir import types as ty
from relayish.ir.data import Record, make
from relayish.ir.dims import Dim
from relayish.ir.lists import element_of
from relayish.ir.module import Module, definition_of, program_in
from relayish.typeinfer.solver import default_dtype
from relayish.workloads.shapes import parameter_types
from relayish.workloads.workload import Seeded, Workload, checked, whole_number

_STEPS = 16
_DEPTH = 4
_POSITIVE = ("gamma", "scale", "var", "variance")


def create_workload(
    f: Any, /, *examples: Any, inputs: Iterable[str] | None = None, seed: int = 0, **given: Any
) -> Workload:
    """A workload of a DSL function or a Module, with seeded values of the inferred shapes.

    `examples`, and keywords that name parameters, are values or annotations such as
    `Tensor[16, 256]`. Those parameters are the inputs, or the first is if there are none, unless
    `inputs` names them. The rest are weights. Any other keyword sets a named size, and `steps` the
    length of lists.
    """
    definition = definition_of(f)
    parameters = definition.parameters
    sizes = {key: given.pop(key) for key in list(given) if key not in parameters.names}
    given = parameters.bind(examples, given, partial=True)
    module, given = with_options(definition, given)
    if inputs is None:
        names = list(given) or list(module.inputs[:1])
    elif isinstance(inputs, str):
        names = [inputs]
    elif isinstance(inputs, list | tuple | set):
        names = list(inputs)
    else:
        raise error("bad-argument", "`inputs` lists the names of the parameters that are inputs")
    module.parameters.bind((), dict.fromkeys(map(str, names)), partial=True)
    maker = Values(module, sizes, names, seed)
    values = maker.complete(given)
    params = {name: value for name, value in values.items() if name not in names}
    first = tuple(value for name, value in values.items() if name in names)
    return replace(checked(module, params, first, sizes=maker.sizes), name=definition.name)


def with_options(f: Any, given: Mapping[str, Any]) -> tuple[Module, dict[str, Any]]:
    """A module has neither options nor defaults. Fix those that are given, and keep the rest."""
    definition = definition_of(f)
    options = {
        name: value
        for name, value in given.items()
        if not is_type(value)
        and (name in definition.parameters.defaults or is_option(definition, name, value))
    }
    return Module(definition, options), {k: v for k, v in given.items() if k not in options}


class Values:
    """Makes a seeded value for each parameter that has none.

    With `timing`, the values only have to be there to run on: nothing is assumed about ranks, and a
    size that nothing decides is 1. `option` is one that the command has for a file of inputs.
    """

    def __init__(
        self,
        module: Module,
        sizes: Mapping[str, Any],
        inputs: Iterable[str],
        seed: int = 0,
        timing: bool = False,
        option: str = "",
    ) -> None:
        self.module, self.inputs, self.timing = module, set(inputs), timing
        self.wanted = {name: whole_number(name, size) for name, size in sizes.items()}
        self.sizes: dict[str, int] = {}
        """The sizes that were used, by name."""
        self.random = Seeded(whole_number("seed", seed, 0, math.inf))
        self.parameter, self.option = "", option

    def complete(self, given: Mapping[str, Any]) -> dict[str, Any]:
        values = {}
        for name, type_ in parameter_types(self.module, given, not self.timing).items():
            self.parameter = name
            known = name in given and not is_type(given[name])
            values[name] = given[name] if known else self.value(type_, name, 0)
        for name in self.wanted:
            if name not in self.sizes:
                known_names = [*self.sizes, *self.module.inputs]
                raise error(
                    "bad-argument",
                    f"`{self.module.name}` has no open size `{name}`",
                    hint=suggest(name, known_names),
                    notes=[f"its open sizes are: {', '.join(self.sizes) or 'none'}"],
                )
        return values

    def refuse(self, problem: str, hint: str = "") -> Error:
        name = self.parameter
        span = program_in(self.module).main.params[self.module.inputs.index(name)].span
        also = [] if span.in_library else [Label(span, "this parameter")]
        example = f"give it as {name}=FILE.npy" + f" or in {self.option}" * bool(self.option)
        hint = hint or f"annotate it, or {example if self.timing else 'give an example of it'}"
        message = f"cannot make a value for `{name}`: {problem}"
        return error("bad-argument", message, hint=hint, also=also)

    def named(self, name: str, default: int | None, problem: str) -> int:
        size = self.wanted.get(name, default)
        if size is None:
            setting = f"pass --size {name}=N" if self.timing else f"pass {name}=N"
            raise self.refuse(problem, f"{setting}, or give an example of it")
        self.sizes[name] = size
        return size

    def size(self, size: Dim, type_: ty.Type) -> int:
        def lookup(variable: object) -> Dim:
            problem = f"in {type_}, nothing decides the size `{variable}`"
            return Dim.of(self.named(str(variable), 1 if self.timing else None, problem))

        value = size.substitute(lookup).value
        if value is None and self.timing:
            value = 1
        if value is None or value < 0:
            raise self.refuse(f"{type_} has a size that is unknown or negative")
        return value

    def value(self, type_: ty.Type, name: str, depth: int) -> Any:
        """`name` is the parameter's or the field's. `depth` counts the constructors around it."""
        if isinstance(type_, ty.TensorType) and isinstance(type_.extent, ty.Shape):
            return self.tensor(type_, name, depth)
        if isinstance(type_, ty.TupleType):
            names = type_.names or [name] * len(type_.fields)
            fields = [self.value(t, n, depth) for t, n in zip(type_.fields, names, strict=True)]
            return Record(**dict(zip(names, fields, strict=True))) if type_.names else tuple(fields)
        if (element := element_of(type_)) is not None:
            if depth >= _DEPTH:
                return []
            length = 2 if depth else self.named("steps", _STEPS, "")
            items = [self.value(element, name, depth + 1) for _ in range(length)]
            return np.stack(items) if isinstance(element, ty.TensorType) else items
        if isinstance(type_, ty.DataType):
            return self.data(type_, depth)
        if isinstance(type_, ty.FuncType):
            binding = f"bind it in a Python file: ry.Module(f, {{{self.parameter!r}: function}})"
            raise self.refuse("it is a function", binding if self.timing else "give the function")
        raise self.refuse("nothing decides its rank")

    def data(self, type_: ty.DataType, depth: int) -> Any:
        """Grows by the constructor that branches most, and then ends by the one that does least."""

        def branches(constructor: ty.Constructor) -> tuple[int, int]:
            fields = type_.fields(constructor)
            inner = sum(isinstance(p, ty.DataType) for field in fields for p in ty.parts(field))
            return (inner if depth >= _DEPTH else -inner), -len(fields)

        if depth > 3 * _DEPTH or not type_.data.constructors:
            raise self.refuse(f"no small value of {type_} was found")
        chosen = min(type_.data.constructors, key=branches)
        pairs = zip(type_.fields(chosen), chosen.field_names, strict=True)
        return make(chosen, [self.value(field, name, depth + 1) for field, name in pairs])

    def tensor(self, type_: ty.TensorType, name: str, depth: int) -> Any:
        shape = [self.size(size, type_) for size in type_.shape]
        dtype = default_dtype(type_.dtype).dtype
        if dtype.kind == "i" and not shape and not depth:
            return dtype.type(self.named(name, None, "it is an integer, which could mean anything"))
        if dtype.kind != "f":
            # Zero is an index into anything, and a mask of ones hides nothing.
            return (self.random.tokens(1, *shape) + (dtype.kind == "b")).astype(dtype)[()]
        if self.parameter in self.inputs:
            values = self.random.normal(*shape)
        elif name.rpartition("_")[2] in _POSITIVE:
            values = self.random.uniform(shape, 0.25, centre=1)
        elif len(shape) < 2:
            values = self.random.uniform(shape, 0.1)
        else:
            # Glorot's bound, which does not depend on which axis is the input.
            fans = (shape[0] + shape[1]) * math.prod(shape[2:])
            values = self.random.uniform(shape, math.sqrt(6 / max(fans, 1)))
        return values.astype(dtype, copy=False)[()]
