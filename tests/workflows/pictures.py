"""Small labelled folders, and the keys that make a run on them take a moment."""

import numpy as np
from PIL import Image

HOSTILE_CLASSES = ("<script>alert(1)", "a|b & $x^$", "{{ 6*7 }} 猫")
QUICK = {"train.steps": 3, "train.device": "cpu", "data.workers": 0, "views.size": 16}


def write_classes(root, classes, count, seed, stem="image"):
    """Noise, slightly brighter in a channel of each class's own, so that scores are middling."""
    random = np.random.default_rng(seed)
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for index in range(count):
            pixels = random.integers(0, 120, (16, 16, 3)) + random.integers(0, 80, 3)
            pixels[..., label % 3] += 40
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{stem}{index}.png")
    return str(root)
