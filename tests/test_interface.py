"""Pins the public names, signatures and commands. A line of interface.txt may never be taken back.

After adding to the interface, run `python -m tests.test_interface`.
"""

import argparse
import importlib
import inspect
from pathlib import Path

import relayish as ry
from relayish import cli
from relayish.driver.compiled import Compiled

PINNED = Path(__file__).with_name("interface.txt")
INTERNAL = {"at", "at_read_time", "captures", "key", "link", "parameters", "passes", "uses"}


def signature(thing):
    """Without annotations, which may change."""
    if inspect.isclass(thing) and issubclass(thing, ry.Data):
        return f"({', '.join(thing.__match_args__)})"
    if not callable(thing) or isinstance(thing, type(ry.float32)):
        return ""
    found = inspect.signature(thing)
    parameters = [
        p.replace(annotation=p.empty, default=getattr(p.default, "name", p.default))
        for p in found.parameters.values()
        if not p.name.startswith("_")
    ]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def interface():
    for module in (
        ry,
        ry.ops,
        ry.ops.linalg,
        ry.ops.fft,
        ry.random,
        ry.prelude,
        ry.nn,
        ry.workloads,
    ):
        for name in sorted(module.__all__):
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path + signature(thing)
            for member, value in sorted(vars(thing).items()) if inspect.isclass(thing) else ():
                if not member.startswith("_") and member not in INTERNAL:
                    yield f"{path}.{member}{signature(value)}"
    for method in (Compiled.explain, Compiled.prepare, Compiled.source):
        yield f"relayish.compile(...).{method.__name__}{signature(method)}"
    for command, (module, _) in sorted(cli._COMMANDS.items()):
        importlib.import_module(module).add_arguments(
            parser := argparse.ArgumentParser(add_help=False)
        )
        for action in parser._actions:
            yield f"relayish {command} {' '.join(action.option_strings) or action.dest.upper()}"


def test_the_interface_is_as_pinned():
    pinned, found = set(PINNED.read_text().splitlines()), set(interface())
    assert not pinned - found, "users' programs depend on these"
    assert not found - pinned, "if these are meant to be public for good, pin them"


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in interface()))
