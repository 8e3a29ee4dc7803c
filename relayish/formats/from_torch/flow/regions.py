"""Traces a Python loop or branch as one of the model's, or says why it cannot."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

from relayish import ops
from relayish.diagnostics import Error
from relayish.formats.from_torch import control, places
from relayish.formats.from_torch.aliases import Lost, Refused, Slot
from relayish.formats.from_torch.flow import steps
from relayish.formats.from_torch.flow.joins import Again, Join
from relayish.formats.from_torch.flow.lists import Growing
from relayish.formats.from_torch.flow.plans import Plan, Plans, Retrace, Site
from relayish.formats.from_torch.flow.snapshots import MISSING, Place, Snapshot
from relayish.formats.from_torch.scalars import Scalar
from relayish.formats.importing import Traced
from relayish.ir import nodes as ir

if TYPE_CHECKING:
    from relayish.formats.from_torch.tracer import Tracer

T = TypeVar("T")
Jump = enum.Enum("Jump", "BREAK CONTINUE")
Side = Callable[[], Any]
"""It gives None, a `Jump` or a `Returned`."""


class Returned(NamedTuple):
    value: Any


@dataclass
class _Frame:
    """`leave` writes the exit for a jump out of a loop. A loop that Python runs has none."""

    site: Site
    plan: Plan | None = None
    """None for a branch."""
    of_data: bool = True
    leave: Callable[[Jump], ir.Exit] | None = None


class _Leaves(BaseException):
    def __init__(self, side: Side) -> None:
        self.side = side


class Flow:
    def __init__(self, tracer: Tracer, plans: Plans) -> None:
        self.tracer, self.b, self.plans = tracer, tracer.b, plans
        self._frames: list[_Frame] = []
        self._snapshots: list[Snapshot] = []

    # Values

    @contextlib.contextmanager
    def untraced(self) -> Iterator[None]:
        with torch._C.DisableTorchFunction(), self.tracer.watch.expecting():
            yield

    def example(self, leaf: Any) -> Any:
        return leaf.example if isinstance(leaf, Scalar) else leaf

    def value(self, leaf: Any) -> Traced:
        with self.untraced():
            return leaf.value if isinstance(leaf, Growing) else control.value_of(self.tracer, leaf)

    def standing_for(self, value: Traced, example: Any) -> Any:
        if isinstance(example, Growing):
            return Growing(self, example.site, example.examples, value)
        with self.untraced():
            return control.standing_for(self.tracer, value, example)

    def writing(self, owner: Slot) -> None:
        for snapshot in self._snapshots:
            snapshot.writing(owner)

    @property
    def keeps_tests_of_sizes(self) -> bool:
        return self.plans.sizes_vary or any(frame.leave for frame in self._frames)

    # Giving up

    def give_up(self, reason: str) -> Retrace:
        """Blames a branch on sizes, which a check can replace; else a loop; else the branch."""
        last = self._frames[-1]
        loops = [x for x in self._frames if x.plan is not None and x.plan <= Plan.PEELED]
        frame = loops[-1] if loops and last.of_data else last
        plan = Plan.IN_PYTHON if frame.plan is None else Plan(min(frame.plan + 1, Plan.IN_PYTHON))
        return self.plans.lower(frame.site, plan, reason)

    def misuse(self, site: Site, reason: str) -> Retrace:
        is_kept = self.plans.kept.get(site) and self.plans.levels.get(site, 0) < Plan.WRITTEN_OUT
        return self.plans.lower(site, Plan.WRITTEN_OUT if is_kept else Plan.IN_PYTHON, reason)

    def _check(self) -> None:
        for problem in self.tracer.problems.values():
            raise self.give_up(f"at line {problem.labels[0].span.line}, {problem.message}")

    @contextlib.contextmanager
    def _inside(self, frame: _Frame) -> Iterator[None]:
        self._frames.append(frame)
        try:
            yield
        finally:
            self._frames.pop()

    def _settled(
        self,
        frame: _Frame,
        functions: Sequence[Any],
        live: Collection[str],
        trace: Callable[[Join], T],
    ) -> T:
        """Trace until every place that changes is known."""
        self.plans.kept[frame.site] = frame.plan is not None
        found: list[Place] = []
        with self._inside(frame):
            while True:
                self._snapshots.append(snapshot := Snapshot(self, functions, live))
                undo, join = self.b.checkpoint(), None
                try:
                    with self.b.at(frame.site.span):
                        try:
                            made = trace(join := Join(self, snapshot, found))
                        except Exception as cause:
                            self._check()
                            raise self.give_up(_reason(cause)) from None
                    self._check()
                    return made
                except Again as again:
                    if again.join is not join:
                        raise
                    snapshot.restore()
                    undo()
                    if (items := again.grown) is not None:
                        if items[:1] == [MISSING]:
                            raise self.give_up("a list that grows is held in a tuple") from None
                        snapshot.substitute(items, Growing.of(self, frame.site, items))
                        found.clear()
                finally:
                    self._snapshots.pop()

    # Branches

    def branch(self, site: Site, test: Scalar, sides: Sequence[Side], live: Collection[str]) -> Any:
        frame, taken = _Frame(site, of_data=test.of_data), sides[not test.example]
        test.used = True

        def trace(join: Join) -> Any:
            examples, given_by, endings = {}, {}, set()

            def side(function: Side) -> list[Traced]:
                join.snapshot.restore()
                if isinstance(how := function(), Jump):
                    raise _Leaves(function)
                self._check()
                endings.add(how is None)
                if len(endings) > 1:
                    raise self.give_up("only one side returns")
                values, examples[function] = join.arrive(*how or ())
                given_by[function] = values
                return values

            undo = self.b.checkpoint()
            try:
                values = self.b.branch(test.value, *(functools.partial(side, x) for x in sides))
            except _Leaves as leaves:
                undo()
                return self._leave(join, test, leaves.side, sides)
            join.snapshot.restore()
            values = list(map(_unless_same, values, *given_by.values()))
            given = join.bind(values, examples[taken])
            return lambda: Returned(*given) if given else None

        return self._settled(frame, sides, live, trace)()

    def _leave(self, join: Join, test: Scalar, side: Side, sides: Sequence[Side]) -> Side:
        """Emit the side that jumps out of a loop, and give the other, which just goes on."""
        loop = next(frame for frame in reversed(self._frames) if frame.plan is not None)
        if (leave := loop.leave) is None:
            if loop.site in self.plans.leaving:
                raise self.plans.lower(
                    self._frames[-1].site, Plan.IN_PYTHON, "its loop is not kept"
                )
            self.plans.leaving.add(loop.site)
            raise self.plans.lower(loop.site, Plan.KEPT, "")
        join.snapshot.restore()
        stays = test.value if side is sides[1] else ops.logical_not(test.value)
        self.b.leave_unless(stays, lambda: leave(side()))
        join.snapshot.restore()
        return sides[side is sides[0]]

    # Loops

    def loop(
        self, site: Site, items: Any, step: Callable[[Any], Any], live: Collection[str]
    ) -> None:
        given, leaves = steps.of(items), site in self.plans.leaving
        is_wanted = given is not None and (leaves or given.is_open)
        plan = max(
            self.plans.levels.get(site, Plan.KEPT), Plan.KEPT if is_wanted else Plan.WRITTEN_OUT
        )
        if plan == Plan.WRITTEN_OUT and (not leaves or given is steps.FOREVER):
            plan = Plan.IN_PYTHON
        frame = _Frame(site, plan)
        if self.plans.levels.get(site, Plan.KEPT) >= Plan.WRITTEN_OUT:
            self.plans.unrolled[site.span] = self.plans.reasons[site]
        if plan == Plan.IN_PYTHON:
            with self._inside(frame):
                return in_python(items, step)
        if plan == Plan.WRITTEN_OUT:
            items, given = list(items), None
        return self._settled(
            frame, [step], live, lambda join: self._loop(frame, join, items, given, step)
        )

    def _loop(
        self,
        frame: _Frame,
        join: Join,
        items: Any,
        given: steps.Steps | None,
        step: Callable[[Any], Any],
    ) -> None:
        if given is None:
            values, _ = self._once(frame, join, lambda: in_python(items, step), flagged=False)
        else:
            counts, going = [counter.start for counter in given.counters], True
            if frame.plan == Plan.PEELED:
                message = "this loop needs at least one step, since the first is unlike the others"
                self.b.check(self._test(given, counts), message)
                values, examples = self._once(frame, join, lambda: step(given.item(*counts)), True)
                (going,) = join.bind(values, examples)
                counts = [
                    n + counter.step for n, counter in zip(counts, given.counters, strict=True)
                ]
            values = self._steps(frame, join, given, step, counts, going)
        join.snapshot.restore()
        passive, self.tracer.passive = self.tracer.passive, True
        try:
            in_python(items, step)
        finally:
            self.tracer.passive = passive
        for name, (place, value) in join.snapshot.variables.items():
            # What was not carried would be a constant of the example's.
            if name not in join.snapshot.live and place.get(self) is not value:
                place.set(self, MISSING)
        join.bind(values, join.examples())

    def _test(self, given: steps.Steps, counts: Sequence[Any]) -> Any:
        pairs = zip(given.counters, counts, strict=True)
        tests = [self.value(counter.has(n)) for counter, n in pairs if counter.stop is not None]
        return functools.reduce(ops.logical_and, tests or [self.value(True)])

    def _once(
        self, frame: _Frame, join: Join, run: Side, flagged: bool
    ) -> tuple[list[Traced], list[Any]]:
        """Code that may jump to its own end. If `flagged`, it also gives whether to go on."""
        examples: list[Any] = []

        def leave(how: Jump | None) -> ir.Exit:
            if how is Jump.CONTINUE and not flagged:
                raise self.give_up("it has a `continue` that an element decides")
            self._check()
            values, examples[:] = join.arrive(*[how is not Jump.BREAK] * flagged)
            return self.b.jump(ir.Jump.BREAK, values)

        frame.leave = leave
        return self.b.region([], lambda: leave(run())), examples

    def _steps(
        self, frame: _Frame, join: Join, given: steps.Steps, step: Callable[[Any], Any],
        counts: Sequence[Any], going: Any,
    ) -> list[Traced]:  # fmt: skip
        join.first = None
        first, examples = join.arrive()
        start = Snapshot(self, [step], join.snapshot.live)
        # The example may have no second step.
        pairs = zip(given.counters, counts, strict=True)
        has_step = all(
            c.stop is None or steps.Counter(*map(self.example, c)).has(self.example(n))
            for c, n in pairs
        )
        at = [
            self.example(n if has_step else c.start)
            for c, n in zip(given.counters, counts, strict=True)
        ]

        def trace(*params: Traced) -> ir.Exit:
            start.restore()
            join.bind(params[len(at) :], examples)
            now = list(map(self.standing_for, params, at))

            def leave(how: Jump | None) -> ir.Exit:
                self._check()
                values, _ = join.arrive()
                if how is Jump.BREAK:
                    return self.b.jump(ir.Jump.BREAK, values)
                onward = (n + c.step for n, c in zip(params, given.counters, strict=False))
                return self.b.jump(ir.Jump.CONTINUE, [*onward, *values])

            frame.leave = leave
            for test in (self.value(going), self._test(given, now)):
                self.b.leave_unless(test, lambda: leave(Jump.BREAK))
            return leave(step(given.item(*now)))

        return self.b.region([*map(self.value, counts), *first], trace)


def in_python(items: Any, step: Callable[[Any], Any]) -> None:
    for item in items:
        if step(item) is Jump.BREAK:
            break


def _unless_same(merged: Traced, *sides: Traced) -> Traced:
    numbers = {x.atom.value.tobytes() if isinstance(x.atom, ir.Const) else x for x in sides}
    return sides[0] if len(numbers) == 1 and isinstance(sides[0].atom, ir.Const) else merged


def _reason(cause: Exception) -> str:
    if isinstance(cause, Error):
        return cause.diagnostics[0].message
    if isinstance(cause, Refused | Lost):
        return getattr(cause, "message", "it uses what is not supported")
    line = places.failure_span(cause.__traceback__).line
    return f"line {line} fails on the example: {type(cause).__name__}: {cause}"
