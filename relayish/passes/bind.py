"""Fixes parameters of the entry point to constants."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from relayish.boundary.pairs import converter, is_complex
from relayish.diagnostics import NOWHERE
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.data import fields_of
from relayish.ir.lists import CONS, NIL, List
from relayish.passes.emit import Emitter

_MOST_CELLS = 256


def is_small(value: Any, type_: ty.Type) -> bool:
    """Whether a converted value is worth writing into the code, cell by cell."""
    stack = [(value, type_)]
    for _ in range(_MOST_CELLS):
        while stack and not isinstance(stack[-1][1], ty.DataType):
            value, type_ = stack.pop()
            if isinstance(type_, ty.TupleType):
                stack += zip(value, type_.fields, strict=True)
        if not stack:
            return True
        value, type_ = stack.pop()
        assert isinstance(type_, ty.DataType)
        stack += zip(fields_of(value), type_.fields(value._constructor), strict=True)
    return False


def bind(program: ir.Program, constants: Mapping[int, Any]) -> ir.Program:
    """A new entry that calls the old one with `constants`, by position, already converted."""
    if not constants:
        return program
    main, out = program.main, Emitter(program.main.span)
    params = [replace(param) for param in main.params]
    args = [
        _constant(out, constants[i], ir.type_of(param), param.name) if i in constants else param
        for i, param in enumerate(params)
    ]
    assert main.result is not None
    result = out.let(ir.Call(tuple(args), main.name), main.result)
    left = tuple(param for i, param in enumerate(params) if i not in constants)
    name, body = walk.unique("main", program.functions), out.block(ir.Jump.RETURN, result)
    entry = replace(main, name=name, params=left, body=body, attrs={}, span=NOWHERE)
    return ir.Program({**program.functions, name: entry}, name)


def _constant(out: Emitter, value: Any, type_: ty.Type, name: str) -> ir.Atom:
    if isinstance(type_, ty.TupleType):
        keys = type_.names or range(len(type_.fields))
        parts = zip(value, type_.fields, keys, strict=True)
        fields = tuple(_constant(out, v, t, f"{name}.{key}") for v, t, key in parts)
        return out.let(ir.Pack(fields, type_.names), type_)
    if is_complex(type_):
        return out.prim("of_pairs", [ir.constant(converter(type_, True)(value), name)], type_)
    if not isinstance(type_, ty.DataType):
        return ir.constant(value, name, out.span)
    if isinstance(value, List):
        cell = out.let(ir.Construct((), NIL), type_)
        for i, item in reversed(list(enumerate(value))):
            head = _constant(out, item, type_.args[0], f"{name}.{i}")
            cell = out.let(ir.Construct((head, cell), CONS), type_)
        return cell
    constructor = value._constructor
    built = []
    for key, field_type in zip(constructor.field_names, type_.fields(constructor), strict=True):
        built.append(_constant(out, getattr(value, key), field_type, f"{name[:60]}.{key}"))
    return out.let(ir.Construct(tuple(built), constructor), type_)
