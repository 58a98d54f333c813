"""Which labels are held out for the score, and which images a run draws from."""

import logging
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from mte.data.sources import Source
from mte.data.sources.labelling import ABSENT, Indices, Labelling
from mte.engine.config import TrainConfig
from mte.evaluation.duplicates import Contents
from mte.evaluation.splits import NothingToScore, Split
from mte.evaluation.subsets import hold_out
from mte.models.encoder import Encoder
from mte.models.seen import Seen

logger = logging.getLogger(__name__)

Mask = NDArray[np.bool_]
_HELD_SHARE, _MOST_HELD = 1 / 3, 1000
LABEL_EPOCHS = 16  # as many as fine-tuning takes
_LABELLED_SHARES = 1 / 4, 3 / 4  # of a batch


def labels_in(images: Source) -> Indices:
    """Each image's class, or ABSENT."""
    found = images.partial_labelling
    return found.labels if isinstance(found, Labelling) else np.full(len(images), ABSENT)


def start_and_held_out(
    labelled: Contents, earlier: Encoder, public: Encoder, seed: int
) -> tuple[Encoder, Mask]:
    """An earlier round's model is built on, unless it has learnt too many of these labels."""
    held = _held_out(labelled, public.seen, seed)
    if earlier is public:
        return public, held
    with suppress(NothingToScore):
        if 2 * (fresh := _held_out(labelled, earlier.seen, seed)).sum() >= held.sum():
            return earlier, fresh
    logger.info(f"{earlier.name} leaves too few labels to score on, so this round starts afresh.")
    return public, held


def _held_out(labelled: Contents, seen: Seen, seed: int) -> Mask:
    """Whole units that a model which has `seen` this can be scored on. Every class stays taught."""
    labels = labels_in(labelled.source)
    split, held = Split(labelled, labelled, labels, seed=seed), np.zeros(len(labels), bool)
    fresh, units = split.tested(np.arange(len(labels)), seen).rows, split.units
    share = min(_HELD_SHARE * len(labels), _MOST_HELD) / len(fresh)
    if share < 2 / 3:
        fresh = fresh[hold_out(labels[fresh], share, seed, units[fresh])[1]]
    held[np.isin(units, units[fresh])] = True
    for label in np.unique(labels[held]):
        if held[labels == label].all():
            held[units == units[labels == label][0]] = False
    if not held.any():
        raise NothingToScore("Every labelled image is needed to teach its class. Label more.")
    return held


def apart_from(images: Source, held: Indices) -> Indices:
    """The images that are not `held`, nor listed again without a label, nor of the same groups."""
    away = np.isin(np.arange(len(images)), held)
    away |= np.isin(images.first_listings, images.first_listings[held]) & (
        labels_in(images) == ABSENT
    )
    if (groups := images.groups) is not None:
        away |= np.isin(groups, groups[held])
    return np.flatnonzero(~away)


def labelled_share(labels: int, draws: int) -> float:
    """Of the `draws` images that all the runs read, unless the labelled ones are more common."""
    return float(np.clip(LABEL_EPOCHS * labels / draws, *_LABELLED_SHARES))


def drawn_from(images: Source, places: Indices, share: float, train: TrainConfig) -> Source:
    """A run's images: `places`, with the labelled ones repeated up to their `share`."""
    has_label = labels_in(images)[places] != ABSENT
    labelled, others = places[has_label], places[~has_label]
    most = (train.steps or 0) * train.batch_size  # the run could not read more
    others = np.sort(np.random.default_rng(0).permutation(others)[:most])
    repeats = round(len(others) * share / (1 - share) / max(1, len(labelled)))
    pool = np.concatenate([np.tile(labelled, max(1, repeats)), others])
    return images.subset(np.tile(pool, -(-train.batch_size // len(pool))))
