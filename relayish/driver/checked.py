"""A model with the types of one call, and the search for those.

Fixing a size makes faster code, but can also show a mistake in a branch that the call never takes.
Leaving it open can tie sizes that the call has apart. A call is refused only if no choice serves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from relayish.diagnostics import Error, Span, caller_span, error
from relayish.driver.model import Model
from relayish.driver.specialisation import steady_sizes
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.typeinfer.arguments import Argument

if TYPE_CHECKING:
    from relayish.passes.notes import Notes
    from relayish.typeinfer.entry import Typed
    from relayish.typeinfer.guard import Guard

OF_SIZES = ("index-out-of-range", "shape-mismatch")
"""The reports that inference gives for a fixed size, and the running model for an open one."""
Choice = Callable[[bool, bool], bool]
"""Whether to fix a size, from whether it is guessed to stay and whether it is 1."""
_ALL: Choice = lambda guessed, one: True  # noqa: E731
_OPENER: tuple[Choice, ...] = (
    lambda guessed, one: guessed and not one,
    lambda guessed, one: one,
    lambda guessed, one: False,
)
_GUESSES: tuple[Choice, ...] = (lambda guessed, one: guessed, lambda guessed, one: guessed or one)
EXACT, GENERAL = (_ALL,), (_OPENER[2], _OPENER[1], _ALL)
TO_COMPILE, TO_INTERPRET = (*_GUESSES, _ALL, *_OPENER), (_ALL, *_GUESSES, *_OPENER)


class Checked(NamedTuple):
    model: Model
    typed: Typed

    def signature(self) -> ty.FuncType:
        return self.typed.signature()

    def core(self, notes: Notes | None = None, to_run: bool = False) -> ir.Program:
        """With `notes` it is meant for native code, so its gradients are of batched code.

        Unless it is `to_run`, quantized weights only imply the rounding of their operands, so that
        layers can still be recognised.
        """
        from relayish.passes.aliases import check_updates
        from relayish.passes.gradient import differentiate
        from relayish.passes.monomorphise import monomorphise
        from relayish.passes.quantization.rounding import round_operands

        program = monomorphise(self.typed)
        main = program.main
        if any(isinstance(part, ty.FuncType) for part in ty.parts(main.result or ty.UNIT)):
            message = "a model cannot return a function to Python"
            hint = "apply it inside the model, and return its result"
            raise error("bad-argument", message, main.span, hint=hint)
        if any(ty.text_of(part) is not None for part in ty.parts(main.result or ty.UNIT)):
            raise error("bad-argument", "a model cannot return a string to Python", main.span)
        check_updates(program)
        return differentiate(round_operands(program) if to_run else program, notes)


class Attempt(NamedTuple):
    """One choice of the sizes to fix. Once `check` has failed, `problems` has their codes."""

    model: Model
    arguments: list[Argument | None]
    site: Span
    problems: list[str]
    to_run: bool

    @property
    def is_exact(self) -> bool:
        return all(all(a.steady or ()) for a in self.arguments if a)

    def fits(self, guard: Guard) -> bool:
        """Whether code with this guard takes the arguments. It is asked only about numbers."""
        given = (a.type for a in self.arguments if a and not a.exact)
        return self.is_exact or guard.accepts([ty.NEVER if _is_named(t) else t for t in given])

    def check(self) -> Checked | None:
        typed = self.model.infer(self.arguments, self.site, self.to_run)
        self.problems[:] = (problem.code for problem in typed.problems)
        return None if typed.problems or self.model.broken else Checked(self.model, typed)


def _is_named(type_: ty.Type) -> bool:
    return any(size.value is None and not size.unknown for size in ty.dims_in(type_))


def attempts(
    model: Model,
    inputs: Sequence[Any],
    order: Sequence[Choice],
    earlier: Callable[[Model], Sequence[Sequence[ty.Type]]] = lambda model: (),
    site: Span | None = None,
) -> Iterator[Attempt]:
    """Ends by raising the call's own mistakes. `earlier` gives the types of other compiles."""
    site = site or caller_span()
    arguments = model.arguments(inputs, site)
    yield from _choices(model, arguments, order, earlier(model), site)
    if other := model.reread(arguments, site):
        try:
            again = other.arguments(inputs, site)
        except Error:
            pass
        else:
            yield from _choices(other, again, order, earlier(other), site)
    model.check_narrow(inputs)
    model.raise_problems(model.infer(arguments, site))
    model.raise_problems(model.general)
    raise AssertionError("a call that has no mistake was refused")


def _choices(
    model: Model,
    arguments: list[Argument | None],
    order: Sequence[Choice],
    earlier: Sequence[Sequence[ty.Type]],
    site: Span,
) -> Iterator[Attempt]:
    given = [a.type if a and not a.exact and a.steady is None else ty.UNIT for a in arguments]
    annotations = [model.outline.annotations[name] for name in model.inputs]
    guesses, tried = steady_sizes(given, annotations, earlier, model.outline.of_signals), []
    for choice in order:
        steady = [
            tuple(
                size.unknown or choice(guessed, size == 1)
                for guessed, size in zip(guess, ty.dims_in(type_), strict=True)
            )
            for guess, type_ in zip(guesses, given, strict=True)
        ]
        if steady not in tried:
            tried.append(steady)
            chosen = [
                replace(a, steady=sizes) if a and sizes else a
                for a, sizes in zip(arguments, steady, strict=True)
            ]
            yield (attempt := Attempt(model, chosen, site, [], order in (TO_COMPILE, TO_INTERPRET)))
            if attempt.is_exact and not set(attempt.problems) <= set(OF_SIZES):
                return


def check(
    model: Model, inputs: Sequence[Any], order: Sequence[Choice] = EXACT, site: Span | None = None
) -> Checked:
    """Type a call on values or types. None stands for an input that is not known."""
    found = ((one, one.check()) for one in attempts(model, inputs, order, site=site))
    return next(checked for one, checked in found if checked and one.fits(checked.typed.guard()))
