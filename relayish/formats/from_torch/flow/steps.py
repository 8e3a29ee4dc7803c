"""What a loop goes over, as counters and a way to make an item from them."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from relayish.formats.from_torch.flow.lists import Growing
from relayish.formats.from_torch.scalars import Scalar


class Counter(NamedTuple):
    """As a `range`, whose bounds may be symbolic. With no `stop` it never ends."""

    start: Any
    stop: Any = None
    step: int = 1

    def has(self, value: Any) -> Any:
        return value < self.stop if self.step > 0 else value > self.stop

    def length(self) -> Any:
        return torch.sym_max(-((self.start - self.stop) // self.step), 0)

    def backwards(self) -> Counter:
        last = self.stop - self.step if abs(self.step) == 1 else None
        last = self.start + (self.length() - 1) * self.step if last is None else last
        return Counter(last, self.start - self.step, -self.step)


@dataclass
class Steps:
    """`plain` gives what Python would have, and so fixes the length."""

    counters: Sequence[Counter]
    item: Callable[..., Any]
    plain: Callable[[], Any]

    @property
    def is_open(self) -> bool:
        return any(isinstance(n, Scalar) for counter in self.counters for n in counter)

    @property
    def is_counted(self) -> bool:
        """Whether its one counter is an item's position."""
        starts = [(type(c.start), c.step) for c in self.counters]
        return starts == [(int, 1)] and not self.counters[0].start

    def __iter__(self) -> Iterator[Any]:
        return iter(self.plain())

    def __len__(self) -> int:
        return len(self.plain())

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice) or not self.is_counted:
            return self.plain()[at]
        return self.item(at + self.counters[0].stop if type(at) is int and at < 0 else at)


FOREVER = Steps((), lambda: None, lambda: itertools.repeat(None))


def plain(value: Any) -> Any:
    return value.plain() if isinstance(value, Steps) else value


def of(items: Any) -> Steps | None:
    if isinstance(items, Growing):
        return Steps([Counter(0, items.length())], items.__getitem__, lambda: items)
    if isinstance(items, torch.Tensor) and items.dim():
        return Steps([Counter(0, items.size(0))], items.__getitem__, lambda: items)
    return items if isinstance(items, Steps) else None


def called(function: Any, *args: Any, **kwargs: Any) -> Any:
    """The steps that a call gives, or else its result."""

    def original() -> Any:
        return function(*map(plain, args), **kwargs)

    name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
    is_method, make = isinstance(owner, torch.Tensor), _MAKERS.get(name)
    if make is None or not (is_method or function in (*_BUILTINS, getattr(torch, name, None))):
        return original()
    try:
        made = make(*[owner] * is_method, *args, **kwargs)
    except TypeError:
        made = None
    return original() if made is None else Steps(*made, original)


Made = tuple[Sequence[Counter], Callable[..., Any]] | None


def _range(*bounds: Any) -> Made:
    numbers = [n.item() if isinstance(n, torch.Tensor) else n for n in bounds]
    if not 1 <= len(numbers) <= 3 or not all(isinstance(n, int) for n in numbers):
        return None
    start, stop, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    return ([Counter(start, stop, step)], lambda at: at) if (step := operator.index(step)) else None


def _enumerate(iterable: Any, start: Any = 0) -> Made:
    if (inner := of(iterable)) is None:
        return None
    return [Counter(start), *inner.counters], lambda n, *others: (n, inner.item(*others))


def _zip(*iterables: Any, strict: bool = False) -> Made:
    parts = [one for one in map(of, iterables) if one is not None]
    if len(parts) < len(iterables) or not parts or strict:
        return None

    def item(*values: Any) -> tuple[Any, ...]:
        given = iter(values)
        return tuple([x.item(*itertools.islice(given, len(x.counters))) for x in parts])

    return [counter for part in parts for counter in part.counters], item


def _reversed(sequence: Any) -> Made:
    inner = of(sequence)
    return (
        ([inner.counters[0].backwards()], inner.item)
        if inner is not None and len(inner.counters) == 1
        else None
    )


def _unbind(input: Any, dim: int = 0) -> Made:
    return [Counter(0, input.size(dim))], functools.partial(input.select, dim)


def _split(tensor: Any, split_size: Any, dim: int = 0) -> Made:
    if type(split_size) is not int or split_size < 1:
        return None
    whole = (slice(None),) * (dim % tensor.dim())
    if split_size == 1:
        return [Counter(0, tensor.size(dim))], lambda at: tensor.select(dim, at).unsqueeze(dim)
    counter = Counter(0, tensor.size(dim), split_size)
    return [counter], lambda at: tensor[(*whole, slice(at, at + split_size))]


def _chunk(input: Any, chunks: Any, dim: int = 0) -> Made:
    is_each = isinstance(chunks, Scalar) and (chunks == input.size(dim)) is True
    return _split(input, 1, dim) if is_each else None


_BUILTINS = (range, enumerate, zip, reversed)
_MAKERS: dict[str, Callable[..., Made]] = {
    make.__name__[1:]: make
    for make in (_range, _enumerate, _zip, _reversed, _unbind, _split, _chunk)
}
