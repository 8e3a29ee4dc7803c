"""What the traces so far have shown of each loop and branch."""

from __future__ import annotations

import enum
from collections.abc import Hashable
from dataclasses import dataclass, field

from relayish.diagnostics import Span


class Retrace(BaseException):
    """The plans have changed. No `except` in `forward` may stop this."""


class Plan(enum.IntEnum):
    KEPT = 0
    PEELED = 1  # the first step is written out, since it starts from None or from a number
    WRITTEN_OUT = 2  # all of them are, but each may still leave
    IN_PYTHON = 3


@dataclass(frozen=True)
class Site:
    span: Span = field(compare=False)
    key: Hashable


@dataclass
class Plans:
    levels: dict[Site, Plan] = field(default_factory=dict)
    reasons: dict[Site, str] = field(default_factory=dict)
    leaving: set[Site] = field(default_factory=set)
    """The loops that an element can end."""
    kept: dict[Site, bool] = field(default_factory=dict)
    """What the latest trace kept, each with whether it is a loop."""
    unrolled: dict[Span, str] = field(default_factory=dict)
    """The loops that it had to write out, each with the reason."""
    sizes_vary: bool = False
    """Whether the example has a cache or an empty tensor, and so is unlike the calls to come."""
    changes: int = 0

    def lower(self, site: Site, plan: Plan, reason: str) -> Retrace:
        self.levels[site], self.reasons[site] = max(plan, self.levels.get(site, plan)), reason
        self.changes += 1
        return Retrace()

    def abandon(self, reason: str) -> bool:
        """After a failure with no known culprit. Whether there was anything to give up."""
        loops = [site for site, is_loop in self.kept.items() if is_loop]
        for site in loops or self.kept:
            is_first = loops and self.levels.get(site, Plan.KEPT) < Plan.WRITTEN_OUT
            self.lower(site, Plan.WRITTEN_OUT if is_first else Plan.IN_PYTHON, reason)
        return bool(self.kept)
