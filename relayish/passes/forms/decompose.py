"""Replaces composites with their bodies: loops over primitive operators."""

from __future__ import annotations

from relayish.ir import nodes as ir
from relayish.passes.forms.flatten import flatten, repeats


def decompose(program: ir.Program, recurrent_only: bool = False) -> ir.Program:
    """With `recurrent_only`, a composite that holds no loop, such as softmax, keeps its name."""
    return flatten(program, lambda f: recurrent_only and not repeats(program, f.name))
