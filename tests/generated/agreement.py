"""What must hold for any well-typed program. Each check gives the reference one more rival."""

import linecache
import sys
import types
from collections import Counter
from unittest import mock

import numpy as np

import relayish as ry
from relayish.backend.kernels import pool
from relayish.diagnostics import error
from relayish.driver.binding import Binding
from relayish.driver.checked import TO_INTERPRET
from relayish.driver.checked import check as check_call
from relayish.driver.compiled import version_for
from relayish.driver.interpreted import run_on
from relayish.interp.machine import Machine
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.data import fields_of
from relayish.ir.dims import UNKNOWN
from relayish.ops.record import Family
from relayish.passes import manager, pipeline, traits
from relayish.typeinfer.entry import check
from tests.compare import unoptimised
from tests.generated import plain, recurrent
from tests.generated.everyday import AS_IT_IS

_FILE = "<generated>"
_MOST_STEPS = 4000
_TOLERANCE = {"float32": 1e-4, "float64": 1e-9}
_ROUNDED = (Family.ELEMENTWISE, Family.REDUCTION, Family.CONTRACTION)
FAILS = "raises ry.Error"


class LeftOut(Exception):
    """The program shows nothing, for the reason given."""


class Counted(Machine):
    left = _MOST_STEPS

    def _step(self, frame, let, args):
        self.left -= 1
        if self.left < 0:
            raise LeftOut("too many steps")
        return super()._step(frame, let, args)


class Patient(Counted):
    """For a pass's output. If even this runs out, the pass has made an endless loop."""

    left = 100 * _MOST_STEPS


class Noisy(Counted):
    """Moves each computed float by a few units in its last place."""

    rng = np.random.default_rng(0)

    def _finish(self, frame, values):
        if traits.family(frame.block.lets[frame.position]) in _ROUNDED:
            if (x := values[0]).dtype.kind == "f":
                noise = 8 * np.finfo(x.dtype).eps * self.rng.standard_normal(x.shape)
                values = [(x * (1 + noise)).astype(x.dtype)]
        super()._finish(frame, values)


def load(source):
    linecache.cache[_FILE] = (len(source), None, source.splitlines(True), _FILE)
    module = sys.modules["generated"] = types.ModuleType("generated")
    exec(compile(source, _FILE, "exec"), vars(module))
    return module


def outcome(run):
    """A result as a flat list of constructors' names and arrays."""
    try:
        pending, found = [run()], []
    except ry.Error as failure:
        if failure.diagnostics[0].code not in ("raised", "index-out-of-range", "arithmetic"):
            raise
        return [FAILS, failure.diagnostics[0].message]
    while pending:
        if len(found) > 10 * _MOST_STEPS:
            raise LeftOut("too large a result")
        value = pending.pop()
        if isinstance(value, ry.List | list | tuple):
            found.append(f"{'tuple' if type(value) is tuple else 'list'} of {len(value)}")
            pending += value
        elif isinstance(value, ry.Data):
            found.append(type(value).__name__)
            pending += fields_of(value)
        else:
            untyped = type(value) in (float, plain.Untyped)
            found.append(np.asarray(value).view(plain.Untyped if untyped else np.ndarray))
    return found


def difference(actual, expected, tolerance):
    for a, e in zip(actual, expected, strict=False):
        if isinstance(a, str) or isinstance(e, str):
            same = type(a) is type(e) and a == e
        else:
            if isinstance(a, plain.Untyped):
                with np.errstate(over="ignore"):
                    a = a.astype(e.dtype if e.dtype.kind == "f" else a.dtype)
            a, e = np.asarray(a), np.asarray(e)
            same = (a.shape, a.dtype) == (e.shape, e.dtype) and (
                a.tobytes() == e.tobytes()
                or (a.dtype.kind == "f" and np.allclose(a, e, tolerance, tolerance, True))
            )
        if not same:
            return f"{a!r}, where the interpreter gives {e!r}"
    return None


class Trial:
    """One program. `totals` counts what was checked."""

    def __init__(self, source, totals=None):
        self.totals = Counter() if totals is None else totals
        self.source, file = source, load(source)
        self.main, self.args, self.params = file.main, file.ARGS, file.PARAMS
        self.coarsest = "float32" if "float32" in source else "float64"
        self.tolerance = _TOLERANCE[self.coarsest]
        try:
            checked = check_call(*Binding(self.main, self.params).bind(self.args, {}), TO_INTERPRET)
        except ry.Error as failure:
            if _is_a_wrong_index(failure):
                raise LeftOut("inference proves an index wrong") from None
            raise
        self.model, self.core = checked.model, checked.core()
        self.expected = outcome(lambda: run_on(Counted(self.core), self.model, self.args))
        self.totals["that raise an error"] += self.expected[0] is FAILS

    def agrees(self, who, run, in_order=True):
        """Once items are out of order, any of them that fails may be the one to be reported."""
        try:
            given = outcome(run)
            given = given[:1] if given[0] is FAILS and not in_order else given
            found = difference(given, self.expected, self.tolerance)
        except LeftOut as cause:
            found = str(cause)
        if found and self.is_chaotic():
            self.totals["comparisons that rounding decides"] += 1
        else:
            assert not found, f"{who} gives {found}"

    def is_chaotic(self):
        """Whether rounding alone changes the result, as in `x / (y - y)` or a tie in `argmax`."""
        runs = (outcome(lambda: run_on(Noisy(self.core), self.model, self.args)) for _ in range(8))
        return any(difference(run, self.expected, self.tolerance) for run in runs)

    def as_it_is(self):
        source = self.source.replace("@ry.function", "").replace("ry.vmap", "one_by_one")
        (file := vars(load(source)))["one_by_one"] = plain.one_by_one
        try:
            return file["main"](*file["ARGS"], **file["PARAMS"])
        except plain.FAILURES as failure:
            if self.expected[0] is not FAILS:
                raise
            message = str(failure) if type(failure) is AssertionError else self.expected[1]
            raise error("raised", message) from None

    def as_plain_python(self):
        """Python judges for itself whether rounding decides: were the interpreter asked, it would
        excuse the integers that it wrongly rounds."""
        if AS_IT_IS in self.source:
            if "ry.grad" not in self.source:
                self.agrees("plain Python", self.as_it_is)
                self.totals["run as plain Python"] += 1
            return
        program = plain.Plain(self.source)
        types_ = {param.name: param.type for param in self.core.main.params}

        def run(noise=None):
            try:
                return outcome(lambda: program.run(types_, noise))
            except AssertionError as failure:
                return [FAILS, *failure.args]
            except plain.FAILURES:
                return [FAILS]

        try:
            opinion = run()
            if found := difference(opinion, self.expected, self.tolerance):
                noise = np.random.default_rng(0), self.coarsest
                chaotic = any(difference(run(noise), opinion, self.tolerance) for _ in range(32))
                assert chaotic, f"plain Python gives {found}"
                self.totals["comparisons that rounding decides"] += 1
            self.totals["run as plain Python"] += 1
        except plain.NoOpinion as cause:
            self.totals[f"not run as plain Python: {cause}"] += 1

    def prints_and_parses(self):
        module = ry.Module(self.model.program)
        assert ry.parse(str(module), module.weights) == module, "it reads back as another program"

    def passes(self):
        version = version_for(ry.compile(self.main, self.params), self.args, {})
        core, interface, notes = version.core()
        before, signature = None, _signature(core)
        for name, program, _ in manager.steps(core, pipeline.compiling(threads=2), notes):
            # The same code would only give the same answers again.
            if before != (before := _spelling(program)):
                self.totals[f"changed by {name}"] += 1
                try:
                    check(program)
                except ry.Error as failure:
                    # Folding can show an index to be wrong, in code that may never run.
                    if not _is_a_wrong_index(failure):
                        raise
                    self.totals["stages with an index that is provably wrong"] += 1
                assert _signature(program) == signature, f"{name} changes the type"
                machine = Patient(program)
                self.agrees(
                    f"the program after {name}",
                    lambda m=machine: run_on(m, version.model, self.args, interface.passed),
                    in_order=not notes.reorders,
                )
        self.totals[recurrent.REACHED] += bool(recurrent.MOVED.search(str(notes)))

    @mock.patch.object(pool, "LEAST_PART", 1)  # or nothing so small would be shared by two threads
    def native(self):
        for threads in (1, 2):
            run = ry.compile(self.main, self.params, threads)
            for _ in range(2):  # the second call finds the first one's workspace
                self.agrees(f"native code with threads={threads}", lambda r=run: r(*self.args))
        given = (*self.args, *self.params.values())
        self.agrees("unoptimised native code", lambda: unoptimised(self.main, *given))


def _is_a_wrong_index(failure):
    return {problem.code for problem in failure.diagnostics} == {"index-out-of-range"}


def _signature(program):
    """A named size counts as one that is left to run time, which is what `expand` makes it."""

    def opened(type_):
        type_ = ty.map_children(type_, opened)
        return ty.map_dims(type_, lambda size: UNKNOWN if size.value is None else size)

    return opened(ty.FuncType(tuple(map(ir.type_of, program.main.params)), program.main.result))


def _spelling(program):
    """Equal for programs that differ only in their variables' identities."""
    numbers, found = {}, []

    def spell(thing):
        match thing:
            case ir.Var():
                return numbers.setdefault(thing, len(numbers)), thing.type
            case ir.Const():
                return repr(thing.value)
            case ir.Destructure():
                return thing.constructor, [*map(spell, thing.fields)]
        return None if isinstance(thing, ir.Wildcard) else thing

    for function in program.functions.values():
        found.append((function.name, function.result, [*map(spell, function.params)]))
        for block in walk.all_blocks(function.body):
            for let in block.lets:
                expr = let.expr
                own = [getattr(expr, key, None) for key in ("op", "function", "constructor")]
                patterns = [arm.pattern for arm in getattr(expr, "arms", ())]
                atoms = (*expr.args, *walk.binders(let), *patterns)
                found.append(
                    (type(expr), own, repr(getattr(expr, "attrs", "")), [*map(spell, atoms)])
                )
            found.append((block.exit.jump, [*map(spell, block.exit.args)]))
    return found
