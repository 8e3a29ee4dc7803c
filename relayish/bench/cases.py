"""A case is one thing to time: a model, its values, and the same job as the peers need it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import relayish as ry
from relayish.bench.peers import Job
from relayish.boundary import ports
from relayish.diagnostics import error
from relayish.driver.model import is_type
from relayish.ir import dtypes as dt
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.data import fields_of, record_items
from relayish.ir.lists import element_of
from relayish.ir.module import program_in
from relayish.loading.models import Subject, given_inputs
from relayish.typeinfer.solver import default_dtype
from relayish.workloads import Workload
from relayish.workloads.create import Values, with_options
from relayish.workloads.samples import sample_inputs

_FILE_TOLERANCE = 1e-4
_NARROW_TOLERANCES = {8: 1e-1, 16: 1e-2}
"""By the bits of the weights. Engines round activations at different places."""


@dataclass(frozen=True)
class Case:
    """`build` makes `module` again in a worker. With no `peer_job`, relayish is timed alone."""

    name: str
    sizes: str
    module: ry.Module
    params: Mapping[str, Any]
    examples: Sequence[tuple[Any, ...]]
    build: Callable[[], Any]
    peer_job: Job | None = None
    variants: Mapping[str, Case] = field(default_factory=dict)
    """The same computation, written in other ways."""
    tolerance: float = 1e-5
    wide: Case | None = None
    """The model before it was quantized. It gives the right answers, and is the default peer."""
    each: Callable[[], Any] | None = None
    """Builds the model for one item of the only input. A call of that for each item is a peer."""


def plain(value: Any) -> Any:
    """Records as dicts and constructors as tuples of their fields, for code without relayish."""
    if (fields := record_items(value)) is not None:
        return {name: plain(field) for name, field in fields.items()}
    if isinstance(value, list | ry.List):
        return [plain(item) for item in value]
    if isinstance(value, tuple | ry.Data):
        return tuple(map(plain, fields_of(value) if isinstance(value, ry.Data) else value))
    return value


def of_workload(workload: Workload) -> Case:
    """A built-in workload or one of the suite: the peers know it by its name."""
    assert workload._build is not None
    try:
        examples = [plain(example) for example in workload.examples]
    except RecursionError:
        raise error("limit", "a tree is too deep for the peers, which recurse in Python") from None
    job = {
        "model": workload.name,
        "weights": plain(workload.params),
        "options": workload.sizes,
        "examples": examples,
    }
    module, params, _ = workload
    sizes = ", ".join(f"{name} {size}" for name, size in workload.sizes.items())
    return Case(workload.name, sizes, module, params, workload.examples, workload._build, job)


def of_model(
    model: Subject, sizes: Mapping[str, int], given: Mapping[str, Any], seed: int, option: str = ""
) -> Case:
    """A user's model, on its own inputs, on those `given` by name, or else on seeded ones.

    `option` is how the command takes a file of inputs, for hints.
    """
    module, params = with_options(model.module, model.params or {})
    names = [name for name in module.inputs if name not in params]
    path = model.path
    module.parameters.without(params).bind((), given, partial=True)
    # Sizes replace the examples that a model brings, but not the inputs that were given for it.
    if model.keywords or path or not (sizes or given):
        given = {**given_inputs(model), **given}
    if not sizes and given.keys() >= set(names) and not any(map(is_type, given.values())):
        values = given
    elif path:
        values = sample_inputs(module, {**params, **given}, sizes, seed)
    else:
        values = Values(module, sizes, names, seed, True, option).complete({**params, **given})
    examples = [tuple(values[name] for name in names)]
    if path and not params and path.suffix.lower() != ".rly":
        return of_file(model.name, path, module, examples)
    build = functools.partial(ry.parse, str(module), module.weights)
    shapes, tolerance = _shapes(names, examples[0]), _tolerance(module, Case.tolerance)
    return Case(model.name, shapes, module, params, examples, build, tolerance=tolerance)


def _tolerance(module: ry.Module, usual: float) -> float:
    stored = (x.quantized.stored for x in walk.weights(program_in(module)) if x.quantized)
    return _NARROW_TOLERANCES.get(min((dtype.bits for dtype in stored), default=0), usual)


def quantized(wide: Case, scheme: str) -> Case:
    module = ry.quantize(
        ry.Module(wide.module, wide.params) if wide.params else wide.module, scheme
    )
    build = functools.partial(ry.parse, str(module), module.weights)
    name, tolerance = f"{wide.name}, {scheme}", _tolerance(module, wide.tolerance)
    return Case(name, wide.sizes, module, {}, wide.examples, build, tolerance=tolerance, wide=wide)


def of_file(name: str, path: Path, module: ry.Module, examples: Sequence[tuple[Any, ...]]) -> Case:
    """An imported file. Every engine starts from the file, and takes the dtypes that it names."""
    inner = ry.infer(module, *examples[0]).params
    types = ports.outer_inputs(program_in(module), module.inputs, inner)
    examples = [tuple(map(_exactly, example, types)) for example in examples]
    path = path.resolve()
    job = {"model": "file", "path": str(path), "format": path.suffix.lower(), "examples": examples}
    shapes, build = _shapes(module.inputs, examples[0]), functools.partial(ry.load, path)
    return Case(
        name,
        shapes,
        module,
        {},
        examples,
        build,
        job,
        tolerance=_tolerance(module, _FILE_TOLERANCE),
    )


def _exactly(value: Any, type_: ty.Type) -> Any:
    if isinstance(type_, ty.TensorType):
        return np.asarray(value, dt.of(default_dtype(type_.dtype).name).numpy, order="C")
    element = element_of(type_)
    return value if element is None else [_exactly(item, element) for item in value]


def _shapes(names: Sequence[str], example: Sequence[Any]) -> str:
    return ", ".join(
        f"{name} {list(value.shape) if value.ndim else value}"
        for name, value in zip(names, example, strict=False)
        if isinstance(value, np.ndarray | np.generic)
    )
