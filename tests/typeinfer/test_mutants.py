"""Reports point at the line that is wrong."""

import pytest

from tests.typeinfer.mutants import MODELS, mutants, run


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_each_example_runs_as_written(path):
    run(path.read_text(), f"<{path.stem}>")


def test_the_changed_line_is_among_at_most_five_labels():
    everything = [mutant for path in MODELS for mutant in mutants(path)]
    assert len(everything) >= 200
    assert {mutant.kind for mutant in everything} == {"dimension", "dtype", "order"}
    missed = [mutant.source for mutant in everything if not mutant.found]
    assert len(missed) <= 0.02 * len(everything), missed
    several = [mutant.source for mutant in everything if len(mutant.diagnostics) > 1]
    assert len(several) <= 0.02 * len(everything), several
