"""Infers the types of the parameters that a caller gave no example for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from relayish.diagnostics import caller_span
from relayish.driver.checked import check
from relayish.driver.model import Model
from relayish.ir import types as ty
from relayish.ir.dims import Dim, DimVar
from relayish.ir.lists import list_of
from relayish.ir.module import Module
from relayish.ops.record import Family
from relayish.typeinfer import entry
from relayish.typeinfer.entry import Typed
from relayish.typeinfer.rules import Rule


def parameter_types(module: Module, given: Mapping[str, Any], assume: bool) -> dict[str, ty.Type]:
    """Each parameter's type, given examples or annotations for some. Open sizes have names.

    Operators work at many ranks, so a bare `w` in `x @ w + b` has none. With `assume`, it is a
    matrix, `b` is a vector, `p` in `p.w` is a record, and what is looped over is a list.
    """
    model = Model(module, {}, {}, caller_span(), lenient=True)
    typed = check(model, [given.get(name) for name in model.inputs]).typed
    types = [typed.root.values[param].type for param in typed.root.function.params]
    while assume and (guesses := list(_guesses(typed, types))):
        _, variable, value = min(guesses, key=lambda guess: guess[0])
        typed.solver.bind(variable, value)
        typed.solver.settle()
    typed.inference.default_dtypes()
    entry.raise_problems(typed.inference.problems)
    return {name: typed.named(type_) for name, type_ in zip(model.inputs, types, strict=True)}


def _guesses(typed: Typed, types: list[ty.Type]) -> Iterator[tuple[int, object, Any]]:
    """For each unknown that a rule waits on: how late to guess it, and the guess."""
    solver = typed.solver
    for part in (part for type_ in types for part in ty.parts(solver.resolve(type_))):
        unknown = part.extent if isinstance(part, ty.TensorType) else part
        if not isinstance(unknown, ty.TypeVar | ty.ShapeVar):
            continue
        rules = [job for job in solver.waiting.get(unknown, ()) if isinstance(job, Rule)]
        operators = {rule.op.name for rule in rules}
        if isinstance(unknown, ty.TypeVar) and "field" in operators:
            names = tuple(dict.fromkeys(r.attrs["key"] for r in rules if r.op.name == "field"))
            yield 0, unknown, ty.TupleType(tuple(ty.TypeVar() for _ in names), names)
        elif isinstance(unknown, ty.TypeVar) and "unstack" in operators:
            yield 0, unknown, list_of(ty.TypeVar())
        elif rules and isinstance(unknown, ty.TypeVar):
            yield 1, unknown, ty.TensorType(ty.ShapeVar(), ty.DTypeVar())
        elif rules:
            matrix = operators & {"take", "getitem", "transpose"} or any(
                rule.op.family is Family.CONTRACTION for rule in rules
            )
            shape = ty.Shape(tuple(Dim.of(DimVar()) for _ in range(2 if matrix else 1)))
            yield 2 if matrix else 3, unknown, shape
