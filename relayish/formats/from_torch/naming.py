"""One name for the many spellings of a torch function: `torch.add`, `x.add_`, `x + y`, `x += y`."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

_OPERATORS = {
    "add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "div": "div", "pow": "pow",
    "floordiv": "floor_divide", "mod": "remainder", "matmul": "matmul", "and": "bitwise_and",
    "or": "bitwise_or", "xor": "bitwise_xor", "invert": "bitwise_not", "neg": "neg", "abs": "abs",
    "eq": "eq", "ne": "ne", "lt": "lt", "le": "le", "gt": "gt", "ge": "ge",
}  # fmt: skip
_RESHAPING = {"squeeze", "unsqueeze", "transpose", "t", "swapaxes", "swapdims"}
_UNCHANGING = {"requires_grad_", "detach_", "share_memory_"}


@dataclass(frozen=True)
class Name:
    base: str
    mutates: bool = False
    swapped: bool = False
    is_method: bool = False

    @property
    def reshapes(self) -> bool:
        """Whether it changes a tensor's shape in place, and leaves its memory alone."""
        return self.mutates and self.base in _RESHAPING

    @property
    def is_predicate(self) -> bool:
        """Whether it asks what kind of tensor this is."""
        asks = self.base.lstrip("_").startswith(("is_", "has_"))
        return asks and self.base not in ("is_nonzero", "is_same_size")


def name_of(func: Any) -> Name:
    name = getattr(getattr(func, "overloadpacket", func), "__name__", repr(func))
    if name in ("__get__", "__set__"):
        owner = func.__self__
        own = getattr(owner, "fget", owner).__name__
        if name == "__set__" and own not in ("requires_grad", "grad"):
            return Name(f"{own} = ...", mutates=True)
        return Name(own)
    if name in _UNCHANGING:
        return Name("detach")
    if name == "__setitem__":
        return Name(name, mutates=True)
    if name.startswith("__"):
        word = name.strip("_")
        if word in _OPERATORS:
            return Name(_OPERATORS[word])
        if word[0] in "ir" and word[1:] in _OPERATORS:
            return Name(_OPERATORS[word[1:]], word[0] == "i", word[0] == "r")
        return Name(name)
    base = name.removesuffix("_").removeprefix("special_")
    return Name(base, name.endswith("_"), is_method=inspect.ismethoddescriptor(func))
