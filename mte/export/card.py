"""The snippet that loads an export, and the model card that travels with it."""

from mte.core.preprocessing import Preprocessing
from mte.export.formats import Usage
from mte.models.encoder import Encoder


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


def model_card(encoder: Encoder, format: str, code: str) -> str:
    config, preprocessing = encoder.spec.backbone, encoder.preprocessing
    height, width = preprocessing.image_size
    pooling = "the class token" if encoder.backbone.pool == "cls" else "the mean of the patches"
    return f"""---
library_name: {format}
pipeline_tag: image-feature-extraction
---

# Image backbone

Exported with MTE. It has no head, and nothing auxiliary is left in it. The licences of its
training data and of any weights that it started from still apply.

| | |
|---|---|
| Architecture | {config.name} |
| Position | {", ".join(config.position)} |
| Parameters | {sum(parameter.numel() for parameter in encoder.backbone.parameters()):,} |
| Input | float32, (batch, {preprocessing.channels}, {height}, {width}) |
| Output | (batch, {encoder.backbone.dim}): {pooling} |

## Preprocessing

{_steps(preprocessing)}

## Use

```python
{code}
```
"""


def _steps(preprocessing: Preprocessing) -> str:
    size = "×".join(map(str, preprocessing.image_size))
    missing = "NaN" if preprocessing.nodata is None else f"NaN or {preprocessing.nodata:g}"
    span = "the full range of the file's integer type"
    if preprocessing.low and preprocessing.high:
        span = f"the range from {_listed(preprocessing.low)} to {_listed(preprocessing.high)}"
    return (
        f"1. Scale {span} to 0–1, and clip. Set missing values ({missing}) to the mean.\n"
        f"2. Unless the image is {size} already, resize it ({preprocessing.interpolation}, "
        "antialiased, keeping its proportions) until it covers that size divided by "
        f"{preprocessing.crop_fraction:g}, and crop {size} from the centre.\n"
        f"3. Subtract the mean {_listed(preprocessing.mean)}, "
        f"and divide by {_listed(preprocessing.std)}."
    )


def _per_channel(name: str, values: tuple[float, ...]) -> str:
    return f"{name} = np.float32({_listed(values)}).reshape(-1, 1, 1)"


def _listed(values: tuple[float, ...]) -> str:
    return "[" + ", ".join(f"{value:.9g}" for value in values) + "]"  # all that float32 holds
