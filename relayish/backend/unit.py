"""All that the functions of one program share: kernels, error sites, constants, planned memory."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from relayish import cache
from relayish.backend.kernels.kernel import Kernel
from relayish.backend.target import Target, Vectors
from relayish.ir import frozen
from relayish.ir.quantized import Quantized, Stored
from relayish.runtime import abi, weights
from relayish.runtime.artefact import Site

_WORTH_AN_ENTRY = 1 << 14  # bytes


class Packing(Protocol):
    """A layout for a constant, other than C order. Its `repr` says which.

    That of a quantized constant is in bytes.
    """

    def shape(self, value: Any) -> tuple[int, ...]: ...

    def fill(self, zeros: np.ndarray, value: Any) -> None: ...


class Constant(NamedTuple):
    """`place` is an offset among the small constants, or if negative a slot in the table."""

    place: int
    shape: tuple[int, ...]
    value: Stored
    packing: Packing | None

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8) if isinstance(self.value, Quantized) else self.value.dtype

    @property
    def size(self) -> int:
        return int(np.prod(self.shape)) * self.dtype.itemsize

    def write(self, zeros: np.ndarray) -> None:
        target = zeros[: self.size].view(self.dtype).reshape(self.shape)
        if self.packing is None:
            target[...] = self.value
        else:
            self.packing.fill(target, self.value)
        frozen.release(_arrays(self.value)[0])


def _arrays(value: Stored) -> list[np.ndarray]:
    return [value.codes, *value.parts.values()] if isinstance(value, Quantized) else [value]


@dataclass
class Unit:
    target: Target
    threads: int = 1
    kernels: dict[Kernel, str] = field(default_factory=dict)
    helpers: dict[str, str] = field(default_factory=dict)
    sites: dict[Site, int] = field(default_factory=dict)
    tasks: dict[str, str] = field(default_factory=dict)
    """The functions that may run on another thread, each with its name in the control code."""
    instructions: str = ""
    """What products of integers use, if there are any."""
    zero_points: bool = False
    """Whether any matrix has them."""
    registers: int = 0
    workspace_bytes: int = 0
    block_bytes: int = 0
    """Of the tensors of fixed size that have no planned place."""
    _constants: dict[object, Constant] = field(default_factory=dict)
    _large: dict[weights.Packed, Constant] = field(default_factory=dict)
    _small_bytes: int = 0

    @property
    def vectors(self) -> Vectors:
        return self.target.vectors

    @property
    def constant_bytes(self) -> int:
        return self._small_bytes + sum(abi.padded(one.size) for one in self._large)

    def reserve(self, size: int) -> int:
        """Planned memory lies below the workspace's first word, and the registers above."""
        self.workspace_bytes += -(-size // abi.HEADER) * abi.HEADER
        return -self.workspace_bytes

    def kernel(self, kernel: Kernel) -> str:
        if kernel not in self.kernels:
            plain = not hasattr(kernel, "dtype") and hasattr(kernel, "body")
            self.kernels[kernel] = kernel.title if plain else f"{kernel.title}_{len(self.kernels)}"
        return self.kernels[kernel]

    def constant(self, value: Stored, packing: Packing | None = None) -> Constant:
        """The place of a frozen array. Equal ones get the same, and nothing is copied yet."""
        if (key := (*map(frozen.identity, _arrays(value)), packing)) not in self._constants:
            shape = value.shape if packing is None else packing.shape(value)
            made = Constant(self._small_bytes, shape, value, packing)
            if made.size < _WORTH_AN_ENTRY or self.target.standalone:
                self._small_bytes += abi.padded(made.size)
            else:
                made = made._replace(place=-1 - len(self._large))
                self._large[weights.Packed(cache.name("weights", key), made.size)] = made
            self._constants[key] = made
        return self._constants[key]

    def small_constants(self) -> tuple[bytes, tuple[tuple[int, int], ...]]:
        """One block, and the offset and size of each in it."""
        block = np.zeros(self._small_bytes, np.uint8)
        self.write_constants(block.data)
        small = (one for one in self._constants.values() if one.place >= 0)
        return block.tobytes(), tuple((one.place, one.size) for one in small)

    def write_constants(self, zeros: memoryview) -> None:
        """The small ones. For a standalone target that is all of them."""
        for one in self._constants.values():
            if one.place >= 0:
                one.write(np.frombuffer(zeros, np.uint8)[one.place :])

    def large_constants(self) -> dict[weights.Packed, np.ndarray]:
        """Each is packed straight into the place where it stays."""
        for one in self._large.values():
            frozen.release(_arrays(one.value)[0])
        made = weights.make(list(self._large), lambda one, zeros: self._large[one].write(zeros))
        return dict(zip(self._large, made, strict=True))
