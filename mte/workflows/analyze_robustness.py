"""A backbone's k-NN accuracy under shifts and at other resolutions."""

from contextlib import suppress

import torch

from mte.core.errors import UserError
from mte.evaluation.analyses import robustness
from mte.evaluation.analyses.sample import Sample
from mte.evaluation.features import Features, extract_features
from mte.evaluation.task import Subject
from mte.workflows.encoder import Encoder, resize_encoder


def score_shifts(
    encoder: Encoder,
    shifts: tuple[int, ...],
    bank: Features,
    sample: Sample,
    device: torch.device,
    workers: int | None,
) -> dict[str, float]:
    """By the shift in pixels. `encoder` is on `device`."""
    subject = Subject(encoder.backbone, encoder.preprocessing, device)
    return {
        str(pixels): sample.accuracy(
            bank, robustness.shifted_features(subject, sample.queries, pixels, workers), device
        )
        for pixels in shifts
    }


def score_sizes(
    encoder: Encoder,
    sides: tuple[int, ...],
    bank: Features,
    sample: Sample,
    device: torch.device,
    workers: int | None,
) -> dict[str, dict[str, float]]:
    """By the height in pixels, and then by the variance correction."""
    scores: dict[str, dict[str, float]] = {str(side): {} for side in sides}
    if not sides:
        return scores
    framing = robustness.same_framing(encoder.preprocessing, sample.queries)
    framed, trained = Encoder(encoder.backbone, encoder.spec, framing), framing.image_size
    for side in sides:
        size = robustness.scaled_size(trained, side)
        for variance in robustness.corrections(encoder.backbone, trained, size):
            resized = resize_encoder(framed, size, variance).to(device)
            queries = extract_features(
                resized, sample.queries, resized.preprocessing, device=device, workers=workers
            )
            scores[str(side)][variance] = sample.accuracy(bank, queries, device)
    return scores


def usual_shifts(encoder: Encoder) -> tuple[int, ...]:
    """A thirty-second, a sixteenth and an eighth of the image."""
    side = min(encoder.preprocessing.image_size)
    return tuple(sorted({round(side / parts) for parts in (32, 16, 8)} - {0}))


def usual_sizes(encoder: Encoder) -> tuple[int, ...]:
    """The heights that the backbone takes nearest to ¾, 1½ and 2 times its own."""
    trained = encoder.preprocessing.image_size
    valid = []
    for side in range(trained[0] // 2 + 1, 2 * trained[0] + 1):
        with suppress(UserError):
            encoder.backbone.grid(robustness.scaled_size(trained, side))
            valid.append(side)
    nearest = {min(valid, key=lambda s: abs(s - factor * trained[0])) for factor in (0.75, 1.5, 2)}
    return tuple(sorted(nearest - {trained[0]}))
