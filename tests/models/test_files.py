"""Reading ONNX files, and saving and loading compiled models."""

import pickle
import re
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest

import kscript as ks
from models.networks import assert_matches, classifier, network, reference

IMAGE = np.random.default_rng(0).standard_normal((1, 3, 8, 8), np.float32)


def test_external_data_is_found_beside_the_file_and_missed_clearly(tmp_path):
    path = tmp_path / "mes modèles" / "net.onnx"
    path.parent.mkdir()
    onnx.save(classifier(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    assert_matches(ks.build(ks.from_onnx(path))(IMAGE), reference(classifier(), image=IMAGE))
    path.with_name("weights.bin").unlink()
    with pytest.raises(ks.FormatError, match="external data"):
        ks.from_onnx(path)


def test_every_unsupported_operator_is_listed_at_once():
    text = "(float[4] x) => (y) { a = NonZero(x)  b = custom.Magic(a)  c = custom.Magic(b)  y = Relu(c) }"
    with pytest.raises(ks.FormatError, match=r"not supported: NonZero, custom.Magic \(2 nodes\)"):
        ks.from_onnx(network(text))


@pytest.mark.parametrize("data", [b"", b"not a network\n", classifier().SerializeToString()[:900]], ids=len)
def test_a_corrupt_file_is_a_format_error(data, tmp_path):
    (tmp_path / "net.onnx").write_bytes(data)
    with pytest.raises(ks.FormatError, match=r"net\.onnx"):
        ks.from_onnx(tmp_path / "net.onnx")


@pytest.mark.parametrize(
    ("body", "message"),
    [("y = Relu(missing)", "'missing' is read"), ("y = MatMul(x, x)", r"MatMul 'y'.*\(2, 3\) and \(2, 3\)")],
)
def test_an_invalid_node_is_named(body, message):
    with pytest.raises(ks.FormatError, match=message):
        ks.build(ks.from_onnx(network(f"(float[2, 3] x) => (y) {{ {body} }}")))


def test_a_negative_length_is_refused():
    with pytest.raises(ks.FormatError, match=r"Tile 'y'.*impossible shape"):
        ks.build(ks.from_onnx(network("(float[2, 3] x) => (y) { y = Tile(x, counts) }", counts=[-1, 2])))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "classifier.ks"
    ks.build(ks.from_onnx(classifier())).save(path)
    return path


def test_a_saved_model_runs_without_onnx_or_the_scheduler(saved, tmp_path):
    np.save(tmp_path / "image.npy", IMAGE)
    script = f"""
import sys, numpy as np, kscript as ks
np.save("scores.npy", ks.load({str(saved)!r})(np.load("image.npy")))
assert not {{"onnx", "kscript.auto.rules"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_matches(np.load(tmp_path / "scores.npy"), reference(classifier(), image=IMAGE))


def test_a_loaded_model_takes_new_shapes_and_can_be_saved_over_its_own_file(saved, tmp_path):
    path, images = tmp_path / "copy.ks", np.concatenate([IMAGE, -IMAGE, IMAGE])
    path.write_bytes(saved.read_bytes())
    model = ks.load(path)
    assert_matches(model(images), reference(classifier(), image=images))
    model.save(path)
    assert [plan.inputs[0].shape[0] for plan in ks.load(path).plans] == [1, 3]
    np.testing.assert_array_equal(ks.load(path)(images), model(images))


def test_a_model_can_be_pickled(saved):
    model = ks.load(saved)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(IMAGE), model(IMAGE))


def test_a_damaged_saved_model_is_a_format_error(saved, tmp_path):
    data = saved.read_bytes()
    for damaged in (data[: len(data) // 2], data.replace(b"arena_bytes", b"arena_bites")):
        (tmp_path / "damaged.ks").write_bytes(damaged)
        with pytest.raises(ks.FormatError, match=r"damaged\.ks"):
            ks.load(tmp_path / "damaged.ks")


def test_a_saved_model_whose_operands_leave_its_arena_is_refused(saved, tmp_path):
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(tmp_path / "edited.ks", "w") as new:
        for name in old.namelist():
            new.writestr(name, re.sub(rb'"arena_bytes": \d+', b'"arena_bytes": 64', old.read(name)))
    with pytest.raises(ks.FormatError, match="does not fit"):
        ks.load(tmp_path / "edited.ks")
