"""Runs a call on the interpreter and as native code, and finds where the two first differ.

To narrow a difference to a line, a function is cut short so that it returns every variable in
scope, and that probe is compiled. The first variable that differs names the line; if it is the
result of a call, a loop or a branch, the search goes on inside.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import relayish as ry
from relayish.diagnostics import Diagnostic, Error, Label, render
from relayish.display.values import leaves, summary
from relayish.driver.interpreted import run_on
from relayish.interp.debugger import title_of
from relayish.interp.machine import Machine, Observer
from relayish.ir import dtypes as dt
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.data import Data
from relayish.ir.lists import List
from relayish.loading import views
from relayish.loading.models import Subject

TOLERANCES: dict[str, float] = {dt.FLOAT32: 1e-4, dt.FLOAT64: 1e-9}
"""Relative to the larger of the element and 1."""
_MOST_PROBES, _MOST_LEVELS = 8, 64


def compare(subject: Subject) -> None:
    model, inputs, program = views.debuggable(subject)
    trace, outcomes = _Trace(), list[Any]()
    for run in (
        lambda: run_on(Machine(program, trace), model, inputs),
        lambda: views.compiled(subject)(*subject.args, **subject.keywords),
    ):
        try:
            outcomes.append(run())
        except Error as failure:
            outcomes.append(failure)
    if any(isinstance(outcome, Error) for outcome in outcomes):
        for name, outcome in zip(("the interpreter", "native code"), outcomes, strict=True):
            failed = isinstance(outcome, Error)
            print(f"{name} fails:" if failed else f"{name} gives {summary(outcome)}")
            if failed:
                render.show(outcome.diagnostics, sys.stdout)
        return
    found = first_difference(outcomes[0], outcomes[1], "result")
    if found is None:
        largest = _largest(*outcomes)
        print(f"the interpreter and native code agree; the largest difference is {largest:.3g}")
        return
    pairs = zip(model.names, trace.args, strict=True)
    weights = {id(value) for name, value in pairs if name in model.weights}
    labels, notes = _Search(program, weights).narrow(trace)
    message = f"native code and the interpreter first differ at {found}"
    render.show([Diagnostic("wrong-result", message, labels, notes)], sys.stdout)


def first_difference(expected: Any, got: Any, name: str) -> str | None:
    """The first part that differs beyond rounding, and its two values. A list's rows are steps."""
    for a, b in itertools.zip_longest(leaves(expected, name), leaves(got, name)):
        if a is None or b is None or a[0] != b[0]:
            return f"{(a or b)[0]}: the two results have different structures"
        path, left, right = a[0], a[1], b[1]
        if isinstance(left, List):
            if len(left) != len(right):
                count = min(len(left), len(right))
                early = first_difference(left[:count], right[:count], path)
                return early or f"{path}: {len(left)} items interpreted, {len(right)} native"
            if not left:
                continue
        elif isinstance(left, Data):
            if type(left).__name__ != type(right).__name__:
                return f"{path}: {type(left).__name__} interpreted, {type(right).__name__} native"
            continue
        x, y = np.asarray(left), np.asarray(right)
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            return f"{path}: {summary(x)} interpreted, {summary(y)} native"
        wrong = x != y
        if tolerance := TOLERANCES.get(x.dtype.name):
            with np.errstate(all="ignore"):
                near = np.isfinite(x) & (abs(x - y) <= tolerance * np.maximum(abs(x), 1))
            wrong = wrong & ~near & ~(np.isnan(x) & np.isnan(y))
        if wrong.any():
            index = [int(i) for i in np.unravel_index(wrong.argmax(), wrong.shape)]
            step = f" (step {index[0]})" if isinstance(left, List) else ""
            values = f"{x[tuple(index)]!s} interpreted, {y[tuple(index)]!s} native"
            return f"{path}{index or ''}{step}: {values}"
    return None


def _largest(expected: Any, got: Any) -> float:
    largest = 0.0
    for (_, a), (_, b) in zip(leaves(expected), leaves(got), strict=True):
        if not isinstance(a, Data) or (isinstance(a, List) and a):
            with np.errstate(all="ignore"):
                gaps = abs(np.asarray(a, float) - np.asarray(b, float))
            largest = max(largest, np.max(gaps, initial=0, where=np.isfinite(gaps)))
    return largest


@dataclass
class _Arrival:
    """The first time that control reached the end of `block`: what had been bound, in order."""

    block: ir.Block
    bound: list[tuple[ir.Let, ir.Var]]
    env: dict[ir.Atom, Any]


class _Trace(Observer):
    """Records the outermost call only."""

    def __init__(self) -> None:
        self.args: list[Any] = []
        self.arrivals: dict[ir.Block, _Arrival] = {}

    def before(self, machine: Machine, step: ir.Let | ir.Exit) -> None:
        frame = machine.frames[-1]
        if (
            len(machine.frames) == 1
            and isinstance(step, ir.Exit)
            and frame.block not in self.arrivals
        ):
            self.args = [frame.env[param] for param in frame.function.params]
            path = [*frame.blocks, (frame.block, frame.position)]
            lets = [let for block, position in path for let in block.lets[:position]]
            bound = [(let, var) for let in lets for var in let.targets if _can_leave(var)]
            self.arrivals[frame.block] = _Arrival(frame.block, bound, dict(frame.env))

    def end_of(self, let: ir.Let | None) -> _Arrival | None:
        """Where the function returned, a branch yielded, or a loop ended its first round."""
        ends = (
            (ir.Jump.RETURN,) if let is None else (ir.Jump.YIELD, ir.Jump.CONTINUE, ir.Jump.BREAK)
        )
        blocks = walk.blocks_of(let.expr) if let else []
        exits = {e for block in blocks for e in walk.exits(block, *ends)}
        arrivals = self.arrivals.values()
        return next(
            (
                a
                for a in arrivals
                if a.block.exit in exits or (let is None and a.block.exit.jump in ends)
            ),
            None,
        )


def _can_leave(var: ir.Var) -> bool:
    return not any(isinstance(part, ty.FuncType) for part in ty.parts(ir.type_of(var)))


class _Search:
    def __init__(self, program: ir.Program, weights: set[int]) -> None:
        self.program, self.weights = program, weights
        self.probes: dict[object, Any] = {}

    def narrow(self, trace: _Trace) -> tuple[list[Label], list[str]]:
        function, within = self.program.main, None
        labels = [Label(function.span)]
        chain: list[str] = []
        notes = ["no single line differs once the values between lines are kept"]
        for _ in range(_MOST_LEVELS):
            arrival = trace.end_of(within)
            found = arrival and next(self._differences(function, trace.args, arrival), None)
            if not arrival or not found:
                break
            let, difference = found
            labels, title = [Label(let.span, difference)], title_of(function)
            step = f", step {chain.count(title)} of its recursion" if title in chain else ""
            notes = [f"the first line that differs is in {title}{step}"]
            if walk.blocks_of(let.expr):
                within = let
            elif isinstance(let.expr, ir.Call | ir.Apply):
                chain.append(title)
                args: list[Any] = [
                    arrival.env[a] if isinstance(a, ir.Var) else a.value for a in let.expr.args
                ]
                if isinstance(let.expr, ir.Call):
                    function = self.program.functions[let.expr.function]
                else:
                    function, args = args[0].function, [*args[0].given, *args[1:]]
                trace, within = _Trace(), None
                Machine(ir.Program(self.program.functions, function.name), trace).run(args)
            else:
                break
        return labels, notes

    def _differences(
        self, function: ir.Function, args: Sequence[Any], arrival: _Arrival
    ) -> Iterator[tuple[ir.Let, str]]:
        named = {f"p{i}": arg for i, arg in enumerate(args)}
        fixed = {name: arg for name, arg in named.items() if id(arg) in self.weights}
        key = (arrival.block, *((name, id(arg)) for name, arg in fixed.items()))
        if not arrival.bound or (key not in self.probes and len(self.probes) >= _MOST_PROBES):
            return
        try:
            if key not in self.probes:
                self.probes[key] = ry.compile(ry.Module(self._probe(function, arrival)), fixed)
            results = self.probes[key](*(arg for name, arg in named.items() if name not in fixed))
        except Error:
            # Some values, such as functions, cannot pass from Python into a model.
            return
        for (let, var), got in zip(arrival.bound, results, strict=True):
            if difference := first_difference(arrival.env[var], got, var.name or "this"):
                yield let, difference

    def _probe(self, function: ir.Function, arrival: _Arrival) -> ir.Program:
        variables = tuple(var for _, var in arrival.bound)
        result = ir.Var("", ty.TupleType(tuple(map(ir.type_of, variables))), function.span)

        def cut(block: ir.Block) -> ir.Block:
            lets, exit_ = tuple(walk.map_blocks(let, cut) for let in block.lets), block.exit
            if block is arrival.block:
                pack = ir.Let((result,), ir.Pack(variables), exit_.span)
                return ir.Block((*lets, pack), ir.Exit(ir.Jump.RETURN, (result,), exit_.span))
            if exit_.jump is ir.Jump.RETURN:
                exit_ = ir.Exit(ir.Jump.RAISE, (), exit_.span, "native code took another path")
            return ir.Block(lets, exit_)

        params = tuple(replace(p, name=f"p{i}") for i, p in enumerate(function.params))
        body = walk.Renamer(dict(zip(function.params, params, strict=True))).block(
            cut(function.body)
        )
        name = walk.unique("probe", self.program.functions)
        probe = ir.Function(name, params, body, result.type, span=function.span)
        return walk.reachable(ir.Program({**self.program.functions, name: probe}, name))
