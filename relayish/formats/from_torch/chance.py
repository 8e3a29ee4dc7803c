"""torch's random functions, each in terms of uniform or normal noise from `ry.random`.

The trace and the plain run that it is compared with both go through these definitions. For the
comparison both get their keys by line, so the model must give just what torch does with that noise.
"""

from __future__ import annotations

import math
import zlib
from collections import Counter
from collections.abc import Callable
from contextvars import Context
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode, handle_torch_function, redispatch_function

from relayish.formats.from_torch import places
from relayish.formats.from_torch.naming import name_of
from relayish.ops import randomness

Noise = Callable[[str, Any], Any]
"""Of a kind, and like a tensor."""
_UNSEEDED = 0x72656C6179


def _floats(like: Any) -> Any:
    return like if like.is_floating_point() else like.float()


def _normal(noise: Noise, mean: Any = 0.0, std: Any = 1.0, size: Any = None, **options: Any) -> Any:
    like = mean + std if size is None else torch.zeros(size, **options)
    return noise("normal", like) * std + mean


def _integers(noise: Noise, like: Any, low: Any, high: Any = None) -> Any:
    low, high = (0, low) if high is None else (low, high)
    return (noise("uniform", like.double()) * (high - low)).floor().add(low).to(like.dtype)


def _randint(noise: Noise, *args: Any, dtype: Any = None, **options: Any) -> Any:
    *bounds, size = (*args, *(options.pop(k) for k in ("low", "high", "size") if k in options))
    return _integers(noise, torch.zeros(size, dtype=dtype or torch.int64, **options), *bounds)


def _randint_like(noise: Noise, input: Any, *bounds: Any, **options: Any) -> Any:
    bounds += tuple(options.pop(key) for key in ("low", "high") if key in options)
    return _integers(noise, torch.zeros_like(input, **options), *bounds)


def _randperm(noise: Noise, n: Any, dtype: Any = torch.int64, **options: Any) -> Any:
    return noise("uniform", torch.zeros(n, dtype=torch.float64, **options)).argsort().to(dtype)


def _uniform(noise: Noise, x: Any, low: Any = 0.0, to: Any = 1.0, **named: Any) -> Any:
    low = named.get("from", low)
    return noise("uniform", x) * (to - low) + low


def _cauchy(noise: Noise, x: Any, median: Any = 0.0, sigma: Any = 1.0) -> Any:
    return (math.pi * (noise("uniform", x) - 0.5)).tan() * sigma + median


def _waits(noise: Noise, like: Any) -> Any:
    """Exponentially distributed, and never 0."""
    return -noise("uniform", _floats(like)).clamp(min=2**-24).log()


def _multinomial(noise: Noise, input: Any, num_samples: Any, replacement: bool = False) -> Any:
    """The classes in the order in which their clocks ring, each at a rate that is its weight."""
    torch._assert((input >= 0).all() & (input.sum(-1) > 0).all(), "these weights are not valid")
    if not replacement:
        return (input / _waits(noise, input)).topk(num_samples, -1).indices
    rates = input.unsqueeze(-2).expand(*input.shape[:-1], num_samples, input.shape[-1])
    return (rates / _waits(noise, rates)).argmax(-1)


def _bernoulli(noise: Noise, input: Any, p: Any = None) -> Any:
    return (noise("uniform", _floats(input)) < (input if p is None else p)).to(input.dtype)


def _dropout(noise: Noise, input: Any, p: float, train: bool) -> Any:
    return input * _bernoulli(noise, input, 1 - p) * (p < 1 and 1 / (1 - p))


DRAWS: dict[str, Callable[..., Any]] = {
    "rand": lambda noise, *size, **kw: noise("uniform", torch.zeros(*size, **kw)),
    "randn": lambda noise, *size, **kw: noise("normal", torch.zeros(*size, **kw)),
    "rand_like": lambda noise, x, **kw: noise("uniform", torch.zeros_like(x, **kw)),
    "randn_like": lambda noise, x, **kw: noise("normal", torch.zeros_like(x, **kw)),
    "randint": _randint,
    "randint_like": _randint_like,
    "randperm": _randperm,
    "normal": _normal,
    "bernoulli": _bernoulli,
    "multinomial": _multinomial,
    "dropout": _dropout,
}
_FILLS: dict[str, Callable[..., Any]] = {
    "normal": lambda noise, x, mean=0.0, std=1.0: noise("normal", x) * std + mean,
    "uniform": _uniform,
    "exponential": lambda noise, x, lambd=1.0: _waits(noise, x) / lambd,
    "log_normal": lambda noise, x, mean=1.0, std=2.0: (noise("normal", x) * std + mean).exp(),
    "cauchy": _cauchy,
    "bernoulli": lambda noise, x, p=0.5: _bernoulli(noise, x, p),
    "dropout": _dropout,
}
"""The methods that fill their tensor."""


def noise_like(like: Any, kind: str, key: int, is_seeded: bool) -> Any:
    """A function of torch's own kind, which the tracer has a rule for."""
    if torch._C._is_torch_function_mode_enabled():
        return handle_torch_function(noise_like, (like,), like, kind, key, is_seeded)
    dtype = np.float64 if like.dtype == torch.float64 else np.float32
    # In a context of its own, since the trace may be staging a loop.
    drawn = Context().run(getattr(randomness, kind), np.int64(key), tuple(like.shape), dtype)
    return torch.from_numpy(np.array(drawn)).to(like.dtype)


class Chance:
    """For one run of `forward`."""

    def __init__(self) -> None:
        torch.default_generator.manual_seed(_UNSEEDED)
        self._draws = Counter[tuple[bool, int]]()

    @property
    def has_drawn(self) -> bool:
        return bool(self._draws)

    def drawn(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], Any] | None:
        """What stands for this call, if it draws random numbers."""
        name, kwargs = name_of(func), dict(kwargs)
        definition = (_FILLS if name.mutates else DRAWS).get(name.base)
        if definition is None or hasattr(func, "__code__"):
            return None
        if name.base == "dropout" and not (args[2] if args[2:] else kwargs["train"]):
            return None
        seed = (kwargs.pop("generator", None) or torch.default_generator).initial_seed()
        target = args[0] if name.mutates else kwargs.pop("out", None)

        def noise(kind: str, like: Any) -> Any:
            is_seeded, span = seed != _UNSEEDED, places.user_span()
            source = seed if is_seeded else f"{span.file}:{span.line}"
            stream = zlib.crc32(str(source).encode()) >> 1
            self._draws[is_seeded, stream] += 1
            key = randomness.replayed(stream, self._draws[is_seeded, stream])
            return noise_like(like, kind, key, is_seeded)

        def draw() -> Any:
            made = definition(noise, *args, **kwargs)
            return made if target is None else target.copy_(made)

        return draw


class Replayed(TorchFunctionMode):
    """Plain torch, with the noise that the model has while it is compared."""

    def __init__(self) -> None:
        super().__init__()
        self.chance = Chance()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if draw := self.chance.drawn(func, args, kwargs or {}):
            return draw()
        if hasattr(func, "__code__") and func is not noise_like:
            with self:
                return redispatch_function(func, types, args, kwargs or {})
        return func(*args, **(kwargs or {}))
