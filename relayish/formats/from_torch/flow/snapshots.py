"""Finds what a body changes, by comparing all that it can reach with how that was before."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from types import CellType
from typing import TYPE_CHECKING, Any, NamedTuple

from relayish.formats.from_torch import state
from relayish.formats.from_torch.aliases import Slot
from relayish.formats.from_torch.flow.lists import Growing

if TYPE_CHECKING:
    from relayish.formats.from_torch.flow.regions import Flow

MISSING, WHOLE = object(), object()


class Place(NamedTuple):
    """A variable, an item of a container, a `WHOLE` list, or the memory of a tensor."""

    holder: Any
    key: Any = WHOLE
    name: str = "a value"

    @property
    def identity(self) -> tuple[int, Any]:
        return id(self.holder), self.key

    def get(self, flow: Flow) -> Any:
        holder = self.holder
        if isinstance(holder, CellType):
            with contextlib.suppress(ValueError):
                return holder.cell_contents
            return MISSING
        if isinstance(holder, Slot):
            with flow.untraced():
                return flow.standing_for(flow.tracer.aliases.read(holder), holder.contents())
        if self.key is WHOLE:
            return holder.copy()
        return holder.get(self.key, MISSING) if isinstance(holder, dict) else holder[self.key]

    def set(self, flow: Flow, value: Any) -> None:
        holder = self.holder
        if isinstance(holder, CellType):
            holder.cell_contents = value
            if value is MISSING:
                del holder.cell_contents
        elif isinstance(holder, Slot):
            flow.writing(holder)
            with flow.untraced():
                holder.contents().copy_(value)
            holder.value, holder.writes = flow.value(value), holder.writes + 1
        elif isinstance(holder, Growing):
            holder.become(value)
        else:
            holder[slice(None) if self.key is WHOLE else self.key] = value


class Snapshot:
    """Of the variables that some functions mention. Only the `live` ones can hold state."""

    def __init__(self, flow: Flow, functions: Sequence[Any], live: Collection[str]) -> None:
        self.flow, self.live, self.born = flow, live, flow.tracer.aliases.count
        pairs = (zip(f.__code__.co_freevars, f.__closure__ or (), strict=True) for f in functions)
        cells = {name: Place(cell, name=f"`{name}`") for pair in pairs for name, cell in pair}
        self.variables = {name: (place, place.get(flow)) for name, place in cells.items()}
        self.containers = state.saved(
            [value for _, value in self.variables.values()], closures=True
        )
        self.lists = {id(x): x.value for x, _ in self.containers if isinstance(x, Growing)}
        self.memory: dict[Slot, tuple[Any, Any]] = {}

    def writing(self, owner: Slot) -> None:
        if owner.number < self.born and owner not in self.memory:
            with self.flow.untraced():
                self.memory[owner] = owner.contents().clone(), owner.value

    def restore(self) -> None:
        for place, value in self.variables.values():
            place.set(self.flow, value)
        state.restore(self.containers)
        for items, _ in self.containers:
            if isinstance(items, Growing):
                items.value = self.lists[id(items)]
        for owner, (contents, value) in list(self.memory.items()):
            if owner.memory() is not None:
                with self.flow.untraced():
                    owner.contents().copy_(contents)
                owner.value, owner.writes = value, owner.writes + 1

    def changed(self) -> Iterator[Place]:
        for name, (place, value) in self.variables.items():
            if name in self.live and place.get(self.flow) is not value:
                yield place
        for holder, before in self.containers:
            now = state.contents(holder)
            if isinstance(holder, Growing):
                yield from [Place(holder, name="a list")] * (
                    holder.value is not self.lists[id(holder)]
                )
            elif list(map(id, now)) == list(map(id, before)):
                continue
            elif isinstance(holder, dict):
                old = dict(zip(before[: len(before) // 2], before[len(before) // 2 :], strict=True))
                keys = (
                    k for k in old | holder if old.get(k, MISSING) is not holder.get(k, MISSING)
                )
                yield from (Place(holder, key, f"`{key}`") for key in keys)
            elif isinstance(holder, list) and len(now) == len(before):
                pairs = enumerate(zip(now, before, strict=True))
                yield from (
                    Place(holder, i, "an item of a list") for i, (a, b) in pairs if a is not b
                )
            else:
                yield Place(holder, name=f"a {type(holder).__name__}")
        alive = (owner for owner in self.memory if owner.memory() is not None)
        yield from (Place(owner, name="a tensor that is written to") for owner in alive)

    def substitute(self, old: list[Any], new: Growing) -> None:
        """Any holder that is out of reach is left with a list that nothing can use."""
        holders = [place for place, value in self.variables.values() if value is old]
        for holder, _ in self.containers:
            if type(holder) is list or isinstance(holder, dict):
                pairs = holder.items() if isinstance(holder, dict) else enumerate(holder)
                holders += (Place(holder, key) for key, value in pairs if value is old)
        for place in holders:
            place.set(self.flow, new)
        old[:] = [MISSING]
