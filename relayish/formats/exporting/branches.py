"""Branches that give values. A side that can only fail becomes a check before the other."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from relayish.formats.exporting.graph import Body, Node, Tensor, next_serial
from relayish.formats.exporting.tensors import Tensors, plain
from relayish.formats.exporting.values import Value, Variant, filled, joined, slots, spread
from relayish.ir import dtypes as dt


@dataclass(frozen=True)
class Failure:
    """What a piece of code gives if it always raises."""

    message: str


def variant(g: Tensors, tag: int, *fields: Value) -> Variant:
    return Variant(g.constant(tag, dt.INT32), {tag: fields})


def is_case(g: Tensors, value: Variant, tag: int) -> Tensor:
    if tag not in value.cases or len(value.cases) == 1:
        return g.constant(tag in value.cases)
    if made := value.tag.source("where"):
        test, a, b = made.inputs
        if a.value is not None and b.value is not None and tag in (plain(a), plain(b)):
            return test if plain(a) == tag else g.each("logical_not", test)
    return g.each("equal", value.tag, tag)


def without(g: Tensors, value: Variant, tag: int) -> Variant:
    """The value, where it is known not to be this case."""
    cases = {key: fields for key, fields in value.cases.items() if key != tag}
    return Variant(value.tag if len(cases) > 1 else g.constant(min(cases), dt.INT32), cases)


def branch(
    g: Tensors, test: Tensor, then: Callable[[], Value], otherwise: Callable[[], Value]
) -> Value:
    if test.value is not None:
        return then() if test.value else otherwise()
    if made := test.source("logical_not"):
        return branch(g, made.inputs[0], otherwise, then)
    mark, span, bodies, values = next_serial(), g.span, (Body(), Body()), []
    for body, side in zip(bodies, (then, otherwise), strict=True):
        with g.inside(body):
            values.append(side())
    g.span = span
    for taken, other in ((0, 1), (1, 0)):
        if isinstance(values[other], Failure):
            if not isinstance(values[taken], Failure):
                g.check(g.each("logical_not", test) if taken else test, values[other].message)
                g.splice(bodies[taken])
            return values[taken]
    template = joined(g, values[0], values[1], lambda x: x.value is not None or x.serial < mark)
    for body, value in zip(bodies, values, strict=True):
        with g.inside(body):
            body.outputs = spread(g, value, template)
    results, kept = [], []
    for k, spec in enumerate(slots(template)):
        pair = [body.outputs[k] for body in bodies]
        if not spec.shape and all(x.value is not None or x.serial < mark for x in pair):
            results.append(g.each("where", test, *pair))
        else:
            results.append(Tensor(*spec))
            kept.append(k)
    for body in bodies:
        body.outputs = [body.outputs[k] for k in kept]
    g.bodies[-1].nodes.append(Node("If", [test], [results[k] for k in kept], bodies=bodies))
    return filled(template, results)
