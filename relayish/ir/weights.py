"""Changes what a program's weights are: other values, or the fields of a new first argument."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from relayish.diagnostics import error, suggest
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.arrays import as_array
from relayish.ir.data import record_items


def _named(program: ir.Program, names: Iterable[Any]) -> dict[str, ir.Weight]:
    known, found = walk.named_weights(program), {}
    for name in names:
        if not isinstance(name, str) or name not in known:
            hint = suggest(str(name), known) or "`.weights` has their names"
            raise error("unknown-name", f"this module has no weight `{name}`", hint=hint)
        found[name] = known[name]
    return found


def with_values(program: ir.Program, values: Any) -> ir.Program:
    if (given := record_items(values)) is None:
        raise error("bad-argument", "`with_weights` takes a dict or a record of arrays, by name")
    mapping: dict[ir.Atom, ir.Atom] = {}
    for name, old in _named(program, given).items():
        new = as_array(given[name])
        if new.shape != old.value.shape:
            message = f"weight `{name}` has shape {list(old.value.shape)}, not {list(new.shape)}"
            raise error("shape-mismatch", message)
        if new.dtype.kind != old.value.dtype.kind:
            raise error("dtype-mismatch", f"weight `{name}` is {old.value.dtype}, not {new.dtype}")
        mapping[old] = ir.constant(new.astype(old.value.dtype), old.name, old.span)
    return walk.map_functions(program, walk.Renamer(mapping).function)


def as_argument(program: ir.Program, names: Iterable[str] | None) -> tuple[ir.Program, list[str]]:
    """Also gives the fields of the record that it takes: by default, every float weight."""
    if names is None:
        floats = walk.named_weights(program).items()
        names = [name for name, weight in floats if weight.type.element in ty.FLOATS]
    chosen = _named(program, [names] if isinstance(names, str) else names)
    if not chosen:
        raise error("bad-argument", "there are no weights to train")
    program, takers = walk.reachable(program), {program.entry}
    keys = {weight: name for name, weight in chosen.items()}
    for group in walk.call_groups(program):
        functions = [program.functions[name] for name in group]
        reads = any(atom in keys for f in functions for atom in walk.operands(f.body))
        if reads or any(callee in takers for f in functions for callee in walk.callees(f)):
            takers.update(group)

    def change(function: ir.Function) -> ir.Function:
        return _Passer(keys, takers).function(function) if function.name in takers else function

    return walk.map_functions(program, change), list(chosen)


class _Passer(walk.Renamer):
    """Gives a function the record, which it hands on to each of the `takers` that it calls."""

    def __init__(self, keys: Mapping[ir.Weight, str], takers: set[str]) -> None:
        super().__init__()
        self.keys, self.takers = keys, takers
        self.record = ir.Var()

    def function(self, function: ir.Function) -> ir.Function:
        name = walk.unique("weights", {param.name for param in function.params})
        self.record = ir.Var(name, None, function.span)
        reads = []
        for atom in dict.fromkeys(walk.operands(function.body)):
            if isinstance(atom, ir.Weight) and atom in self.keys:
                self.mapping[atom] = var = ir.Var("", atom.type, atom.span)
                field = ir.Prim((self.record,), "field", {"key": self.keys[atom]})
                reads.append(ir.Let((var,), field, function.span))
        function = super().function(function)
        # A composite is known by its parameters, so one that gains another is a plain function.
        attrs = {} if "composite" in function.attrs else function.attrs
        body = replace(function.body, lets=(*reads, *function.body.lets))
        return replace(function, params=(self.record, *function.params), body=body, attrs=attrs)

    def expr(self, expr: ir.Expr) -> ir.Expr:
        expr = super().expr(expr)
        if isinstance(expr, ir.Call | ir.Closure) and expr.function in self.takers:
            return replace(expr, args=(self.record, *expr.args))
        return expr
