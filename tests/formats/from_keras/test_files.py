"""The containers of each age, and files that are damaged or hold what relayish lacks."""

import sys
import zipfile

import h5py
import numpy as np
import pytest

import relayish as ry
from relayish.formats.importing import Notice
from tests.compare import assert_same
from tests.formats.from_keras.test_models import arrays

KERNEL = "layers/dense/vars/0"


def layers(config):
    return config["config"]["layers"]


def option(position, **options):
    return lambda config: layers(config)[position]["config"].update(options)


def replaced(name, **dataset):
    def change(file):
        del file[name]
        file.create_dataset(name, **dataset)

    return change


def same_as(path, original):
    xs, ys = arrays(original)
    assert_same(ry.interpret(ry.load(path))(*xs), ys)


@pytest.mark.parametrize(("old", "new"), [("h5", "keras"), ("keras", "h5"), ("h5", "hdf5")])
def test_the_contents_decide_and_not_the_extension(recorded, tmp_path, old, new):
    original = recorded / f"masking-2.22.{old}"
    (path := tmp_path / f"model.{new}").write_bytes(original.read_bytes())
    same_as(path, original)


def test_an_unzipped_model(recorded, tmp_path):
    with zipfile.ZipFile(original := recorded / "masking-3.16.keras") as archive:
        archive.extractall(tmp_path / "model.keras")
    same_as(tmp_path / "model.keras", original)


@pytest.mark.parametrize("prefix", ["_layer_checkpoint_dependencies/", "layers\\"])
def test_the_paths_of_keras_2_12_and_of_windows(recorded, edited, prefix):
    def rename(file):
        for name in list(file["layers"]):
            file.move(f"layers/{name}", prefix + name.replace("_1", "_2"))

    name = "autoencoder-2.22.keras"
    same_as(edited(name, weights=rename), recorded / name)


def test_a_sequential_of_early_keras_2(recorded, edited):
    def aged(config):
        first, *rest = layers(config)
        rest[0]["config"]["batch_input_shape"] = first["config"]["batch_input_shape"]
        config["config"] = rest

    same_as(edited("masking-2.22.h5", aged), recorded / "masking-2.22.h5")


def test_weights_whose_names_say_nothing_go_by_position(recorded, edited):
    def rename(file):
        group = file["model_weights/model"]
        names = list(group.attrs.pop("weight_names"))
        for number, name in enumerate(names):
            group.move(name, f"w{number}")
        group.attrs["weight_names0"] = ["w0", "w1"]
        group.attrs["weight_names1"] = [f"w{number}" for number in range(2, len(names))]

    same_as(edited("nested-2.22.h5", weights=rename), recorded / "nested-2.22.h5")


def test_half_floats_are_widened_with_a_notice(edited, recorded):
    kernel = np.array([[1.5, -2.0], [0.25, 3.0]], np.float32)

    def narrow(file):
        replaced(KERNEL, data=(kernel.view(np.uint32) >> 16).astype(np.uint16).view("V2"))(file)
        file[KERNEL].attrs["dtype"] = "bfloat16"

    with pytest.warns(Notice, match="bfloat16 layers, which relayish computes in float32"):
        module = ry.load(edited("masking-3.16.keras", option(-1, dtype="bfloat16"), narrow))
    assert_same(module.weights["dense/kernel"], kernel.T)


@pytest.mark.parametrize("name", ["refused-2.22.keras", "refused-3.16.keras", "refused-3.16.h5"])
def test_all_that_is_unsupported_comes_in_one_error(recorded, name):
    with pytest.raises(ry.Error, match="unsupported-operator") as raised:
        ry.load(recorded / name)
    wanted = ["Lambda: `inner/twice`", "activation double: `head`", "`discretization`", "no code"]
    wanted += ["custom class Dense: `mine`"] * name.endswith(".keras")
    assert [part for part in wanted if part not in str(raised.value)] == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (option(-1, dtype="int8_from_float32"), "quantized dtype policy int8_from_float32"),
        (option(2, peepholes=True), "GRU with peepholes=True: `gru`"),
        (option(0, ragged=True), "InputLayer with ragged=True"),
        (option(0, dtype="string"), "an input of dtype string"),
    ],
)
def test_no_option_is_ignored(edited, change, message):
    with pytest.raises(ry.Error, match=message):
        ry.load(edited("masking-3.16.keras", change))


def test_a_call_in_training_mode_is_refused(edited):
    def training(config):
        layers(config)[-1]["inbound_nodes"][0]["kwargs"]["training"] = True

    with pytest.raises(ry.Error, match="with training=True"):
        ry.load(edited("cells-3.16.keras", training))


def test_a_module_that_a_file_names_is_not_imported(edited, tmp_path, monkeypatch):
    (tmp_path / "own_layers.py").write_text("class Dense: pass")
    monkeypatch.syspath_prepend(tmp_path)
    path = edited("masking-3.16.keras", lambda c: layers(c)[-1].update(module="own_layers"))
    with pytest.raises(ry.Error, match="custom class Dense"):
        ry.load(path)
    assert "own_layers" not in sys.modules


@pytest.mark.parametrize("release", ["2.22", "3.16"])
def test_weights_only_files_are_refused(recorded, release):
    with pytest.raises(ry.Error, match="it is a weights-only file"):
        ry.load(recorded / f"masking-{release}.weights.h5")


@pytest.mark.parametrize("extension", ["keras", "h5"])
def test_cut_off_files(recorded, tmp_path, extension):
    data, path = (recorded / f"masking-3.16.{extension}").read_bytes(), tmp_path / f"m.{extension}"
    for size in (6, 100, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:size])
        with pytest.raises(ry.Error, match="cut off or damaged"):
            ry.load(path)


def test_changed_bytes_in_an_archive_are_noticed(recorded, tmp_path):
    data = bytearray((recorded / "masking-3.16.keras").read_bytes())
    data[len(data) // 2] ^= 1
    (path := tmp_path / "model.keras").write_bytes(data)
    with pytest.raises(ry.Error, match="damaged: Bad CRC"):
        ry.load(path)


def test_damage_that_makes_the_hdf5_library_spin(recorded, tmp_path):
    data = bytearray((recorded / "masking-2.22.h5").read_bytes())
    first_object = data.index(b"GCOL") + 16  # of the heap that holds strings
    data[first_object : first_object + 16] = bytes(16)
    (path := tmp_path / "model.h5").write_bytes(data)
    with pytest.raises(ry.Error, match="cut off or damaged"):
        ry.load(path)


@pytest.mark.parametrize("extension", ["keras", "h5"])
def test_what_is_unpacked_is_limited(edited, monkeypatch, extension):
    def pad(file):
        file.create_dataset("more", data=np.zeros(10**5), compression="gzip")

    monkeypatch.setenv("RELAYISH_ARCHIVE_LIMIT", "100K")
    with pytest.raises(ry.Error, match="unpacking .* needs 800,000 bytes"):
        ry.load(edited(f"masking-3.16.{extension}", weights=pad))


def test_convolutions_of_theano_are_refused(edited):
    with pytest.raises(ry.Error, match="Theano"):
        ry.load(edited("crnn-2.22.h5", weights=lambda file: file.attrs.update(backend="theano")))


def test_other_kinds_of_file(tmp_path):
    path = tmp_path / "model.keras"
    for data, message in [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\x1c\0\0\0TFL3" + bytes(40), "it is a TFLite file"),
        (b'{"class_name": "Sequential"}', "it is not a Keras file"),
    ]:
        path.write_bytes(data)
        with pytest.raises(ry.Error, match=message):
            ry.load(path)
    for member, message in [("m/data.pkl", "PyTorch checkpoint"), ("a", "has no metadata.json")]:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(member, "")
        with pytest.raises(ry.Error, match=message):
            ry.load(path)
    h5py.File(path, "w").close()
    with pytest.raises(ry.Error, match="holds no Keras model"):
        ry.load(path)


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"weights": lambda f: f.pop(KERNEL)}, "`dense` needs 2 weights, but has 1"),
        ({"weights": lambda f: f.copy("layers/dense", "layers/dense_1")}, "but no such layer"),
        ({"weights": replaced("layers/dense/vars/1", data=[1.0])}, r"bias has the shape \[1\]"),
        ({"weights": replaced(KERNEL, data=np.ones((5, 2)))}, r"shape-mismatch[\s\S]*`dense`"),
        ({"weights": replaced(KERNEL, data="text")}, "does not hold numbers"),
        ({"weights": replaced(KERNEL, shape=(10**6, 10**6), dtype="f4")}, "larger than the data"),
        (
            {"weights": replaced(KERNEL, shape=(2, 2), dtype="f4", external=[("other", 0, 16)])},
            "kernel of `dense` lies in another file",
        ),
        ({"config": option(2, units=5)}, r"its kernel has the shape \[3, 12\], not \[any, 15\]"),
        ({"config": lambda c: c.pop("config")}, "'config' is missing"),
        ({"metadata": lambda m: m.update(keras_version="4.0.0")}, "Keras 4.0.0 wrote it"),
    ],
)
def test_contents_that_do_not_fit(edited, edits, message):
    with pytest.raises(ry.Error, match=message):
        ry.load(edited("masking-3.16.keras", **edits))


@pytest.mark.parametrize(("source", "message"), [("rnn", "its own output"), ("x", "nothing makes")])
def test_a_graph_that_cannot_be_ordered(edited, source, message):
    def rewire(config):
        layers(config)[1]["inbound_nodes"][0][0][0] = source

    with pytest.raises(ry.Error, match=message):
        ry.load(edited("cells-2.22.keras", rewire))


@pytest.mark.parametrize("name", ["seq2seq-2.22.keras", "crnn-3.16.keras"])
def test_any_value_in_the_description_gives_a_model_or_a_report(edited, name):
    random, refused = np.random.default_rng(0), 0

    def spoil(tree):
        while True:
            key = list(tree if isinstance(tree, dict) else range(len(tree)))
            key = key[random.integers(len(key))] if "config" not in key else "config"
            if not isinstance(tree[key], list | dict) or not tree[key] or random.random() < 0.1:
                tree[key] = [None, -1, 10**12, "x", [], {}, [[0]], 0.5][random.integers(8)]
                return
            tree = tree[key]

    for _ in range(20):
        try:
            ry.load(edited(name, spoil))
        except ry.Error:
            refused += 1
    assert refused
