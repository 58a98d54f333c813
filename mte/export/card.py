"""The snippet that loads an export, and the model card that travels with it."""

from mte.core.preprocessing import Preprocessing
from mte.export.subject import Subject, Usage


def snippet(usage: Usage, preprocessing: Preprocessing) -> str:
    shape = (1, preprocessing.channels, *preprocessing.image_size)
    values = "stored values" if preprocessing.low else "0 to 1"
    lines = [
        f"import numpy as np\n{usage.imports}\n\n{usage.load}\n",
        f"pixels = np.zeros({shape}, np.float32)  # your images, resized and cropped: {values}",
    ]
    if preprocessing.low and preprocessing.high:
        lines += [_per_channel("low", preprocessing.low), _per_channel("high", preprocessing.high)]
        lines.append("pixels = np.clip((pixels - low) / (high - low), 0, 1)")
    lines += [_per_channel("mean", preprocessing.mean), _per_channel("std", preprocessing.std)]
    return "\n".join([*lines, "images = (pixels - mean) / std", usage.run, "print(features.shape)"])


def model_card(subject: Subject, format: str, code: str) -> str:
    config, preprocessing = subject.config, subject.preprocessing
    height, width = preprocessing.image_size
    rows = {
        "Architecture": config.name,
        "Position": ", ".join(config.position),
        "Parameters": f"{sum(p.numel() for p in subject.backbone.parameters()):,}",
        "Input": f"float32, (batch, {preprocessing.channels}, {height}, {width})",
        "Output": f"(batch, {subject.backbone.dim}): "
        + ("the class token" if subject.backbone.pool == "cls" else "the mean of the patches"),
    }
    scaling = "Scale each file's full integer range to 0–1; float images are taken as 0–1."
    if preprocessing.low:
        scaling = f"Scale {preprocessing.low}–{preprocessing.high} to 0–1, and clip."
    missing = "NaN" if preprocessing.nodata is None else f"NaN or {preprocessing.nodata:g}"
    table = "\n".join(f"| {name} | {value} |" for name, value in rows.items())
    return f"""---
library_name: {format}
pipeline_tag: image-feature-extraction
---

# Image backbone

Exported with MTE. It has no head, and nothing auxiliary is left in it. The licences of its
training data and of any weights that it started from still apply.

| | |
|---|---|
{table}

## Preprocessing

1. Unless the image is {height}×{width} already, resize it ({preprocessing.interpolation}, \
antialiased, keeping its proportions) until it covers that size divided by \
{preprocessing.crop_fraction:g}, and crop {height}×{width} from the centre.
2. {scaling}
3. Subtract the mean {preprocessing.mean} and divide by {preprocessing.std}.
4. Set values that were missing ({missing}) to 0.

## Use

```python
{code}
```
"""


def _per_channel(name: str, values: tuple[float, ...]) -> str:
    return f"{name} = np.float32({[float(f'{value:.9g}') for value in values]}).reshape(-1, 1, 1)"
