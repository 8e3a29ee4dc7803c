"""The table of rules, and what a rule may ask about the call that it translates."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from relayish import ops
from relayish.formats.from_torch.aliases import Lost, Refused, element_of
from relayish.formats.from_torch.naming import Name
from relayish.formats.from_torch.nesting import leaves, mapped
from relayish.formats.from_torch.scalars import Scalar, as_dtype
from relayish.formats.importing import Traced
from relayish.ir import dtypes as dt
from relayish.ops.broadcasting import stretch

if TYPE_CHECKING:
    from relayish.formats.from_torch.tracer import Tracer

# The first three show in the example's result, and the others do not change any number.
_DROPPED = {
    "dtype", "out", "layout", "device", "requires_grad", "pin_memory", "memory_format",
    "non_blocking", "copy",
}  # fmt: skip
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_ADVICE = {
    "numpy": "keep it a tensor: what NumPy does cannot be traced",
    "__array__": "keep it a tensor: what NumPy does cannot be traced",
}


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    signature: inspect.Signature
    whole: bool
    """Whether it also stands for a function that torch writes in Python, which is else entered."""


RULES: dict[str, Rule] = {}


def rule(names: str, *, whole: bool = False) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        entry = Rule(function, inspect.signature(function), whole)
        RULES.update(dict.fromkeys(names.split(), entry))
        return function

    return register


class Operand(Traced):
    """An argument of the call, with the symbolic number or the hollow tensor of the example."""

    __slots__ = ("example", "example_shape")

    def __init__(self, value: Traced, example: Any, shape: tuple[int, ...] | None = None) -> None:
        super().__init__(value.atom, value._folder)
        self.example = example
        self.example_shape = tuple(getattr(example, "shape", ())) if shape is None else shape


def listed(items: Sequence[Any], keyword: Any = None) -> list[Any]:
    """Sizes or axes, which torch takes one by one, as a sequence, or by keyword."""
    if keyword is not None:
        items = (keyword,)
    return list(items[0] if len(items) == 1 and isinstance(items[0], tuple | list) else items)


def _by_position(name: str, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """One rule serves functions whose parameters torch names differently."""
    packet = getattr(torch.ops.aten, name, None)
    for overload in packet.overloads() if packet else ():
        rest = getattr(packet, overload)._schema.arguments[len(args) :]
        given = itertools.takewhile(lambda x: x.name in kwargs and not x.kwarg_only, rest)
        if moved := [parameter.name for parameter in given]:
            left = {key: value for key, value in kwargs.items() if key not in moved}
            return [*args, *(kwargs[key] for key in moved)], left
    return args, kwargs


class Call:
    def __init__(self, tracer: Tracer, name: Name) -> None:
        self.tracer, self.b, self.name = tracer, tracer.b, name
        self.facts = tracer.facts
        self.result: Any = None
        """What torch gives for the example, with hollow tensors: only shapes and dtypes."""
        self._arguments: Callable[[], tuple[Any, Any]] | None = None

    def bind(self, args: Any, kwargs: Any) -> None:
        self._arguments = lambda: (args, kwargs)

    def bind_later(self, args: Any, kwargs: Any) -> None:
        """For a view of a constant, which needs its rule only if traced values are put into it."""
        operand = self.tracer.operand
        self._arguments = lambda: (mapped(operand, args), mapped(operand, kwargs))

    def values(self, first: Traced | None = None) -> list[Traced]:
        """One for each tensor of the result. `first` takes the place of the first argument."""
        name = self.name.base
        if name not in RULES:
            raise Refused(f"`{name}` is not supported", _ADVICE.get(name))
        if self._arguments is None:
            raise Lost
        args, kwargs = self._arguments()
        kwargs = {_NUMPY_NAMES.get(k, k): v for k, v in kwargs.items() if k not in _DROPPED}
        args = [arg for arg in args if not isinstance(arg, torch.dtype | torch.device)]
        if not args and "input" in kwargs:
            args = [kwargs.pop("input")]
        if first is not None:
            args[0] = Operand(first, args[0].example, args[0].example_shape)
        if self.name.swapped:
            args.reverse()
        if kwargs.keys() - RULES[name].signature.parameters.keys():
            args, kwargs = _by_position(name, args, kwargs)
        try:
            RULES[name].signature.bind(self, *args, **kwargs)
        except TypeError as cause:
            raise Refused(f"`{name}` is not supported with these arguments: {cause}") from None
        made = RULES[name].function(self, *args, **kwargs)
        return [self.b.value(node) for node in leaves(made)]

    def replay(self, position: int) -> Callable[[Traced], Traced]:
        return lambda parent: self.values(parent)[position]

    def refuse(self, what: str, hint: str | None = None) -> Refused:
        return Refused(f"`{self.name.base}` is not supported {what}", hint)

    @property
    def dtype(self) -> str:
        """That of the result."""
        return element_of(next(leaves(self.result, torch.Tensor)))

    def cast(self, x: Any, dtype: str | None = None) -> Any:
        value = as_dtype(self.b, x, dtype or self.dtype)
        return Operand(value, x.example, x.example_shape) if isinstance(x, Operand) else value

    def size(self, x: Any, axis: int) -> Any:
        x = self.b.value(x)
        known = x.dims[axis].value
        return self.b.value(x.shape[axis]) if known is None else known

    def number(self, n: Any) -> Any:
        """A size or a position, which may have been given as a tensor of one element."""
        if not isinstance(n, Traced):
            return n.item() if isinstance(n, np.generic) else n
        if n.constant is not None:
            return n.constant.item()
        n = self.b.value(ops.reshape(n, ())) if n.rank else n
        return as_dtype(self.b, n, dt.INT64) if n.element == dt.INT32 else n

    def fixed(self, option: Any) -> Any:
        """An option that the operator needs as a constant, so that tracing fixes it."""

        def plain(n: Any) -> Any:
            if not isinstance(number := self.number(n), Traced):
                return number
            if not isinstance(n.example, Scalar) or n.example.of_data:
                raise self.refuse("with an option that depends on a tensor's elements")
            self.tracer.guards.take(n.example)
            return n.example.example

        return mapped(plain, option)

    def fixed_size(self, x: Operand, axis: int) -> int:
        """A size that decides how many tensors there are, so that tracing fixes it."""
        size, example = self.size(x, axis), x.example_shape[axis]
        if isinstance(size, Traced):
            self.tracer.guards.take(Scalar(self.tracer, size, example, frozenset([size]), False))
        return example

    def aligned(self, *operands: Any, skip: int = 0) -> list[Any]:
        """Operands that broadcast. An open size that is 1 in the example may stretch, or not."""
        values = list(operands)
        ranks = [x.rank if isinstance(x, Traced) else 0 for x in operands]
        for axis in range(-max(ranks), -skip):
            some = [i for i, n in enumerate(ranks) if n >= -axis and values[i].dims[axis] != 1]
            dims = [values[i].dims[axis] for i in some]
            ones = [i for i in some if _example_size(operands[i], axis) == 1]
            if not ones or len(some) < 2 or (len(set(dims)) == 1 and not dims[0].unknown):
                continue
            others = [i for i in some if i not in ones][:1] or ones
            size = functools.reduce(ops.maximum, [self.size(values[i], axis) for i in others])
            for i in ones:
                values[i] = self.b.value(stretch(values[i], size, axis))
        return values

    def fitted(self, x: Any, sizes: Sequence[Any]) -> Any:
        """`x`, ready to broadcast to these sizes."""
        value = x
        for axis in range(-min(x.rank, len(sizes)) if isinstance(x, Traced) else 0, 0):
            own = x.dims[axis]
            differs = own.unknown or own != self.b.dim(sizes[axis])
            if own.value is None and differs and _example_size(x, axis) == 1:
                value = self.b.value(stretch(value, sizes[axis], axis))
        return value

    def promoted(self, *operands: Any, dtype: str | None = None) -> list[Any]:
        return self.aligned(*(self.cast(x, dtype) for x in operands))


def _example_size(x: Any, axis: int) -> int | None:
    return x.example_shape[axis] if isinstance(x, Operand) else None
