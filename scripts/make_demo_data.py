"""Packs the first 10,000 training and 2,000 test images of Fashion-MNIST for the demo.

python scripts/make_demo_data.py /usr/share/datasets/fashion-mnist

That folder comes from Debian's package `dataset-fashion-mnist`.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np

CLASSES = [
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
]
SPLITS = {"train": ("train", 10_000), "test": ("t10k", 2_000)}
PACKAGED = Path(__file__).parents[1] / "mte" / "data" / "demo" / "fashion-mnist.npz"


def read_idx(path: Path) -> np.ndarray:
    content = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the four original idx files")
    parser.add_argument("--out", type=Path, default=PACKAGED)
    arguments = parser.parse_args()
    arrays = {"classes": np.array(CLASSES)}
    for split, (prefix, count) in SPLITS.items():
        for kind, suffix in (("images", "idx3"), ("labels", "idx1")):
            path = arguments.folder / f"{prefix}-{kind}-{suffix}-ubyte.gz"
            arrays[f"{split}_{kind}"] = read_idx(path)[:count]
    np.savez_compressed(arguments.out, **arrays)
    print(f"{arguments.out}: {arguments.out.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
