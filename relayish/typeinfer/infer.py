"""Walks a program from its entry and gives every variable of every call a type.

Polymorphism is by instance: each call from outside a recursive cycle walks the callee afresh, with
the argument types already in place, so a clash shows at the operator that has it, however deep.
Inside a cycle, functions are monomorphic. A function value is walked when it is first applied.
Calls are followed on an explicit stack.
"""

from __future__ import annotations

import contextlib
import operator
from collections import Counter, deque
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from relayish.diagnostics import Diagnostic, Error, Label, Origin, Span, error
from relayish.ir import collector, walk
from relayish.ir import dtypes as dt
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.data import with_origin
from relayish.ir.dims import Dim, DimVar
from relayish.ir.lists import element_of
from relayish.ops.differential import CUSTOM, GRADIENT
from relayish.ops.effects import MARKERS
from relayish.ops.record import REGISTRY, Family
from relayish.ops.structure import MEASURES
from relayish.typeinfer import rewrites
from relayish.typeinfer.conversions import ARITHMETIC, PASSED, Conversion, Conversions, Floats
from relayish.typeinfer.exhaustive import check_matches
from relayish.typeinfer.growth import Growth
from relayish.typeinfer.instance import Inferred, Instance, Rewrite
from relayish.typeinfer.reports import Reporter
from relayish.typeinfer.rules import Rule
from relayish.typeinfer.solver import Clash, Once, Solver, Wait, default_dtype
from relayish.typeinfer.values import instantiate, item_of, literal

Walk = Iterator[Instance]
MOST_INSTANCES = 50_000
_SHARE_AFTER = 32  # instances of one function, before calls with equal types begin to share one
_MOST_STATIC_COST = 120
_MOST_COPIES = 16  # of the body of a loop over a tuple, for each item


@dataclass
class _Join:
    """Where the values of an exit go."""

    place: str
    names: list[str]
    types: list[ty.Type]
    span: Span
    first: list[Span] = field(default_factory=list)
    numbers: list[tuple[ir.Exit, int]] | None = None
    """Within a loop's first step: the numbers that have arrived, which may stand for tensors."""
    again: Callable[[ir.Exit], Rewrite] | None = None
    """What `continue` means, in a loop whose steps are written out."""


class Inference:
    hands_on_sizes = True
    """Whether a size is still a Python int after a branch, a loop or a recursive call."""

    def __init__(
        self,
        program: ir.Program,
        solver: Solver | None = None,
        open_floats: Floats = "none",
        peeled: Container[Span] = (),
    ) -> None:
        """The first step of each loop in `peeled` is typed apart, so that a number in it can
        become a tensor."""
        self.program, self.peeled = program, peeled
        self.from_numbers: dict[Span, list[ty.Type]] = {}
        """The loops that start from numbers, and if `peeled`, what one step makes of those."""
        self.solver = solver or Solver()
        self.conversions = Conversions(self.solver, open_floats)
        self.reporter, self.growth = Reporter(self.solver), Growth(self.solver)
        self.cycles = walk.recursive_groups(program)
        self.walked: dict[str, None] = {}
        self._unchanged: dict[str, set[int]] = {}
        self._counts: Counter[str] = Counter()
        self._total = self.steps = 0
        # A long program may call a function many times; the limit is on calls that multiply.
        self._most = MOST_INSTANCES + 10 * sum(len(f.body.lets) for f in program.functions.values())
        self._shared: dict[Hashable, Instance] = {}
        self._delayed: dict[int, tuple[ty.FuncType, Instance]] = {}
        self._weights: dict[ir.Weight, Inferred] = {}
        self._rules: dict[tuple[Instance, object], Rule] = {}
        self._rigid: Instance | None = None
        self._unpacking: list[tuple[ty.TypeVar, Once]] = []
        self._late: deque[tuple[Instance, Rewrite]] = deque()
        self._recursive: list[Instance] = []
        self._catching_up = False
        self._decisions: set[ir.Atom] = set()
        self._written_out: dict[ir.Let, Callable[[ir.Exit], Rewrite] | None] = {}

    @collector.paused()
    def run(self, name: str, args: Sequence[Inferred | None], site: Span) -> Instance:
        """Infer `name` called on `args`. For None, the named sizes of its annotation are rigid."""
        root = Instance(self.program.functions[name], None, site)
        self._rigid = root if all(arg is None for arg in args) else None
        self.solver.knows_arguments = all(arg is not None for arg in args)
        self._start(root, args)
        self._follow(self._walk(root))
        self.finish()
        while self.solver.knows_arguments and self._assume_no_more_axes():
            self.finish()
        return root

    def rules(self) -> Iterable[Rule]:
        return self._rules.values()

    def _assume_no_more_axes(self) -> bool:
        """A recursive result may depend on its own shape alone, as in `x + sum(children)`. It is
        then taken to add no axes to what it meets."""
        solver = self.solver

        def is_open(type_: ty.Type) -> bool:
            if isinstance(type_ := solver.head(type_), ty.TupleType):
                return any(map(is_open, type_.fields))
            return isinstance(type_, ty.TensorType) and solver.shape(type_.extent) is None

        stalled = {instance for instance in self._recursive if is_open(instance.result)}
        for rule in self.rules() if stalled else ():
            if rule.op.family is Family.ELEMENTWISE and is_open(rule.result) and not rule.failed:
                shapes = (solver.shape(solver.head(value.type).extent) for value in rule.values)
                known = [shape for shape in shapes if shape and shape.dims]
                if known and not stalled.isdisjoint(rule.instance.chain()):
                    solver.bind(solver.extent(solver.head(rule.result).extent), known[0])
                    solver.settle()
                    return True
        return False

    def finish(self) -> None:
        """Walk what has been put off: function values that nothing applied, and late rewrites."""
        while self._late or self._delayed or self._unpacking:
            if self._late:
                self._follow(self._catch_up())
            elif self._delayed:
                self._follow(self._walk(self._delayed.pop(next(iter(self._delayed)))[1]))
            else:
                self._assume_tuples()

    def _follow(self, first: Walk) -> None:
        stack = [first]
        while stack:
            if (callee := next(stack[-1], None)) is None:
                stack.pop()
            else:
                stack.append(self._walk(callee))

    def _rewritten(self, instance: Instance, let: ir.Let, rewrite: Rewrite) -> None:
        instance.rewrites[let] = rewrite
        if let.targets and let.targets[0] in instance.values:
            self._late.append((instance, rewrite))

    def _operator_means(self, rule: Rule, rewrite: Rewrite, result: ir.Atom) -> None:
        self._decide(result)
        if rule.op.name == "unstack":
            rule.instance.cursors.update(rule.let.targets)
        self._rewritten(rule.instance, rule.let, rewrite)

    def _decide(self, *atoms: ir.Atom) -> None:
        """The bools among these follow from types, so only one side of a branch on them counts."""
        self._decisions.update(a for a in atoms if type(a) is ir.Const and type(a.value) is bool)

    def _catch_up(self) -> Walk:
        """Walk the meanings of bindings whose types came after the walk had passed them."""
        self._catching_up = True
        while self._late:
            instance, rewrite = self._late.popleft()
            yield from self._block(
                instance, ir.Block(tuple(rewrite.lets), ir.Exit(ir.Jump.NONE)), {}
            )
        self._catching_up = False

    def default_dtypes(self, outer: Sequence[ty.Type] = ()) -> None:
        """Give each open dtype that a rule is waiting for its default. The caller sees `outer`."""
        solver, conversions = self.solver, self.conversions

        def wanted(variable: object) -> bool:
            jobs = solver.waiting.get(variable, ()) if isinstance(variable, ty.DTypeVar) else ()
            return any(not isinstance(job, Conversion) for job in jobs)

        while waited := list(filter(wanted, solver.waiting)):
            for variable in filter(wanted, waited):
                assert isinstance(variable, ty.DTypeVar)
                conversions.release(variable)
                solver.bind(variable, default_dtype(variable))
                solver.settle()
                self.finish()
        conversions.widen(outer)

    @property
    def problems(self) -> list[Diagnostic]:
        return self.reporter.problems

    def check_matches(self) -> list[Diagnostic]:
        """Skips a match whose patterns are of mixed types: that is already reported."""
        mixed = any(d.message.startswith("this pattern") for d in self.problems)
        functions = [] if mixed else [self.program.functions[name] for name in self.walked]
        return [d for function in functions for d in check_matches(function)]

    def _flow(
        self,
        given: ty.Type,
        wanted: ty.Type,
        place: str,
        instance: Instance,
        span: Span,
        subject: str = "",
        other: Label | None = None,
    ) -> bool:
        def report(clash: Clash) -> None:
            self.reporter.flow(place, instance, span, subject, clash, (given, wanted), other)

        self.solver.report = report
        try:
            self.solver.flow(given, wanted)
        except Clash as clash:
            report(clash)
            return False
        finally:
            self.solver.settle()
        return True

    def _annotation(self, instance: Instance, type_: ty.Type, span: Span, what: str) -> ty.Type:
        placed = with_origin(type_, Origin(instance.place(span), what))
        return instantiate(placed, instance.variables, instance is self._rigid)

    def _declared(self, instance: Instance, var: ir.Var) -> ty.Type:
        if var.type is None:
            return ty.TypeVar()
        what = f"the annotation of `{var.name}`" if var.name else ""
        return self._annotation(instance, var.type, var.type_span or var.span, what)

    def _define(self, instance: Instance, var: ir.Var, value: Inferred, span: Span) -> None:
        if var in instance.values:  # A late rewrite gives what has been used already.
            self._flow(value.type, instance.values[var].type, "result", instance, span)
            return
        if var.type is not None:
            declared = self._declared(instance, var)
            name = f"`{var.name}`" if var.name else "this value"
            self._flow(value.type, declared, "annotation", instance, span, name)
            value = Inferred(declared, value.static, value.cost)
        instance.values[var] = value

    def value(self, instance: Instance, atom: ir.Atom) -> Inferred:
        if isinstance(atom, ir.Var):
            return instance.values[atom]
        if isinstance(atom, ir.Weight):
            if atom not in self._weights:
                what = "" if atom.name.startswith("constant") else f"weight `{atom.name}`"
                origin = Origin(instance.place(atom.span), what)
                self._weights[atom] = Inferred(with_origin(atom.type, origin))
            return self._weights[atom]
        value = literal(atom.value, Origin(instance.place(atom.span)))
        if atom in self._decisions:
            value.static = lambda: Dim.of(int(atom.value))
        return value

    def _start(self, instance: Instance, args: Sequence[Inferred | None]) -> None:
        """Give a new instance its parameters. Those past the end of `args` are not known yet."""
        function, caller = instance.function, instance.caller or instance
        cycle = self.cycles.get(function.name)
        if cycle:
            instance.group[function.name] = instance
            self._recursive.append(instance)
            if function.name not in self._unchanged:
                alone = len(cycle) == 1
                self._unchanged[function.name] = walk.unchanged_params(function) if alone else set()
        for position, param in enumerate(function.params):
            arg = args[position] if position < len(args) else None
            fixed = not cycle or position in self._unchanged[function.name]
            if arg is not None and fixed and param.type is None:
                instance.values[param] = arg
                continue
            declared = self._declared(instance, param)
            instance.values[param] = value = Inferred(declared)
            if arg is not None:
                subject = f"argument `{param.name}` of `{instance.title}`"
                self._flow(arg.type, declared, "argument", caller, instance.site, subject)
                if fixed:
                    value.static, value.cost = arg.static, arg.cost
        if function.result is not None:
            span = function.result_span or function.span
            instance.result = self._annotation(instance, function.result, span, "the annotation")

    def _callee(self, caller: Instance, let: ir.Let, args: list[Inferred]) -> Instance:
        assert isinstance(let.expr, ir.Call | ir.Closure)
        name = let.expr.function
        function = self.program.functions[name]
        if name in caller.group:
            callee = caller.group[name]
            for i, param in enumerate(function.params[: len(args)]):
                place = "loop" if param.type is None else "argument"
                given = self._in_order(args, i, wanted := callee.values[param].type)
                self._flow(given, wanted, place, caller, let.span, f"`{param.name}`")
            return callee
        key = None
        self._counts[name] += 1
        if self._counts[name] > _SHARE_AFTER and isinstance(let.expr, ir.Call):
            key = self._sharing_key(name, args)
            if (shared := self._shared.get(key)) is not None:
                for arg, param in zip(args, function.params, strict=True):
                    self._flow(arg.type, shared.values[param].type, "call", caller, let.span)
                return shared
        self._total += 1
        if self._total > self._most:
            raise TooManyInstances(let.span)
        same_cycle = name in self.cycles.get(caller.function.name, ())
        callee = Instance(function, caller, let.span, caller.group if same_cycle else {}, let)
        self._start(callee, args)
        if key is not None and name not in self.cycles:
            self._shared[key] = callee
        return callee

    def _sharing_key(self, name: str, args: list[Inferred]) -> Hashable:
        try:
            known = tuple(arg.static() if arg.static else None for arg in args)
        except Wait:
            return object()

        def form(arg: Inferred) -> Hashable:
            type_ = self.solver.resolve(arg.type)
            if isinstance(type_, ty.TensorType) and self.conversions.kind(arg) == "number":
                return type_.extent, getattr(type_.dtype, "allowed", None)
            return type_, arg.weak

        return name, tuple(map(form, args)), known

    def _walk(self, instance: Instance) -> Walk:
        if not instance.walked:
            instance.walked = True
            function = instance.function
            self.walked[function.name] = None
            place = "branch" if function.result is None else "annotation"
            join = _Join(place, ["the result"], [instance.result], function.span)
            yield from self._block(instance, function.body, {ir.Jump.RETURN: join})

    def _block(self, instance: Instance, block: ir.Block, joins: dict[ir.Jump, _Join]) -> Walk:
        for step in instance.steps(block):
            self.steps += 1
            if isinstance(step, ir.Exit):
                self._exit(instance, step, joins, block is instance.function.body)
            else:
                yield from self._let(instance, step, joins)
            if self._late and not self._catching_up:
                yield from self._catch_up()

    def _let(self, instance: Instance, let: ir.Let, joins: dict[ir.Jump, _Join]) -> Walk:
        expr = let.expr
        if isinstance(expr, ir.If | ir.Match | ir.Loop):
            if rewrite := self._by_types(instance, let):
                instance.rewrites[let] = rewrite
            else:
                yield from self._control(instance, let, self._operands(instance, let, expr), joins)
            return
        args = self._operands(instance, let, expr)
        if isinstance(expr, ir.Prim) and expr.op == GRADIENT and args:
            yield from self._apply(instance, let, args, value := ty.TypeVar())
            results = [self.prim(instance, let, args)]
            # The rule waits for the loss's rank, but the gradients' types need not.
            known = ty.TupleType((value, *(arg.type for arg in args[1:])))
            self._flow(known, results[0].type, "result", instance, let.span)
        elif isinstance(expr, ir.Prim):
            results = [self.prim(instance, let, args)]
            if expr.op == CUSTOM and len(args) == 4:
                yield from self._custom(instance, let, args, results[0])
        elif isinstance(expr, ir.Call):
            callee = instance.callees[let] = self._callee(instance, let, args)
            yield callee
            results = [callee.returned or Inferred(callee.result)]
        elif isinstance(expr, ir.Apply):
            results = [Inferred(ty.TypeVar())]
            params = getattr(self.solver.head(args[0].type), "params", ())
            for i, param in enumerate(params[: len(args) - 1], 1):
                self._in_order(args, i, param)
            yield from self._apply(instance, let, args, results[0].type)
        else:
            results = self._data(instance, let, args)
        if let not in instance.rewrites:
            for target, result in zip(let.targets, results, strict=True):
                self._define(instance, target, result, let.span)

    def _exit(
        self, instance: Instance, exit_: ir.Exit, joins: dict[ir.Jump, _Join], outermost: bool
    ) -> None:
        join = joins.get(exit_.jump)
        if join is not None and join.again is not None:
            instance.rewrites[exit_] = join.again(exit_)
            return
        args = self._operands(instance, exit_, exit_)
        if join is not None:
            only_exit = outermost and not join.first
            self._arrive(instance, exit_, args, join)
            if only_exit and not instance.group:
                weak = args[0].weak and instance.function.result is None
                instance.returned = Inferred(instance.result, args[0].static, args[0].cost, weak)

    def _by_types(self, instance: Instance, let: ir.Let) -> Rewrite | None:
        """What a branch or a loop means, if that is not what it says."""
        expr = let.expr
        if isinstance(expr, ir.Loop):
            return None if let in self._written_out else self._write_out(instance, let, expr)
        subject = self.value(instance, expr.args[0])
        type_ = self.solver.head(subject.type)
        if not isinstance(expr, ir.If):
            if expr.args[0] not in instance.cursors:
                return None
            if (found := rewrites.next_item(let, len(type_.fields))) is not None:
                instance.cursors.add(found[1])
            return found and found[0]
        is_list, is_open = element_of(type_) is not None, isinstance(type_, ty.TypeVar)
        if is_list or isinstance(type_, ty.TupleType) or (is_open and self.solver.lenient):
            return rewrites.on_truth(let, is_list)
        with contextlib.suppress(Wait):
            is_bool = self.solver.head(getattr(type_, "dtype", None)) == ty.bool_
            if is_bool and subject.static and isinstance(known := subject.static(), Dim):
                side = expr.otherwise if known == 0 else expr.then
                self._decide(*side.exit.args)
                return rewrites.taken(let, side)
        return None

    def _write_out(self, instance: Instance, let: ir.Let, loop: ir.Loop) -> Rewrite | None:
        """A loop over a tuple has all of its steps written out, and a `peeled` one its first."""
        tuples = [instance.values[a].type for a in loop.args if a in instance.cursors]  # type: ignore[index]
        numbers = [
            i
            for i, (param, arg) in enumerate(zip(loop.params, loop.args, strict=True))
            if param.name and self._is_number(self.value(instance, arg))
        ]
        if not tuples and numbers:
            self.from_numbers.setdefault(let.span, [])
        if not tuples and not (numbers and let.span in self.peeled):
            return None
        budget = iter(
            range(_MOST_COPIES * len(self.solver.head(tuples[0]).fields) if tuples else 0)
        )

        def again(exit_: ir.Exit) -> Rewrite:
            if not tuples:
                self.from_numbers[let.span] += (
                    self.value(instance, exit_.args[i]).type for i in numbers
                )
                rest = rewrites.remaining_steps(let, exit_.args)
                self._written_out[rest.lets[0]] = None
                return rest
            if next(budget, None) is None:
                message = "a loop over a tuple is written out, which `continue` makes too long"
                hint = "put the rest of the step under an `if`"
                raise error("limit", message, let.span, hint=hint)
            body = rewrites.step(loop, exit_.args, let.span)
            return Rewrite(body.lets, body.exit)

        once = replace(let, expr=ir.Loop((), (), rewrites.step(loop, loop.args, let.span)))
        self._written_out[once] = again
        return Rewrite([once])

    def _is_number(self, value: Inferred) -> bool:
        """A scalar that has no dtype of its own yet."""
        type_ = self.solver.head(value.type)
        if not isinstance(type_, ty.TensorType) or self.solver.shape(type_.extent) != ty.SCALAR:
            return False
        dtype = self.solver.head(type_.dtype)
        return isinstance(dtype, ty.DTypeVar) and dtype.default in (None, dt.PYTHON_INT)

    def _in_order(self, args: list[Inferred], position: int, wanted: ty.Type) -> ty.Type:
        """The type of an operand, whose records are rebuilt in the order that `wanted` has."""

        def ordered(given: ty.Type, like: ty.Type) -> ty.Type:
            a, b = self.solver.head(given), self.solver.head(like)
            if not (type(a) is type(b) is ty.TupleType) or len(a.fields) != len(b.fields):
                return given
            if set(a.names or ()) != set(b.names or ()):
                return given
            places = dict(zip(a.names or range(len(a.fields)), a.fields, strict=True))
            fields = [places[key] for key in b.names or range(len(b.fields))]
            made = list(map(ordered, fields, b.fields))
            same = a.names == b.names and all(map(operator.is_, made, fields))
            return given if same else ty.TupleType(tuple(made), b.names, a.origin)

        if (type_ := ordered(args[position].type, wanted)) is not args[position].type:
            args[position] = Inferred(type_)
        return type_

    def _operands(
        self, instance: Instance, site: ir.Let | ir.Exit, user: ir.Expr | ir.Exit
    ) -> list[Inferred]:
        """With each of Python's numbers among them converted for this one use."""
        args = instance.operands[site] = [self.value(instance, atom) for atom in user.args]
        if isinstance(user, ir.Prim):
            given = zip(user.args, args, strict=True)
            self.conversions.note(user.op, [arg for atom, arg in given if type(atom) is ir.Var])
        kinds = [self.conversions.kind(arg) for arg in args]
        if not any(kinds):
            return args
        use, wanted = PASSED, {"number"}
        if isinstance(user, ir.Prim):
            use, op = user.op, REGISTRY[user.op]
            if op.family is Family.ELEMENTWISE and use not in ("astype", "as_float"):
                pairs = zip(kinds, user.args, strict=True)
                of_sizes = all(k == "size" or (k and type(a) is ir.Const) for k, a in pairs)
                if not of_sizes or dt.INT64 not in op.allowed or not all(a.weak for a in args):
                    wanted.add("size")
            if use in ARITHMETIC and all(kinds):
                wanted.add("tensor")
        elif isinstance(user, ir.Match):
            use = "match"
        elif self.hands_on_sizes and _joins(instance, user, self.cycles):
            wanted.add("size")

        def undo(given: Inferred, made: Inferred) -> None:
            rule = self._rules.get((instance, site))
            if rule is None:
                self._flow(given.type, made.type, "branch", instance, site.span, "this value")
            else:
                args[args.index(made)] = given
                self.solver.schedule(rule)

        for i, (atom, kind) in enumerate(zip(user.args, kinds, strict=True)):
            if kind in wanted and isinstance(atom, ir.Var):
                origin = Origin(instance.place(atom.span))
                args[i] = self.conversions.converted(args[i], use, origin, partial(undo, args[i]))
        return args

    def _apply(
        self, instance: Instance, let: ir.Let, args: list[Inferred], result: ty.Type
    ) -> Walk:
        wanted = ty.FuncType(tuple(arg.type for arg in args[1:]), result)
        self._flow(args[0].type, wanted, "call", instance, let.span)
        if delayed := self._delayed.pop(id(self.solver.head(args[0].type)), None):
            yield delayed[1]

    def _custom(
        self, instance: Instance, let: ir.Let, args: list[Inferred], result: Inferred
    ) -> Walk:
        (value, forward, backward, given), residual = args, Inferred(ty.TypeVar())
        yield from self._apply(instance, let, [value, given], result.type)
        pair = ty.TupleType((result.type, residual.type))
        yield from self._apply(instance, let, [forward, given], pair)
        yield from self._apply(instance, let, [backward, given, residual, result], ty.TypeVar())

    def _arrive(
        self, instance: Instance, exit_: ir.Exit, args: list[Inferred], join: _Join
    ) -> None:
        spans = []
        for i, (atom, arg) in enumerate(zip(exit_.args, args, strict=True)):
            # A variable set inside the branch or the loop is best shown where it was set.
            inside = atom.span.file == join.span.file and atom.span.line >= join.span.line
            at_exit = exit_.jump is ir.Jump.RETURN or isinstance(atom, ir.Weight)
            spans.append(atom.span if inside and not at_exit else exit_.span)
            other = None
            if join.first and join.first[i] != spans[-1]:
                what = "it starts here" if join.place == "loop" else "the other branch"
                other = Label(join.first[i], what)
            if join.numbers is not None and self._is_number(arg):
                join.numbers.append((exit_, i))
                continue
            given = self._in_order(args, i, join.types[i])
            if join.place == "loop":
                given = self.growth.going_on(join.span, i, given, join.types[i])
            self._flow(given, join.types[i], join.place, instance, spans[-1], join.names[i], other)
        join.first = join.first or spans

    def _spread(self, instance: Instance, join: _Join) -> None:
        """A number that meets a tensor is repeated to its shape."""
        for exit_, i in join.numbers or ():
            args, wanted = instance.operands[exit_], self.solver.head(join.types[i])
            if isinstance(wanted, ty.TensorType) and self.solver.shape(wanted.extent) != ty.SCALAR:
                args[i] = Inferred(
                    ty.TensorType(wanted.extent, self.solver.head(args[i].type).dtype)
                )
            self._flow(args[i].type, wanted, join.place, instance, exit_.span, join.names[i])

    def _join(
        self, instance: Instance, place: str, variables: Sequence[ir.Var], span: Span
    ) -> _Join:
        for var in variables:
            instance.values[var] = Inferred(self._declared(instance, var))
        names = [f"`{var.name}`" if var.name else "the result" for var in variables]
        return _Join(place, names, [instance.values[var].type for var in variables], span)

    def _control(
        self, instance: Instance, let: ir.Let, args: list[Inferred], joins: dict[ir.Jump, _Join]
    ) -> Walk:
        after = self._join(instance, "branch", let.targets, let.span)
        around = joins.get(ir.Jump.BREAK)
        if let.span in self.peeled or (around and around.numbers is not None):
            after.numbers = []
        yield from self._sides(instance, let, args, joins, after)
        self._spread(instance, after)

    def _sides(
        self,
        instance: Instance,
        let: ir.Let,
        args: list[Inferred],
        joins: dict[ir.Jump, _Join],
        after: _Join,
    ) -> Walk:
        expr = let.expr
        if isinstance(expr, ir.Loop):
            again = self._join(instance, "loop", expr.params, let.span)
            again.again = self._written_out.get(let)
            types = [type(self.solver.head(arg.type)) for arg in args]
            # What it runs over may turn out to be a tuple, and then another tuple may grow in it.
            is_open = (
                self.solver.lenient and not self.solver.knows_arguments and ty.TypeVar in types
            )
            for i, (arg, wanted, name) in enumerate(
                zip(args, again.types, again.names, strict=True)
            ):
                if not is_open or types[i] is not ty.TupleType:
                    given = self.growth.entering(let.span, i, arg.type, again.types[i])
                    self._flow(given, wanted, "annotation", instance, let.span, name)
            again.first = [atom.span for atom in expr.args]
            inner = {ir.Jump.BREAK: after, ir.Jump.CONTINUE: again}
            yield from self._block(instance, expr.body, {**joins, **inner})
            return
        joins = {**joins, ir.Jump.YIELD: after}
        if isinstance(expr, ir.If):
            self._flow(args[0].type, ty.BOOL, "condition", instance, let.span)
            yield from self._block(instance, expr.then, joins)
            yield from self._block(instance, expr.otherwise, joins)
            return
        assert isinstance(expr, ir.Match)
        fits = True
        for arm in expr.arms:
            fits &= self._pattern(instance, arm.pattern, args[0].type if fits else ty.TypeVar())
            yield from self._block(instance, arm.body, joins)

    def _pattern(self, instance: Instance, pattern: ir.Pattern, subject: ty.Type) -> bool:
        match pattern:
            case ir.Var():
                self._define(instance, pattern, Inferred(subject), pattern.span)
            case ir.Alias():
                self._pattern(instance, pattern.var, subject)
                return self._pattern(instance, pattern.pattern, subject)
            case ir.Const():
                (value,) = instance.operands[pattern] = [self.value(instance, pattern)]
                return self._flow(subject, value.type, "pattern", instance, pattern.span)
            case ir.Destructure(constructor, fields):
                origin = Origin(instance.place(pattern.span))
                known = self.solver.head(subject)
                wanted: ty.Type
                if constructor is None:
                    names = getattr(known, "names", None)
                    wanted = ty.TupleType(tuple(ty.TypeVar() for _ in fields), names, origin)
                    types = wanted.fields
                else:
                    wanted = self._fresh_data(constructor.data, origin)
                    types = wanted.fields(constructor)
                fits = self._flow(subject, wanted, "pattern", instance, pattern.span)
                inner = [self._pattern(instance, f, t) for f, t in zip(fields, types, strict=True)]
                return fits and all(inner)
        return True

    def _fresh_data(self, data: ty.DataDef, origin: Origin) -> ty.DataType:
        sizes = tuple(Dim.of(DimVar(size.name)) for size in data.complete().sizes)
        args = tuple(ty.TypeVar() for _ in data.params)
        return ty.DataType(data, args, ty.Shape(sizes) if sizes else None, origin)

    def _data(self, instance: Instance, let: ir.Let, args: list[Inferred]) -> list[Inferred]:
        expr, origin = let.expr, Origin(instance.place(let.span))
        if isinstance(expr, ir.Copy):
            return args
        if isinstance(expr, ir.Pack):
            packed = Inferred(ty.TupleType(tuple(arg.type for arg in args), expr.names, origin))
            packed.cost += sum(arg.cost for arg in args if arg.static)
            if any(arg.static for arg in args) and packed.cost < _MOST_STATIC_COST:
                packed.static = lambda: tuple(arg.static() if arg.static else None for arg in args)
            packed.weak = bool(args) and all(arg.weak for arg in args)
            return [packed]
        if isinstance(expr, ir.Unpack):
            (whole,) = args
            known = self.solver.head(whole.type)
            fields: tuple[ty.Type, ...] = tuple(ty.TypeVar() for _ in let.targets)
            if isinstance(known, ty.TupleType) and len(known.fields) == len(fields):
                fields = known.fields
            else:
                self._unpack(instance, let, whole.type, fields)
            return [item_of(whole, i, type_) for i, type_ in enumerate(fields)]
        if isinstance(expr, ir.Construct):
            constructor = expr.constructor
            made = self._fresh_data(constructor.data, origin)
            named = enumerate(zip(made.fields(constructor), constructor.field_names, strict=True))
            # Last field first: the list that is extended then decides, and the new item must fit.
            for i, (field_type, name) in reversed(list(named)):
                subject, given = (
                    f"`{name}` of `{constructor.name}`",
                    self._in_order(args, i, field_type),
                )
                if not self._flow(given, field_type, "field", instance, let.span, subject):
                    return [Inferred(ty.TypeVar())]
            return [Inferred(made)]
        assert isinstance(expr, ir.Closure)
        callee = instance.callees[let] = self._callee(instance, let, args)
        instance.closures[let.targets[0]] = expr
        rest = callee.function.params[len(args) :]
        closure = ty.FuncType(tuple(callee.values[param].type for param in rest), callee.result)
        self._delayed[id(closure)] = (closure, callee)
        return [Inferred(closure)]

    def _unpack(
        self, instance: Instance, let: ir.Let, whole: ty.Type, fields: tuple[ty.Type, ...]
    ) -> None:
        """A record unpacks as a tuple does, so this waits to learn which it is given."""

        def finish() -> None:
            known, count = self.solver.head(whole), f"{len(fields)} names"
            if isinstance(known, ty.TupleType) and len(known.fields) == len(fields):
                for field_type, wanted in zip(known.fields, fields, strict=True):
                    self._flow(field_type, wanted, "result", instance, let.span)
            elif isinstance(known, ty.TensorType) or element_of(known) is not None:
                self._rewritten(instance, let, rewrites.unpacked(let))
            else:
                self._flow(whole, ty.TupleType(fields), "unpack", instance, let.span, count)

        if isinstance(unknown := self.solver.head(whole), ty.TypeVar):
            self._unpacking.append((unknown, job := Once(finish)))
            self.solver.waiting[unknown].append(job)
        else:
            finish()

    def _assume_tuples(self) -> None:
        """What is unpacked and still unknown is a tuple, unless a field of it is read by name."""
        unpacking, self._unpacking = self._unpacking, []
        for whole, job in unpacking:
            others = self.solver.waiting.get(self.solver.head(whole), ())
            if not any(isinstance(rule, Rule) and rule.op.name == "field" for rule in others):
                job.run()

    def prim(self, instance: Instance, let: ir.Let, args: list[Inferred]) -> Inferred:
        assert isinstance(let.expr, ir.Prim)
        op = REGISTRY[let.expr.op]
        weak = (
            op.name in MEASURES
            or op.name == "python_int"
            or (op.name == "getitem" and bool(args) and args[0].weak)
        )
        weak |= op.name in ARITHMETIC and all(map(self.conversions.kind, args))
        rule = self._rules[instance, let] = Rule(
            self.reporter, instance, let, args, self._operator_means
        )
        rule.run()
        self.solver.settle()
        result = Inferred(rule.result, weak=weak)
        if let in instance.rewrites:
            return result
        if op.name in MARKERS and not rule.failed:
            return args[0]
        known = any if op.family is Family.STRUCTURE else all
        if op.static is not None and (op.name in MEASURES or known(arg.static for arg in args)):
            cost = 1 if op.name in MEASURES else 1 + sum(arg.cost for arg in args)
            if cost < _MOST_STATIC_COST:
                result.static, result.cost = rule.value, cost
        return result


def _joins(instance: Instance, user: ir.Expr | ir.Exit, cycles: Collection[str]) -> bool:
    """Whether its operands go in a tuple, or meet others that come to the same place."""
    if isinstance(user, ir.Exit):
        return user is not instance.function.body.exit or bool(instance.group)
    if isinstance(user, ir.Call):
        return user.function in cycles
    return isinstance(user, ir.Loop | ir.Pack)


class TooManyInstances(Error):
    def __init__(self, span: Span) -> None:
        message = f"this program uses its functions in more than {MOST_INSTANCES} different ways"
        super().__init__(*error("limit", message, span, hint="use a loop").diagnostics)
