"""The C header of a built model. Users' names stand in it only as quoted text, or made safe."""

from __future__ import annotations

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from relayish.backend.standalone import reports, tensors
from relayish.boundary import flat
from relayish.deploy.built import Built
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.lists import element_of

_TEXT = """\
/* A model built by relayish for {triple}. It needs {needs}, libc and libm.
 *
 * Inputs:
{inputs}
 * Outputs:
{outputs}
 *
 * A size that is not a number may differ from call to call. A list's first size is its length.
 */
#ifndef RY_MODEL_{name}_H
#define RY_MODEL_{name}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

#ifndef RY_TENSOR_DEFINED
#define RY_TENSOR_DEFINED
/* Dense, in C order. A bool is one byte. A scalar has rank 0, and needs no shape. */
typedef struct {{
    void *data;
    int64_t rank;
    const int64_t *shape;
}} ry_tensor;

/* The rank of a list whose items lie apart: `data` has the ry_tensors of `shape[0]` items. */
#define RY_ITEMS ({items})
/* The rank of a data value: `data` has the ry_tensors of its fields. */
#define RY_CASE(number) ({first_case} - (number))

enum {{
{errors}
}};
#endif

typedef struct {name}_model {name}_model;
enum {{ {name}_INPUTS = {input_count}, {name}_OUTPUTS = {output_count} }};

/* NULL on failure. Each thread needs its own model, and all share the weights. */
{name}_model *{name}_create(void);
/* 0, or an RY_ERROR. The outputs point into `m`, and hold until the next run ends. */
int {name}_run({name}_model *m, const ry_tensor *inputs, ry_tensor *outputs);
/* The last report, with its source line. NULL asks why a model was not created. */
const char *{name}_error(const {name}_model *m);
void {name}_destroy({name}_model *m);
{state}{cases}
#ifdef __cplusplus
}}
#endif
#endif
"""
_STATE = """
/* The state is {count} inputs from {name}_STATE on, and this sets them for a first run.
 * For the next run, copy the ry_tensors of the last {count} outputs to them. */
enum {{ {name}_STATE = {first}, {name}_STATES = {count} }};
static inline void {name}_initial_state(ry_tensor *inputs) {{
{parts}}}
"""
_PART = """\
    static int64_t shape{at}[] = {{{shape}}};
    static union {{ uint8_t bytes[{size}]; int64_t aligned; }} data{at} = {{{{{data}}}}};
    inputs[{at}].data = &data{at}, inputs[{at}].rank = {rank}, inputs[{at}].shape = shape{at};
"""
_CASE = """
/* {about}
{fields} */
enum {{ {own}_CASE = RY_CASE({tag}), {own}_FIELDS = {count} }};
static inline ry_tensor {own}({params}) {{
    ry_tensor made = {{{room}, {own}_CASE, 0}};
{stores}    return made;
}}
"""


def _quoted(text: str) -> str:
    """Nothing in it can end a comment, begin one, or be a trigraph."""
    return re.sub(r"(?<=\*)/|(?<=/)\*|(?<=\?)\?", r"\\\g<0>", json.dumps(text))


def _bare(text: str) -> str:
    return (
        text
        if re.fullmatch(r"[\w .+()-]*(?:(?: \* | // )[\w .+()-]+)*", text, re.ASCII)
        else _quoted(text)
    )


def _described(type_: ty.Type, stacked: bool, uses: Counter[str]) -> str:
    if isinstance(type_, ty.TensorType):
        sizes = [
            "?"
            if size.unknown or (str(size)[0] == "_" and uses[str(size)] < 2)
            else _bare(str(size))
            for size in type_.shape
        ]
        return f"{type_.element} [{', '.join(['length'] * stacked + sizes)}]" + ", a list" * stacked
    if (item := element_of(type_)) is not None:
        parts = (_described(port.type, port.stacked, uses) for port in flat.ports("", item))
        return f"RY_ITEMS, each of: {'; '.join(parts) or 'nothing'}"
    assert isinstance(type_, ty.DataType)
    return f"a case of {_bare(type_.data.name)}"


def _listed(ports: Sequence[flat.Port], uses: Counter[str]) -> str:
    lines = (
        f" *   {number}  {_quoted(port.name)}  {_described(port.type, port.stacked, uses)}"
        for number, port in enumerate(ports)
    )
    return "\n".join(lines) or " *   none"


def _c_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_") or "case"


def _cases(model: Built, uses: Counter[str]) -> Iterator[str]:
    """A constructor for each, once for all the instances of its type that have as many ports."""
    taken = {"create", "run", "error", "destroy", "model", "INPUTS", "OUTPUTS"}
    taken |= {"STATE", "STATES", "initial_state"} if model.state else set()
    seen = set[tuple[ty.Constructor, int]]()
    for type_ in model.data_types:
        for case in type_.data.constructors:
            ports = [p for key, t in flat.fields_in(type_, case) for p in flat.ports(key, t)]
            if (case, len(ports)) in seen:
                continue
            seen.add((case, len(ports)))
            stem = _c_name(case.name)
            while not taken.isdisjoint(names := [stem, f"{stem}_CASE", f"{stem}_FIELDS"]):
                stem = walk.unique(f"{stem}_1", taken)
            taken.update(names)
            params = [f"f{number}_{_c_name(port.name)}" for number, port in enumerate(ports)]
            own = f"{model.name}_{stem}"
            about = f"{_bare(case.name)}, a case of {_bare(type_.data.name)}."
            if ports:
                about += f" `room` is for {own}_FIELDS ry_tensors, and must outlast the run."
            yield _CASE.format(
                about=about, fields=f"{_listed(ports, uses)}\n" * bool(ports), own=own,
                tag=case.tag, count=len(ports), room="room" if ports else 0,
                params=", ".join(f"ry_tensor {x}" for x in ["*room", *params]) if ports else "void",
                stores="".join(f"    room[{at}] = {name};\n" for at, name in enumerate(params)),
            )  # fmt: skip


def _state(model: Built) -> str:
    before = itertools.takewhile(lambda param: param[0] != model.state_name, model.params)
    first = sum(flat.count(type_) for _, type_ in before)
    parts = (
        _PART.format(
            at=at, shape=", ".join(map(str, x.shape or [0])), rank=x.ndim, size=x.nbytes or 1,
            data=", ".join(map(str, x.tobytes().rstrip(b"\0") or [0])),
        )
        for at, (_, x) in enumerate(model.state, first)
    )  # fmt: skip
    text = _STATE.format(name=model.name, first=first, count=len(model.state), parts="".join(parts))
    return text if model.state else ""


def of(model: Built) -> bytes:
    inputs, outputs = model.inputs, model.outputs
    uses = Counter(str(size) for port in (*inputs, *outputs) for size in ty.dims_in(port.type))
    errors = (f"    RY_ERROR_{_c_name(code).upper()} = {n}" for code, n in reports.NUMBERS.items())
    return _TEXT.format(
        name=model.name, triple=model.target.triple, needs=model.target.title,
        inputs=_listed(inputs, uses), outputs=_listed(outputs, uses), input_count=len(inputs),
        output_count=len(outputs), items=tensors.ITEMS, first_case=tensors.rank_of_case(0),
        errors=",\n".join(errors), state=_state(model), cases="".join(_cases(model, uses)),
    ).encode()  # fmt: skip
