"""Numbers that the model computes, as `forward` sees them: sizes, and the results of `.item()`.

They pass for torch's own symbolic numbers, which its functions accept. Arithmetic keeps them
symbolic. Python gets a real number only by way of `Observer`, so no dependence goes unseen.
`is` and `type` ask nothing of an object, so a number that may meet them is made a real one.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch

from relayish import ops
from relayish.formats.importing import Builder, Traced
from relayish.ir import dtypes as dt
from relayish.ir.graph import Node

DTYPES = {bool: dt.BOOL, int: dt.INT64, float: dt.FLOAT64}


class Observer(Protocol):
    b: Builder
    passive: bool

    def staged(self, make: Callable[[], Any]) -> Traced: ...
    def observe(self, scalar: Scalar, as_condition: bool = False) -> Any: ...
    def shown(self, scalar: Scalar) -> Any: ...
    def handed_out(self, scalar: Any) -> Any: ...


def as_dtype(b: Builder, operand: Any, dtype: str) -> Traced:
    if not isinstance(operand, Node):
        with np.errstate(all="ignore"):
            return b.constant(np.asarray(operand).astype(dtype))
    value = b.value(operand)
    return value if value.element == dtype else b.value(ops.astype(value, np.dtype(dtype)))


def _method(plain: Callable[..., Any], staged: Any = None, swapped: bool = False) -> Any:
    def method(self: Scalar, *others: Any) -> Any:
        if not all(isinstance(other, Scalar | int | float | np.number) for other in others):
            return NotImplemented
        operands = (*others, self) if swapped else (self, *others)
        examples = [n.example if isinstance(n, Scalar) else np.asarray(n).item() for n in operands]
        example, tracer = plain(*examples), self.tracer
        if tracer.passive:
            return example
        kinds = {type(n) for n in (example, *examples)}
        dtype = DTYPES[next(kind for kind in (float, int, bool) if kind in kinds)]

        def make() -> Traced:
            values = [n.value if isinstance(n, Scalar) else n for n in operands]
            result = (staged or plain)(*(as_dtype(tracer.b, n, dtype) for n in values))
            return as_dtype(tracer.b, result, DTYPES[type(example)])

        parts = [n for n in operands if isinstance(n, Scalar)]
        sizes = frozenset(size for part in parts for size in part.sizes)
        for part in parts:
            part.used = True
        made = scalar(tracer, tracer.staged(make), example, sizes, any(n.of_data for n in parts))
        return tracer.handed_out(made)

    return method


class Scalar:
    """`sizes` are the tensors' sizes that it comes from; `of_data`, that their elements count."""

    def __init__(
        self, tracer: Observer, value: Traced, example: Any, sizes: frozenset[Any], of_data: bool
    ) -> None:
        self.tracer, self.value, self.example = tracer, value, example
        self.sizes, self.of_data = sizes, of_data
        self.node = _Node(self)
        self.used = False
        """Whether tracing has seen anything read it."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(size, int)` holds, as it does when the module runs by itself."""
        return type(self.example)

    def __bool__(self) -> bool:
        truth = self if type(self.example) is bool else self != 0
        return bool(self.tracer.observe(truth, True) if isinstance(truth, Scalar) else truth)

    def __index__(self) -> int:
        return operator.index(self.tracer.observe(self))

    def __int__(self) -> int:
        return int(self.tracer.observe(self))

    def __float__(self) -> float:
        return float(self.tracer.observe(self))

    def __hash__(self) -> int:
        return hash(self.tracer.observe(self))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.tracer.observe(self), dtype)

    def __repr__(self) -> str:
        return repr(self.tracer.shown(self))

    def __format__(self, spec: str) -> str:
        return format(self.tracer.shown(self), spec)

    def __deepcopy__(self, memo: Any) -> Scalar:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.example), (self.tracer.observe(self),)

    def __copy__(self) -> Scalar:
        return self

    def __round__(self, digits: int | None = None) -> Any:
        if digits is not None:
            return round(self.tracer.observe(self), digits)
        return _method(round, ops.rint)(self) if type(self.example) is float else self

    def __floor__(self) -> Any:
        return _method(math.floor, ops.floor)(self) if type(self.example) is float else self

    def __ceil__(self) -> Any:
        return _method(math.ceil, ops.ceil)(self) if type(self.example) is float else self

    def __trunc__(self) -> Any:
        return _method(math.trunc, lambda x: x)(self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __sym_max__(self, other: Any) -> Any:
        return _method(max, ops.maximum)(self, other)

    def __sym_min__(self, other: Any) -> Any:
        return _method(min, ops.minimum)(self, other)

    def __sym_not__(self) -> Any:
        return _method(operator.not_, ops.logical_not)(self)

    def __sym_float__(self) -> Any:
        return _method(float, lambda x: x)(self)


for _name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"]:
    setattr(Scalar, f"__{_name}__", _method(getattr(operator, f"__{_name}__")))
    setattr(Scalar, f"__r{_name}__", _method(getattr(operator, f"__{_name}__"), swapped=True))
for _name in ["eq", "ne", "lt", "le", "gt", "ge", "neg", "abs"]:
    setattr(Scalar, f"__{_name}__", _method(getattr(operator, _name)))


class _Node:
    """What torch asks of a symbolic number when it needs its value."""

    def __init__(self, owner: Scalar) -> None:
        self.owner = owner

    def expect_true(self, *place: Any) -> bool:
        self.owner.used = True
        return self.owner.example is True

    def guard_int(self, *place: Any) -> Any:
        return self.owner.tracer.observe(self.owner)

    def is_int(self) -> bool:
        return type(self.owner.example) is int

    guard_float = guard_bool = int_ = maybe_as_int = constant_int = guard_int


class _Int(Scalar, torch.SymInt):
    pass


class _Float(Scalar, torch.SymFloat):
    pass


class _Bool(Scalar, torch.SymBool):
    pass


def scalar(
    tracer: Observer,
    value: Traced,
    example: Any,
    sizes: frozenset[Any] = frozenset(),
    of_data: bool = False,
) -> Any:
    """A symbolic number, or the plain one if the model cannot make it differ."""
    if value.constant is not None:
        return example
    kind = {bool: _Bool, int: _Int, float: _Float}[type(example)]
    return kind(tracer, value, example, sizes, of_data)
