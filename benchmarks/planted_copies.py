"""Plants re-encoded, slightly resized copies in a set of images, and counts what `explore` finds.

    python benchmarks/planted_copies.py SOURCE [SOURCE ...]

A false group is one that joins different originals. It may hold real copies that the set had.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

from mte.data.sources import open_source
from mte.workflows.explore import explore

FILTERS = (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)


def plant(spec, folder, count, seed):
    """Writes every image as N.png, and copies of `count` of them as N.jpg or N.webp."""
    source, random = open_source(spec), np.random.default_rng(seed)
    copied = set(random.permutation(len(source))[:count].tolist())
    for index in range(len(source)):
        picture = Image.fromarray(source.read(index).squeeze())
        picture.save(folder / f"{index}.png", compress_level=1)
        if index in copied:
            scale, quality = random.uniform(0.8, 1.2), int(random.integers(60, 96))
            size = round(picture.width * scale), round(picture.height * scale)
            copy = picture.resize(size, FILTERS[random.integers(len(FILTERS))])
            copy.save(folder / f"{index}.{random.choice(['jpg', 'webp'])}", quality=quality)
    return len(source), len(copied)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sources", nargs="+", metavar="SOURCE")
    parser.add_argument("--copies", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("| Source | Images | Copies | Found | False groups |\n|---|--:|--:|--:|--:|")
    for spec in options.sources:
        with tempfile.TemporaryDirectory() as folder:
            images, copies = plant(spec, Path(folder), options.copies, options.seed)
            # The groups do not depend on the model, so the cheapest serves.
            table = explore("pixels", folder, ["data.mean=0.5", "data.std=0.5"], image_size=8)[
                "duplicates"
            ]
        groups = defaultdict(list)
        for path, group in zip(table["path"], table["group"], strict=True):
            groups[group].append(Path(path).stem)
        found = sum(len(originals) - len(set(originals)) for originals in groups.values())
        false = sum(len(set(originals)) > 1 for originals in groups.values())
        print(f"| {spec} | {images:,} | {copies} | {found / copies:.1%} | {false} |", flush=True)


if __name__ == "__main__":
    main()
