"""The three forms of a recurrent layer: one named call, a loop, or its steps written out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from relayish.diagnostics import error, suggest
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.passes.forms.decompose import decompose
from relayish.passes.forms.recognise import Layers, recognise, rolled
from relayish.passes.forms.unroll import unroll

FORMS = ("fused", "loop", "unrolled")


def with_recurrence(
    program: ir.Program,
    form: str,
    *,
    length: int | None = None,
    factor: int | None = None,
    lists: Mapping[int, int] | None = None,
    types: Sequence[ty.Type] = (),
    layers: Layers | None = None,
    rolls: bool = True,
) -> ir.Program:
    """A core program with its recurrent layers in one form.

    `length`, `factor`, `lists` and `types` are `unroll`'s. Fusing a user's loop takes the `layers`,
    which `relayish.transforms.recurrence.with_recurrence` supplies. With `rolls`, steps that are
    written out are fused too.
    """
    if not isinstance(form, str) or form not in FORMS:
        message = f'`recurrence` is "fused", "loop" or "unrolled", not {form!r}'
        raise error("bad-argument", message, hint=suggest(str(form), FORMS))
    if form == "unrolled":
        return unroll(program, length, factor, lists, types)
    if form == "loop":
        return decompose(program, recurrent_only=True)
    return recognise(rolled(program) if rolls else program, layers or {})
