"""Runs a function as written, and with its operators expanded at fixed and at run-time sizes."""

import numpy as np
import pytest

import relayish as ry
from relayish.driver import checked
from relayish.driver.binding import Binding
from relayish.driver.interpreted import Interpreted, run_on
from relayish.interp.machine import Machine
from relayish.passes.pipeline import advance


class Expanded(Interpreted):
    def __init__(self, function, general):
        super().__init__(function, None)
        self.general = general

    def _prepare(self, model, inputs):
        program = advance(
            checked.check(model, inputs, checked.GENERAL if self.general else checked.EXACT).core(),
            "optimised",
        )
        return model, lambda inputs: run_on(Machine(program), model, inputs)


def traced(build, count):
    params = [ry.var(f"x{i}") for i in range(count)]
    return ry.Function(params, build(*params))


def leaves(value):
    if isinstance(value, tuple | ry.Record):
        return [leaf for part in value for leaf in leaves(part)]
    return [np.asarray(value.detach() if hasattr(value, "detach") else value)]


def assert_close(actual, expected, tolerance=1e-5):
    for got, wanted in zip(leaves(actual), leaves(expected), strict=True):
        assert (got.shape, got.dtype.kind) == (wanted.shape, wanted.dtype.kind)
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)


def check(build, args, expected, compiled=False):
    """`build` makes a graph of its arguments. Every form of it must give `expected`."""
    function = traced(build, len(args))
    runs = [ry.interpret(function), Expanded(function, False), Expanded(function, True)]
    for run in [runs[0], ry.compile(function)] if compiled else runs:
        assert_close(run(*args), expected)


def refusal(build, *args):
    """The report for a mistake, which must point at the caller's code."""
    with pytest.raises(ry.Error) as caught:
        ry.interpret(traced(build, len(args)))(*args)
    assert not caught.value.diagnostics[0].labels[0].span.in_library
    return str(caught.value)


def fails_at_run_time(build, good, bad):
    """Expanded for the sizes of `good` left open, the program must refuse `bad`."""
    model = Binding(traced(build, len(good))).plain
    program = advance(checked.check(model, good, checked.GENERAL).core(), "optimised")
    run_on(Machine(program), model, good)
    with pytest.raises(ry.Error):
        Machine(program).run([np.asarray(value)[()] for value in bad])
