"""Seeded weights for the layers of `nn`, in PyTorch's names and layouts.

No bias is zero and no scale is one, so that a model which drops one gives another result.
"""

from __future__ import annotations

import math

from relayish.ir.data import Record
from relayish.workloads.workload import Seeded

Kernel = int | tuple[int, ...]


class Weights(Seeded):
    def dense(self, inputs: int, outputs: int, gain: float = 1.0) -> Record:
        bound = inputs**-0.5
        weight = self.uniform((outputs, inputs), gain * bound)
        return Record(weight=weight, bias=self.uniform((outputs,), bound))

    def embedding(self, count: int, size: int) -> Record:
        return Record(weight=self.uniform((count, size), 3**0.5))

    def cell(self, gates: int, inputs: int, hidden: int) -> Record:
        rows, bound = gates * hidden, hidden**-0.5
        return Record(
            weight_ih=self.uniform((rows, inputs), bound),
            weight_hh=self.uniform((rows, hidden), bound),
            bias_ih=self.uniform((rows,), bound),
            bias_hh=self.uniform((rows,), bound),
        )

    def bilstm(self, inputs: int, hidden: int) -> Record:
        return Record(forward=self.cell(4, inputs, hidden), backward=self.cell(4, inputs, hidden))

    def conv(self, inputs: int, outputs: int, kernel: Kernel, gain: float = 6**0.5) -> Record:
        """The default gain is He's, which keeps a signal's size through a ReLU."""
        sides = (kernel, kernel) if isinstance(kernel, int) else kernel
        bound = (inputs * math.prod(sides)) ** -0.5
        weight = self.uniform((outputs, inputs, *sides), gain * bound)
        return Record(weight=weight, bias=self.uniform((outputs,), bound))

    def conv_norm(self, inputs: int, outputs: int, kernel: Kernel, gain: float = 6**0.5) -> Record:
        return Record(conv=self.conv(inputs, outputs, kernel, gain), norm=self.batch_norm(outputs))

    def layer_norm(self, size: int) -> Record:
        return Record(weight=self.uniform((size,), 0.25, 1), bias=self.uniform((size,), 0.1))

    def batch_norm(self, size: int) -> Record:
        mean, variance = self.uniform((size,), 0.1), self.uniform((size,), 0.25, 1)
        return Record(**self.layer_norm(size), running_mean=mean, running_var=variance)
