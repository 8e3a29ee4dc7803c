"""How printed IR spells names, constants and operators. Model files hold this text for good."""

from __future__ import annotations

import functools
import inspect
import keyword
import math
import struct
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from relayish.diagnostics import NOWHERE, Error
from relayish.ir import dtypes as dt
from relayish.ir import graph
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.linker import Linker
from relayish.ir.lowering import Lowering

IMPORTS = {
    "functools": ("partial",),
    "typing": ("Any", "Callable", "Generic", "Never", "TypeVar"),
    "relayish": (
        "Cons", "List", "Nil", "Nothing", "Option", "Record", "Some", "Tensor", "internal", "ops",
    ),
}  # fmt: skip
RESERVED = {"ry", "float", "int", dt.BOOL, "tuple", "len", "_", "match", "case"}
RESERVED.update(*IMPORTS.values())
PUBLIC_OPERATORS: dict[str, Callable[..., Any]] = {}
"""The functions of `relayish.ops`; it fills this in."""


@functools.lru_cache(maxsize=4096)
def identifier(name: str) -> str:
    kept = "".join(c if ("a" + c).isidentifier() else "_" for c in name[:60])
    # Python reads identifiers in this normal form, so two that differ only in form would collide.
    name = unicodedata.normalize("NFKC", kept)
    if not name.isidentifier() or name.startswith("__") or name.lstrip("_").isdigit():
        name = "v" + name
    return name + "_" if keyword.iskeyword(name) or name in RESERVED else name


def literal(value: Any) -> str:
    """A constant or an attribute, bit for bit."""
    if isinstance(value, np.generic):
        dtype, bits = ty.DType(value.dtype.name), value.tobytes()
        if value != value and bits != dtype.dtype.type("nan").tobytes():
            return f"{dtype}.from_bits({value.view(f'uint{8 * value.itemsize}'):#x})"
        shortest = float(str(value)) if dtype.name == dt.FLOAT32 else value.item()
        exact = dtype.dtype.type(shortest).tobytes() == bits
        return f"{dtype}({literal(shortest if exact else value.item())})"
    if isinstance(value, float) and not math.isfinite(value):
        if struct.pack("d", abs(value)) != struct.pack("d", float(str(abs(value)))):
            return f"internal.float_from_bits({np.float64(value).view('uint64'):#x})"
        return "-" * (math.copysign(1, value) < 0) + f'float("{abs(value)}")'
    if isinstance(value, tuple):
        return tuple_text([literal(item) for item in value])
    return repr(value)


def tuple_text(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


_calls: dict[str, tuple[str, list[str]]] = {}


def operator_call(prim: ir.Prim) -> tuple[str, list[str]]:
    """The function to call, and the arguments that follow the operands."""
    key = f"{prim.op} {len(prim.args)} {prim.attrs}"
    if key not in _calls:
        named = [f"{name}={literal(value)}" for name, value in prim.attrs.items()]
        _calls[key] = _public_call(prim) or (f"internal.{prim.op}", named)
    return _calls[key]


def _public_call(prim: ir.Prim) -> tuple[str, list[str]] | None:
    """The shortest call of the `ops` function, if that call makes exactly this operator."""
    if (function := PUBLIC_OPERATORS.get(prim.op)) is None:
        return None
    placed, named = [], dict(prim.attrs)
    for param in list(inspect.signature(function).parameters.values())[len(prim.args) :]:
        if param.name not in named:
            continue
        if param.default is param.empty and param.kind is not param.KEYWORD_ONLY:
            placed.append(named.pop(param.name))
        elif literal(param.default) == literal(named[param.name]):
            del named[param.name]
    operands, lowering = tuple(ir.Var() for _ in prim.args), Lowering(Linker())
    try:
        with graph.staging(NOWHERE):
            lowering.atom(function(*map(graph.wrap, operands), *placed, **named), NOWHERE)
    except (Error, TypeError, ValueError):
        return None
    match lowering.lets:
        case [ir.Let(expr=ir.Prim(args, op, attrs))] if (args, op) == (operands, prim.op):
            if repr(sorted(attrs.items())) == repr(sorted(prim.attrs.items())):
                texts = [*map(literal, placed), *(f"{k}={literal(v)}" for k, v in named.items())]
                return f"ops.{prim.op}", texts
    return None
