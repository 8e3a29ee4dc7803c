"""Sees each call that `forward` makes to torch, runs it on the example, and writes it as IR.

A refusal is recorded and the run goes on, so that one report lists them all.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils._python_dispatch import TorchDispatchMode

from relayish.diagnostics import Diagnostic, Error, error
from relayish.formats.from_torch import control, places
from relayish.formats.from_torch.aliases import (
    Aliases,
    Lost,
    Refused,
    Slot,
    count,
    element_of,
    hollow,
    memory_of,
)
from relayish.formats.from_torch.chance import Chance
from relayish.formats.from_torch.flow.lists import Growing
from relayish.formats.from_torch.flow.plans import Plans
from relayish.formats.from_torch.flow.regions import Flow
from relayish.formats.from_torch.flow.swapping import Swaps
from relayish.formats.from_torch.guards import Findings, Guards
from relayish.formats.from_torch.heap import Trimmer
from relayish.formats.from_torch.naming import Name, name_of
from relayish.formats.from_torch.nesting import leaves, mapped
from relayish.formats.from_torch.rules import RULES, Call, Operand
from relayish.formats.from_torch.scalars import DTYPES, Scalar, as_dtype, scalar
from relayish.formats.importing import Builder, Traced

_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "is_nonzero"}
_TEXTS = {"__repr__", "__format__"}
_MEASURES = {"shape", "size", "numel", "nelement", "__len__"}
# What these give is the same for every input, or serves only to print or to pick a kernel.
_HARMLESS = {
    "dim", "ndim", "ndimension", "dtype", "device", "layout", "requires_grad", "grad", "grad_fn",
    "names", "element_size", "itemsize", "get_device", "result_type", "retain_grad", "_version",
    "__repr__", "__format__", "__hash__", "__dir__", "_assert", "_assert_async", "_base",
}  # fmt: skip


def _example(leaf: Any) -> Any:
    return leaf.example if isinstance(leaf, Scalar) else leaf


class Tracer(TorchFunctionMode):
    def __init__(
        self, b: Builder, weights: Mapping[str, Any], known: Findings, plans: Plans, swaps: Swaps
    ) -> None:
        super().__init__()
        self.b, self.aliases, self.guards = b, Aliases(b, weights), Guards(b, known, swaps.want)
        self.problems: dict[tuple[Any, str], Diagnostic] = {}
        self.passive = False
        """Whether calls only run, as the passes of a loop whose body is traced already do."""
        self.endless = False
        """Whether a loop had to be cut short on the example."""
        self.facts: dict[Any, Any] = {}
        """What a rule knows of its result, for a later rule."""
        self.chance = Chance()
        self.watch, self._heap, self.flow = _Watch(self), Trimmer(), Flow(self, plans)

    def report(self, refusal: Refused) -> None:
        failure = error(refusal.code, refusal.message, places.user_span(), hint=refusal.hint)
        self._record(failure)

    def _record(self, failure: Error) -> None:
        for problem in failure.diagnostics:
            self.problems.setdefault((problem.labels[0].span, problem.message), problem)

    @contextlib.contextmanager
    def building(self, *results: Slot) -> Iterator[None]:
        """IR made inside belongs to the user's current line. If that fails, `results` are lost."""
        try:
            with self.b.at(places.user_span()):
                yield
            return
        except Refused as refusal:
            self.report(refusal)
        except Error as failure:
            self._record(failure)
        except Lost:
            pass
        for slot in results:
            slot.lost = True

    def staged(self, make: Callable[[], Any]) -> Traced:
        with self.b.at(places.user_span()):
            return self.b.value(make())

    def observe(self, number: Scalar, as_condition: bool = False) -> Any:
        frame, number.used = places.observer(), True
        if as_condition and frame.f_code.co_name == "_detect_is_causal_mask":
            return False  # A mask is then applied as it is given, whichever one that is.
        if not self.passive and not places.is_redundant(frame):
            with self.building():
                self.guards.decide(number) if as_condition else self.guards.take(number)
        return number.example

    def shown(self, number: Scalar) -> Any:
        """Python makes text of it, which may steer the code as well as the number does."""
        number.used = True
        return number.example if self.passive or places.only_reports() else self.observe(number)

    def handed_out(self, number: Any) -> Any:
        """What `forward` gets for a number that it has just asked for."""
        if not isinstance(number, Scalar):
            return number
        is_condition = type(number.example) is bool
        site = places.users_site() if is_condition else None
        if site in self.guards.known.conditions or places.meets_is():
            return self.observe(number, is_condition)
        if site is not None:
            self.guards.conditions.append((site, number))
        return number

    def operand(self, leaf: Any) -> Any:
        """An argument as a rule takes it."""
        if isinstance(leaf, Scalar):
            leaf.used = True
            return Operand(leaf.value, leaf)
        if isinstance(leaf, torch.Tensor):
            return Operand(self.aliases.read(self.aliases.slot(leaf)), hollow(leaf))
        return leaf

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if name.base in control.RULES and isinstance(func, torch._ops.HigherOrderOperator):
            return control.RULES[name.base](self, *args, **kwargs)
        if draw := self.chance.drawn(func, args, kwargs):
            with self:
                return draw()
        if args and isinstance(args[0], Growing) and not self.passive:
            return args[0].joined(func, *args[1:], **kwargs)
        if inspect.isfunction(func) and name.base not in _READS | _MEASURES | _HARMLESS:
            if name.base not in RULES or not RULES[name.base].whole:
                with self:
                    return redispatch_function(func, types, args, kwargs)

        def run() -> Any:
            with self.watch.expecting():
                return self._heap.count(func(*mapped(_example, args), **mapped(_example, kwargs)))

        if name.base in _TEXTS and not self.passive and self.aliases.slot(args[0]).traced:
            if not places.only_reports():
                message = "Python cannot use the elements of a traced tensor as text"
                self.report(Refused(message, "only print or log it", "unsupported-python"))
        if (name.mutates or "out" in kwargs) and isinstance(
            x := kwargs.get("out", (*args, None)[0]), torch.Tensor
        ):
            self.flow.writing(self.aliases.slot(x).owner)
        if self.passive or name.base in _HARMLESS or name.is_predicate:
            return run()
        slots = [self.aliases.slot(tensor) for tensor in leaves((args, kwargs), torch.Tensor)]
        if name.base in _MEASURES | _READS and slots and slots[0].traced:
            return self._numbers(name.base, slots[0], run(), [*args[1:], *kwargs.values()])
        return self._call(name, run, slots, args, dict(kwargs))

    def _numbers(self, name: str, slot: Slot, result: Any, axes: list[Any]) -> Any:
        with self.building():
            x, shape = self.aliases.read(slot), slot.tensor().shape
            if name in _MEASURES or name == "tolist":
                pairs = zip(self.b.sizes(x), shape, strict=True)
                sizes = [
                    n if isinstance(n, int) else scalar(self, n, known, frozenset([n]))
                    for n, known in pairs
                ]
                if name in ("numel", "nelement"):
                    return self.handed_out(count(sizes))
                if name == "tolist":
                    return self._listed(x, result, list(map(int, sizes)))
                axis = 0 if name == "__len__" else next(iter(axes), None)
                if axis is None:
                    return torch.Size([self.handed_out(size) for size in sizes])
                return self.handed_out(sizes[axis])
            x = self.b.value(x.reshape(())) if x.rank else x
            number = self._listed(x, result, [])
            return self.handed_out(number) if name == "item" else type(result)(number)
        return result

    def _listed(self, x: Traced, example: Any, sizes: list[int]) -> Any:
        if sizes:
            return [self._listed(self.b.value(x[i]), n, sizes[1:]) for i, n in enumerate(example)]
        return scalar(self, as_dtype(self.b, x, DTYPES[type(example)]), example, of_data=True)

    def _call(
        self, name: Name, run: Callable[[], Any], slots: list[Slot], args: Any, kwargs: Any
    ) -> Any:
        aliases = self.aliases
        target = args[0] if name.mutates and args else kwargs.get("out")
        target = kwargs.get("input") if name.mutates and not args else target
        written = aliases.slot(target) if isinstance(target, torch.Tensor) else None
        if written and (weight := aliases.weight_in.get(memory_of(target))):
            message = f"`forward` changes the module's own `{weight}`"
            hint = "a call keeps no state: take it as an argument, and return the new one"
            raise error("unsupported-python", message, places.user_span(), hint=hint)
        traced = any(slot.traced for slot in slots) or any(
            True for _ in leaves((args, kwargs), Scalar)
        )
        traced |= name.base == "noise_like"
        call, before = Call(self, name), None
        # A constant is copied before the call, which may change it.
        with self.building() if traced else contextlib.nullcontext():
            if traced:
                before = aliases.read(written.owner) if written else None
                call.bind(mapped(self.operand, args), mapped(self.operand, kwargs))
        result = run()
        if not traced and not written and slots:
            call.bind_later(args, kwargs)

        if written and not name.reshapes:
            call.result = hollow(target)
            if traced:
                with self.building(written.owner):
                    aliases.write(written, call.values()[0], before)  # type: ignore[arg-type]
            else:
                written.owner.writes += 1
            return result
        if written and not traced:
            written.owner.writes += 1
            return result
        operands = {id(slot.tensor()) for slot in slots}
        if id(result) in operands and not name.reshapes:
            return result
        if type(result) in (tuple, list):
            # An operand that comes back among others may not do so for other sizes.
            result = type(result)(x.detach() if id(x) in operands else x for x in result)
        self._results(call, result, slots, traced)
        return result

    def _results(self, call: Call, result: Any, slots: list[Slot], traced: bool) -> None:
        tensors, made = list(leaves(result, torch.Tensor)), []
        call.result = mapped(hollow, result)
        named = [slot for slot in slots if slot.name != "constant"]
        name = max(named, key=lambda slot: slot.tensor().numel()).name if named else "constant"
        for position, tensor in enumerate(tensors):
            parent = next((s for s in slots if memory_of(s.tensor()) == memory_of(tensor)), None)
            derive = call.replay(position) if parent and parent is slots[0] else None
            made.append(self.aliases.add(tensor, name=name, parent=parent, derive=derive))
        if traced:
            with self.building(*made):
                for slot, value in zip(made, call.values(), strict=True):
                    slot.value = as_dtype(self.b, value, element_of(slot.tensor()))


class _Watch(TorchDispatchMode):
    """Sees the kernels that run, to catch chance and what gets past the tracer."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer, self._expected = tracer, False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports dynamo, which takes seconds.

    @contextlib.contextmanager
    def expecting(self) -> Iterator[None]:
        outer, self._expected = self._expected, True
        try:
            yield
        finally:
            self._expected = outer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, name = self.tracer, func.overloadpacket.__name__
        with torch._C.DisableTorchFunction():
            if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name:
                hint = "pass the noise as an argument, or make it from torch.rand or torch.randn"
                tracer.report(
                    Refused(f"`{name}` draws random numbers of an unsupported kind", hint)
                )
            elif not self._expected and not tracer.passive and name not in ("detach", "alias"):
                operands = leaves((args, kwargs), torch.Tensor)
                if any(tracer.aliases.slot(tensor).traced for tensor in operands):
                    message = "this call runs an extension, which cannot be traced"
                    tracer.report(Refused(message, "call the Python function that it came from"))
            return func(*args, **(kwargs or {}))
