"""Printed IR reads back to an equal program."""

import numpy as np
import pytest
from hypothesis import given, settings

import relayish as ry
from relayish.driver.callables import core_of
from relayish.ir.printer import Printer
from tests.dsl import programs
from tests.dsl.generated import sources
from tests.dsl.oracles import assert_same, define


def read_back(program, types=True):
    printer = Printer(program, types)
    return ry.parse(printer.text(), printer.weights)


def assert_reads_back(program):
    assert read_back(program) == ry.Module(program), Printer(program).text()
    bare = read_back(program, types=False)
    assert read_back(bare._program) == bare, str(bare)


def forms(function, args):
    yield ry.Module(function)._program
    yield core_of(ry.interpret(function)._check(args, {}, general=True)[1])


@pytest.mark.parametrize("name", programs.CASES)
def test_the_whole_subset_reads_back(name):
    function, (args, *_) = programs.CASES[name]
    for program in forms(function, args):
        assert_reads_back(program)
        assert_same(read_back(program)(*args), function(*args))


@settings(max_examples=40)
@given(sources())
def test_generated_programs_read_back(source):
    v = np.float32([0.5, -1, 2])
    for program in forms(define(source, W=v * 3).main, (1, 2, v)):
        assert_reads_back(program)
