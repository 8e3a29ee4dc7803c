"""Gives a function that stays a call its own copy for each set of known arguments.

An argument is known if it is a weight, a closure, or a tuple or data value that holds one. A
recursive function qualifies for the parameters that it passes on unchanged.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from relayish.ir import nodes as ir
from relayish.ir import walk
from relayish.passes import traits

_MOST_COPIES = 8
_MOST_PARTS = 400


class _Known:
    """How an argument is built: bindings that remake it from `leaves`, and a key for its form."""

    def __init__(self, atom: ir.Atom, made: dict[ir.Atom, ir.Let]) -> None:
        self.lets: list[ir.Let] = []
        self.leaves: list[ir.Var] = []
        self.useful = False
        self._made, self._seen = made, dict[ir.Atom, int]()
        self.key = self._visit(atom)

    def _visit(self, atom: ir.Atom) -> Hashable:
        if not isinstance(atom, ir.Var):
            self.useful |= isinstance(atom, ir.Weight)
            return atom if isinstance(atom, ir.Weight) else repr(atom.value)
        if atom in self._seen:
            return self._seen[atom]
        self._seen[atom] = len(self._seen)
        let = self._made.get(atom)
        built = let and isinstance(let.expr, ir.Pack | ir.Closure | ir.Construct)
        if let is None or not built or len(self._seen) > _MOST_PARTS:
            self.leaves.append(atom)
            return atom.type
        self.useful |= isinstance(let.expr, ir.Closure)
        inner = tuple([self._visit(arg) for arg in let.expr.args])
        self.lets.append(let)
        return (
            atom.type,
            getattr(let.expr, "function", getattr(let.expr, "constructor", None)),
            inner,
        )


def specialise(program: ir.Program, closures: bool = False) -> ir.Program:
    """With `closures`, a function also gets a copy for the known values that it is closed over."""
    functions = dict(program.functions)
    cycles = walk.recursive_groups(program)
    copies: dict[str, dict[Hashable, str]] = {name: {} for name in functions}

    def call(let: ir.Let, caller: str, made: dict[ir.Atom, ir.Let]) -> ir.Let:
        expr = let.expr
        if (
            not isinstance(expr, ir.Call | ir.Closure)
            or (isinstance(expr, ir.Closure) and not closures)
            or expr.function == caller
            or len(cycles.get(expr.function, ())) > 1
        ):
            return let
        callee = program.functions[expr.function]
        fixed = sorted(i for i in walk.unchanged_params(callee) if i < len(expr.args))
        known = {i: _Known(expr.args[i], made) for i in fixed}
        known = {i: argument for i, argument in known.items() if argument.useful}
        key, own = tuple((i, argument.key) for i, argument in known.items()), copies[callee.name]
        if not known or (key not in own and len(own) >= _MOST_COPIES):
            return let
        if key not in own:
            own[key] = name = walk.unique(callee.name, functions)
            functions[name] = _copy(callee, name, known, expr.args)
        leaves = [leaf for argument in known.values() for leaf in argument.leaves]
        rest = [arg for i, arg in enumerate(expr.args) if i not in known]
        return replace(let, expr=type(expr)((*leaves, *rest), own[key]))

    def block(body: ir.Block, caller: str, made: dict[ir.Atom, ir.Let]) -> ir.Block:
        lets = (
            walk.map_blocks(call(let, caller, made), lambda b: block(b, caller, made))
            for let in body.lets
        )
        return ir.Block(tuple(lets), body.exit)

    for name, function in program.functions.items():
        if walk.callees(function):
            functions[name] = replace(
                function, body=block(function.body, name, traits.definitions(function.body))
            )
    return walk.reachable(ir.Program(functions, program.entry))


def _copy(
    function: ir.Function, name: str, known: dict[int, _Known], args: tuple[ir.Atom, ...]
) -> ir.Function:
    leaves: list[ir.Var] = []
    opening: list[ir.Let] = []
    for position, argument in known.items():
        renamer = walk.Renamer()
        leaves += map(renamer.bind, argument.leaves)
        opening += (new for let in argument.lets for new in renamer.let(let))
        value = ir.Copy((renamer.atom(args[position]),))
        opening.append(ir.Let((function.params[position],), value, function.span))

    def block(body: ir.Block) -> ir.Block:
        lets = []
        for let in body.lets:
            expr = let.expr
            if isinstance(expr, ir.Call | ir.Closure) and expr.function == function.name:
                rest = [arg for i, arg in enumerate(expr.args) if i not in known]
                let = replace(let, expr=type(expr)((*leaves, *rest), name))
            lets.append(walk.map_blocks(let, block))
        return ir.Block(tuple(lets), body.exit)

    params = (*leaves, *(p for i, p in enumerate(function.params) if i not in known))
    body = block(function.body)
    body = ir.Block((*opening, *body.lets), body.exit)
    return walk.Renamer().function(replace(function, name=name, params=params, body=body))
