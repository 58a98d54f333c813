"""What adapting and distilling add to public weights. docs/results.md explains the tables.

python benchmarks/adapting.py FOLDER... --out DIR

Each FOLDER holds train.parquet and test.parquet. DIR keeps the runs and `scores.jsonl`, so the
same command continues, and then prints the tables.
"""

import argparse
import json
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import torch
from torch import Tensor

import mte
from mte.cli.process import keep_freed_memory
from mte.data.sources import open_source
from mte.evaluation.classification import Classification
from mte.evaluation.features import extract_features
from mte.evaluation.heads import LAST, ProbeFeatures
from mte.evaluation.knn import HEADLINE_K, knn_rankings
from mte.evaluation.linear import LinearConfig, accuracy
from mte.evaluation.probe import fit_cached, split_training
from mte.models.fitting import load_for_images

DINOV2, RESNET = "hf:facebook/dinov2-small", "timm:resnet18.a1_in1k"
SIZE, LABELS, DRAWS = 84, 200, 20
CPU = torch.device("cpu")
Record = dict[str, Any]


@dataclass(frozen=True)
class Row:
    start: str
    recipe: str | None = None
    keys: dict[str, Any] = field(default_factory=dict)
    teacher: str | None = None  # another row, of the same seed
    seeds: int = 1
    size: int = SIZE
    few_labels: tuple[str, ...] = ()  # the protocols that are also run with 200 labels


ALL, TUNED = ("knn", "linear", "finetune"), ("finetune",)
CUT = {"train.steps": 100, "optimizer.frozen_blocks": 8, "train.precision": "bf16"}
CUT |= {"mte.enabled": True}
SIMCLR = {"backbone.weights": RESNET, "optimizer.frozen_blocks": 0, "optimizer.lr": 1e-3}
SIMCLR |= {"train.steps": 130}  # two views a step, in the time that distillation takes
ROWS = {
    "dinov2": Row(DINOV2, few_labels=ALL),
    "dinov2_224": Row(DINOV2, size=224),
    "adapt": Row(DINOV2, "adapt", CUT, few_labels=TUNED),
    "adapt_small": Row(DINOV2, "adapt_small", seeds=3, few_labels=TUNED),
    "resnet": Row(RESNET, few_labels=ALL),
    "resnet_224": Row(RESNET, size=224),
    "resnet_simclr": Row(RESNET, "adapt_small", SIMCLR),
    "distill_unadapted": Row(RESNET, "distill", {"teacher.weights": DINOV2}),
    "distill": Row(RESNET, "distill", teacher="adapt_small", seeds=3, few_labels=TUNED),
}


def train(recipe: str, keys: dict[str, Any], folder: Path, run: Path) -> float:
    """Gives the minutes of CPU time."""
    unscored = {"monitor.use_train": False, "report": False}
    before = sum(os.times()[:4])
    given = {"data.train": folder / "train.parquet", "views.size": SIZE}
    mte.pretrain(recipe, given | unscored | keys, out=run)
    return (sum(os.times()[:4]) - before) / 60


def frozen_scores(model: str, folder: Path, size: int) -> dict[str, float]:
    """The k-NN and the probe of `mte eval`, from one pass over the images for all three scores."""
    config = LinearConfig(precision="bf16")
    sources = [open_source(folder / f"{split}.parquet") for split in ("train", "test")]
    task = Classification(sources[0], sources[1], config)
    encoder = load_for_images(model, task.train, config.data, size, seed=0, estimate_range=True)
    network = ProbeFeatures(encoder.backbone)
    bank, queries = (extract_features(encoder, each, config, network).values for each in sources)
    columns, labels = network.columns(bank.shape[1]), task.train_labels

    def knn(rows: Tensor | slice) -> float:
        last = columns[LAST]
        ranked = knn_rankings(bank[rows, last], labels[rows], queries[:, last], device=CPU)
        return accuracy(ranked[HEADLINE_K][:, 0], task.test_labels)

    kept, held = map(torch.from_numpy, split_training(labels.numpy(), config))
    arguments = bank, labels, (kept, held), columns, len(task.classes), config
    head = fit_cached(*arguments, score=accuracy, device=CPU, warn=False).head
    logits = queries[:, columns[head.features]] @ head.weight.T + head.bias
    return {
        "knn": knn(slice(None)),
        "ten": mean(map(knn, ten_of_each_class(labels))),
        "probe": accuracy(logits.argmax(1), task.test_labels),
    }


def ten_of_each_class(labels: Tensor) -> Iterator[Tensor]:
    for draw in range(DRAWS):
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(draw))
        yield torch.cat([order[labels[order] == label][:10] for label in labels.unique()])


def few_label_score(protocol: str, model: str, folder: Path) -> float:
    images = {split: folder / f"{split}.parquet" for split in ("train", "test")}
    keys = {"label_fraction": LABELS / len(open_source(images["train"])), "precision": "bf16"}
    keys |= {"check_overlap": False} | ({"train.precision": "bf16"} if protocol in TUNED else {})
    return mte.evaluate(protocol, model, keys, image_size=SIZE, **images)["top1"]


def measure(name: str, folder: Path, seed: int, out: Path, few_labels: bool) -> None:
    row, cell = ROWS[name], {"row": name, "images": folder.name, "seed": seed}
    run = out / folder.name / f"{name}_{seed}"
    model = str(run) if row.recipe else row.start

    def lacks(score: str) -> bool:
        return not any(score in each and cell.items() <= each.items() for each in records(out))

    def keep(scores: dict[str, float]) -> None:
        line = json.dumps(cell | {key: round(value, 2) for key, value in scores.items()})
        with (out / "scores.jsonl").open("a") as file:
            print(line, file=file)
        print(line, flush=True)

    if lacks("knn"):
        keys, cost = row.keys | {"seed": seed}, {}
        if row.teacher:
            keys["teacher.weights"] = str(run.with_name(f"{row.teacher}_{seed}"))
        if row.recipe:
            cost = {"minutes": train(row.recipe, keys, folder, run)}
        keep(frozen_scores(model, folder, row.size) | cost)
    for protocol in row.few_labels if few_labels and seed == 0 else ():
        if lacks(score := f"{protocol}_{LABELS}"):
            keep({score: few_label_score(protocol, model, folder)})


def records(out: Path) -> list[Record]:
    path = out / "scores.jsonl"
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def table(found: list[Record], sets: Sequence[str], scores: Sequence[str]) -> Iterator[str]:
    def shown(name: str, images: str, score: str) -> str:
        own = [each for each in found if (each["row"], each["images"]) == (name, images)]
        values = [each[score] for each in own if score in each]
        spread = f" ± {stdev(values):.1f}" if len(values) > 1 else ""
        return f"{mean(values):.1f}{spread}" if values else ""

    yield f"| Images | Model | {' | '.join(scores)} |\n" + "|---" * (len(scores) + 2) + "|"
    for images, name in product(sets, ROWS):
        if (cells := [shown(name, images, score) for score in scores])[0]:
            yield f"| {images} | {name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folders", type=Path, nargs="+", metavar="FOLDER")
    add("--out", type=Path, required=True, metavar="DIR")
    add("--only", nargs="*", choices=ROWS, default=list(ROWS), help="with none, only the tables")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--few-labels", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.WARNING)
    keep_freed_memory()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for folder, name, seed in product(arguments.folders, ROWS, arguments.seeds):
        if name in arguments.only and seed < ROWS[name].seeds:
            measure(name, folder, seed, arguments.out, arguments.few_labels)
    found, sets = records(arguments.out), [folder.name for folder in arguments.folders]
    print(*table(found, sets, ["knn", "ten", "probe", f"finetune_{LABELS}", "minutes"]), sep="\n")
    print("", *table(found, sets, [f"{protocol}_{LABELS}" for protocol in ALL]), sep="\n")


if __name__ == "__main__":
    main()
