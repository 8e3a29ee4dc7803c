"""Lowers each primitive operator to control code and kernel calls, by family."""

from relayish.backend.operators import contraction, elementwise, gather, lists, views
from relayish.backend.operators.use import LOWERINGS, Use

__all__ = ["LOWERINGS", "Use", "contraction", "elementwise", "gather", "lists", "views"]
