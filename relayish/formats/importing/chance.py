"""The keys for a file's random operators."""

from __future__ import annotations

from typing import Any

import numpy as np

from relayish.formats.importing.builder import Builder
from relayish.ir.graph import prim


def key_for(b: Builder, seed: int | None) -> Any:
    """Without a seed, a new one each time that the model gets here. With one, the same at each
    call, but for each pass of a loop its own."""
    if seed is None:
        return b.value(prim("fresh_key", np.int64(0)))
    key: Any = np.int64(seed)
    for number in b.passes:
        key = prim("threefry", key, number)
    return b.value(key)
