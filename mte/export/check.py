"""Runs an export through the very code that the user is given, and compares the outputs."""

import io
import tempfile
from collections.abc import Callable
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from mte.core.errors import UserError
from mte.core.preprocessing import Preprocessing
from mte.export.formats import ExportedHead, Usage, network_of, output_name
from mte.export.snippets import reads_pictures, snippet
from mte.models.encoder import Encoder

TOLERANCE = 1e-3  # of the largest output; rounding alone stays far below it
_DISTANCE_TOLERANCE = 1e-2  # it magnifies the directions in which features hardly vary
_BATCHES = (1, 3)  # neither is the size that a graph was traced with
_PIXEL_TOLERANCE = 2.5 / 255  # Pillow and torch round each of a resize's two passes differently


@torch.no_grad()
def largest_difference(
    encoder: Encoder, head: ExportedHead | None, usage: Usage, format: str
) -> float:
    """Relative to the largest output. Raises if the export does not load or does not agree."""
    preprocessing, output = encoder.preprocessing, output_name(head)
    shape = (sum(_BATCHES), preprocessing.channels, *preprocessing.image_size)
    images = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    expected = network_of(encoder, head)(images)
    code = snippet(usage, preprocessing, True) if head else f"{usage.imports}\n{usage.load}"
    names: dict[str, Any] = {}
    try:
        exec(code, names)
        parts, flags = [], []
        for batch in images.split(list(_BATCHES)):
            names["images"] = batch.numpy()
            exec(usage.run, names)
            parts.append(torch.as_tensor(names[output]))
            flags += list(names.get("unfamiliar", ()))
        outputs = torch.cat(parts).view(expected.shape)
        mistake = head and _mistake_from_file_to_name(encoder, head, names)
        if head and usage.distances:
            mistake = mistake or _mistake_in_flags(head, images, usage.distances, flags)
    except Exception as error:  # whatever the other library raises
        reason = str(error).strip().partition("\n")[0]
        raise _failure(format, f"did not run ({type(error).__name__}: {reason})") from None
    difference = float((outputs - expected).abs().max() / expected.abs().max().clamp(min=1e-6))
    if not difference <= TOLERANCE:
        raise _failure(format, f"gave other {output} (off by {difference:.2g} of the largest)")
    if mistake:
        raise _failure(format, mistake)
    return difference


def _mistake_in_flags(
    head: ExportedHead, images: Tensor, distances_of: Callable[[Any], Any], flags: list[bool]
) -> str | None:
    """Noise is nearly always unfamiliar, so the distances behind the flags must agree too."""
    theirs, ours = torch.from_numpy(distances_of(images.numpy())), head.flagging.distances(images)
    follows = (theirs > 1).tolist() == flags
    agrees = follows and torch.allclose(theirs, ours, rtol=_DISTANCE_TOLERANCE)
    return None if agrees else "told unfamiliar images differently from `mte predict`"


def _mistake_from_file_to_name(
    encoder: Encoder, head: ExportedHead, names: dict[str, Any]
) -> str | None:
    """Compares the snippet's steps around the model with those of `mte predict`."""
    classes = names["classes"]
    if tuple(classes[index] for index in range(len(classes))) != head.classes:
        return "gave other class names"
    with tempfile.TemporaryDirectory() as folder:
        path = _write_sample(Path(folder), encoder.preprocessing)
        theirs = torch.from_numpy(names["prepare"](names["read"](path))[0])
        gaps = (theirs - encoder.preprocess(path)).abs().amax((1, 2))  # (channels,)
        with redirect_stderr(io.StringIO()):  # it would call this noise unfamiliar
            names["classify"](path)
    close = (gaps * torch.tensor(encoder.preprocessing.std) <= _PIXEL_TOLERANCE).all()
    return None if close else "prepared an image file differently from `mte predict`"


def _write_sample(folder: Path, preprocessing: Preprocessing) -> Path:
    """Noise over the whole intensity range, in a size that must be resized and cropped."""
    height, width = preprocessing.image_size
    shape = (height * 3 // 2 + 1, width * 2 + 1, preprocessing.channels)
    shares = np.random.default_rng(0).random(shape)
    if reads_pictures(preprocessing):
        path = folder / "sample.png"
        Image.fromarray((shares * 255).astype(np.uint8).squeeze()).save(path)
    else:
        path = folder / "sample.npy"
        low, high = np.array(preprocessing.low or 0), np.array(preprocessing.high or 1)
        np.save(path, (low + shares * (high - low)).astype(np.float32))
    return path


def _failure(format: str, outcome: str) -> UserError:
    return UserError(
        f"The {format} export {outcome} when it was loaded again, so nothing was written. "
        "Try another --format."
    )
