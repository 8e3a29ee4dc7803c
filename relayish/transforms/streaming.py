"""`ry.stream`: a one-step model as a loop over a sequence. docs/streaming.md describes it.

The result is ordinary IR, a loop that walks a list and calls the step, so every pass applies.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from relayish.diagnostics import Error, caller_span, error, suggest
from relayish.driver.binding import Binding
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.lists import CONS, NIL, list_of
from relayish.ir.module import Module, program_in
from relayish.ir.state import KEY
from relayish.ops.record import is_int

Key = str | int
Path = tuple[int, ...]
"""The way to an output through nested tuples. The empty path is the whole result."""


def stream(
    m: Any,
    state: Mapping[Key, Key | Path] | None = None,
    *,
    over: Key | Sequence[Key] | None = None,
) -> Module:
    """A one-step model as a loop over a sequence of frames.

    `state` maps each carried input to the output that feeds it, by name or by position. The result
    has the inputs and outputs of `m`, in their order: frames come and go stacked on a new first
    axis, and a state goes in as it starts and comes out as it ends. `over` names the inputs that
    change from frame to frame, where their ranks and their order do not show it. A module that has
    an `initial_state` carries that, unless `state` says otherwise.
    """
    step = m if isinstance(m, Module) else Module(m)
    plan = _Plan(step, Binding(step).in_general().signature())
    if not isinstance(state, Mapping | None):
        hint = 'write state={"input": "output"}'
        raise error("bad-argument", "`state` maps each carried input to an output", hint=hint)
    if state is None and KEY in (attrs := program_in(step).main.attrs):
        state = {attrs[KEY][0]: -1}
    for key, output in (state or {}).items():
        if (position := plan.input(key)) in plan.carried:
            raise error("bad-argument", f"`state` lists `{step.inputs[position]}` twice")
        plan.carried[position] = plan.output(output)
    plan.choose_sequences(over)
    program = program_in(step)
    main = _LoopBuilder(plan).function(walk.unique("stream", program.functions))
    streamed = Module(ir.Program({**program.functions, main.name: main}, main.name))
    Binding(streamed)  # A state that its output cannot feed is reported here.
    return streamed


@dataclass
class _Plan:
    """The part that each input plays, by position. The rest are the same for every frame."""

    step: Module
    signature: ty.FuncType
    carried: dict[int, Path] = field(default_factory=dict)
    walked: list[int] = field(default_factory=list)
    by_rank: dict[int, int] = field(default_factory=dict)
    """Inputs that are sequences if they come with more axes than this."""

    def input(self, key: Any) -> int:
        names = self.step.inputs
        if isinstance(key, str) and key in names:
            return names.index(key)
        if is_int(key) and -len(names) <= key < len(names):
            return int(key) % len(names)
        raise self._unknown("input", key, names)

    def output(self, key: Any) -> Path:
        names = {name: path for path, name in _named_outputs(self.step, self.signature.result)}
        if isinstance(key, str) and key in names:
            return names[key]
        result = self.signature.result
        if key in (0, -1) and not isinstance(result, ty.TupleType):
            return ()
        path: list[int] = []
        for index in key if isinstance(key, tuple) else (key,):
            fields = result.fields if isinstance(result, ty.TupleType) else ()
            if not is_int(index) or not -len(fields) <= index < len(fields):
                raise self._unknown("output", key, list(names))
            path.append(index % len(fields))
            result = fields[index]
        return tuple(path)

    def _unknown(self, kind: str, key: Any, names: Sequence[str]) -> Error:
        listed = f"its {kind}s are {', '.join(f'`{name}`' for name in names)}" if names else None
        return error(
            "unknown-name",
            f"`{self.step.name}` has no {kind} {f'`{key}`' if isinstance(key, str) else repr(key)}",
            hint=suggest(str(key), names) or "give a name, or a position from 0",
            notes=[listed] if listed else [],
        )

    def choose_sequences(self, over: Any) -> None:
        types = self.signature.params
        free = [i for i in range(len(types)) if i not in self.carried]
        if over is not None:
            keys = over if isinstance(over, list | tuple) else [over]
            self.walked = list(dict.fromkeys(map(self.input, keys)))
            if both := [i for i in self.walked if i in self.carried]:
                message = f"`{self.step.inputs[both[0]]}` cannot be both a state and a sequence"
                raise error("bad-argument", message)
        elif free:
            self.walked = [next((i for i in free if _rank(types[i]) != 0), free[0])]
            first_state = min(self.carried, default=len(types))
            for i in free:
                rank = _rank(types[i])
                if i not in self.walked and (rank or (rank is None and i < first_state)):
                    self.by_rank[i] = rank or 0
        if not self.walked:
            hint = "one input must take the frames: leave it out of `state`"
            raise error("bad-argument", f"`{self.step.name}` has no input to loop over", hint=hint)


def _rank(type_: ty.Type) -> int | None:
    known = isinstance(type_, ty.TensorType) and isinstance(type_.extent, ty.Shape)
    return type_.rank if known else None  # type: ignore[attr-defined]


def _named_outputs(step: Module, result: ty.Type) -> Iterator[tuple[Path, str]]:
    """The names of returned variables, of a record's fields and from a file. The last one wins."""
    main = _unbound(program_in(step))
    packs = {
        let.targets[0]: let.expr.args
        for let in walk.all_lets(main.body)
        if isinstance(let.expr, ir.Pack)
    }
    declared = main.attrs.get("outputs", ())
    returns = () if declared else walk.exits(main.body, ir.Jump.RETURN)
    pending: list[tuple[Path, Any]] = [((), exit_.args[0]) for exit_ in returns]
    for path, atom in pending:
        if isinstance(atom, ir.Var) and atom.name:
            yield path, atom.name
        pending += (((*path, i), part) for i, part in enumerate(packs.get(atom, ())))
    if isinstance(result, ty.TupleType):
        yield from (((i,), name) for i, name in enumerate(result.names or declared))
    else:
        yield from (((), name) for name in declared)


def _unbound(program: ir.Program) -> ir.Function:
    """The entry, or the function that it only hands its work to, as after binding `params`."""
    function = program.main
    for _ in program.functions:
        lets, returned = function.body.lets, function.body.exit.args
        if function.attrs or not lets or any(walk.blocks_of(let.expr) for let in lets):
            break
        if not isinstance(call := lets[-1].expr, ir.Call) or lets[-1].targets != returned:
            break
        if lets[-1].targets[0].name:
            break
        function = program.functions[call.function]
    return function


class _LoopBuilder:
    """Writes the looping function, as the reader would for a `for` loop over `zip`."""

    def __init__(self, plan: _Plan) -> None:
        self.plan, self.span = plan, caller_span()
        self.lets: list[ir.Let] = []

    def var(self, name: str = "") -> ir.Var:
        return ir.Var(name, None, self.span)

    def let(self, expr: ir.Expr) -> ir.Var:
        self.lets.append(ir.Let((target := self.var(),), expr, self.span))
        return target

    def prim(self, op: str, *args: ir.Atom, **attrs: Any) -> ir.Var:
        return self.let(ir.Prim(args, op, attrs))

    def end(self, jump: ir.Jump, *args: ir.Atom, message: str = "") -> ir.Block:
        lets, self.lets = self.lets, []
        return ir.Block(tuple(lets), ir.Exit(jump, args, self.span, message))

    def function(self, name: str) -> ir.Function:
        plan, main = self.plan, program_in(self.plan.step).main
        params = [self._parameter(i, name) for i, name in enumerate(plan.step.inputs)]
        given: list[ir.Atom] = list(params)
        for i in plan.walked:
            given[i] = self.prim("unstack", params[i], axis=0, reverse=False)
        for i in plan.by_rank:
            given[i] = self.prim("join_frames", params[i], axis=0)
        self._check_lengths(given)

        outputs = list(self._per_frame(plan.signature.result, ()))
        finals = [self.var(plan.step.inputs[i]) for i in plan.carried]
        lists = [self.var() for _ in outputs]
        loop = self._loop(given, outputs)
        self.lets.append(ir.Let((*finals, *lists), loop, self.span))
        values: dict[Path, ir.Atom] = dict(zip(plan.carried.values(), finals, strict=True))
        values.update(zip(outputs, lists, strict=True))
        body = self.end(ir.Jump.RETURN, self._result(plan.signature.result, (), values))
        attrs = {key: value for key, value in main.attrs.items() if key in ("outputs", KEY)}
        return ir.Function(name, tuple(params), body, None, attrs, self.span, title="stream")

    def _parameter(self, position: int, name: str) -> ir.Var:
        param = replace(program_in(self.plan.step).main.params[position], name=name)
        if position in self.plan.walked and param.type is not None:
            return replace(param, type=list_of(param.type))
        return replace(param, type=None) if position in self.plan.by_rank else param

    def _check_lengths(self, given: list[ir.Atom]) -> None:
        plan, names = self.plan, self.plan.step.inputs
        lead, *others = *plan.walked, *plan.by_rank
        count = self.prim("len", given[lead]) if others else given[lead]
        for i in others:
            if i in plan.by_rank:
                own = self.prim("frame_count", given[i], count, rank=plan.by_rank[i])
            else:
                own = self.prim("len", given[i])
            message = f"`{names[lead]}` and `{names[i]}` differ in their number of frames"
            if i in plan.by_rank:
                message += f"; if `{names[i]}` is no sequence, list those that are in `over`"
            same, before = self.prim("equal", own, count), self.lets
            self.lets = []
            check = ir.If(
                (same,), self.end(ir.Jump.YIELD), self.end(ir.Jump.RAISE, message=message)
            )
            self.lets = [*before, ir.Let((), check, self.span)]

    def _splits(self, type_: ty.Type, path: Path) -> bool:
        """Whether this part of the result is taken field by field."""
        return isinstance(type_, ty.TupleType) and path not in self.plan.carried.values()

    def _per_frame(self, type_: ty.Type, path: Path) -> Iterator[Path]:
        if self._splits(type_, path):
            for i, part in enumerate(ty.children(type_)):
                yield from self._per_frame(part, (*path, i))
        elif path not in self.plan.carried.values():
            yield path

    def _loop(self, given: list[ir.Atom], outputs: list[Path]) -> ir.Loop:
        plan, names = self.plan, self.plan.step.inputs
        empties = [self.let(ir.Construct((), NIL)) for _ in outputs]
        before, self.lets = self.lets, []
        counters = [self.var("frame")] if plan.by_rank else []
        cursors = [self.var() for _ in plan.walked]
        states, lists = [self.var(names[i]) for i in plan.carried], [self.var() for _ in outputs]
        heads, tails = [self.var(names[i]) for i in plan.walked], [self.var() for _ in cursors]
        args = dict(enumerate(given))
        args.update(zip((*plan.walked, *plan.carried), (*heads, *states), strict=True))
        for i, rank in plan.by_rank.items():
            args[i] = self.prim("frame_at", given[i], counters[0], rank=rank)
        result = self.let(ir.Call(tuple(args.values()), program_in(plan.step).entry))

        def part(path: Path) -> ir.Atom:
            value = result
            for index in path:
                value = self.prim("getitem", value, ir.Const(index), index=("i",))
            return value

        body = self.end(
            ir.Jump.CONTINUE,
            *[self.prim("add", counter, ir.Const(1)) for counter in counters],
            *tails,
            *map(part, plan.carried.values()),
            *[
                self.let(ir.Construct((part(path), earlier), CONS))
                for path, earlier in zip(outputs, lists, strict=True)
            ],
        )
        for cursor, head, tail in reversed(list(zip(cursors, heads, tails, strict=True))):
            arms = (
                ir.Arm(
                    ir.Destructure(NIL, (), self.span), self.end(ir.Jump.BREAK, *states, *lists)
                ),
                ir.Arm(ir.Destructure(CONS, (head, tail), self.span), body),
            )
            self.lets.append(ir.Let((), ir.Match((cursor,), arms), self.span))
            body = self.end(ir.Jump.NONE)
        self.lets = before
        starts = [ir.Const(0) for _ in counters]
        first = (*starts, *(given[i] for i in (*plan.walked, *plan.carried)), *empties)
        return ir.Loop(first, (*counters, *cursors, *states, *lists), body)

    def _result(self, type_: ty.Type, path: Path, values: dict[Path, ir.Atom]) -> ir.Atom:
        if isinstance(type_, ty.TupleType) and self._splits(type_, path):
            fields = [self._result(t, (*path, i), values) for i, t in enumerate(type_.fields)]
            return self.let(ir.Pack(tuple(fields), type_.names))
        if path in self.plan.carried.values():
            return values[path]
        frames = self.prim("unstack", values[path], axis=0, reverse=True)
        ragged = any(size.unknown for size in ty.dims_in(type_))
        return frames if ragged else self.prim("join_frames", frames, axis=0)
