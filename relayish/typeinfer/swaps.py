"""Finds two things in the wrong order, by exchanging them and inferring again.

Such a mistake shows far from its place, and often more than once. The search runs only when
errors are about to be reported, and its work is bounded.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from relayish.diagnostics import Diagnostic, Label, Origin, Span
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.typeinfer.instance import Instance
from relayish.typeinfer.reports import MOST_LABELS

if TYPE_CHECKING:
    from relayish.typeinfer.entry import Typed

T = TypeVar("T")
_MOST_TRIES = 24
_MOST_BINDINGS = 20_000  # inferred again, over all the tries


@dataclass
class _Row:
    """Values that are written in a row. `swap` infers again with two of them exchanged."""

    span: Span
    what: str
    names: Sequence[str]
    types: Sequence[ty.Type]
    swap: Callable[[int, int], Sequence[Diagnostic]]
    callee: ir.Function | None = None


def explain(typed: Typed) -> list[Diagnostic]:
    """The problems of `typed`, with those that one exchange would mend made into one."""
    problems = list(typed.problems)
    tries = min(_MOST_TRIES, _MOST_BINDINGS // (typed.inference.steps + 1))
    before = {_identity(d) for d in problems}
    mends = []
    for row, i, j in _candidates(typed)[:tries] if tries and problems else ():
        left = {_identity(d) for d in row.swap(i, j)}
        if left < before:
            mends.append((left, row, i, j))
        if not left:
            break
    explained = []
    for left, row, i, j in sorted(mends, key=lambda mend: len(mend[0])):
        mended = [d for d in problems if _identity(d) not in left]
        # Any two names can be exchanged to mend one use. That is no reason, if it has its own cure.
        if mended and not (row.what == "names" and len(mended) == 1 and mended[0].hint):
            problems = [d for d in problems if d not in mended]
            explained.append(_noted(mended[0], row, i, j))
    return explained + problems


def _identity(problem: Diagnostic) -> tuple[str, Span]:
    return problem.code, problem.labels[0].span


def _noted(problem: Diagnostic, row: _Row, i: int, j: int) -> Diagnostic:
    pair = f"{row.what} {i + 1} and {j + 1}"
    if row.names[i] and row.names[j]:
        pair = f"`{row.names[i]}` and `{row.names[j]}`"
    primary, *others = problem.labels
    if row.span.line != primary.span.line or row.span.file != primary.span.file:
        others = [label for label in others[:2] if label.span != row.span] + [
            Label(row.span, f"{pair} look swapped"),
            *(label for label in others[2:] if label.span.line != row.span.line),
        ]
    if row.callee is not None and not row.callee.span.in_library:
        takes = ", ".join(param.name for param in row.callee.params)
        others.insert(3, Label(row.callee.span, f"takes ({takes})"))
    hint = f"the types fit if {pair} on line {row.span.line} are swapped"
    hint = f"{problem.hint}; or {hint}" if problem.hint else hint
    return replace(problem, labels=[primary, *others][:MOST_LABELS], hint=hint)


def _candidates(typed: Typed) -> list[tuple[_Row, int, int]]:
    """Pairs that differ in type and have a part in some problem, the likeliest first."""
    ranked = []
    evidence, places = typed.inference.reporter.evidence, [_identity(d)[1] for d in typed.problems]
    for row in _rows(typed):
        types = [typed.solver.resolve(type_) for type_ in row.types]
        involved = [row.span in places or not evidence.isdisjoint(_origins(t)) for t in types]
        for i, j in itertools.combinations(range(min(len(types), 16)), 2):
            if types[i] != types[j] and (involved[i] or involved[j]):
                rank = _named_in_place(row, i, j), j - i, -involved[i] - involved[j]
                ranked += [(rank, (row, i, j))] * (rank[0] < 2)
    return [candidate for _, candidate in sorted(ranked, key=lambda pair: pair[0])]


def _named_in_place(row: _Row, i: int, j: int) -> int:
    """Up for an argument named as its own parameter, down for one named as the other's."""
    if row.callee is None:
        return 0
    given, params = row.names, [param.name for param in row.callee.params]
    return sum((given[a] == params[a]) - (given[a] == params[b]) for a, b in ((i, j), (j, i)))


def _origins(type_: ty.Type) -> Iterator[Origin | None]:
    yield from (size.origin for size in ty.dims_in(type_))
    for part in ty.parts(type_):
        holders = (part.extent, part.dtype) if isinstance(part, ty.TensorType) else (part,)
        yield from (getattr(holder, "origin", None) for holder in holders)


def _rows(typed: Typed) -> Iterator[_Row]:
    given = [i for i, argument in enumerate(typed.arguments) if argument and not argument.fixed]
    root = typed.root

    def swap_arguments(i: int, j: int) -> Sequence[Diagnostic]:
        return typed.again(typed.program, _swapped(typed.arguments, given[i], given[j]))

    types = [value.type for i in given if (value := typed.values[i])]
    yield _Row(root.site, "arguments", [""] * len(given), types, swap_arguments)
    seen = set()
    for group in walk.components(root, lambda instance: instance.callees.values()):
        for instance in group:
            if instance.walked and instance.function not in seen:
                seen.add(instance.function)
                for let in walk.all_lets(instance.function.body):
                    if not let.span.in_library and _is_as_written(instance, let):
                        yield from _rows_of(typed, instance, let)


def _is_as_written(instance: Instance, let: ir.Let) -> bool:
    arms = getattr(let.expr, "arms", ())
    bound = (*let.targets, *(var for arm in arms for var in walk.pattern_vars(arm.pattern)))
    walked = let in instance.operands and all(var in instance.values for var in bound)
    return walked and let not in instance.rewrites


def _rows_of(typed: Typed, instance: Instance, let: ir.Let) -> Iterator[_Row]:
    def row(span: Span, what: str, atoms: Sequence[ir.Atom], edit: Callable[..., ir.Let]) -> _Row:
        def swap(i: int, j: int) -> Sequence[Diagnostic]:
            function = instance.function
            changed = replace(function, body=_replaced(function.body, let, edit(i, j)))
            functions = {**typed.program.functions, function.name: changed}
            return typed.again(ir.Program(functions, typed.program.entry), typed.arguments)

        values = [instance.values[atom] for atom in atoms if isinstance(atom, ir.Var)]
        values = instance.operands[let] if atoms is expr.args else values
        names = [getattr(atom, "name", "") for atom in atoms]
        return _Row(span, what, names, [value.type for value in values], swap)

    def swap_operands(i: int, j: int) -> ir.Let:
        return replace(let, expr=replace(expr, args=_swapped(expr.args, i, j)))

    expr = let.expr
    if isinstance(expr, ir.Call):
        made = row(let.span, "arguments", expr.args, swap_operands)
        yield replace(made, callee=typed.program.functions[expr.function])
    elif isinstance(expr, ir.Construct | ir.Pack | ir.Apply):
        yield row(let.span, "items", expr.args, swap_operands)
    elif isinstance(expr, ir.Prim) and expr.op in ("matmul", "dense", "dot"):
        yield row(let.span, "operands", expr.args, swap_operands)
    elif isinstance(expr, ir.Unpack):
        yield row(let.span, "names", let.targets, lambda i, j: _swap_targets(let, i, j))
    elif isinstance(expr, ir.Match):
        for arm in expr.arms:
            if len(names := walk.pattern_vars(arm.pattern)) > 1:
                yield row(arm.pattern.span, "names", names, partial(_swap_names, let, arm, names))


def _swap_targets(let: ir.Let, i: int, j: int) -> ir.Let:
    return replace(let, targets=_swapped(let.targets, i, j))


def _swap_names(let: ir.Let, arm: ir.Arm, names: list[ir.Var], i: int, j: int) -> ir.Let:
    exchanged = dict(zip(names, _swapped(names, i, j), strict=True))

    class Exchange(walk.Renamer):
        def bind(self, var: ir.Var) -> ir.Var:
            return exchanged[var]

    assert isinstance(let.expr, ir.Match)
    changed = ir.Arm(Exchange().pattern(arm.pattern), arm.body)
    arms = tuple(changed if other is arm else other for other in let.expr.arms)
    return replace(let, expr=ir.Match(let.expr.args, arms))


def _swapped(items: Sequence[T], i: int, j: int) -> tuple[T, ...]:
    result = list(items)
    result[i], result[j] = items[j], items[i]
    return tuple(result)


def _replaced(block: ir.Block, old: ir.Let, new: ir.Let) -> ir.Block:
    inside = partial(_replaced, old=old, new=new)
    lets = (new if let is old else walk.map_blocks(let, inside) for let in block.lets)
    return ir.Block(tuple(lets), block.exit)
