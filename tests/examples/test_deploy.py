"""The C program and the web page find the segments that the Python example finds."""

import functools
import re
import shutil
import threading
import wave
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait

import relayish as ry
from examples import speech_segments
from relayish.cli import main
from tests.conftest import ROOT
from tests.deploy.running import STRICT, VALGRIND, lacking, run

EXAMPLES = ROOT / "examples" / "deploy"
QUIET = "headless no-sandbox disable-gpu disable-background-networking disable-component-update"


def build(assets, path):
    model = assets / "models/silero/silero_vad.onnx"
    assert not main(["build", str(model), str(path), "Tensor[1, 576]", "Tensor[2, 1, 128]", "int"])


@pytest.fixture(scope="module")
def clip(assets, tmp_path_factory):
    """Two sentences with a pause, in stereo at 48 kHz, and their segments."""
    first, second = (
        speech_segments.read_wav(assets / f"data/speech/librivox_08{n}0.wav") for n in (7, 8)
    )
    samples = np.concatenate([first[:40_000], np.zeros(20_000, np.float32), second])
    with wave.open(str(path := tmp_path_factory.mktemp("clip") / "a <b>.wav"), "wb") as file:
        file.setparams((2, 2, 48_000, 0, "NONE", ""))
        file.writeframes(np.repeat(np.int16(samples * 2**15), 6).tobytes())
    model = ry.load(assets / "models/silero/silero_vad.onnx")
    found = speech_segments.segments(speech_segments.speech_probabilities(model, samples))
    assert len(found) >= 2
    return path, np.minimum(found, len(samples) / 16_000)


def times(text):
    return np.float64(re.findall(r"([\d.]+) s to +([\d.]+) s", text))


def test_the_c_program(assets, clip, tmp_path):
    build(assets, tmp_path / "vad.a")
    run("gcc", "-std=c99", *STRICT, "-I.", EXAMPLES / "speech.c", "vad.a", "-lm", cwd=tmp_path)
    said = run(*VALGRIND, tmp_path / "a.out", clip[0]).stdout.decode()
    np.testing.assert_allclose(times(said), clip[1], atol=0.0051)
    assert b"not a WAV file" in run(tmp_path / "a.out", tmp_path / "vad.h", check=False).stderr


def test_the_web_page(assets, clip, tmp_path):
    if not all(found := [shutil.which(name) for name in ("chromium", "chromedriver")]):
        lacking("chromium and chromedriver are not both installed")
    build(assets, tmp_path / "vad.wasm")
    shutil.copy(EXAMPLES / "index.html", tmp_path)
    options = webdriver.ChromeOptions()
    options.binary_location = found[0]
    for flag in (*QUIET.split(), "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"):
        options.add_argument(f"--{flag}")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        webdriver.Chrome(options, webdriver.ChromeService(found[1])) as browser,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        browser.get(f"http://127.0.0.1:{server.server_port}/")
        status = browser.find_element("id", "status")
        for path, outcome in ((tmp_path / "vad.mjs", "Failed"), (clip[0], "Done")):
            browser.find_element("id", "file").send_keys(str(path))
            WebDriverWait(browser, 60).until(lambda _, x=outcome: status.text.startswith(x))
        assert status.text.endswith("a <b>.wav")
        listed = browser.find_element("id", "segments").text
        browser.save_screenshot(tmp_path / "page.png")
        server.shutdown()
    # The browser resamples in its own way, which may move an edge by a frame.
    np.testing.assert_allclose(times(listed), clip[1], atol=0.04)
