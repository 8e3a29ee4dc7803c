"""What `ry.compile` gives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from relayish.boundary.describe import Misfit
from relayish.diagnostics import Error, error
from relayish.driver import progress
from relayish.driver.callables import Eager, Runnable, Runner, core_of
from relayish.driver.model import Model, is_type
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.data import Data
from relayish.ir.lists import List
from relayish.passes import bind, pipeline
from relayish.passes.notes import Notes
from relayish.runtime.artefact import Interface
from relayish.runtime.encode import Outbox
from relayish.runtime.native import Native, Reader, reader
from relayish.runtime.threads import thread_count
from relayish.typeinfer.entry import Typed
from relayish.typeinfer.solver import candidates

if TYPE_CHECKING:
    from relayish.backend.lowered import Lowered

_LIKELY_RANKS = (2, 1, 0, 3)


class _Version:
    """The code for one signature: given ranks and dtypes, and every size that its guard accepts."""

    def __init__(self, model: Model, typed: Typed, threads: int | None) -> None:
        self.threads = threads
        self.model, self.guard, self.notes = model, typed.guard(), Notes()
        core = core_of(typed, self.notes)
        self.signature = ty.FuncType(
            tuple(map(ir.type_of, core.main.params)), core.main.result or ty.NEVER
        )
        constants = {}
        for position, (name, type_) in enumerate(
            zip(model.names, self.signature.params, strict=True)
        ):
            if name in model.weights and bind.is_small(
                value := model.convert(name, model.weights[name], type_), type_
            ):
                constants[position] = value
        self.passed = [name for i, name in enumerate(model.names) if i not in constants]
        self.core = bind.bind(core, constants)

    @functools.cached_property
    def lowered(self) -> Lowered:
        from relayish.backend.lowered import Lowered
        from relayish.backend.target import host

        threads = thread_count(self.threads)
        program = pipeline.advance(self.core, "optimised", self.notes, threads)
        interface = Interface(self.signature, self.guard, tuple(self.passed))
        return Lowered(program, interface, str(self.notes), host(), threads)

    @functools.cached_property
    def native(self) -> Native:
        with progress.compiling(self.model.program.main.name) as report:
            return Native(self.lowered.artefact(report))

    @functools.cached_property
    def runners(self) -> Callable[[ty.Type], Runner]:
        return native_runners(self.native, self.model, self.passed)


def native_runners(
    native: Native, model: Model, passed: Sequence[str], otherwise: Runner | None = None
) -> Callable[[ty.Type], Runner]:
    """For a result's type, what calls `native`, whose parameters are `passed`, on the inputs.

    With `otherwise`, inputs that do not have exactly its types are handed to that.
    """
    run, kept = native.run, Outbox()
    # Weights that are too many to write into the code are encoded once, and passed at each call.
    plan: list[tuple[str, int, Any]] = []
    for name, encode in zip(passed, native.encoders, strict=True):
        if name in model.weights:
            plan.append((name, 0, _always(encode(model.weights[name], kept), kept)))
            kept.finish()
        else:
            plan.append((name, model.inputs.index(name), encode))

    def runner(read: Reader, inputs: Sequence[Any]) -> Any:
        box = Outbox(otherwise is not None)
        words: list[int] = []
        for name, position, encode in plan:
            try:
                words += encode(inputs[position] if inputs else None, box)
                if box.pending:
                    box.finish()
            except Misfit as cause:
                if otherwise is not None:
                    return otherwise(inputs)
                raise model.misfit(name, cause) from None
        return run(words, read)

    return lambda result: functools.partial(runner, reader(result))


def _always(words: list[int], kept: object) -> Any:
    """An encoder that gives `words`, and keeps alive the memory that they point to."""
    return lambda value, box, kept=kept: words


class Compiled(Runnable):
    """Runs as native code. `explain` and `source` take example arguments or types; with none they
    describe the latest call, or before any a likely one."""

    def __init__(
        self, function: Any, params: Mapping[str, Any] | None, threads: int | None
    ) -> None:
        if threads is not None and (type(threads) is not int or threads < 1):
            raise error("bad-argument", f"`threads` is None or a positive integer, not {threads!r}")
        self._threads = threads
        self._versions: list[_Version] = []
        self._latest: _Version | None = None
        super().__init__(function, params)

    def _version_for(self, model: Model, inputs: Sequence[Any]) -> _Version:
        given = _described(model, inputs)
        versions = [version for version in self._versions if version.model is model]
        version = next((v for v in versions if v.guard.accepts(given)), None)
        if version is None:
            typed = model.check(inputs, True, [v.guard.forms for v in versions])
            self._versions.append(version := _Version(model, typed, self._threads))
        return version

    def _prepare(self, model: Model, inputs: Sequence[Any]) -> Runner:
        self._latest = version = self._version_for(model, inputs)
        runners, native = version.runners, version.native
        result = version.guard.sized(version.signature.result, _described(model, inputs))
        general = runners(result)
        quick = native.quick_call(inputs, result) if version.passed == model.inputs else None
        return general if quick is None else Eager(quick, general)

    def _shortcut(self, model: Model, inputs: Sequence[Any]) -> Runner | None:
        """Finding a tree's type costs as much as passing it. Where the latest code fixes every size
        in it, passing it is check enough."""
        version = self._latest
        if version is None or version.model is not model or version.passed != model.inputs:
            return None
        types = dict(zip(model.names, version.signature.params, strict=True))
        for name, x in zip(model.inputs, inputs, strict=True):
            is_data = isinstance(x, Data) and not isinstance(x, List)
            if not is_data or any(size.value is None for size in ty.dims_in(types[name])):
                return None
        native = version.native
        checking = native_runners(
            native, model, version.passed, lambda args: self._find(model, args)(args)
        )(native.artefact.result)
        quick = native.quick_call(inputs, native.artefact.result)
        return checking if quick is None else Eager(quick, checking)

    def _version(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> _Version:
        if any(map(is_type, (*args, *kwargs.values()))):
            return _Version(*self._check(args, kwargs, general=True), self._threads)
        if args or kwargs:
            with self._lock:
                return self._version_for(*self._bind(args, kwargs))
        if self._latest is not None:
            return self._latest
        model = self._plain
        for rank in _LIKELY_RANKS:
            try:
                typed = model.check([_with_rank(t, rank) for t in model.input_types()])
                return _Version(model, typed, self._threads)
            except Error:
                continue
        message = "the ranks of this model's arguments are not known yet"
        raise error("bad-argument", message, hint="call it first, or give example arguments")

    def program(self, /, *args: Any, stage: str = "optimised", **kwargs: Any) -> ir.Program:
        """The IR at one of `pipeline.STAGES`. Internal: the command line and the REPL show it."""
        if stage == "source":
            return (self._version(args, kwargs).model if args or kwargs else self._plain).program
        return pipeline.advance(self._version(args, kwargs).core, stage)

    def source(self, /, *args: Any, **kwargs: Any) -> str:
        """The generated Python that numba compiles."""
        return self._version(args, kwargs).lowered.source

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """What became a loop, was hoisted, batched or fused, and why anything was not, by line."""
        version = self._version(args, kwargs)
        return f"{self._definition.name}: {version.signature}\n{version.lowered.explanation}"


def _described(model: Model, inputs: Sequence[Any]) -> list[ty.Type]:
    return [model.describe(name, x) for name, x in zip(model.inputs, inputs, strict=True)]


def _with_rank(type_: ty.Type, rank: int) -> ty.Type:
    if isinstance(type_, ty.TypeVar):
        return ty.Tensor[(None,) * rank]
    if isinstance(type_, ty.TensorType):
        sizes = (
            type_.shape if isinstance(type_.extent, ty.Shape) else ty.Tensor[(None,) * rank].shape
        )
        allowed = candidates(type_.dtype)
        return ty.tensor(
            sizes, next(n for n in ("float32", "int64", *sorted(allowed)) if n in allowed)
        )
    return ty.map_children(type_, lambda child: _with_rank(child, rank))
