"""Operators on every float tensor of a structure: tuples, records, lists and trees alike.

They let one optimiser serve any weights. None is in `ops`. Each takes structures that are built
alike, and then float64 numbers; what is not a float tensor is kept from the first structure.
`passes.leafwise` takes the structures apart, so an expansion here sees only single tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from relayish.ir import dtypes as dt
from relayish.ir import types as ty
from relayish.ir.data import Data, Record, fields_of, make
from relayish.ir.graph import prim
from relayish.ir.lists import List, from_items
from relayish.ops import elementwise, reduction
from relayish.ops.arguments import same_shape
from relayish.ops.create import zeros_like
from relayish.ops.record import Context, Family, Fault, define, public

STRUCTURES: dict[str, int] = {}
"""For each operator, how many of its first operands are structures."""
FOLDS = ("sum_of_squares", "inner_product")
_NAMES = {"inner_product": ("the values", "tangents or cotangents")}
_FLOAT64 = frozenset({dt.FLOAT64})
NUMBER = ty.tensor((), ty.float64)


def not_alike(op: str) -> str:
    if op == "inner_product":
        return "values and their tangents or cotangents must be built alike"
    return "the weights, their gradient and the optimiser's state must be built alike"


def _alike(c: Context, op: str, first: Any, other: Any, path: str = "") -> None:
    ours_are, theirs_are = _NAMES.get(op, ("the weights", "gradient or state"))
    what = f"{ours_are} at `{path.lstrip('.')}`" if path else ours_are
    a, b = c.type(first), c.type(other)
    if isinstance(a, ty.TensorType) and isinstance(b, ty.TensorType):
        same_shape(c, a, b, f"{what} and their {theirs_are}")
        c.dtype(a, b)
    elif isinstance(a, ty.DataType) and isinstance(b, ty.DataType) and a.data is b.data:
        for left, right in zip(a.args, b.args, strict=True):
            if not c.tied(left, right):  # What an empty list or Nothing() holds is never known.
                _alike(c, op, left, right, f"{path}[...]")
    elif (ours := _keyed(a)) is not None and (theirs := _keyed(b)) is not None:
        for key in sorted(ours.keys() ^ theirs.keys()):
            c.fail(
                "type-mismatch",
                f"{not_alike(op)}, but only one has `{(path + key).lstrip('.')}`",
                a,
                b,
            )
        for key, field in ours.items():
            _alike(c, op, field, theirs[key], path + key)
    else:
        c.fail("type-mismatch", f"{not_alike(op)}, but {what} are not", a, b)


def _keyed(type_: ty.Type) -> dict[str, ty.Type] | None:
    """A tuple's or a record's fields, under what Python writes to read each."""
    if not isinstance(type_, ty.TupleType):
        return None
    names = type_.names
    return {f".{names[i]}" if names else f"[{i}]": field for i, field in enumerate(type_.fields)}


def _parts(value: Any, like: Any) -> Sequence[Any] | None:
    """What `value` holds, in the order of `like`; None for a tensor."""
    if isinstance(value, Record):
        return [value[name] for name in like.keys()]
    if isinstance(value, tuple | List):
        return list(value)
    return fields_of(value) if isinstance(value, Data) else None


def _rebuilt(like: Any, parts: Sequence[Any]) -> Any:
    if isinstance(like, Record):
        return Record(**dict(zip(like.keys(), parts, strict=True)))
    if isinstance(like, List):
        return from_items(parts)
    return tuple(parts) if isinstance(like, tuple) else make(like._constructor, parts)


def _places(op: str, values: Sequence[Any]) -> Iterator[tuple[Sequence[Any], int | None]]:
    """The values at each place, children before their parent, with the number of children."""
    stack: list[tuple[Sequence[Any], int | None]] = [(values, None)]
    while stack:
        here, count = stack.pop()
        parts: list[Any] = [None] if count is not None else [_parts(here[0], here[0])]
        if parts[0] is None:
            yield here, count
            continue
        if len({getattr(value, "_constructor", None) for value in here}) > 1:
            raise Fault("raised", not_alike(op))
        parts += [_parts(value, here[0]) for value in here[1:]]
        if len(set(map(len, parts))) > 1:
            raise Fault("raised", not_alike(op))
        stack.append((here, len(parts[0])))
        stack += ((inner, None) for inner in reversed(list(zip(*parts, strict=True))))


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fc"


def _real(values: Sequence[Any]) -> list[Any]:
    """The two parts of a complex number are two elements."""
    return [np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x for x in values]


def _map(name: str, structures: int, numbers: int, formula: Callable[..., Any]) -> Any:
    """`formula(m, *tensors, *numbers)`, where `m` is NumPy or relayish's operators."""

    def rule(c: Context) -> ty.Type:
        for operand in range(structures, c.count):
            if (number := c.tensor(operand, _FLOAT64)).rank:
                c.fail("rank-mismatch", "this must be one number, not a tensor", number.extent)
        for operand in range(1, structures):
            _alike(c, name, 0, operand)
        return c.type(0)

    def evaluate(*args: Any) -> Any:
        done: list[Any] = []
        for here, count in _places(name, args[:structures]):
            if count is not None:
                done[len(done) - count :] = [_rebuilt(here[0], done[len(done) - count :])]
            elif not _is_float(first := here[0]):
                done.append(first)
            elif any(value.shape != first.shape for value in here):
                raise Fault("shape-mismatch", not_alike(name))
            else:
                made = formula(np, *_real(here), *map(first.real.dtype.type, args[structures:]))
                done.append(
                    (made.view(first.dtype)[..., 0] if first.dtype.kind == "c" else made)[()]
                )
        return done[0]

    def expand(*args: Any, types: Any) -> Any:
        cast = (elementwise.astype(number, types[0].dtype) for number in args[structures:])
        return formula(_Operators, *args[:structures], *cast)

    STRUCTURES[name] = structures
    define(
        name, Family.STRUCTURE, rule, evaluate,
        arity=structures + numbers, expand=expand, fails=structures > 1,
    )  # fmt: skip
    return public(lambda *args: prim(name, *args))


class _Operators:
    zeros_like, sqrt, clip = zeros_like, elementwise.sqrt, elementwise.clip


all_zeros = _map("all_zeros", 1, 0, lambda m, x: m.zeros_like(x))
all_scaled = _map("all_scaled", 1, 1, lambda m, x, a: a * x)
all_clipped = _map("all_clipped", 1, 1, lambda m, x, most: m.clip(x, -most, most))
all_blended = _map("all_blended", 2, 2, lambda m, x, y, a, b: a * x + b * y)
all_squares_blended = _map("all_squares_blended", 2, 2, lambda m, x, y, a, b: a * x + b * y * y)
all_over_roots = _map("all_over_roots", 2, 1, lambda m, x, y, eps: x / (m.sqrt(y) + eps))


def _sum_of_squares(value: Any) -> Any:
    tensors = (
        _real(here)[0] for here, _ in _places("sum_of_squares", [value]) if _is_float(here[0])
    )
    return sum((np.square(x, dtype=np.float64).sum() for x in tensors), np.float64(0))


def _sum_of_squares_rule(c: Context) -> ty.Type:
    c.gives(ty.float64)
    return NUMBER


STRUCTURES["sum_of_squares"] = 1
define(
    "sum_of_squares", Family.STRUCTURE, _sum_of_squares_rule, _sum_of_squares,
    expand=lambda x, types: reduction.sum(elementwise.square(elementwise.astype(x, ty.float64))),
)  # fmt: skip


@public
def sum_of_squares(value: Any) -> Any:
    """In float64, where no float32's square overflows."""
    return prim("sum_of_squares", value)


def _inner_product(*values: Any) -> Any:
    pairs = [_real(here) for here, _ in _places("inner_product", values) if _is_float(here[0])]
    if any(a.shape != b.shape for a, b in pairs):
        raise Fault("shape-mismatch", not_alike("inner_product"))
    return sum((np.float64(np.sum(a * b)) for a, b in pairs), np.float64(0))


def _inner_product_rule(c: Context) -> ty.Type:
    c.gives(ty.float64)
    _alike(c, "inner_product", 0, 1)
    return NUMBER


STRUCTURES["inner_product"] = 2
define(
    "inner_product", Family.STRUCTURE, _inner_product_rule, _inner_product, arity=2, fails=True,
    expand=lambda a, b, types: elementwise.astype(reduction.sum(a * b), ty.float64),
)  # fmt: skip
