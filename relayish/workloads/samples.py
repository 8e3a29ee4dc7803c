"""Seeded inputs for a model file, which declares types but says nothing of what values fit.

A file may need a signal of some least length, ids below a vocabulary's size, or a sample rate. So
candidates are tried in turn, and the first on which the interpreter runs is the answer.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from relayish.boundary import ports
from relayish.diagnostics import Error, error, suggest
from relayish.driver.interpreted import Interpreted
from relayish.driver.model import is_type
from relayish.ir import dtypes as dt
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.dims import Dim
from relayish.ir.module import Module, program_in
from relayish.typeinfer.solver import default_dtype
from relayish.workloads.create import Values
from relayish.workloads.shapes import parameter_types
from relayish.workloads.workload import Seeded, whole_number

_SIZES = (16, 64, 512, 4096)
_ID_LIMITS = (100, 10, 4, 2)
_COUNTS = (4, 1, 0)
_MOST_ELEMENTS = 2**24
_BATCH = re.compile(r"[bBN]|(?i:.*batch.*)")
_STEPS = re.compile(r"[tls]|.*(seq|time|step|len|frame).*", re.IGNORECASE)
Shapes = dict[str, tuple[int, ...]]


def sample_inputs(
    module: Module, given: Mapping[str, Any], sizes: Mapping[str, int], seed: int = 0
) -> dict[str, Any]:
    """A value for every parameter. Those `given` are values, or types to make a value of."""
    module.parameters.bind((), given, partial=True)
    values = {name: value for name, value in given.items() if not is_type(value)}
    types = {n: t for n, t in parameter_types(module, given, False).items() if n not in values}
    tensors = {
        name: type_
        for name, type_ in types.items()
        if isinstance(type_, ty.TensorType) and isinstance(type_.extent, ty.Shape)
    }
    if not types or len(tensors) < len(types):
        return Values(module, sizes, list(types), seed, timing=True).complete(given)
    found = _Search(module, values, tensors, sizes, whole_number("seed", seed, 0, math.inf)).run()
    return {name: found[name] for name in module.inputs}


class _Search:
    def __init__(
        self, module: Module, values: Mapping[str, Any], types: Mapping[str, ty.TensorType],
        sizes: Mapping[str, int], seed: int,
    ) -> None:  # fmt: skip
        self.module, self.values, self.types, self.seed = module, values, types, seed
        self.sizes = {name: whole_number(name, size) for name, size in sizes.items()}
        self.dtypes = {name: default_dtype(type_.dtype).dtype for name, type_ in types.items()}
        self.ids = {name for name, d in self.dtypes.items() if d.kind == "i"}
        self.ids |= {n for n, d in self.dtypes.items() if d.kind == "f" and _cast(module, n)}
        outer = ports.outer_inputs(program_in(module), list(types), list(types.values()))
        self.narrow = dict(zip(types, map(ports.narrow_dtype, outer), strict=True))
        self.model = Interpreted(module, None)

    def run(self) -> dict[str, Any]:
        failures: list[tuple[Shapes, Error]] = []
        integers = [self.types[name].shape for name in self.ids]
        counts = _COUNTS if () in integers else _COUNTS[:1]
        for count, shapes in itertools.product(counts, self.candidates()):
            # Narrow integers fit most models, so a failure here is down to the sizes.
            inputs = self.inputs(shapes, count, None)
            if failure := self.failure(inputs):
                failures.append((shapes, failure))
                continue
            wider = (self.inputs(shapes, count, limit) for limit in _ID_LIMITS if any(integers))
            return next((other for other in wider if not self.failure(other)), inputs)
        shapes, failure = failures[0]
        tried = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
        hint = "give inputs as NAME=FILE.npy or NAME=NUMBER"
        if any(size.value is None for type_ in self.types.values() for size in type_.shape):
            hint += ", or set an open size with --size NAME=N"
        message = f"`{self.module.name}` runs on none of the seeded inputs that were tried"
        notes = [f"the other report is for {tried}"]
        ours = error("bad-argument", message, hint=hint, notes=notes)
        raise Error(*ours.diagnostics, *failure.diagnostics[:1])

    def failure(self, inputs: Mapping[str, Any]) -> Error | None:
        try:
            self.model(*(inputs[name] for name in self.module.inputs))
        except Error as failure:
            return failure
        return None

    def candidates(self) -> list[Shapes]:
        found: list[Shapes] = []
        for size in (*_SIZES, 1):
            for inner in (size, 1):
                shapes = self.shapes(inner, size)
                small = all(math.prod(shape) <= _MOST_ELEMENTS for shape in shapes.values())
                if shapes not in found and (small or not found):
                    found.append(shapes)
        return found

    def shapes(self, inner: int, last: int) -> Shapes:
        """An open size is 1 if it seems to be the batch, and else `last` or `inner` by its axis.

        Where the model has no size of that name, `batch` and `steps` set those that seem so.
        """
        chosen: dict[str, int] = {}
        named = {str(v) for t in self.types.values() for size in t.shape for v in size.variables()}
        roles: set[str] = set()

        def guess(name: str, axis: int, rank: int, state: bool) -> int:
            first = axis == int(state)
            batch = _BATCH.fullmatch(name) or (first and not _STEPS.fullmatch(name))
            if (role := "batch" if batch else "steps") in self.sizes.keys() - named:
                roles.add(role)
                return self.sizes[role]
            return 1 if batch else last if first or axis == rank - 1 else inner

        def size_of(size: Dim, *place: Any) -> int:
            def lookup(variable: object) -> Dim:
                if (name := str(variable)) not in chosen:
                    chosen[name] = self.sizes[name] if name in self.sizes else guess(name, *place)
                return Dim.of(chosen[name])

            value = size.substitute(lookup).value
            return guess("", *place) if value is None else max(value, 0)

        shapes: Shapes = {}
        for name, type_ in self.types.items():
            rank = len(type_.shape)
            # After the first input, [2, ?, 128] is a state: layers, batch, size.
            state = bool(shapes) and rank == 3 and (type_.shape[0].value or 0) > 1
            shapes[name] = tuple(size_of(s, i, rank, state) for i, s in enumerate(type_.shape))
        for name in self.sizes.keys() - chosen.keys() - roles:
            hint = suggest(name, chosen) or "give the input's type, as in 'x=Tensor[1, 8]'"
            notes = [f"its named open sizes are: {', '.join(chosen) or 'none'}"]
            message = f"`{self.module.name}` has no open size `{name}`"
            raise error("bad-argument", message, hint=hint, notes=notes)
        return shapes

    def inputs(self, shapes: Shapes, count: int, limit: int | None) -> dict[str, Any]:
        """Integer tensors are from 1, since 0 is often padding, to below `limit`."""
        random, found = Seeded(self.seed), dict(self.values)
        for name, shape in shapes.items():
            dtype = narrow.numpy if (narrow := self.narrow[name]) else self.dtypes[name]
            if narrow and narrow.is_int and limit == _ID_LIMITS[0]:
                low, high = narrow.limits
                value = random.tokens(high - low + 1, *shape) + low
            elif self.dtypes[name].kind == "f" and name not in self.ids:
                value = random.normal(*shape)
            elif dtype.kind == "b":
                value = random.tokens(4, *shape) > 0 if shape else np.array(True)
            elif not shape:
                value = np.array(next(_compared_with(self.module, name), count))
            else:
                value = random.tokens((limit or 2) - 1, *shape) + bool(limit or count)
            found[name] = np.asarray(value, dtype)
        return found


def _cast(module: Module, name: str) -> bool:
    """Whether a float input is made an integer, as the ids of a Keras embedding are."""
    main = program_in(module).main
    param = main.params[module.inputs.index(name)]
    uses = (let.expr for let in walk.all_lets(main.body) if param in let.expr.args)
    casts = (expr for expr in uses if isinstance(expr, ir.Prim) and expr.op == "astype")
    return any(dt.of(expr.attrs["dtype"].name).is_int for expr in casts)


def _compared_with(module: Module, name: str) -> Iterator[int]:
    """The constants that a scalar input is tested for, such as a sample rate of 16000."""
    main = program_in(module).main
    same: set[ir.Atom] = {main.params[module.inputs.index(name)]}
    for let in walk.all_lets(main.body):
        expr = let.expr
        if not isinstance(expr, ir.Prim | ir.Copy) or same.isdisjoint(expr.args):
            continue
        if len(expr.args) == 1:
            same.update(let.targets)
        elif isinstance(expr, ir.Prim) and expr.op in ("equal", "not_equal"):
            constants = (a.value for a in expr.args if isinstance(a, ir.Const | ir.Weight))
            yield from (int(np.ravel(c)[0]) for c in constants if np.size(c) == 1)
