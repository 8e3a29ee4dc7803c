"""Adds typed calls of library functions, the composites among them, to a core program."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from relayish.ir import graph, walk
from relayish.ir import nodes as ir
from relayish.ir.linker import Linker
from relayish.ir.lowering import Lowering
from relayish.passes.emit import Emitter
from relayish.passes.expand import expand
from relayish.passes.monomorphise import monomorphise
from relayish.passes.simplify import simplify_function
from relayish.typeinfer.entry import Typed


def staged(
    build: Callable[[], Any], out: Emitter, functions: dict[str, ir.Function]
) -> ir.Atom | None:
    """Emit the node that `build` makes of wrapped atoms, and add what it calls to `functions`.

    None, with nothing added, if the types do not fit.
    """
    linker, span = Linker(), out.span
    lowering = Lowering(linker)
    with graph.staging(span):
        result = lowering.atom(build(), span)
    body = ir.Block(tuple(lowering.lets), ir.Exit(ir.Jump.RETURN, (result,), span))
    params = tuple(walk.free_vars(body))
    entry = linker.function(build, "main", lambda name: ir.Function(name, params, body, span=span))
    typed = Typed(linker.finish(entry), [None] * len(params), span)
    typed.inference.default_dtypes()
    if linker.problems or typed.problems:
        return None
    core = monomorphise(typed)
    names: dict[str, str] = {}
    for name in core.functions:
        if name != core.entry:
            names[name] = walk.unique(name, {*functions, *names.values()})

    class Relinker(walk.Renamer):
        def expr(self, expr: ir.Expr) -> ir.Expr:
            expr = super().expr(expr)
            if not isinstance(expr, ir.Call | ir.Closure):
                return expr
            # A weight that was just rearranged is named for its place in the call.
            pairs = zip(expr.args, core.functions[expr.function].params, strict=False)
            args = (replace(a, name=p.name) if isinstance(a, ir.Weight) else a for a, p in pairs)
            return type(expr)(tuple(args), names[expr.function])

    for name, new in names.items():
        functions[new] = replace(Relinker().function(core.functions[name]), name=new)
    main = simplify_function(expand(ir.Program({core.entry: core.main}, core.entry)).main)
    body = Relinker(dict(zip(main.params, params, strict=True))).block(main.body)
    out.lets += body.lets
    return body.exit.args[0]
