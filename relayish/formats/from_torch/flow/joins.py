"""Where paths meet: the places that any of them changes, as flat values of one structure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.utils import _pytree as pytree

from relayish.formats.from_torch.flow.lists import Growing
from relayish.formats.from_torch.flow.snapshots import MISSING, WHOLE, Place, Snapshot
from relayish.formats.importing import Traced

if TYPE_CHECKING:
    from relayish.formats.from_torch.flow.regions import Flow


class Again(BaseException):
    """A path has changed more than was known, or has lengthened a plain list."""

    def __init__(self, join: Join, grown: list[Any] | None = None) -> None:
        self.join, self.grown = join, grown


def _flat(value: Any) -> tuple[list[Any], Any]:
    return pytree.tree_flatten(value, lambda x: isinstance(x, Growing))


def _kind(leaf: Any) -> str | None:
    """None for what the model cannot hold."""
    if isinstance(leaf, torch.Tensor):
        return f"a {str(leaf.dtype).removeprefix('torch.')} tensor of rank {leaf.dim()}"
    kinds = {Growing: "a list", bool: "a bool", int: "an int", float: "a float"}
    return next((name for kind, name in kinds.items() if isinstance(leaf, kind)), None)


def _described(leaf: Any) -> str:
    return _kind(leaf) or ("not set" if leaf is MISSING else f"{leaf!r:.30}")


class Join:
    def __init__(self, flow: Flow, snapshot: Snapshot, places: list[Place]) -> None:
        self.flow, self.snapshot, self.places = flow, snapshot, places
        self.before = [place.get(flow) for place in places]
        self.first: list[Any] | None = None
        """What the first path to arrive held at each place, followed by anything that it gave."""

    def held(self, *given: Any) -> list[Any]:
        return [*(place.get(self.flow) for place in self.places), *given]

    def arrive(self, *given: Any) -> tuple[list[Traced], list[Any]]:
        """This path's values, and their examples."""
        known = {place.identity for place in self.places}
        if more := [x for x in self.snapshot.changed() if x.identity not in known]:
            self.places += more
            raise Again(self)
        held = self.held(*given)
        first = self.first = held if self.first is None else self.first
        for place, start, a, b in zip(self.places, self.before, first, held, strict=False):
            if type(start) is list and isinstance(a, list) and isinstance(b, list):
                if type(a) is not type(b) or list.__len__(a) != list.__len__(b):
                    is_whole = place.key is WHOLE and type(place.holder) is list
                    raise Again(self, place.holder if is_whole else start)
        names = [*(place.name for place in self.places), *["the result"] * len(given)]
        leaves = [x for one in zip(names, first, held, strict=True) for x in self._alike(*one)]
        return list(map(self.flow.value, leaves)), leaves

    def _alike(self, name: str, first: Any, value: Any) -> list[Any]:
        (expected, layout), (leaves, own) = _flat(first), _flat(value)
        if layout != own:
            raise self.flow.give_up(f"{name} changes its structure")
        for a, b in zip(expected, leaves, strict=True):
            if _kind(a) != _kind(b) or (
                _kind(a) is None and a is not b and (type(a) is not str or a != b)
            ):
                raise self.flow.give_up(f"{name} is {_described(a)} and then {_described(b)}")
        return [leaf for leaf in leaves if _kind(leaf)]

    def examples(self) -> list[Any]:
        return [leaf for value in self.held() for leaf in _flat(value)[0] if _kind(leaf)]

    def bind(self, values: Sequence[Traced], examples: Sequence[Any]) -> list[Any]:
        """Put stand-ins for these in the places. Gives what the paths gave besides."""
        stand_ins = iter(list(map(self.flow.standing_for, values, examples)))
        made = []
        for leaves, layout in map(_flat, self.first or ()):
            new = [next(stand_ins) if _kind(leaf) else leaf for leaf in leaves]
            made.append(pytree.tree_unflatten(new, layout))
        for place, value in zip(self.places, made, strict=False):
            place.set(self.flow, value)
        return made[len(self.places) :]
