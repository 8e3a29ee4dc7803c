"""Functions that bring their own backward pass.

While gradients are taken, a use of one is the operator `custom_call`, which no pass looks into.
Its three parts are kept aside, and a part becomes an ordinary call once it is known to be wanted.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace

from relayish.diagnostics import error
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.prune import prune
from relayish.ops.differential import CUSTOM, CUSTOM_CALL
from relayish.passes import traits
from relayish.passes.code import Library
from relayish.passes.expand import without_names
from relayish.passes.gradient.closures import holds_function

DRAWS_AGAIN = "this runs a model twice, and the model would draw other random numbers"
PARTS = ("value", "forward", "backward")
_MOST_COPIES = 64


def renamed(program: ir.Program, taken: set[str]) -> ir.Program:
    """With names that are not `taken`, which they then are."""
    library = Library(taken)
    names = {name: library.name(name) for name in program.functions}

    class Relinker(walk.Renamer):
        def expr(self, expr: ir.Expr) -> ir.Expr:
            expr = super().expr(expr)
            is_named = isinstance(expr, ir.Call | ir.Closure)
            return replace(expr, function=names[expr.function]) if is_named else expr  # type: ignore[attr-defined,call-arg]

    functions = {
        new: replace(Relinker().function(f), name=new, title=f.title or f.name)
        for new, f in zip(names.values(), program.functions.values(), strict=True)
    }
    return ir.Program(functions, names[program.entry])


def _uses(function: ir.Function, op: str) -> list[ir.Let]:
    return [let for let in walk.all_lets(function.body) if traits.is_op(let.expr, op)]


def _changed(function: ir.Function, change: Callable[[ir.Let], ir.Expr | None]) -> ir.Function:
    def block(body: ir.Block) -> ir.Block:
        lets = (
            replace(x, expr=new) if (new := change(x)) else walk.map_blocks(x, block)
            for x in body.lets
        )
        return replace(body, lets=tuple(lets))

    return replace(
        function, body=prune(block(function.body), lambda let: type(let.expr) is ir.Closure)
    )


class Rules:
    """`program` is the given one with every use closed up."""

    def __init__(self, program: ir.Program) -> None:
        self.taken = set(program.functions)
        """Every name that a function has had, so that none is given to another."""
        self._rules: list[tuple[dict[str, str], bool]] = []
        self._added: dict[tuple[int, str], str] = {}
        self._copies: Counter[tuple[int, str]] = Counter()
        self._source = {name: self._closed(f) for name, f in program.functions.items()}
        self.program = (
            walk.reachable(ir.Program(self._source, program.entry)) if self._rules else program
        )

    def _closed(self, function: ir.Function) -> ir.Function:
        if not _uses(function, CUSTOM):
            return function
        made = traits.definitions(function.body)

        def closed(let: ir.Let) -> ir.Expr | None:
            if not isinstance(expr := let.expr, ir.Prim) or expr.op != CUSTOM:
                return None
            *closures, args = expr.args
            parts = [made[one].expr if one in made else expr for one in closures]
            if not all(isinstance(part, ir.Closure) and not part.args for part in parts):
                raise error("no-gradient", "the functions here must be named", let.span)
            names = {key: part.function for key, part in zip(PARTS, parts, strict=True)}  # type: ignore[attr-defined]
            if any(holds_function(ir.type_of(one)) for one in (args, *let.targets)):
                message = "a function with its own gradient cannot take or give a function value"
                hint = "name the function in the body, or make it a keyword-only parameter"
                raise error("no-gradient", message, let.span, hint=hint)
            self._rules.append((names, expr.attrs["recomputes"]))
            return ir.Prim((args,), CUSTOM_CALL, {"rule": len(self._rules) - 1, "part": "value"})

        return _changed(function, closed)

    def residual(self, rule: int) -> ty.Type:
        result = self._source[self._rules[rule][0]["forward"]].result
        return without_names(result.fields[1]) if isinstance(result, ty.TupleType) else ty.NEVER

    def opened(self, program: ir.Program, parts: Collection[str]) -> ir.Program | None:
        """With calls for these parts. None if there are none."""
        functions = dict(program.functions)

        def call(let: ir.Let) -> ir.Expr | None:
            if not isinstance(expr := let.expr, ir.Prim) or expr.op != CUSTOM_CALL:
                return None
            if (key := (expr.attrs["rule"], expr.attrs["part"]))[1] not in parts:
                return None
            if self._added.get(key) not in functions:
                self._copies[key] += 1
                if self._copies[key] > _MOST_COPIES:
                    message = "this function's own gradient keeps calling for new ones"
                    raise error("no-gradient", message, let.span)
                added = renamed(self._part(*key), self.taken)
                functions.update(added.functions)
                self._added[key] = added.entry
            return ir.Call(expr.args, self._added[key])

        found = False
        for name, function in program.functions.items() if self._rules else ():
            if any(let.expr.attrs["part"] in parts for let in _uses(function, CUSTOM_CALL)):  # type: ignore[attr-defined]
                functions[name], found = _changed(function, call), True
        return ir.Program(functions, program.entry) if found else None

    def _part(self, rule: int, part: str) -> ir.Program:
        names, recomputes = self._rules[rule]
        program = walk.reachable(ir.Program(self._source, names[part]))
        if recomputes and part == "backward" and traits.draws(program):
            raise error("no-gradient", DRAWS_AGAIN, program.main.span)
        if not recomputes or part != "backward" or not traits.prints(program):
            return program
        silent = lambda let: ir.Pack(()) if traits.is_print(let.expr) else None  # noqa: E731
        return walk.map_functions(program, lambda function: _changed(function, silent))
