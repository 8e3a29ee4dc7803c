"""Printed IR reads back to an equal program."""

import struct

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import relayish as ry
from relayish import Tensor, ops
from relayish.driver.binding import Binding
from relayish.ir import nodes as ir
from relayish.ir import walk
from relayish.ir.printer import Printer
from relayish.passes.pipeline import STAGES, advance
from tests.dsl import programs
from tests.dsl.generated import sources
from tests.dsl.oracles import assert_same, define

ODD_NAMES = ["a/b:0", "a.b", "a_b", "0", "def", "größe", "a'\"\n", "ops", "_1", "ﬁ", "fi", "__x"]


def read_back(program, types=True):
    printer = Printer(program, types)
    return ry.parse(printer.text(), printer.weights)


class _Erase(walk.Renamer):
    def bind(self, var):
        self.mapping[var] = ir.Var(var.name)
        return self.mapping[var]

    def function(self, function):
        made = super().function(function)
        return ir.Function(made.name, made.params, made.body, None, made.attrs)


def assert_reads_back(program):
    assert read_back(program) == ry.Module(program), Printer(program).text()
    erased = walk.map_functions(program, _Erase().function)
    assert read_back(program, types=False) == ry.Module(erased), Printer(program, False).text()


def stages(function, args):
    yield ry.Module(function)._program
    core = Binding(function).check(args, general=True).core()
    yield from (advance(core, stage) for stage in STAGES[1:])


@pytest.mark.parametrize("name", programs.CASES)
def test_the_whole_subset_reads_back_at_every_stage(name):
    function, (args, *_) = programs.CASES[name]
    for program in stages(function, args):
        assert_reads_back(program)
        assert_same(read_back(program)(*args), function(*args))


@settings(max_examples=25, phases=[Phase.generate])
@given(sources())
def test_generated_programs_read_back_at_every_stage(source):
    v = np.float32([0.5, -1, 2])
    for program in stages(define(source, W=v * 3).main, (1, 2, v)):
        assert_reads_back(program)


def test_the_text_is_the_source_that_a_person_would_write():
    assert (
        str(ry.Module(programs.lstm))
        == """\
import relayish as ry
from relayish import Cons, Nil, ops


@ry.function
def lstm(xs, h, c, w, u, b):
    match xs:
        case Nil():
            return Nil()
        case Cons(x, rest):
            i, f, g, o = ops.split(x @ w + h @ u + b, 4, axis=-1)
            c_1 = ops.sigmoid(f) * c + ops.sigmoid(i) * ops.tanh(g)
            h_1 = ops.sigmoid(o) * ops.tanh(c_1)
            return Cons(h_1, lstm(rest, h_1, c_1, w, u, b))
"""
    )


def test_attributes_at_their_defaults_are_left_out():
    f = ry.function(lambda x: (ops.sum(x), x.max(0), ops.zeros(3), x.astype(ry.int32)))
    wanted = "ops.sum(x), ops.max(x, axis=0), ops.zeros(3), ops.astype(x, ry.int32)"
    assert wanted in str(ry.Module(f))


def test_printed_text_also_runs_as_python():
    function, (args, *_) = programs.CASES["generic_data"]
    text = str(ry.Module(programs.early_exits))
    assert define(text).early_exits(12) == programs.early_exits(12)
    assert ry.Module(define(str(ry.Module(function))).generic_data) == ry.Module(function)


SPECIAL_64 = [0x7FF << 52, 0xFFF << 52, 0x7FF8 << 48, 0xFFF8 << 48, 0x7FF8 << 48 | 5, 1 << 63, 1]
SPECIAL_32 = [0xFF << 23, 0x1FF << 23, 0x7FC << 20, 0xFFC << 20, 0x7FC << 20 | 5, 1 << 31, 1]


def assert_constant_survives(value):
    module = ry.Module(ry.Function([], value))
    (found,) = ry.parse(str(module))._program.main.body.exit.args
    assert np.asarray(found.value).tobytes() == np.asarray(value).tobytes(), str(module)
    assert ry.parse(str(module)) == module


def assert_floats_survive(wide, narrow):
    assert_constant_survives(struct.unpack("d", struct.pack("Q", wide))[0])
    assert_constant_survives(np.array(wide, np.uint64).view(np.float64))
    assert_constant_survives(np.array(narrow, np.uint32).view(np.float32))


@pytest.mark.parametrize(("wide", "narrow"), list(zip(SPECIAL_64, SPECIAL_32, strict=True)))
def test_special_floats_survive_bit_for_bit(wide, narrow):
    assert_floats_survive(wide, narrow)


@settings(max_examples=50)
@given(st.integers(0, 2**64 - 1), st.integers(0, 2**32 - 1))
def test_any_float_survives_bit_for_bit(wide, narrow):
    assert_floats_survive(wide, narrow)


def assert_names_survive(names):
    inputs = [ry.var(name, Tensor[2]) for name in names]
    record = ry.Record(**dict(zip(names, inputs, strict=True)))
    packed = ry.ScopeBuilder()
    packed.ret(sum(packed.let(n, record)[n] * 2**i for i, n in enumerate(names)))
    module = ry.Module(ry.Function(inputs, packed.get(), name=names[0]))
    again = ry.parse(str(module))
    assert again == module and again.inputs == tuple(names)
    values = {name: np.float32([i, 1]) for i, name in enumerate(names)}
    assert_same(again(**values), sum(v * 2**i for i, v in enumerate(values.values())))


def test_odd_input_names_stay_distinct_and_stay_text():
    assert_names_survive(ODD_NAMES)


@settings(max_examples=40)
@given(st.lists(st.text(min_size=1, max_size=5), min_size=1, max_size=4, unique=True))
def test_any_input_names_survive(names):
    assert_names_survive(names)


def test_weights_keep_odd_names_and_their_bits():
    inputs = [ry.var(name) for name in ODD_NAMES]
    given = {name: np.float32([i, np.nan, -0.0]) for i, name in enumerate(ODD_NAMES)}
    module = ry.Module(ry.Function(inputs, tuple(inputs)), given)
    again = ry.parse(str(module), module.weights)
    assert again == module
    assert {k: v.tobytes() for k, v in again.weights.items()} == {
        k: v.tobytes() for k, v in given.items()
    }


@pytest.mark.parametrize(
    "other",
    [
        lambda x, y: x - y * 3.0,
        lambda x, y: y - x * 2.0,
        lambda x, y: x - y * 2,
        lambda x, y: x + y * 2.0,
        lambda x, y: (x - y * 2.0,),
        lambda x, y, z: x - y * 2.0,
    ],
)
def test_modules_are_equal_up_to_names_and_no_further(other):
    module = ry.Module(ry.function(lambda x, y: x - y * 2.0))
    assert module == ry.Module(ry.function(lambda a, b: a - b * 2.0))
    assert module != ry.Module(ry.function(other))


def test_the_shape_of_a_constant_tuple_is_not_folded_away():
    module = ry.Module(ry.function(lambda: ops.shape((2,))))
    assert ry.parse(str(module)) == module


def test_open_annotations_stay_as_open_as_they_were():
    @ry.function
    def f(a: Tensor, b: Tensor[...], c: Tensor[..., ry.int32], d: ry.List, e: object):
        return a

    assert_reads_back(ry.Module(f)._program)
