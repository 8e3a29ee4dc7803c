"""relayish as one of the engines, and the job that carries a model to its worker."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import relayish as ry
from relayish.bench.peers import Engine, Job
from relayish.bench.results import OWN
from relayish.diagnostics import error
from relayish.ir.data import fields_of

ENGINE = Engine(OWN, __name__, caches=True)
ONE_THREAD = Engine(f"{OWN}, 1 thread", __name__, caches=True, threads=1)
FLOAT32 = Engine(f"{OWN}, float32", __name__, caches=True)
EACH = Engine(f"{OWN}, a call each", __name__, caches=True)
RUNS_ON_LOAD = True
"""`load` has to see a result, so the worker need not make a first call of its own."""


class _Pickler(pickle.Pickler):
    """Writes a user's constructors by name: the worker has only the module's copies of them."""

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, type) and issubclass(value, ry.Data):
            return None if value.__module__.startswith("relayish.") else value.__name__
        return None


class _Unpickler(pickle.Unpickler):
    module: ry.Module

    def persistent_load(self, name: str) -> Any:
        return getattr(self.module.types, name)


def make_job(build: Callable[[], Any], params: Any, examples: Sequence[tuple[Any, ...]]) -> Job:
    """`build` is picklable, and gives the model."""
    values = io.BytesIO()
    try:
        _Pickler(values).dump((params, list(examples)))
    except RecursionError:
        raise error("limit", "an input is nested too deeply to send to a worker process") from None
    except (pickle.PicklingError, TypeError, AttributeError) as cause:
        message = f"an argument cannot be sent to a worker process: {cause}"
        raise error("bad-argument", message) from None
    return {"build": pickle.dumps(build), "values": values.getvalue()}


def version() -> str:
    return ry.__version__


def load(job: Job, threads: int, cache: str | None) -> tuple[Callable[..., Any], list[Any]]:
    reader = _Unpickler(io.BytesIO(job["values"]))
    reader.module = pickle.loads(job["build"])()
    params, examples = reader.load()
    run = ry.compile(reader.module, params, threads=threads)
    if job.get("each"):
        return _on_each(run, run(examples[0][0][0])), examples
    # Peers return arrays, so making an array of a List is part of the call.
    first = run(*examples[0])
    if _stacked(first) is not None:
        return lambda *args: np.asarray(run(*args)), examples
    if isinstance(first, tuple) and any(stack := [_stacked(x) is not None for x in first]):
        return lambda *args: tuple(
            [np.asarray(x) if s else x for x, s in zip(run(*args), stack, strict=True)]
        ), examples
    return run, examples


def _on_each(run: Callable[..., Any], first: Any) -> Callable[..., Any]:
    joined: Any = np.array if isinstance(first, np.ndarray) else tuple
    return lambda items: joined([run(item) for item in items])


def _stacked(value: Any) -> np.ndarray | None:
    """A List of tensors of one shape, as an array."""
    if isinstance(value, ry.List) and all(isinstance(x, np.ndarray | np.generic) for x in value):
        if len({x.shape for x in value}) <= 1:
            return np.asarray(value)
    return None


def arrays(result: Any) -> list[np.ndarray]:
    """A result as a flat list of arrays. A constructor appears as its number."""
    found, stack = [], [result]
    while stack:
        value = stack.pop()
        if (stacked := _stacked(value)) is not None:
            found.append(stacked)
        elif isinstance(value, tuple | ry.Record | ry.List):
            stack += reversed(list(value))
        elif isinstance(value, ry.Data) and value._constructor:
            found.append(np.array(value._constructor.tag))
            stack += reversed(fields_of(value))
        else:
            found.append(np.asarray(value))
    return found
