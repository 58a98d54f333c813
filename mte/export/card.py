"""The model card that travels with an export."""

from mte.core.preprocessing import Preprocessing
from mte.export.formats import ExportedHead
from mte.export.snippets import listed
from mte.models.encoder import Encoder

_FLAGGING = """\
A second output, `unfamiliar`, is true for an image unlike those of training. For that it holds the
mean and covariance of their features."""


def model_card(encoder: Encoder, head: ExportedHead | None, format: str, code: str) -> str:
    config, preprocessing = encoder.spec.backbone, encoder.preprocessing
    height, width = preprocessing.image_size
    pooling = "the class token" if encoder.backbone.pool == "cls" else "the mean of the patches"
    title, task = "Image backbone", "image-feature-extraction"
    content = "It has no head, and nothing auxiliary is left in it."
    output = f"(batch, {encoder.backbone.dim}): {pooling}"
    parameters = sum(parameter.numel() for parameter in encoder.backbone.parameters())
    if head:
        title, task = "Image classifier", "image-classification"
        content = "It is a backbone with a linear head, and holds its class names."
        output = f"(batch, {len(head.classes)}): one logit for each class"
        if head.flagging:
            content += f"\n{_FLAGGING}"
        parameters += head.weight.numel() + head.bias.numel()
    return f"""---
library_name: {format}
pipeline_tag: {task}
---

# {title}

Exported with MTE. {content} The licences of its
training data and of any weights that it started from still apply.

| | |
|---|---|
| Architecture | {config.name} |
| Position | {", ".join(config.position)} |
| Parameters | {parameters:,} |
| Input | float32, (batch, {preprocessing.channels}, {height}, {width}) |
| Output | {output} |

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
        span = f"the range from {listed(preprocessing.low)} to {listed(preprocessing.high)}"
    frame, how = "×".join(map(str, preprocessing.frame)), preprocessing.interpolation
    framing = {
        "whole": f"stretch all of it to {size}",
        "centre": f"resize it in proportion until it covers {frame}, and crop the centre",
        "squash": f"stretch it to {frame}, and crop the centre",
        "border": f"resize it in proportion to fit {frame}, and crop it or pad it with the mean",
    }[preprocessing.framing]
    return (
        f"1. Scale {span} to 0–1, and clip. Set missing values ({missing}) to the mean.\n"
        f"2. Unless the image is {size} already, {framing} ({how}, antialiased).\n"
        f"3. Subtract the mean {listed(preprocessing.mean)}, "
        f"and divide by {listed(preprocessing.std)}."
    )
