"""Finds the model that a user names: `file.py:function`, a model file, or a workload."""

from __future__ import annotations

import ast
import importlib
import inspect
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from relayish import formats
from relayish.diagnostics import error, suggest
from relayish.driver.callables import Runnable, binding_of
from relayish.ir.linker import Definition
from relayish.ir.module import Module, definition_of, program_in
from relayish.loading.usercode import run_file


@dataclass(frozen=True)
class Subject:
    """A model, its bound weights, and the arguments of a call to it if there are any."""

    name: str
    module: Definition
    params: Mapping[str, Any] = field(default_factory=dict)
    inputs: tuple[Any, ...] | None = None
    keywords: Mapping[str, Any] = field(default_factory=dict)
    path: Path | None = None
    """The model file that it was read from."""

    @property
    def args(self) -> tuple[Any, ...]:
        return self.inputs or ()

    @property
    def output_names(self) -> tuple[str, ...]:
        """Those that an imported file declares."""
        if not isinstance(self.module, Module):
            return ()
        return tuple(program_in(self.module).main.attrs.get("outputs", ()))


def given_inputs(subject: Subject) -> dict[str, Any]:
    """The arguments that it has, by name."""
    parameters = subject.module.parameters.without(subject.params)
    return parameters.bind(subject.args, subject.keywords, partial=True)


def seeded(subject: Subject, sizes: Mapping[str, int] | None = None, seed: int = 0) -> Subject:
    """With a seeded value for each input that is missing, or that is given as a type."""
    from relayish.workloads.create import with_options
    from relayish.workloads.samples import sample_inputs

    module, given = with_options(subject.module, {**subject.params, **given_inputs(subject)})
    values = sample_inputs(module, given, sizes or {}, seed)
    params = {name: values.pop(name) for name in subject.params if name in values}
    return replace(subject, module=module, params=params, inputs=(*values.values(),), keywords={})


def bound(subject: Subject) -> Subject:
    """With its weights and options as part of one module."""
    from relayish.workloads.create import with_options

    module, given = with_options(subject.module, {**subject.params, **given_inputs(subject)})
    params = {name: given.pop(name) for name in subject.params if name in given}
    module = Module(module, params) if params else module
    whole = list(given) == list(module.inputs)
    inputs = None if subject.inputs is None else tuple(given.values()) * whole
    return Subject(subject.name, module, {}, inputs, {} if whole else given, subject.path)


def quantized(subject: Subject, scheme: str) -> Subject:
    from relayish.transforms.quantization import quantize

    return replace(whole := bound(subject), module=quantize(whole.module, scheme))


def is_model(value: Any) -> bool:
    return isinstance(value, Definition | Runnable) or _is_workload(value)


def _is_workload(value: Any) -> bool:
    return isinstance(getattr(value, "module", None), Definition) and hasattr(value, "params")


def subject_of(value: Any, name: str = "") -> Subject:
    """A function, a module, a workload, or what `ry.compile` or `ry.interpret` gave."""
    if isinstance(value, Subject):
        return value
    if isinstance(value, Runnable):
        binding = binding_of(value)
        return Subject(name or binding.definition.name, binding.definition, binding.params)
    if not isinstance(value, Definition) and _is_workload(value):
        return Subject(name or value.name, value.module, value.params, value.inputs)
    definition = definition_of(value)
    return Subject(name or definition.name, definition)


def python_file(spec: str) -> tuple[Path, str] | None:
    """The file and the function (or "") that a spec names, if the file is Python."""
    file, _, name = spec.rpartition(":")
    if spec.lower().endswith(".py"):
        file, name = spec, ""
    return (Path(os.path.expanduser(file)), name) if file.lower().endswith(".py") else None


def defined_in(space: Mapping[str, Any]) -> dict[str, Any]:
    """The models among a file's globals, without the functions that it imports."""
    return {
        name: value
        for name, value in space.items()
        if is_model(value)
        and (not hasattr(value, "__wrapped__") or value.__module__ == space["__name__"])
    }


def pick(space: Mapping[str, Any], path: Path, name: str) -> Subject:
    """With no name: the file's `main`, or its only model."""
    models = defined_in(space)
    if not name and (len(models) == 1 or "main" in models):
        name = "main" if "main" in models else next(iter(models))
    listed = f"it defines {', '.join(models)}" if models else "decorate one with @ry.function"
    if not name:
        problem = "has several models" if models else "defines no model"
        hint = f"{listed}; name one, as in {path}:{list(models)[-1]}" if models else listed
        raise error("bad-argument", f"{path} {problem}", hint=hint)
    if name not in space:
        raise error("unknown-name", f"{path} has no `{name}`", hint=suggest(name, models) or listed)
    return subject_of(space[name], name)


def resolve(spec: str) -> Subject:
    """A workload takes sizes after a colon: `lstm:hidden=32,steps=5`."""
    if found := python_file(spec):
        return pick(run_file(found[0]), *found)
    name, _, sizes = spec.partition(":")
    if name.isidentifier() and not spec.startswith(f"{name}:\\"):
        return _workload(name, sizes)
    return Subject(Path(spec).stem, formats.load(spec), path=Path(os.path.expanduser(spec)))


def _workload(name: str, sizes: str) -> Subject:
    workloads = importlib.import_module("relayish.workloads")
    if name not in workloads.NAMES:
        hint = suggest(name, workloads.NAMES)
        if os.path.exists(f"{name}.py"):
            hint = f"did you mean `{name}.py{':' * bool(sizes)}{sizes}`?"
        raise error(
            "unknown-name",
            f"`{name}` is not a workload, a model file or `file.py:function`",
            hint=hint,
            notes=[f"the workloads are {', '.join(workloads.NAMES)}"],
        )
    factory = getattr(workloads, name)
    known = list(inspect.signature(factory).parameters)
    options = {}
    for item in filter(None, sizes.split(",")):
        key, _, value = (part.strip() for part in item.partition("="))
        if key not in known:
            hint = suggest(key, known) or f"it takes {', '.join(known)}"
            raise error("bad-argument", f"the workload `{name}` has no size `{key}`", hint=hint)
        try:
            options[key] = ast.literal_eval(value)
        except (ValueError, SyntaxError):
            raise error("bad-argument", f"`{key}` needs a number, as in {name}:{key}=8") from None
    return subject_of(factory(**options), name)
