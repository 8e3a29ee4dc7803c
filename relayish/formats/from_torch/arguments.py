"""The example's arguments as the model's inputs, and what `forward` returns as its result."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from relayish.diagnostics import Error, error
from relayish.formats.from_torch.aliases import Refused, element_of
from relayish.formats.from_torch.flow.lists import Growing
from relayish.formats.from_torch.nesting import fields_of
from relayish.formats.from_torch.objects import Opened, Opener, is_object
from relayish.formats.from_torch.scalars import DTYPES, Scalar, as_dtype, scalar
from relayish.formats.from_torch.tracer import Tracer
from relayish.ir import dtypes as dt
from relayish.ir import types as ty
from relayish.ir.arrays import as_array
from relayish.ir.data import Record
from relayish.ops.quantization import rounded_to


def bind(signature: inspect.Signature, example: Any) -> inspect.BoundArguments:
    try:
        if isinstance(example, Mapping):
            return signature.bind(**example)
        alone = fields_of(example) is not None or not isinstance(example, tuple | list)
        return signature.bind(*((example,) if alone else example))
    except TypeError as cause:
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        message = f"the example does not fit `forward{inspect.Signature(bare)}`: {cause}"
        hint = "give a tuple of arguments, or a dict of them by name"
        raise error("bad-argument", message, hint=hint) from None


def _is_baked(value: Any) -> bool:
    """Whether it is an option that stays as in the example, and so is no input."""
    if (fields := fields_of(value)) is not None:
        value = list(fields.values())
    if isinstance(value, tuple | list):
        return all(map(_is_baked, value))
    return not isinstance(value, torch.Tensor | np.ndarray | np.generic | int | float)


def _each(
    bound: inspect.BoundArguments, change: Callable[[str, Any], Any]
) -> tuple[Any, dict[str, Any]]:
    """The call, with each named argument changed."""
    changed = bound.signature.bind_partial()
    for name, given in bound.arguments.items():
        kind = bound.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            given = tuple(change(f"{name}_{i}", item) for i, item in enumerate(given))
        elif kind is inspect.Parameter.VAR_KEYWORD:
            given = {key: change(key, item) for key, item in given.items()}
        else:
            given = change(name, given)
        changed.arguments[name] = given
    return changed.args, changed.kwargs


def _tensor(example: Any, floats: Any) -> Any:
    """NumPy's doubles become `floats`."""
    if isinstance(example, torch.Tensor):
        return example.detach()
    tensor = torch.from_numpy(np.array(example))
    return tensor.to(floats) if tensor.dtype == torch.float64 else tensor


def copied(bound: inspect.BoundArguments, floats: Any) -> tuple[Any, dict[str, Any]]:
    """The arguments for a plain run of `forward`, which may change them."""

    def copy(name: str, example: Any) -> Any:
        if _is_baked(example) or type(example) in DTYPES:
            return example
        if (parts := _parts(name, example)) is not None:
            return _rebuilt(example, {key: copy(*part) for key, part in parts.items()})
        return _tensor(example, floats).clone()

    return _each(bound, copy)


def for_model(bound: inspect.BoundArguments, floats: Any) -> list[Any]:
    """The example as the model's inputs."""

    def converted(name: str, example: Any) -> Any:
        if (parts := _parts(name, example)) is not None:
            items = {key: converted(*part) for key, part in parts.items()}
            return tuple(items.values()) if fields_of(example) is None else Record(**items)
        return example if type(example) in DTYPES else as_array(_tensor(example, floats))

    inputs: list[Any] = []
    _each(bound, lambda name, x: None if _is_baked(x) else inputs.append(converted(name, x)))
    return inputs


def _parts(name: str, example: Any) -> dict[Any, tuple[str, Any]] | None:
    if isinstance(example, torch.nn.utils.rnn.PackedSequence):
        hint = "pass the padded tensor and the lengths, and pack them in `forward`"
        raise error("bad-argument", f"`{name}` is a PackedSequence", hint=hint)
    items: Any = fields_of(example)
    if items is None and isinstance(example, tuple | list):
        items = dict(enumerate(example))
    if items is None:
        return None
    return {
        key: (f"{name}.{key}" if isinstance(key, str) else f"{name}[{key}]", item)
        for key, item in items.items()
        if not _is_baked(item)
    }


class Inputs:
    """Declares each input, and makes the copy of its example that `forward` is given.

    Unless sizes are `named`, they are compared only at run time.
    """

    def __init__(self, tracer: Tracer, floats: Any, named: bool) -> None:
        self.tracer, self.b, self.floats, self.named = tracer, tracer.b, floats, named
        self.shapes: list[tuple[int, ...]] = []
        """The example's, for each tensor and number among the inputs."""

    def declare(self, bound: inspect.BoundArguments) -> tuple[Any, dict[str, Any]]:
        return _each(bound, self._input)

    def _input(self, name: str, example: Any) -> Any:
        if _is_baked(example):
            return example
        whole = self.b.input(name, self._type(name, example))
        return self._traced(name, example, self.b.values(whole))

    def _type(self, name: str, example: Any) -> ty.Type:
        if (parts := _parts(name, example)) is not None:
            names = None if fields_of(example) is None else tuple(parts)
            return ty.TupleType(tuple(self._type(*part) for part in parts.values()), names)
        if type(example) in DTYPES:
            self.shapes.append(())
            return ty.tensor((), DTYPES[type(example)])
        try:
            dtype = element_of(tensor := _tensor(example, self.floats))
        except Refused as refusal:
            raise error(refusal.code, f"`{name}`: {refusal.message}", hint=refusal.hint) from None
        except TypeError as cause:
            raise error("bad-argument", f"`{name}` is not a tensor: {cause}") from None
        self.shapes.append(tuple(tensor.shape))
        sizes = [
            self.b.size(f"{name}_{axis}") if self.named else None for axis in range(tensor.dim())
        ]
        return ty.Tensor[(*sizes, ty.as_dtype(dtype))]

    def _traced(self, name: str, example: Any, value: Any) -> Any:
        if (parts := _parts(name, example)) is not None:
            pairs = zip(parts.items(), value, strict=True)
            return _rebuilt(example, {key: self._traced(*part, v) for (key, part), v in pairs})
        if type(example) is bool:
            # `flag is True` cannot be seen, so a flag is fixed whether it is tested or not.
            message = f"tracing fixed `{name}` at {example}; import the module again to change it"
            self.b.check(value == example, message)
            return example
        if type(example) in DTYPES:
            return scalar(self.tracer, value, example)
        tensor = _tensor(example, self.floats).clone()
        value = self.tracer.guards.admitted(name, value, tuple(tensor.shape))
        self.tracer.aliases.add(tensor, value=value)
        return tensor


def _rebuilt(container: Any, changed: dict[Any, Any]) -> Any:
    if isinstance(container, Opened):
        return container.closed(changed)
    if isinstance(container, Mapping):
        return {key: changed.get(str(key), item) for key, item in container.items()}
    if hasattr(container, "_replace"):
        return container._replace(**changed)
    if isinstance(container, tuple | list):
        items = [changed.get(i, item) for i, item in enumerate(container)]
        return items if isinstance(container, list) else tuple(items)
    return dataclasses.replace(container, **changed)


def result_of(tracer: Tracer, opener: Opener, returned: Any) -> Any:
    """A record leaves None out. In a tuple it becomes `()`, so that the rest keep their places."""
    positions = itertools.count()

    def result(part: Any) -> Any:
        part = opener.opened(part) if is_object(part) else part
        if isinstance(part, Growing):
            if part.site not in tracer.flow.plans.leaving:
                reason = "`forward` returns the list that it fills as a tuple; stack the list"
                raise tracer.flow.misuse(part.site, reason)
            next(positions)
            return part.in_order()
        if (fields := fields_of(part)) is not None:
            return Record(**{k: result(v) for k, v in fields.items() if v is not None})
        if isinstance(part, tuple | list) or part is None:
            return tuple(map(result, part or ()))
        position = next(positions)
        if isinstance(part, torch.Tensor) and part.dtype == torch.float16:
            tracer.b.narrow_outputs[position] = dt.FLOAT16
            return rounded_to(tracer.operand(part), dt.FLOAT16)
        if isinstance(part, torch.Tensor | Scalar):
            return tracer.operand(part)
        if type(part) in DTYPES:
            return as_dtype(tracer.b, part, DTYPES[type(part)])
        raise _not_a_result(f"a {type(part).__name__}")

    return result(returned)


def _not_a_result(what: str) -> Error:
    hint = "return tensors, or tuples, lists, dicts and objects that hold them"
    return error("type-mismatch", f"`forward` returns {what}, which a model cannot", hint=hint)
