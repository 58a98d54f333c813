"""What cannot be loaded gets its cause, a remedy and status 2, and nothing is written."""

import json
import os
import socket

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.models.samples import run_command, small_encoder, timm_vit


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("used the network"))

    def message(model):
        assert run_command("export", model, "--format", "timm", "--out", "out") == 2
        assert not (tmp_path / "out").exists()
        return capsys.readouterr().err

    return message


def test_an_unrelated_model(refusal, tmp_path):
    torch.save(nn.LSTM(2, 2).state_dict(), "lstm.pt")
    assert "neither a ViT nor a Swin: its tensors are weight_ih_l0" in refusal("lstm.pt")
    torch.save({"epoch": 3, "net": {}}, "other.pt")
    assert "It has: epoch; net" in refusal("other.pt")
    torch.save(torch.ones(3), "tensor.pt")
    assert "holds no weights" in refusal("tensor.pt")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    assert "is a 'bert' model" in refusal(".")


def test_a_mistyped_model_never_reaches_the_network(refusal):
    small_encoder().save("runs/first")
    assert "Did you mean runs/first?" in refusal("runs/frist")
    assert "hf:OWNER/NAME" in refusal("facebook/dinov2-small")
    assert "Did you mean 'resnet18.a1_in1k'?" in refusal("timm:resnet18.a1_in1")
    assert "hf:OWNER/NAME" in refusal("hf:dinov2")
    assert "Did you mean 'heads'?" in refusal("runs/first#head=2")
    assert "no file or folder ''" in refusal("")


@pytest.mark.parametrize("share", [0.02, 0.5, 0.999])
def test_a_truncated_file(refusal, tmp_path, share):
    tensors = timm_vit().state_dict()
    torch.save(tensors, "zip.pth")
    torch.save(tensors, "legacy.pth", _use_new_zipfile_serialization=False)
    save_file(tensors, "bare.safetensors")
    small_encoder().save("run")
    for name in ("zip.pth", "legacy.pth", "bare.safetensors", "run/model.safetensors"):
        os.truncate(name, int(share * os.path.getsize(name)))
        assert f"{name} is cut short or damaged" in refusal(name)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html><title>404</title>", "neither a safetensors nor a torch file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_failed_download(refusal, tmp_path, content, cause):
    (tmp_path / "weights.pth").write_bytes(content)
    assert cause in refusal("weights.pth")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_holds_code_is_not_run(refusal, tmp_path, zipped):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    content = {"state_dict": timm_vit().state_dict(), "hook": MakesAFolder()}
    torch.save(content, "code.pth", _use_new_zipfile_serialization=zipped)
    assert "mkdir. Loading it could run code" in refusal("code.pth#heads=2")
    assert not (tmp_path / "ran").exists()
    torch.save(timm_vit(), "whole.pth", _use_new_zipfile_serialization=zipped)
    assert "state_dict()" in refusal("whole.pth")


def test_layer_scale_weights_in_a_model_without_it(refusal):
    shape = {"patch_size": 16, "embed_dim": 64, "depth": 6, "mlp_ratio": 3}
    torch.save(timm_vit(**shape, init_values=0.1).state_dict(), "scaled.pth")
    message = refusal("scaled.pth#name=test_vit")
    assert "unused: blocks.0.ls1.gamma" in message
    assert "missing" not in message


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"blocks.1.norm2.bias": None}, "missing: blocks.1.norm2.bias"),
        ({"dist_token": torch.ones(1, 1, 16)}, "unused: dist_token"),
        ({"norm.bias": torch.ones(8)}, "norm.bias is [8], not [16]"),
        ({"norm.bias": torch.full([16], torch.nan)}, "NaN or infinite weights: norm.bias"),
        ({"pos_embed": None}, "positions are unknown"),
    ],
)
def test_every_tensor_must_fit(refusal, change, cause):
    tensors = timm_vit().state_dict() | change
    torch.save({name: tensor for name, tensor in tensors.items() if tensor is not None}, "vit.pth")
    assert cause in refusal("vit.pth#heads=2")


def test_options_that_cannot_apply(refusal):
    small_encoder().save("run")
    torch.save(timm_vit().state_dict(), "vit.pth")
    assert "#heads=4 contradicts run, which has heads=2" in refusal("run#heads=4")
    assert "#network is only for a weights file" in refusal("run#network=student")
    assert "#mean has 2 values" in refusal("run#mean=1,2")
    assert "named as the teacher" in refusal("vit.pth#heads=2#network=teacher")
    assert "cannot be divided among 3 heads" in refusal("vit.pth#heads=3")


def test_incomplete_folders(refusal, tmp_path):
    small_encoder().save("my run/part")
    (tmp_path / "my run/config.yaml").touch()
    assert "mte pretrain 'my run/config.yaml' --out 'my run'" in refusal("my run")
    os.rename("my run/part/model.safetensors", "model.safetensors")
    assert "no model.safetensors" in refusal("my run/part")
    assert "without its config.json" in refusal("model.safetensors")
    assert "Give one of: model.safetensors" in refusal(".")
