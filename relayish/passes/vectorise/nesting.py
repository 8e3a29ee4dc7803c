"""Makes a batch larger, of the work that each of its items could itself do many of at once.

An item's independent calls become one, and so do the steps of its loops. So a recursion over a
forest takes one call for each depth.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.dims import UNKNOWN
from relayish.ir.lists import list_of
from relayish.passes import traits
from relayish.passes.code import Code
from relayish.passes.emit import integer
from relayish.passes.vectorise import layouts, worth
from relayish.passes.vectorise.fission import Dependence, Fission
from relayish.passes.vectorise.layouts import LISTED, SHARED, Batch
from relayish.passes.vectorise.scope import Scope, reads

if TYPE_CHECKING:
    from relayish.passes.vectorise.lockstep import Lockstep


def _is_data(atom: ir.Atom) -> bool:
    return any(isinstance(t, ty.DataType) for t in traits.leaf_types(ir.type_of(atom)))


def sibling_calls(lets: Sequence[ir.Let], costs: worth.Worth) -> Iterator[list[ir.Let]]:
    """The bindings one at a time, in an order that brings independent calls together as one.

    Only calls on different data are joined: other recursions could have any number at one depth.
    """
    left = list(lets)[::-1]
    while left:
        first = left.pop()
        if not isinstance(call := first.expr, ir.Call) or not costs.is_costly(first):
            yield [first]
            continue
        group, early, late = [first], list[ir.Let](), list[ir.Let]()
        waiting = set[ir.Atom](first.targets)
        for let in reversed(left):
            is_free = waiting.isdisjoint(reads(let))
            if is_free and isinstance(let.expr, ir.Call) and let.expr.function == call.function:
                pairs = zip(call.args, let.expr.args, strict=True)
                is_sibling = any(a is not b and _is_data(a) for a, b in pairs)
                (group if is_sibling else late).append(let)
            elif is_free:
                early.append(let)
                continue
            else:
                late.append(let)
            waiting.update(let.targets)
        if len(group) > 1:
            yield from sibling_calls(early, costs)
            left = late[::-1]
        yield group


def independent_steps(let: ir.Let, costs: worth.Worth) -> Fission | None:
    """Of a loop that is only as long as some data."""
    if not isinstance(let.expr, ir.Loop):
        return None
    dependence = Dependence(let, lambda x: costs.of(x) > 0)
    late = dependence.late()
    for block, run in dependence.runs():
        found = dependence.fission(block, run, late)
        if isinstance(found, Fission) and sum(map(costs.of, found.work)) >= worth.SMALLEST:
            sizes = (d for var in reads(*found.work) for d in ty.dims_in(ir.type_of(var)))
            if any(map(_is_data, let.expr.args)) or any(d.value is None for d in sizes):
                return found
    return None


def flattened(lockstep: Lockstep, let: ir.Let, scope: Scope) -> bool:
    """Whether this is a loop with work that all steps of all the items now do as one batch."""
    found = lockstep.remembered("steps", let, scope, lambda: _plan(let, lockstep.worth, scope))
    if found is None:
        return False
    fission, first, (counts, *lists), results, last = found
    lockstep.lets(first, scope)
    out, steps = scope.out, scope.value(counts, layouts.STACKED)
    total = out.prim("sum", [steps.atom], ty.INT, axis=None, keepdims=False)
    columns = iter([_flat(out, scope.value(one, LISTED)) for one in lists])
    inner = scope.inner(total)
    for var in fission.inputs:
        inner.env[var] = layouts.from_lists(inner.out, ir.type_of(var), columns, total)
    before = len(lockstep.made)
    lockstep.lets([*fission.steady, *fission.work], inner)
    lockstep.made[before:] = [_for_all_steps(x) for x in lockstep.made[before:]]
    values = [inner.value(var, _listed(ir.type_of(var))) for var in fission.outputs]
    inner.flush()
    made = [x.atom for x in layouts.varying(inner.out, values)]

    def worked(side: Code) -> list[ir.Atom]:
        side.lets += inner.out.lets
        return made

    types = [ir.type_of(one) for one in made]
    some = out.prim("greater", [total, integer(0)], ty.BOOL)
    flat = out.branch(some, types, worked, lambda side: [side.nil(t) for t in types])
    for var, one in zip(results, flat, strict=True):
        scope.env[var] = Batch(_grouped(out, one, steps.atom), LISTED, ir.type_of(var))
    lockstep.lets(last, scope)
    return True


Plan = tuple[Fission, list[ir.Let], tuple[ir.Var, ...], list[ir.Var], list[ir.Let]]


def _plan(let: ir.Let, costs: worth.Worth, scope: Scope) -> Plan | None:
    if (fission := independent_steps(let, costs)) is None:
        return None
    # What is one value for an item's steps is not one for the whole batch.
    outer = reads(*fission.steady, *fission.work)
    fission.inputs = [x for x in outer if x in fission.inputs or scope.layout(x) is not SHARED]
    first, last = Code(let.span), Code(let.span)
    types = traits.leaf_types(*map(ir.type_of, fission.outputs))
    results = [ir.Var("", list_of(t), let.span) for t in types]
    collected = fission.collect(first)
    fission.rest(last, results)
    return fission, first.lets, collected, results, last.lets


def _listed(type_: ty.Type) -> layouts.Layout:
    if isinstance(type_, ty.TupleType):
        return layouts.of_fields([_listed(field) for field in type_.fields])
    return LISTED


def _for_all_steps(x: Batch) -> Batch:
    """As it counts towards an item's memory."""
    if not isinstance(x.type, ty.TensorType):
        return x
    return x._replace(type=ty.tensor((UNKNOWN, *x.type.shape), x.type.dtype))


def _flat(out: Code, lists: Batch) -> ir.Atom:
    """The lists one after another. Each has its last step first."""
    (backwards,) = out.each(lists.atom, [out.nil(lists.type)], lambda c, *pair: [c.onto(*pair)])
    return out.reverse(backwards)


def _grouped(out: Code, flat: ir.Atom, counts: ir.Atom) -> ir.Atom:
    """The reverse of `_flat`, except that each list has its first step first."""

    def step(inner: Code, at: ir.Var, rest: ir.Var, made: ir.Var) -> list[ir.Atom]:
        own, others = inner.taken(rest, inner.prim("getitem", [counts, at], ty.INT, index=("i",)))
        return [others, inner.cons(own, made)]

    first = [flat, out.nil(list_of(ir.type_of(flat)))]
    return out.reverse(out.repeat(out.sizes(counts)[0], first, step)[1])
