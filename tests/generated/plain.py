"""Runs a generated program as the plain Python that it also is, on NumPy.

The interpreter and native code share a reader and an inference, and so agree on their mistakes.
This uses neither, nor any operator of relayish: only its classes of lists and data values. Python
is changed just where the manual says that a model differs: `x += y` makes a new value, a list
display is a `List`, a lambda keeps the values that it captures, and a constant such as
`ops.eye(2)` takes the dtype that it meets.
"""

import ast
import functools
import sys
import types
from unittest import mock

import numpy as np

import relayish as ry
from relayish.ir import types as ty
from relayish.ir.data import fields_of
from relayish.ir.lists import element_of

FAILURES = (AssertionError, IndexError, ValueError, ZeroDivisionError)
"""What Python raises where a model raises `ry.Error`."""


class NoOpinion(Exception):
    """Python means something else here than a model does, for the reason given."""


class Untyped(np.ndarray):
    """Floats of no dtype yet. As a Python float does, they take the dtype that they meet."""

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        return _meeting(functools.partial(getattr(ufunc, method), **kwargs), *inputs)

    def __getitem__(self, key):
        return np.asarray(np.asarray(self)[key]).view(Untyped)

    def astype(self, dtype):
        return np.asarray(self).astype(dtype)[()]


def _meeting(function, *operands):
    typed = [x for x in operands if isinstance(x, np.ndarray | np.generic)]
    dtypes = [x.dtype for x in typed if not isinstance(x, Untyped) and x.dtype.kind == "f"]
    dtype = np.result_type(*dtypes or [np.float64])
    result = function(*(x.astype(dtype) if isinstance(x, Untyped) else x for x in operands))
    untyped = not dtypes and np.asarray(result).dtype.kind == "f"
    return np.asarray(result).view(Untyped) if untyped else result


def _constant(make):
    def made(*args, dtype=None):
        value = make(*args)
        if dtype is not None:
            return value.astype(dtype)
        return value.view(Untyped) if value.dtype.kind == "f" else value

    return made


def _in_float64(function):
    """Sums accumulate in 64 bits, and a formula's own rounding is not the model's."""

    def wide(x, *args, **kwargs):
        if (x := np.asanyarray(x)).dtype.kind != "f" or isinstance(x, Untyped):
            return function(x, *args, **kwargs)
        return function(x.astype(np.float64), *args, **kwargs).astype(x.dtype)

    return wide


def _joining(join):
    def joined(items, axis=0):
        if not len(items):
            raise NoOpinion("NumPy cannot join an empty list")
        return _meeting(lambda *parts: join(parts, axis), *items)

    return joined


def _softmax(x, axis=-1):
    raised = np.exp(x - np.max(x, axis, keepdims=True))
    return raised / np.sum(raised, axis, keepdims=True)


def _scatter(a, indices, values):
    def written(a, values):
        (a := a.copy())[indices] = values
        return a

    return _meeting(written, a, values)


def one_by_one(function, in_axes):
    """`ry.vmap` over first axes, of a function that gives a tuple."""

    def mapped(*args):
        pairs = list(zip(args, in_axes, strict=True))
        varied = [x for x, axis in pairs if axis == 0]
        each = ([x[i] if axis == 0 else x for x, axis in pairs] for i in range(len(varied[0])))
        results = [function(*given) for given in each]
        is_list = any(isinstance(x, list) for x in varied)
        return results if is_list else tuple(map(np.stack, zip(*results, strict=True)))

    return mapped


def _grad(function):
    raise NoOpinion("NumPy has no gradients")


def listed(items):
    return functools.reduce(lambda rest, x: ry.Cons(x, rest), reversed(list(items)), ry.Nil())


def _scanl(f, state, xs):
    return listed(state := f(state, x) for x in xs)


def _scan(f, state, xs):
    outputs = []
    for x in xs:
        state, y = f(state, x)
        outputs.append(y)
    return state, listed(outputs)


OPS = {
    **{
        name: _constant(getattr(np, name))
        for name in ["arange", "array", "eye", "full", "ones", "zeros"]
    },
    **{name: _in_float64(getattr(np, name)) for name in ("sum", "cumsum", "mean")},
    "concatenate": _joining(np.concatenate),
    "stack": _joining(np.stack),
    "where": lambda test, x, y: _meeting(lambda x, y: np.where(test, x, y)[()], x, y),
    "dense": lambda x, weight, bias=None: x @ weight.T if bias is None else x @ weight.T + bias,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": _in_float64(lambda x: 1 / (1 + np.exp(-x))),
    "softmax": _softmax,
    "scatter": _scatter,
    "gather": lambda a, indices, axis=0: np.take(a, indices, axis),
    "unstack": lambda x, reverse=False: listed(list(x)[:: -1 if reverse else 1]),
}
"""Any other operator is NumPy's function of the same name."""

PRELUDE = {
    "concat": lambda xs, ys: listed([*xs, *ys]),
    "drop": lambda xs, n: listed(list(xs)[max(n, 0) :]),
    "filter": lambda keep, xs: listed(filter(keep, xs)),
    "foldl": lambda f, state, xs: functools.reduce(f, xs, state),
    "foldr": lambda f, state, xs: functools.reduce(lambda s, x: f(x, s), list(xs)[::-1], state),
    "length": len,
    "map": lambda f, xs: listed(map(f, xs)),
    "reverse": lambda xs: listed(list(xs)[::-1]),
    "scan": _scan,
    "scanl": _scanl,
    "take": lambda xs, n: listed(list(xs)[: max(n, 0)]),
    "value_or": lambda option, default: option.value if isinstance(option, ry.Some) else default,
    "zip": lambda xs, ys: listed(zip(xs, ys, strict=False)),
    "zip_with": lambda f, xs, ys: listed(map(f, xs, ys)),
}


def _frozen(function):
    cells = tuple(types.CellType(cell.cell_contents) for cell in function.__closure__ or ())
    return types.FunctionType(function.__code__, function.__globals__, closure=cells)


class _AsInAModel(ast.NodeTransformer):
    def _through(self, name, node):
        call = ast.Call(ast.Name(name, ast.Load()), [self.generic_visit(node)], [])
        return ast.copy_location(call, node)

    def visit_AugAssign(self, node):
        value = ast.BinOp(ast.Name(node.target.id, ast.Load()), node.op, node.value)
        return ast.copy_location(ast.Assign([node.target], self.visit(value)), node)

    def visit_arg(self, node):
        return ast.arg(node.arg)

    def visit_MatchValue(self, node):
        return node

    def visit_BinOp(self, node):
        return self._through("_computed", node)

    visit_UnaryOp = visit_BinOp

    def visit_List(self, node):
        return self._through("_listed", node)

    def visit_Lambda(self, node):
        return self._through("_frozen", node)


def _given(value, type_):
    """An argument, with a `List` wherever the model takes one. No number is converted."""
    if (item := element_of(type_)) is not None:
        return listed(_given(x, item) for x in value)
    if isinstance(value, ry.Data):
        return type(value)(*map(_given, fields_of(value), type_.fields(value._constructor)))
    if isinstance(type_, ty.TupleType) and type(value) is tuple:
        return tuple(map(_given, value, type_.fields))
    return value


class Plain:
    """A program's text, which defines `main`, `ARGS` and `PARAMS`."""

    def __init__(self, source):
        tree = ast.parse(source)
        for node in tree.body:
            if isinstance(node, ast.FunctionDef):
                node.decorator_list = []
                _AsInAModel().visit(node)
        self.file, self.noise = types.ModuleType("generated_plain"), None
        with mock.patch.dict(sys.modules, generated_plain=self.file):
            exec(compile(ast.fix_missing_locations(tree), "<plain>", "exec"), vars(self.file))
            for value in list(vars(self.file).values()):
                if isinstance(value, type) and issubclass(value, ry.Data):
                    value._data.complete()
        used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        found = {name: OPS.get(name) or getattr(np, name, None) for name in used}
        dtypes = {name: getattr(np, name) for name in ty.ALL_DTYPES}
        vars(self.file).update(
            ops=types.SimpleNamespace(**{name: self._operator(f) for name, f in found.items()}),
            prelude=types.SimpleNamespace(**PRELUDE),
            ry=types.SimpleNamespace(**dtypes, function=lambda f: f, Record=ry.Record, grad=_grad),
            _computed=self._computed,
            _listed=listed,
            _frozen=_frozen,
        )

    def _operator(self, function):
        return lambda *args, **kwargs: self._computed(function(*args, **kwargs))

    def _computed(self, x):
        if type(x) is int and not -(2**63) <= x < 2**63:
            raise NoOpinion("a Python int outgrows int64")
        if self.noise is None or not isinstance(x, float | np.ndarray | np.floating):
            return x
        if np.asarray(x).dtype.kind != "f":
            return x
        rng, dtype = self.noise
        own = dtype if type(x) in (float, Untyped) else x.dtype
        factor = 1 + 8 * float(np.finfo(own).eps) * rng.standard_normal(np.shape(x))
        return x * float(factor) if type(x) is float else x * np.asarray(factor).view(Untyped)

    def run(self, types_, noise=None):
        """`types_` says, by parameter, where an array stands for a list of its rows.

        With `noise`, a random generator and the dtype in which a model may hold Python's floats,
        each computed float moves by a few units in its last place.
        """
        main, self.noise = self.file.main, noise
        names = main.__code__.co_varnames[: main.__code__.co_argcount]
        inputs = [name for name in names if name not in self.file.PARAMS]
        given = dict(zip(inputs, self.file.ARGS, strict=True)) | self.file.PARAMS
        with np.errstate(all="ignore"):
            return main(**{name: _given(x, types_.get(name)) for name, x in given.items()})
