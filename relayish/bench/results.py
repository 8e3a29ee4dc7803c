"""What a run measured, and the figures that follow from it. Times are in seconds."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

OWN = "relayish"


@dataclass
class Entry:
    """One engine on one case.

    `status` is "ok", "missing", "unsupported", "failed" or "wrong"; `reason` says why. A `variant`
    is relayish on another spelling of the model, and is no peer.
    """

    engine: str
    status: str = "ok"
    reason: str = ""
    error: float | None = None
    samples: list[float] = field(default_factory=list)
    busy_cores: float | None = None
    cold_start: float | None = None
    warm_start: float | None = None
    peak_memory: int | None = None
    variant: bool = False

    @property
    def median(self) -> float | None:
        return float(np.median(self.samples)) if self.status == "ok" and self.samples else None

    @property
    def spread(self) -> float | None:
        """The interquartile range of the rounds, as a share of the median."""
        if not self.median or len(self.samples) < 2:
            return None
        low, high = np.percentile(self.samples, [25, 75])
        return float(high - low) / self.median


@dataclass
class Result:
    """One case. `entries` starts with relayish's. `flops` counts the products of one call."""

    name: str
    sizes: str
    flops: float
    entries: list[Entry]
    note: str = ""

    @property
    def own(self) -> Entry:
        return self.entries[0]

    @property
    def spellings(self) -> list[Entry]:
        """All of relayish's entries."""
        return [self.own, *(entry for entry in self.entries if entry.variant)]

    @property
    def fastest_peer(self) -> Entry | None:
        timed = [entry for entry in self.entries[1:] if entry.median and not entry.variant]
        return min(timed, key=lambda entry: entry.median or 0.0, default=None)

    def ratio(self, entry: Entry) -> float | None:
        """How many times as fast as the fastest peer: below 1 is a loss."""
        peer = self.fastest_peer
        return peer.median / entry.median if peer and peer.median and entry.median else None

    def share(self, entry: Entry, peak: float | None) -> float | None:
        return self.flops / entry.median / peak if self.flops and entry.median and peak else None


@dataclass
class Report:
    processor: str
    cores: int
    threads: int
    rounds: int
    peak_flops: float | None = None
    instructions: str | None = None
    """Those of relayish's integer products, if any model has them."""
    versions: dict[str, str] = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        plain = asdict(self)
        for result, written in zip(self.results, plain["results"], strict=True):
            written["fastest_peer"] = result.fastest_peer and result.fastest_peer.engine
            written["ratio"] = result.ratio(result.own)
            for entry, fields in zip(result.entries, written["entries"], strict=True):
                fields |= {
                    "median": entry.median,
                    "spread": entry.spread,
                    "ratio": result.ratio(entry),
                    "share_of_peak": result.share(entry, self.peak_flops),
                }
        return plain
