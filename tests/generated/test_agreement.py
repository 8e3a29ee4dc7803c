"""A seeded slice of `make fuzz`, and proof that it can fail."""

import inspect

import pytest

from relayish.passes import append, loops, patterns, seek, simplify
from tests.generated import fuzz, growth, recurrent
from tests.generated.agreement import Trial
from tests.generated.everyday import Everyday
from tests.generated.forests import Forests
from tests.generated.numbers import Numbers


def test_the_passes_agree_with_the_interpreter():
    totals = fuzz.run(40, shrink=False)
    assert totals["programs"] == 40
    for name in ("simplify", "make_loops", "inline", "hoist", "reassociate"):
        assert totals[f"changed by {name}"], f"no program gives {name} any work"


def test_most_recurrent_programs_have_their_work_moved():
    totals = fuzz.run(
        40, native=3, shrink=False, strategy=lambda: fuzz.mixed([recurrent.Recurrent])
    )
    assert totals[recurrent.REACHED] >= 25 and totals["run as plain Python"] >= 30


def test_python_s_numbers_agree_with_plain_python():
    totals = fuzz.run(40, native=1, shrink=False, strategy=lambda: fuzz.mixed([Numbers]))
    assert totals["run as plain Python"] == 40


def test_everyday_python_agrees_with_itself():
    totals = fuzz.run(12, native=1, shrink=False, strategy=lambda: fuzz.mixed([Everyday]))
    assert totals["run as plain Python"] == 12


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4, 5, 7, 9])
def test_batched_items_agree_with_plain_python(seed):
    trial = Trial(Forests(seed).text())
    trial.as_plain_python()
    trial.passes()


@pytest.mark.parametrize("seed", range(5))
def test_work_grows_with_the_steps_and_no_faster(seed):
    trial = Trial(source := growth.Linear(seed).text())
    trial.as_plain_python()
    trial.passes()
    growth.check(source)


@pytest.mark.parametrize(
    ("module", "name", "state"), [(append, "_cycles", 0), (seek, "_first_read", -1)]
)
def test_growth_that_the_compiler_adds_is_caught(module, name, state, monkeypatch, tmp_path):
    monkeypatch.setenv("RELAYISH_CACHE", str(tmp_path))
    monkeypatch.setattr(module, name, lambda *args: None)
    with pytest.raises(AssertionError, match="grow from"):
        growth.check(growth.Linear(0).text([growth.STATES[state]]))


def test_native_code_agrees_with_the_interpreter():
    assert fuzz.run(3, native=3, start=1, shrink=False)["native"] == 3


# In one function of a pass, some right text, the wrong text to put there, and a seed that finds
# it early. Most seeds take under a hundred programs.
PLANTED = {
    "work that differs in an attribute is shared": (simplify, "_key", "repr(expr.attrs)", "0", 8),
    "a list is built back to front": (loops, "_looped", "reverse=True", "reverse=False", 10),
    "cases lose their order": (patterns, "_block", "_decide(rows,", "_decide(rows[::-1],", 2),
}


@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_caught(bug, monkeypatch):
    module, name, right, wrong, seed = PLANTED[bug]
    source, made = inspect.getsource(getattr(module, name)), {}
    assert right in source, "the pass has changed: plant this bug again"
    exec(source.replace(right, wrong), vars(module), made)
    monkeypatch.setattr(module, name, made[name])
    with pytest.raises(AssertionError, match="where the interpreter gives"):
        fuzz.run(500, start=seed, shrink=False)
