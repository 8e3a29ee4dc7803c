"""The three forms of a recurrent layer: one named call, a loop, or its steps written out."""

from __future__ import annotations

from collections.abc import Mapping

from relayish.diagnostics import error, suggest
from relayish.ir import nodes as ir
from relayish.passes.forms.decompose import decompose
from relayish.passes.forms.unroll import unroll

FORMS = ("fused", "loop", "unrolled")


def with_recurrence(
    program: ir.Program,
    form: str,
    *,
    length: int | None = None,
    factor: int | None = None,
    lists: Mapping[int, int] | None = None,
) -> ir.Program:
    """A core program with its recurrent layers in one form. The options are `unroll`'s."""
    if not isinstance(form, str) or form not in FORMS:
        message = f'`recurrence` is "fused", "loop" or "unrolled", not {form!r}'
        raise error("bad-argument", message, hint=suggest(str(form), FORMS))
    if form == "unrolled":
        return unroll(program, length, factor, lists)
    return decompose(program, recurrent_only=True) if form == "loop" else program
