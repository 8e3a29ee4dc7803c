"""`ry.parse` runs nothing, and gives only `ry.Error` for text that is wrong."""

import contextlib
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relayish as ry
from tests.dsl import programs
from tests.dsl.oracles import mistake, mistakes

HEAD = "import relayish as ry\nfrom relayish import Cons, List, Tensor, internal, ops\n"
ENTRY = "\ndef main(x):\n    return x\n"


@pytest.mark.parametrize(
    "template",
    [
        "{}" + ENTRY,
        "x = {}" + ENTRY,
        "def main(x):\n    return {}",
        "def main(x={}):\n    return x",
        "def main(x: {}):\n    return x",
        'def main(x: "{}"):\n    return x',
        'def main(x: List["{}"]):\n    return x',
        "@{}" + ENTRY,
        "class A(ry.Data):\n    {}" + ENTRY,
        "class A({}): ..." + ENTRY,
        'class A(ry.Data):\n    x: List["{}"]\ndef main(x: A):\n    return x',
    ],
)
@pytest.mark.parametrize(
    "action",
    ["open({!r}, 'w')", "__import__('pathlib').Path({!r}).touch()", "Cons._scope.np.save({!r}, 1)"],
)
def test_parsing_runs_nothing(template, action, tmp_path):
    assert mistakes(ry.parse, HEAD + template.format(action.format(str(tmp_path / "made"))))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", ["Cons._scope", "ops.add.operands", "main.link", "ry.Data.mro"])
def test_no_attribute_leads_out_of_the_fixed_names(path):
    text = HEAD + f"def main(x):\n    y = {path}\n    return x"
    assert mistake(ry.parse, text).code == "unknown-name"


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("", "syntax"),
        ("def f(x:\n", "syntax"),
        ("\0", "syntax"),
        ("x = " + "(" * 500 + ")" * 500, "syntax"),
        ("import os" + ENTRY, "unknown-name"),
        (HEAD + "() = ry.dims('H')" + ENTRY, "arity"),
        (HEAD + "def main(x: ry.Record[1]):\n    return x", "bad-annotation"),
        (HEAD + "class A(ry.Data):\n    x: '1.5'" + ENTRY, "bad-annotation"),
        (HEAD + "def main(x):\n    return ry.Data(x)", "unsupported-python"),
        ("x = 9 ** 9 ** 9" + ENTRY, "limit"),
        ("x = (0,) * 10**9" + ENTRY, "limit"),
        (HEAD + "w = internal.weight('w', Tensor[2])" + ENTRY, "unknown-name"),
        (HEAD + "v = internal.weight('v', Tensor[2])" + ENTRY, "shape-mismatch"),
        (HEAD + "class A(ry.Data):\n    __class__: int" + ENTRY, "bad-annotation"),
    ],
)
def test_malformed_text_is_named_and_placed(text, code):
    found = mistake(ry.parse, text, {"v": np.ones(3, np.float32)})
    assert (found.code, found.labels[0].span.file) == (code, "<text>")


MODULES = [ry.Module(function) for function, _ in programs.CASES.values()]
TOKEN = re.compile(r"\w+|\s+|.")
TEXTS = [TOKEN.findall(str(module)) for module in MODULES]
WORDS = sorted({token for tokens in TEXTS for token in tokens if token.isidentifier()})
WORDS += ["None", "()", "[]", "''", "...", "-1", "1.5", "True", "10**30", "(1, 2)", "{}"]


@settings(max_examples=400)
@given(st.randoms(use_true_random=True))
def test_damaged_text_gives_a_module_or_an_error_and_nothing_else(random):
    number = random.randrange(len(TEXTS))
    tokens = list(TEXTS[number])
    for _ in range(random.randint(1, 2)):
        place = random.choice([i for i, token in enumerate(tokens) if token.isalnum()])
        tokens[place] = random.choice(random.choice([WORDS, WORDS[-11:], tokens]))
    with contextlib.suppress(ry.Error):
        module = ry.parse("".join(tokens), MODULES[number].weights)
        assert ry.parse(str(module), module.weights) == module
        ry.infer(module)
