"""Each pass in docs/architecture.md makes the IR that is shown there, of the IR before it."""

import doctest
import re
from pathlib import Path

import numpy as np
import pytest

import relayish as ry
from relayish import List
from relayish.driver.binding import Binding
from relayish.ir.printer import Printer
from relayish.passes import manager, pipeline
from relayish.passes.notes import Notes
from relayish.passes.simplify import simplify
from tests.dsl.oracles import define

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"
SHOWN = re.findall(
    r"#### `(\w+)`.*?```py\n(.*?)\n# becomes\n(.*?)```", PAGE.read_text("utf-8"), re.S
)
TREE = """\
class Tree(ry.Data): ...
class Leaf(Tree):
    x: Tensor[256]
class Node(Tree):
    left: Tree
    right: Tree
"""
WEIGHTS = {name: np.full((256, 256), i, np.float32) for i, name in enumerate(("w", "u"), 1)}
WEIGHTS["row"] = ry.quantize(ry.Function([i := ry.var("i")], ry.ops.take(WEIGHTS["w"], i, 0)))


def printed(program):
    text = Printer(program, False).text()
    text = re.sub(r"ry\.(?:float32|int64)\(([-\d.]+)\)", r"\1", text[text.index("\n@") + 1 :])
    return re.sub(r"@ry\.function\n|\n(?=\n)|: Any", "", text)


def around(name, source):
    """The program before and after the first run of the pass that changes it."""
    source = TREE + re.sub("^def ", "@ry.function\ndef ", source, flags=re.M)
    before = Binding(define(source, List=List, **WEIGHTS).f).in_general().core()
    for step in manager.steps(before, pipeline.compiling(threads=2), Notes()):
        if step.name == name and printed(step.program) != printed(before):
            tidied = before if name == "simplify" else simplify(before)
            return printed(tidied), printed(
                step.program if name == "fuse" else simplify(step.program)
            )
        before = step.program
    raise AssertionError(f"{name} has nothing to do")


@pytest.mark.parametrize(("name", "source", "shown"), SHOWN, ids=[name for name, *_ in SHOWN])
def test_a_pass_does_what_is_shown(name, source, shown):
    matches = doctest.OutputChecker().check_output
    before, after = around(name, source)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert matches(shown, after, flags) and not matches(shown, before, flags), after


def test_every_pass_is_shown():
    passes = dict.fromkeys(manager.names(pipeline.compiling()))
    assert [name for name, *_ in SHOWN] == [name for name in passes if name not in pipeline.STAGES]
