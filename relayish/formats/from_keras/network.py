"""Builds a model's function by calling its layers in order."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from relayish import ops
from relayish.formats.from_keras.description import (
    GRAPHS,
    MODELS,
    Layer,
    Source,
    flatten,
    mapped,
    sources,
)
from relayish.formats.from_keras.narrow import is_narrow, result_of
from relayish.formats.from_keras.rules import DTYPES, RULES, Call, Masked, narrow_of
from relayish.formats.importing import Builder, Traced, notice
from relayish.formats.importing.state import State
from relayish.ir import walk
from relayish.ir.module import Module
from relayish.ir.spelling import identifier
from relayish.storage.files import unreadable


def build(
    model: Layer, path: Path, release: tuple[int, int], notices: Sequence[str], stateful: bool
) -> Module:
    if model.kind not in MODELS:
        raise unreadable(path, f"it holds a single {model.kind} layer, not a model")
    state = State()
    for is_input in (False, True)[: 1 + stateful]:
        network = _Network(b := Builder(path), release, state)
        with b.at(f"model `{model.name}`"):
            inputs = network.declare(model, path)
            if is_input:
                state.declare(b)
            outputs = flatten(network.apply(model, inputs if model.kind in GRAPHS else inputs[0]))
            names = _names(model.outputs or [Source(model.parts[-1].name, 0, 0)] * len(outputs))
    finish = functools.partial(state.finish, b) if stateful else b.finish
    module = finish(outputs, identifier(path.stem), names)
    for message in notices:
        notice(message)
    return module


def _names(tree: Any) -> list[str]:
    """A dictionary's keys, or else the layers' names, made distinct."""
    keyed = isinstance(tree, dict) and len(tree) == len(flatten(tree))
    names: list[str] = []
    for name in sorted(tree) if keyed else [source.layer for source in flatten(tree)]:
        names.append(walk.unique(name, set(names)))
    return names


def _shape(layer: Layer) -> Any:
    return layer.options.get("batch_shape") or layer.options.get("batch_input_shape")


class _Network:
    def __init__(self, b: Builder, release: tuple[int, int], state: State) -> None:
        self.b, self.release, self.state = b, release, state
        self.made: dict[tuple[int, str], Traced] = {}
        self.sizes = {"batch"}

    def declare(self, model: Layer, path: Path) -> list[Traced]:
        if model.kind in GRAPHS:
            parts = {part.name: part for part in model.parts}
            firsts = [parts[source.layer] for source in flatten(model.inputs)]
            named = zip(_names(model.inputs), firsts, strict=True)
            return [self._input(name, _shape(first), first.policy) for name, first in named]
        first = model.parts[0]
        shape = _shape(first) or model.options["build_input_shape"]
        while not shape and first.kind in MODELS:
            shape = _shape(first := first.parts[0])
        if not shape:
            hint = "give it a keras.Input, or call it once, before saving"
            raise unreadable(path, "the model was never built, so its input is unknown", hint)
        # A Sequential records the size of the first batch that it saw, but takes any.
        if not any(layer.options.get("stateful") for layer in model.walk()):
            shape = [None, *shape[1:]]
        name = first.name if first.kind == "InputLayer" else f"{first.name}_input"
        return [self._input(name, shape, first.policy.removeprefix("mixed_"))]

    def _input(self, name: str, shape: Sequence[int | None], dtype: str) -> Traced:
        sizes: list[int | str] = []
        for axis, size in enumerate(shape):
            if size is None and axis:
                self.sizes.add(free := walk.unique("steps" if axis == 1 else "size", self.sizes))
                sizes.append(free)
            elif size is None or (type(size) is int and size >= 0):
                sizes.append("batch" if size is None else size)
            else:
                raise ValueError(f"the input `{name}` has the size {size!r}")
        return Masked(
            self.b.input(name, DTYPES[dtype], sizes), None, dtype if is_narrow(dtype) else None
        )

    def apply(self, layer: Layer, *args: Any, **kwargs: Any) -> Any:
        """A value with its mask, or a list of them."""
        call = Call(self.b, layer, self.release, self.apply, self.made, self.state)
        with self.b.at(f"layer `{layer.path}` ({layer.kind.removeprefix('op:')})"):
            if layer.kind in MODELS:
                inputs = args[0] if args else kwargs["inputs"]
                return self._model(call, inputs, kwargs.get("mask"))
            rule = RULES[layer.kind]
            given = {k: v for k, v in (layer.options | kwargs).items() if k in rule.takes}
            if not layer.kind.startswith("op:") and layer.kind != "InputLayer":
                args = mapped(lambda x: self._autocast(call, x), args)
            result = rule.function(call, *args, **given)
            keeps = rule.masks == "keep" or (rule.masks, call.version) == ("keep in 3", 3)
            kept = call.mask(flatten(args)[0]) if keeps else None
            tensors = [x for x in flatten([args, given]) if isinstance(x, Traced)]
            operands = [(x.element, narrow_of(x)) for x in tensors]

            def finished(y: Any) -> Masked:
                mask, narrow = (
                    call.mask(y) if rule.masks == "own" else kept,
                    narrow_of(y),
                )
                if "dtype" not in rule.takes:
                    y, narrow = result_of(layer.kind, self.b.value(y), operands)
                made = Masked(self.b.name(self.b.value(y), layer.name), mask)
                made.narrow = narrow
                return made

            return mapped(finished, result)

    def _autocast(self, call: Call, x: Any) -> Any:
        if isinstance(x, Traced) and x.element.is_float and x.element != call.dtype:
            return call.masked(ops.astype(x, call.dtype), call.mask(x))
        return x

    def _model(self, call: Call, inputs: Any, mask: Any) -> Any:
        if call.layer.kind in GRAPHS:
            inputs = flatten(inputs)
            masks = [None] * len(inputs) if mask is None else flatten(mask)
            pairs = zip(inputs, masks, strict=True)
            return self._graph(call.layer, [call.masked(x, call.mask(x, m)) for x, m in pairs])
        if mask is not None:
            inputs = call.masked(inputs, mask)
        for part in call.layer.parts:
            inputs = self.apply(part, inputs)
        return inputs

    def _graph(self, model: Layer, inputs: Sequence[Traced]) -> Any:
        parts = {part.name: part for part in model.parts}
        results: dict[tuple[str, int], list[Any]] = {
            (source.layer, source.call): [self.apply(parts[source.layer], x)]
            for source, x in zip(flatten(model.inputs), inputs, strict=True)
        }

        def value(leaf: Any) -> Any:
            return results[leaf.layer, leaf.call][leaf.output] if isinstance(leaf, Source) else leaf

        # In the file's order, which is Keras's: a layer can take the mask off its input.
        listed = [Source(part.name, 0, 0) for part in model.parts if part.calls]
        stack, entered = [*listed, *sources(model.outputs)][::-1], set()
        while stack:
            name, number = key = stack[-1].layer, stack[-1].call
            if key in results:
                stack.pop()
                continue
            if name not in parts or not 0 <= number < len(parts[name].calls):
                raise ValueError(f"it uses an output of `{name}` that nothing makes")
            arguments = parts[name].calls[number]
            waiting = [s for s in sources(arguments) if (s.layer, s.call) not in results]
            if not waiting:
                args, kwargs = mapped(value, arguments)
                results[key] = flatten(self.apply(parts[name], *args, **kwargs))
            elif key in entered:
                raise ValueError(f"`{name}` takes its own output")
            entered.add(key)
            stack += waiting[::-1]
        outputs = flatten(mapped(value, model.outputs))
        return outputs[0] if len(outputs) == 1 else outputs
