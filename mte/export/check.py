"""Runs an export through the very code that the user is given, and compares the features."""

from typing import Any

import torch

from mte.core.errors import UserError
from mte.export.formats import Usage
from mte.models.encoder import Encoder

TOLERANCE = 1e-3  # of the largest feature; rounding alone stays far below it
_BATCHES = (1, 3)  # neither is the size that a graph was traced with


@torch.no_grad()
def largest_difference(encoder: Encoder, usage: Usage, format: str) -> float:
    """Relative to the largest feature. Raises if the export does not load or does not agree."""
    shape = (sum(_BATCHES), encoder.preprocessing.channels, *encoder.preprocessing.image_size)
    images = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    expected = encoder.backbone(images)
    names: dict[str, Any] = {}
    try:
        exec(f"{usage.imports}\n{usage.load}", names)
        parts = []
        for batch in images.split(list(_BATCHES)):
            names["images"] = batch.numpy()
            exec(usage.run, names)
            parts.append(torch.as_tensor(names["features"]))
        features = torch.cat(parts).view(expected.shape)
    except Exception as error:  # whatever the other library raises
        reason = str(error).strip().partition("\n")[0]
        raise _failure(format, f"did not run ({type(error).__name__}: {reason})") from None
    difference = float((features - expected).abs().max() / expected.abs().max().clamp(min=1e-6))
    if not difference <= TOLERANCE:
        raise _failure(format, f"gave other features (off by {difference:.2g} of the largest)")
    return difference


def _failure(format: str, outcome: str) -> UserError:
    return UserError(
        f"The {format} export {outcome} when it was loaded again, so nothing was written. "
        "Try another --format."
    )
