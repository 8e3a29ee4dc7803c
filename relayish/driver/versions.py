"""The code for one signature, from the cache or by way of the checked and the lowered program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from relayish.boundary import ports
from relayish.boundary.describe import as_declared
from relayish.diagnostics import error
from relayish.driver.checked import Attempt, Checked
from relayish.driver.recall import Key, settings
from relayish.ir import collector
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.dims import Dim, Symbol
from relayish.ir.linker import option_key
from relayish.runtime import system, weights
from relayish.runtime.artefact import Artefact, Interface
from relayish.runtime.native import Native
from relayish.typeinfer.arguments import Argument

if TYPE_CHECKING:
    from relayish.backend.lowered import Lowered
    from relayish.passes.notes import Notes

_OPEN = Dim.of(Symbol("?"))


class Core(NamedTuple):
    """A checked program with the weights written into it."""

    program: ir.Program
    interface: Interface
    notes: Notes


class Version:
    """It serves the given ranks and dtypes, and every size that its guard accepts."""

    def __init__(self, attempt: Attempt, threads: int, made: Checked | Artefact, key: Key) -> None:
        self.attempt, self.model, self.threads, self._key = attempt, attempt.model, threads, key
        self.reason = ""
        """Why the versions before it did not serve."""
        self.prepared = False
        self._artefact = made if isinstance(made, Artefact) else None
        self._core = None if isinstance(made, Artefact) else _core_of(made)
        self._lowered: Lowered | None = None
        self._native: Native | None = None
        self._reorders = False
        self.interface: Interface = (self._artefact or self.core()).interface

    def described(self, given: Sequence[ty.Type]) -> Sequence[ty.Type]:
        """Prepared code also takes Python's numbers, for the dtypes that they have by default."""
        if not self.prepared:
            return given
        params = dict(zip(self.model.names, self.interface.signature.params, strict=True))
        return [
            as_declared(type_, params[name], only_python=True)
            for name, type_ in zip(self.model.inputs, given, strict=True)
        ]

    def accepts(self, given: Sequence[ty.Type]) -> bool:
        return self.interface.guard.accepts(self.described(given))

    def core(self) -> Core:
        if self._core is not None:
            return self._core
        checked = self.attempt.check()
        assert checked is not None
        return _core_of(checked)

    @collector.paused()
    def lowered(self) -> Lowered:
        from relayish.backend.lowered import Lowered
        from relayish.backend.target import host
        from relayish.passes import pipeline

        if self._lowered is None:
            core = self.core()
            program = pipeline.advance(core.program, "optimised", core.notes, self.threads)
            self._lowered = Lowered(program, core.interface, str(core.notes), host(), self.threads)
            self._reorders = core.notes.reorders
        return self._lowered

    @property
    def reorders(self) -> bool:
        return self._artefact is not None and self._artefact.reorders

    def explanation(self) -> str:
        return (self._artefact or self.lowered()).explanation

    def native(self) -> Native:
        if self._artefact is None:
            from relayish.driver import progress

            with progress.compiling(self.model.program.main.name) as report, collector.paused():
                self._artefact = self.lowered().artefact(report)._replace(reorders=self._reorders)
            self._key.keep("artefact", self._artefact._replace(weights=()))
            # These hold the weights as the passes joined and turned them.
            self._core = self._lowered = None
            weights.tidy(sum(one.size for one in self._artefact.packed))
        if self._native is None:
            try:
                self._native = Native(self._artefact)
            except PermissionError:
                message = "this system does not let the process run code that it has made"
                raise error("limit", message, hint="`ry.interpret` makes none") from None
        return self._native


def _core_of(checked: Checked) -> Core:
    from relayish.passes import bind
    from relayish.passes.notes import Notes

    model, guard, notes = checked.model, checked.typed.guard(), Notes()
    program = checked.core(notes, to_run=True)
    params = tuple(map(ir.type_of, program.main.params))
    constants = {}
    for position, (name, type_) in enumerate(zip(model.names, params, strict=True)):
        if name in model.weights:
            if bind.is_small(value := model.convert(name, model.weights[name], type_), type_):
                constants[position] = value
    passed = tuple(name for i, name in enumerate(model.names) if i not in constants)
    outer = dict(
        zip(model.names, ports.outer_inputs(model.program, model.names, params), strict=True)
    )
    dtypes = tuple(ports.narrow_dtype(outer[name]) for name in passed)
    result = ports.outer_result(model.program, program.main.result or ty.NEVER)
    interface = Interface(ty.FuncType(params, result), guard, passed, dtypes)
    return Core(bind.bind(program, constants), interface, notes)


def opened(argument: Argument | None) -> ty.Type:
    """Its type, with one mark for every size that the code leaves open."""
    steady = iter(argument and argument.steady or ())

    def marked(type_: ty.Type) -> ty.Type:
        own = ty.map_dims(type_, lambda size: size if next(steady, True) else _OPEN)
        return ty.map_children(own, marked)

    return marked(argument.type) if argument else ty.UNIT


def _key_of(attempt: Attempt, threads: int) -> Key:
    types, site = [*map(opened, attempt.arguments)], attempt.site
    data = [part.data for t in types for part in ty.parts(t) if isinstance(part, ty.DataType)]
    exact = [argument is None or argument.exact for argument in attempt.arguments]
    # Library code reports its failures at the user's call.
    caller = site if attempt.model.outline.in_library else None
    machine = threads, system.processor(), settings()
    return attempt.model.key.extended(repr(types), data, exact, caller, machine)


@collector.paused()
def version_of(attempt: Attempt, threads: int) -> Version | None:
    """None if this choice of sizes does not serve. The cache keeps that answer too."""
    key = _key_of(attempt, threads)
    refusal: tuple[Any] | None = key.find("refusal")
    if refusal and not (refusal[0] and attempt.fits(refusal[0])):
        return None
    if artefact := key.find("artefact"):
        if not attempt.fits(artefact.interface.guard):
            return None
        if (packed := weights.fetch(artefact.packed)) is not None:
            return Version(attempt, threads, artefact._replace(weights=packed), key)
    checked = attempt.check()
    guard = checked and checked.typed.guard()
    if checked and guard and attempt.fits(guard):
        return Version(attempt, threads, checked, key)
    if not attempt.is_exact:
        key.keep("refusal", (guard,))
    return None


def reason_for(version: Version, before: Version) -> str:
    """Why a call could not use the code that was made last."""
    model, old = version.model, before.model
    if model.outside is not old.outside:
        now, then = ({k: option_key(v) for k, v in m.options.items()} for m in (model, old))
        names = ", ".join(f"`{k}`" for k in sorted({*now, *then}) if now.get(k) != then.get(k))
        return (
            f"it has other options ({names})" if names else "a value that an option names changed"
        )
    taken = dict(zip(old.names, before.interface.signature.params, strict=True))
    given = [argument.type if argument else ty.UNIT for argument in version.attempt.arguments]
    for position, name in enumerate(model.inputs):
        alone = [type_ if i == position else ty.NEVER for i, type_ in enumerate(given)]
        if not before.accepts(alone):
            return f"`{name}` is {given[position]}, and the code before it takes {taken[name]}"
    return f"its sizes are not related as in {before.interface.signature}"
