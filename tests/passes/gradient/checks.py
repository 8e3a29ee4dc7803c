"""Checks a gradient against central differences along a random direction, in float64."""

import numpy as np

import relayish as ry
from relayish.driver.binding import Binding
from relayish.driver.interpreted import run_on
from relayish.interp.machine import Machine
from relayish.ir.data import fields_of
from relayish.passes import pipeline
from relayish.passes.notes import Notes
from relayish.typeinfer.entry import check
from tests.compare import assert_same


def mapped(change, value, *others):
    """`value`, with `change` of each float in it and of what the others have at that place."""
    if isinstance(value, dict | ry.Record):
        return {k: mapped(change, value[k], *(o[k] for o in others)) for k in value.keys()}
    if isinstance(value, list | ry.List | tuple):
        items = [mapped(change, *parts) for parts in zip(value, *others, strict=True)]
        return tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, ry.Data):
        assert all(type(other) is type(value) for other in others)
        fields = zip(*map(fields_of, (value, *others)), strict=True)
        return type(value)(*(mapped(change, *parts) for parts in fields))
    assert all(np.shape(other) == np.shape(value) for other in others)
    return change(value, *others) if np.asarray(value).dtype.kind == "f" else value


def batched(f, *args):
    """Interpret what would be compiled, checking the types at both ends of the optimiser."""
    model, _ = checked = Binding(f).check(args, general=True)
    check(core := checked.core(Notes()))
    check(optimised := pipeline.advance(core, "optimised"))
    return run_on(Machine(optimised), model, args)


def check_gradient(f, *args, argnums=None, optimised=True, native=False, seed=0, step=1e-6):
    """Gives the gradients. By default they are for every argument but plain integers."""
    if argnums is None:
        plain = [np.asarray(x) if isinstance(x, int | np.ndarray) else np.zeros(0) for x in args]
        argnums = tuple(i for i, x in enumerate(plain) if x.dtype.kind == "f")
    both, run = ry.value_and_grad(f, argnums), ry.interpret(f)
    value, gradients = expected = ry.interpret(both)(*args)
    np.testing.assert_allclose(value, run(*args), rtol=1e-12, atol=1e-12)
    random = np.random.default_rng(seed)
    for position, gradient in zip(argnums, gradients, strict=True):
        direction = mapped(lambda x: random.standard_normal(np.shape(x)), args[position])
        terms, ends = [], []
        mapped(lambda d, g, terms=terms: terms.append(np.sum(d * g)), direction, gradient)
        for h in (step, -step):
            moved = mapped(lambda x, d, h=h: x + h * d, args[position], direction)
            ends.append(run(*args[:position], moved, *args[position + 1 :]))
        slope, rounding = (ends[0] - ends[1]) / (2 * step), 1e-7 * (1 + abs(value))
        np.testing.assert_allclose(sum(terms), slope, rtol=1e-5, atol=rounding)
    if optimised:
        assert_same(batched(both, *args), expected, 1e-9)
    if native:
        assert_same(ry.compile(both)(*args), expected, 1e-9)
    return gradients
