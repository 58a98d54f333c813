import pytest

from mte import UserError
from mte.core.overrides import to_yaml
from mte.recipe.catalogue import shipped_recipes
from mte.recipe.loading import load_recipe, recipe_values

TEXT = """# Größe
base: tiny/dino
optimizer:
  lr: 1e-3
data:
  train: mes données, 2024/été
views:
"""


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_printed_recipe_reads_back(name, tmp_path):
    recipe = load_recipe(name)
    (tmp_path / "full.yaml").write_text(to_yaml(recipe_values(recipe)))
    assert load_recipe(tmp_path / "full.yaml").model_dump() == recipe.model_dump()


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_however_it_was_saved(encoding, newline, tmp_path):
    (path := tmp_path / "my recipe.yaml").write_text(TEXT, encoding, newline=newline)
    recipe = load_recipe(path)
    assert (recipe.optimizer.lr, recipe.data.train) == (0.001, "mes données, 2024/été")
    assert recipe.views.image_size == (32, 32)


@pytest.mark.parametrize("path", ["2024", "a, b", "a #1", "k=v", "[x]", "é: è", "no", "007"])
def test_a_typed_path_stays_as_typed(path):
    assert load_recipe("tiny/dino", [f"data.train={path}"]).data.train == path


def test_lists_numbers_and_open_sections():
    recipe = load_recipe(
        "tiny/ibot",
        [
            "backbone.position=learned,sape2",
            "position.sape2.mode=q",
            "views.global_scale=[0.2,0.9]",
            "objective.mask_ratio=0.2,0.3",
            "objective.teacher_temperature=5e-2",
            "optimizer.clip=null",
        ],
    )
    assert (recipe.backbone.position, recipe.position) == (
        ("learned", "sape2"),
        {"sape2": {"mode": "q"}},
    )
    assert (recipe.views.global_scale, recipe.optimizer.clip) == ((0.2, 0.9), None)
    assert recipe.objective["mask_ratio"] == [0.2, 0.3]
    assert recipe.objective["teacher_temperature"] == 0.05


def test_a_base_is_found_beside_the_file_and_may_not_loop(tmp_path):
    (tmp_path / "a.yaml").write_text("base: b.yaml\nseed: 1\n")
    (tmp_path / "b.yaml").write_text("base: tiny/byol\nseed: 2\ntrain.batch_size: 4\n")
    recipe = load_recipe(tmp_path / "a.yaml")
    assert (recipe.seed, recipe.train.batch_size, recipe.train.steps) == (1, 4, 20)
    (tmp_path / "b.yaml").write_text("base: a.yaml\n")
    with pytest.raises(UserError, match="its own base"):
        load_recipe(tmp_path / "a.yaml")


def test_a_later_choice_supersedes_what_it_makes_meaningless():
    assert load_recipe("tiny/dino", ["train.epochs=2"]).train.steps is None
    assert load_recipe("imagenet/dino_vits", ["train.steps=2"]).train.epochs is None
    assert load_recipe("demo", ["data.train=mine"]).data.val is None
    assert load_recipe("imagenet/dino_vits", ["backbone.position=rope"]).position == {}
    assert load_recipe("tiny/dino", ["objective.name=byol"]).objective["hidden_dim"] == 64
    unset = load_recipe(
        "tiny/dino", ["optimizer.freeze.prototypes=null", "objective.prototypes=null"]
    )
    assert (unset.optimizer.freeze, unset.objective["prototypes"]) == ({}, 65536)
    resnet = load_recipe(
        "imagenet/dino_vitb", ["backbone.name=resnet50", "backbone.args.layers=1,1,2,1"]
    )
    assert resnet.backbone.model_fields_set == {"name", "drop_path", "args"}
    assert resnet.backbone.args == {"layers": [1, 1, 2, 1]}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.lrr=1", "Unknown key 'optimizer.lrr'. Did you mean 'optimizer.lr'?"),
        ("optimiser.lr=1", "Did you mean 'optimizer'?"),
        ("lr=1", "Did you mean 'optimizer.lr'?"),
        ("objective.prototype=3", "Did you mean 'objective.prototypes'?"),
        ("objective.name=dinno", "Did you mean 'dino'?"),
        ("objective.name=mte:Objective", "Define head and image_loss and target"),
        ("objective=dino", "objective.KEY=VALUE"),
        ("mte=false", "mte.KEY=VALUE"),
        ("train.steps=many", "train.steps cannot be 'many'"),
        ("optimizer.lr=nan", "finite"),
        ("mte.kernel_size=4", "must be odd"),
        ("train.steps", "key=value"),
    ],
)
def test_a_mistake_is_named(override, message):
    with pytest.raises(UserError) as error:
        load_recipe("tiny/dino", [override])
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [("seed: 1\nseed: 2\n", "duplicate"), ("a:\n\tb: 1\n", "line 2"), ("- 1\n", "key: value")],
)
def test_a_broken_file_is_named(text, message, tmp_path):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_recipe(tmp_path / "r.yaml")
