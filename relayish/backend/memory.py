"""Decides, from liveness, where each temporary lives and when each reference ends.

A tensor of fixed size that never escapes gets a planned place in the workspace, shared with those
that are dead by then. Every other block is released right after its last use, or handed on if
that use stores it. Lines whose results nothing reads are dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable

from relayish.backend import control as c
from relayish.backend import words as w
from relayish.backend.kernels import heap, shadow
from relayish.backend.words import WS, names_in
from relayish.ir.nodes import Jump

_LARGEST_PLANNED = 16 << 20
Live = dict[Jump, set[str]]


def manage(procedure: c.Procedure, cycle: Collection[str], reserve: Callable[[int], int]) -> int:
    """`reserve` gives the workspace offset of so many new bytes.

    Gives the bytes of the tensors of fixed size that are left to the heap.
    """
    survey = _Liveness(procedure, cycle, set())
    survey.block(procedure.body, {}, edit=False)
    planned = {name: line for name, line in survey.fixed.items() if name not in survey.escaping}
    places: dict[str, tuple[int, int]] = {}
    for name, line in reversed(planned.items()):
        size, start = -(-(line.size or 1) // heap.HEADER) * heap.HEADER + shadow.GAP, 0
        for low, high in sorted(places[other] for other in survey.beside[name] if other in places):
            start = start if low >= start + size else max(start, high)
        places[name] = (start, start + size)
    base = reserve(max((end for _, end in places.values()), default=0))
    for name, line in planned.items():
        line.word, line.pure = w.add(WS, base + places[name][0] - heap.HEADER), True
        if shadow.GAP:
            line.word = w.apply("planned", line.word, line.size or 0)
    _Liveness(procedure, cycle, set(planned)).block(procedure.body, {}, edit=True)
    lines = (line for line in c.all_statements(procedure.body) if isinstance(line, c.Do))
    return sum(line.size or 0 for line in lines if line.result not in planned)


class _Liveness:
    def __init__(self, procedure: c.Procedure, cycle: Collection[str], planned: set[str]) -> None:
        self.lenders, self.owned, self.cycle = procedure.lenders, procedure.owned - planned, cycle
        self.fixed: dict[str, c.Do] = {}
        self.escaping: set[str] = set()
        self.beside: dict[str, set[str]] = {}

    def needed(self, names: Iterable[str]) -> set[str]:
        found = set()
        for name in names:
            found.add(name)
            while name in self.lenders:
                found.add(name := self.lenders[name])
        return found

    def releases(self, names: Iterable[str]) -> list[c.Statement]:
        return [
            c.Do(w.apply("release", WS, w.named(n)), frozenset((n,)))
            for n in sorted(self.owned.intersection(names))
        ]

    def hand_over(
        self, uses: Iterable[str], takes: tuple[str, ...], live: set[str]
    ) -> tuple[list[c.Statement], list[c.Statement]]:
        """What to do before and after a use. Its operands join `live`."""
        self.escaping.update(takes)
        used = self.needed([*uses, *takes])
        dying = (used - live) & self.owned
        before: list[c.Statement] = []
        for name in takes:
            if name in dying:
                dying.remove(name)
            else:
                before.append(c.Do(w.apply("retain", w.named(name)), frozenset((name,))))
        live |= used
        return before, self.releases(dying)

    def block(self, block: c.Block, at: Live, edit: bool) -> set[str]:
        """Gives what is live at the start. `at` has what is live where each exit leads."""
        exit_ = block.exit
        live = set(at.get(exit_.jump, ()))
        before, after = self.hand_over(names_in(*exit_.words), exit_.takes, live)
        backwards = [*before, *after][::-1]
        for statement in reversed(block.statements):
            before, after = [], []
            if isinstance(statement, c.Do):
                name = statement.result
                if statement.pure and name not in live:
                    continue
                unread = self.releases([name] if name and name not in live else [])
                live.discard(name or "")
                if name and statement.size is not None and statement.size <= _LARGEST_PLANNED:
                    self.fixed[name], self.beside[name] = statement, live & self.owned
                before, after = self.hand_over(statement.uses, statement.takes, live)
                after += unread
            elif isinstance(statement, c.Invoke):
                if statement.function in self.cycle:
                    statement.saved = tuple(sorted(live - c.GIVEN))
                    self.escaping |= live
            else:
                after = self.releases(set(statement.results) - live)
                onward = live - set(statement.results)
                if isinstance(statement, c.Switch):
                    live = self.switch(statement, {**at, Jump.YIELD: onward}, edit)
                else:
                    live = self.loop(statement, {**at, Jump.BREAK: onward}, edit)
                    first = statement.first
                    before, spent = self.hand_over(names_in(*first.words), first.takes, live)
                    before += spent
            backwards += [*before, statement, *after][::-1]
        if edit:
            block.statements = backwards[::-1]
        return live

    def switch(self, switch: c.Switch, at: Live, edit: bool) -> set[str]:
        starts = [self.block(arm, at, edit) for arm in switch.arms]
        live = self.needed(names_in(*switch.conditions)).union(*starts)
        for arm, start in zip(switch.arms, starts, strict=True):
            if edit and arm.exit.jump is not Jump.RAISE:
                arm.statements[:0] = self.releases(live - start)
        return live

    def loop(self, loop: c.Repeat, at: Live, edit: bool) -> set[str]:
        """Whatever the body reads from outside stays live through every pass."""
        used: set[str] = set()
        defined = set(loop.params)
        for block in c.all_blocks(loop.body):
            used.update(names_in(*block.exit.words), block.exit.takes)
            for statement in block.statements:
                if isinstance(statement, c.Do):
                    used.update(statement.uses, statement.takes)
                    defined.add(statement.result or "")
                elif isinstance(statement, c.Switch):
                    used |= names_in(*statement.conditions)
                    defined.update(statement.results)
                elif isinstance(statement, c.Repeat):
                    used.update(names_in(*statement.first.words), statement.first.takes)
                    defined.update(statement.params, statement.results)
        live = (self.needed(used) - defined) | at[Jump.BREAK]
        start = self.block(loop.body, {**at, Jump.CONTINUE: live}, edit)
        if edit:
            loop.body.statements[:0] = self.releases((live | set(loop.params)) - start)
        return live
