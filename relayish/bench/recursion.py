"""An LSTM as a user would write it. A start that is timed imports no other model with it."""

# A DSL function's types are inferred, so it carries no Python annotations.
# mypy: allow-untyped-defs, allow-untyped-calls

from __future__ import annotations

from typing import Any

import relayish as ry
from relayish import Cons, Nil, ops


@ry.function
def lstm(xs, h, c, w, u, b):
    match xs:
        case Nil():
            return Nil()
        case Cons(x, rest):
            i, f, g, o = ops.split(x @ w + h @ u + b, 4, axis=-1)
            c = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
            h = ops.sigmoid(o) * ops.tanh(c)
            return Cons(h, lstm(rest, h, c, w, u, b))


def model() -> Any:
    return lstm
