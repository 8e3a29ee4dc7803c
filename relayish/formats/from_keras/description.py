"""A model's JSON as a tree of layers, with the spellings of Keras 2 and Keras 3 made one."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

GRAPHS = ("Functional", "Model")
MODELS = (*GRAPHS, "Sequential")
_OWN_MODULES = ("keras", "tf_keras", "keras_core", "tensorflow")
_TENSORFLOW_SPACES = ("", "math", "nn", "linalg", "__operators__")
"""Elsewhere a name may mean something else, as `image.transpose` does."""
_TYPED_OPERATIONS = ("Cast", "ConvertToTensor", "ZerosLike", "OnesLike")
_PARTS = ("layer", "backward_layer", "cell", "cells", "layers")
_NOT_OPTIONS = (*_PARTS, "input_layers", "output_layers")


@dataclass(frozen=True)
class Source:
    """One output of one call of a layer."""

    layer: str
    call: int
    output: int


class Arguments(NamedTuple):
    """Of one call of a layer, with a `Source` for each tensor."""

    args: list[Any]
    kwargs: dict[str, Any]


@dataclass(eq=False)
class Layer:
    """`kind` is the class, or `op:name` for a bare operation. `parts` are the layers inside."""

    kind: str
    name: str
    path: str
    options: dict[str, Any]
    custom: bool = False
    parts: list[Layer] = field(default_factory=list)
    calls: list[Arguments] = field(default_factory=list)
    inputs: Any = None
    outputs: Any = None
    weights: dict[str, np.ndarray] = field(default_factory=dict)

    def walk(self) -> Iterator[Layer]:
        yield self
        for part in self.parts:
            yield from part.walk()

    @property
    def policy(self) -> str:
        """The name of the dtype policy."""
        found = self.options.get("dtype") or "float32"
        if isinstance(found, dict):
            inner = found["config"]
            found = inner.get("name") or inner.get("mode") or found["class_name"]
        return str(found)


def flatten(tree: Any) -> list[Any]:
    """In Keras's order, which takes a dictionary by sorted key."""
    if isinstance(tree, dict):
        tree = [tree[key] for key in sorted(tree)]
    if isinstance(tree, list | tuple):
        return [leaf for item in tree for leaf in flatten(item)]
    return [tree]


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: mapped(function, item) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        return [mapped(function, item) for item in tree]
    return function(tree)


def sources(tree: Any) -> list[Source]:
    return [leaf for leaf in flatten(tree) if isinstance(leaf, Source)]


def read(config: str | bytes, version: int) -> Layer:
    return _layer(json.loads(config, object_hook=_revived), None, version)


def _revived(item: dict[str, Any]) -> Any:
    inner: Any = item.get("config")
    match item.get("class_name"):
        case "__tuple__" | "TensorShape":
            return item["items"] if "items" in item else inner["value"]
        case "__ellipsis__":
            return ...
        case "__slice__":
            return inner
        case "__numpy__" | "__tensor__":
            return inner["value"]
        case "__keras_tensor__":
            return Source(*inner["keras_history"])
    if item.keys() == {"start", "stop", "step"}:
        return slice(item["start"], item["stop"], item["step"])
    return item


def _layer(entry: dict[str, Any], within: str | None, version: int) -> Layer:
    kind, config = str(entry["class_name"]), entry["config"]
    if isinstance(config, list):  # a Sequential, before Keras 2.2.3
        config = {"layers": config}
    name = str(entry.get("name") or config.get("name") or kind)
    # A `.h5` file names no modules. In the others, a user's class has none or one of its own.
    module = entry.get("module", "keras") or ""
    custom = module.partition(".")[0] not in _OWN_MODULES and kind != "Functional"
    options = {key: value for key, value in config.items() if key not in _NOT_OPTIONS}
    # With no module to tell by, an operation is what has neither of a layer's settings.
    plain = kind in _TYPED_OPERATIONS or not {"trainable", "dtype"} & config.keys()
    bare = version == 3 and "module" not in entry and plain
    if (".ops." in module and not custom) or (bare and entry.get("inbound_nodes")):
        kind = f"op:{kind.lower()}"
    elif kind in ("TFOpLambda", "SlicingOpLambda"):
        space, _, function = (whole := options.pop("function")).rpartition(".")
        plain = space.removeprefix("compat.v1").lstrip(".") in _TENSORFLOW_SPACES
        kind = "op:" + (function.replace("_", "") if plain else whole)
        if whole == "compat.v1.where":
            options["by_rows"] = True
    path = name if within is None else within + name
    layer = Layer(kind, name, path, options, custom)
    if custom:
        return layer
    inside = "" if within is None else f"{path}/"
    for key in _PARTS:
        listed = config.get(key) or []
        for part in listed if isinstance(listed, list) else [listed]:
            layer.parts.append(_layer(part, inside, version))
    layer.calls = [_arguments(node) for node in entry.get("inbound_nodes", ())]
    if kind in GRAPHS:
        layer.inputs, layer.outputs = (_sources(config[f"{s}_layers"]) for s in ("input", "output"))
        _count_calls_from_zero(layer, version)
    elif kind == "Sequential":
        built = (entry.get("build_config") or {}).get("input_shape")
        options.setdefault("build_input_shape", built)
    elif kind == "Bidirectional":
        _directions(layer, config, version)
    return layer


def _directions(both: Layer, config: dict[str, Any], version: int) -> None:
    """Keras 2 leaves out a backward layer that is the forward one reversed, and renames both."""
    if len(both.parts) == 1:
        both.parts.append(backward := _layer(config["layer"], f"{both.path}/", version))
        backward.options["go_backwards"] = not backward.options.get("go_backwards")
    for part, side in zip(both.parts, ("forward_", "backward_"), strict=True):
        part.name = side + part.name.removeprefix(side)
        old, new = part.path, f"{both.path}/{part.name}"
        for inner in part.walk():
            inner.path = new + inner.path.removeprefix(old)


def _is_source(item: Any) -> bool:
    shaped = isinstance(item, list) and len(item) in (3, 4)
    return shaped and isinstance(item[0], str) and isinstance(item[1], int)


def _sources(tree: Any, kwargs: dict[str, Any] | None = None) -> Any:
    """Reads `[layer, call, output]`. Keras 2 appends the call's keywords to each of those."""
    if _is_source(tree):
        if kwargs is not None and len(tree) == 4:
            kwargs.update(_sources(tree[3]))
        return tree[2] if tree[0] == "_CONSTANT_VALUE" else Source(*tree[:3])
    if isinstance(tree, dict):
        return {key: _sources(item, kwargs) for key, item in tree.items()}
    return [_sources(item, kwargs) for item in tree] if isinstance(tree, list) else tree


def _arguments(node: Any) -> Arguments:
    if isinstance(node, dict) and node.keys() == {"args", "kwargs"}:
        return Arguments(list(node["args"]), dict(node["kwargs"]))
    kwargs: dict[str, Any] = {}
    first = _sources(node, kwargs)
    alone = isinstance(first, list) and len(first) == 1 and not _is_source(node)
    return Arguments([first[0] if alone else first], kwargs)


def _count_calls_from_zero(graph: Layer, version: int) -> None:
    """Keras counts the making of an inner model as its first call, in some of the references."""
    first = {part.name: 1 for part in graph.parts if part.kind in GRAPHS}
    if version == 2:
        used = sources([graph.outputs, [part.calls for part in graph.parts]])
        models = (part.name for part in graph.parts if part.kind in MODELS)
        first = {m: min((s.call for s in used if s.layer == m), default=0) for m in models}

    def shifted(leaf: Any) -> Any:
        if not isinstance(leaf, Source):
            return leaf
        return Source(leaf.layer, leaf.call - first.get(leaf.layer, 0), leaf.output)

    graph.outputs = mapped(shifted, graph.outputs)
    for part in graph.parts if version == 2 else ():
        part.calls = [Arguments(*mapped(shifted, call)) for call in part.calls]
