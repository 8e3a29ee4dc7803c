"""Refuses an update that Python would show under another name, or to the caller.

A *cell* is a part of a variable that Python could change where it lies: a tensor, a record, a list,
or as one everything inside a list. The analysis follows which pairs of cells may be the same
object. At `owned`, all that may be the changed one go *stale*, and reading those is the mistake.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from relayish.diagnostics import Label, Span
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.lists import CONS
from relayish.ops.differential import GRADIENT
from relayish.ops.effects import shown_elsewhere
from relayish.ops.indexing import keyed
from relayish.ops.leafwise import STRUCTURES
from relayish.ops.record import Family
from relayish.ops.structure import MEASURES
from relayish.passes import traits

Path = tuple[int, ...]
Cell = tuple[Any, Path]
"""Its owner is a variable, the position of an argument, `_RESULT`, or a stand-in during a jump."""
Summary = set[tuple[Path, Cell]]
"""Each part of a function's result, with an argument's or another part that it may be."""
_INSIDE, _RESULT, _WEIGHT = (-1,), "result", ("weight", ())


def check_updates(program: ir.Program) -> None:
    def updates(name: str) -> bool:
        lets = walk.all_lets(program.functions[name].body)
        return any(traits.is_op(let.expr, "owned") for let in lets)

    roots = list(filter(updates, program.functions))
    summaries: dict[str, Summary] = defaultdict(set)

    def callees(name: str) -> list[str]:
        return walk.callees(program.functions[name]) if name else roots

    for group in walk.components("", callees)[:-1]:
        while True:
            before = [summaries[name] for name in group]
            for name in group:
                summaries[name] = _Analysis(summaries).function(program.functions[name])
            recurs = len(group) > 1 or group[0] in callees(group[0])
            if not recurs or before == [summaries[name] for name in group]:
                break


@functools.lru_cache(maxsize=4096)
def _paths(type_: ty.Type) -> Sequence[Path]:
    if isinstance(type_, ty.TensorType):
        return [()] if type_.rank else []
    if isinstance(type_, ty.TupleType):
        inner = [(i, *path) for i, part in enumerate(type_.fields) for path in _paths(part)]
        return [] if type_ == ty.NONE else [(), *inner]
    return [(), _INSIDE]


def _cells(atoms: Iterable[ir.Atom]) -> list[Cell]:
    return [_cell(atom, path) for atom in atoms for path in _paths(ir.type_of(atom))]


def _cell(atom: ir.Atom, path: Path) -> Cell:
    return (atom, path) if isinstance(atom, ir.Var) else _WEIGHT


@dataclass
class _State:
    same: dict[Cell, set[Cell]] = field(default_factory=dict)
    stale: dict[Cell, ir.Let] = field(default_factory=dict)

    def copy(self) -> _State:
        return _State({cell: set(others) for cell, others in self.same.items()}, dict(self.stale))

    def take(self, cell: Cell, sources: Iterable[Cell]) -> None:
        """`cell` may be any of `sources`, and so any that they may be."""
        found: set[Cell] = set()
        for source in sources:
            found |= {source, *self.same.get(source, ())}
            if source in self.stale:
                self.stale[cell] = self.stale[source]
        if found := found - {cell}:
            self.same.setdefault(cell, set()).update(found)
            for other in found - {_WEIGHT}:
                self.same.setdefault(other, set()).add(cell)

    def drop(self, cells: Iterable[Cell]) -> None:
        for cell in cells:
            self.stale.pop(cell, None)
            for other in self.same.pop(cell, set()) - {_WEIGHT}:
                self.same[other].discard(cell)

    def merge(self, other: _State) -> bool:
        """Whether that adds anything."""
        grows = not other.stale.keys() <= self.stale.keys()
        self.stale = other.stale | self.stale
        for cell, others in other.same.items():
            grows |= not others <= (own := self.same.setdefault(cell, set()))
            own |= others
        return grows


@dataclass
class _Join:
    """The states that reach some variables, without those bound since the first `depth`."""

    variables: Sequence[ir.Var]
    depth: int
    state: _State = field(default_factory=_State)


class _Analysis:
    def __init__(self, summaries: dict[str, Summary]) -> None:
        self.summaries, self.summary = summaries, Summary()
        self.state, self.bound = _State(), list[ir.Var]()

    def function(self, function: ir.Function) -> Summary:
        for position, param in enumerate(function.params):
            for path in _paths(ir.type_of(param)):
                self.state.take((param, path), [(position, path)])
        self.block(function.body, {})
        return self.summary

    def read(self, cells: Iterable[Cell], span: Span) -> None:
        for cell in cells:
            if (update := self.state.stale.get(cell)) is not None:
                name = cell[0].name
                where = f"through `{name}`" if name else "through another name"
                also = [Label(span, "the old value is read here")] if span != update.span else []
                raise shown_elsewhere(_name(update), where, update.span, also)

    def move(self, owner: Any, atom: ir.Atom, into: Path = (), out_of: Path = ()) -> None:
        type_ = ir.type_of(atom)
        for step in out_of:
            type_ = ty.children(type_)[step]
        for path in _paths(type_):
            self.state.take((owner, into + path), [_cell(atom, out_of + path)])

    def block(self, block: ir.Block, joins: dict[ir.Jump, _Join]) -> None:
        count, exit_ = len(self.bound), block.exit
        for let in block.lets:
            if walk.blocks_of(let.expr):
                self.control(let, joins)
            else:
                self.plain(let)
            self.bound += let.targets
        if exit_.jump in joins:
            self.jump(exit_.args, joins[exit_.jump])
        elif exit_.jump is ir.Jump.RETURN:
            self.read(_cells(exit_.args), exit_.span)
            self.move(_RESULT, exit_.args[0])
            for path in _paths(ir.type_of(exit_.args[0])):
                others = self.state.same.get((_RESULT, path), ())
                self.summary |= {(path, x) for x in others if not isinstance(x[0], ir.Var)}
        del self.bound[count:]

    def jump(self, args: Sequence[ir.Atom], join: _Join) -> bool:
        """All at once, since a loop's variables may change places."""
        pairs = list(zip(join.variables, args, strict=True))
        for var, arg in pairs:
            self.move((var,), arg)
        self.state.drop(_cells(self.bound[join.depth :]))
        for var, arg in pairs:
            for path in _paths(ir.type_of(arg)):
                self.state.take((var, path), [((var,), path)])
                self.state.drop([((var,), path)])
        return join.state.merge(self.state)

    def control(self, let: ir.Let, joins: dict[ir.Jump, _Join]) -> None:
        expr, depth, before = let.expr, len(self.bound), self.state
        after = _Join(let.targets, depth)
        if isinstance(expr, ir.Loop):
            again, seen = _Join(expr.params, depth), _State()
            self.jump(expr.args, again)
            self.bound += expr.params
            while seen.merge(again.state) | (self.state is before):
                self.state = again.state.copy()
                self.block(expr.body, {ir.Jump.BREAK: after, ir.Jump.CONTINUE: again})
        else:
            self.read(_cells(expr.args), let.span)
            patterns = [arm.pattern for arm in expr.arms] if isinstance(expr, ir.Match) else ()
            for number, side in enumerate(walk.blocks_of(expr)):
                self.state, self.bound = before.copy(), self.bound[:depth]
                if patterns:
                    self.matched(patterns[number], expr.args[0])
                self.block(side, {**joins, ir.Jump.YIELD: after})
        self.state, self.bound = after.state, self.bound[:depth]

    def matched(self, pattern: ir.Pattern, subject: ir.Atom) -> None:
        """What is left of a list that is being walked is still that list."""
        constructor = getattr(pattern, "constructor", None)
        for var in walk.pattern_vars(pattern):
            if var is pattern or (constructor is CONS and var is pattern.fields[1]):  # type: ignore[union-attr]
                self.move(var, subject)
            else:
                sources = [(subject, _INSIDE)] if constructor else _cells([subject])
                for cell in _cells([var]):
                    self.state.take(cell, sources)
            self.bound.append(var)

    def plain(self, let: ir.Let) -> None:
        expr, args, target = let.expr, let.expr.args, let.targets[0] if let.targets else None
        if isinstance(expr, ir.Unpack):
            for i, var in enumerate(let.targets):
                self.move(var, args[0], out_of=(i,))
        elif isinstance(expr, ir.Pack):
            for i, arg in enumerate(args):
                self.move(target, arg, into=(i,))
        elif isinstance(expr, ir.Copy):
            self.move(target, args[0])
        elif isinstance(expr, ir.Prim):
            self.operator(let, expr)
        else:
            self.read(cells := _cells(args), let.span)
            if isinstance(expr, ir.Call):
                self.call(let, expr)
            elif isinstance(expr, ir.Apply):
                for cell in _cells(let.targets):
                    self.state.take(cell, cells)
            else:
                tail = (args[1], ()) if getattr(expr, "constructor", None) is CONS else None
                self.state.take((target, _INSIDE), (cell for cell in cells if cell != tail))

    def call(self, let: ir.Let, call: ir.Call) -> None:
        shared: list[Cell] = []
        for path, (owner, other) in self.summaries[call.function]:
            source: Cell
            if owner == _RESULT:
                shared.append(source := (frozenset((path, other)), ()))
            else:
                source = _cell(call.args[owner], other) if isinstance(owner, int) else _WEIGHT
            self.state.take((let.targets[0], path), [source])
        self.state.drop(shared)

    def operator(self, let: ir.Let, expr: ir.Prim) -> None:
        (target,), first = let.targets, expr.args[0]
        given, is_tensor = ir.type_of(first), isinstance(first.type, ty.TensorType)
        if expr.op == "owned":
            return self.update(let, expr)
        if isinstance(given, ty.TupleType) and expr.op in ("field", "getitem"):
            for into, position in _picked(expr, given):
                self.move(target, first, into, (position,))
            return None
        if expr.op not in MEASURES or not is_tensor:
            self.read(_cells(expr.args), let.span)
        if expr.op == "copy":
            for path in _paths(given)[1:]:
                self.state.take((target, path), [(first, path)])
        elif expr.op == "stop_gradient" or (expr.op == "unstack" and not is_tensor):
            self.move(target, first)
        elif _shares(let, expr):
            sources = _cells(expr.args) if expr.op != "getitem" or is_tensor else [(first, _INSIDE)]
            is_new = expr.op in ("unstack", "split")
            for cell in _cells([target])[is_new:]:
                self.state.take(cell, sources)
        return None

    def update(self, let: ir.Let, expr: ir.Prim) -> None:
        (new, old), state = expr.args, self.state
        paths = list(_changed(ir.type_of(old), expr.attrs["path"]))
        if None in paths:
            raise shown_elsewhere(_name(let), "through any other name for the same item", let.span)
        cells = [_cell(old, path) for path in paths if path is not None]
        self.read(cells, let.span)
        for cell in cells:
            for other in (cell, *state.same.get(cell, ())):
                if not isinstance(other[0], ir.Var):
                    where = "outside the model" if other == _WEIGHT else "to the caller"
                    raise shown_elsewhere(_name(let), where, let.span)
                state.stale[other] = let
        self.move(let.targets[0], new)
        state.drop((let.targets[0], path) for path in paths if path is not None)


def _name(update: ir.Let) -> str:
    assert isinstance(update.expr, ir.Prim)
    return str(update.expr.attrs["name"])


def _picked(expr: ir.Prim, whole: ty.TupleType) -> list[tuple[Path, int]]:
    """The fields that this reads, each with its place in the result."""
    if expr.op == "field":
        return [((), (whole.names or ()).index(expr.attrs["key"]))]
    (key,) = keyed(expr.attrs["index"], [int(ir.stored_of(arg)) for arg in expr.args[1:]])
    found = range(len(whole.fields))[key]
    return [((i,), x) for i, x in enumerate(found)] if isinstance(key, slice) else [((), found)]


def _shares(let: ir.Let, expr: ir.Prim) -> bool:
    """Whether NumPy's result may be a view, or Python's may hold what its operands hold."""
    if expr.op == "getitem":
        return not any(ir.tensor_of(index).rank for index in expr.args[1:])
    is_new = expr.op in MEASURES or expr.op in STRUCTURES or expr.op == GRADIENT
    return traits.family(let) in (Family.VIEW, Family.STRUCTURE) and not is_new


def _changed(type_: ty.Type, steps: Sequence[Any]) -> Iterator[Path | None]:
    """The cells that an update along these keys may change. None for one inside a list."""
    if not steps or isinstance(type_, ty.TensorType):
        yield from _paths(type_)[:1]
    elif not isinstance(type_, ty.TupleType):
        yield None
    else:
        count, step = len(type_.fields), steps[0]
        for i, part in enumerate(type_.fields):
            if step in (None, i, i - count, type_.names and type_.names[i]):
                yield from (
                    path if path is None else (i, *path) for path in _changed(part, steps[1:])
                )
