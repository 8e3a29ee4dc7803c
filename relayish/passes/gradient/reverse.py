"""Splits each function into a forward one, which also returns a residual, and a backward one.

The backward code of an exit undoes the bindings that lead to it, last first. A branch among those
becomes a match on which side yielded, and a loop becomes a loop over the residuals of its steps.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from relayish.diagnostics import Error, error
from relayish.ir import graph, walk
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.lists import CONS, NIL, list_of
from relayish.ops.differential import CUSTOM_CALL
from relayish.passes.code import Code, Invented, Library
from relayish.passes.gradient import lists
from relayish.passes.gradient.activity import Activity, Leaves
from relayish.passes.gradient.cotangents import Cotangents, smooth
from relayish.passes.gradient.custom import Rules
from relayish.passes.gradient.residuals import Forward, Residual
from relayish.passes.gradient.rules import RULES, Pull
from relayish.passes.gradient.sums import DENSE, Frame, Key, Sums
from relayish.passes.notes import Notes
from relayish.passes.traits import leaf_types

Path = list[tuple[ir.Block, int]]
"""The blocks around an exit, outermost first, each with the number of bindings before the next."""


@dataclass
class Derivative:
    """The backward function takes the `shared` arguments, a residual, a cotangent for each active
    result, and the sums so far of the shared leaves. It returns `sums`."""

    forward: str
    backward: str
    shared: list[int]
    residual: ty.Type = ty.UNIT
    sums: dict[Key, ty.Type] = field(default_factory=dict)


@dataclass
class Context:
    program: ir.Program
    leaves: Leaves
    active: Activity
    library: Library
    cotangents: Cotangents
    rules: Rules
    notes: Notes
    derivatives: dict[str, Derivative] = field(default_factory=dict)

    def derive(self, group: Sequence[ir.Function], recursive: bool) -> None:
        """Of functions that call each other, once those that they call are done."""
        group = [f for f in group if any(r in self.active for r in self.active.results(f))]
        for function in group:
            alone = recursive and len(group) == 1
            self.derivatives[function.name] = Derivative(
                self.library.name(f"{function.name}_forward"),
                self.library.name(f"{function.name}_backward"),
                sorted(walk.unchanged_params(function)) if alone else [],
            )
        # A recursive call must know which sums come back, and writing the code is what finds them.
        while True:
            before = [len(self.derivatives[function.name].sums) for function in group]
            residuals = [Invented("Residual") if recursive else None for _ in group]
            for function, data in zip(group, residuals, strict=True):
                self.derivatives[function.name].residual = data.type if data else ty.UNIT
            for function, data in zip(group, residuals, strict=True):
                self._split(function, data)
            if not recursive or before == [len(self.derivatives[f.name].sums) for f in group]:
                return

    def _split(self, function: ir.Function, data: Invented | None) -> None:
        derivative, span = self.derivatives[function.name], function.span
        shared = [function.params[i] for i in derivative.shared]
        reverse = Reverse(self, Forward(function, [*shared, *self.leaves.of(*shared)]))
        frame = Frame(0)
        types = zip(self.active.results(function), leaf_types(function.result), strict=True)  # type: ignore[arg-type]
        given = [
            ir.Var("d_result", self.cotangents.type(t), span) if r in self.active else None
            for r, t in types
        ]
        arms = []
        for exit_, path in _paths(function.body, ir.Jump.RETURN):
            sums = reverse.start(frame)
            reverse.follow(sums, exit_, path, given, 1)
            for leaf in self.leaves.of(*function.params):
                if not sums.is_shared(leaf) and (total := sums.take(leaf)) is not None:
                    sums.put((leaf, DENSE), total)
            derivative.sums.update((key, sums.type(key)) for key, _ in sums.items())
            arms.append((exit_, sums))
        ways = []
        for exit_, sums in arms:
            result = sums.out.pack([sums.get(key) for key in derivative.sums])
            ways.append((exit_, sums.out.block(ir.Jump.RETURN, result)))
        residual = reverse.forward.residual(ways, 0, "Residual", data)
        reverse.store(residual)
        derivative.residual = residual.type
        value = ir.Var("residual", residual.type, span)
        body = residual.restore(value, None, span)
        opening = [
            let
            for let in function.body.lets
            if isinstance(let.expr, ir.Unpack) and _is_part(let.expr.args[0], shared, self.leaves)
        ]
        carried = [frame.carried[key] for key in derivative.sums if key in frame.carried]
        params = (*shared, value, *filter(None, given), *carried)
        halves = {
            derivative.forward: (
                function.params,
                reverse.forward.rewritten(),
                ty.TupleType((function.result or ty.NEVER, residual.type)),
            ),
            derivative.backward: (
                params,
                replace(body, lets=(*opening, *body.lets)),
                ty.TupleType(tuple(derivative.sums.values())),
            ),
        }
        for name, (params, body, result_type) in halves.items():
            title = ir.BACKWARD * (name != derivative.forward) + (function.title or function.name)
            half = ir.Function(name, params, body, result_type, span=span, title=title)
            self.library.functions[name] = walk.Renamer().function(half)


def _is_part(value: ir.Atom, wholes: Sequence[ir.Atom], leaves: Leaves) -> bool:
    return any(value is w or _is_part(value, leaves.fields.get(w, ()), leaves) for w in wholes)


def _paths(block: ir.Block, jump: ir.Jump) -> Iterator[tuple[ir.Exit, Path]]:
    if block.exit.jump is jump:
        yield block.exit, [(block, len(block.lets))]
    for position, let in enumerate(block.lets):
        if jump is ir.Jump.RETURN or not isinstance(let.expr, ir.Loop):
            for inner in walk.blocks_of(let.expr):
                for exit_, path in _paths(inner, jump):
                    yield exit_, [(block, position), *path]


class Reverse:
    """Writes the backward code of one function. `depth` is always that of the forward binding."""

    def __init__(self, context: Context, forward: Forward) -> None:
        self.context, self.forward = context, forward
        self.active, self.of = context.active, context.leaves.of

    def start(self, frame: Frame | None) -> Sums:
        context, out = self.context, Code(self.forward.function.span)
        return Sums(out, self.forward, self.active, context.cotangents, context.notes, frame)

    def follow(
        self, sums: Sums, exit_: ir.Exit, path: Path, given: Sequence[ir.Atom | None], depth: int
    ) -> None:
        """From the cotangents of an exit's leaves back to the start of a path, at `depth`."""
        sums.out.span = exit_.span
        for leaf, cotangent in zip(self.of(*exit_.args), given, strict=True):
            if cotangent is not None:
                sums.add(leaf, cotangent)
        inner = None
        for level, (block, count) in reversed(list(enumerate(path, depth))):
            if inner is not None:
                self._leave(sums, block.lets[count], inner, level)
            for let in reversed(block.lets[:count]):
                self._undo(sums, let, level)
            inner = block

    def store(self, residual: Residual) -> None:
        for way in residual.ways:
            out = Code(way.exit.span)
            self.forward.give(way.exit, out, residual.store(out, way))

    def _leave(self, sums: Sums, let: ir.Let, side: ir.Block, depth: int) -> None:
        """Go back out through the top of one of a binding's blocks."""
        sums.out.span = let.span
        if isinstance(let.expr, ir.Loop):
            self._unwind(sums, let, depth, [])
        elif isinstance(let.expr, ir.Match):
            pattern = next(arm.pattern for arm in let.expr.arms if arm.body is side)
            leaves, subject = smooth(self.of(*walk.pattern_vars(pattern))), let.expr.args[0]
            if any(leaf in sums.parts for leaf in leaves):
                assert isinstance(pattern, ir.Destructure) and pattern.constructor
                parts = [sums.take_or_zero(leaf) for leaf in leaves]
                type_, constructor = ir.type_of(subject), pattern.constructor
                sums.add(subject, sums.cotangents.construct(sums.out, type_, constructor, parts))

    def _undo(self, sums: Sums, let: ir.Let, depth: int) -> None:
        expr, leaves = let.expr, self.of(*let.targets)
        if isinstance(expr, ir.Pack | ir.Unpack) or not any(x in sums.parts for x in leaves):
            return
        sums.out.span = let.span
        if isinstance(expr, ir.Prim) and expr.op == CUSTOM_CALL:
            self._custom(sums, let, expr, depth)
            return
        if isinstance(expr, ir.Prim):
            self._operator(sums, let, [sums.take_or_zero(leaf) for leaf in smooth(leaves)])
            return
        given = [sums.take(leaf) for leaf in leaves]
        if isinstance(expr, ir.Copy):
            for leaf, cotangent in zip(self.of(*expr.args), given, strict=True):
                if cotangent is not None:
                    sums.add(leaf, cotangent)
        elif isinstance(expr, ir.Construct):
            assert given[0] is not None
            self._construct(sums, expr, given[0])
        elif isinstance(expr, ir.Call):
            self._call(sums, let, given, depth)
        elif isinstance(expr, ir.Loop):
            self._loop(sums, let, given, depth)
        else:
            arms = []
            for side in walk.blocks_of(expr):
                if side.exit.jump is ir.Jump.YIELD:
                    arms.append((side.exit, arm := sums.branch()))
                    self.follow(arm, side.exit, [(side, len(side.lets))], given, depth + 1)
                    self._leave(arm, let, side, depth)
            self._merge(sums, let, arms, depth)

    def _operator(self, sums: Sums, let: ir.Let, given: list[ir.Atom]) -> None:
        expr, (target,) = let.expr, let.targets
        assert isinstance(expr, ir.Prim)
        if lists.handles(let):
            return lists.pull_back(sums, let, given)
        if expr.op not in RULES:
            hint = "to treat its result as a constant, apply ops.stop_gradient to that"
            raise error("no-gradient", f"`{expr.op}` has no gradient", let.span, hint=hint)
        nodes, operands = [graph.wrap(g) for g in given], self.of(*expr.args)
        g = nodes if isinstance(target.type, ty.TupleType) else nodes[0]
        pull = Pull(g, operands, target, expr.attrs, sums.shape, sums.is_shared, sums.is_invariant)
        # Last operand first: an update reads the cotangent for its values, then writes into it.
        for position, operand in reversed(list(enumerate(operands))):
            if operand in self.active:
                try:
                    with graph.staging(let.span):
                        sums.contribute(operand, RULES[expr.op](pull, position))
                except Error as failure:
                    # Folding can show an index to be wrong in code that never gets this far.
                    if failure.diagnostics[0].code != "index-out-of-range":
                        raise
        return None

    def _custom(self, sums: Sums, let: ir.Let, expr: ir.Prim, depth: int) -> None:
        """The function's own passes work on whole values, not on cotangents as they are held."""
        out, cotangents, (args,) = sums.out, sums.cotangents, expr.args
        forward, backward = (
            replace(expr, attrs={**expr.attrs, "part": part}) for part in ("forward", "backward")
        )
        type_ = self.context.rules.residual(expr.attrs["rule"])
        residual = self.forward.recording(let, forward, type_, depth)
        parts = [
            sums.take_or_zero(leaf)
            if isinstance(leaf.type, ty.TensorType)
            else cotangents.gradient(out, leaf, sums.take(leaf))
            for leaf in self.of(*let.targets)
        ]
        given = out.assembled(ir.type_of(let.targets[0]), iter(parts))
        again = out.assembled(ir.type_of(args), iter(self.of(args)))
        shares = out.let(replace(backward, args=(again, residual, given)), ir.type_of(args))
        for leaf, share in zip(self.of(args), out.leaves(shares), strict=True):
            if leaf in self.active:
                sums.add(leaf, cotangents.of_gradient(out, share))

    def _construct(self, sums: Sums, expr: ir.Construct, cotangent: ir.Atom) -> None:
        leaves = smooth(self.of(*expr.args))
        if wanted := [i for i, leaf in enumerate(leaves) if leaf in self.active]:
            split = sums.cotangents.split
            parts = split(sums.out, cotangent, expr.constructor, leaves, wanted, sums.zero)
            for i, part in zip(wanted, parts, strict=True):
                sums.add(leaves[i], part)

    def _call(self, sums: Sums, let: ir.Let, given: list[ir.Atom | None], depth: int) -> None:
        expr, out = let.expr, sums.out
        assert isinstance(expr, ir.Call)
        callee = self.context.program.functions[expr.function]
        derivative = self.context.derivatives[expr.function]
        residual = self.forward.recording(
            let, replace(expr, function=derivative.forward), derivative.residual, depth
        )
        results = zip(self.active.results(callee), self.of(*let.targets), given, strict=True)
        cotangents = [g or sums.zero(out, leaf) for r, leaf, g in results if r in self.active]
        passed = dict(zip(self.of(*callee.params), self.of(*expr.args), strict=True))
        # A shared leaf goes on with its argument's own sums, unless another has taken those.
        owners: dict[ir.Atom, ir.Atom] = {}
        for leaf in self.of(*(callee.params[i] for i in derivative.shared)):
            free = passed[leaf] in self.active and passed[leaf] not in owners.values()
            owners[leaf] = passed[leaf] if free else self.forward.stand_in(passed[leaf])
        carried = [sums.get((owners[x], slot)) for x, slot in derivative.sums if x in owners]
        args = (*(expr.args[i] for i in derivative.shared), residual, *cotangents, *carried)
        type_ = ty.TupleType(tuple(derivative.sums.values()))
        whole = out.let(ir.Call(args, derivative.backward), type_)
        parts = dict(zip(derivative.sums, out.unpack(whole) if type_.fields else (), strict=True))
        for (leaf, slot), part in parts.items():
            if leaf in owners:
                sums.put((owners[leaf], slot), part)
        for leaf, arg in passed.items():
            if leaf not in owners and (leaf, DENSE) in parts:
                sums.add(arg, parts[leaf, DENSE])
            elif owners.get(leaf, arg) is not arg and (total := sums.take(owners[leaf])):
                sums.add(arg, total)

    def _merge(
        self, sums: Sums, let: ir.Let, arms: Sequence[tuple[ir.Exit, Sums]], depth: int
    ) -> None:
        """Go on with the sums of whichever exit gave a binding its values."""
        before = dict(sums.items())
        keys = list({k: None for _, arm in arms for k, x in arm.items() if before.get(k) is not x})
        ways = []
        for exit_, arm in arms:
            values = [arm.get(key) for key in keys]
            ways.append((exit_, arm.out.block(ir.Jump.YIELD, *values)))
        residual = self.forward.residual(ways, depth, "Side")
        self.store(residual)
        value = self.forward.target(let, "side", residual.type, depth)
        block = residual.restore(value, [sums.type(key) for key in keys], let.span)
        sums.out.lets += block.lets
        for key, part in zip(keys, block.exit.args, strict=True):
            sums.put(key, part)

    def _loop(self, sums: Sums, let: ir.Let, given: list[ir.Atom | None], depth: int) -> None:
        assert isinstance(let.expr, ir.Loop)
        arms = []
        for exit_, path in _paths(let.expr.body, ir.Jump.BREAK):
            arms.append((exit_, arm := sums.branch()))
            self.follow(arm, exit_, path, given, depth + 1)
            for leaf in self.of(*let.expr.params):
                if leaf in self.active:
                    arm.put((leaf, DENSE), arm.take_or_zero(leaf))
        self._merge(sums, let, arms, depth)
        sums.out.span = let.span
        self._unwind(sums, let, depth, [exit_ for exit_, _ in arms])

    def _unwind(self, sums: Sums, let: ir.Let, depth: int, breaks: Sequence[ir.Exit]) -> None:
        """From the cotangents of a loop's last parameters to those of its first."""
        loop = let.expr
        assert isinstance(loop, ir.Loop)
        moving = [leaf for leaf in self.of(*loop.params) if leaf in self.active]
        values = [sums.take_or_zero(leaf) for leaf in moving]
        if moving and any(walk.exits(loop.body, ir.Jump.CONTINUE)):
            values = self._steps(sums, let, depth, breaks, dict(zip(moving, values, strict=True)))
        first = dict(zip(self.of(*loop.params), self.of(*loop.args), strict=True))
        for leaf, value in zip(moving, values, strict=True):
            sums.add(first[leaf], value)

    def _steps(
        self,
        sums: Sums,
        let: ir.Let,
        depth: int,
        breaks: Sequence[ir.Exit],
        last: dict[ir.Atom, ir.Atom],
    ) -> list[ir.Atom]:
        loop, span, frame = let.expr, let.span, Frame(depth)
        assert isinstance(loop, ir.Loop)
        keys = [(leaf, DENSE) for leaf in last]
        moving = {key[0]: ir.Var(sums.name(key), sums.type(key), span) for key in keys}
        given = [moving.get(leaf) for leaf in self.of(*loop.params)]
        arms = []
        for exit_, path in _paths(loop.body, ir.Jump.CONTINUE):
            self.follow(arm := sums.inside(frame), exit_, path, given, depth + 1)
            arms.append((exit_, arm, [arm.take_or_zero(leaf) for leaf in moving]))
        ways = []
        for exit_, arm, values in arms:
            values += [arm.get(key) for key in frame.carried]
            ways.append((exit_, arm.out.block(ir.Jump.YIELD, *values)))
        residual = self.forward.residual(ways, depth, "Step")
        recorded = tape = self.forward.tape(let, list_of(residual.type), depth)
        for way in residual.ways:
            out = Code(way.exit.span)
            self.forward.give(way.exit, out, out.cons(residual.store(out, way), tape))
        if breaks:
            recorded = self.forward.target(let, "tape", ir.type_of(tape), depth)
            for exit_ in breaks:
                self.forward.give(exit_, Code(span), tape)

        state = (*moving.values(), *frame.carried.values())
        steps, rest, step = replace(tape), replace(tape), ir.Var("step", residual.type, span)
        body = residual.restore(step, [ir.type_of(var) for var in state], span)
        again = ir.Block(body.lets, ir.Exit(ir.Jump.CONTINUE, (rest, *body.exit.args), span))
        cases = (
            ir.Arm(ir.Destructure(NIL, ()), Code(span).block(ir.Jump.BREAK, *state)),
            ir.Arm(ir.Destructure(CONS, (step, rest)), again),
        )
        body = ir.Block((ir.Let((), ir.Match((steps,), cases), span),), ir.Exit(ir.Jump.NONE))
        first = (recorded, *last.values(), *map(sums.get, frame.carried))
        results = [replace(var) for var in state]
        sums.out.lets.append(ir.Let(tuple(results), ir.Loop(first, (steps, *state), body), span))
        for key, result in zip(frame.carried, results[len(moving) :], strict=True):
            sums.put(key, result)
        return [*results[: len(moving)]]
