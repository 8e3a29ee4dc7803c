"""Files however they were saved, and what is said of those that cannot be used."""

import random
import sys
import warnings

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import relayish as ry
from tests.compare import assert_same
from tests.formats.from_onnx.models import one_node, parse

W = np.arange(12, dtype=np.float32).reshape(3, 4)
X = np.ones((2, 3), np.float32)


def product(output="float[N, 4] y", **options):
    return parse(f"(float[N, 3] x) => ({output}) {{ y = MatMul(x, w) }}", **{"w": W} | options)


def refusal(action, *args):
    with pytest.raises(ry.Error) as caught:
        action(*args)
    return str(caught.value)


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "folder" / "m.onnx"
    path.parent.mkdir()
    onnx.save(product(), path, save_as_external_data=True, location="m.data", size_threshold=0)
    return path


def test_external_data_is_found_beside_the_model_and_through_a_cache_of_links(external, tmp_path):
    for name in ("m.onnx", "m.data"):
        (tmp_path / name).symlink_to(external.parent / name)
    for path in (external, tmp_path / "m.onnx"):
        assert_same(ry.interpret(ry.load(path))(X), X @ W)


def test_external_data_that_is_not_all_there(external):
    data = external.with_name("m.data")
    data.write_bytes(data.read_bytes()[:20])
    assert "`w`, m.data, is cut off" in refusal(ry.load, external)
    data.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "m.data: it is a Git LFS pointer" in refusal(ry.load, external)
    data.unlink()
    assert "`w`, m.data, is missing" in refusal(ry.load, external)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder(external, tmp_path, way):
    outside = external.with_name("m.data").rename(tmp_path / "m.data")
    external.with_name("link").symlink_to(outside)
    model = onnx.load(external, load_external_data=False)
    locations = {"relative": "../m.data", "absolute": str(outside), "link": "link"}
    model.graph.initializer[0].external_data[0].value = locations[way]
    external.write_bytes(model.SerializeToString())
    assert "outside the model's folder" in refusal(ry.load, external)


def test_a_file_cut_off_anywhere(tmp_path):
    model, path = product(), tmp_path / "m.onnx"
    del model.opset_import[1:]
    whole = model.SerializeToString()
    for length in range(1, len(whole)):
        path.write_bytes(whole[:length])
        assert "cut off" in refusal(ry.load, path)


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"\x1c\0\0\0TFL3" + bytes(40), "but it is a TFLite file"),
        (b"PK\x03\x04" + bytes(40), "but it is a zip archive"),
        (b"<!DOCTYPE html><html>", "but it is a web page"),
    ],
)
def test_another_kind_of_file(tmp_path, contents, expected):
    (path := tmp_path / "m.onnx").write_bytes(contents)
    assert expected in refusal(ry.load, path)


def test_without_the_onnx_package(tmp_path, monkeypatch):
    onnx.save(product(), tmp_path / "m.onnx")
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "[onnx]" in refusal(ry.load, tmp_path / "m.onnx")


def test_all_that_is_unsupported_comes_in_one_error(load):
    model = parse("""(float[2, 2] x, bool c, uint32[2] bytes) => (y) {
        [first] d = Det(x)
        [choice] y = If(c) <then_branch = a () => (p) {
            [repeat] p = Loop("", c, x) <body = b (int64 i, bool k, float[2, 2] v) => (k, u) {
                [deep] u = own.Twirl(v)
            }>
        }, else_branch = e () => (q) {
            [second] r = Det(x)
            [odd] q = Relu <leak = 0.1> (r)
        }>
    }""")
    with pytest.raises(ry.Error) as caught:
        load(model)
    (report,) = caught.value.diagnostics
    assert sorted(report.notes) == [
        "Det: node `first`, node `second` in choice/else_branch",
        "own.Twirl: node `deep` in choice/then_branch/repeat/body",
        "the attribute `leak` of Relu: node `odd` in choice/else_branch",
        "the dtype uint32: input `bytes`",
    ]


def test_an_old_opset_is_read_where_it_means_the_same(load):
    assert "Add at opset 6" in refusal(load, one_node("Add", {"x": X, "z": X}, opset=6))
    assert_same(ry.interpret(load(one_node("Neg", {"x": X}, opset=6)))(X), -X)


def test_a_shape_error_names_the_node_and_where_each_size_came_from(load):
    model = parse("(float[N, 5] x) => (y) { h = Relu(x) [project] y = MatMul(h, w) }", w=W)
    with pytest.raises(ry.Error) as caught:
        load(model)
    (report,) = caught.value.diagnostics
    lines = [label.span.source.line(label.span.line) for label in report.labels]
    assert "5 and 3" in report.message and "node `project`" in lines[0]
    assert sorted(line.split(":")[0] for line in lines[1:]) == ["input `x`", "weight `w`"]


@pytest.mark.parametrize("runner", [ry.interpret, ry.compile])
def test_a_failure_as_the_model_runs_names_the_node(load, runner):
    run = runner(load(one_node("Gather", {"x": X, "at": np.array([0])})))
    assert "node `the_node`" in refusal(run, X, [5])


@pytest.mark.parametrize(
    "output", ["float[N, 5] y", "float[2, 4] y", "float[4] y", "int64[N, 4] y"]
)
def test_a_wrong_declared_output_is_a_warning(load, output):
    with pytest.warns(UserWarning, match=r"declares output `y` as .* but it is Tensor\[N, 4\]"):
        module = load(product(output))
    assert_same(ry.interpret(module)(X[:1]), X[:1] @ W)


def test_a_right_declaration_is_silent(load):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert load(product("float[other, ?] y")).inputs == ("x",)


def test_odd_names_stay_distinct_and_survive_saving(load, tmp_path):
    names = ["a/b:0", "a.b", "a_b", "0", "def", "größe", 'q"\n']
    model = one_node("Concat", {name: X for name in names}, axis=0)
    model.graph.node[0].name = model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = (
        "1 + '\n"
    )
    ry.save(load(model), tmp_path / "m.rly")
    feed = {name: X * k for k, name in enumerate(names)}
    for module in (load(model), ry.load(tmp_path / "m.rly")):
        assert_same(ry.interpret(module)(**feed), np.concatenate(list(feed.values())))


def test_nodes_out_of_order_a_weight_among_the_inputs_and_repeated_outputs(load):
    model = parse(
        "(float[2, 3] x, float[3, 4] w) => (y, x, y) { y = Neg(h) h = MatMul(x, w) }", w=W
    )
    assert_same(ry.interpret(load(model))(X), (-X @ W, X, -X @ W))


def test_weights_stored_as_halves_or_sparsely(agree):
    agree(
        parse("(float[2, 3] x) => (y) { v = Cast <to = 1> (w) y = MatMul(x, v) }", w=np.float16(W)),
        [X],
    )
    model = product()
    del model.graph.initializer[:]
    stored = (
        numpy_helper.from_array(np.float32([2, 5]), "w"),
        numpy_helper.from_array(np.array([1, 7])),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*stored, [3, 4]))
    agree(model, [X])


def test_a_function_of_the_model(agree):
    model = parse("""(float[2, 3] x) => (y) {
            h = own.Leak <slope = 0.5> (x)
            y = own.Leak <slope = 0.1> (h)
        }
        <domain: "own", opset_import: ["": 18]>
        Leak <slope> (v) => (u) { n = Neg(v) u = LeakyRelu <alpha: float = @slope> (n) }""")
    agree(model, [X * np.float32([1, -2, 3])])


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = Neg(nowhere)", "`nowhere` is read here"),
        ("y = Neg(z) z = Neg(y)", "`z` is read here"),
        ("y = Add(x)", "cannot take 1 inputs"),
        ("y = Concat(x, x)", "needs the attribute `axis`"),
        ("y, z = Neg(x) w = Neg(z)", "gives 1 outputs"),
        ("z = Neg(x)", "`y` is read here"),
    ],
)
def test_a_graph_that_is_not_valid(load, nodes, expected):
    assert expected in refusal(load, parse(f"(float[2] x) => (y) {{ {nodes} }}"))


@pytest.mark.filterwarnings("ignore")
def test_damage_gives_a_model_or_a_report(tmp_path):
    model = parse("""(float[T, 1, 3] x, int64 count) => (y, ys) {
        hs, h = RNN <hidden_size = 1, activations = ["Relu"]> (x, w, r)
        y, ys = Loop(count, "", h) <body = b (int64 i, bool c, float[1, 1, 1] v) => (c, u, row) {
            row = Gather <axis = 0> (hs, i)
            u = Softmax <axis = -1> (v)
        }>
    }""", w=X[None, :1], r=X[None, :1, :1])  # fmt: skip
    whole, rng, refused = model.SerializeToString(), random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.choice([0, 1, 2, 3, 7, 255, rng.randrange(256)])
        (tmp_path / "m.onnx").write_bytes(damaged)
        try:
            ry.load(tmp_path / "m.onnx")
        except ry.Error:
            refused += 1
    assert 100 < refused < 300
