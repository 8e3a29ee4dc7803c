"""Finds the loops that pass once over a whole sequence, however they count.

Integers are read as polynomials in the number of the pass and in the sizes of tensors, so
`xs[t]`, `xs[n - 1 - t]` and a walk down a list all come out as rows of a view.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.dims import UNKNOWN, Dim, Symbol
from relayish.ir.lists import CONS
from relayish.ops.record import Family
from relayish.passes import traits
from relayish.passes.views import WHOLE, Definitions, View, key_of, rank_of, view_of

_PASS = Dim.of(Symbol("pass"))
_DEEPEST = 30
_LEAVING = (ir.Jump.BREAK, ir.Jump.CONTINUE, ir.Jump.RETURN)
_OPPOSITE = {"less": "greater_equal", "less_equal": "greater", "equal": "not_equal"}
_OPPOSITE |= {b: a for a, b in _OPPOSITE.items()}


class Integers:
    """Two integers with equal polynomials are equal. `sizes` takes what else is known."""

    def __init__(self, made: Definitions) -> None:
        self.made = made
        self.sizes: dict[Hashable, Dim] = {}
        self._lengths: set[Dim] = set()

    def _symbol(self, key: Hashable) -> Dim:
        return self.sizes.setdefault(key, Dim.of(Symbol(f"n{len(self.sizes)}")))

    def length(self, view: View, depth: int = 0) -> Dim:
        base, axis, made = view.base, view.axes[0], self.made
        if isinstance(base.type, ty.TensorType) and base.type.shape[axis].value is not None:
            return base.type.shape[axis]
        let = made.lets.get(base)
        if let and isinstance(expr := let.expr, ir.Prim) and depth < _DEEPEST:
            if expr.op == "stack":
                if axis == 0:
                    return self.size(expr.args[0], 0, depth + 1)
            elif expr.op == "broadcast_to":
                if sizes := made.fields(expr.args[1]):
                    return self.value(sizes[axis], {}, depth + 1)
                if like := made.prim(expr.args[1], "shape"):
                    return self.size(like.args[0], axis, depth + 1)
            elif traits.family(let) is Family.ELEMENTWISE or _is_projection(expr, axis):
                for arg in expr.args[: 1 if expr.op == "matmul" else None]:
                    at = axis - rank_of(base) + rank_of(arg)
                    if at >= 0 and ir.tensor_of(arg).shape[at] != 1:
                        return self.size(arg, at, depth + 1)
        self._lengths.add(size := self._symbol((base, axis)))
        return size

    def size(self, atom: ir.Atom, axis: int, depth: int = 0) -> Dim:
        return self.length(view_of(self.made, atom).moved(axis, 0), depth)

    def value(self, atom: ir.Atom, counters: Mapping[ir.Atom, Dim], depth: int = 0) -> Dim:
        atom, made = self.made.origin(atom), self.made
        if not _is_integer(atom) or depth > _DEEPEST:
            return self._symbol(atom)
        if isinstance(atom, ir.Const):
            return Dim.of(int(atom.value))
        if atom in counters:
            return counters[atom]
        if measured := made.field(atom, "shape"):
            return self.size(measured[0].args[0], measured[1], depth + 1)
        if expr := made.prim(atom, "len"):
            return self.size(expr.args[0], 0, depth + 1)
        if expr := made.prim(atom, "add", "subtract", "multiply", "negative", "floor_divide"):
            a, *rest = (self.value(arg, counters, depth + 1) for arg in expr.args)
            if expr.op == "negative":
                return -a
            if expr.op in ("add", "subtract"):
                return a + rest[0] if expr.op == "add" else a - rest[0]
            if expr.op == "multiply" or rest[0].value in (1, -1):
                return a * rest[0]
        if (expr := made.prim(atom, "astype")) and _is_integer(expr.args[0]):
            return self.value(expr.args[0], counters, depth + 1)
        if (expr := made.prim(atom, "maximum")) and self.value(expr.args[1], {}, depth + 1) == 0:
            if (size := self.value(expr.args[0], counters, depth + 1)) in self._lengths or (
                size.value or 0
            ) > 0:
                return size
        return self._symbol(atom)

    def passes(self, test: ir.Atom, holds: bool, counters: Mapping[ir.Atom, Dim]) -> Dim:
        """How many passes go by while `test` is `holds`; `UNKNOWN` if that is not plain."""
        made = self.made
        if expr := made.prim(test, "logical_not", "invert"):
            return self.passes(expr.args[0], not holds, counters)
        if holds and (both := _conjuncts(made, test)):
            a, b = (self.passes(part, True, counters) for part in both)
            return a if a == b else a.min(b) if None not in (a.value, b.value) else UNKNOWN
        if not (expr := made.prim(test, *_OPPOSITE)):
            return UNKNOWN
        op = expr.op if holds else _OPPOSITE[expr.op]
        left, right = (self.value(arg, counters) for arg in expr.args)
        gap = left - right if op.startswith("greater") else right - left
        if op == "not_equal" and not _is_fixed(gap + _PASS):
            gap = -gap
        count = gap + _PASS + int(op in ("less_equal", "greater_equal"))
        return count if op != "equal" and _is_fixed(count) else UNKNOWN


def _is_integer(atom: ir.Atom) -> bool:
    type_ = atom.type
    return isinstance(type_, ty.TensorType) and not type_.rank and type_.element in ty.INTS


def _is_fixed(count: Dim) -> bool:
    return all(variable != _PASS.factor for variable in count.variables())


def _is_projection(expr: ir.Prim, axis: int) -> bool:
    return expr.op == "matmul" and rank_of(expr.args[1]) == 2 and axis < rank_of(expr.args[0]) - 1


def _conjuncts(made: Definitions, test: ir.Atom) -> tuple[ir.Atom, ...]:
    if expr := made.prim(test, "logical_and", "bitwise_and"):
        return expr.args
    choice = made.expr(test)
    if isinstance(choice, ir.If) and len(choice.then.exit.args) == 1:
        for other in choice.otherwise.exit.args:
            if other is choice.args[0] or (isinstance(other, ir.Const) and not other.value):
                return choice.args[0], choice.then.exit.args[0]
    return ()


def reads(let: ir.Let) -> list[ir.Atom]:
    return [*let.expr.args, *(a for b in walk.blocks_of(let.expr) for a in walk.operands(b))]


@dataclass
class Sweep:
    """A loop that runs `head`, then by `test` either `leaving` or `step`, `count` times.

    `hoisted` is the invariant work that was taken out of both. `rows` are the values that take
    each item of a view in turn, and `cursors` the parameters that count or walk a list.
    """

    let: ir.Let
    hoisted: list[ir.Let]
    head: list[ir.Let]
    test: ir.Let
    step: list[ir.Let]
    leaving: ir.Block
    first: dict[ir.Var, ir.Atom]
    following: dict[ir.Var, ir.Atom]
    inside: set[ir.Var]
    count: Dim = UNKNOWN
    counters: dict[ir.Atom, Dim] = field(default_factory=dict)
    cursors: set[ir.Var] = field(default_factory=set)
    rows: dict[ir.Atom, View] = field(default_factory=dict)

    def needs(
        self, atoms: Iterable[ir.Atom], given: Collection[ir.Atom] = (), carried: bool = True
    ) -> set[ir.Atom]:
        """All that `atoms` depend on, short of `given`: with `carried`, in earlier passes too."""
        lets = {target: let for let in (*self.head, *self.step) for target in let.targets}
        found, work = set[ir.Atom](), list(atoms)
        while work:
            if (atom := work.pop()) not in found:
                found.add(atom)
                if atom in lets and atom not in given:
                    work += reads(lets[atom])
                elif carried and isinstance(atom, ir.Var) and atom in self.following:
                    work.append(self.following[atom])
        return found

    def direction(self, integers: Integers, position: ir.Atom, length: Dim) -> int:
        """1 or -1 if `position` takes each value along an axis of this length in turn; else 0."""
        if length != self.count or length.unknown:
            return 0
        if self.is_position(integers, inner := _unclamped(integers, position, length)):
            position = inner
        at = integers.value(position, self.counters)
        if at in (_PASS, _PASS - length):
            return 1
        return -1 if at in (length - 1 - _PASS, -_PASS - 1) else 0

    def is_position(self, integers: Integers, atom: ir.Atom) -> bool:
        """Whether this counts from 0 up to the last pass, or from there down."""
        at = integers.value(atom, self.counters)
        return not self.count.unknown and at in (_PASS, self.count - 1 - _PASS)


def _unclamped(integers: Integers, position: ir.Atom, length: Dim) -> ir.Atom:
    """Without the limits that keep it on an axis of this length."""
    while expr := integers.made.prim(position, "minimum", "maximum", "astype"):
        limit = 0 if expr.op == "maximum" else length - 1
        if not _is_integer(expr.args[0]) or any(
            integers.value(x, {}) != limit for x in expr.args[1:]
        ):
            break
        position = expr.args[0]
    return position


def sweep_of(let: ir.Let, integers: Integers) -> Sweep | None:
    sweep = counted(let, integers)
    return sweep if sweep and sweep.rows else None


def counted(let: ir.Let, integers: Integers) -> Sweep | None:
    """A loop with one test for its end, whether or not it reads a sequence."""
    loop = let.expr
    if not isinstance(loop, ir.Loop) or not loop.body.lets:
        return None
    *head, test = loop.body.lets
    sides = sorted(walk.blocks_of(test.expr), key=lambda b: b.exit.jump is not ir.Jump.CONTINUE)
    if len(sides) != 2 or len(list(walk.exits(loop.body, *_LEAVING))) != 2:
        return None
    going, leaving = sides
    if going.exit.jump is not ir.Jump.CONTINUE or leaving.exit.jump not in _LEAVING[::2]:
        return None
    inside, hoisted = walk.defined(loop.body) | set(loop.params), []

    def varying(lets: Iterable[ir.Let]) -> list[ir.Let]:
        left = []
        for part in lets:
            if traits.is_safe(part) and inside.isdisjoint(part.expr.args):
                hoisted.append(part)
                inside.difference_update(part.targets)
            else:
                left.append(part)
        return left

    first, following = (dict(zip(loop.params, e.args, strict=True)) for e in (loop, going.exit))
    head, step = varying(head), varying(going.lets)
    sweep = Sweep(let, hoisted, head, test, step, leaving, first, following, inside)
    _count(sweep, going, integers)
    for part in step:
        if (row := _row(part.expr)) and row[0] not in inside:
            view = view_of(integers.made, row[0]).moved(row[1], 0)
            if direction := sweep.direction(integers, row[2], integers.length(view)):
                sweep.rows[part.targets[0]] = view if direction > 0 else view.flip(0)
    return sweep


def _count(sweep: Sweep, going: ir.Block, integers: Integers) -> None:
    for param, following in sweep.following.items():
        if _is_integer(param):
            stride = integers.value(following, {}) - integers.value(param, {})
            if stride.value is not None:
                sweep.counters[param] = integers.value(sweep.first[param], {}) + stride * _PASS
                sweep.cursors.add(param)
    test = sweep.test.expr
    subject = test.args[0]
    if isinstance(test, ir.If):
        sweep.count = integers.passes(subject, test.then is going, sweep.counters)
    elif isinstance(test, ir.Match) and isinstance(subject, ir.Var) and subject in sweep.first:
        pattern = next(arm.pattern for arm in test.arms if arm.body is going)
        if isinstance(pattern, ir.Destructure) and pattern.constructor is CONS:
            item, rest = walk.pattern_vars(pattern)
            if sweep.following[subject] is rest:
                sweep.rows[item] = view_of(integers.made, sweep.first[subject])
                sweep.count = integers.length(sweep.rows[item])
                sweep.cursors.add(subject)


def _row(expr: ir.Expr) -> tuple[ir.Atom, int, ir.Atom] | None:
    """The sequence, the axis and the position, if this reads one whole row."""
    if not isinstance(expr, ir.Prim) or len(expr.args) != 2 or not _is_integer(expr.args[1]):
        return None
    source, position = expr.args
    if expr.op == "take":
        return source, expr.attrs["axis"] % rank_of(source), position
    if expr.op == "getitem":
        key = key_of(expr)
        if position in key and all(item is position or item == WHOLE for item in key):
            return source, key.index(position), position
    return None
