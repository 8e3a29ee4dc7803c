"""The methods and properties that a tensor has inside a model, as NumPy spells them."""

from __future__ import annotations

from typing import Any

from relayish.ir.graph import Node, prim
from relayish.ops import contraction, elementwise, indexing, reduction, view


def _reshape(x: Any, *shape: Any) -> Any:
    return view.reshape(x, shape[0] if len(shape) == 1 else shape)


def _transpose(x: Any, *axes: Any) -> Any:
    return view.transpose(x, axes[0] if len(axes) == 1 and axes[0] != 0 else axes or None)


_REDUCTIONS = "sum prod mean var std max min any all argmax argmin cumsum argsort"
Node.methods.update(
    {name: getattr(reduction, name) for name in _REDUCTIONS.split()},
    reshape=_reshape,
    transpose=_transpose,
    astype=elementwise.astype,
    swapaxes=view.swapaxes,
    squeeze=view.squeeze,
    ravel=view.ravel,
    flatten=view.ravel,
    clip=elementwise.clip,
    take=indexing.take,
    dot=contraction.dot,
    copy=lambda x: prim("copy", x),
)
Node.properties.update(
    T=view.transpose,
    mT=lambda x: view.swapaxes(x, -1, -2),
    shape=lambda x: prim("shape", x),
    size=lambda x: prim("size", x),
    ndim=lambda x: prim("ndim", x),
    dtype=elementwise.DTypeOf,
)
