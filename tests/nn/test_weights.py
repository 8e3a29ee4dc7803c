import numpy as np
import pytest
import safetensors.torch
import torch

import relayish as ry
from relayish import nn


@pytest.fixture
def module():
    blocks = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(11))
    head = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.ReLU(), torch.nn.Linear(3, 1))
    return torch.nn.ModuleDict({"rnn": torch.nn.GRU(2, 2), "blocks": blocks, "head": head})


def test_every_source_gives_the_same_nested_record(module, tmp_path):
    saved = module.state_dict()
    np.savez(tmp_path / "w.npz", **saved)
    safetensors.torch.save_file(saved, tmp_path / "w.safetensors")
    files = [tmp_path / "w.npz", str(tmp_path / "w.safetensors")]
    for source in (module, saved, nn.load_weights(saved), *files):
        w = nn.load_weights(source)
        np.testing.assert_array_equal(w.rnn.weight_hh_l0, saved["rnn.weight_hh_l0"])
        np.testing.assert_array_equal(w.blocks[10].bias, saved["blocks.10.bias"])
        np.testing.assert_array_equal(w.head["2"].weight, saved["head.2.weight"])
        assert nn.load_weights(source, "blocks.1") == w.blocks[1]


def test_the_record_is_a_copy(module):
    w = nn.load_weights(module)
    module.state_dict()["rnn.bias_ih_l0"].zero_()
    assert w.rnn.bias_ih_l0.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_floats_are_widened(dtype, tmp_path):
    saved = {"w": torch.tensor([[1.5, -0.3]], dtype=dtype)}
    safetensors.torch.save_file(saved, tmp_path / "w")
    for source in (saved, tmp_path / "w"):
        np.testing.assert_array_equal(
            nn.load_weights(source).w, saved["w"].float().numpy(), strict=True
        )


def test_bad_files(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "pickled.pt")
    np.savez(tmp_path / "objects.npz", w=np.array([{}]))
    np.savez(tmp_path / "whole.npz", w=np.ones(99))
    (tmp_path / "cut.npz").write_bytes((tmp_path / "whole.npz").read_bytes()[:200])
    (tmp_path / "cut.st").write_bytes(safetensors.torch.save({"w": torch.ones(9)})[:-4])
    (tmp_path / "lfs").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "empty").touch()
    causes = {
        "pickled.pt": "torch.load", "objects.npz": "readable", "cut.npz": "readable",
        "cut.st": "readable", "lfs": "Git LFS", "empty": "is not a .npz", "absent": "cannot read",
    }  # fmt: skip
    for name, words in causes.items():
        with pytest.raises(ry.Error, match=words) as caught:
            nn.load_weights(tmp_path / name)
        assert name in str(caught.value)


@pytest.mark.parametrize(
    ("source", "prefix", "words"),
    [
        ([1.0], "", "not a list"),
        ({"a": "text"}, "", "`a` is a str"),
        ({"a": np.array(["x"])}, "", "`a`: .*U1"),
        ({"a": 1.0, "a.b": 1.0}, "", "both a tensor and a group"),
        ({"a": {"b": 1.0}, "a.b": 1.0}, "", "two weights"),
        ({"encoder.w": 1.0}, "encodr", "did you mean `encoder`"),
        ({"a." * 2000: 1.0}, "", "too deeply"),
    ],
)
def test_bad_structures(source, prefix, words):
    with pytest.raises(ry.Error, match=words):
        nn.load_weights(source, prefix)
