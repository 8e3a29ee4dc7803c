"""What inference is told of one argument of the entry point."""

from __future__ import annotations

from relayish.diagnostics import Origin
from relayish.immutable import immutable
from relayish.ir import types as ty


@immutable()
class Argument:
    """`type` is a description from `boundary`, whose dtypes may be converted, unless `exact`.

    `steady` says of each size whether it stays as it is; the others become variables. None keeps
    them all, as a `fixed` argument, a weight, always does.
    """

    type: ty.Type
    origin: Origin
    fixed: bool = False
    exact: bool = False
    number: int | None = None
    steady: tuple[bool, ...] | None = None
