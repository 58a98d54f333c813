"""k-NN, the linear probe and default fine-tuning, each with 200 labels at 84 pixels.

python benchmarks/few_labels.py FOLDER...    each holds train.parquet and test.parquet
"""

import logging
import sys
from pathlib import Path

import mte
from mte.data.sources import open_source

MODELS = ("timm:resnet18.a1_in1k", "hf:facebook/dinov2-small")
LABELS, IMAGE_SIZE = 200, 84


def main(folders: list[Path]) -> None:
    logging.basicConfig(level=logging.WARNING)
    print("| Model | Images | k-NN | Linear probe | Fine-tuning |\n|---|---|---|---|---|")
    for model in MODELS:
        for folder in folders:
            images = {split: folder / f"{split}.parquet" for split in ("train", "test")}
            keys = {"label_fraction": LABELS / len(open_source(images["train"]))}
            scores = [
                mte.evaluate(protocol, model, keys, image_size=IMAGE_SIZE, **images)["top1"]
                for protocol in ("knn", "linear", "finetune")
            ]
            cells = " | ".join(f"{score:.1f}" for score in scores)
            print(f"| `{model}` | {folder.name} | {cells} |", flush=True)


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
