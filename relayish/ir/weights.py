"""Changes what a program's weights are: other values, or the fields of a new first argument."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from relayish.diagnostics import error, suggest
from relayish.ir import dtypes as dt
from relayish.ir import nodes as ir
from relayish.ir import quantized, walk
from relayish.ir import types as ty
from relayish.ir.arrays import as_array
from relayish.ir.data import record_items
from relayish.ir.quantized import Quantized, Stored


def by_name(program: ir.Program, names: Iterable[Any]) -> dict[str, ir.Weight]:
    known, found = walk.named_weights(program), {}
    for name in names:
        if not isinstance(name, str) or name not in known:
            hint = suggest(str(name), known) or "`.weights` has their names"
            raise error("unknown-name", f"this module has no weight `{name}`", hint=hint)
        found[name] = known[name]
    return found


def stored_arrays(program: ir.Program) -> dict[str, np.ndarray]:
    named = walk.named_weights(program)
    found = {name: x.quantized.codes if x.quantized else x.value for name, x in named.items()}
    parts = walk.named_parts(named).items()
    return found | {own: getattr(named[name].stored, part) for own, (name, part) in parts}


def with_stored(program: ir.Program, values: Mapping[ir.Weight, Stored]) -> ir.Program:
    mapping: dict[ir.Atom, ir.Atom] = {
        old: ir.constant(new, old.name, old.span) for old, new in values.items()
    }

    def block(body: ir.Block) -> ir.Block:
        lets = []
        for let in body.lets:
            expr = replace(let.expr, args=tuple(mapping.get(a, a) for a in let.expr.args))
            aliases = tuple((name, mapping.get(atom, atom)) for name, atom in let.aliases)
            lets.append(walk.map_blocks(ir.Let(let.targets, expr, let.span, aliases), block))
        args = tuple(mapping.get(atom, atom) for atom in body.exit.args)
        return ir.Block(tuple(lets), replace(body.exit, args=args))

    return walk.map_functions(program, lambda f: replace(f, body=block(f.body)))


def dequantized(program: ir.Program) -> ir.Program:
    values = {weight: weight.value for weight in walk.weights(program) if weight.quantized}
    return with_stored(program, values) if values else program


def with_values(program: ir.Program, values: Any) -> ir.Program:
    """A quantized weight stays so if it is given codes, and becomes float32 if it is given that."""
    if (given := record_items(values)) is None:
        raise error("bad-argument", "`with_weights` takes a dict or a record of arrays, by name")
    named = walk.named_weights(program)
    parts = {own: place for own, place in walk.named_parts(named).items() if own in given}
    changed: dict[ir.Weight, Stored] = {}
    for name, weight in by_name(program, (name for name in given if name not in parts)).items():
        old, new = weight.quantized, given[name]
        if old and (getattr(new, "dtype", None) == old.codes.dtype or _are_integers(new, old)):
            changed[weight] = replace(old, codes=_like(name, old.codes, new))
        else:
            changed[weight] = _like(name, weight.stored, new)
    for own, (name, part) in parts.items():
        if not isinstance(held := changed.get(named[name], named[name].stored), Quantized):
            message = f"weight `{name}` is given as floats, so it takes no `{own}`"
            raise error("bad-argument", message)
        fields: dict[str, Any] = {part: _like(own, held.parts[part], given[own])}
        changed[named[name]] = replace(held, **fields)
    for weight, x in changed.items():
        if isinstance(x, Quantized):
            if fault := quantized.fault_in(x.codes, x.scale, x.zero):
                raise error("bad-argument", f"in weight `{weight.name}`, {fault}")
            changed[weight] = quantized.quantized(x.codes, x.scale, x.zero, x.rounds)
    return with_stored(program, changed)


def _are_integers(value: Any, old: Quantized) -> bool:
    return old.stored.is_int and as_array(value).dtype.kind == "i"


def _like(name: str, old: Stored, value: Any) -> np.ndarray:
    new, dtype = as_array(value), dt.of(old.dtype)
    if new.shape != old.shape:
        message = f"weight `{name}` has shape {list(old.shape)}, not {list(new.shape)}"
        raise error("shape-mismatch", message)
    if dt.of(new.dtype).kind != dtype.kind or (dtype.is_int and not dt.holds(dtype, new)):
        raise error("dtype-mismatch", f"weight `{name}` is {dtype}, not {new.dtype}")
    return new.astype(old.dtype)


def as_argument(
    program: ir.Program, names: Iterable[str] | None
) -> tuple[ir.Program, dict[str, ir.Weight]]:
    """Also gives the fields of the record that it takes: by default, every float weight."""
    if names is None:
        floats = walk.named_weights(program).items()
        names = [name for name, weight in floats if weight.type.element in ty.FLOATS]
    chosen = by_name(program, [names] if isinstance(names, str) else names)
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

    return walk.map_functions(program, change), chosen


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
