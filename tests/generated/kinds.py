"""The generator's own types, so that what it calls well typed owes nothing to inference."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Array:
    """A size of None is known only at run time."""

    shape: tuple = ()
    dtype: str = "float32"

    def __str__(self):
        return f"Tensor[{', '.join([*map(str, self.shape), f'ry.{self.dtype}'])}]"


@dataclass(frozen=True)
class Many:
    item: object

    def __str__(self):
        return f"List[{self.item}]"


@dataclass(frozen=True)
class Maybe:
    item: object

    def __str__(self):
        return f"Option[{self.item}]"


@dataclass(frozen=True)
class Pair:
    first: object
    second: object

    def __str__(self):
        return f"tuple[{self.first}, {self.second}]"


@dataclass(frozen=True)
class Arrow:
    params: tuple
    result: object

    def __str__(self):
        return f"Callable[[{', '.join(map(str, self.params))}], {self.result}]"


@dataclass(eq=False)
class Sum:
    """A declared data type. Its first constructor does not recurse."""

    name: str
    constructors: dict = field(default_factory=dict)

    def __str__(self):
        return self.name


FLOAT, INT, BOOL = Array(), Array((), "int64"), Array((), "bool")
RAGGED = Array((None,))


def constructors(kind):
    """The fields of each way to make a value that a pattern can take apart."""
    match kind:
        case Many(item):
            return {"Nil": (), "Cons": (item, kind)}
        case Maybe(item):
            return {"Nothing": (), "Some": (item,)}
        case Pair(first, second):
            return {"": (first, second)}
        case Sum():
            return kind.constructors
    return {}


def parts(kind):
    found = [kind]
    for part in found:
        found += {f: 0 for fields in constructors(part).values() for f in fields if f not in found}
    return found


def holds_function(kind):
    return any(isinstance(part, Arrow) for part in parts(kind))
