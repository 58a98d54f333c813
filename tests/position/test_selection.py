from pathlib import Path

import pytest
import torch

from mte.cli.main import main
from mte.core.errors import UserError
from mte.models.building import BackboneSpec, build_backbone, resolved_spec
from mte.models.loading import load_backbone
from mte.position.selection import SCHEMES
from tests.backbones.small import save_example, swin_spec, timm_spec, vit, vit_spec


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (vit_spec("sape"), "Did you mean 'sape2'"),
        (vit_spec("rope,rope"), "twice"),
        (vit_spec("none,rope"), "Use it alone"),
        (vit_spec("learned,sincos"), "their own table"),
        (vit_spec("learned,mpvg"), "their own table"),
        (vit_spec("pvg", pool="cls"), "'pvg' needs backbone.pool=mean"),
        (vit_spec("learned", {"rope": {"base": 10}}), "Add 'rope' to backbone.position"),
        (vit_spec("sape2", {"sape2": {"mod": "q"}}), "Did you mean 'position.sape2.mode'"),
        (vit_spec("sape2", {"sape2": {"mode": "v"}}), "position.sape2.mode cannot be 'v'"),
        (vit_spec("rope", dim=12), "multiple of 4, not 6"),
        (vit_spec("sincos", dim=18), "multiple of 4, not 18"),
        (vit_spec("peg", {"peg": {"blocks": 5}}), "Set position.peg.blocks=1"),
        (vit_spec("peg", depth=1), "Set backbone.pool=mean"),
        *[
            (swin_spec(name), f"'{name}' acts inside attention")
            for name in ("rope", "cope", "sape2")
        ],
        (swin_spec(pool="cls"), "pools by 'mean'"),
        (timm_spec("test_resnet", position="peg"), "Set backbone.position=none"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_makes_no_sense_is_refused_with_the_reason(spec, message):
    with pytest.raises(UserError, match=message):
        build_backbone(spec)


def test_pvg_pools_by_the_mean_and_has_no_class_token():
    backbone = vit("pvg")
    tokens = backbone.encode(torch.randn(2, 3, 8, 12))
    assert backbone.cls_token is None
    assert torch.equal(tokens.global_token, tokens.patches.mean(1))


def test_a_resolved_spec_leaves_nothing_to_a_default_and_survives_json():
    spec = resolved_spec(vit_spec("mpvg,sape2", {"sape2": {"mode": "q"}}))
    assert spec.backbone.pool == "mean"
    assert spec.position == {
        "mpvg": {"antialias": True, "table": "learned", "last": "position"},
        "sape2": {"mode": "q", "sum": "suffix", "gate_gradient": True},
    }
    assert resolved_spec(BackboneSpec.model_validate_json(spec.model_dump_json())) == spec


def test_the_docs_name_every_scheme_and_option():
    page = (Path(__file__).parents[2] / "docs/reference/position.md").read_text(encoding="utf-8")
    for name, scheme in SCHEMES.items():
        assert f"| `{name}` |" in page
        assert all(f".{option}` |" in page for option in scheme.config_type.model_fields), name


@pytest.mark.slow
def test_the_docs_own_scheme_trains_and_reloads(tmp_path, monkeypatch):
    command = save_example("position.md", "my_schemes.py", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SystemExit, match="0"):
        main([*command, "train.steps=2", "data.workers=0"])
    scheme = load_backbone(command[command.index("--out") + 1]).backbone.position.schemes[-1]
    assert scheme.config.slope == 0.5
    assert scheme.plan(torch.zeros(1, 6, 4), (2, 3), 0).logit_bias[0](None, None)[0, 2] == -1
