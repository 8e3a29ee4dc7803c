"""What `ry.compile` gives."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from relayish import limits
from relayish.boundary import pairs
from relayish.boundary.describe import Misfit, as_declared
from relayish.diagnostics import Error, Origin, caller_span, error
from relayish.driver import checked
from relayish.driver.binding import Binding
from relayish.driver.callables import Eager, Runnable, Runner
from relayish.driver.checked import Choice
from relayish.driver.model import Model, is_type
from relayish.driver.versions import Version, opened, reason_for, version_of
from relayish.ir import dtypes as dt
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.data import Data, as_type
from relayish.ir.dims import UNKNOWN, Dim, Symbol
from relayish.ir.lists import List, element_of, list_of
from relayish.runtime.encode import Outbox
from relayish.runtime.native import Native, Reader, reader
from relayish.runtime.threads import thread_count
from relayish.typeinfer.arguments import Argument
from relayish.typeinfer.solver import candidates, default_dtype

_LIKELY_RANKS = (2, 1, 0, 3)
_PYTHON_NUMBERS: dict[ty.Type, ty.Type] = {
    ty.INT: ty.tensor((), dt.PYTHON_INT),
    ty.FLOAT: ty.tensor((), dt.PYTHON_FLOAT),
}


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


def _on_pairs(
    version: Version, runners: Callable[[ty.Type], Runner], inputs: Sequence[Any], result: ty.Type
) -> Runner:
    """Native code takes and gives complex numbers as pairs of floats."""
    model, native, (signature, _, passed, _) = version.model, version.native(), version.interface
    types = dict(zip(model.names, signature.params, strict=True))
    general, back = runners(inner := pairs.paired(result)), pairs.converter(result, to_pairs=False)
    forth = [
        (i, name, types[name], pairs.converter(types[name], to_pairs=True))
        for i, name in enumerate(model.inputs)
        if pairs.holds_complex(types[name])
    ]

    def given(values: Sequence[Any]) -> tuple[Any, ...]:
        found = list(values)
        for i, name, type_, convert in forth:
            found[i] = convert(model.convert(name, found[i], type_))
        return tuple(found)

    described = [*map(pairs.paired, version.described(_described(model, inputs)))]
    quick = (
        native.quick_call(described, given(inputs), inner) if [*passed] == model.inputs else None
    )

    def run(values: Sequence[Any]) -> Any:
        values = given(values)
        made = quick and quick(values)
        return back(general(values) if made is None else made)

    if quick is None or forth:
        return run
    return Eager(lambda values: None if (made := quick(values)) is None else back(made), run)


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
        self._versions: dict[Version, Callable[[ty.Type], Runner] | None] = {}
        """Each with its runners, once it has been called."""
        self._latest: Version | None = None
        super().__init__(Binding(function, params, cached=True))

    def _forget(self, models: set[Model]) -> None:
        super()._forget(models)
        self._versions = {v: run for v, run in self._versions.items() if v.model not in models}

    def _as_written(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Error | None:
        from relayish.driver.interpreted import runner_for

        with self._lock:
            model, inputs = self._bind(args, kwargs)
            readings = (model, *model.readings.values())
            if not any(v.reorders and v.model in readings for v in self._versions):
                return None
        try:
            with self._lock:
                _, run = runner_for(model, inputs)
            run(inputs)
        except Error as failure:
            return failure
        return None

    def _made(self, model: Model, inputs: Sequence[Any], order: Sequence[Choice]) -> Version:
        def earlier(reading: Model) -> list[list[ty.Type]]:
            return [v.interface.guard.forms for v in self._versions if v.model is reading]

        threads = thread_count(self._threads)
        attempts = checked.attempts(model, inputs, order, earlier)
        return next(filter(None, (version_of(attempt, threads) for attempt in attempts)))

    def _added(self, version: Version) -> Version:
        related = [v for v in self._versions if v.model.outside is version.model.outside]
        if before := related or list(self._versions):
            version.reason = reason_for(version, before[-1])
        self._versions[version] = None
        return version

    def _version_for(self, model: Model, inputs: Sequence[Any]) -> Version:
        for reading in (model, *model.readings.values()):
            with contextlib.suppress(Error):
                given = _described(reading, inputs)
                for version in self._versions:
                    if version.model is reading and version.accepts(given):
                        return version
        return self._added(self._made(model, inputs, checked.TO_COMPILE))

    def _loaded(self, version: Version) -> Callable[[ty.Type], Runner]:
        self._latest = version
        runners = self._versions.get(version) or native_runners(
            version.native(), version.model, version.interface.passed
        )
        self._versions[version] = runners
        return runners

    def _prepare(self, model: Model, inputs: Sequence[Any]) -> tuple[Model, Runner]:
        version = self._version_for(model, inputs)
        runners, (signature, guard, passed, _) = self._loaded(version), version.interface
        given = version.described(described := _described(version.model, inputs))
        result = guard.sized(signature.result, given)
        if pairs.holds_complex(result, *signature.params):
            return version.model, _on_pairs(version, runners, inputs, result)
        general = runners(result)
        if [*passed] != model.inputs:
            return version.model, general
        quick = version.native().quick_call(described, inputs, result)
        return version.model, general if quick is None else Eager(quick, general)

    def _shortcut(self, model: Model, inputs: Sequence[Any]) -> Runner | None:
        """Finding a tree's type costs as much as passing it. Where the latest code fixes every size
        in it, passing it is check enough."""
        version = self._latest
        if version is None or version.model is not model:
            return None
        signature, _, passed, _ = version.interface
        types = dict(zip(model.names, signature.params, strict=True))
        for name, x in zip(model.inputs, inputs, strict=True):
            is_data = isinstance(x, Data) and not isinstance(x, List)
            if not is_data or any(size.value is None for size in ty.dims_in(types[name])):
                return None
        if [*passed] != model.inputs or pairs.holds_complex(signature):
            return None
        native = version.native()
        checking = native_runners(
            native, model, passed, lambda args: self._find(model, args)(args)
        )(native.artefact.result)
        quick = native.quick_call(native.artefact.params, inputs, native.artefact.result)
        return checking if quick is None else Eager(quick, checking)

    @limits.reporting_memory("to compile this model")
    def prepare(self, /, *args: Any, **kwargs: Any) -> Self:
        """Compiles now, for example values or types, and gives this same callable.

        A size that a type names, or has as None, stays open. With no arguments, the types are the
        model's own annotations.
        """
        with self._lock:
            if not args and not kwargs:
                model, inputs = self._plain, self._plain.input_types()
            else:
                model, inputs = self._binding.bind_types(args, kwargs)
            if not any(map(is_type, inputs)):
                self._find(model, inputs)
                return self
            failures, variants = [], _variants(model, inputs)
            for given in variants:
                try:
                    self._loaded(self._prepared(model, given))
                except Error as failure:
                    failures.append(failure)
            if len(failures) == len(variants):
                raise failures[-1]
        return self

    def _prepared(self, model: Model, inputs: Sequence[Any]) -> Version:
        given = [*map(opened, model.arguments(inputs, caller_span()))]
        for version in self._versions:
            asked = [argument.type for argument in version.attempt.arguments if argument]
            if version.prepared and version.model is model and version.described(given) == asked:
                return version
        version = self._made(model, inputs, checked.TO_COMPILE)
        version.prepared = True
        return self._added(version)

    def _version(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Version:
        if any(map(is_type, (*args, *kwargs.values()))):
            return self._made(*self._binding.bind_types(args, kwargs), checked.GENERAL)
        if args or kwargs:
            return self._version_for(*self._bind(args, kwargs))
        if self._latest is not None:
            return self._latest
        for rank in _LIKELY_RANKS:
            with contextlib.suppress(Error):
                types = [_with_rank(type_, rank) for type_ in self._plain.input_types()]
                return self._made(self._plain, types, checked.EXACT)
        message = "the ranks of this model's arguments are not known yet"
        raise error("bad-argument", message, hint="call it first, or give example arguments")

    def program(self, /, *args: Any, stage: str = "optimised", **kwargs: Any) -> ir.Program:
        """The IR at a stage or after a pass. Internal: the command line and the REPL show it."""
        from relayish.passes import pipeline

        if stage == "source" and not args and not kwargs:
            return self._plain.program
        version = version_for(self, args, kwargs)
        if stage == "source":
            return version.model.program
        threads = 1 if stage in pipeline.STAGES else version.threads
        return pipeline.advance(version.core().program, stage, None, threads)

    @limits.reporting_memory("to compile this model")
    def source(self, /, *args: Any, **kwargs: Any) -> str:
        """The generated Python that numba compiles."""
        with self._lock:
            return self._version(args, kwargs).lowered().source

    @limits.reporting_memory("to compile this model")
    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """What became a loop, was hoisted, batched or fused, and why anything was not, by line."""
        with self._lock:
            version = self._version(args, kwargs)
            heading = f"{self._binding.definition.name}: {version.interface.signature}"
            again = version.reason and f"compiled again: {version.reason}"
            return "\n".join(filter(None, [heading, again, version.explanation()]))


def version_for(run: Compiled, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Version:
    """The version that `explain` would describe."""
    with run._lock:
        return run._version(args, kwargs)


def unloaded_version(run: Compiled, args: Sequence[Any]) -> Version:
    """The first that `prepare` would make, before any code."""
    model, inputs = run._binding.bind_types(args, {}) if args else (run._plain, None)
    failures = []
    for given in _variants(model, model.input_types() if inputs is None else inputs):
        try:
            return run._made(model, given, checked.TO_COMPILE)
        except Error as failure:
            failures.append(failure)
    raise failures[-1]


def _described(model: Model, inputs: Sequence[Any]) -> list[ty.Type]:
    return [model.describe(name, x) for name, x in zip(model.inputs, inputs, strict=True)]


def _variants(model: Model, inputs: Sequence[Any]) -> list[list[Any]]:
    """The ways in which values of these types may be described, each of which needs its code. `int`
    stands for Python's numbers and for NumPy's, and an array for a tensor or a list of its rows."""
    found: dict[str, list[Any]] = {}
    for as_array in (False, True):
        fresh, declared = (Dim.of(Symbol(f"_{n}")) for n in itertools.count()), []
        for name, x in zip(model.inputs, inputs, strict=True):
            if is_type(x):
                type_ = _of_array(as_type(x), model.outline.wanted[name]) if as_array else x
                x = _declared(model, name, type_, fresh)
            declared.append(x)
        plain = [_of_python(model, n, x) for n, x in zip(model.inputs, declared, strict=True)]
        for given in (declared, plain):
            found.setdefault(repr([x.type for x in given if isinstance(x, Argument)]), given)
    return list(found.values())


def _of_array(type_: ty.Type, wanted: ty.Type | None) -> ty.Type:
    """How an array that is given for `type_` is read."""
    item, wanted_item = element_of(type_), element_of(wanted)
    if item is not None:
        item = _of_array(item, wanted_item)
        if wanted_item is None and isinstance(getattr(item, "extent", None), ty.Shape):
            assert isinstance(item, ty.TensorType)
            return ty.tensor([UNKNOWN, *item.shape], item.dtype)
        return list_of(item)
    if wanted_item is not None and isinstance(type_, ty.TensorType):
        if isinstance(type_.extent, ty.Shape) and type_.rank:
            return list_of(_of_array(ty.tensor(type_.shape[1:], type_.dtype), wanted_item))
    return type_


def _declared(model: Model, name: str, annotation: Any, fresh: Iterator[Dim]) -> Argument:
    """A type, as the description of the values that have it."""

    def described(type_: ty.Type, listed: bool) -> ty.Type:
        if isinstance(type_, ty.TensorType) and isinstance(type_.extent, ty.Shape):
            # The items of a list may differ in a size that is None.
            sizes = [next(fresh) if size.unknown and not listed else size for size in type_.shape]
            return ty.tensor([size.at(None) for size in sizes], default_dtype(type_.dtype).name)
        if not isinstance(type_, ty.TupleType | ty.DataType):
            message = f"compiling ahead needs the rank of every tensor in `{name}`"
            hint = "give an example value, or a type such as Tensor[None, 3]"
            raise error("bad-argument", message, hint=hint)
        listed |= isinstance(type_, ty.DataType)
        inner = ty.map_children(type_, lambda child: described(child, listed))
        return ty.map_dims(
            inner, lambda size: size if getattr(type_, "sizes", None) else next(fresh)
        )

    type_ = as_declared(described(as_type(annotation), False), model.outline.annotations[name])
    return Argument(type_, Origin(caller_span(), f"argument `{name}`"), steady=())


def _of_python(model: Model, name: str, given: Any) -> Any:
    def plain(type_: ty.Type) -> ty.Type:
        return _PYTHON_NUMBERS.get(type_) or ty.map_children(type_, plain)

    if not isinstance(given, Argument):
        return given
    type_ = as_declared(plain(given.type), model.outline.annotations[name])
    return given if type_ == given.type else replace(given, type=type_)


def _with_rank(type_: ty.Type, rank: int) -> ty.Type:
    if isinstance(type_, ty.TypeVar):
        return ty.Tensor[(None,) * rank]
    if isinstance(type_, ty.TensorType):
        sizes = (
            type_.shape if isinstance(type_.extent, ty.Shape) else ty.Tensor[(None,) * rank].shape
        )
        allowed = candidates(type_.dtype)
        return ty.tensor(
            sizes, next(n for n in (dt.FLOAT32, dt.INT64, *sorted(allowed)) if n in allowed)
        )
    return ty.map_children(type_, lambda child: _with_rank(child, rank))
