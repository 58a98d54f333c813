"""`mte predict`: a saved classifier applied to new images."""

import logging
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mte.core.collectives import process_index
from mte.core.errors import UserError
from mte.core.messages import called_by_user
from mte.core.overrides import Overrides, configure
from mte.data.sources import open_source
from mte.engine.parallel.launch import on_main, start_processes
from mte.evaluation.features import ReadingConfig, extract_features
from mte.evaluation.heads import Classifier
from mte.evaluation.task import named_exclusions
from mte.models.fitting import preprocessing_for
from mte.workflows.evaluate.classifier import SavedClassifier, read_classifier
from mte.workflows.evaluate.results import new_file, report_exclusions, write_csv

logger = logging.getLogger(__name__)


@called_by_user()
def predict(
    classifier: str | os.PathLike[str],
    source: Any,
    overrides: Overrides = (),
    *,
    out: str | os.PathLike[str] | None = None,
    probabilities: bool = False,
) -> dict[str, Any]:
    """The columns `path`, `prediction`, `probability` and `unfamiliar`, and `excluded`.

    `classifier` is the `out` folder of `fit`, a linear probe or fine-tuning; `out` is a new `.csv`.
    `probabilities` adds a column `probability_NAME` for each class.
    """
    config = configure(ReadingConfig, overrides)
    processes = start_processes(config.device)
    path = None if out is None else on_main(lambda: new_file(out, (".csv",)))
    saved = read_classifier(Path(classifier).expanduser())
    images = open_source(source, config.read_once())
    own = saved.encoder.preprocessing
    if config.data.channels not in (None, own.channels):
        raise UserError(f"This classifier reads {own.channels} channels. Drop data.channels.")
    preprocessing = preprocessing_for(own, images, config.data)
    encoder = saved.encoder.replace(preprocessing=preprocessing).to(processes.device)
    network = Classifier(encoder.backbone, saved.head).to(encoder.device).eval()
    reference = saved.reference and saved.reference.to(encoder.device)

    def answer(batch: Tensor) -> Tensor:
        features = network.features(batch).float()
        with torch.autocast(batch.device.type, enabled=False):  # bf16 is too coarse for this
            logits = network.logits(features)
            odd = reference(features) > 1 if reference else logits[:, 0] * 0
        shares = logits.softmax(1)
        best = torch.stack([logits.argmax(1), shares.amax(1), odd], 1)
        return torch.cat([best, shares], 1) if probabilities else best

    answers = extract_features(encoder, images, config, answer)
    labels, best, odd, *shares = answers.values.double().round(decimals=6).T.tolist()
    columns: dict[str, list[Any]] = {
        "path": [images.name(place) for place in answers.indices.tolist()],
        "prediction": [saved.classes[int(label)] for label in labels],
        "probability": best,
        "unfamiliar": [bool(each) if reference else None for each in odd],
        **{f"probability_{name}": each for name, each in zip(saved.classes, shares, strict=False)},
    }
    if process_index() == 0:
        _explain(saved, int(sum(odd)), len(odd))
    excluded = named_exclusions(images, answers)
    report_exclusions(excluded, "the predictions")
    if path is not None:
        on_main(lambda: write_csv(path, columns))
        logger.info("Wrote %d predictions to %s", len(labels), path)
    return columns | {"excluded": excluded}


def _explain(saved: SavedClassifier, unfamiliar: int, count: int) -> None:
    if not saved.calibrated:
        logger.info("The probabilities are not calibrated, as no training labels were held out.")
    if saved.reference is None:
        logger.info("`unfamiliar` is left empty: this classifier keeps no record to tell it by.")
    elif unfamiliar:
        logger.info(
            f"{unfamiliar:,} of {count:,} images are unlike the training images, and are marked "
            "`unfamiliar`. Do not trust their predictions, however high the probability."
        )
