"""`mte fit` against fine-tuning, through the commands. results/fitting/ has the figures.

python benchmarks/fitting.py FOLDER... --photos PHOTOS --work DIR

Each FOLDER holds train.parquet and test.parquet, and PHOTOS holds images of another kind. Each
score is added to `--scores` and never measured twice, so the same command continues.
"""

import argparse
import csv
import json
import os
import re
import shutil
import subprocess
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

DINOV2, RESNET = "hf:facebook/dinov2-small", "timm:resnet18.a1_in1k"
SIZE, SHARE, CHOSEN, RANDOM_DRAWS, BINS = 84, 0.05, 50, 5, 10
Record = dict[str, Any]


def mte(*arguments: Any) -> tuple[str, Record]:
    """The command's output, and what it cost."""
    command = [sys.executable, "-m", "mte", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, used = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed.")
    return output, {"minutes": (used.ru_utime + used.ru_stime) / 60, "gb": used.ru_maxrss / 2**20}


def fit_anew(out: Path, *arguments: Any) -> tuple[str, Record]:
    """The cost of a continued run would be that of its last sitting."""
    shutil.rmtree(out, ignore_errors=True)
    return mte("fit", *arguments, "--out", out)


def read_csv(path: Path) -> list[Record]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def calibration_error(probabilities: np.ndarray, hits: np.ndarray) -> float:
    bins = np.minimum((probabilities * BINS).astype(int), BINS - 1)
    return float(np.abs(np.bincount(bins, probabilities - hits)).sum() / len(hits))


@dataclass
class Cell:
    """One draw of labels from one set of images. Each public method is one way to use them."""

    folder: Path
    draw: int
    work: Path
    photos: Path
    precision: str
    known: Callable[[str], Record]  # another method's record, which is measured if need be

    def finetune(self, *keys: str, model: str = DINOV2, share: float = SHARE) -> Record:
        result, cost = self._evaluate("finetune", model, self._few(share), *self._keys, *keys)
        return {key: result[key] for key in ("top1", "balanced", "steps")} | cost

    def fit(self) -> Record:
        record = self._fit("fit")
        own, photos = (self._predict(images) for images in (self._test, self.photos))
        labels = pq.read_table(self._test, columns=["label"])["label"].to_pylist()
        hits = [row["prediction"] == str(label) for row, label in zip(own, labels, strict=True)]
        sure = np.array([float(row["probability"]) for row in own])
        for name, rows in (("unfamiliar_test", own), ("unfamiliar_photos", photos)):
            record[name] = 100 * mean(row["unfamiliar"].lower() == "true" for row in rows)
        return record | {"ece": calibration_error(sure, np.array(hits))}

    def finetune_as_long(self) -> Record:
        short, budget = self.known("finetune"), self.known("fit")["minutes"]
        _, fixed = self._evaluate("finetune", DINOV2, self._few(), *self._keys, "train.steps=1")
        factor = (budget - fixed["minutes"]) / (short["minutes"] - fixed["minutes"])
        return self.finetune(f"train.steps={round(short['steps'] * factor)}")

    def first_labels(self) -> Record:
        """A probe on the adapted model, from the start of its list and from random images."""
        out, keys = self.work / "unlabelled", (f"views.size={SIZE}", *self._keys)
        _, cost = fit_anew(out, self._keeping([]), *keys)
        listed = (row["path"] for row in read_csv(out / "label_next.csv")[:CHOSEN])
        choices = [[int(re.findall(r"\.parquet#(\d+)", path)[0]) for path in listed]]
        random, count = np.random.default_rng(self.draw), len(self._train)
        choices += [random.permutation(count)[:CHOSEN].tolist() for _ in range(RANDOM_DRAWS)]
        sources = map(self._keeping, choices)
        chosen, *others = (self._evaluate("linear", out, each)[0]["top1"] for each in sources)
        return {"top1": chosen, "random": mean(others)} | cost

    def resnet_finetune(self) -> Record:
        return self.finetune(model=RESNET)

    def resnet_fit(self) -> Record:
        return self._fit("resnet", f"backbone.weights={RESNET}")

    def resnet_distilled(self) -> Record:
        """Its `probe` is the guide's small model. Its minutes leave out the teacher's."""
        teacher, student = self.work / "fit/rounds/1/first", self.work / "distilled"
        if not (teacher / "backbone").is_dir():
            self._fit("fit")
        keys = f"data.train={self._few()}", f"teacher.weights={teacher}", *self._keys
        shutil.rmtree(student, ignore_errors=True)
        _, cost = mte("pretrain", "distill", *keys, "monitor.use_train=false", "--out", student)
        record = self._fit("small", f"backbone.weights={student}")
        return record | {"minutes": record["minutes"] + cost["minutes"]}

    def all_finetune(self) -> Record:
        return self.finetune(share=1)

    def all_fit(self) -> Record:
        return self._fit("all", share=1)

    @property
    def _keys(self) -> tuple[str, ...]:
        return f"seed={self.draw}", f"train.precision={self.precision}"

    @property
    def _train(self) -> pa.Table:
        return pq.read_table(self.folder / "train.parquet")

    @property
    def _test(self) -> Path:
        return self.folder / "test.parquet"

    def _few(self, share: float = SHARE) -> Path:
        labels, random = np.array(self._train["label"]), np.random.default_rng(self.draw)
        classes = (random.permutation(np.flatnonzero(labels == each)) for each in np.unique(labels))
        kept = [row for rows in classes for row in rows[: max(1, round(share * len(rows)))]]
        return self._keeping(kept)

    def _keeping(self, rows: list[int]) -> Path:
        """All the training images, with the labels of these alone."""
        name = f"labels_{len(rows)}_{zlib.crc32(str(sorted(map(int, rows))).encode()):08x}"
        if not (path := self.work / f"{name}.parquet").exists():
            table, kept = self._train, set(rows)
            labels = [
                x if row in kept else None for row, x in enumerate(table["label"].to_pylist())
            ]
            table = table.drop_columns("label")
            self.work.mkdir(parents=True, exist_ok=True)
            pq.write_table(table.append_column("label", pa.array(labels)) if kept else table, path)
        return path

    def _evaluate(self, way: str, model: Any, train: Path, *keys: str) -> tuple[Record, Record]:
        images = "--train", train, "--test", self._test, "--image-size", SIZE
        output, cost = mte("eval", way, model, *keys, *images, "--json")
        return json.loads(output), cost

    def _fit(self, name: str, *keys: str, share: float = SHARE) -> Record:
        out, keys = self.work / name, (f"views.size={SIZE}", *self._keys, *keys)
        output, cost = fit_anew(out, self._few(share), *keys, "--test", self._test, "--json")
        result = json.loads(output)
        scores = {key: result[key] for key in ("top1", "balanced")}
        return scores | {"probe": result["baseline"]["top1"]} | cost

    def _predict(self, images: Path) -> list[Record]:
        (out := self.work / "predictions.csv").unlink(missing_ok=True)
        mte("predict", self.work / "fit", images, "--out", out)
        return read_csv(out)


METHODS = [name for name, value in vars(Cell).items() if callable(value) and name[0] != "_"]
COLUMNS = ["top1", "balanced", "probe", "random", "ece", "unfamiliar_test", "unfamiliar_photos"]
COLUMNS += ["minutes", "gb"]


def records(path: Path, **wanted: Any) -> list[Record]:
    found = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return [each for each in found if wanted.items() <= each.items()]


def measure(arguments: argparse.Namespace, folder: Path, draw: int, method: str) -> Record:
    key = {"images": folder.name, "draw": draw, "method": method, "precision": arguments.precision}
    if not records(arguments.scores, **key):
        work = arguments.work / f"{folder.name}_{draw}_{arguments.precision}"
        known = lambda other: measure(arguments, folder, draw, other)  # noqa: E731
        cell = Cell(folder, draw, work, arguments.photos, arguments.precision, known)
        figures = {name: round(value, 3) for name, value in getattr(cell, method)().items()}
        with arguments.scores.open("a") as file:
            print(json.dumps(key | figures), file=file)
    return records(arguments.scores, **key)[0]


def table(path: Path, precision: str) -> Iterator[str]:
    """Means over the draws."""
    yield f"| images | method | draws | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 3)}|"
    for images, method in product(sorted({each["images"] for each in records(path)}), METHODS):
        if own := records(path, images=images, method=method, precision=precision):
            values = ([each[name] for each in own if name in each] for name in COLUMNS)
            cells = (f"{mean(each):.3g}" if each else "" for each in values)
            yield f"| {images} | {method} | {len(own)} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folders", type=Path, nargs="*", metavar="FOLDER", help="with none, only the table")
    add("--photos", type=Path, required=True)
    add("--work", type=Path, required=True, metavar="DIR")
    add("--scores", type=Path, default=Path(__file__).parent / "results/fitting/scores.jsonl")
    add("--only", nargs="+", choices=METHODS, default=METHODS)
    add("--draws", type=int, nargs="+", default=[0, 1, 2])
    add("--precision", choices=["fp32", "bf16"], default="fp32")
    arguments = parser.parse_args()
    arguments.scores.parent.mkdir(parents=True, exist_ok=True)
    for draw, folder, method in product(arguments.draws, arguments.folders, arguments.only):
        measure(arguments, folder, draw, method)
    print(*table(arguments.scores, arguments.precision), sep="\n")


if __name__ == "__main__":
    main()
