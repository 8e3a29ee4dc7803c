"""A Python list that a kept loop appends to, so that only the model knows its length."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from relayish import ops
from relayish.formats.from_torch.aliases import element_of
from relayish.formats.from_torch.flow.plans import Site
from relayish.formats.importing import Traced
from relayish.ir.graph import prim
from relayish.ir.lists import Cons

if TYPE_CHECKING:
    from relayish.formats.from_torch.flow.regions import Flow


class Growing(list[Any]):
    """It holds the example's items. `value` is the model's list, which has the last one first."""

    def __init__(self, flow: Flow, site: Site, items: list[Any], value: Traced) -> None:
        super().__init__(items)
        self.flow, self.site, self.value = flow, site, value

    @classmethod
    def of(cls, flow: Flow, site: Site, items: list[Any]) -> Growing:
        made = cls(flow, site, [], flow.tracer.staged(list))
        made.extend(items)
        return made

    @property
    def examples(self) -> list[Any]:
        return list.copy(self)

    def _with(self, items: list[Any], make: Callable[[], Any]) -> Growing:
        value = self.value if self.flow.tracer.passive else self.flow.tracer.staged(make)
        return Growing(self.flow, self.site, items, value)

    def become(self, other: Growing) -> None:
        list.__setitem__(self, slice(None), other.examples)
        self.value = other.value

    def in_order(self) -> Any:
        return ops.unstack(self.value, reverse=True)

    def _refuse(self, what: str) -> None:
        if not self.flow.tracer.passive:
            raise self.flow.misuse(self.site, f"a list that it appends to {what}")

    def append(self, item: Any) -> None:
        def longer() -> Any:
            if not isinstance(item, torch.Tensor | int | float):
                self._refuse(f"holds a {type(item).__name__}")
            (head,), tail = self.flow.tracer.b.join_items([self.flow.value(item)], self.value)
            return Cons(head, tail)

        self.become(self._with([*self.examples, item], longer))

    def extend(self, items: Any) -> None:
        for item in items:
            self.append(item)

    def __iadd__(self, items: Any) -> Growing:
        self.extend(items)
        return self

    def __add__(self, items: Any) -> Growing:
        return self.copy().__iadd__(items)

    def __radd__(self, items: Any) -> Growing:
        return (self[::-1] + items[::-1])[::-1]

    def copy(self) -> Growing:
        return Growing(self.flow, self.site, self.examples, self.value)

    def reverse(self) -> None:
        self.become(self[::-1])

    def __reversed__(self) -> Any:
        return self[::-1]

    def insert(self, at: Any, item: Any) -> None:
        if type(at) is not int or at:
            self._refuse("is inserted into")
            return super().insert(at, item)
        return self.become([item] + self)

    def pop(self, at: Any = -1) -> Any:
        if type(at) is not int or at not in (0, -1):
            self._refuse("loses an item from its middle")
            return super().pop(at)
        item = self[at]
        self.become(self[:-1] if at else self[1:])
        return item

    def __getitem__(self, at: Any) -> Any:
        flow = self.flow
        if isinstance(at, slice):
            if at == slice(None, None, -1):
                return self._with(self.examples[::-1], self.in_order)
            if any(type(n) not in (int, type(None)) for n in (at.start, at.stop, at.step)):
                self._refuse("is sliced at a size")
            sliced = lambda: ops.unstack(ops.stack(self.in_order())[at], reverse=True)  # noqa: E731
            return self._with(self.examples[at], sliced)
        at = at.item() if isinstance(at, torch.Tensor) else at
        example = self.examples[flow.example(at)]
        if flow.tracer.passive:
            return example
        return flow.standing_for(
            flow.tracer.staged(lambda: self.value[-1 - flow.value(at)]), example
        )

    def length(self) -> Any:
        count, tracer = list.__len__(self), self.flow.tracer
        if tracer.passive:
            return count
        return self.flow.standing_for(tracer.staged(lambda: prim("len", self.value)), count)

    def joined(
        self, function: Any, dim: int = 0, *, axis: int | None = None, **options: Any
    ) -> Any:
        """What `torch.stack`, `torch.cat` or `torch.tensor` makes of it."""
        flow, name, dim = self.flow, function.__name__, dim if axis is None else axis
        if name not in ("stack", "cat", "concat", "concatenate", "tensor", "as_tensor"):
            self._refuse(f"is given to `{name}`")
        with flow.untraced():
            given = [flow.example(item) for item in self.examples]
            example = function(given, **options) if "tensor" in name else function(given, dim)
            dtype = np.dtype(element_of(example))

        def made() -> Any:
            if "cat" in name:
                return ops.concatenate(self.in_order(), dim)
            rows = ops.astype(ops.stack(self.in_order()), dtype)
            return ops.moveaxis(rows, 0, dim) if dim else rows

        return flow.standing_for(flow.tracer.staged(made), example)

    def __iter__(self) -> Iterator[Any]:
        self._refuse("is read whole by Python")
        return super().__iter__()

    def __len__(self) -> int:
        self._refuse("is measured by Python")
        return super().__len__()


def _refusing(name: str) -> Callable[..., Any]:
    def method(self: Growing, *args: Any, **kwargs: Any) -> Any:
        self._refuse(f"meets `{name}`")
        return getattr(list, name)(self, *args, **kwargs)

    return method


for _name in ("setitem", "delitem", "contains", "eq", "ne", "mul", "rmul", "imul"):
    setattr(Growing, f"__{_name}__", _refusing(f"__{_name}__"))
for _name in ("clear", "count", "index", "remove", "sort"):
    setattr(Growing, _name, _refusing(_name))
