"""Runs two real steps of every `imagenet/…` recipe. They are too large for the test suite.

python scripts/check_imagenet_recipes.py FOLDER_OF_PHOTOGRAPHS
"""

import json
import sys
import tempfile
from pathlib import Path

import mte
from mte.recipe.catalogue import shipped_recipes

if __name__ == "__main__":
    settings = {"data.train": sys.argv[1], "data.workers": 0}
    settings |= {"train.steps": 2, "train.batch_size": 2, "train.log_every": 1}
    for recipe in (name for name in shipped_recipes() if name.startswith("imagenet/")):
        with tempfile.TemporaryDirectory() as run:
            summary = mte.pretrain(recipe, settings, out=run)
            lines = Path(run, "metrics.jsonl").read_text().splitlines()
        if summary["skipped_steps"]:
            sys.exit(f"{recipe} skipped a step for a loss or gradient that was not finite.")
        print(recipe, *(f"loss {json.loads(line)['loss']:.3f}" for line in lines), flush=True)
