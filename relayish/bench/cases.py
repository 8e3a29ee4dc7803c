"""A case is one thing to time: a model, its values, and the same job as the peers need it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import relayish as ry
from relayish.bench.peers import Job
from relayish.diagnostics import error
from relayish.ir.data import fields_of, record_items
from relayish.workloads import Workload
from relayish.workloads.create import Values, with_options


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


def of_model(model: Any, sizes: Mapping[str, int], given: Mapping[str, Any], seed: int) -> Case:
    """A user's model, on its own inputs, on those `given` by name, or else on seeded ones."""
    module, params = with_options(model.module, model.params or {})
    names = [name for name in module.inputs if name not in params]
    if model.inputs is not None and not given and not sizes:
        examples = list(getattr(model, "examples", None) or [tuple(model.inputs)])
    else:
        module.parameters.without(params).bind((), given, partial=True)
        values = Values(module, sizes, names, seed, timing=True).complete({**params, **given})
        examples = [tuple(values[name] for name in names)]
    shapes = [
        f"{name} {list(value.shape) if value.ndim else value}"
        for name, value in zip(names, examples[0], strict=False)
        if isinstance(value, np.ndarray | np.generic)
    ]
    build = functools.partial(ry.parse, str(module), module.weights)
    return Case(model.name, ", ".join(shapes), module, params, examples, build)
