"""Which flips and turns `mte fit` allows itself."""

import numpy as np
import pytest
from PIL import Image

from mte.data.sources import open_source
from mte.evaluation.features import ReadingConfig
from mte.workflows.fit.symmetry import KEYS, harmless_turns

RAMP = np.linspace(0, 120, 16)


@pytest.mark.parametrize(
    ("light", "allowed"),
    [
        (lambda label: 0, {"flip", "vertical_flip", "quarter_turn"}),
        (lambda label: RAMP[:, None], {"flip"}),
        # The set as a whole has no left or right, and each class has.
        (lambda label: RAMP[:: 1 - 2 * label], {"vertical_flip"}),
    ],
    ids=["noise", "lit from below", "lit from the label's side"],
)
def test_a_mirror_is_used_only_if_it_cannot_be_told(light, allowed, make_encoder, tmp_path):
    random, labels = np.random.default_rng(0), np.arange(60) % 2
    for index, label in enumerate(labels):
        pixels = random.integers(0, 120, (16, 16)) + light(label)
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{index:02}.png")
    config = ReadingConfig.with_workers(0)
    chosen = harmless_turns(make_encoder(), open_source(tmp_path), labels, list(KEYS), config)
    assert {key.removeprefix("views.") for key, share in chosen.items() if share} == allowed
