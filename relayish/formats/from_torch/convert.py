"""Runs a module under the tracer, checks the model against it, and leaves it as it was."""

from __future__ import annotations

import builtins
import contextlib
import inspect
import os
import threading
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from relayish.diagnostics import Error, Span, error
from relayish.diagnostics.spans import cached_source
from relayish.driver.interpreted import Interpreted
from relayish.formats.from_torch import (
    arguments,
    chance,
    comparison,
    control,
    flags,
    places,
    script,
    state,
    syntax,
)
from relayish.formats.from_torch.aliases import Refused
from relayish.formats.from_torch.flow import hooks
from relayish.formats.from_torch.flow.plans import Plans, Retrace
from relayish.formats.from_torch.flow.swapping import Swaps
from relayish.formats.from_torch.guards import Findings
from relayish.formats.from_torch.nesting import leaves
from relayish.formats.from_torch.objects import Opener
from relayish.formats.from_torch.quantized import standing_in
from relayish.formats.from_torch.scalars import Scalar
from relayish.formats.from_torch.tracer import Tracer
from relayish.formats.importing import Builder, notice
from relayish.ir import dtypes as dt
from relayish.ir import walk
from relayish.ir.module import Module, program_in
from relayish.ir.spelling import identifier
from relayish.ir.state import with_state
from relayish.ops.leaves import leaves as ry_leaves
from relayish.ops.randomness import replaying
from relayish.passes.quantization.narrow import narrow

_ONE_AT_A_TIME = threading.RLock()  # A trace sets flags on the module, and on torch.


@dataclass(frozen=True)
class _Trace:
    model: Module
    findings: Findings
    kept: list[str]
    """The attributes that `forward` assigned."""
    endless: bool
    draws: bool


def convert(module: Any, example: Any) -> Module:
    module = getattr(module, "_orig_mod", module)  # what torch.compile wrapped
    _check(module)
    with (
        _ONE_AT_A_TIME,
        standing_in(module) as module,
        _evaluating(module),
        control.uncompiled(),
        script.interpreted(),
    ):
        bound = arguments.bind(script.signature_of(module.forward), example)
        trace, attempt = _imported(module, bound)
    in_loops = {s: why for s, why in attempt.swaps.unreadable.items() if _is_a_loop(s)}
    for span, reason in (attempt.plans.unrolled | in_loops).items():
        notice(f"this loop is written out, for the example's number of steps only: {reason}", span)
    if kept := trace.kept:
        notice(
            f"`forward` assigns {', '.join(f'`self.{name}`' for name in kept)}, but an imported "
            "model keeps nothing between calls: each starts from the module as it is now"
        )
    return _rounding(_with_first_cache(trace.model, attempt))


def _with_first_cache(model: Module, attempt: _Attempt) -> Module:
    """The example's cache is the model's `initial_state`, if it is empty."""
    given = arguments.for_model(attempt.bound, torch.float32) if attempt.opener.caches else []
    for name, cache in zip(model.inputs, given, strict=False):
        if name in attempt.opener.caches and not any(
            np.size(x) for x in ry_leaves(cache) if np.ndim(x)
        ):
            return Module(with_state(program_in(model), name, cache))
    return model


def _is_a_loop(span: Span) -> bool:
    return span.line in syntax.loops_in(cached_source(span.file))


@dataclass
class _Attempt:
    """What to import, and how, as far as that has been learnt."""

    module: Any
    bound: inspect.BoundArguments
    opener: Opener
    plans: Plans
    swaps: Swaps = field(default_factory=Swaps)
    named: bool = True
    """Whether the inputs' sizes have names."""
    exporting: bool = True
    """What torch's flags tell `forward`."""
    conditions: frozenset[places.Site] = frozenset()
    """The bools that torch must be given as real ones."""

    @property
    def progress(self) -> Any:
        return self.plans.changes, len(self.swaps.codes), self.conditions


def _imported(module: Any, bound: inspect.BoundArguments) -> tuple[_Trace, _Attempt]:
    """If the path that `forward` takes for exporters fails, its usual one may still do."""
    (opener := Opener()).admit(module, bound)
    is_empty = any(not x.numel() for x in leaves(dict(bound.arguments), torch.Tensor))
    failures = []
    for exporting in (True, False):
        plans = Plans(sizes_vary=is_empty or bool(opener.caches))
        attempt = _Attempt(module, bound, opener, plans, exporting=exporting)
        try:
            return _checked(attempt), attempt
        except Error as failure:
            failures.append(failure)
    raise failures[0]


def _checked(attempt: _Attempt) -> _Trace:
    """Each failure gives up something, until the model is right or nothing is left to give up."""
    while True:
        before = attempt.progress
        try:
            with _shadowed_builtins(attempt.module), flags.exporting(attempt.exporting):
                trace = _settled(attempt)
            if trace.endless:
                notice(
                    "a loop does not end on the example, so the model is not compared with PyTorch"
                )
            else:
                _verify(attempt, Interpreted(trace.model, None), trace.draws)
            return trace
        except Retrace:
            continue
        except Error as failure:
            if before != attempt.progress:
                continue
            # torch has run the example, so it is the algebra of named sizes that falls short.
            if attempt.named and all(d.code == "shape-mismatch" for d in failure.diagnostics):
                attempt.named = False
            elif not attempt.plans.abandon(failure.diagnostics[0].message):
                raise


def _rounding(model: Module) -> Module:
    """Products with a dynamically quantized weight round their other operand, as torch's do."""
    weights = list(walk.weights(program := program_in(model)))
    others = {x for x in weights if not x.quantized or x.quantized.stored != dt.INT8}
    return model if len(others) == len(weights) else Module(narrow(program, "int8", others))


def _settled(attempt: _Attempt) -> _Trace:
    """If Python fixes a size or a condition, a further trace knows it from the start."""
    known = Findings({}, attempt.conditions)
    trace = _trace(attempt, known)
    # Only a new condition can change the path that Python takes, and so lead to new findings.
    while trace.findings.conditions != known.conditions or (
        trace.findings.sizes and not known.sizes
    ):
        trace = _trace(attempt, known := trace.findings)
    return trace


def _verify(attempt: _Attempt, run: Interpreted, draws: bool) -> None:
    module, bound, opener = attempt.module, attempt.bound, attempt.opener
    floats = _floats(_weights(module))

    def plain() -> comparison.Results:
        try:
            noise = chance.Replayed() if draws else contextlib.nullcontext()
            with state.restored(module, bound.arguments), control.InPython(), noise:
                args, kwargs = arguments.copied(bound, floats)
                # A warning has been given by the trace.
                with warnings.catch_warnings(action="ignore"):
                    returned = module(*args, **kwargs)
                return comparison.results_of(returned, opener)
        except Exception as cause:
            raise _torch_fails(cause) from cause

    try:
        with replaying():
            got = run(*arguments.for_model(bound, floats))
    except Error as failure:
        if all(problem.code == "limit" for problem in failure.diagnostics):
            notice(
                "the example is too large to interpret, so the model is not compared with PyTorch"
            )
            return
        plain()
        note = "the imported model fails in this way on the example, which PyTorch accepts"
        noted = (replace(problem, notes=[*problem.notes, note]) for problem in failure.diagnostics)
        raise Error(*noted) from None
    comparison.compare(plain, comparison.results_of(got, opener))


def _torch_fails(cause: Exception) -> Error:
    message = f"PyTorch fails on the example: {type(cause).__name__}: {cause}"
    return error("bad-argument", message, places.failure_span(cause.__traceback__))


def _check(module: Any) -> None:
    if not isinstance(module, torch.nn.Module):
        hint = None
        if isinstance(module, Mapping):
            hint = "load the state dict into its module first"
        elif isinstance(module, str | os.PathLike):
            hint = "load a TorchScript file with torch.jit.load, if you trust it: that can run code"
        elif isinstance(module, type):
            hint = "make an instance of it"
        elif callable(module):
            hint = "call it from the `forward` of a module"
        message = f"a torch.nn.Module is needed, not a {type(module).__name__}"
        raise error("bad-argument", message, hint=hint)
    for name, part in module.named_modules():
        what = f"`{name}`" if name else "this module"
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


def _type(value: Any) -> type:
    return type(value.example if isinstance(value, Scalar) else value)


@contextlib.contextmanager
def _shadowed_builtins(module: Any) -> Iterator[None]:
    """In the modules' own files, `len` leaves a size open, and `type` calls it an int."""
    scopes = {}
    for part in module.modules():
        own = [kind for kind in type(part).__mro__ if not kind.__module__.startswith("torch.")]
        for function in (item for holder in (part, *own) for item in vars(holder).values()):
            inner = inspect.unwrap(function) if inspect.isfunction(function) else None
            scope = getattr(inner, "__globals__", None)
            if inner and scope and scope.get("__name__", "").split(".")[0] != "torch":
                scopes[id(scope), inner.__code__.co_filename] = scope
    shadowed = []
    for (_, file), scope in scopes.items():
        types = (
            {"type": _type} if syntax.uses_in(cached_source(file, scope)).only_calls_type else {}
        )
        for name, function in {"len": _length, **types}.items():
            if name not in scope:
                scope[name] = function
                shadowed.append((scope, name))
    try:
        yield
    finally:
        for scope, name in shadowed:
            del scope[name]


def _tables(module: Any) -> Iterator[tuple[str, dict[Any, Any]]]:
    """Where the module and its parts keep their attributes, with the prefix of the names."""
    for path, part in module.named_modules():
        prefix = f"{path}." if path else ""
        for table in (part._parameters, part._buffers, vars(part)):
            yield prefix, table
        for name, item in vars(part).items():
            if type(item) is dict and name not in ("_parameters", "_buffers"):
                yield f"{prefix}{name}.", item


def _weights(module: Any) -> dict[str, Any]:
    return {
        f"{prefix}{key}": item
        for prefix, table in _tables(module)
        for key, item in table.items()
        if isinstance(item, torch.Tensor)
    }


def _floats(weights: Mapping[str, Any]) -> Any:
    return next((w.dtype for w in weights.values() if w.is_floating_point()), torch.float32)


def _trace(attempt: _Attempt, known: Findings) -> _Trace:
    module, bound, plans, swaps = attempt.module, attempt.bound, attempt.plans, attempt.swaps
    plans.kept, before = {}, attempt.progress
    tables, weights = list(_tables(module)), _weights(module)
    name = identifier(getattr(module, "original_name", type(module).__name__))
    tracer = Tracer(b := Builder(f"<{name}>"), weights, known, plans, swaps)
    inputs = arguments.Inputs(tracer, _floats(weights), attempt.named)
    args, kwargs = inputs.declare(bound)
    with state.restored(module, bound.arguments):
        try:
            with swaps.applied(), hooks.reaching(tracer.flow), tracer.watch, tracer:
                returned = module(*args, **kwargs)
        except Error as failure:
            raise Error(*(tracer.problems.values() or failure.diagnostics)) from failure.__cause__
        except Refused as refusal:
            tracer.report(refusal)
            raise Error(*tracer.problems.values()) from None
        except Exception as cause:
            if isinstance(cause, TypeError):
                attempt.conditions |= {site for site, _ in tracer.guards.conditions}
            raise Error(*(tracer.problems.values() or _torch_fails(cause).diagnostics)) from cause
        finally:
            # A size that `forward` has put aside is a plain number from here.
            tracer.passive = True
        if before != attempt.progress:
            raise Retrace
        kept = [
            f"{prefix}{key}"
            for prefix, table in tables
            for key, item in table.items()
            if type(item) is not dict
            and any(tracer.aliases.slot(tensor).traced for tensor in leaves(item, torch.Tensor))
        ]
        if returned is None:
            raise error("missing-return", f"`forward` of `{name}` returns nothing")
        with tracer.building():
            result = b.value(arguments.result_of(tracer, attempt.opener, returned))
    if tracer.problems:
        raise Error(*tracer.problems.values())
    model = _with_examples(b.finish([result], name), inputs.shapes)
    return _Trace(model, tracer.guards.findings(), kept, tracer.endless, tracer.chance.has_drawn)


def _with_examples(model: Module, shapes: list[tuple[int, ...]]) -> Module:
    """An exporter that needs fixed sizes takes the example's, unless it is given others."""
    program = program_in(model)
    main = replace(program.main, attrs={**program.main.attrs, "examples": tuple(shapes)})
    return Module(replace(program, functions={**program.functions, program.entry: main}))
