"""Lowers a program to control code, and that to source text.

Arguments and results pass through the workspace's registers, and the receiver owns their
references. A closure is a cell whose tag names its function, so applying one is a switch.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from relayish import limits
from relayish.backend import control as c
from relayish.backend import layout, memory, tasks
from relayish.backend import words as w
from relayish.backend.builder import Builder, taken
from relayish.backend.kernels import heap, lists, signals
from relayish.backend.layout import Held
from relayish.backend.operators import LOWERINGS, Use, elementwise
from relayish.backend.source import SourcePrinter
from relayish.backend.unit import Unit
from relayish.backend.words import WS, Term, Word
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.lists import CONS
from relayish.passes import frames, traits
from relayish.passes.loops import push_returns

Joins = dict[ir.Jump, Sequence[ir.Var]]
_TOO_DEEP = (
    "calls are nested too deeply, or there is not enough memory for them "
    f"({limits.NATIVE_DEPTH.advice})"
)


def lower(program: ir.Program, unit: Unit, outer: ty.FuncType) -> list[str]:
    """The lines that define every function, ending with `main`, whose callers see `outer`."""
    closures = _Closures(program)
    lines: list[str] = []
    entries: dict[str, Term] = {}
    partner = w.apply("load", WS, heap.PARTNER)
    for kernel in (heap.begin, heap.allocate, heap.release):
        unit.kernel(kernel)
    if not unit.target.standalone:
        unit.kernel(signals.handle_signals)
    for number, group in enumerate(walk.components(program.entry, closures.callees)):
        is_entry = program.entry in group
        if program.functions[group[0]].attrs.get("fused") and not is_entry:
            continue
        recursive = len(group) > 1 or group[0] in closures.callees(group[0])
        cycle, count, procedures = group if recursive else [], [0], []
        for name in group:
            lowering = _Function(unit, program, closures, cycle)
            lowering.count = count
            seen_as = outer if name == program.entry else None
            procedures.append(lowering.procedure(program.functions[name], seen_as))
            if is_entry and not recursive and not unit.target.standalone:
                lowering.set_results_apart(procedures[-1])
            unit.block_bytes += memory.manage(procedures[-1], cycle, unit.reserve)
        title = "main" if is_entry else f"function_{number}"
        opening = [w.apply("begin", ws) for ws in (WS, *[partner] * bool(unit.tasks))]
        lines += [
            "",
            "",
            *SourcePrinter(procedures, recursive, entries).function(
                title, opening if is_entry else []
            ),
        ]
        if program.functions[group[0]].attrs.get("task"):
            unit.tasks[group[0]] = title
        entries.update((name, w.apply(title, WS, state)) for state, name in enumerate(group))
    return lines


class _Closures:
    """Every way in which the program makes a closure, and which of them an application may meet."""

    def __init__(self, program: ir.Program) -> None:
        self.program = program
        self.tags: dict[tuple[str, int], int] = {}
        for function in program.functions.values():
            for let in walk.all_lets(function.body):
                if isinstance(let.expr, ir.Closure):
                    self.tags.setdefault((let.expr.function, len(let.expr.args)), len(self.tags))

    def cell(self, name: str, given: int) -> layout.Cell:
        params = self.program.functions[name].params[:given]
        return layout.cell_of(tuple(map(ir.type_of, params)), self.tags[name, given])

    def candidates(self, type_: ty.Type) -> Iterator[tuple[str, int]]:
        for name, given in self.tags:
            function = self.program.functions[name]
            own = ty.FuncType(
                tuple(map(ir.type_of, function.params[given:])), function.result or ty.NEVER
            )
            if ty.without_sizes(own) == ty.without_sizes(type_):
                yield name, given

    def callees(self, name: str) -> list[str]:
        found = []
        for let in walk.all_lets(self.program.functions[name].body):
            if isinstance(let.expr, ir.Call):
                found.append(let.expr.function)
            elif isinstance(let.expr, ir.Apply):
                found += (callee for callee, _ in self.candidates(ir.type_of(let.expr.args[0])))
        return found


def _only_readers(body: ir.Block, uses: Counter[ir.Atom]) -> dict[object, str]:
    """See `Builder.only_reader`. The fields of a tuple are read by what reads the tuple."""
    made = traits.definitions(body)
    found: dict[object, str] = {}
    for let in made.values():
        read = list(let.expr.args[:1]) if isinstance(let.expr, ir.Prim) else []
        for atom in read:
            if uses[atom] == 1 and atom in made and isinstance(let.expr, ir.Prim):
                found[source := made[atom].expr] = let.expr.op
                read += source.args if isinstance(source, ir.Pack) else ()
    return found


def _tuple_type(variables: Sequence[ir.Var]) -> ty.TupleType:
    return ty.TupleType(tuple(map(ir.type_of, variables)))


def _fixed_words(type_: ty.Type) -> list[int | None]:
    """For each word of a value, the constant that its type makes it, if any."""
    if isinstance(type_, ty.TupleType):
        return [word for field in type_.fields for word in _fixed_words(field)]
    if isinstance(type_, ty.TensorType) and type_.rank:
        return [None, None, *(size.value for size in type_.shape)]
    return [None] * len(layout.references(type_))


class _Function(Builder):
    def __init__(
        self, unit: Unit, program: ir.Program, closures: _Closures, cycle: list[str]
    ) -> None:
        super().__init__(unit)
        self.program, self.closures, self.cycle = program, closures, cycle
        self.env: dict[ir.Atom, Held] = {}
        self.returns: ty.Type = ty.NEVER
        self.returned: set[str] = set()
        self.tasks: dict[ir.Atom, Callable[[], Held]] = {}

    def procedure(self, function: ir.Function, outer: ty.FuncType | None) -> c.Procedure:
        self.span = function.span
        self.returns = outer.result if outer else function.result or ty.NEVER
        self.title, self.uses = frames.title(function), walk.use_counts(function.body)
        self.only_reader = _only_readers(function.body, self.uses)
        with self.nested() as statements:
            inner = _tuple_type(function.params)
            whole = ty.TupleType(outer.params) if outer else inner
            given = self.read(WS, self.registers(whole), whole, None)
            self.define(function.params, self.as_type(given, inner))
            exit_ = self.run(push_returns(function.body), {})
        return c.Procedure(function.name, c.Block(statements, exit_), self.owned, self.lenders)

    def set_results_apart(self, procedure: c.Procedure) -> None:
        """A tensor that is made outside any loop, and returned, needs no copying afterwards."""
        blocks = [procedure.body]
        for block in blocks:
            for line in block.statements:
                if isinstance(line, c.Switch):
                    blocks += line.arms
                elif isinstance(line, c.Do) and line.result in self.returned:
                    match line.word:
                        case Term("need", (_, site, Term("allocate", args))):
                            apart = self.call(heap.allocate_result, *args)
                            line.word = w.apply("need", WS, site, apart)

    def lookup(self, atom: ir.Atom) -> Held:
        if isinstance(atom, ir.Var):
            return self.env[atom]
        return (
            layout.to_word(atom.value) if isinstance(atom, ir.Const) else self.constant(atom.value)
        )

    def values(self, atoms: Sequence[ir.Atom]) -> tuple[Held, ...]:
        return tuple(map(self.lookup, atoms))

    def define(self, variables: Sequence[ir.Var], values: Held) -> None:
        assert isinstance(values, tuple)
        for var, value in zip(variables, values, strict=True):
            self.env[var] = self.conform(value, ir.type_of(var))

    def joined(self, variables: Sequence[ir.Var]) -> tuple[list[str], Held]:
        """New variables for the words of a loop's or a branch's values that are not constant."""
        names: list[str] = []
        values = []
        for var in variables:
            type_, words = ir.type_of(var), list[Word]()
            self.label = var.name
            for fixed, counted in zip(_fixed_words(type_), layout.references(type_), strict=True):
                names += [self.fresh()] if fixed is None else []
                self.owned.update(names[-1:] if counted else ())
                words.append(w.named(names[-1]) if fixed is None else fixed)
            values.append(self.assemble(iter(words), type_))
        self.label = ""
        return names, tuple(values)

    def passing(self, jump: ir.Jump, values: Held, to: Sequence[ir.Var]) -> c.Exit:
        whole = _tuple_type(to)
        words = self.flatten(values, whole)
        counted = (word for word, flag in zip(words, layout.references(whole), strict=True) if flag)
        moving = (
            word for word, fixed in zip(words, _fixed_words(whole), strict=True) if fixed is None
        )
        return c.Exit(jump, tuple(moving), taken(counted))

    def fail(self, code: str, message: str) -> c.Exit:
        self.check(0, code, message.replace("{", "{{").replace("}", "}}"))
        return c.Exit(ir.Jump.RAISE)

    def run(self, block: ir.Block, joins: Joins) -> c.Exit:
        exit_ = block.exit
        for let in block.lets:
            self.span, self.label = let.span, let.targets[0].name if len(let.targets) == 1 else ""
            expr = let.expr
            is_tail = (
                let is block.lets[-1] and exit_.jump is ir.Jump.RETURN and exit_.args == let.targets
            )
            if isinstance(expr, ir.If | ir.Match):
                self.branch(let, joins)
            elif isinstance(expr, ir.Loop):
                self.loop(let, expr)
            elif isinstance(expr, ir.Apply):
                self.apply(let, is_tail)
                if is_tail:
                    return c.Exit(ir.Jump.NONE)
            elif isinstance(expr, ir.Call) and is_tail and expr.function in self.cycle:
                return self.tail_call(expr.function, self.values(expr.args))
            elif isinstance(expr, ir.Call) and expr.function in self.unit.tasks:
                self.tasks[let.targets[0]] = tasks.start(
                    self, self.program.functions[expr.function], self.values(expr.args)
                )
            elif isinstance(expr, ir.Unpack) and expr.args[0] in self.tasks:
                self.define(let.targets, self.tasks.pop(expr.args[0])())
            elif isinstance(expr, ir.Unpack):
                self.define(let.targets, self.lookup(expr.args[0]))
            else:
                self.define(let.targets, (self.value(expr, ir.type_of(let.targets[0])),))
        self.span, self.label = exit_.span, ""
        if exit_.jump is ir.Jump.RAISE:
            return self.fail("raised", exit_.message)
        if exit_.jump is ir.Jump.RETURN:
            return self.give(self.lookup(exit_.args[0]))
        if exit_.jump is ir.Jump.NONE:
            return c.Exit(ir.Jump.NONE)
        return self.passing(exit_.jump, self.values(exit_.args), joins[exit_.jump])

    def send(self, value: Held, type_: ty.Type) -> None:
        self.write(WS, self.registers(type_), self.flatten(value, type_), type_)

    def as_type(self, value: Held, type_: ty.Type) -> Held:
        if isinstance(value, tuple):
            return tuple(map(self.as_type, value, ty.children(type_)))
        return self.converted(value, type_.element) if isinstance(type_, ty.TensorType) else value

    def give(self, value: Held) -> c.Exit:
        words = self.flatten(self.as_type(value, self.returns), self.returns)
        self.write(WS, self.registers(self.returns), words, self.returns)
        pairs = zip(words, words[1:], strict=False)
        whole = (a for a, b in pairs if isinstance(a, Term) and b == w.add(a, heap.HEADER))
        self.returned.update(owner.op for owner in whole)
        return c.Exit(ir.Jump.RETURN)

    def value(self, expr: ir.Expr, type_: ty.Type) -> Held:
        if isinstance(expr, ir.Prim):
            return LOWERINGS[expr.op](Use(self, expr, type_, self.lookup))
        args = self.values(expr.args)
        if isinstance(expr, ir.Call):
            return self.invoke(expr.function, args)
        if isinstance(expr, ir.Construct):
            assert isinstance(type_, ty.DataType)
            return (
                self.cell(layout.constructor_cell(type_, expr.constructor), args)
                if args
                else expr.constructor.tag
            )
        if isinstance(expr, ir.Closure):
            return (
                self.cell(self.closures.cell(expr.function, len(args)), args)
                if args
                else self.closures.tags[expr.function, 0]
            )
        return args if isinstance(expr, ir.Pack) else args[0]

    def invoke(self, name: str, args: tuple[Held, ...]) -> Held:
        callee = self.program.functions[name]
        if callee.attrs.get("fused"):
            self.define(callee.params, args)
            *steps, results = callee.body.lets
            return elementwise.group(self, steps, results.expr.args, self.lookup)
        self.send(args, _tuple_type(callee.params))
        self.statements.append(c.Invoke(name, self.site("limit", _TOO_DEEP)))
        result = callee.result or ty.NEVER
        return self.read(WS, self.registers(result), result, None)

    def tail_call(self, name: str, args: tuple[Held, ...]) -> c.Exit:
        self.send(args, _tuple_type(self.program.functions[name].params))
        return c.Exit(ir.Jump.RETURN, callee=name)

    def fields(self, subject: Word, cell: layout.Cell) -> tuple[Held, ...]:
        if not isinstance(subject, Term):
            subject = self.let(subject, pure=True)
        return self.read(subject, cell.slots, ty.TupleType(cell.fields), subject)  # type: ignore[return-value]

    def apply(self, let: ir.Let, is_tail: bool) -> None:
        closure, *args = self.values(let.expr.args)
        assert isinstance(closure, int | Term)
        tag = self.let(w.apply("tag", closure), pure=True)
        conditions: list[Word] = []
        arms = []
        for name, given in self.closures.candidates(ir.type_of(let.expr.args[0])):
            conditions.append(w.compare(tag, "==", self.closures.tags[name, given]))
            with self.nested() as statements:
                full = (*self.fields(closure, self.closures.cell(name, given)), *args)
                if is_tail and name in self.cycle:
                    exit_ = self.tail_call(name, full)
                elif is_tail:
                    exit_ = self.give(self.invoke(name, full))
                else:
                    exit_ = self.passing(ir.Jump.YIELD, (self.invoke(name, full),), let.targets)
            arms.append(c.Block(statements, exit_))
        with self.nested() as statements:
            arms.append(c.Block(statements, self.fail("raised", "no function of this type exists")))
        self.finish(let, conditions, arms)

    def finish(self, let: ir.Let, conditions: list[Word], arms: list[c.Block]) -> None:
        names, values = self.joined(let.targets)
        self.statements.append(c.Switch(conditions[: len(arms) - 1], arms, names))
        self.define(let.targets, values)

    def branch(self, let: ir.Let, joins: Joins) -> None:
        expr, joins = let.expr, {**joins, ir.Jump.YIELD: let.targets}
        subject, type_ = self.lookup(expr.args[0]), ir.type_of(expr.args[0])
        assert isinstance(subject, int | Term)
        patterns = [arm.pattern for arm in expr.arms] if isinstance(expr, ir.Match) else []
        conditions: list[Word] = (
            [self.test(subject, type_, p) for p in patterns[:-1]] if patterns else [subject]
        )
        arms = []
        for number, body in enumerate(walk.blocks_of(expr)):
            with self.nested() as statements:
                if patterns and isinstance(pattern := patterns[number], ir.Destructure):
                    self.span = let.span
                    is_spent = expr.args[0] in joins.get(ir.Jump.CONTINUE, ())
                    is_spent &= self.uses[expr.args[0]] == 1
                    self.destructure(subject, type_, pattern, is_spent)
                arms.append(c.Block(statements, self.run(body, joins)))
        self.finish(let, conditions, arms)

    def test(self, subject: Word, type_: ty.Type, pattern: ir.Pattern) -> Word:
        if isinstance(pattern, ir.Destructure) and pattern.constructor is not None:
            tag = w.apply("tag", subject) if pattern.fields else subject
            return w.compare(tag, "==", pattern.constructor.tag)
        assert isinstance(pattern, ir.Const) and isinstance(type_, ty.TensorType)
        definition = f"scalar('equal', {(type_.element,) * 2}, None)"
        return self.helper(
            f"equal_{type_.element}", definition, subject, layout.to_word(pattern.value)
        )

    def destructure(
        self, subject: Word, type_: ty.Type, pattern: ir.Destructure, is_spent: bool
    ) -> None:
        assert isinstance(type_, ty.DataType) and pattern.constructor is not None
        fields = self.fields(subject, layout.constructor_cell(type_, pattern.constructor))
        if pattern.constructor is CONS and (rank := layout.item_rank(type_)) >= 0:
            rest = self.call(lists.advance if is_spent else lists.tail, WS, subject, rank)
            fields = (fields[0], self.new(rest, pure=True))
        self.define(walk.pattern_vars(pattern), fields)

    def loop(self, let: ir.Let, loop: ir.Loop) -> None:
        first = self.passing(ir.Jump.CONTINUE, self.values(loop.args), loop.params)
        params, values = self.joined(loop.params)
        self.define(loop.params, values)
        with self.nested() as statements:
            exit_ = self.run(loop.body, {ir.Jump.BREAK: let.targets, ir.Jump.CONTINUE: loop.params})
        results, values = self.joined(let.targets)
        self.statements.append(c.Repeat(params, first, c.Block(statements, exit_), results))
        self.define(let.targets, values)
