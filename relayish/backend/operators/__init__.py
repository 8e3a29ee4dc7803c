"""Lowers each primitive operator to control code and kernel calls, by family."""

from relayish.backend.operators import (
    contraction,
    effects,
    elementwise,
    factorisations,
    fourier,
    gather,
    lists,
    views,
)
from relayish.backend.operators.use import LOWERINGS, Use

__all__ = [
    "LOWERINGS",
    "Use",
    "contraction",
    "effects",
    "elementwise",
    "factorisations",
    "fourier",
    "gather",
    "lists",
    "views",
]
