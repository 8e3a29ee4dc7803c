"""Walks a program from its entry and gives every variable of every call a type.

Polymorphism is by instance: each call from outside a recursive cycle walks the callee afresh, with
the argument types already in place, so a clash shows at the operator that has it, however deep.
Inside a cycle, functions are monomorphic. A function value is walked when it is first applied.
Calls are followed on an explicit stack.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from relayish.diagnostics import Diagnostic, Error, Label, Origin, Span, error
from relayish.ir import collector, walk
from relayish.ir import dtypes as dt
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.data import with_origin
from relayish.ir.dims import Dim, DimVar
from relayish.ops.differential import GRADIENT
from relayish.ops.record import REGISTRY, Family
from relayish.ops.structure import MEASURES
from relayish.typeinfer.conversions import ARITHMETIC, PASSED, Conversion, Conversions, Floats
from relayish.typeinfer.exhaustive import check_matches
from relayish.typeinfer.instance import Inferred, Instance
from relayish.typeinfer.reports import Reporter
from relayish.typeinfer.rules import Rule
from relayish.typeinfer.solver import Clash, Once, Solver, Wait, default_dtype
from relayish.typeinfer.values import instantiate, item_of, literal

Walk = Iterator[Instance]
MOST_INSTANCES = 50_000
_SHARE_AFTER = 32  # instances of one function, before calls with equal types begin to share one
_MOST_STATIC_COST = 120


@dataclass
class _Join:
    """Where the values of an exit go."""

    place: str
    names: list[str]
    types: list[ty.Type]
    span: Span
    first: list[Span] = field(default_factory=list)


class Inference:
    hands_on_sizes = True
    """Whether a size is still a Python int after a branch, a loop or a recursive call."""

    def __init__(
        self, program: ir.Program, solver: Solver | None = None, open_floats: Floats = "none"
    ) -> None:
        self.program = program
        self.solver = solver or Solver()
        self.conversions = Conversions(self.solver, open_floats)
        self.reporter = Reporter(self.solver)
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

    @collector.paused()
    def run(self, name: str, args: Sequence[Inferred | None], site: Span) -> Instance:
        """Infer `name` called on `args`. For None, the named sizes of its annotation are rigid."""
        root = Instance(self.program.functions[name], None, site)
        self._rigid = root if all(arg is None for arg in args) else None
        self.solver.knows_arguments = all(arg is not None for arg in args)
        self._start(root, args)
        pending = [root]
        while pending:
            stack = [self._walk(pending.pop())]
            while stack:
                callee = next(stack[-1], None)
                if callee is None:
                    stack.pop()
                else:
                    stack.append(self._walk(callee))
            if not self._delayed:
                self._assume_tuples()
            else:
                pending.append(self._delayed.pop(next(iter(self._delayed)))[1])
        return root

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
        return literal(atom.value, Origin(instance.place(atom.span)))

    def _start(self, instance: Instance, args: Sequence[Inferred | None]) -> None:
        """Give a new instance its parameters. Those past the end of `args` are not known yet."""
        function, caller = instance.function, instance.caller or instance
        cycle = self.cycles.get(function.name)
        if cycle:
            instance.group[function.name] = instance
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
            for arg, param in zip(args, function.params, strict=False):
                place = "loop" if param.type is None else "argument"
                wanted = callee.values[param].type
                self._flow(arg.type, wanted, place, caller, let.span, f"`{param.name}`")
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
        self.steps += len(block.lets)
        for let in block.lets:
            expr = let.expr
            args = self._operands(instance, let, expr)
            if isinstance(expr, ir.Prim) and expr.op == GRADIENT and args:
                yield from self._apply(instance, let, args, value := ty.TypeVar())
                results = [self.prim(instance, let, args)]
                # The rule waits for the loss's rank, but the gradients' types need not.
                known = ty.TupleType((value, *(arg.type for arg in args[1:])))
                self._flow(known, results[0].type, "result", instance, let.span)
            elif isinstance(expr, ir.Prim):
                results = [self.prim(instance, let, args)]
            elif isinstance(expr, ir.If | ir.Match | ir.Loop):
                yield from self._control(instance, let, args, joins)
                continue
            elif isinstance(expr, ir.Call):
                callee = instance.callees[let] = self._callee(instance, let, args)
                yield callee
                results = [callee.returned or Inferred(callee.result)]
            elif isinstance(expr, ir.Apply):
                results = [Inferred(ty.TypeVar())]
                yield from self._apply(instance, let, args, results[0].type)
            else:
                results = self._data(instance, let, args)
            for target, result in zip(let.targets, results, strict=True):
                self._define(instance, target, result, let.span)
        exit_ = block.exit
        args = self._operands(instance, exit_, exit_)
        if exit_.jump in joins:
            function = instance.function
            only_exit = block is function.body and not joins[exit_.jump].first
            self._arrive(instance, exit_, args, joins[exit_.jump])
            if only_exit and not instance.group:
                weak = args[0].weak and function.result is None
                instance.returned = Inferred(instance.result, args[0].static, args[0].cost, weak)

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
            self._flow(
                arg.type, join.types[i], join.place, instance, spans[-1], join.names[i], other
            )
        join.first = join.first or spans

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
        expr = let.expr
        after = self._join(instance, "branch", let.targets, let.span)
        if isinstance(expr, ir.Loop):
            again = self._join(instance, "loop", expr.params, let.span)
            for arg, wanted, name in zip(args, again.types, again.names, strict=True):
                self._flow(arg.type, wanted, "annotation", instance, let.span, name)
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
            named = zip(args, made.fields(constructor), constructor.field_names, strict=True)
            # Last field first: the list that is extended then decides, and the new item must fit.
            for arg, field_type, name in reversed(list(named)):
                subject = f"`{name}` of `{constructor.name}`"
                if not self._flow(arg.type, field_type, "field", instance, let.span, subject):
                    return [Inferred(ty.TypeVar())]
            return [Inferred(made)]
        callee = instance.callees[let] = self._callee(instance, let, args)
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
        weak = op.name in MEASURES or (op.name == "getitem" and bool(args) and args[0].weak)
        weak |= op.name in ARITHMETIC and all(map(self.conversions.kind, args))
        rule = self._rules[instance, let] = Rule(self.reporter, instance, let, args)
        rule.run()
        self.solver.settle()
        result = Inferred(rule.result, weak=weak)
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
