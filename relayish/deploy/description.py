"""A built model's types as JSON, for the Python and the JavaScript that call it."""

from __future__ import annotations

import json
from typing import Any

from relayish.boundary import flat
from relayish.deploy.built import Built
from relayish.ir import types as ty
from relayish.ir.lists import element_of


def of(model: Built, library: str) -> str:
    """A data type is a number, among `data`. `ports` counts a value's ry_tensors."""
    numbers: dict[ty.DataType, int] = {}
    pending: list[ty.DataType] = []

    def described(type_: ty.Type) -> dict[str, Any]:
        return {"ports": flat.count(type_), **own(type_)}

    def own(type_: ty.Type) -> dict[str, Any]:
        if isinstance(type_, ty.TensorType):
            shape = [size.value for size in type_.shape]
            return {"kind": "tensor", "dtype": type_.element, "shape": shape}
        if (item := element_of(type_)) is not None:
            return {"kind": "list", "item": described(item), "stacks": flat.stacks(item)}
        if isinstance(type_, ty.DataType):
            if type_ not in numbers:
                numbers[type_] = len(pending)
                pending.append(type_)
            return {
                "kind": "data",
                "number": numbers[type_],
                "flat": flat.fields(type_) is not None,
            }
        fields = [[key, described(part)] for key, part in flat.fields(type_) or ()]
        return {"kind": "record" if getattr(type_, "names", None) else "tuple", "fields": fields}

    whole = {
        "name": model.name,
        "library": library,
        "inputs": [[name, described(type_)] for name, type_ in model.params],
        "result": described(model.result),
        "state": [model.state_name, [[x.shape, x.tobytes().hex()] for _, x in model.state]],
    }
    data = [
        [
            {
                "name": case.name,
                "fields": [[k, described(t)] for k, t in flat.fields_in(type_, case)],
            }
            for case in type_.data.constructors
        ]
        for type_ in pending
    ]
    return json.dumps({**whole, "data": data})
