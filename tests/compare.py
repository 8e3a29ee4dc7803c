"""Compares results of any structure, and runs a model every way that there is."""

import numpy as np

import relayish as ry
from relayish.backend.lowered import Lowered
from relayish.backend.target import host
from relayish.driver.binding import Binding
from relayish.driver.checked import GENERAL, attempts
from relayish.driver.compiled import native_runners, version_for
from relayish.driver.interpreted import run_on
from relayish.interp.machine import Machine
from relayish.ir.data import fields_of
from relayish.passes import manager, pipeline
from relayish.passes.notes import Notes
from relayish.runtime.artefact import Interface
from relayish.runtime.native import Native
from relayish.typeinfer.entry import check


def assert_same(actual, expected, tolerance=1e-5):
    """Plain Python lists and numbers in `expected` stand for Lists and scalars."""
    stack = [(actual, expected)]
    while stack:
        a, e = stack.pop()
        if e is None:
            assert a is None
        elif isinstance(e, list | tuple | ry.List | ry.Record):
            assert isinstance(a, ry.List) == isinstance(e, list | ry.List), (a, e)
            stack += zip(a, e, strict=True)
        elif isinstance(e, ry.Data):
            assert type(a) is type(e)
            stack += zip(fields_of(a), fields_of(e), strict=True)
        else:
            assert np.shape(a) == np.shape(e)
            if isinstance(e, np.ndarray | np.generic):
                assert a.dtype == e.dtype
            if np.asarray(a).dtype.kind == "f":
                np.testing.assert_allclose(a, e, rtol=tolerance, atol=tolerance)
            else:
                np.testing.assert_array_equal(a, e)


def unoptimised(f, *args):
    """Native code after only the passes that the backend needs."""
    general = attempts(*Binding(f).bind_types(args, {}), GENERAL)
    model, _ = checked = next(filter(None, (one._replace(to_run=True).check() for one in general)))
    program = manager.run(checked.core(), pipeline.required())
    interface = Interface(checked.signature(), None, tuple(model.names), ())
    native = Native(Lowered(program, interface, "", host(), 1).artefact())
    return native_runners(native, model, model.names)(native.artefact.result)(args)


def every_way(f, *args, params=None, expected=None, plain=False):
    """The interpreter, each pass's output (which must check), and native code all agree."""
    reference = ry.interpret(f, params)(*args)
    if expected is not None:
        assert_same(reference, expected)
    run = ry.compile(f, params)
    version = version_for(run, args, {})
    model = version.model
    for _, program, _ in manager.steps(version.core().program, pipeline.compiling(2), Notes()):
        check(program)
        assert_same(run_on(Machine(program), model, args, version.interface.passed), reference)
    assert_same(run(*args), reference)
    if plain:
        assert_same(unoptimised(f, *args, *(params or {}).values()), reference)
    return run
