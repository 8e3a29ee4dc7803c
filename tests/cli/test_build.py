def test_build_takes_types_and_says_what_it_wrote(relayish, tmp_path):
    done = relayish("build", "gru:hidden=32", "net.a", "Tensor[T, 1, 256]", "--quantize", "int8")
    assert done.status == 0 and "wrote net.a" in done.out and "wrote net.h" in done.out
    assert '"xs"  float32 [T, 1, 256]' in (tmp_path / "net.h").read_text()
    assert (tmp_path / "net.a").stat().st_size < 4 * 96 * 256


def test_inputs_that_are_left_out_have_their_annotations(relayish, tmp_path):
    assert relayish("build", "model.py:lookup", "m.a", "i=1", "--target", "arm64").status == 0
    assert "aarch64" in (header := (tmp_path / "m.h").read_text()) and "[3, 2]" in header
    assert "extension must be" in relayish("build", "model.py:lookup", "m.onnx").err
