"""Writes out the passes of every loop, fully or a few at a time.

Full unrolling runs the program's control flow ahead of time. A branch that depends on data stays;
where it leaves a loop early, the passes stand inside a loop that runs once.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from relayish import limits
from relayish.diagnostics import Error, Span, error
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.lists import element_of
from relayish.passes.emit import Emitter
from relayish.passes.forms.flatten import flatten, repeats
from relayish.passes.forms.partial_evaluation import PartialEvaluator, meet, too_large
from relayish.passes.simplify import simplify_function

_LEAVING = (ir.Jump.BREAK, ir.Jump.RETURN)
_DEEPEST_JOIN = 4
_MOST_NESTED_CALLS = 30


def unroll(
    program: ir.Program,
    length: int | None = None,
    factor: int | None = None,
    lists: Mapping[int, int] | None = None,
    types: Sequence[ty.Type] = (),
) -> ir.Program:
    """Expand every loop and list recursion of a core program, recurrent composites included.

    `lists` gives the lengths of the entry's list parameters, by position, and `length` that of any
    other sequence whose type leaves it open. `types` may fix sizes that the entry's own leave open.
    With `factor`, each innermost loop stays and holds that many passes, and no length is needed.
    """
    for name, value, least in (("length", length, 0), ("factor", factor, 1)):
        if value is not None and (type(value) is not int or value < least):
            raise error("bad-argument", f"`{name}` is a whole number from {least}, not {value!r}")
    if factor is not None and length is not None:
        raise error("bad-argument", "give a `length` to unroll fully, or a `factor`, not both")
    if not repeats(program, program.entry):
        return program
    whole = program
    program = flatten(whole, lambda composite: not repeats(whole, composite.name))
    job = _Job(program, length, factor, walk.recursive_groups(program))
    entry = job.version(program.entry, types, lists if factor is None else None)
    return walk.reachable(ir.Program({**program.functions, **job.functions}, entry.name))


@dataclass
class _Job:
    program: ir.Program
    length: int | None
    factor: int | None
    cycles: Mapping[str, list[str]]
    functions: dict[str, ir.Function] = field(default_factory=dict)
    versions: dict[Hashable, ir.Function] = field(default_factory=dict)
    spent: int = 0
    depth: int = 0

    def version(
        self, name: str, types: Sequence[ty.Type], lists: Mapping[int, int] | None = None
    ) -> ir.Function:
        """The function unrolled for leading arguments of these types."""
        function = self.program.functions[name]
        declared = [ir.type_of(param) for param in function.params]
        if self.factor is None:
            declared[: len(types)] = map(meet, declared, types)
        if (key := (name, *declared)) in self.versions:
            return self.versions[key]
        if self.factor is None and name in self.cycles:
            raise self._recursive(function)
        if self.depth >= _MOST_NESTED_CALLS:
            raise error("cannot-unroll", "calls are nested too deeply to unroll", function.span)
        taken = (self.program.functions.keys() - {name}) | self.functions.keys()
        self.versions[key] = function = replace(function, name=walk.unique(name, taken))
        self.functions[function.name] = function
        self.depth += 1
        made = _Unroller(self).expanded(function, declared, lists or {})
        self.depth -= 1
        self.versions[key] = self.functions[function.name] = made
        return made

    def _recursive(self, function: ir.Function) -> Error:
        calls = (
            let.span
            for let in walk.all_lets(function.body)
            if isinstance(let.expr, ir.Call | ir.Closure)
            and let.expr.function in self.cycles[function.name]
        )
        return error(
            "cannot-unroll",
            f"`{function.title or function.name}` is not a simple chain of calls",
            next(calls),
            "how often this runs depends on the data",
            hint="loops and recursion along a list unroll; recursion over a tree does not",
        )


class _Unroller(PartialEvaluator):
    def __init__(self, job: _Job) -> None:
        super().__init__(job.length)
        self.job = job
        self.loops: list[Span] = []

    def expanded(
        self, function: ir.Function, types: Sequence[ty.Type], lists: Mapping[int, int]
    ) -> ir.Function:
        params = tuple(replace(p, type=t) for p, t in zip(function.params, types, strict=True))
        self.mapping.update(zip(function.params, params, strict=True))
        out = Emitter(function.span)
        for position, length in lists.items():
            self.items(params[position], out, length)
        exit_ = self.run(function.body, out)
        body, result = ir.Block(tuple(out.lets), exit_), function.result
        returned = {ir.type_of(e.args[0]) for e in walk.exits(body, ir.Jump.RETURN)}
        if result is not None and len(returned) == 1:
            result = meet(result, returned.pop())
        return simplify_function(replace(function, params=params, body=body, result=result))

    def run(self, block: ir.Block, out: Emitter) -> ir.Exit:
        """Emit what the block does, and say how it ends."""
        self.job.spent += len(block.lets) + 1
        if self.loops and self.job.spent > limits.UNROLL.value:
            raise too_large(self.loops[0])
        for let in block.lets:
            out.span, expr, ending = let.span, let.expr, None
            if isinstance(expr, ir.Loop):
                ending = self.loop(let, expr, out)
            elif isinstance(expr, ir.If | ir.Match):
                ending = self.branch(let, expr, out)
            elif isinstance(expr, ir.Call | ir.Closure):
                self.call(let, expr, out)
            else:
                self.plain(let, out)
            if ending is not None:
                if ending.jump is not ir.Jump.YIELD:
                    return ending
                self.alias(out, let.targets, ending.args)
        return self.exit(block.exit)

    def call(self, let: ir.Let, expr: ir.Call | ir.Closure, out: Emitter) -> None:
        (target,), args, program = let.targets, self.atoms(expr.args), self.job.program
        types, callee = [ir.type_of(arg) for arg in args], program.functions[expr.function]
        pairs = zip(callee.params, types, strict=False)
        sharper = any(meet(ir.type_of(param), type_) != param.type for param, type_ in pairs)
        if repeats(program, callee.name) or (sharper and isinstance(expr, ir.Call)):
            callee = self.job.version(callee.name, types)
        type_ = ir.type_of(target)
        if isinstance(expr, ir.Call) and callee.result is not None:
            type_ = meet(type_, callee.result)
        self.mapping[target] = self.emit(out, type(expr)(args, callee.name), type_, target.name)

    def loop(self, let: ir.Let, loop: ir.Loop, out: Emitter) -> ir.Exit:
        """Gives the loop's results as a yield."""
        body, inner, facts = _settled(loop.body), Emitter(let.span), dict(self.facts)
        first: tuple[ir.Atom, ...] = ()
        params: tuple[ir.Var, ...] = ()
        self.loops.append(let.span)
        if self.job.factor is None:
            ending = self._all_passes(let, loop, body, inner)
            early = any(walk.exits(inner.block(ir.Jump.NONE), ir.Jump.BREAK))
        else:
            first, params = self.atoms(loop.args), tuple(map(replace, loop.params))
            ending, early = ir.Exit(ir.Jump.CONTINUE, params), True
            nested = any(isinstance(part.expr, ir.Loop) for part in walk.all_lets(body))
            for _ in range(1 if nested else self.job.factor):
                if ending.jump is ir.Jump.CONTINUE:
                    self.alias(inner, loop.params, ending.args)
                    ending = self.run(body, inner)
        self.loops.pop()
        if not early:
            out.lets += inner.lets
            return replace(ending, jump=ir.Jump.YIELD) if ending.jump is ir.Jump.BREAK else ending
        self.facts, body = facts, ir.Block(tuple(inner.lets), ending)
        ends = any(walk.exits(body, ir.Jump.BREAK))
        targets = tuple(map(replace, let.targets)) if ends else ()
        out.lets.append(ir.Let(targets, ir.Loop(first, params, body), let.span))
        return ir.Exit(ir.Jump.YIELD if ends else ir.Jump.NONE, targets, let.span)

    def _all_passes(self, let: ir.Let, loop: ir.Loop, body: ir.Block, out: Emitter) -> ir.Exit:
        ending, before = ir.Exit(ir.Jump.CONTINUE, self.atoms(loop.args)), self.decisions
        while ending.jump is ir.Jump.CONTINUE:
            self.alias(out, loop.params, ending.args)
            self.decisions = 0
            ending = self.run(body, out)
            if ending.jump is ir.Jump.CONTINUE and not self.decisions:
                raise self._unknown_length(let.span)
        self.decisions = before
        return ending

    def _unknown_length(self, span: Span) -> Error:
        hint = "unroll by a factor, which needs no length"
        if self.length is None:
            hint = "give a `length`, bind the count as a parameter, or unroll by a factor"
        return error(
            "cannot-unroll",
            "the length of this loop is not known before the model runs",
            span,
            "neither a constant nor a known size ends it",
            hint=hint,
        )

    def branch(self, let: ir.Let, expr: ir.If | ir.Match, out: Emitter) -> ir.Exit:
        subject, sides = self.atom(expr.args[0]), walk.blocks_of(expr)
        ends_loop = bool(self.loops) and any(any(walk.exits(side, *_LEAVING)) for side in sides)
        if self.job.factor is None and not isinstance(self.source(subject), ir.Construct):
            if element_of(ir.type_of(subject)) is not None:
                items = self.items(subject, out, self.length if ends_loop else None)
                if items is not None and subject not in self.facts:
                    self.spell(out, subject, items)
            elif ends_loop:
                subject = self.assume(subject, out)
        if (taken := self._taken(expr, subject, out)) is not None:
            self.decisions += ends_loop or any(target.type == ty.BOOL for target in let.targets)
            return self.run(taken, out)
        return self._undecided(let, expr, subject, out)

    def _taken(self, expr: ir.If | ir.Match, subject: ir.Atom, out: Emitter) -> ir.Block | None:
        made = self.source(subject)
        if not isinstance(subject, ir.Const) and not isinstance(made, ir.Construct):
            return None
        if isinstance(expr, ir.If):
            return expr.then if isinstance(subject, ir.Const) and subject.value else expr.otherwise
        for arm in expr.arms:
            pattern = arm.pattern
            if isinstance(pattern, ir.Destructure) and isinstance(made, ir.Construct):
                if pattern.constructor is made.constructor:
                    self.alias(out, walk.pattern_vars(pattern), made.args)
                    return arm.body
            elif isinstance(pattern, ir.Const) and isinstance(subject, ir.Const):
                if pattern.value == subject.value:
                    return arm.body
            else:
                return arm.body
        return None

    def _undecided(
        self, let: ir.Let, expr: ir.If | ir.Match, subject: ir.Atom, out: Emitter
    ) -> ir.Exit:
        """Keep the branch. The sides that go on, to what follows or to the next pass, join."""
        facts, arms = self.facts, expr.arms if isinstance(expr, ir.Match) else ()
        patterns = [self.pattern(arm.pattern) for arm in arms]
        sides: list[ir.Block] = []
        for block in walk.blocks_of(expr):
            self.facts, inner = dict(facts), Emitter(let.span)
            ending = self.run(block, inner)
            sides.append(ir.Block(tuple(inner.lets), ending))
        self.facts, out.span = facts, let.span
        going = [i for i, s in enumerate(sides) if s.exit.jump in (ir.Jump.YIELD, ir.Jump.CONTINUE)]
        ending = sides[going[0]].exit if going else ir.Exit(ir.Jump.NONE, (), let.span)
        targets: list[ir.Var] = []
        yields: list[list[ir.Atom]] = [[] for _ in going]
        after = Emitter(let.span)
        if len(going) == 1:
            # The one side that goes on follows the branch, so that passes do not nest.
            (only,) = going
            after.lets, sides[only] = list(sides[only].lets), ir.Block((), ending)
            if patterns:
                targets = walk.pattern_vars(patterns[only])
                patterns[only] = walk.Renamer().pattern(patterns[only])
                yields[0] += walk.pattern_vars(patterns[only])
        elif going:
            columns = zip(*(sides[i].exit.args for i in going), strict=True)
            joined = tuple(self._join(column, targets, yields, after, 0) for column in columns)
            ending = replace(ending, args=joined)
        for i, values in zip(going, yields, strict=True):
            sides[i] = ir.Block(sides[i].lets, ir.Exit(ir.Jump.YIELD, tuple(values), let.span))
        kept: ir.Expr = (
            ir.Match((subject,), tuple(map(ir.Arm, patterns, sides)))
            if patterns
            else ir.If((subject,), *sides)
        )
        out.lets += [ir.Let(tuple(targets), kept, let.span), *after.lets]
        return ending

    def _join(
        self,
        values: Sequence[ir.Atom],
        targets: list[ir.Var],
        yields: list[list[ir.Atom]],
        out: Emitter,
        depth: int,
    ) -> ir.Atom:
        """One atom for what each side gives. What they agree on stays known."""
        first, made = values[0], [self.source(value) for value in values]
        if len({v.value.tobytes() if isinstance(v, ir.Const) else v for v in values}) == 1:
            return first
        type_ = _common([ir.type_of(value) for value in values])
        built = [e for e in made if isinstance(e, ir.Pack | ir.Construct)]
        kinds = {getattr(e, "constructor", None) for e in built}
        if len(built) == len(values) and len(kinds) == 1 and depth < _DEEPEST_JOIN:
            columns = zip(*(e.args for e in built), strict=True)
            args = tuple(self._join(column, targets, yields, out, depth + 1) for column in columns)
            return self.emit(out, replace(built[0], args=args), type_)
        targets.append(ir.Var(getattr(first, "name", ""), type_, out.span))
        for side, value in zip(yields, values, strict=True):
            side.append(value)
        return targets[-1]


def _common(types: Sequence[ty.Type]) -> ty.Type:
    first = types[0]
    if all(type_ == first for type_ in types):
        return first
    opened = ty.without_sizes(first)
    if isinstance(first, ty.TensorType) and isinstance(opened, ty.TensorType):
        shapes = [t.shape for t in types if isinstance(t, ty.TensorType)]
        axes = zip(opened.shape, *shapes, strict=True)
        return ty.tensor([a[1] if len(set(a[1:])) == 1 else a[0] for a in axes], first.dtype)
    columns = iter(zip(*map(ty.children, types), strict=True))
    return ty.map_children(opened, lambda _: _common(next(columns)))


def _settled(block: ir.Block) -> ir.Block:
    """A loop's body, in which a branch that may start the next pass has nothing after it."""
    for position, let in enumerate(block.lets):
        sides = () if isinstance(let.expr, ir.Loop) else walk.blocks_of(let.expr)
        if any(any(walk.exits(side, ir.Jump.CONTINUE)) for side in sides):
            rest = block.lets[position + 1 :]

            def extended(
                side: ir.Block, let: ir.Let = let, rest: Sequence[ir.Let] = rest
            ) -> ir.Block:
                if side.exit.jump is ir.Jump.YIELD:
                    pairs = zip(let.targets, side.exit.args, strict=True)
                    copies = [ir.Let((t,), ir.Copy((v,)), let.span) for t, v in pairs]
                    side = ir.Block((*side.lets, *copies, *rest), block.exit)
                return _settled(side)

            last = walk.map_blocks(replace(let, targets=()), extended)
            return ir.Block((*block.lets[:position], last), ir.Exit(ir.Jump.NONE, (), let.span))
    return block
