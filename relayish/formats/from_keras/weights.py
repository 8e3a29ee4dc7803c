"""Gives each layer its arrays. Neither container says outright which belongs to which."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from relayish.formats.from_keras.archive import Saved
from relayish.formats.from_keras.description import MODELS, Layer
from relayish.formats.from_keras.hdf5 import Contents
from relayish.formats.from_keras.rules import RULES

_NEVER_TRAINED = ("moving_mean", "moving_variance", "mean", "variance", "count")
Folder = dict[str, Any]
"""Names to arrays and further folders."""


def attach(model: Layer, saved: Saved) -> None:
    if saved.legacy:
        for layer in model.parts:
            _from_list(layer, saved.contents)
        return
    root: Folder = {}
    for path, array in saved.contents.arrays.items():
        *steps, last = path.split("/")
        folder = root
        for step in steps:
            folder = folder.setdefault(step, {})
        folder[last] = array
    _Tree().fill(model, root)


def _slots(layer: Layer) -> Sequence[str]:
    return RULES[layer.kind].slots(layer.options) if layer.kind in RULES else ()


def _give(layer: Layer, arrays: Sequence[Any]) -> None:
    slots = _slots(layer)
    if len(arrays) != len(slots):
        raise ValueError(f"`{layer.path}` needs {len(slots)} weights, but has {len(arrays)}")
    for slot, array in zip(slots, arrays, strict=True):
        if not isinstance(array, np.ndarray):
            reason = array if isinstance(array, str) else "is not an array"
            raise ValueError(f"the {slot} of `{layer.path}` {reason}")
        layer.weights[slot] = array


def _leaves(layer: Layer) -> list[Layer]:
    return [leaf for leaf in layer.walk() if _slots(leaf)]


def _key(layer: Layer) -> tuple[str, str]:
    """What the places of a layer that several models share have in common. Others may too."""
    return layer.kind, layer.name


class _Tree:
    """A `.keras` file has a folder for each attribute, and names a list's items by their class.

    A layer that several models share is stored once, where it is first met.
    """

    def __init__(self) -> None:
        self.met: dict[tuple[str, str], Layer] = {}

    def fill(self, layer: Layer, folder: Folder) -> None:
        if layer.kind in MODELS:
            # Keras 2.12 and 2.13 used the second name.
            names = ("layers", "_layer_checkpoint_dependencies")
            self._list(layer.parts, next((folder[n] for n in names if n in folder), {}))
        elif layer.kind == "StackedRNNCells":
            self._list(layer.parts, folder.get("cells", {}))
        elif layer.parts:
            inner = {"Bidirectional": "forward_layer backward_layer", "RNN": "cell"}
            for part, name in zip(layer.parts, inner.get(layer.kind, "layer").split(), strict=True):
                self.fill(part, folder.get(name, {}))
        elif not folder and _key(layer) in self.met:
            layer.weights = self.met[_key(layer)].weights
        else:
            _give(layer, self._own(layer, folder))
            self.met.setdefault(_key(layer), layer)

    def _list(self, layers: Sequence[Layer], folder: Folder) -> None:
        """Releases number the items differently, but all keep their order."""
        stored = defaultdict(list)
        for name in folder:
            stem, _, number = name.rpartition("_") if re.search(r"_\d+$", name) else (name, "", 0)
            stored[stem.replace("_", "")].append((int(number), name))
        queues = {kind: deque(sorted(names)) for kind, names in stored.items()}
        weighty = [layer for layer in layers if _leaves(layer)]
        waiting = Counter(layer.kind for layer in weighty)
        for layer in weighty:
            queue = queues.get(layer.kind.lower(), deque())
            met = all(_key(leaf) in self.met for leaf in _leaves(layer))
            shared = met and len(queue) < waiting[layer.kind]
            self.fill(layer, folder[queue.popleft()[1]] if queue and not shared else {})
            waiting[layer.kind] -= 1
        if spare := [name for queue in queues.values() for _, name in queue]:
            raise ValueError(f"it has weights for `{spare[0]}`, but no such layer")

    def _own(self, layer: Layer, folder: Folder) -> list[Any]:
        folders = [folder.get("cell", folder)]
        if layer.kind == "MultiHeadAttention":
            names = [f"{part}_dense" for part in ("query", "key", "value", "output")]
            folders = [folder.get(name) or folder.get(f"_{name}", {}) for name in names]
        listed = [folder.get("vars", {}) for folder in folders]
        return [variables[key] for variables in listed for key in sorted(variables, key=int)]


def _weight_names(attributes: dict[str, Any]) -> list[str]:
    """Keras cuts a long list into numbered attributes."""
    numbered = (f"weight_names{i}" for i in itertools.count())
    pieces = ["weight_names", *itertools.takewhile(attributes.__contains__, numbered)]
    return [name for key in pieces for name in attributes.get(key, ())]


def _from_list(layer: Layer, contents: Contents) -> None:
    """A `.h5` file has one list for each outermost layer: what is trained, and then the rest."""
    if not (leaves := _leaves(layer)):
        return
    group = f"model_weights/{layer.name}"
    names = _weight_names(contents.attributes.get(group, {}))
    firsts = {_key(leaf): leaf for leaf in reversed(leaves)}
    shares = sum(len(_slots(leaf)) for leaf in leaves) > len(names)
    distinct = [leaf for leaf in leaves if not shares or firsts[_key(leaf)] is leaf]
    owners = _by_name(distinct, names) or _by_position(distinct)
    if len(owners) != len(names):
        raise ValueError(f"`{layer.path}` needs {len(owners)} weights, but has {len(names)}")
    own = defaultdict(list)
    for name, owner in zip(names, owners, strict=True):
        own[owner].append(contents.arrays[f"{group}/{name}"])
    for leaf in leaves:
        if leaf in own:
            _give(leaf, own[leaf])
        else:
            leaf.weights = firsts[_key(leaf)].weights


def _by_name(leaves: Sequence[Layer], names: Sequence[str]) -> list[Layer]:
    """The owner of each weight, if their names leave no doubt."""
    named = {leaf.name: leaf for leaf in leaves}
    found = [[named[step] for step in name.split("/")[:-1] if step in named] for name in names]
    owners = [candidates[-1] for candidates in found if candidates]
    counted = Counter(owners) == {leaf: len(_slots(leaf)) for leaf in leaves}
    return owners if counted and len(owners) == len(names) else []


def _by_position(leaves: Sequence[Layer]) -> list[Layer]:
    held = [
        (slot in _NEVER_TRAINED or not leaf.options.get("trainable", True), leaf)
        for leaf in leaves
        for slot in _slots(leaf)
    ]
    return [leaf for _, leaf in sorted(held, key=lambda pair: pair[0])]
