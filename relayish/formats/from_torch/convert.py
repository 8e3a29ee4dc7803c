"""Runs a module under the tracer, and leaves it as it was."""

from __future__ import annotations

import builtins
import contextlib
import inspect
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from relayish.diagnostics import Error, error
from relayish.driver.callables import Interpreted
from relayish.formats.from_torch import arguments, control, places
from relayish.formats.from_torch.guards import Axis, Fixed
from relayish.formats.from_torch.nesting import leaves
from relayish.formats.from_torch.tracer import Tracer
from relayish.formats.importing import Builder, notice
from relayish.ir.module import Module
from relayish.ir.spelling import identifier

_ONE_AT_A_TIME = threading.RLock()  # A trace sets flags on the module, and on torch.


def convert(module: Any, example: Any) -> Module:
    module = getattr(module, "_orig_mod", module)  # what torch.compile wrapped
    _check(module)
    bound = arguments.bind(module.forward, example)
    with _ONE_AT_A_TIME, _evaluating(module), _open_lengths(module), control.uncompiled():
        try:
            model, kept = _settled(module, bound, named=True)
        except Error as failure:
            # torch has run the example, so here it is the algebra of named sizes that falls short.
            if any(problem.code != "shape-mismatch" for problem in failure.diagnostics):
                raise
            model, kept = _settled(module, bound, named=False)
    if kept:
        notice(
            f"`forward` assigns {', '.join(f'`self.{name}`' for name in kept)}, but an imported "
            "model keeps nothing between calls: each starts from the module as it is now"
        )
    return model


def _settled(module: Any, bound: inspect.BoundArguments, named: bool) -> tuple[Module, list[str]]:
    """If Python fixes a size, a second trace knows it from the start."""
    model, fixed, kept = _trace(module, bound, {}, named)
    if fixed:
        model, _, kept = _trace(module, bound, fixed, named)
    Interpreted(model, None)
    return model, kept


def _check(module: Any) -> None:
    if not isinstance(module, torch.nn.Module):
        hint = None
        if isinstance(module, Mapping):
            hint = "load the state dict into its module first"
        elif isinstance(module, type):
            hint = "make an instance of it"
        elif callable(module):
            hint = "call it from the `forward` of a module"
        message = f"a torch.nn.Module is needed, not a {type(module).__name__}"
        raise error("bad-argument", message, hint=hint)
    for name, part in module.named_modules():
        what = f"`{name}`" if name else "this module"
        if isinstance(part, torch.jit.ScriptModule):
            hint = "import the Python module that it came from, or export it to ONNX"
            raise error("bad-argument", f"{what} is TorchScript, which cannot be traced", hint=hint)
        if type(part).__module__.startswith("torch.ao.nn.quantized"):
            hint = "import the module from before it was quantized"
            raise error("unsupported-operator", f"{what} is quantized", hint=hint)
        if any(map(torch.nn.parameter.is_lazy, part.parameters(recurse=False))):
            raise error("bad-argument", f"{what} has no weights yet", hint="call the module once")


def _depends_on_mode(part: Any) -> bool:
    rate = getattr(part, "p" if "Dropout" in type(part).__name__ else "dropout", None)
    return (isinstance(rate, float) and rate > 0) or getattr(part, "track_running_stats", False)


@contextlib.contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    training = [part for part in module.modules() if part.training]
    if any(map(_depends_on_mode, training)):
        notice("this module is in training mode; it is imported as it runs after `.eval()`")
    fast_attention = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)  # It is one closed kernel.
        for part in training:
            part.training = False
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_attention)
        for part in training:
            part.training = True


def _length(value: Any) -> Any:
    return value.__len__() if isinstance(value, torch.Tensor) else builtins.len(value)


@contextlib.contextmanager
def _open_lengths(module: Any) -> Iterator[None]:
    """Python's `len` must give a plain number. In the modules' own files it is shadowed."""
    shadowed = []
    for part in module.modules():
        own = [kind for kind in type(part).__mro__ if not kind.__module__.startswith("torch.")]
        for function in (item for holder in (part, *own) for item in vars(holder).values()):
            inner = inspect.unwrap(function) if inspect.isfunction(function) else None
            scope = getattr(inner, "__globals__", None)
            if scope and "len" not in scope and scope.get("__name__", "").split(".")[0] != "torch":
                scope["len"] = _length
                shadowed.append(scope)
    try:
        yield
    finally:
        for scope in shadowed:
            del scope["len"]


def _tables(module: Any) -> Iterator[tuple[str, dict[Any, Any]]]:
    """Where the module and its parts keep their attributes, with the prefix of the names."""
    for path, part in module.named_modules():
        prefix = f"{path}." if path else ""
        for table in (part._parameters, part._buffers, vars(part)):
            yield prefix, table
        for name, item in vars(part).items():
            if type(item) is dict and name not in ("_parameters", "_buffers"):
                yield f"{prefix}{name}.", item


def _trace(
    module: Any, bound: inspect.BoundArguments, fixed: Mapping[Axis, Fixed], named: bool
) -> tuple[Module, dict[Axis, Fixed], list[str]]:
    """The model, the sizes that Python fixed, and the attributes that `forward` assigned."""
    saved = [(prefix, table, dict(table)) for prefix, table in _tables(module)]
    lists = [(x, x.copy()) for _, table, _ in saved for x in table.values() if type(x) is list]
    weights = {
        f"{prefix}{key}": item
        for prefix, table, _ in saved
        for key, item in table.items()
        if isinstance(item, torch.Tensor)
    }
    name = identifier(type(module).__name__)
    tracer = Tracer(b := Builder(f"<{name}>"), weights, fixed)
    floats = next((w.dtype for w in weights.values() if w.is_floating_point()), torch.float32)
    inputs = arguments.Inputs(tracer, floats, named)
    args, kwargs = inputs.declare(bound)
    kept = []
    try:
        with tracer.watch, tracer:
            returned = module(*args, **kwargs)
    except Error as failure:
        raise Error(*(tracer.problems.values() or failure.diagnostics)) from failure.__cause__
    except Exception as cause:
        message = f"PyTorch fails on the example: {type(cause).__name__}: {cause}"
        failed = error("bad-argument", message, places.failure_span(cause.__traceback__))
        raise Error(*(tracer.problems.values() or failed.diagnostics)) from cause
    finally:
        for prefix, table, before in saved:
            for key in table:
                held = () if type(table[key]) is dict else leaves(table[key], torch.Tensor)
                if any(tracer.ledger.slot(tensor).traced for tensor in held):
                    kept.append(f"{prefix}{key}")
            table.clear()
            table.update(before)
        for items, earlier in lists:
            items[:] = earlier
    if returned is None:
        raise error("missing-return", f"`forward` of `{name}` returns nothing")
    with tracer.building():
        result = b.value(arguments.result_of(tracer, returned))
    if tracer.problems:
        raise Error(*tracer.problems.values())
    return _with_examples(b.finish([result], name), inputs.shapes), tracer.guards.fixed(), kept


def _with_examples(model: Module, shapes: list[tuple[int, ...]]) -> Module:
    """An exporter that needs fixed sizes takes the example's, unless it is given others."""
    program = model._program
    main = replace(program.main, attrs={"examples": tuple(shapes)})
    return Module(replace(program, functions={**program.functions, program.entry: main}))
