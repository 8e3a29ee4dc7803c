"""Imports a module with one example, and compares it with torch on others."""

import dataclasses
import os

import torch
from torch import nn

import relayish as ry
from relayish.ir import nodes, walk
from tests.compare import assert_same

THOROUGH = bool(os.environ.get("RELAYISH_THOROUGH"))


class Forward(nn.Module):
    """`function(self, *args)` as a module that has the given parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args):
        return self.function(self, *args)


def seeded(module):
    """In evaluation mode, with no weight or statistic left at a plain 0 or 1."""
    torch.manual_seed(0)
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.is_floating_point():
                tensor.uniform_(*((0.5, 1.5) if name.endswith("running_var") else (-0.5, 0.5)))
    return module.eval()


def plain(value):
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return tuple(plain(item) for item in value.values() if item is not None)
    if isinstance(value, tuple | list) or value is None:
        return tuple(map(plain, value or ()))
    return value.detach().numpy() if isinstance(value, torch.Tensor) else value


def agree(module, *calls, native=False):
    """The first call is the example."""
    calls = [call if isinstance(call, tuple) else (call,) for call in calls]
    model = ry.from_torch(seeded(module), calls[0])
    for run in [ry.interpret(model), *([ry.compile(model)] if native else [])]:
        for args in calls:
            assert_same(run(*args), plain(module(*args)))
    return model


def composites(model):
    """The names of the composites that the entry function calls, in order."""
    program = model._program
    calls = [let.expr for let in walk.all_lets(program.main.body)]
    callees = [program.functions[c.function] for c in calls if isinstance(c, nodes.Call)]
    return [callee.attrs["composite"] for callee in callees if "composite" in callee.attrs]
