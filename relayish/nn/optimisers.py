"""SGD and Adam, by PyTorch's formulas, as functions from weights and a state to the next ones.

Coefficients are worked out in float64, and each tensor is then updated in its own dtype.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, fields
from functools import cached_property
from typing import Any

from relayish import ops
from relayish.diagnostics import error
from relayish.dsl.statics import at_read_time
from relayish.ir import graph
from relayish.ir.data import Record
from relayish.ir.linker import Definition
from relayish.ir.types import float64, int64
from relayish.nn.definitions import Wiring
from relayish.nn.options import is_number
from relayish.ops import leafwise as each

_CLIP_EPS = 1e-6  # PyTorch's
_Check = tuple[Callable[[Any], bool], str]
_SIZE: _Check = lambda v: is_number(v) and 0 <= v < math.inf, "a number that is not negative"
_LIMIT: _Check = lambda v: v is None or (is_number(v) and v > 0), "a positive number, or None"
_FLAG: _Check = lambda v: isinstance(v, bool), "True or False"
_CHECKS: dict[str, _Check] = {
    **dict.fromkeys(("lr", "weight_decay", "momentum", "eps"), _SIZE),
    **dict.fromkeys(("clip_norm", "clip_value"), _LIMIT),
    **dict.fromkeys(("nesterov", "decoupled_weight_decay"), _FLAG),
    "betas": (
        lambda v: isinstance(v, tuple) and len(v) == 2 and all(_SIZE[0](b) and b < 1 for b in v),
        "two numbers from 0 up to, but not including, 1",
    ),
}


def _plain(value: Any) -> Any:
    """NumPy's scalars as Python's, and a list as a tuple."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.item() if getattr(value, "shape", None) == () else value


@dataclass(frozen=True)
class _Optimiser:
    lr: float = 1e-3
    _: KW_ONLY
    weight_decay: float = 0.0
    clip_norm: float | None = None
    clip_value: float | None = None

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            object.__setattr__(self, name, value := _plain(getattr(self, name)))
            valid, wanted = _CHECKS[name]
            if not valid(value):
                raise self._refusal(f"`{name}` must be {wanted}, not {value!r}")

    def __getstate__(self) -> dict[str, Any]:
        """The settings, without the functions that were made from them."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def _refusal(self, cause: str) -> Exception:
        return error("bad-attribute", f"in `{type(self).__name__}`, {cause}", graph.here())

    @cached_property
    def init(self) -> Definition:
        """`init(w)`: the first state for these weights. Its `step` counts the updates."""

        def init(w: Any) -> Any:
            averages = {name: each.all_zeros(w) for name in self._averages()}
            return Record(step=ops.astype(0, int64), **averages)

        return Wiring(init)

    @cached_property
    def update(self) -> Definition:
        """`update(w, gradient, state, lr=None)`: the next `(w, state)`. `lr` is for a schedule."""

        def update(w: Any, gradient: Any, state: Any, lr: Any = None) -> Any:
            hint = "the state comes from this optimiser's `init`"
            state = graph.prim(
                "with_fields", state, needed=("step", *self._averages()), optional=(), hint=hint
            )
            step = state["step"] + 1
            rate = self.lr if lr is None else ops.astype(lr, float64)
            w, averages = self._moved(w, self._clipped(gradient), state, step, rate)
            return w, Record(step=step, **dict(zip(self._averages(), averages, strict=True)))

        return Wiring(update)

    def _clipped(self, gradient: Any) -> Any:
        if self.clip_value is not None:
            gradient = each.all_clipped(gradient, self.clip_value)
        if self.clip_norm is not None:
            norm = ops.sqrt(each.sum_of_squares(gradient))
            gradient = each.all_scaled(
                gradient, ops.minimum(self.clip_norm / (norm + _CLIP_EPS), 1)
            )
        return gradient

    def _decayed(self, gradient: Any, w: Any) -> Any:
        return (
            each.all_blended(w, gradient, self.weight_decay, 1) if self.weight_decay else gradient
        )

    def _averages(self) -> tuple[str, ...]:
        """The state's fields that are built like the weights."""
        raise NotImplementedError

    def _moved(self, w: Any, gradient: Any, state: Any, step: Any, rate: Any) -> tuple[Any, Any]:
        raise NotImplementedError


@at_read_time
@dataclass(frozen=True, kw_only=True)
class SGD(_Optimiser):
    """`torch.optim.SGD`, after clipping. A model can call its `init` and `update`."""

    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and not self.momentum:
            raise self._refusal("`nesterov` needs a `momentum` above 0")

    def _averages(self) -> tuple[str, ...]:
        return ("momentum",) if self.momentum else ()

    def _moved(self, w: Any, gradient: Any, state: Any, step: Any, rate: Any) -> tuple[Any, Any]:
        gradient = self._decayed(gradient, w)
        if not self.momentum:
            return each.all_blended(w, gradient, 1, -rate), ()
        way = velocity = each.all_blended(state["momentum"], gradient, self.momentum, 1)
        if self.nesterov:
            way = each.all_blended(velocity, gradient, self.momentum, 1)
        return each.all_blended(w, way, 1, -rate), (velocity,)


@at_read_time
@dataclass(frozen=True, kw_only=True)
class Adam(_Optimiser):
    """`torch.optim.Adam`, after clipping. A model can call its `init` and `update`."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    decoupled_weight_decay: bool = False

    def _averages(self) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def _moved(self, w: Any, gradient: Any, state: Any, step: Any, rate: Any) -> tuple[Any, Any]:
        kept = 1 - rate * self.weight_decay if self.decoupled_weight_decay else 1
        if not self.decoupled_weight_decay:
            gradient = self._decayed(gradient, w)
        (first, second), count = self.betas, ops.astype(step, float64)
        mean = each.all_blended(state["exp_avg"], gradient, first, 1 - first)
        square = each.all_squares_blended(state["exp_avg_sq"], gradient, second, 1 - second)
        # Both corrections for the averages' start at zero go into numbers, not into tensors.
        root = ops.sqrt(1 - second**count)
        way = each.all_over_roots(mean, square, self.eps * root)
        return each.all_blended(w, way, kept, -rate * root / (1 - first**count)), (mean, square)
