"""Recurrent layers as one named call, as a loop, or written out. docs/forms.md describes them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from relayish.diagnostics import Error, error
from relayish.driver.binding import Binding
from relayish.driver.checked import Checked, check
from relayish.driver.model import is_type
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.data import as_type
from relayish.ir.dims import Dim, Symbol
from relayish.ir.lists import element_of
from relayish.ir.module import UNROLLED, Module, program_in
from relayish.nn import composites
from relayish.passes import forms
from relayish.passes.forms.flatten import is_composite, repeats

_LAYERS = {"lstm": composites.lstm, "gru": composites.gru, "rnn": composites.rnn}

with_recurrence = functools.partial(forms.with_recurrence, layers=_LAYERS)
"""`passes.forms.with_recurrence`, able to fuse loops into the layers of `nn`."""


def decompose(f: Any, /, *args: Any) -> Module:
    """`f` with each composite replaced by its body: a loop over primitive operators.

    `args` are example values or types. They fix ranks, dtypes and feature sizes; lengths and batch
    sizes stay open.
    """
    return _decomposed(f, args, recurrent_only=False)


def unroll(f: Any, /, *args: Any, length: int | None = None, factor: int | None = None) -> Module:
    """`f` with its loops, its list recursion and its recurrent layers written out step by step.

    The result is for the sizes of `args`, which are example values or types. `length` is that of
    any sequence that they leave open. With `factor` each innermost loop stays and holds that many
    steps, and the result takes every length.
    """
    return in_form(f, "unrolled", *args, length=length, factor=factor)


def recognise(f: Any, /, *args: Any) -> Module:
    """`f` with the code that computes an LSTM, a GRU, an RNN or a softmax as that composite.

    Steps that were written out, with shared weights, first become a loop.
    `args` are example values or types, as for `decompose`. What is not found keeps its values.
    """
    return in_form(f, "fused", *args)


def in_form(
    f: Any, form: str, /, *args: Any, length: int | None = None, factor: int | None = None
) -> Module:
    """`with_recurrence`, for a module or a function."""
    if form == "loop":
        return _decomposed(f, args, recurrent_only=True)
    fully = form == "unrolled" and factor is None
    program, inputs = core(f, args, exact=fully)
    if program is None:
        raise needs_examples(Module(f))
    lists, types = {}, []
    for position, (param, example) in enumerate(zip(program.main.params, inputs, strict=False)):
        # A list's type never has its length, and an annotation may leave a tensor's open.
        types.append(type_ := ir.type_of(param))
        if is_type(example):
            types[-1] = as_type(example)
        elif element_of(type_):
            lists[position] = len(example)
        elif isinstance(type_, ty.TensorType):
            types[-1] = ty.tensor(np.shape(example), type_.dtype)
    options: dict[str, Any] = {"length": length, "factor": factor, "lists": lists, "types": types}
    program = with_recurrence(program, form, **options)
    attrs = {key: value for key, value in program.main.attrs.items() if key != UNROLLED}
    main = replace(program.main, attrs=attrs | ({UNROLLED: True} if form == "unrolled" else {}))
    return Module(ir.Program({**program.functions, main.name: main}, main.name))


def _decomposed(f: Any, args: Sequence[Any], recurrent_only: bool) -> Module:
    program, _ = core(f, args, exact=False)
    if program is not None:
        return Module(forms.decompose(program, recurrent_only))
    # With no ranks to go by nothing can be inlined, so the composites become plain functions.
    source = program_in(Module(f))

    def plain(function: ir.Function) -> ir.Function:
        stays = recurrent_only and not repeats(source, function.name)
        return function if stays or not is_composite(function) else replace(function, attrs={})

    return Module(walk.map_functions(source, plain))


def needs_examples(module: Module) -> Error:
    return error(
        "bad-argument",
        f"the ranks of the inputs of `{module.name}` are not known",
        hint=f"give an example value or a type for each of ({', '.join(module.inputs)})",
    )


def core(f: Any, args: Sequence[Any], exact: bool) -> tuple[ir.Program | None, Sequence[Any]]:
    """The typed program and its example inputs. With no examples, None if its ranks are open."""
    binding = Binding(f, lenient=bool(args))
    if not args:
        signature = binding.in_general().signature()
        if not all(map(is_ranked, signature.params)):
            return None, ()
        return binding.check(signature.params).core(), ()
    checked = binding.check(args, general=not exact)
    named = dict(zip(binding.parameters.names, args, strict=False))
    inputs = [named[name] for name in checked.model.inputs]
    return (checked if exact else _with_features(checked, inputs)).core(), inputs


def is_ranked(type_: ty.Type) -> bool:
    return not any(
        isinstance(part, ty.TypeVar | ty.FuncType)
        or (isinstance(part, ty.TensorType) and not isinstance(part.extent, ty.Shape))
        for part in ty.parts(type_)
    )


def _with_features(general: Checked, inputs: Sequence[Any]) -> Checked:
    """The general typing, but with the last size of each float tensor as in the examples.

    Gates can only be told apart where the widths are numbers.
    """
    exact = check(general.model, inputs)
    sizes: dict[Any, Dim] = {}
    opened, fixed = general.signature().params, exact.signature().params
    for wide, narrow in zip(opened, fixed, strict=True):
        for a, b in zip(ty.parts(wide), ty.parts(narrow), strict=False):
            if isinstance(a, ty.TensorType) and isinstance(b, ty.TensorType):
                if is_ranked(a) and a.rank and a.element in ty.FLOATS:
                    if isinstance(symbol := a.shape[-1].factor, Symbol):
                        sizes[symbol] = b.shape[-1]

    def narrowed(type_: ty.Type) -> ty.Type:
        return ty.map_dims(ty.map_children(type_, narrowed), lambda d: d.substitute(sizes.get))

    if not all(map(is_ranked, opened)):
        return exact
    try:
        return check(general.model, [narrowed(type_) for type_ in opened])
    except Error:
        return exact  # The model relates its sizes in a way that only numbers satisfy.
