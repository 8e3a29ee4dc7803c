"""Which of Python's and NumPy's own functions a model may call, and what each stands for."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from relayish import ops
from relayish.ir import graph
from relayish.ir.graph import Node
from relayish.ops.elementwise import DTypeOf
from relayish.ops.record import public

LIBRARIES = frozenset({"numpy", "torch", "jax", "jaxlib", "scipy", "relayish"})


def is_helper(value: Any) -> bool:
    """Whether this is a user's own function, which is read as if it had been decorated."""
    if not isinstance(value, FunctionType) or {"operands", "at_read_time"} & vars(value).keys():
        return False
    package = (value.__module__ or "").partition(".")[0]
    standard = package in sys.stdlib_module_names and value.__code__.co_filename.startswith(
        (sys.base_prefix, "<frozen")
    )
    return package not in LIBRARIES and not standard


@public
def rounded(a: Any, decimals: Any = 0) -> Any:
    if isinstance(decimals, int) and not decimals:
        return ops.rint(a)
    return ops.rint(ops.multiply(a, 10.0**decimals)) / 10.0**decimals


@public
def _array(object: Any, dtype: Any = None) -> Any:
    return graph.prim("copy", ops.array(object, dtype))


def _limits(kind: Any, names: tuple[str, ...]) -> Any:
    def limits(dtype: Any) -> Any:
        if not isinstance(dtype, DTypeOf):
            found = kind(dtype)
            return SimpleNamespace(**{n: np.asarray(getattr(found, n)).item() for n in names})
        attrs = {"of_floats": kind is np.finfo}
        fields = {n: graph.prim("dtype_limit", dtype.tensor, which=n, **attrs) for n in names}
        return Node(lambda lowering, node: lowering.atom(fields, node.span))

    return public(limits)


@functools.cache
def _numpy() -> dict[int, Callable[..., Any]]:
    # NumPy's `put_along_axis` changes its argument.
    pairs = [(getattr(np, n, None), getattr(ops, n)) for n in {*ops.__all__} - {"put_along_axis"}]
    for theirs, ours in ((np.linalg, ops.linalg), (np.fft, ops.fft)):
        pairs += [(getattr(theirs, name), getattr(ours, name)) for name in ours.__all__]
    pairs += [
        (np.lib.stride_tricks.sliding_window_view, ops.sliding_window_view),
        *((np.round, rounded), (np.around, rounded), (np.amax, ops.max), (np.amin, ops.min)),
        *((np.array, _array), (np.copy, _array), (np.fabs, ops.abs)),
        *((np.empty, ops.zeros), (np.empty_like, ops.zeros_like)),
        (np.finfo, _limits(np.finfo, ("min", "max", "eps", "tiny"))),
        (np.iinfo, _limits(np.iinfo, ("min", "max"))),
    ]
    return {id(theirs): ours for theirs, ours in pairs if callable(theirs)}


def from_numpy(function: Any) -> Any:
    """The operator for a function of NumPy's. Any other value is itself."""
    return _numpy().get(id(function), function) if callable(function) else function


TENSOR_METHODS: dict[str, Callable[..., Any]] = {
    "item": lambda x: graph.prim("item", x),
    "round": rounded,
    **{name: getattr(ops, name) for name in ("cumprod", "nonzero", "repeat", "trace")},
    **dict.fromkeys(("conj", "conjugate"), ops.conj),
}
"""Besides `Node.methods`. A record may have fields of these names, so only a call means these."""
