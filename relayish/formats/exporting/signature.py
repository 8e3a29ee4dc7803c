"""Gives a model the ranks and dtypes that a file's inputs must have, and chooses sizes to fix."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from relayish import recurrence
from relayish.diagnostics import Error
from relayish.driver.callables import Interpreted, core_of
from relayish.driver.model import is_type
from relayish.formats.exporting.calls import RECURRENT
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.data import as_type
from relayish.ir.dims import Dim, Symbol
from relayish.ir.lists import element_of
from relayish.ir.module import Module
from relayish.typeinfer.solver import candidates

_LIKELY_RANKS = (2, 3, 1, 4, 0, 5)
_MOST_TRIES = 300
Examples = Sequence[Sequence[int]]
"""The shape of each tensor among the inputs, in an example. A list counts as its items' stack."""


def typed(module: Module, given: Sequence[Any]) -> tuple[ir.Program, bool]:
    """The core program, and whether ranks were guessed. `given` are values, types or None."""
    if any(x is not None and not is_type(x) for x in given) and all(x is not None for x in given):
        program, _ = recurrence.core(module, given, exact=False)
        assert program is not None
        return program, False
    model = Interpreted(module, None, lenient=bool(given))._plain
    types = [
        x if x is None else as_type(x) if is_type(x) else model.describe(name, x)
        for name, x in zip(model.inputs, given, strict=False)
    ]
    types += [None] * (len(model.inputs) - len(types))
    budget, failures = iter(range(_MOST_TRIES)), []

    def search(chosen: list[ty.Type | None]) -> Iterator[tuple[ir.Program, bool]]:
        try:
            params = model.check(chosen).signature().params
            position = next((k for k, t in enumerate(params) if not recurrence.is_ranked(t)), None)
            if position is None:
                settled = [
                    old or _with_rank(new, None) for old, new in zip(chosen, params, strict=True)
                ]
                yield core_of(model.check(settled)), chosen != types
                return
        except Error as failure:
            failures.append(failure)
            return
        for rank, _ in zip(_LIKELY_RANKS, budget, strict=False):
            guess = _with_rank(params[position], rank)
            if guess != params[position]:
                yield from search([*chosen[:position], guess, *chosen[position + 1 :]])

    fallback = None
    for program, guessed in search(types):
        if not guessed or all(xs.rank == 3 for _, xs in _layers(program)):
            return program, guessed
        fallback = fallback or (program, guessed)
    if fallback is None:
        raise recurrence.needs_examples(module) if len(failures) != 1 else failures[0]
    return fallback


def _with_rank(type_: ty.Type, rank: int | None) -> ty.Type:
    """With a dtype for every tensor, and this rank for one that has none."""
    if isinstance(type_, ty.TypeVar):
        type_ = ty.TensorType(ty.ShapeVar(), ty.float32)
    if not isinstance(type_, ty.TensorType):
        return ty.map_children(type_, lambda child: _with_rank(child, rank))
    if not isinstance(type_.extent, ty.Shape):
        return ty.TensorType(ty.Tensor[(None,) * (rank or 0)].extent, type_.dtype)
    if rank is not None:
        return type_
    allowed = candidates(type_.dtype)
    return ty.tensor(
        type_.shape, next(n for n in ("float32", "int64", *sorted(allowed)) if n in allowed)
    )


def _layers(program: ir.Program) -> Iterator[tuple[Mapping[str, Any], ty.TensorType]]:
    for function in program.functions.values():
        if function.attrs.get("composite") in RECURRENT:
            yield function.attrs, ir.tensor_of(function.params[0])


def lengths_of(program: ir.Program) -> set[Any]:
    """The named sizes that decide how many steps some recurrent layer takes."""
    steps = (xs.shape[0 if attrs["time_major"] else -2] for attrs, xs in _layers(program))
    return {symbol for size in steps for symbol in size.variables()}


def tensors_in(type_: ty.Type, listed: int = 0) -> Iterator[tuple[ty.TensorType, int]]:
    """Each tensor of an input, and the number of lists around it."""
    if isinstance(type_, ty.TensorType):
        yield type_, listed
    for child in ty.children(type_):
        yield from tensors_in(child, listed + (element_of(type_) is not None))


def with_examples(program: ir.Program, examples: Examples, free: set[Any]) -> list[ty.Type] | None:
    """The inputs' types with the examples' sizes, but for those in `free`. None if they misfit."""
    params = [ir.type_of(param) for param in program.main.params]
    tensors = [found for type_ in params for found in tensors_in(type_)]
    if [x.rank + listed for x, listed in tensors] != list(map(len, examples)):
        return None
    shapes = iter([shape[listed:] for shape, (_, listed) in zip(examples, tensors, strict=True)])

    def fixed(type_: ty.Type) -> ty.Type:
        if not isinstance(type_, ty.TensorType):
            return ty.map_children(type_, fixed)
        pairs = zip(type_.shape, next(shapes), strict=True)
        sizes = [
            d if isinstance(d.factor, Symbol) and d.factor in free else Dim.of(n) for d, n in pairs
        ]
        return ty.tensor(sizes, type_.dtype)

    return list(map(fixed, params))
