"""Computes a fold over a tree one height at a time, so that its matrix products have many rows.

A cheap recursion numbers the nodes and lists them by constructor. Each result is then a table with
a row for each node. All the nodes of one height and constructor read their children's rows and
write their own together. The checks of a node's fields are made by the recursion, in its order.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.lists import CONS, NIL, list_of
from relayish.ir.prune import prune
from relayish.ops.record import Family
from relayish.passes import loops, speculation, traits
from relayish.passes.batching_rules import Batcher
from relayish.passes.emit import Emitter, integer
from relayish.passes.notes import Notes
from relayish.passes.simplify import simplify_function

_INTS = traits.with_rows(ty.INT)
_LARGEST = 1 << 16  # elements of a value for one node, of which a height may have thousands


@dataclass
class _Case:
    """One arm. Its columns are the nodes' numbers, heights, children's numbers, and `items`."""

    pattern: ir.Destructure
    calls: list[ir.Let] = field(default_factory=list)
    visit: list[ir.Let] = field(default_factory=list)
    """The calls and the checks, with what those need, in the order written."""
    work: list[ir.Let] = field(default_factory=list)
    items: list[ir.Var] = field(default_factory=list)
    results: tuple[ir.Atom, ...] = ()

    @property
    def columns(self) -> list[Any]:
        held = traits.leaf_types(*map(ir.type_of, self.items))
        return [ty.INT] * (2 + len(self.calls)) + held


def batch_trees(program: ir.Program, notes: Notes, adding: bool = False) -> ir.Program:
    """With `adding`, floats are added into their tables' zeros, which has the simpler gradient."""
    functions = dict(program.functions)
    for name, group in () if traits.draws(program) else walk.recursive_groups(program).items():
        function = functions[name]
        products = [
            x for x in walk.all_lets(function.body) if traits.family(x) is Family.CONTRACTION
        ]
        if not products or "batched" in function.attrs:
            continue
        fold = _Fold(function, walk.unique("number_nodes", functions), adding)
        obstacle = fold.obstacle() if len(group) == 1 else "several functions call each other"
        for product in products:
            done = "batched over the nodes of one height"
            notes.add(product.span, f"not batched over the tree: {obstacle}" if obstacle else done)
        if obstacle is None:
            functions[fold.walker] = fold.numbering()
            functions[name] = fold.by_height()
    return ir.Program(functions, program.entry)


def is_fold(function: ir.Function) -> bool:
    """Whether `batch_trees` can batch this recursion."""
    return _Fold(function, "", False).obstacle() is None


def _is_fixed(type_: ty.Type | None) -> bool:
    return isinstance(type_, ty.TensorType) and all(d.value is not None for d in type_.shape)


class _Fold:
    def __init__(self, function: ir.Function, walker: str, adding: bool) -> None:
        self.walker, self.adding = walker, adding
        self.function = function = _one_match(function)
        self.body = loops.push_returns(function.body)
        self.result = function.result or ty.NEVER
        self.tables = traits.leaf_types(self.result)
        self.cases: list[_Case] = []
        self.varying: set[ir.Atom] = set()
        self.position = 0
        self.late: list[ir.Let] = []
        """What can fail on the children's results or on a product, which the recursion lacks."""

    def invariant(self, atom: ir.Atom) -> bool:
        return atom not in self.varying

    def obstacle(self) -> str | None:
        """Reads the cases, or says why this is no fold that can be batched."""
        params = self.function.params
        moving = set(range(len(params))) - walk.unchanged_params(self.function)
        if len(moving) != 1:
            return "a call passes down more than the subtree"
        self.position = moving.pop()
        tree, (*before, last) = params[self.position], self.body.lets
        plain = all(traits.is_pure(let) and tree not in let.expr.args for let in before)
        if (
            not plain
            or not isinstance(last.expr, ir.Match)
            or last.expr.args != (tree,)
            or last.targets
        ):
            return "the function is not one match on the tree"
        if not all(map(_is_fixed, self.tables)):
            return "its result is not tensors of fixed sizes"
        self.varying.add(tree)
        for arm in last.expr.arms:
            if not isinstance(arm.pattern, ir.Destructure) or not self.read(arm.pattern, arm.body):
                return "a case branches, loops, or has a step with no batched form"
        # A lone `assert` gives the same error at whichever node it fails first.
        others = traits.failures(self.body) - sum(len(case.calls) for case in self.cases) - 1
        if self.late and (others or not traits.is_assertion(self.late[0])):
            return "a step can fail on a result, and the nodes' order decides the error"
        if any(speculation.extent(x.targets[0])[1] > _LARGEST for x in self.per_node()):
            return "the values of many nodes would need too much memory"
        return None

    def per_node(self) -> list[ir.Let]:
        work = (let for case in self.cases for let in case.work if speculation.allocates(let))
        return [let for let in work if not self.invariant(let.targets[0])]

    def read(self, pattern: ir.Destructure, body: ir.Block) -> bool:
        case, fields = _Case(pattern), walk.pattern_vars(pattern)
        case.results = body.exit.args
        if body.exit.jump is not ir.Jump.RETURN:
            return False
        parts, made = Emitter(body.exit.span), traits.definitions(body)
        case.results = tuple(_leaves(parts, case.results[0], made))
        ending = ir.Exit(ir.Jump.RETURN, case.results)
        lets = prune(ir.Block((*body.lets, *parts.lets), ending), traits.is_pure).lets
        self.varying.update(fields)
        lifter = Batcher(self.invariant)
        heavy: set[ir.Atom] = set()
        for let in lets:
            varying = [arg for arg in let.expr.args if not self.invariant(arg)]
            shared = not varying
            if isinstance(let.expr, ir.Call) and let.expr.function == self.function.name:
                case.calls.append(let)
                case.visit.append(let)
                heavy.update(let.targets)
                if let.expr.args[self.position] not in fields:
                    return False
            elif (
                shared
                and (not traits.is_safe(let) or speculation.grows(let))
                or varying
                and (not lifter.has_rule(let) or speculation.spreads(let, varying))
            ):
                return False
            else:
                self.divide(case, let, heavy)
            self.varying.update(() if shared else let.targets)
        visit = prune(ir.Block(tuple(case.visit), ir.Exit(ir.Jump.NONE)), traits.is_pure)
        case.visit = list(visit.lets)
        read = {*case.results, *(arg for let in case.work for arg in let.expr.args)}
        case.items = [var for var in fields if var in read]
        self.cases.append(case)
        whole = self.function.params[self.position]
        return whole not in read and all(map(_is_fixed, case.columns))

    def divide(self, case: _Case, let: ir.Let, heavy: set[ir.Atom]) -> None:
        """Give `let` to the batch, and its check to the recursion if that has what it reads."""
        light = heavy.isdisjoint(let.expr.args)
        if not light or traits.family(let) is Family.CONTRACTION:
            heavy.update(let.targets)
        if traits.is_pure(let):
            case.visit += [let] if heavy.isdisjoint(let.targets) else []
        elif light and traits.is_assertion(let):
            case.visit.append(let)
            return
        elif (check := speculation.check(let)) and all(
            heavy.isdisjoint(x.expr.args) for x in check
        ):
            # An integer may be an index in its turn. Anything else is left to the batch.
            if light and ir.tensor_of(let.targets[0]).element not in ty.FLOATS:
                case.visit.append(let)
            else:
                case.visit += check
                heavy.update(let.targets)
        else:
            self.late.append(let)
        case.work.append(let)

    @property
    def shared(self) -> list[ir.Var]:
        """What the checks read from outside their cases."""
        lets = tuple(x for case in self.cases for x in case.visit if x not in case.calls)
        free = walk.free_vars(ir.Block(lets, ir.Exit(ir.Jump.NONE)))
        return list(filter(self.invariant, free))

    @property
    def listing(self) -> ty.TupleType:
        """A height, the count of nodes so far, and every case's columns."""
        lists = (list_of(column) for case in self.cases for column in case.columns)
        return ty.TupleType((ty.INT, ty.INT, *lists))

    def numbering(self) -> ir.Function:
        """Numbers each node after its children, and adds it to its case's columns."""
        span, tree = self.body.lets[-1].span, self.function.params[self.position]
        params = tuple(ir.Var("", type_, span) for type_ in self.listing.fields[1:])
        arms, start, shared = [], 0, self.shared
        for case in self.cases:
            out = Emitter(span)
            count, *columns = params
            height: ir.Atom = integer(0)
            children = []
            for let in case.visit:
                if let not in case.calls:
                    out.lets.append(let)
                    continue
                args = (let.expr.args[self.position], *shared, count, *columns)
                visit = ir.Call(args, self.walker)
                below, count, *columns = out.unpack(out.let(visit, self.listing))
                height = out.prim("maximum", [height, _plus(out, below, 1)], ty.INT)
                children.append(_plus(out, count, -1))
            held = [leaf for item in case.items for leaf in _leaves(out, item, {})]
            for at, value in enumerate([count, height, *children, *held], start):
                columns[at] = out.let(
                    ir.Construct((value, columns[at]), CONS), ir.type_of(columns[at])
                )
            start += len(case.columns)
            listed = out.let(ir.Pack((height, _plus(out, count, 1), *columns)), self.listing)
            arms.append(ir.Arm(case.pattern, out.block(ir.Jump.RETURN, listed)))
        choice = ir.Let((), ir.Match((tree,), tuple(arms)), span)
        body = ir.Block((choice,), ir.Exit(ir.Jump.NONE, (), span))
        made = ir.Function(self.walker, (tree, *shared, *params), body, self.listing, span=span)
        return walk.Renamer().function(made)

    def by_height(self) -> ir.Function:
        out = Emitter(self.function.span)
        out.lets += self.body.lets[:-1]
        empty = [out.let(ir.Construct((), NIL), type_) for type_ in self.listing.fields[2:]]
        tree = self.function.params[self.position]
        visit = ir.Call((tree, *self.shared, integer(0), *empty), self.walker)
        top, count, *lists = out.unpack(out.let(visit, self.listing))
        tables: list[ir.Atom] = [_zeros(out, count, type_) for type_ in self.tables]
        inner, supply = [], iter(lists)
        for case in self.cases:
            columns = [
                out.prim("stack", [next(supply)], traits.with_rows(t), axis=0) for t in case.columns
            ]
            if case.calls:
                order = out.prim("argsort", [columns[1]], _INTS, axis=0, descending=False)
                tally: list[ir.Atom] = [
                    _zeros(out, _plus(out, top, 1), ty.INT),
                    columns[1],
                    integer(1),
                ]
                sizes = out.prim("scatter", tally, _INTS, axis=0, mode="add")
                inner.append((case, sizes, [_take(out, column, order) for column in columns]))
            else:
                tables = self.compute(out, case, list(columns), tables)

        step = Emitter(out.span)
        height, *starts = (ir.Var("", ty.INT, out.span) for _ in range(1 + len(inner)))
        carried = tuple(ir.Var("table", table.type, out.span) for table in tables)
        more = step.prim("less_equal", [height, top], ty.BOOL)
        sides = (
            Emitter(out.span).block(ir.Jump.YIELD),
            Emitter(out.span).block(ir.Jump.BREAK, *carried),
        )
        step.lets.append(ir.Let((), ir.If((more,), *sides), out.span))
        current: list[ir.Atom] = list(carried)
        stops = []
        for (case, sizes, columns), start in zip(inner, starts, strict=True):
            size = step.prim("getitem", [sizes, height], ty.INT, index=("i",))
            stops.append(stop := step.prim("add", [start, size], ty.INT))
            level: list[ir.Atom] = [
                step.prim("getitem", [c, start, stop], ir.type_of(c), index=((True, True, 1),))
                for c in columns
            ]
            current = self.compute(step, case, level, current)
        body = step.block(ir.Jump.CONTINUE, _plus(step, height, 1), *stops, *current)
        first = (integer(1), *(integer(0) for _ in starts), *tables)
        final = tuple(replace(table) for table in carried)
        out.lets.append(ir.Let(final, ir.Loop(first, (height, *starts, *carried), body), out.span))

        pairs = zip(final, self.tables, strict=True)
        root = [
            out.prim("getitem", [table, integer(-1)], type_, index=("i",)) for table, type_ in pairs
        ]
        result = out.assembled(self.result, iter(root))
        return replace(self.function, body=out.block(ir.Jump.RETURN, result))

    def compute(
        self, out: Emitter, case: _Case, columns: list[ir.Atom], tables: list[ir.Atom]
    ) -> list[ir.Atom]:
        """The tables, with the rows of the nodes in `columns` written."""
        lifter, span = Batcher(self.invariant), out.span
        numbers, _, *rest = columns
        for call, children in zip(case.calls, rest, strict=False):
            read = [_take(out, table, children) for table in tables]
            lifter.chunks[call.targets[0]] = out.assembled(self.result, iter(read))
        held = iter(rest[len(case.calls) :])
        lifter.chunks.update((x, out.assembled(ir.type_of(x), held)) for x in case.items)
        for let in case.work:
            out.span = let.span
            if all(map(self.invariant, let.expr.args)):
                out.lets.append(let)
                continue
            lifter.batched(lifted := Emitter(let.span), let)
            # An operand that all nodes share has not been checked if there is none of this case.
            unchecked = any(self.invariant(let.expr.args[i]) for i in speculation.suspects(let))
            for new in lifted.lets:
                speculation.guarded(out, new) if unchecked else out.lets.append(new)
        out.span = span
        written: list[ir.Atom] = []
        for table, result in zip(tables, case.results, strict=True):
            type_, rows = ir.tensor_of(table), lifter.chunks.get(result, result)
            mode = "add" if self.adding and type_.element in ty.FLOATS else "set"
            written.append(out.prim("scatter", [table, numbers, rows], type_, axis=0, mode=mode))
        return written


def _one_match(function: ir.Function) -> ir.Function:
    """With what follows a match on a parameter moved into each of its cases."""
    lets, exit_ = function.body.lets, function.body.exit
    for position, let in enumerate(lets):
        if isinstance(let.expr, ir.Match) and let.expr.args[0] in function.params:
            if position + 1 == len(lets):
                break

            def extended(case: ir.Block, let: ir.Let = let, after: int = position + 1) -> ir.Block:
                if case.exit.jump is not ir.Jump.YIELD:
                    return case
                pairs = zip(let.targets, case.exit.args, strict=True)
                copies = [ir.Let((target,), ir.Copy((value,)), let.span) for target, value in pairs]
                return ir.Block((*case.lets, *copies, *lets[after:]), exit_)

            last = walk.map_blocks(replace(let, targets=()), extended)
            body = ir.Block((*lets[:position], last), ir.Exit(ir.Jump.NONE, (), let.span))
            return simplify_function(replace(function, body=body))
    return function


def _leaves(out: Emitter, value: ir.Atom, made: dict[ir.Atom, ir.Let]) -> list[ir.Atom]:
    if not isinstance(value.type, ty.TupleType):
        return [value]
    packed = value in made and isinstance(made[value].expr, ir.Pack)
    fields = made[value].expr.args if packed else out.unpack(value)
    return [leaf for field in fields for leaf in _leaves(out, field, made)]


def _plus(out: Emitter, value: ir.Atom, amount: int) -> ir.Var:
    return out.prim("add", [value, integer(amount)], ty.INT)


def _take(out: Emitter, table: ir.Atom, rows: ir.Atom) -> ir.Var:
    return out.prim("take", [table, rows], ir.type_of(table), axis=0)


def _zeros(out: Emitter, count: ir.Atom, row: ty.Type) -> ir.Var:
    assert isinstance(row, ty.TensorType)
    sizes = (count, *(integer(size.value or 0) for size in row.shape))
    shape = out.let(ir.Pack(sizes), ty.TupleType((ty.INT,) * len(sizes)))
    zero = ir.Const(np.dtype(row.element).type(0))
    return out.prim("broadcast_to", [zero, shape], traits.with_rows(row))
