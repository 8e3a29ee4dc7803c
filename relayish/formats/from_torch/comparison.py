"""Compares an imported model with plain torch on the example.

Rounding can grow without limit, in a chaotic recurrence or at a near tie. So where the two differ,
torch runs again with its operands nudged in their last digits. A difference is a fault only if
torch's own result stands still under that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from relayish.diagnostics import Error, error
from relayish.formats.from_torch.nesting import fields_of, mapped
from relayish.formats.from_torch.objects import Opener, is_object
from relayish.ir.data import Record
from relayish.ir.lists import List

Results = dict[str, np.ndarray]
"""Each tensor and number in a result, by its path."""

_RELATIVE, _ABSOLUTE = 1e-4, 1e-6
_NUDGES = {torch.float16: 2, torch.bfloat16: 2, torch.float32: 32, torch.float64: 32}
"""In units of the last place."""
_TRIALS = 12
_MARGIN = 16
"""How many times larger than what nudging does a difference may be."""
_CHUNK = 1 << 16


def results_of(returned: Any, opener: Opener) -> Results:
    def parts(path: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
        value = opener.opened(value) if is_object(value) else value
        fields = {k: value[k] for k in value.keys()} if isinstance(value, Record) else None
        if fields is not None or (fields := fields_of(value)) is not None:
            for name, item in fields.items():
                yield from parts(f"{path}.{name}", item)
        elif isinstance(value, tuple | list | List):
            for position, item in enumerate(value):
                yield from parts(f"{path}[{position}]", item)
        elif isinstance(value, torch.Tensor):
            wide = value.float() if value.dtype == torch.bfloat16 else value
            yield from parts(path, wide.numpy(force=True))
        elif np.iscomplexobj(value):
            yield from parts(path, np.stack([value.real, value.imag], -1))
        elif value is not None:
            yield path, np.asarray(value)

    return dict(parts("result", returned))


def _gaps(expected: np.ndarray, got: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """By chunks, to need little memory: how far each element is off, or 0 if only by rounding."""
    floor = _ABSOLUTE
    if expected.dtype.kind == "f":
        sample = np.abs(expected.flat[:: expected.size // _CHUNK | 1])
        sample = sample[np.isfinite(sample) & (sample > 0)]
        # The lower quartile, since a mask may have filled most of a result with -1e9.
        floor += _RELATIVE * np.quantile(sample, 0.25, method="lower") if sample.size else 0
    flat = expected.reshape(-1), got.reshape(-1)
    for start in range(0, expected.size, _CHUNK):
        a, b = (x[start : start + _CHUNK] for x in flat)
        if expected.dtype.kind != "f":
            yield start, (a != b).astype(np.float32)
            continue
        with np.errstate(all="ignore"):
            gap = np.abs(a - b)
            near = np.isfinite(a) & (gap <= _RELATIVE * np.abs(a) + floor)
        same = near | (a == b) | (np.isnan(a) & np.isnan(b))
        yield start, np.where(same, 0, np.where(np.isnan(gap), np.inf, gap))


def _form(x: np.ndarray | None) -> str:
    return "nothing" if x is None else f"{x.dtype}{list(x.shape)}"


class _Difference:
    """Of one tensor: which elements are off, and by how much at most."""

    def __init__(self, expected: np.ndarray | None, got: np.ndarray | None) -> None:
        self.of_form = _form(expected) != _form(got)
        self.largest, self.worst, self.off = 0.0, 0, []
        if expected is not None and got is not None and not self.of_form:
            for start, gaps in _gaps(expected, got):
                self.off.append(gaps > 0)
                if gaps.max() > self.largest:
                    self.largest, self.worst = float(gaps.max()), start + int(gaps.argmax())

    def __bool__(self) -> bool:
        return self.of_form or self.largest > 0


def _differences(expected: Results, got: Results) -> dict[str, _Difference]:
    found = {path: _Difference(expected.get(path), got.get(path)) for path in expected | got}
    return {path: difference for path, difference in found.items() if difference}


class _Nudged(TorchDispatchMode):
    """Scales each float operand by chance. Odd and even seeds push in opposite directions.

    What torch leaves undefined is settled as in the model: new memory is zero, and ties keep
    their order. Without a seed, that is all.
    """

    def __init__(self, seed: int | None) -> None:
        super().__init__()
        self.sign = 0 if seed is None else (-1) ** seed
        self.chance = torch.Generator().manual_seed((seed or 0) // 2)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def _nudged(self, x: Any) -> Any:
        if not isinstance(x, torch.Tensor) or x.dtype not in _NUDGES:
            return x
        if x.layout != torch.strided:
            return x
        noise = torch.empty_like(x, device="cpu").uniform_(-1, 1, generator=self.chance)
        size = self.sign * _NUDGES[x.dtype] * torch.finfo(x.dtype).eps
        return noise.to(x.device).mul_(size).add_(1).mul_(x)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if self.sign:
            # What is viewed or written must stay the same memory.
            pairs = zip(args, func._schema.arguments, strict=False)
            args = [x if slot.alias_info else mapped(self._nudged, x) for x, slot in pairs]
        if func is torch.ops.aten.topk.default and args[0].dim():
            x, k, dim, largest = (*args, *(-1, True)[len(args) - 2 :])[:4]
            ordered = torch.sort(x, dim=dim, descending=largest, stable=True)
            return tuple(part.narrow(dim, 0, k).contiguous() for part in ordered)
        if func is torch.ops.aten.sort.default:
            options = dict(zip(("dim", "descending"), args[1:], strict=False))
            return tuple(torch.sort(args[0], stable=True, **options))
        result = func(*args, **kwargs)
        return result.zero_() if name.removeprefix("new_").startswith("empty") else result


def _unexplained(
    plain: Callable[[], Results], expected: Results, wrong: dict[str, _Difference]
) -> dict[str, _Difference]:
    """Those of the differences that are elsewhere, or much larger, than nudging makes them."""
    wrong, reach = dict(wrong), dict.fromkeys(wrong, 0.0)
    counts = {path: sum(map(np.count_nonzero, one.off)) for path, one in wrong.items()}
    for seed in range(_TRIALS):
        try:
            with _Nudged(seed):
                moved = _differences(expected, plain())
        except Exception:  # A check in `forward` may want an exact number.
            continue
        for path in wrong.keys() & moved.keys():
            one, other = wrong[path], moved[path]
            if one.of_form or other.of_form:
                if other.of_form:
                    del wrong[path]
                continue
            reach[path] = max(reach[path], other.largest)
            one.off = [a & ~b for a, b in zip(one.off, other.off, strict=True)]
            steady = sum(map(np.count_nonzero, one.off))
            if 2 * steady <= counts[path] and one.largest <= _MARGIN * reach[path]:
                del wrong[path]
        if not wrong:
            break
    return wrong


def _described(
    wrong: dict[str, _Difference], expected: Results, got: Results
) -> tuple[str, str, str]:
    """The first tensor that differs, at its worst element, and the two values."""
    path, difference = next(iter(wrong.items()))
    if difference.of_form:
        return path, _form(expected.get(path)), _form(got.get(path))
    index = tuple(map(int, np.unravel_index(difference.worst, expected[path].shape)))
    return f"{path}{list(index) or ''}", str(expected[path][index]), str(got[path][index])


def compare(plain: Callable[[], Results], got: Results) -> None:
    """`plain` runs torch afresh on the example, and `got` is what the model gives."""
    if not _differences(plain(), got):
        return
    with _Nudged(None):
        expected, again = plain(), plain()
    if unsteady := _differences(expected, again):
        message = "`forward` gives another result each time: `{}` is {} and then {}"
        hint = "a call keeps no state, and only torch's random numbers are followed"
        raise error(
            "unsupported-python", message.format(*_described(unsteady, expected, again)), hint=hint
        )
    del again
    wrong = _differences(expected, got)
    if wrong := wrong and _unexplained(plain, expected, wrong):
        raise _refusal(*_described(wrong, expected, got))


def _refusal(place: str, expected: str, got: str) -> Error:
    message = (
        f"the imported model differs from PyTorch on the example: `{place}` is {got}, "
        f"where PyTorch gives {expected}"
    )
    note = (
        "tracing cannot see `is` or `type` applied to a size in every place, nor state outside the "
        "module; if `forward` relies on neither, this is a fault in relayish"
    )
    return error("wrong-result", message, notes=[note])
