"""The examples in docs/errors.md and docs/language.md do what those pages say."""

import ast
import re
from pathlib import Path

import pytest

import relayish as ry
from relayish.typeinfer.reports import _CODES, _PLACES
from tests.dsl.oracles import define, mistake

DOCS = Path(__file__).parents[2] / "docs"
ERRORS = (DOCS / "errors.md").read_text("utf-8")
ENTRIES = dict(re.findall(r"^### (\S+)\n(.*?)(?=^### |\Z)", ERRORS, re.M | re.S))
EXAMPLE = re.compile(r"```python\n(.*?)```\n\n```text\n(.*?)\n```", re.S)
# These need a broken installation or a fault in the compiler; the features' own tests cause them.
NO_EXAMPLE = {"missing-dependency", "wrong-result"}
# The functions that take an error's code, and where they take it.
TAKE_A_CODE = dict.fromkeys(["error", "Diagnostic", "Fault", "fail", "_report", "_failure"], 0)
TAKE_A_CODE |= {"add": 1, "Misfit": 1, "multiple": 2, "_require": 2}


def codes_in_the_package():
    for path in Path(ry.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Call):
                name = getattr(node.func, "attr", getattr(node.func, "id", ""))
                for argument in node.args[TAKE_A_CODE.get(name, len(node.args)) :][:1]:
                    code = getattr(argument, "value", None)
                    if isinstance(code, str) and re.fullmatch("[a-z-]+", code):
                        yield code


def test_every_code_has_an_entry_and_every_entry_a_code():
    in_tables = {*_CODES.values(), *(code for code, _ in _PLACES.values() if code)}
    assert {*codes_in_the_package(), *in_tables} == set(ENTRIES)


@pytest.mark.parametrize("code", sorted(ENTRIES.keys() - NO_EXAMPLE))
def test_each_entry_has_an_example_that_gives_its_error(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ((source, shown),) = EXAMPLE.findall(ENTRIES[code])
    found = mistake(define, source)
    assert found.code == code and str(found).splitlines()[0] == shown


def test_the_sample_report_is_exact():
    source, shown = EXAMPLE.findall(ERRORS)[0]
    found = mistake(define, source)
    assert str(found).replace(found.labels[0].span.file, "model.py") == shown


def test_the_language_page_runs():
    page = (DOCS / "language.md").read_text("utf-8")
    assert define("\n".join(re.findall(r"```python\n(.*?)```", page, re.S))).count([1]) == 1
    for name in ry.prelude.__all__:
        assert re.search(rf"`{name}[(`]", page), name
