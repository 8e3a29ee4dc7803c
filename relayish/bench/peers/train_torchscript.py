"""TorchScript, forward and backward, for the cell that torch has no fused layer for."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import train_torch

version = train_torch.version


def _run(xs: Tensor, w_ih: Tensor, w_hh: Tensor, norms: list[Tensor]) -> tuple[Tensor]:
    gates, hidden = w_hh.shape
    h = torch.zeros(xs.shape[1], hidden)
    c, ys = h, []
    inputs = functional.layer_norm(functional.linear(xs, w_ih), [gates], norms[0], norms[1])
    for projected in inputs.unbind(0):
        from_state = functional.layer_norm(functional.linear(h, w_hh), [gates], norms[2], norms[3])
        i, f, g, o = (projected + from_state).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * functional.layer_norm(c, [hidden], norms[4], norms[5]).tanh()
        ys.append(h)
    return (torch.stack(ys),)


def layernorm_lstm(w: Any, sizes: Any) -> Callable[..., Any]:
    cell, run = w["cell"], torch.jit.script(_run)
    norms = [cell[f"norm_{n}"][part] for n in ("ih", "hh", "c") for part in ("weight", "bias")]
    return lambda xs: run(xs, cell["weight_ih"], cell["weight_hh"], norms)


load = functools.partial(train_torch.load, models={"layernorm_lstm": layernorm_lstm})
