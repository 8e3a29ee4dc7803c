import re
from html import unescape

import numpy as np

import relayish as ry
from relayish import Tensor
from tests.repl import sample


def text_of(thing):
    return unescape(re.sub(r"<[^>]*>", "", thing._repr_html_()))


def test_a_function_shows_its_type_program_and_weights():
    assert "lookup(table: Tensor[3, 2], i: int) -> Tensor[2]" in text_of(sample.lookup)
    module = ry.Module(sample.cell)
    assert str(module).strip() in text_of(module)
    assert "Wfloat32[2, 2] [[0.5, -1], [2, 0.25]]" in text_of(module)


def test_a_callable_shows_what_is_left_to_give():
    run = ry.interpret(sample.lookup, {"table": np.ones((3, 2))})
    assert text_of(run) == "lookup(i: int) -> Tensor[2]interpreted, with table bound"


def test_a_function_with_a_mistake_shows_the_report():
    @ry.function
    def wrong(x: Tensor[2, 3]):
        return x @ x

    assert "error[shape-mismatch]" in text_of(wrong)


def test_names_stay_text():
    x = ry.var("<script>alert(1)</script>")
    function = ry.Function([x], x + 1)
    for thing in (function, ry.interpret(function), ry.interpret(function, {x.name: 1})):
        assert "<script" not in thing._repr_html_() and "<script>" in text_of(thing)
