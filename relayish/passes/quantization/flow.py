"""Follows weights to the operators that read them, through calls, tuples, data and views.

It needs no types. A function is walked, and copied, once for each way in which weights reach it.
What it finds may be incomplete, so it only chooses how to round, and never replaces a value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.dims import UNKNOWN
from relayish.ir.lists import CONS
from relayish.ops.differential import GRADIENT
from relayish.ops.folding import fold
from relayish.ops.indexing import keyed
from relayish.ops.structure import MEASURES

JOINED = -1
"""In place of a weight's axis, where a view runs from one weight into another."""
_DEEPEST_VALUE, _DEEPEST_WALK, _MOST_ROUNDS, _MOST_COPIES = 8, 120, 4, 512
_SAME = {"stop_gradient", "with_fields", "shaped_as", "astype", "astype_like", "as_float"}
_VIEWS = {
    "transpose", "swapaxes", "moveaxis", "expand_dims", "squeeze", "flip", "reshape", "split",
    "getitem", "unstack",
}  # fmt: skip


class View(NamedTuple):
    """For each axis of a part of a weight, the weight's own axes that vary along it."""

    weight: ir.Weight
    shape: tuple[int, ...]
    axes: tuple[frozenset[int], ...]


class Known(NamedTuple):
    """The weights and closures that a value may be or hold. If `certain`, it is its `views`."""

    views: tuple[View, ...] = ()
    fields: tuple[tuple[Hashable, Known], ...] = ()
    closures: tuple[tuple[ir.Let, tuple[Known, ...]], ...] = ()
    certain: bool = False

    def field(self, key: Hashable) -> Known:
        return next((known for own, known in self.fields if own == key), NOTHING)


NOTHING = Known()
Env = dict[ir.Atom, Known]
Joins = dict[ir.Jump, list[Sequence[Known]]]


def join(a: Known, b: Known) -> Known:
    if a == b:
        return a
    left, right = dict(a.fields), dict(b.fields)
    fields = ((k, join(left.get(k, NOTHING), right.get(k, NOTHING))) for k in left | right)
    return Known(_union(a.views, b.views), tuple(fields), _union(a.closures, b.closures))


def _union(*groups: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(item for group in groups for item in group))


def _joined(rows: Sequence[Sequence[Known]], count: int) -> tuple[Known, ...]:
    found = tuple(rows[0]) if rows else (NOTHING,) * count
    for row in rows[1:]:
        found = tuple(map(join, found, row))
    return found


def _depth(known: Known) -> int:
    inner = [*(field for _, field in known.fields), *(x for _, xs in known.closures for x in xs)]
    return 1 + max(map(_depth, inner), default=0)


def _holding(fields: Iterable[tuple[Hashable, Known]]) -> Known:
    kept = (pair for pair in fields if pair[1] != NOTHING and _depth(pair[1]) < _DEEPEST_VALUE)
    return Known(fields=tuple(kept))


def _is_recursive(constructor: ty.Constructor, position: int) -> bool:
    constructor.data.complete()
    return getattr(constructor.field_types[position], "data", None) is constructor.data


class Flow:
    """`reads` is told of each operator, and may put other bindings in its place."""

    def __init__(self, program: ir.Program, follows: Callable[[ir.Weight], bool]) -> None:
        self.program, self.follows = program, follows
        self.made: dict[ir.Atom, ir.Expr] = {}
        self._applied: dict[tuple[ir.Let, tuple[Known, ...]], tuple[Known, ...]] = {}
        self._copies: dict[str, dict[tuple[Known, ...], str]] = {}
        self._results: dict[str, Known] = {}
        self._functions: dict[str, ir.Function] = {}
        self._taken: set[str] = set()
        self._open: dict[str, tuple[Known, ...]] = {}
        self._put_off: list[tuple[str, str, tuple[Known, ...]]] = []
        self._depth = 0

    def reads(self, let: ir.Let, expr: ir.Prim, args: Sequence[Known]) -> Sequence[ir.Let] | None:
        """What it gives is walked in its turn. None leaves the binding as it is."""
        return None

    def run(self) -> ir.Program:
        """A closure is copied for what it is applied to, which may show only after it is made."""
        for _ in range(_MOST_ROUNDS):
            before, main = dict(self._applied), self.program.main
            self._copies, self._results, self._functions = {}, {}, {}
            self._taken = set(self.program.functions)
            self._call(main.name, (NOTHING,) * len(main.params))
            while self._put_off:
                self._walk(*self._put_off.pop())
            if self._applied == before:
                break
        return walk.reachable(ir.Program(self._functions, self.program.entry))

    def _call(self, name: str, args: tuple[Known, ...]) -> str:
        copies = self._copies.setdefault(name, {})
        if name in self._open:
            args = tuple(map(join, self._open[name], args))
        if args not in copies and len(copies) >= _MOST_COPIES:
            args = (NOTHING,) * len(args)
        if args not in copies:
            copies[args] = own = walk.unique(name, self._taken) if copies else name
            self._taken.add(own)
            if self._depth < _DEEPEST_WALK:
                self._walk(name, own, args)
            else:
                self._put_off.append((name, own, args))
        return copies[args]

    def _walk(self, name: str, own: str, args: tuple[Known, ...]) -> None:
        function, outer, returned = self.program.functions[name], self._open, list[Any]()
        self._open = {**outer, name: args}
        env: Env = dict(zip(function.params, args, strict=False))
        body = self._block(function.body, env, {ir.Jump.RETURN: returned})
        self._open, (self._results[own],) = outer, _joined(returned, 1)
        title = function.title or (name if own != name else "")
        self._functions[own] = replace(function, name=own, body=body, title=title)

    def _known(self, atom: ir.Atom, env: Env) -> Known:
        if isinstance(atom, ir.Weight) and self.follows(atom):
            axes = tuple(frozenset({axis}) for axis in range(atom.type.rank))
            return Known((View(atom, atom.stored.shape, axes),), certain=True)
        return env.get(atom, NOTHING)

    def _block(self, block: ir.Block, env: Env, joins: Joins) -> ir.Block:
        self._depth += 1
        lets, pending = [], list(reversed(block.lets))
        while pending:
            let = pending.pop()
            args = tuple(self._known(atom, env) for atom in let.expr.args)
            if isinstance(let.expr, ir.Prim) and any(known.views for known in args):
                if (instead := self.reads(let, let.expr, args)) is not None:
                    pending += reversed(instead)
                    continue
            let, results = self._let(let, args, env, joins)
            env.update(zip(let.targets, results, strict=False))
            self.made.update(dict.fromkeys(let.targets, let.expr))
            lets.append(let)
        if block.exit.jump in joins:
            joins[block.exit.jump].append([self._known(atom, env) for atom in block.exit.args])
        self._depth -= 1
        return ir.Block(tuple(lets), block.exit)

    def _let(
        self, let: ir.Let, args: tuple[Known, ...], env: Env, joins: Joins
    ) -> tuple[ir.Let, Sequence[Known]]:
        match expr := let.expr:
            case ir.Prim(op=op) if op == GRADIENT:
                self._apply(args[0], args[1:])
            case ir.Prim():
                return let, [self._operator(let, expr, args)]
            case ir.Copy():
                return let, args
            case ir.Pack():
                named = zip(expr.names or (), args, strict=False)
                return let, [_holding([*enumerate(args), *named])]
            case ir.Unpack():
                fields = dict(args[0].fields)
                return let, [fields.get(i, NOTHING) for i in range(len(let.targets))]
            case ir.Construct():
                return let, [_cell(expr.constructor, args)]
            case ir.Call():
                name = self._call(expr.function, args)
                let = replace(let, expr=replace(expr, function=name))
                return let, [self._results.get(name, NOTHING)]
            case ir.Closure():
                rest = len(self.program.functions[expr.function].params) - len(args)
                site = (let, tuple(x if _depth(x) < _DEEPEST_VALUE else NOTHING for x in args))
                name = self._call(expr.function, args + self._applied.get(site, (NOTHING,) * rest))
                return replace(let, expr=replace(expr, function=name)), [Known(closures=(site,))]
            case ir.Apply():
                self._apply(args[0], args[1:])
            case ir.Loop():
                return self._loop(let, expr, args, env, joins)
            case ir.If() | ir.Match():
                for arm in expr.arms if isinstance(expr, ir.Match) else ():
                    _destructure(arm.pattern, args[0], env)
                joins = {**joins, ir.Jump.YIELD: []}
                let = walk.map_blocks(let, lambda side: self._block(side, env, joins))
                return let, _joined(joins[ir.Jump.YIELD], len(let.targets))
        return let, ()

    def _apply(self, function: Known, args: tuple[Known, ...]) -> None:
        for site in function.closures:
            made: Any = site[0].expr
            fits = len(made.args) + len(args) == len(self.program.functions[made.function].params)
            if fits and (site in self._applied or any(known != NOTHING for known in args)):
                self._applied[site] = _joined([self._applied.get(site, args), args], 0)

    def _loop(
        self, let: ir.Let, loop: ir.Loop, carried: tuple[Known, ...], env: Env, joins: Joins
    ) -> tuple[ir.Let, Sequence[Known]]:
        for _ in range(_MOST_ROUNDS):
            env.update(zip(loop.params, carried, strict=True))
            joins = {**joins, ir.Jump.CONTINUE: [carried], ir.Jump.BREAK: []}
            body = self._block(loop.body, env, joins)
            if carried == (carried := _joined(joins[ir.Jump.CONTINUE], 0)):
                break
        let = replace(let, expr=replace(loop, body=body))
        return let, _joined(joins[ir.Jump.BREAK], len(let.targets))

    def constant(self, atom: ir.Atom) -> Any:
        """A number or a tuple of them, or None."""
        if isinstance(made := self.made.get(atom), ir.Pack):
            parts = tuple(map(self.constant, made.args))
            return None if any(part is None for part in parts) else parts
        return np.asarray(atom.value)[()] if isinstance(atom, ir.Const) else None

    def is_view(self, expr: ir.Prim) -> bool:
        """Whether it only hands on its first operand, or parts of that which the program fixes."""
        if expr.op != "getitem":
            return expr.op in _SAME | _VIEWS | MEASURES | {"field_or"}
        picks = keyed(expr.attrs["index"], expr.args[1:])
        return not any(isinstance(item, ir.Var | ir.Weight) for item in picks)

    def _operator(self, let: ir.Let, expr: ir.Prim, args: Sequence[Known]) -> Known:
        if not args or (first := args[0]) == NOTHING:
            return NOTHING
        if expr.op in _SAME:
            result = getattr(let.targets[0].type, "dtype", None) or expr.attrs.get("dtype")
            return first if result in (None, ty.float32) else first._replace(certain=False)
        if expr.op in ("field", "field_or"):
            return first.field(expr.attrs["key"])
        if first.views:
            return self._viewed(let, expr, first) if expr.op in _VIEWS else NOTHING
        if expr.op == "concatenate":
            return _concatenated([part for _, part in first.fields], expr.attrs["axis"])
        if expr.op == "getitem" and expr.attrs["index"] == ("i",):
            if item := dict(first.fields).get((CONS, 0)):
                return item
            count = len(getattr(self.made.get(expr.args[0]), "args", ()))
            at = self.constant(expr.args[1])
            return NOTHING if at is None else first.field(int(at + count * (at < 0)))
        return first if expr.op == "unstack" else NOTHING

    def _viewed(self, let: ir.Let, expr: ir.Prim, source: Known) -> Known:
        certain = source.certain and self.is_view(expr)
        extent = getattr(let.targets[0].type, "extent", None)
        sizes = [size.value for size in getattr(extent, "dims", [UNKNOWN])]

        def apply(x: np.ndarray) -> Any:
            if expr.op == "unstack":
                return fold("moveaxis", [x], {"source": expr.attrs["axis"], "destination": 0})[0]
            if expr.op == "getitem":
                # Where the program computes a bound or a position, any will do.
                key = keyed(expr.attrs["index"], [(self.constant(a),) for a in expr.args[1:]])
                return x[tuple(map(_some, key))]
            if expr.op == "reshape" and None not in sizes:
                return x.reshape(sizes)
            return fold(expr.op, [x, *map(self.constant, expr.args[1:])], expr.attrs)

        parts = [_through(view, apply) for view in source.views]
        if expr.op == "split":
            count = min(map(len, parts))
            views = (tuple(some[i] for some in parts) for i in range(count))
            return _holding((i, Known(one, certain=certain)) for i, one in enumerate(views))
        known = Known(found := _union(*parts), certain=certain and bool(found))
        return _cell(CONS, (known, NOTHING)) if expr.op == "unstack" else known


def _some(item: Any) -> Any:
    if isinstance(item, slice):
        return slice(item.start and item.start[0], item.stop and item.stop[0], item.step)
    return (item[0] or 0) if isinstance(item, tuple) else item


def _through(view: View, apply: Callable[[np.ndarray], Any]) -> list[View]:
    """Runs a view operator on untouched memory, and reads from the strides where each axis went."""
    blank = np.empty(view.shape, np.uint8)
    try:
        result = apply(blank)
    except (IndexError, TypeError, ValueError):
        return []

    def spanned(size: int, stride: int) -> frozenset[int]:
        low, high = abs(stride), abs(stride) * size
        own = zip(view.axes, view.shape, blank.strides, strict=True)
        inside = (
            axes for axes, n, step in own if min(size, n) > 1 and step < high and low < step * n
        )
        return frozenset[int]().union(*inside)

    return [
        View(view.weight, x.shape, tuple(map(spanned, x.shape, x.strides)))
        for x in (result if isinstance(result, tuple | list) else [result])
        if isinstance(x, np.ndarray) and x.base is blank and math.prod(x.shape)
    ]


def _concatenated(parts: Sequence[Known], axis: int) -> Known:
    views = [
        view for part in parts for view in part.views if -len(view.axes) <= axis < len(view.axes)
    ]
    total, found = sum(view.shape[axis] for view in views), []
    for view in views:
        shape, axes = list(view.shape), list(view.axes)
        shape[axis], axes[axis] = total, axes[axis] | {JOINED}
        found.append(View(view.weight, tuple(shape), tuple(axes)))
    return Known(tuple(found), certain=bool(found) and all(part.certain for part in parts))


def _cell(constructor: ty.Constructor, args: Sequence[Known]) -> Known:
    """All the cells of a recursive value are taken together, so a list has one kind of item."""
    own = [(i, x) for i, x in enumerate(args) if not _is_recursive(constructor, i)]
    found = _holding(((constructor, i), x) for i, x in own)
    if len(constructor.data.constructors) == 1:
        named = _holding((constructor.field_names[i], x) for i, x in own)
        return Known(fields=found.fields + named.fields)
    for inner in (x for i, x in enumerate(args) if _is_recursive(constructor, i)):
        found = join(found, inner)
    return join(found, NOTHING)


def _destructure(pattern: ir.Pattern, known: Known, env: Env) -> None:
    if isinstance(pattern, ir.Var):
        env[pattern] = known
    elif isinstance(pattern, ir.Alias):
        env[pattern.var] = known
        _destructure(pattern.pattern, known, env)
    elif isinstance(pattern, ir.Destructure):
        for i, field in enumerate(pattern.fields):
            if (constructor := pattern.constructor) and _is_recursive(constructor, i):
                _destructure(field, known, env)
            else:
                _destructure(field, known.field((constructor, i) if constructor else i), env)
