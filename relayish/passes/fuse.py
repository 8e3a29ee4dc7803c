"""Groups connected elementwise operators of one shape into functions marked `fused`, together with
reductions over the last axes of that shape and the work on their results.

The backend makes each such function one kernel, with no temporaries between its operators.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field, replace

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ops.record import Family, fails_on_values, normal_axes
from relayish.passes import traits
from relayish.passes.emit import Emitter, outlined
from relayish.passes.notes import Notes

_LARGEST = 64  # operators in one loop: beyond this, registers run out and compiling slows
_LARGEST_SCALAR = 1024
_FEWEST_SCALARS = 24  # below this, scalars are as quick in line
_SHORTEST_ROW = 8  # below this, vectors are better laid across rows
_ONE_VECTOR = 16
_LONG = ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos")
_REDUCTIONS = ("sum", "max", "min", "max_or_lowest")
Form = tuple[bool, ...]


def fuse(program: ir.Program, notes: Notes) -> ir.Program:
    functions = dict(program.functions)
    for name, function in program.functions.items():
        body = _Fuser(functions, function, notes).block(function.body)
        functions[name] = replace(function, body=body)
    return walk.reachable(ir.Program(functions, program.entry))


def _form(atom: ir.Atom) -> Form:
    """Connected operators of one form have one shape, since only a known 1 is stretched."""
    return tuple(size == 1 for size in ir.tensor_of(atom).shape)


def _depth(let: ir.Let) -> int:
    """How many last axes it reduces, if it is a reduction that can be fused."""
    expr = let.expr
    if not isinstance(expr, ir.Prim) or expr.op not in _REDUCTIONS or fails_on_values(expr):
        return 0
    x = ir.tensor_of(expr.args[0])
    axes = sorted(normal_axes(expr.attrs["axis"], x.rank))
    if x.element not in ty.FLOATS or not axes or axes != list(range(axes[0], x.rank)):
        return 0
    sizes = [size.value for size in x.shape[axes[0] :]]
    return len(axes) if None in sizes or math.prod(sizes) >= _SHORTEST_ROW else 0  # type: ignore[arg-type]


@dataclass(eq=False)
class _Group:
    """`whole` are the values of the group's shape that it makes or reads. With a `depth`, so many
    last axes are a row, and the other values are one for each row."""

    form: Form
    depth: int = 0
    lets: list[ir.Let] = field(default_factory=list)
    whole: set[ir.Atom] = field(default_factory=set)

    def per_row(self, form: Form) -> bool:
        return bool(self.depth) and form == self.form[: -self.depth] + (True,) * self.depth

    def row(self, depth: int) -> tuple[int | None, ...]:
        return tuple(size.value for size in ir.tensor_of(next(iter(self.whole))).shape[-depth:])

    def fits(self, other: _Group) -> bool:
        """For groups that a value connects, which makes the sizes before their rows equal."""
        depth = self.depth or other.depth
        if self.form != other.form or other.depth not in (0, depth):
            return False
        if len(self.lets) + len(other.lets) > (_LARGEST if self.form else _LARGEST_SCALAR):
            return False
        if not depth or not self.whole.isdisjoint(other.whole):
            return True
        return None not in self.row(depth) and self.row(depth) == other.row(depth)


def _alone(let: ir.Let) -> _Group | None:
    expr = let.expr
    if depth := _depth(let):
        return _Group(_form(expr.args[0]), depth, [let], {expr.args[0]})
    if not isinstance(expr, ir.Prim) or traits.family(let) is not Family.ELEMENTWISE:
        return None
    form = _form(let.targets[0])
    whole = {atom for atom in (*expr.args, *let.targets) if _form(atom) == form}
    return None if fails_on_values(expr) else _Group(form, 0, [let], whole)


def _follows(new: _Group, group: _Group) -> bool:
    """Whether `new` is work on one value for each row of `group`."""
    small = len(new.lets) + len(group.lets) <= _LARGEST
    return small and not new.depth and group.per_row(new.form)


def _stalls(new: _Group, group: _Group) -> bool:
    """Whether a sum of short rows would follow a long chain, which few rows can then overlap."""
    if not new.depth or group.depth or None in (row := new.row(new.depth)):
        return False
    is_short = math.prod(row) <= _ONE_VECTOR  # type: ignore[arg-type]
    return is_short and any(traits.is_op(let.expr, *_LONG) for let in group.lets)


class _Fuser:
    def __init__(
        self, functions: dict[str, ir.Function], function: ir.Function, notes: Notes
    ) -> None:
        self.functions, self.notes = functions, notes
        self.uses = walk.use_counts(function.body)

    def with_cells_last(self, block: ir.Block) -> list[ir.Let]:
        """A cell that only the exit reads would end a group for no reason."""
        read, late = Counter(block.exit.args), dict[ir.Let, None]()
        for let in reversed(block.lets):
            if walk.blocks_of(let.expr) or isinstance(let.expr, ir.Call | ir.Apply):
                break
            is_cell = isinstance(let.expr, ir.Construct | ir.Pack)
            if is_cell and read[let.targets[0]] == self.uses[let.targets[0]]:
                late[let] = None
                read.update(let.expr.args)
        return [*(let for let in block.lets if let not in late), *reversed(late)]

    def block(self, block: ir.Block) -> ir.Block:
        """A group stays open until something outside it needs one of its values."""
        out: list[ir.Let] = []
        group_of: dict[ir.Atom, _Group] = {}
        failing: list[ir.Var] = []

        def close(group: _Group) -> None:
            for member in group.lets:
                del group_of[member.targets[0]]
            out.extend(self.outline(group.lets))

        def close_all() -> None:
            while group_of:
                close(next(iter(group_of.values())))

        for let in self.with_cells_last(block):
            expr, own = let.expr, _alone(let)
            if walk.blocks_of(expr) or isinstance(expr, ir.Call | ir.Apply):
                close_all()
            if not traits.is_pure(let):
                # Errors keep their order, so a group that can fail waits no longer.
                while own is None and failing:
                    if (value := failing.pop(0)) in group_of:
                        close(group_of[value])
                failing += let.targets if own else ()
            for group in dict.fromkeys(group_of[arg] for arg in expr.args if arg in group_of):
                read = [arg for arg in expr.args if group_of.get(arg) is group]
                # A reduction that drops its axes would broadcast along the wrong ones.
                if own is None or any(len(_form(arg)) != len(group.form) for arg in read):
                    close(group)
                elif (own.fits(group) and not _stalls(own, group)) or _follows(own, group):
                    group.whole |= own.whole if own.form == group.form else set()
                    group.lets += own.lets
                    group.depth = group.depth or own.depth
                    group_of.update((member.targets[0], group) for member in own.lets)
                    own = group
                else:
                    close(group)
            if own is None:
                out.append(walk.map_blocks(let, self.block))
            else:
                group_of[let.targets[0]] = own
        close_all()
        return ir.Block(tuple(out), block.exit)

    def outline(self, group: list[ir.Let]) -> list[ir.Let]:
        if len(group) < (
            2 if _form(group[0].targets[0]) or any(map(_depth, group)) else _FEWEST_SCALARS
        ):
            return group
        span = group[-1].span
        inner = ir.Block(tuple(group), ir.Exit(ir.Jump.NONE))
        read = walk.use_counts(inner)
        outputs = tuple(t for let in group for t in let.targets if self.uses[t] > read[t])
        if not outputs:
            return group
        what = f"one loop of {len(group)} elementwise operators"
        if any(map(_depth, group)):
            what = f"one kernel of {len(group)} operators, which takes a row at a time"
        for line in {let.span.line: let.span for let in group}.values():
            self.notes.add(line, f"fused into {what}")
        call = Emitter(span)
        whole = outlined(call, self.functions, "fused", group, outputs, weights=True)
        return [*call.lets, ir.Let(outputs, ir.Unpack((whole,)), span)]
