"""Gives a model the ranks and dtypes that a file's inputs must have, and chooses sizes to fix."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from relayish.diagnostics import Error, Origin
from relayish.driver.binding import Binding
from relayish.driver.checked import Checked, check
from relayish.driver.model import Model, is_type
from relayish.formats.exporting.calls import RECURRENT
from relayish.ir import dtypes as dt
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.dims import UNKNOWN, Dim
from relayish.ir.lists import element_of
from relayish.ir.module import Module
from relayish.passes import traits
from relayish.transforms import recurrence
from relayish.typeinfer import entry
from relayish.typeinfer.arguments import Argument
from relayish.typeinfer.solver import candidates

_LIKELY_RANKS, _TOKEN_RANKS = (2, 3, 1, 4, 0, 5), (1, 2, 0, 3)
_MOST_TRIES = 300
Examples = Sequence[Sequence[int]]
"""The shape of each tensor among the inputs, in an example. A list counts as its items' stack."""


def typed(module: Module, given: Sequence[Any]) -> tuple[ir.Program, bool]:
    """The core program, and whether ranks were guessed. `given` are values, types or None."""
    if given and not any(x is None or is_type(x) for x in given):
        program, _ = recurrence.core(module, given, exact=False)
        assert program is not None
        return program, False
    model = Binding(module, lenient=bool(given)).plain
    types = list(given) or [None] * len(model.inputs)
    found, first = check(model, types), None
    guessed = [not recurrence.is_ranked(param) for param in found.signature().params]
    for chosen in _typings(model, types, found, iter(range(_MOST_TRIES))):
        with contextlib.suppress(*[Error] * any(guessed)):
            program = _with_sizes(model, chosen, guessed)
            if not any(guessed) or _is_batched(program):
                return program, any(guessed)
            first = first or program
    if first is None:
        raise recurrence.needs_examples(module)
    return first, True


def _typings(
    model: Model, chosen: list[Any], found: Checked, budget: Iterator[int]
) -> Iterator[list[Any]]:
    """Try ranks for one open input after another, the likeliest first."""
    params = found.signature().params
    position = next((k for k, t in enumerate(params) if not recurrence.is_ranked(t)), None)
    if position is None:
        pairs = zip(chosen, params, strict=True)
        yield [_with_dtypes(t) if x is None or is_type(x) else x for x, t in pairs]
        return
    tensors = [x for x, _ in tensors_in(params[position])]
    tokens = tensors and all(dt.FLOAT32 not in candidates(x.dtype) for x in tensors)
    for rank, _ in zip(_TOKEN_RANKS if tokens else _LIKELY_RANKS, budget, strict=False):
        guess = [*chosen[:position], _with_rank(params[position], rank), *chosen[position + 1 :]]
        if recurrence.is_ranked(guess[position]):
            with contextlib.suppress(Error):
                yield from _typings(model, guess, check(model, guess), budget)


def _with_rank(type_: ty.Type, rank: int) -> ty.Type:
    """This rank for each tensor that has none, and None for every open size."""
    if isinstance(type_, ty.TypeVar):
        type_ = ty.TensorType(ty.ShapeVar(), ty.DTypeVar())
    if not isinstance(type_, ty.TensorType):
        return ty.map_children(type_, lambda child: _with_rank(child, rank))
    shape = type_.shape if isinstance(type_.extent, ty.Shape) else [UNKNOWN] * rank
    return ty.tensor([UNKNOWN if size.value is None else size for size in shape], type_.dtype)


def _with_sizes(model: Model, types: Sequence[Any], guessed: Sequence[bool]) -> ir.Program:
    """The sizes of the guessed inputs are found from their use, where that gives one answer."""

    def sized(type_: ty.Type) -> ty.Type:
        return ty.map_dims(ty.map_children(type_, sized), lambda _: Dim.of(2))

    found, site = check(model, types), model.bound_at
    if any(guessed):
        arguments = [
            Argument(sized(param), Origin(site), steady=tuple(False for _ in ty.dims_in(param)))
            if is_open
            else Argument(param, Origin(site), True, True)
            for param, is_open in zip(found.signature().params, guessed, strict=True)
        ]
        general = entry.infer(model.program, arguments, site)
        with contextlib.suppress(Error):
            found = found if general.problems else check(model, general.signature().params)
    return found.core()


def _with_dtypes(type_: ty.Type) -> ty.Type:
    """A scalar that may be an integer is one: such an input is mostly a count."""
    if not isinstance(type_, ty.TensorType):
        return ty.map_children(type_, _with_dtypes)
    allowed = candidates(type_.dtype)
    likely = (dt.FLOAT32, dt.INT64) if type_.rank else (dt.INT64, dt.FLOAT32)
    return ty.tensor(type_.shape, next(n for n in (*likely, *sorted(allowed)) if n in allowed))


def _is_batched(program: ir.Program) -> bool:
    """Whether every sequence of float vectors that is walked has a batch axis."""
    lets = (let for f in program.functions.values() for let in walk.all_lets(f.body))
    walked = (let.expr.args[0].type for let in lets if traits.is_op(let.expr, "unstack"))
    tensors = [x for x in walked if isinstance(x, ty.TensorType) and x.element in ty.FLOATS]
    return all(x.rank != 2 for x in tensors) and all(xs.rank == 3 for _, xs in _layers(program))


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
        sizes = [d if d.value is not None or d.factor in free else Dim.of(n) for d, n in pairs]
        return ty.tensor(sizes, type_.dtype)

    return list(map(fixed, params))
