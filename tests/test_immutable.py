import pickle
from dataclasses import field, replace

from relayish.immutable import immutable


@immutable(slots=True)
class Point:
    x: int
    note: str = field(default="", compare=False, repr=False)


@immutable(slots=True)
class Marked(Point): ...


@immutable(eq=False)
class Name:
    text: str


def test_it_compares_hashes_prints_and_pickles_as_a_frozen_dataclass_does():
    point = Point(1, "first")
    assert point == Point(1) != replace(point, x=2) and point != Marked(1)
    assert len({point, Point(1), Point(2)}) == 2 and repr(point) == "Point(x=1)"
    assert pickle.loads(pickle.dumps(point)).note == "first"
    assert Name("a") != Name("a")
