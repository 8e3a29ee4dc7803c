import relayish as ry
from relayish.driver.binding import Binding
from relayish.passes import manager
from relayish.passes.manager import Group, Pass
from relayish.passes.notes import Notes
from relayish.passes.pipeline import INLINE, SIMPLIFY


def core():
    twice = ry.function(lambda x: x + x)
    return Binding(ry.function(lambda x: twice(twice(x)))).check([ry.Tensor[2]]).core()


def test_a_group_repeats_until_nothing_changes():
    steps = list(manager.steps(core(), [Group([INLINE, SIMPLIFY], repeats=True)], Notes()))
    assert [step.name for step in steps] == ["inline", "simplify"] * 2
    assert len(steps[-1].program.functions) == 1


def test_a_group_that_cannot_help_is_named_and_not_run():
    program = core()
    skipped = Group([Pass("fails", lambda *_: 1 / 0)], when=lambda program: False)
    assert list(manager.steps(program, [skipped], Notes())) == [("fails", program, 0.0)]
