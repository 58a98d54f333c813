"""`--head`: the printed snippet takes image files to the classes that `mte predict` gives."""

import json
import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import ExifTags, Image

import mte
from mte.evaluation.familiarity import Flagging, reference_of
from mte.evaluation.heads import Classifier, Head, ProbeFeatures
from mte.export import snippets, to_timm
from mte.models.fitting import pixel_encoder
from mte.workflows.evaluate.classifier import SavedClassifier
from tests.models.samples import RESNET, SWIN, assert_close, images_for, run_command, small_encoder

CLASSES = ("10", 'it\'s "odd"\n```', "猫")
SIZES = [(32, 32), (20, 27), (75, 50), (41, 133), (16, 24), (64, 64)]
slow = pytest.mark.slow


def smooth(seed, size, channels=3):
    """(height, width, channels) in 0–1."""
    coarse = torch.rand(1, channels, 3, 3, generator=torch.Generator().manual_seed(seed))
    return (
        torch.nn.functional.interpolate(coarse, size, mode="bilinear")[0].permute(1, 2, 0).numpy()
    )


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Of many sizes, formats and modes, one of them stored on its side."""
    folder, turned = tmp_path_factory.mktemp("files"), Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    kinds = [("RGB", "png"), ("RGB", "jpg"), ("L", "png"), ("P", "png"), ("RGBA", "webp")]
    for index in range(15):
        picture = Image.fromarray(np.uint8(smooth(index, SIZES[index % 6]) * 255))
        mode, ending = kinds[index % 5]
        picture.convert(mode).save(folder / f"{index}.{ending}", exif=turned if index == 1 else b"")
    Image.fromarray(np.uint16(smooth(20, (50, 40))[..., 0] * 65535)).save(folder / "deep.png")
    return folder


@torch.no_grad()
def save_classifier(encoder, folder, images, choice="last", familiar=0):
    """A random head, centred on these images so that it tells them apart."""
    batch = torch.stack([encoder.preprocess(path) for path in sorted(images.iterdir())])
    probe = ProbeFeatures(encoder.backbone)
    features = probe(batch)
    dim = encoder.backbone.dim
    reference = reference_of(features[:familiar], dim, None)
    if familiar:  # the limit lies between that many images and the rest
        reference.mixing /= reference(features).sort().values[familiar - 1 : familiar + 1].mean()
    features = features[:, probe.columns(features.shape[1])[choice]]
    weight = torch.randn(len(CLASSES), features.shape[1])
    weight /= (features @ weight.T).std(0)[:, None]
    head = Head(choice, weight, -(features @ weight.T).mean(0))
    SavedClassifier(encoder, head, CLASSES, reference).save(folder)
    return Classifier(encoder.backbone, head)


def assert_predicts_alike(encoder, folder, images, format, choice="last"):
    network = save_classifier(encoder, folder / "probe", images, choice)
    result = mte.export_backbone(folder / "probe", format=format, out=folder / "out", head=True)
    exec(result["snippet"], names := {})
    expected = mte.predict(folder / "probe", images, ["data.framing=centre"])
    assert len(set(expected["prediction"])) > 1
    assert [names["classify"](path) for path in expected["path"]] == expected["prediction"]
    for path in expected["path"]:
        ours = encoder.preprocess(path)[None]
        assert_close(names["prepare"](names["read"](path)), ours, 0.03)  # two 8-bit steps
    return names["model"], network


@pytest.mark.parametrize(
    "keys",
    [
        {"size": (16, 24), "preprocessing": {"crop_fraction": 0.8, "interpolation": "bilinear"}},
        {"pool": "mean", "channels": 1},
        SWIN,
        RESNET,
    ],
)
def test_timm_holds_a_head_on_the_last_block_and_still_loads_back(tmp_path, files, keys):
    encoder = small_encoder(**keys)
    model, network = assert_predicts_alike(encoder, tmp_path, files, "timm")
    images = images_for(encoder)
    assert_close(model(images), network(images), 1e-3)
    assert torch.equal(mte.load_backbone(tmp_path / "out")(images), encoder(images))


@slow
@pytest.mark.parametrize(
    ("keys", "choice", "family"),
    [
        ({}, "last", "ViT"),
        ({}, "last+patches", "Dinov2"),
        ({"layer_scale": 0.1}, "last", "Dinov2"),
        ({"registers": 2}, "last+patches", "Dinov2WithRegisters"),
    ],
)
def test_transformers_holds_a_head_on_the_last_block(tmp_path, files, keys, choice, family):
    encoder = small_encoder(**keys)
    model, _ = assert_predicts_alike(encoder, tmp_path, files, "transformers", choice)
    assert type(model).__name__ == f"{family}ForImageClassification"
    images = images_for(encoder)
    assert_close(mte.load_backbone(tmp_path / "out")(images), encoder(images))


@slow
def test_pt2_holds_any_head_even_one_on_pixels(tmp_path, files):
    assert_predicts_alike(small_encoder(), tmp_path / "blocks", files, "pt2", "last2")
    pixels = pixel_encoder(small_encoder(size=(8, 8)).preprocessing)
    assert_predicts_alike(pixels, tmp_path / "pixels", files, "pt2")


@slow
def test_onnxruntime_numpy_and_pillow_alone_give_the_classes_of_predict(tmp_path, files, capsys):
    probe, out = tmp_path / "probe", tmp_path / "classifier.onnx"
    save_classifier(small_encoder(), probe, files, "last2+patches")
    assert run_command("export", probe, "--head", "--format=onnx", "--out", out) == 0
    absent = dict.fromkeys(["mte", "torch", "onnx", "timm", "imagecodecs", "scipy"])
    script = f"import sys\nsys.modules.update({absent})\n{capsys.readouterr().out}\n"
    script += "print([output.name for output in model.get_outputs()])"
    expected = mte.predict(probe, files)
    command = [sys.executable, "-X", "utf8", "-", *expected["path"]]
    printed = subprocess.check_output(command, input=script, encoding="utf-8", cwd=tmp_path)
    lines = map("{} {}\n".format, expected["path"], expected["prediction"])
    assert printed == "".join(lines) + "['logits']\n"
    assert set(expected["prediction"]) == set(CLASSES)


@slow
def test_onnx_flags_the_images_that_predict_flags(tmp_path, files, capsys, monkeypatch):
    encoder, probe = small_encoder(), tmp_path / "probe"
    save_classifier(encoder, probe, files, familiar=5)
    result = mte.export_backbone(probe, format="onnx", out=tmp_path / "a.onnx", head=True)
    exec(result["snippet"], names := {})
    expected = mte.predict(probe, files)
    assert expected["unfamiliar"].count(False) == 5
    images = np.stack([encoder.preprocess(path) for path in expected["path"]])
    (flags,) = names["model"].run(["unfamiliar"], {"images": images})
    assert (flags.dtype, flags.tolist()) == (bool, expected["unfamiliar"])
    names["classify"](odd := expected["path"][flags.argmax()])
    assert f"{odd} is unfamiliar" in capsys.readouterr().err

    monkeypatch.setattr(Flagging, "distances", lambda self, images: torch.zeros(len(images)))
    assert "told unfamiliar images differently" in refusal(tmp_path, format="onnx")


@pytest.mark.parametrize(
    ("channels", "stored", "kind", "scaling"),
    [
        (3, 1, "png", {"low": (100,) * 3, "high": (4000,) * 3}),
        (3, 3, "png", {"low": (100,) * 3, "high": (4000,) * 3}),
        (1, 1, "int16", {"full_range": True}),
        (5, 5, "float32", {"low": (0, 9, 0, 5, 0), "high": (4000,) * 5}),
    ],
)
def test_deep_images_and_bands_are_read_as_predict_reads_them(
    tmp_path, channels, stored, kind, scaling
):
    (images := tmp_path / "images").mkdir()
    for index, size in enumerate(SIZES):
        values = smooth(index, size, stored) * 4095
        if kind == "png":
            imagecodecs.imwrite(images / f"{index}.png", np.ascontiguousarray(values, np.uint16))
        elif kind == "int16":
            tifffile.imwrite(images / f"{index}.tif", np.int16(values[..., 0] * 10 - 20000))
        else:
            values[-2:] = np.nan
            planes = {"photometric": "minisblack", "planarconfig": "separate"}
            tifffile.imwrite(images / f"{index}.tif", values.transpose(2, 0, 1), **planes)
    encoder = small_encoder(channels=channels, preprocessing=scaling)
    assert_predicts_alike(encoder, tmp_path, images, "timm")


def refusal(folder, model="probe", **options):
    with pytest.raises(mte.UserError) as error:
        mte.export_backbone(f"{folder}/{model}", out=folder / "out", head=True, **options)
    assert not (folder / "out").exists()
    return str(error.value)


@pytest.mark.parametrize(
    ("keys", "choice", "format", "cause", "able"),
    [
        ({}, "last2", "timm", "reads several blocks", "onnx or pt2"),
        ({}, "last2+patches", "transformers", "reads several blocks", "onnx or pt2"),
        ({}, "last+patches", "timm", "mean of the patches", "transformers or onnx or pt2"),
        ({"name": "mobilenetv3_small_050"}, "last", "timm", "a plain linear head", "onnx or pt2"),
    ],
)
def test_a_format_that_cannot_hold_the_head_names_those_that_can(
    tmp_path, files, keys, choice, format, cause, able
):
    save_classifier(small_encoder(**keys), tmp_path / "probe", files, choice)
    message = refusal(tmp_path, format=format)
    assert cause in message
    assert message.endswith(f"Use --format {able}.")


def test_what_would_change_the_heads_features_is_refused(tmp_path, files):
    save_classifier(small_encoder(), tmp_path / "probe", files)
    assert "trained at size 32" in refusal(tmp_path, format="timm", image_size=48)
    assert "takes no options" in refusal(tmp_path, "probe#variance=measured", format="timm")
    assert "There is no classifier in" in refusal(tmp_path, "probe/backbone", format="timm")


def test_a_faulty_head_or_snippet_is_not_kept(tmp_path, files, monkeypatch):
    save_classifier(small_encoder(), tmp_path / "probe", files)
    with monkeypatch.context() as patch:
        tensors = {"head.weight": torch.ones(3, 16), "head.bias": torch.ones(3)}
        patch.setattr(to_timm, "_classifier_tensors", lambda *_: tensors)
        assert "gave other logits" in refusal(tmp_path, format="timm")
    monkeypatch.setattr(snippets, "SCRIPT", snippets.SCRIPT.replace("{filter}", "NEAREST"))
    assert "prepared an image file differently" in refusal(tmp_path, format="timm")


def test_without_the_flag_the_head_is_left_out_and_that_is_said(tmp_path, files, capsys):
    save_classifier(small_encoder(), tmp_path / "probe", files)
    for model, is_said in [("probe", True), ("probe/backbone", False)]:
        assert (
            run_command("export", tmp_path / model, "--format=timm", "--out", tmp_path / "x") == 0
        )
        assert ("head was left out" in capsys.readouterr().err) == is_said
        config = json.loads((tmp_path / "x" / "config.json").read_text())
        assert (config["num_classes"], "classes" in config["mte"]) == (0, False)
