"""Guesses which sizes of the arguments will stay the same, so that code can be made for them.

A wrong guess costs one more compile, after which that size is left open. No guess is made of a size
that is usually a length.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from relayish.ir import types as ty


def steady_sizes(
    given: ty.Type, earlier: Sequence[ty.Type], beside: Sequence[ty.Type]
) -> tuple[bool, ...]:
    """For each size in `given`, whether to fix it.

    `earlier` is what other compiles were given in its place, and `beside` the call's arguments.
    """
    sizes, steady = list(ty.dims_in(given)), list(_likely(given, False))
    if sizes == [1]:
        pairs = (zip(ty.dims_in(other), _likely(other, False), strict=True) for other in beside)
        steady = [any(size == 1 and likely for pair in pairs for size, likely in pair)]
    for other in earlier:
        if ty.without_sizes(other) == ty.without_sizes(given):
            triples = zip(steady, sizes, ty.dims_in(other), strict=True)
            steady = [likely and now == before for likely, now, before in triples]
    return tuple(steady)


def _likely(type_: ty.Type, in_record: bool) -> Iterator[bool]:
    """Floats in a record are weights. Elsewhere their last axis holds features, or with four axes
    they are images. A 1 is a batch."""
    if not isinstance(type_, ty.TensorType):
        yield from (False for _ in ty.dims_in(ty.map_children(type_, lambda _: ty.UNIT)))
        in_record |= isinstance(type_, ty.TupleType) and bool(type_.names)
        for child in ty.children(type_):
            yield from _likely(child, in_record)
        return
    shape, floats = type_.shape, type_.element.startswith("float")
    for axis, size in enumerate(shape):
        may_be_steps = axis == 0 and (len(shape) == 1 or shape[1] == 1)
        is_feature = axis > 0 and (axis == len(shape) - 1 or len(shape) > 3)
        yield (floats and (in_record or is_feature)) or (size == 1 and not may_be_steps)
