"""What happens when Python looks at a number that the model computes.

The trace holds only for the answer that Python got. So the model checks for that answer as it runs,
or, where the answer depends on a tensor's elements and steers the code, the import is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from relayish import ops
from relayish.diagnostics import Span
from relayish.formats.from_torch import places
from relayish.formats.from_torch.aliases import Refused
from relayish.formats.from_torch.scalars import Scalar, as_dtype
from relayish.formats.importing import Builder, Traced
from relayish.ir import types as ty

LOOP_ADVICE = (
    "a loop over `range` of a size or over rows keeps a length open, unless importing warns of it"
)
Axis = tuple[str, int]
"""An input's name, and one of its axes."""


@dataclass(frozen=True)
class Fixed:
    """An input's size that Python took as a number at `span`."""

    size: int
    span: Span


@dataclass(frozen=True)
class Findings:
    """What one trace learns, and the next knows from the start."""

    sizes: Mapping[Axis, Fixed]
    conditions: frozenset[places.Site]
    """Where a bool was made that nothing was seen to read, as happens if it only meets `is`."""


class Guards:
    def __init__(self, b: Builder, known: Findings, needed: Callable[[], None]) -> None:
        """`needed` is told whenever Python needs a value."""
        self.b, self.known, self.needed = b, known, needed
        self.reason = ""
        """Why the branch that Python is about to take could not be kept."""
        self.conditions: list[tuple[places.Site, Scalar]] = []
        self._inputs: dict[str, tuple[Traced, tuple[int, ...]]] = {}
        self._taken: list[tuple[frozenset[Traced], Span]] = []
        self._fixed: dict[Axis, Fixed] = {}
        self._checked: set[Any] = set()

    def admitted(self, name: str, x: Traced, shape: tuple[int, ...]) -> Traced:
        """An input, once it has the sizes that an earlier trace fixed.

        They are checked here and not by the type, so that the report can give the reason.
        """
        b, self._inputs[name] = self.b, (x, shape)
        sizes, hidden = b.sizes(x), list[Any](x.dims)
        for axis in range(x.rank):
            if fixed := self.known.sizes.get((name, axis)):
                message = (
                    f"tracing fixed the length of axis {axis} of `{name}` at {fixed.size}, because "
                    f"Python needs it as a number here; {LOOP_ADVICE}"
                )
                with b.at(fixed.span):
                    b.check(ops.equal(sizes[axis], fixed.size), message)
                sizes[axis], hidden[axis] = fixed.size, None
        if all(size is not None for size in hidden):
            return x
        return b.value(ops.reshape(b.widened(x, ty.Tensor[(*hidden, x.tensor.dtype)]), sizes))

    def take(self, number: Scalar) -> None:
        """Python uses this number itself."""
        self.needed()
        if number.of_data:
            hint = "keep it a tensor, or use .item() and hand the result straight to torch"
            raise Refused(f"{_FROM_DATA} as a number", hint, "unsupported-python")
        if not self.b.nested:
            self._taken.append((number.sizes, self.b.span))
            self._fix(*self._taken[-1])
        if number.value.atom not in self._checked:
            what = "this length" if number.sizes else "this number"
            message = f"tracing fixed {what} at {number.example}, because Python needs its value"
            expected = as_dtype(self.b, number.example, number.value.element)
            self.b.check(number.value == expected, f"{message}; {LOOP_ADVICE}")
            if not self.b.nested:
                self._checked.add(number.value.atom)

    def decide(self, condition: Scalar) -> None:
        """Python branches on this."""
        reason, self.reason = self.reason and f", and both cannot be kept: {self.reason}", ""
        if not (validates := places.validates(places.observer())):
            self.needed()
        if validates:
            message = "this check in the PyTorch model fails"
        elif condition.of_data:
            hint = "use torch.cond, torch.while_loop or torch.where"
            raise Refused(f"{_FROM_DATA} to choose a path{reason}", hint, "unsupported-python")
        else:
            message = (
                f"tracing fixed this condition at {condition.example}, as it is for the example; "
                "torch.cond keeps both sides"
            )
        value = condition.value
        self.b.check(value if condition.example else ops.logical_not(value), message)

    def _fix(self, sizes: frozenset[Traced], span: Span) -> None:
        variables = {variable for size in sizes for variable in self.b.dim(size).variables()}
        for name, (x, shape) in self._inputs.items():
            for axis, size in enumerate(x.dims):
                if variables.intersection(size.variables()):
                    self._fixed.setdefault((name, axis), Fixed(shape[axis], span))

    def findings(self) -> Findings:
        """The sizes are those that Python took, and those that have since proved equal to them."""
        for taken in self._taken:
            self._fix(*taken)
        unread = {site for site, condition in self.conditions if not condition.used}
        return Findings({**self._fixed, **self.known.sizes}, self.known.conditions | unread)


_FROM_DATA = "Python cannot use the elements of a traced tensor"
