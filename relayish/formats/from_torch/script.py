"""TorchScript, run node by node in Python, so that the tracer sees its calls and control flow."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from relayish.formats.from_torch.aliases import Refused
from relayish.formats.from_torch.flow import hooks, steps
from relayish.formats.from_torch.scalars import Scalar

_CALLABLES = (torch._C.ScriptMethod, torch._C.ScriptFunction)
_DTYPES = (
    torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float32,
    torch.float64, torch.complex32, torch.complex64, torch.complex128, torch.bool, torch.qint8,
    torch.quint8, torch.qint32, torch.bfloat16,
)  # fmt: skip
_IGNORED = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit"}
_PLACES = (
    torch._C._VariableFunctions,
    torch._C._nn,
    torch._C._linalg,
    torch._C._fft,
    torch._C._special,
    torch.Tensor,
)
_UNSET = object()  # a value that will not be read on this path
_FOREVER = 2**63 - 1
Values = dict[int | None, Any]
"""By each value's number. Under None is the name of the function."""


def signature_of(forward: Any) -> inspect.Signature:
    if not isinstance(forward, _CALLABLES):
        return inspect.signature(forward)
    return inspect.Signature([
        inspect.Parameter(
            x.name.replace(".", "_"), inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=x.default_value if x.has_default_value() else inspect.Parameter.empty,
        )
        for x in forward.schema.arguments[isinstance(forward, torch._C.ScriptMethod) :]
    ])  # fmt: skip


@contextlib.contextmanager
def interpreted() -> Iterator[None]:
    originals = {kind: kind.__call__ for kind in _CALLABLES}
    graphs: dict[Any, Any] = {}

    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not hooks.is_tracing():
            return originals[type(function)](function, *args, **kwargs)
        (bound := signature_of(function).bind(*args, **kwargs)).apply_defaults()
        owner = [function.owner] if isinstance(function, torch._C.ScriptMethod) else []
        if (key := (function.name, *owner) if owner else function) not in graphs:
            graphs[key] = function.inlined_graph
        return _block(graphs[key], [*owner, *bound.args], {None: function.name})[0]

    try:
        for kind in _CALLABLES:
            kind.__call__ = call
        yield
    finally:
        for kind, original in originals.items():
            kind.__call__ = original


def _block(block: Any, args: Sequence[Any], outer: Values) -> list[Any]:
    values = outer | {x.unique(): arg for x, arg in zip(block.inputs(), args, strict=True)}
    for node in block.nodes():
        given, outputs = [values[x.unique()] for x in node.inputs()], list(node.outputs())
        if node.kind() in _CONTROL:
            made = _CONTROL[node.kind()](node, values, *given)
        else:
            made = _operator(node, given)
            made = [made] if len(outputs) == 1 and "Unpack" not in node.kind() else made
        values.update(zip((x.unique() for x in outputs), made if outputs else (), strict=True))
    return [values[x.unique()] for x in block.outputs()]


def _key(node: Any, values: Values) -> Any:
    """The same in every trace."""
    return values[None], node.sourceRange(), tuple(x.unique() for x in node.inputs())


def _raises(block: Any) -> bool:
    return any(node.kind() == "prim::RaiseException" for node in block.nodes())


def _if(node: Any, values: Values, test: Any) -> Sequence[Any]:
    then, otherwise = node.blocks()
    if (
        isinstance(test, Scalar)
        and _raises(then) != _raises(otherwise)
        and (flow := hooks.current())
    ):
        if test.example == _raises(otherwise):
            holds = test if test.example else torch.sym_not(test)
            with flow.tracer.building():
                flow.b.check(flow.value(holds), "this check in the PyTorch model fails")
        test = test.example

    def side(own: Any, other: Any) -> tuple[Any, ...]:
        made = _block(own, [], values)
        pairs = zip(made, other.outputs(), strict=True)
        return tuple(_blank(values, like) if x is _UNSET else x for x, like in pairs)

    sides = (lambda: side(then, otherwise), lambda: side(otherwise, then))
    made: Sequence[Any] = hooks.choose(test, *sides, key=_key(node, values))
    return made


def _blank(values: Values, like: Any) -> Any:
    """Something of the type that the other side gives, since a kept branch needs one type."""
    return values.get(
        like.unique(), {"bool": False, "int": 0, "float": 0.0}.get(str(like.type()), _UNSET)
    )


def _loop(node: Any, values: Values, count: Any, going: Any, *first: Any) -> Sequence[Any]:
    (body,), state, key = node.blocks(), [going, *first], _key(node, values)

    def step(at: Any) -> Any:
        stopped = hooks.branch(hooks.goes_on(state[0]), lambda: None, lambda: hooks.BREAK, (), key)
        if not stopped:
            state[:] = _block(body, [at, *state[1:]], values)
        return stopped

    is_while = type(count) is int and count == _FOREVER
    hooks.loop(hooks.FOREVER if is_while else hooks.steps(range, count), step, (), key)
    return state[1:]


_CONTROL: dict[str, Callable[..., Sequence[Any]]] = {"prim::If": _if, "prim::Loop": _loop}


def _fail(message: str, *kind: Any) -> None:
    raise RuntimeError(message)


def _slice(x: Any, *rest: Any) -> Any:
    *dim, start, end, step = rest
    key = slice(start, None if type(end) is int and end == _FOREVER else end, step)
    return x[(*[slice(None)] * (dim[0] % x.dim()), key)] if dim else steps.plain(x)[key]


def _key_of(indices: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False, *_: Any) -> Any:
    if accumulate:
        return x.index_put_(indices, values, True)
    x[_key_of(indices)] = values
    return x


def _convolution(*args: Any) -> Any:
    x, weight, bias, stride, padding, dilation, is_transposed, extra, groups = args[:9]
    if is_transposed:
        run = getattr(torch, f"conv_transpose{len(stride)}d")
        return run(x, weight, bias, stride, padding, extra, groups, dilation)
    return getattr(torch, f"conv{len(stride)}d")(x, weight, bias, stride, padding, dilation, groups)


def _as_tensor(number: Any) -> Any:
    return torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None)


def _builtin(function: Any) -> Callable[..., Any]:
    return functools.partial(hooks.builtin, function)


def _extended(method: str) -> Callable[..., Any]:
    return lambda items, *args: (getattr(items, method)(*args), items)[1]


_ANY: dict[str, Callable[..., Any]] = {
    "Uninitialized": lambda: _UNSET, "RaiseException": _fail, "warn": lambda *args: None,
    "format": lambda text, *args: text, "Print": lambda *args: None,
    "ListConstruct": lambda *items: [*items], "ListUnpack": list, "TupleUnpack": tuple,
    "TupleIndex": operator.getitem, "__getitem__": operator.getitem,
    "DictConstruct": lambda *parts: dict(zip(parts[::2], parts[1::2], strict=True)),
    "unchecked_cast": lambda x: x, "data": lambda x: x, "NumToTensor": _as_tensor,
    "__is__": operator.is_, "__isnot__": operator.is_not, "__not__": hooks.negated,
    "__contains__": operator.contains, "Bool": _builtin(bool), "Int": _builtin(int),
    "IntImplicit": _builtin(int), "Float": _builtin(float), "FloatImplicit": _builtin(float),
    "ScalarImplicit": lambda x: x.item(), "len": _builtin(len), "list": _builtin(list),
    "append": _extended("append"), "_set_item": _extended("__setitem__"),
    "size": lambda x, *dim: x.size(*dim) if dim else [*x.size()], "slice": _slice,
    "index": lambda x, indices: x[_key_of(indices)], "index_put_": _put, "_index_put_impl_": _put,
    "_convolution": _convolution, "dtype": lambda x: _DTYPES.index(x.dtype),
    "device": lambda x: getattr(x, "device", x), "layout": lambda x: 0,
    "is_cuda": lambda x: False, "is_nested": lambda x: False, "requires_grad": lambda x: False,
    "numpy_T": lambda x: x.T, "unbind": lambda x, dim: hooks.steps(x.unbind, dim),
    "split": lambda x, size, dim: hooks.steps(x.split, size, dim),
    "__range_length": lambda *bounds: steps.Counter(*bounds).length(),
    "__derive_index": lambda at, start, step: start + at * step,
}  # fmt: skip
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "div": operator.truediv, "remainder": operator.mod, "__and__": operator.and_,
    "__or__": operator.or_, "add_": operator.iadd, "sqrt": lambda x: x**0.5,
    "min": _builtin(min), "max": _builtin(max),
    **{name: _extended(name) for name in ("extend", "insert", "reverse")},
    "pop": lambda items, at: items.pop(at),
}  # fmt: skip
_STEPPED = {"len", "__getitem__", "ListUnpack"}


def _operator(node: Any, given: list[Any]) -> Any:
    name = node.kind().partition("::")[2]
    given = given if name in _STEPPED else list(map(steps.plain, given))
    match name:
        case "Constant":
            return node.output().toIValue()
        case "GetAttr":
            return given[0].getattr(node.s("name"))
        case "TupleConstruct":
            return tuple(given)
    if name in _ANY:
        return _ANY[name](*given)
    if (text := node.schema()) == "(no schema)":
        raise Refused(f"TorchScript's `{node.kind()}` is not supported")
    schema = torch._C.parse_schema(text)
    if all(str(x.type) != "Tensor" for x in (*schema.arguments, *schema.returns)):
        function = (
            _ON_NUMBERS.get(name) or getattr(operator, name, None) or getattr(math, name, None)
        )
        if function is not None:
            return function(*given)
    return _call(name, schema, given)


def _call(name: str, schema: Any, given: Sequence[Any]) -> Any:
    """As Python would write it, with none of the arguments that are left at their defaults."""
    args, kwargs = [], {}
    for slot, value in zip(schema.arguments, given, strict=True):
        is_plain = type(value) in (int, float, bool, str, type(None))
        is_default = is_plain and slot.has_default_value() and slot.default_value == value
        if slot.name == "dtype" and value is not None:
            kwargs["dtype"] = _DTYPES[value]
        elif slot.name in _IGNORED:
            continue
        elif not slot.kwarg_only and slot.name != "copy":
            args.append((value, is_default))
        elif not is_default:
            kwargs[slot.name] = value
    while args and args[-1][1]:
        args.pop()
    function = next((getattr(x, name) for x in _PLACES if hasattr(x, name)), None)
    if function is None:
        raise Refused(f"TorchScript's `{schema.name}` is not supported")
    made = function(*(value for value, _ in args), **kwargs)
    return [*made] if len(schema.returns) == 1 and isinstance(made, tuple) else made
