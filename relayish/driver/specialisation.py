"""Guesses which sizes of the arguments will stay the same, so that code can be made for them.

A wrong guess costs one more compile, after which that size is left open. No guess is made of a size
that is usually a length, or that an annotation names, except a batch of 1.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from relayish.ir import types as ty
from relayish.ir.dims import UNKNOWN, Dim

_BATCH = re.compile(r"(?i).*batch.*|b|bs|bsz|(?-i:N)")


def steady_sizes(
    given: Sequence[ty.Type],
    annotations: Sequence[ty.Type | None],
    earlier: Sequence[Sequence[ty.Type]],
    of_signals: bool = False,
) -> list[tuple[bool, ...]]:
    """For each size of each argument, whether to fix it. `earlier` are other compiles' types."""
    names = (_name(size) for type_ in annotations if type_ for size in ty.dims_in(type_))
    batch_is_named = any(map(_BATCH.fullmatch, names))
    likely = [
        list(_likely(type_, annotation, False, batch_is_named))
        for type_, annotation in zip(given, annotations, strict=True)
    ]
    sizes = [list(ty.dims_in(type_)) for type_ in given]
    pairs = (pair for one in zip(sizes, likely, strict=True) for pair in zip(*one, strict=True))
    single = any(size == 1 and steady for size, steady in pairs)
    found = []
    for position, (type_, own, steady) in enumerate(zip(given, sizes, likely, strict=True)):
        written = [_name(size) for size in ty.dims_in(annotations[position] or ty.UNIT)]
        if own == [1] and not any(written):
            steady = [single]  # one number for each item of the batch
        elif of_signals and len(own) == 1 and isinstance(type_, ty.TensorType) and not any(written):
            steady = [type_.element.kind in ("float", "complex")]  # one frame
        for other in (call[position] for call in earlier):
            if ty.without_sizes(other) == ty.without_sizes(type_):
                triples = zip(steady, own, ty.dims_in(other), strict=True)
                steady = [guess and now == before for guess, now, before in triples]
        found.append(tuple(steady))
    return found


def _name(size: Dim) -> str:
    return "" if size.unknown or size.value is not None else str(size)


def _likely(
    type_: ty.Type, annotation: ty.Type | None, in_record: bool, batch_is_named: bool
) -> Iterator[bool]:
    """Floats in a record are weights. Elsewhere their last axis holds features, or with four axes
    they are images. A 1 is a batch."""
    if not isinstance(type_, ty.TensorType):
        yield from (False for _ in ty.dims_in(ty.map_children(type_, lambda _: ty.UNIT)))
        in_record |= isinstance(type_, ty.TupleType) and bool(type_.names)
        children, written = ty.children(type_), ty.children(annotation or ty.UNIT)
        for i, child in enumerate(children):
            inner = written[i] if len(written) == len(children) else None
            yield from _likely(child, inner, in_record, batch_is_named)
        return
    shape, floats = type_.shape, type_.element.kind in ("float", "complex")
    names = [*map(_name, ty.dims_in(annotation))] if isinstance(annotation, ty.TensorType) else []
    for axis, size in enumerate(shape):
        may_be_steps = axis == 0 and (len(shape) == 1 or shape[1] == 1)
        if len(names) != len(shape) or not names[axis]:
            is_feature = axis > 0 and (axis == len(shape) - 1 or len(shape) > 3)
            yield (floats and (in_record or is_feature)) or (size == 1 and not may_be_steps)
        elif batch_is_named:
            yield size == 1 and bool(_BATCH.fullmatch(names[axis]))
        else:
            time_major = axis == 1 and len(shape) == 3 and shape[0] != 1
            yield size == 1 and (time_major or (axis == 0 and not may_be_steps))


def without_invented_names(parameter: str, annotation: ty.Type) -> ty.Type:
    """An importer names every open size: `n_1` if the file does not, and `x_0` from PyTorch."""
    inside = "" if isinstance(annotation, ty.TensorType) else r"\w*"
    invented = re.compile(rf"n\d*(_\d+)?|{re.escape(parameter)}{inside}_\d")

    def plain(type_: ty.Type) -> ty.Type:
        return ty.map_dims(
            ty.map_children(type_, plain),
            lambda size: UNKNOWN if invented.fullmatch(_name(size)) else size,
        )

    return plain(annotation)
