"""The commands whose results a release has stored. Paths are relative to `commands/`.

Entries may be added for a later release, but never changed: their results are never remade.
"""

OBJECTIVES = ["dino", "ibot", "mocov3", "byol", "moby", "supervised"]

# AdamW's usual eps would magnify rounding, which differs between processors.
_STEADY = ["optimizer.eps=1e-3", "train.device=cpu", "data.workers=0", "teacher.momentum=0.5"]
_PACKAGED = "data.train=builtin:fashion-mnist#test"

CURVES = {
    f"{objective} {variant}": (
        f"tiny/{objective}",
        [_PACKAGED, *_STEADY, "train.steps=8", "backbone.drop_path=0.1", key],
    )
    for objective in OBJECTIVES
    for variant, key in (
        ("with MTE", "mte.enabled=true"),
        ("without MTE", "mte.enabled=false"),
        ("without distillation", "mte.distillation=false"),
    )
}

_SHORT = [*_STEADY, "train.steps=4", "train.checkpoint_every=2", "train.log_every=1"]
_SHORT += ["train.batch_size=8", "optimizer.lr=0.01", "optimizer.lr_batch_size=null"]
_FEW_TOKENS = ["mte.cls_tokens=2", "mte.pooled_tokens=2", "mte.ten_mlp_ratio=1"]
_VIT = ["backbone.patch_size=4", "backbone.dim=8", "backbone.depth=1", "backbone.mlp_ratio=1"]
_SMALL = [*_SHORT, *_FEW_TOKENS, *_VIT, "views.size=16", "views.local_size=8"]
_MLP = ["objective.hidden_dim=4", "objective.output_dim=4"]
_PROTOTYPES = ["objective.hidden_dim=4", "objective.bottleneck_dim=4", "objective.prototypes=4"]
_DINOV3 = [
    "backbone.name=vit_small_patch16_dinov3",
    "backbone.args={embed_dim: 16, depth: 1, num_heads: 2, patch_size: 8, mlp_ratio: 1}",
]
_OWN_BACKBONE = ["backbone.name=my_backbones:TwoConvolutions", "backbone.args.width=4"]
_DEMO = ["monitor.bank=100", "monitor.queries=20", "report=false", "backbone.dim=8"]

# Each was stopped after step 2 of 4.
RUNS = {
    "dino": ("tiny/dino", [_PACKAGED, *_SMALL, *_PROTOTYPES]),
    "ibot": ("tiny/ibot", [_PACKAGED, *_SMALL, *_PROTOTYPES, "mte.distillation=false"]),
    "mocov3": ("tiny/mocov3", [_PACKAGED, *_SMALL, *_MLP]),
    "byol": ("tiny/byol", [_PACKAGED, *_SMALL, *_MLP, "mte.enabled=false"]),
    "moby": ("tiny/moby", [_PACKAGED, *_SMALL, *_MLP]),
    "supervised": ("tiny/supervised", [_PACKAGED, *_SMALL]),
    "demo": ("demo", [*_SHORT[:-2], *_FEW_TOKENS, *_MLP, *_DEMO]),
    "plugin": ("my_recipe.yaml", [_PACKAGED, *_SMALL, "objective.width=4"]),
    "plugin_with_masks": (
        "my_recipe.yaml",
        [_PACKAGED, *_SMALL, "objective.name=more_objectives:Hidden", "objective.width=4"],
    ),
    "plugin_with_parameter": (
        "my_recipe.yaml",
        [_PACKAGED, *_SMALL, "objective.name=more_objectives:Scaled", "objective.width=4"],
    ),
    "plugin_scheme": (
        "tiny/byol",
        [_PACKAGED, *_SMALL, *_MLP, "backbone.position=rope,my_schemes:Nearby"],
    ),
    "plugin_backbone": (
        "tiny/byol",
        [_PACKAGED, *_SHORT, *_FEW_TOKENS, *_MLP, *_OWN_BACKBONE],
    ),
    "partly_labelled": ("tiny/byol", ["data.train=partly.csv", *_SMALL, *_MLP]),
    "folder_with_other_files": ("tiny/byol", ["data.train=images", *_SMALL, *_MLP]),
    "tar_with_dotted_names": ("tiny/byol", ["data.train=dotted.tar.gz", *_SMALL, *_MLP]),
    "thin_images": ("tiny/byol", ["data.train=thin", *_SMALL, *_MLP]),
    "dinov3": ("tiny/byol", [_PACKAGED, *_SHORT, *_FEW_TOKENS, *_MLP, *_DINOV3, "views.size=16"]),
}

# One of its two runs has finished, and the other was stopped after step 2 of 4.
STUDY = ("study.yaml", [_PACKAGED, *(key for key in _SMALL + _MLP if "enabled" not in key)])

# The fine-tuning was stopped after step 2 of 4, and the others have finished.
EVALUATIONS = {
    "knn": ["device=cpu"],
    "linear": ["device=cpu", "train.steps=20", "rates=0.01"],
    "finetune": [
        *("device=cpu", "optimizer.eps=1e-3", "train.steps=4", "train.checkpoint_every=2"),
        "train.log_every=1",
    ],
}
EVALUATED = {"model": "../classifier", "train": "labelled.csv", "test": "labelled.csv"}
