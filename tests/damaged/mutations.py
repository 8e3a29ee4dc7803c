"""Ways to damage a file. Most changes of bytes never get past a format's outermost check, so
there are also changes that keep the container valid and spoil what it holds."""

import copy
import io
import json
import re
import zipfile

import h5py
import numpy as np
import onnx
import safetensors.numpy

from relayish.formats import flatbuffer
from relayish.storage import container

INTEGERS = [0, 1, -1, 2, 3, -2, 7, 100, 65536, 2**31 - 1, -(2**31), 2**40, 2**63 - 1]
FLOATS = [0.0, -1.0, 0.5, 1e30, float("inf"), float("nan")]
WORDS = [
    "None", "...", "()", "[]", "{}", "''", "-1", "0", "1e999", "10**12", "2**63", "True", "*x", "_",
    "lambda: 0", "ops", "ry", "Tensor", "Nil", "Cons", "ry.int32", "(1, 2)", "[::0]", ".T",
    "é", "\0",
]  # fmt: skip
_TOKEN = re.compile(r"\w+(?:\.\d+)?|'[^'\n]*'|\s+|.")


def of_bytes(data, rng):
    data, at = bytearray(data), rng.randrange(len(data))
    match rng.randrange(5):
        case 0:
            del data[at:]
        case 1:
            del data[at : at + rng.randrange(1, 40)]
        case 2:
            word = rng.choice(INTEGERS).to_bytes(8, "little", signed=True)[:4]
            data[at & -4 : (at & -4) + 4] = word
        case 3:
            source = rng.randrange(len(data))
            data[at : at + 16] = data[source : source + 16]
        case 4:
            for _ in range(rng.choice([1, 1, 4])):
                data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    return bytes(data)


def of_text(data, rng):
    text = data.decode()
    if rng.random() < 0.15:
        lines = text.split("\n")
        at = rng.randrange(len(lines))
        lines[at : at + rng.randrange(2)] = [rng.choice(lines)] * rng.randrange(2)
        return "\n".join(lines).encode()
    tokens = _TOKEN.findall(text)
    body = range(len(_TOKEN.findall(text[: text.index("\n\n")])), len(tokens))  # after the imports
    words = [i for i in body if tokens[i][0].isalnum() or tokens[i][0] in "_'"]
    for at in rng.choices(words, k=rng.choice([1, 1, 2])):
        other = rng.choice([rng.choice(WORDS), tokens[rng.choice(words)]])
        forms = ["{1}"] * 6 + ["{0}, {1}", "{0}({1})", "{0}[{1}]", "{0}.{1}", "{1}({0})"]
        tokens[at] = rng.choice(forms).format(tokens[at], other)
    return "".join(tokens).encode()


def _spoil(root, rng, loose=False):
    """Change one place in a tree of dicts, lists and objects. `loose` may change its type too."""
    places, pending = [], [root]
    for node in pending:
        node = vars(node) if hasattr(node, "Pack") else node
        if isinstance(node, dict | list) or (isinstance(node, np.ndarray) and len(node) <= 32):
            keys = list(node) if isinstance(node, dict) else range(len(node))
            places += [(node, key) for key in keys if loose or node[key] is not None]
            pending += [node[key] for key in keys]
    node, key = rng.choice(places)
    old = node[key]
    options = [rng.choice([n[k] for n, k in places if type(n[k]) is type(old)])] * 3
    if isinstance(old, bool):
        options = [not old]
    elif isinstance(old, int | np.integer):
        options += [int(old) + 1, int(old) - 1, *rng.choices(INTEGERS, k=4)]
    elif isinstance(old, float | np.floating):
        options += rng.choices(FLOATS, k=4)
    elif isinstance(old, str | bytes | list):
        options += [old[:0], old[:-1], old[1:], old + old[-1:], old[::-1]]
    elif isinstance(old, np.ndarray):
        options += [old[:0], old[:-1], np.concatenate([old, old[-1:]])]
    if loose:
        options += rng.choices([None, [], {}, "", "x", [[]], [None], *INTEGERS, *FLOATS], k=4)
    if rng.random() < 0.1 and not isinstance(node, np.ndarray):
        node.pop(key) if loose or isinstance(node, list) else node.update({key: None})
    else:
        node[key] = copy.deepcopy(rng.choice(options))


def _of_json(text, rng):
    _spoil(tree := json.loads(text), rng, loose=True)
    return json.dumps(tree)


def of_rly(data, rng):
    """With a checksum that matches."""
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    metadata, tensors = header["__metadata__"], safetensors.numpy.load(data)
    if tensors and rng.random() < 0.2:
        name = rng.choice(sorted(tensors))
        old = tensors[name]
        tensors[name] = rng.choice(
            [old[:0], old.ravel()[0, ...], old.astype("int32"), old[None], -old]
        )
    else:
        metadata["text"] = of_text(metadata["text"].encode(), rng).decode()
    metadata["checksum"] = container.checksum(metadata["text"], tensors)
    return safetensors.numpy.save(tensors, metadata)


def of_onnx(data, rng):
    def opened(value):
        if hasattr(value, "ListFields"):
            fields = {field.name: opened(item) for field, item in value.ListFields()}
            if value.DESCRIPTOR.name == "TensorProto" and value.data_type == value.INT64:
                fields.pop("raw_data", None)
                fields["int64_data"] = onnx.numpy_helper.to_array(value).ravel().tolist()
            elif value.DESCRIPTOR.name == "TensorProto" and value.data_type == value.FLOAT:
                if (numbers := onnx.numpy_helper.to_array(value)).size <= 8:  # such as scales
                    fields.pop("raw_data", None)
                    fields["float_data"] = numbers.ravel().tolist()
            return fields
        return value if isinstance(value, int | float | str | bytes) else list(map(opened, value))

    _spoil(tree := opened(onnx.load_from_string(data)), rng)
    return onnx.ModelProto(**tree).SerializeToString()


def of_flatbuffer(data, rng):
    model = flatbuffer.schema("ModelT").InitFromPackedBuf(bytearray(data), 0)
    for buffer in model.buffers:
        if buffer.data is not None and len(buffer.data) <= 32 and rng.random() < 0.03:
            buffer.data = np.frombuffer(of_bytes(bytes(buffer.data) or b"0", rng), np.uint8)
    _spoil(model, rng)
    return flatbuffer.packed(model, ".circle" if data[4:8] == b"CIR0" else ".tflite")


def _of_hdf5(data, rng):
    with h5py.File(stream := io.BytesIO(data), "r+") as file:
        if "model_config" in file.attrs and rng.random() < 0.7:
            file.attrs["model_config"] = _of_json(file.attrs["model_config"], rng)
        else:
            file.visit((names := []).append)
            del file[name := rng.choice(names)]
            if shape := rng.choice([None, (0,), (3,), (2, 2), (1 << 20, 1 << 20)]):
                file.create_dataset(
                    name, shape, rng.choice(["f4", "i8", "S2"]), chunks=all(shape) or None
                )
    return stream.getvalue()


def of_keras(data, rng):
    if not data.startswith(b"PK"):
        return _of_hdf5(data, rng)
    target, change = rng.choice(
        [("config.json", _of_json)] * 6
        + [
            ("metadata.json", _of_json),
            ("model.weights.h5", _of_hdf5),
            ("model.weights.h5", of_bytes),
        ]
    )
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name), rng) if name == target else old.read(name))
    return out.getvalue()


INSIDE = {
    ".py": of_text, ".rly": of_rly, ".onnx": of_onnx, ".tflite": of_flatbuffer,
    ".circle": of_flatbuffer, ".keras": of_keras, ".h5": of_keras,
}  # fmt: skip


def damaged(data, suffix, rng):
    if rng.random() < 0.75:
        try:
            return INSIDE[suffix](data, rng)
        except Exception:  # the format's own writer refuses the change
            pass
    return of_bytes(data, rng)
