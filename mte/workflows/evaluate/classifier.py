"""Stores a classifier in a folder: its description, its head, and `backbone/`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from mte import migrations
from mte.core.config import Config, parse_config
from mte.core.errors import UserError
from mte.core.files import as_json, read_json, staged, write_text
from mte.core.preprocessing import Preprocessing
from mte.evaluation.calibration import HeldOut, calibrated
from mte.evaluation.familiarity import Reference
from mte.evaluation.heads import Head
from mte.models.encoder import Encoder, read_encoder
from mte.models.files import read_weights_file, write_tensors
from mte.models.fitting import PIXELS, pixel_encoder

FORMAT_VERSION = 2
DESCRIPTION, HEAD, BACKBONE = "classifier.json", "classifier.safetensors", "backbone"
FILES: tuple[str, ...] = DESCRIPTION, HEAD, BACKBONE
_HEAD, _REFERENCE = {"weight", "bias"}, {"centre", "mixing"}


class _Description(Config):
    format_version: int
    classes: tuple[str, ...]
    features: str
    pixels: bool  # there is no backbone
    preprocessing: Preprocessing
    digest: str  # of the backbone that the head was trained on
    calibrated: bool = False


@dataclass(frozen=True)
class SavedClassifier:
    encoder: Encoder
    head: Head
    classes: tuple[str, ...]
    reference: Reference | None = None
    calibrated: bool = False

    @classmethod
    def of(
        cls,
        encoder: Encoder,
        head: Head,
        classes: Sequence[str],
        reference: Reference | None,
        held_out: HeldOut | None,
    ) -> Self:
        head = calibrated(head, held_out) if held_out else head
        # Classes that only --test has come last, and a head need not have rows for them.
        return cls(encoder, head, tuple(classes[: len(head.bias)]), reference, bool(held_out))

    def save(self, folder: Path) -> None:
        """The description comes last, so a folder that has one is whole."""
        if self.encoder.name != PIXELS:
            self.encoder.save(folder / BACKBONE)
        tensors = {"weight": self.head.weight, "bias": self.head.bias}
        with staged(folder / HEAD) as path:
            write_tensors(path, tensors | (self.reference.state_dict() if self.reference else {}))
        description = _Description(
            format_version=FORMAT_VERSION,
            classes=self.classes,
            features=self.head.features,
            pixels=self.encoder.name == PIXELS,
            preprocessing=self.encoder.preprocessing,
            digest=self.encoder.digest(),
            calibrated=self.calibrated,
        )
        write_text(folder / DESCRIPTION, as_json(description.model_dump(mode="json")))


def read_classifier(folder: Path) -> SavedClassifier:
    description = _read_description(folder / DESCRIPTION)
    preprocessing = description.preprocessing
    if description.pixels:
        encoder = pixel_encoder(preprocessing)
    else:
        encoder = read_encoder(folder / BACKBONE).replace(preprocessing=preprocessing)
    tensors = read_weights_file(folder / HEAD)
    head_fits = set(tensors) in (_HEAD, _HEAD | _REFERENCE) and len(tensors["bias"]) == len(
        description.classes
    )
    if (
        not head_fits
        or encoder.digest() != migrations.classifier(vars(description), encoder)["digest"]
    ):
        raise UserError(
            f"In {folder}, {DESCRIPTION}, {HEAD} and {BACKBONE}/ do not belong together. "
            "Copy the whole folder again."
        )
    head = Head(description.features, tensors["weight"], tensors["bias"])
    reference = Reference(tensors["centre"], tensors["mixing"]) if "mixing" in tensors else None
    return SavedClassifier(encoder, head, description.classes, reference, description.calibrated)


def _read_description(path: Path) -> _Description:
    if not path.is_file():
        raise UserError(
            f"There is no classifier in {path.parent}. Give the --out folder of `mte fit` with "
            "labels, `mte eval linear` or `mte eval finetune`."
        )
    values = read_json(path, FORMAT_VERSION)
    try:
        return parse_config(_Description, values)
    except UserError as error:
        raise UserError(f"{path} is not as it was saved. Restore it.\n{error}") from None
