"""A seeded slice of `make fuzz`, and the faults that it has found."""

import pytest

import relayish as ry
from relayish import Tensor
from tests.damaged import fuzz, mutations, specimens
from tests.dsl.oracles import define


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_loads_or_is_refused(tmp_path):
    (sound := tmp_path / "sound").mkdir()
    specimens.write(sound)
    totals, faults = fuzz.run(sound, tmp_path, 40 * len(mutations.INSIDE))
    assert not faults
    for suffix in mutations.INSIDE:
        assert totals[suffix, "loads"] and totals[suffix, "refused"], suffix


def test_a_chain_of_arithmetic_on_sizes_takes_no_exponential_time():
    steps = "\n    ".join(["n = n * 1 + 1"] * 25)
    f = define(f"@ry.function\ndef f(x):\n    n = len(x)\n    {steps}\n    return ops.zeros(n)").f
    assert ry.infer(f, Tensor[3]).result == Tensor[28]
