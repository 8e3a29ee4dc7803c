"""What every form must satisfy, and ways to look inside one."""

import numpy as np

import relayish as ry
from relayish.driver.binding import Binding
from relayish.ir import nodes as ir
from relayish.ir import walk
from relayish.typeinfer import entry


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(0, 0.6, shape).astype(np.float32)


def core(f, *args, general=False):
    return Binding(f).check(args, general=general).core()


def program_of(m):
    return m._program if isinstance(m, ry.Module) else m


def own_lets(m):
    """The bindings outside every composite."""
    program = program_of(m)
    names, lets = [program.entry], []
    for name in names:
        function = program.functions[name]
        if "composite" not in function.attrs:
            lets += walk.all_lets(function.body)
            names += [callee for callee in walk.callees(function) if callee not in names]
    return lets


def loops(m):
    """How many loops can run more than once."""
    found = [let.expr for let in own_lets(m) if isinstance(let.expr, ir.Loop)]
    return sum(any(walk.exits(loop.body, ir.Jump.CONTINUE)) for loop in found)


def count(m, op):
    return sum(isinstance(let.expr, ir.Prim) and let.expr.op == op for let in own_lets(m))


def composites(m):
    """The attributes of each composite that is called."""
    functions = program_of(m).functions
    calls = [functions[x.expr.function] for x in own_lets(m) if isinstance(x.expr, ir.Call)]
    return [f.attrs for f in calls if "composite" in f.attrs]


def assert_close(actual, expected):
    if isinstance(expected, tuple):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)
    elif isinstance(expected, ry.List):
        assert isinstance(actual, ry.List)
        assert_close(tuple(actual), tuple(expected))
    else:
        assert np.shape(actual) == np.shape(expected)
        assert np.asarray(actual).dtype == np.asarray(expected).dtype
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def assert_same(m, f, *args):
    """`m` checks, and gives what `f` gives, also after it is printed and read back."""
    entry.check(program_of(m))
    module, expected = ry.Module(program_of(m)), ry.interpret(f)(*args)
    assert_close(ry.interpret(module)(*args), expected)
    assert_close(ry.interpret(ry.parse(str(module), module.weights))(*args), expected)
