"""Labels that say nothing about new images must score like chance, without any key."""

import html
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import mte
from tests.workflows.pictures import QUICK

FEW = QUICK | {"train.steps": 1, "train.batch_size": 4}


def picture(random):
    coarse = random.integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize((16, 16), Image.Resampling.BICUBIC)


def write_sites(root, sites, label=lambda site, number: site % 2, seed=0):
    """Four look-alike images of each site."""
    random, lines = np.random.default_rng(seed), ["path,label,site"]
    root.mkdir(exist_ok=True)
    for site in sites:
        own = picture(random)
        for number in range(4):
            Image.blend(own, picture(random), 0.3).save(root / f"{site}_{number}.png")
            lines.append(f"{site}_{number}.png,{label(site, number)},S{site}")
    (root / "list.csv").write_text("\n".join(lines))
    return root / "list.csv"


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    root = tmp_path_factory.mktemp("sites")
    return write_sites(root / "a", range(12)), write_sites(root / "b", range(12, 20), seed=1)


@pytest.fixture(scope="module")
def supervised(sites, tmp_path_factory):
    out = tmp_path_factory.mktemp("supervised")
    summary = mte.pretrain(
        "tiny/supervised", FEW | {"data.train": sites[0], "monitor.use_train": True}, out=out
    )
    assert "learnt the labels" in summary["unscored"]
    assert "knn_gain" not in summary
    return out


@pytest.mark.parametrize("protocol", ["knn", "linear", "finetune"])
def test_copies_share_a_fold(protocol, model, tmp_path):
    random = np.random.default_rng(0)
    for number in range(60):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        (image := picture(random)).save(folder / f"{number}.png")
        image.save(folder / f"{number}.jpg", quality=95, subsampling=0)
        np.save(folder / f"{number}.npy", np.asarray(image))
    keys = {"knn": [], "linear": ["train.steps=20"], "finetune": ["train.steps=1"]}[protocol]
    result = mte.evaluate(protocol, model, keys, train=tmp_path)
    assert (result["n_test"], result["overlap"]) == (36 if protocol == "finetune" else 180, 0)
    assert result["top1"] < 70
    assert np.ptp(result["interval"]) > 20  # that of 60 images, and not of 180


def test_a_blank_image_in_every_group_leaves_the_score(tmp_path):
    listed = write_sites(tmp_path, range(10))
    for site in range(10):
        Image.new("RGB", (16, 16)).save(tmp_path / f"{site}_0.png")
    result = mte.evaluate("knn", "pixels", train=listed)
    assert (result["n_test"], result["overlap"], result["groups"]) == (30, 10, 10)


def test_each_image_is_decoded_once_for_features_and_copies(model):
    class Counting(torch.utils.data.Dataset):
        def __init__(self, seed):
            random = np.random.default_rng(seed)
            self.images, self.reads = [picture(random) for _ in range(40)], 0

        def __len__(self):
            return len(self.images)

        def __getitem__(self, index):
            self.reads += 1
            return self.images[index], index % 2

    reads = []
    for check in (False, True):
        train, test = Counting(0), Counting(1)
        mte.evaluate("knn", model, {"check_overlap": check}, train=train, test=test)
        reads.append((train.reads, test.reads))
    assert reads[0] == reads[1]


def test_groups_that_leave_nothing_to_test_are_refused(tmp_path):
    listed = write_sites(tmp_path / "images", range(3), label=lambda site, number: site)
    with pytest.raises(mte.UserError, match=r"nothing to test.*data\.group_column=null"):
        mte.evaluate("knn", "pixels", train=listed)
    keys = FEW | {"data.train": listed, "monitor.use_train": True}
    with pytest.raises(mte.UserError, match="nothing to test"):
        mte.pretrain("tiny/simclr", keys, out=tmp_path / "run")


def test_learnt_images_leave_the_score_under_any_name(supervised, sites, tmp_path):
    with pytest.raises(mte.UserError, match="learnt the labels of 48 of the 48"):
        mte.evaluate("knn", "pixels", ["check_overlap=false"], train=sites[0], baseline=supervised)
    mixed = shutil.copytree(sites[1].parent, tmp_path / "mixed")
    for number in range(3):
        image = Image.open(sites[0].with_name(f"{number}_0.png"))
        image.save(mixed / f"12_{number}.png", "JPEG", quality=95)
    encoder = mte.load_backbone(supervised, image_size=32)
    result = mte.evaluate("knn", encoder, train=mixed / "list.csv")
    assert (result["learnt"], result["n_test"]) == (4, 28)  # the fourth is of the same site
    fresh = mte.evaluate("knn", f"random:{supervised}", train=sites[0])
    assert (fresh["learnt"], fresh["holds_for"]) == (0, "new groups")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "key"),
    [
        ("adapt_small", "backbone.weights"),
        ("distill", "teacher.weights"),
        ("tiny/supervised", "train.start_from"),
    ],
)
def test_what_was_learnt_is_passed_on(recipe, key, supervised, sites, model, tmp_path):
    student = {"backbone.weights": str(model)} if recipe == "distill" else {}
    keys = FEW | student | {"data.train": sites[1], key: str(supervised)}
    mte.pretrain(recipe, keys, out=tmp_path)
    with pytest.raises(mte.UserError, match="learnt the labels"):
        mte.evaluate("knn", tmp_path, train=sites[0])


def test_other_images_of_a_group_whose_labels_were_learnt_leave_too(supervised, tmp_path):
    listed = write_sites(tmp_path, range(9, 17), seed=5)
    listed.write_text(listed.read_text().replace("site", "Site ID").replace("S9", "s09"))
    result = mte.evaluate("knn", supervised, train=listed)
    assert (result["learnt"], result["groups"], result["holds_for"]) == (12, 5, "new groups")


@pytest.mark.slow
def test_a_fine_tuned_model_remembers_all_but_its_held_out_fold(model, sites, tmp_path):
    tuned = mte.evaluate("finetune", model, ["train.steps=1"], train=sites[0], out=tmp_path)
    again = mte.evaluate("knn", tmp_path, train=sites[0])
    assert (again["learnt"], again["n_test"]) == (tuned["n_train"], tuned["n_test"])


@pytest.mark.slow
def test_an_export_holds_no_record_and_claims_no_new_groups(supervised, sites, tmp_path):
    mte.export_backbone(supervised, format="timm", out=tmp_path / "timm")
    assert not list(tmp_path.rglob("*.npz"))
    result = mte.evaluate("knn", tmp_path / "timm", train=sites[1])
    assert result["holds_for"] == "more images like these"


@pytest.mark.slow
def test_a_run_without_a_record_is_judged_by_its_recipe(supervised, sites, tmp_path):
    run = shutil.copytree(supervised, tmp_path / "run", ignore=shutil.ignore_patterns("seen.npz"))
    with pytest.raises(mte.UserError, match="learnt the labels of 48"):
        mte.evaluate("knn", run, train=sites[0])
    assert mte.evaluate("knn", run, train=sites[1])["learnt"] == 0
    recipe = run / "config.yaml"
    recipe.write_text(recipe.read_text().replace("list.csv", "gone.csv"))
    with pytest.raises(mte.UserError, match=r"gone\.csv, which cannot be opened"):
        mte.evaluate("knn", run, train=sites[0])


@pytest.mark.slow
def test_groups_are_new_only_if_training_never_saw_them(sites, tmp_path):
    listed, folder = tmp_path / "listed", tmp_path / "folder"
    summary = mte.pretrain(
        "tiny/simclr", FEW | {"data.train": sites[0], "data.val": sites[1]}, out=listed
    )
    assert summary["knn_gain"]["holds_for"] == "new groups"
    assert mte.evaluate("knn", listed, train=sites[0])["holds_for"] == "more images like these"
    mte.pretrain("tiny/simclr", FEW | {"data.train": sites[0].parent}, out=folder)
    assert mte.evaluate("knn", folder, train=sites[0])["holds_for"] == "more images like these"


@pytest.mark.slow
def test_the_terminal_the_summary_and_the_report_say_the_same(sites, mte_command, tmp_path):
    keys = FEW | {"data.train": sites[0], "monitor.use_train": True, "report": True}
    out, _ = mte_command(
        "pretrain", "tiny/simclr", *(f"{k}={v}" for k, v in keys.items()), "--out", tmp_path
    )
    summary = json.loads((tmp_path / "summary.json").read_text())
    words, page = (
        summary["knn_gain"]["words"],
        html.unescape((tmp_path / "report.html").read_text()),
    )
    for said in (
        words,
        "holds for more images like these, and not for new groups",
        f"The worst of 12 groups is {summary['knn_worst_group']}",
        "class scores 50.00",
    ):
        assert (out.count(said), page.count(said)) == (1, 1)
    assert page.count("points (95% interval") == 1
