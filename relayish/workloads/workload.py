"""What a factory gives, and what all the factories share: checked sizes and seeded values."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ParamSpec

import numpy as np

from relayish.diagnostics import error, suggest
from relayish.driver.binding import Binding
from relayish.ir.module import Module

P = ParamSpec("P")
_MOST_ELEMENTS = 2**31
_LARGEST_SIZE = 2**24
MOST_LAYERS = 1000


@dataclass(frozen=True, eq=False, repr=False)
class Workload:
    """A model with values to run it on: `ry.compile(w.module, w.params)(*w.inputs)`.

    It unpacks as `module, params, inputs`. `examples` lists tuples of inputs, of which `inputs` is
    the first; only a model whose cost depends on its data, such as `tree_lstm`, has several.
    """

    name: str
    module: Module
    params: dict[str, Any]
    examples: Sequence[tuple[Any, ...]]
    sizes: dict[str, int] = field(default_factory=dict)
    _build: Callable[[], Module] | None = field(default=None, kw_only=True)
    """Makes `module` again, and can be sent to another process."""

    @property
    def inputs(self) -> tuple[Any, ...]:
        return self.examples[0]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.module, self.params, self.inputs))

    def __repr__(self) -> str:
        return f"<Workload {self.name}({', '.join(f'{k}={v}' for k, v in self.sizes.items())})>"


def checked(
    function: Any,
    params: dict[str, Any],
    *examples: tuple[Any, ...],
    options: Mapping[str, Any] | None = None,
    sizes: Mapping[str, int] | None = None,
) -> Workload:
    """A workload whose weights and first inputs are known to fit. `options` are compiled in."""
    build = functools.partial(Module, function, options)
    module = build()
    Binding(module, params).check(examples[0])
    return Workload(module.name, module, params, examples, dict(sizes or {}), _build=build)


def whole_number(name: str, value: Any, least: int = 1, most: float = _LARGEST_SIZE) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        message = f"`{name}` must be a whole number of at least {least}, not {value!r}"
        raise error("bad-argument", message)
    if value > most:
        raise error("limit", f"`{name}` can be at most {most:,}, not {value:,}")
    return int(value)


def default_sizes(make: Callable[..., Workload]) -> dict[str, int]:
    """A factory's sizes are its arguments with an integer default, apart from the seed."""
    parameters = inspect.signature(make).parameters.values()
    return {p.name: p.default for p in parameters if type(p.default) is int and p.name != "seed"}


def factory(make: Callable[P, Workload]) -> Callable[P, Workload]:
    """Check a factory's arguments, and record its name and sizes in what it makes."""
    name, defaults = make.__name__, default_sizes(make)
    known = list(inspect.signature(make).parameters)

    @functools.wraps(make)
    def checking(*args: P.args, **kwargs: P.kwargs) -> Workload:
        takes = [f"`{name}` takes {', '.join(known)}"]
        if args:
            raise error("arity", f"`{name}` takes its sizes by name", notes=takes)
        for key, value in kwargs.items():
            if key not in known:
                message = f"`{name}` has no size `{key}`"
                raise error("bad-argument", message, hint=suggest(key, known), notes=takes)
            if key == "seed":
                whole_number(key, value, 0, math.inf)
            elif key in defaults:
                kwargs[key] = whole_number(key, value)
        made = make(*args, **kwargs)
        sizes: dict[str, Any] = {key: kwargs.get(key, size) for key, size in defaults.items()}
        return replace(made, name=name, sizes=sizes | made.sizes)

    return checking


class Seeded:
    """Reproducible float32 values. Weights and inputs come from separate streams, so that the
    weights do not change with the length or the batch."""

    def __init__(self, seed: int) -> None:
        self._weights, self.inputs = np.random.default_rng(seed).spawn(2)

    def uniform(self, shape: Sequence[int], bound: float, centre: float = 0.0) -> np.ndarray:
        """A weight within `bound` of `centre`."""
        values = _allocate(lambda: self._weights.random(shape, np.float32), shape)
        values *= 2 * bound
        values += centre - bound
        return values

    def normal(self, *shape: int) -> np.ndarray:
        """An input."""
        return _allocate(lambda: self.inputs.standard_normal(shape, np.float32), shape)

    def gumbel(self, *shape: int) -> np.ndarray:
        """An input of noise."""
        return _allocate(lambda: self.inputs.gumbel(size=shape).astype(np.float32), shape)

    def tokens(self, vocabulary: int, *shape: int) -> np.ndarray:
        """An input of int64 ids."""
        return _allocate(lambda: self.inputs.integers(vocabulary, size=shape), shape)


def _allocate(make: Callable[[], np.ndarray], shape: Sequence[int]) -> np.ndarray:
    too_large = f"these sizes need a tensor of shape {list(shape)}, which is too large"
    if math.prod(shape) >= _MOST_ELEMENTS:
        raise error("limit", too_large)
    try:
        return make()
    except MemoryError:
        raise error("limit", too_large) from None
