"""Fresh keys, `print`, and the values in a failure's message, which Python formats."""

from __future__ import annotations

from relayish.backend import words as w
from relayish.backend.kernels import signals
from relayish.backend.layout import Held
from relayish.backend.operators.use import Use, lowers
from relayish.backend.words import WS
from relayish.ir import nodes as ir


@lowers("show")
def _show(use: Use) -> Held:
    b, type_, attrs = use.b, ir.type_of(use.expr.args[0]), use.expr.attrs
    if b.unit.target.standalone:
        return ()
    site = b.site("raised", attrs["template"], type_, attrs["raises"])
    b.write(WS, b.registers(type_), b.flatten(use.value(0), type_), type_)
    b.do(w.apply("need", WS, site, b.call(signals.show, WS, site)))
    b.read(WS, b.registers(type_), type_, None)  # takes the references back
    return ()


@lowers("fresh_key")
def _fresh_key(use: Use) -> Held:
    return use.b.let(use.b.call(signals.fresh_key, WS))
