"""`kscript compile | run | tune | bench | info`."""

import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

import kscript as ks
from kscript.cli import main
from models.networks import assert_matches, classifier, reference

IMAGE = np.random.default_rng(0).standard_normal((1, 3, 8, 8), np.float32)


@pytest.fixture
def kscript(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder with a network and an image, and gives what it printed."""
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier(), "my net.onnx")
    np.save("image.npy", IMAGE.astype(np.float64))

    def run(command, status=0):
        assert main(shlex.split(command)) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def test_compile_then_run_and_describe(kscript):
    assert "Wrote my net.ks" in kscript("compile 'my net.onnx'")
    assert "scores: float32[1, 5]" in kscript("run 'my net.ks' -o scores.npy image=image.npy")
    assert_matches(np.load("scores.npy"), reference(classifier(), image=IMAGE))
    assert "for 1x3x8x8" in kscript("info 'my net.ks'")
    assert "Conv x1" in kscript("info 'my net.onnx'")
    assert "threads" in kscript("info")


def test_bench_has_a_row_for_each_layer(kscript):
    printed = kscript("bench 'my net.onnx' --size batch=3")
    assert all(word in printed for word in ("3x3x8x8", "convolved", "scores", "A call takes"))


def test_a_tuned_model_gives_the_same_result(kscript):
    assert "Wrote tuned.ks" in kscript("tune 'my net.onnx' --budget 1 -o tuned.ks")
    assert_matches(ks.load("tuned.ks")(IMAGE), reference(classifier(), image=IMAGE))
    ks.clear_tuning()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run absent.onnx", "absent.onnx: No such file"),
        ("compile image.npy", "not an ONNX file"),
        ("run 'my net.onnx' 'my net.onnx'", "not a .npy or .npz file"),
        ("bench 'my net.onnx' -s bacth=2", "the named ones are: batch"),
        ("compile 'my net.onnx' -o 'my net.onnx'", "left alone"),
    ],
)
def test_a_mistake_gets_one_plain_line(kscript, command, message):
    (line,) = kscript(command, status=1).splitlines()
    assert message in line
    assert Path("my net.onnx").read_bytes() == classifier().SerializeToString()
