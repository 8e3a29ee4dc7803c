"""Groups connected elementwise operators of one shape into functions marked `fused`.

The backend makes each such function one loop, with no temporaries between its operators.
"""

from __future__ import annotations

from dataclasses import replace

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ops.record import Family, fails_on_values
from relayish.passes import traits
from relayish.passes.emit import Emitter
from relayish.passes.notes import Notes

_LARGEST = 64  # operators in one loop: beyond this, registers run out and compiling slows
_LARGEST_SCALAR = 1024
_FEWEST_SCALARS = 24  # below this, scalars are as quick in line


def fuse(program: ir.Program, notes: Notes) -> ir.Program:
    functions = dict(program.functions)
    for name, function in program.functions.items():
        body = _Fuser(functions, function, notes).block(function.body)
        functions[name] = replace(function, body=body)
    return walk.reachable(ir.Program(functions, program.entry))


def _form(let: ir.Let) -> tuple[bool, ...]:
    """Connected operators of one form have one shape, since only a known 1 is stretched."""
    return tuple(size == 1 for size in ir.tensor_of(let.targets[0]).shape)


class _Fuser:
    def __init__(
        self, functions: dict[str, ir.Function], function: ir.Function, notes: Notes
    ) -> None:
        self.functions, self.notes = functions, notes
        self.uses = walk.use_counts(function.body)

    def block(self, block: ir.Block) -> ir.Block:
        """A group stays open until something outside it needs one of its values."""
        out: list[ir.Let] = []
        group_of: dict[ir.Atom, list[ir.Let]] = {}

        def close(group: list[ir.Let]) -> None:
            for member in group:
                del group_of[member.targets[0]]
            out.extend(self.outline(group))

        def close_all() -> None:
            while group_of:
                close(next(iter(group_of.values())))

        for let in block.lets:
            expr = let.expr
            if walk.blocks_of(expr) or isinstance(expr, ir.Call | ir.Apply):
                close_all()
            fusable = isinstance(expr, ir.Prim) and traits.family(let) is Family.ELEMENTWISE
            fusable = fusable and not fails_on_values(expr)  # type: ignore[arg-type]
            joined: list[ir.Let] = []
            for arg in expr.args:
                group = group_of.get(arg)
                if group is None or group is joined:
                    continue
                fits = fusable and _form(group[-1]) == _form(let)
                if not fits or len(group) + len(joined) >= (
                    _LARGEST if _form(let) else _LARGEST_SCALAR
                ):
                    close(group)
                elif joined:
                    joined += group
                    group_of.update((member.targets[0], joined) for member in group)
                else:
                    joined = group
            if fusable:
                joined.append(let)
                group_of[let.targets[0]] = joined
            else:
                out.append(walk.map_blocks(let, self.block))
        close_all()
        return ir.Block(tuple(out), block.exit)

    def outline(self, group: list[ir.Let]) -> list[ir.Let]:
        if len(group) < (2 if _form(group[0]) else _FEWEST_SCALARS):
            return group
        span = group[-1].span
        inner = ir.Block(tuple(group), ir.Exit(ir.Jump.NONE))
        made, read = walk.defined(inner), walk.use_counts(inner)
        inputs = tuple(a for a in read if a not in made and not isinstance(a, ir.Const))
        outputs = tuple(t for let in group for t in let.targets if self.uses[t] > read[t])
        if not outputs:
            return group
        params = tuple(ir.Var(a.name, a.type, a.span) for a in inputs)
        result = ty.TupleType(tuple(map(ir.type_of, outputs)))
        body = Emitter(span)
        body.lets += group
        returned = body.block(ir.Jump.RETURN, body.let(ir.Pack(outputs), result))
        copied = walk.Renamer(dict(zip(inputs, params, strict=True))).block(returned)
        name = walk.unique("fused", self.functions)
        self.functions[name] = ir.Function(name, params, copied, result, {"fused": True}, span)
        for line in {let.span.line: let.span for let in group}.values():
            self.notes.add(line, f"fused into one loop of {len(group)} elementwise operators")
        call = Emitter(span)
        call.lets.append(
            ir.Let(outputs, ir.Unpack((call.let(ir.Call(inputs, name), result),)), span)
        )
        return call.lets
