"""Settles the channels, the intensity range and the normalisation: given, inherited or measured."""

import logging
from typing import Any

import numpy as np

from mte.core.backbone import Size
from mte.core.errors import UserError
from mte.core.preprocessing import Preprocessing
from mte.data.config import DataConfig
from mte.data.pixels import assumed_range, missing
from mte.data.sources import Source
from mte.data.survey import Survey
from mte.data.unreadable import UnreadableImages

log = logging.getLogger(__name__)
Values = tuple[float, ...]


def fit_preprocessing(
    source: Source, config: DataConfig, image_size: Size, inherited: Preprocessing | None = None
) -> Preprocessing:
    """`inherited` is that of starting weights, and is kept as far as it suits the data."""
    survey = Survey.of(source, config.channels)
    unreadable = UnreadableImages(source, config.max_unreadable)
    channels = config.channels or _channels(survey, inherited)
    if config.channels is None and survey.channel_counts.keys() - {1, 3}:
        survey = Survey.of(source, channels)  # whether a last band is alpha depends on the count
    survey = survey.with_channels(channels)
    unreadable.record(survey.unreadable, len(survey.samples))
    if not survey.samples:
        raise unreadable.error()

    fits = inherited is not None and inherited.channels == channels
    nodata = inherited.nodata if inherited and config.nodata is None else config.nodata
    low, high = _range(source, survey, config, nodata, inherited if fits else None)
    base = inherited.model_dump() if inherited else {}
    unnormalised = {"mean": (0,) * channels, "std": (1,) * channels}
    scaling: dict[str, Any] = {"image_size": image_size, "low": low, "high": high, "nodata": nodata}
    kept = inherited is not None and fits and inherited.full_range
    settled = kept or config.scaling == "full" or set(survey.types) != {"uint8"}
    scaling["full_range"] = low is None and settled
    fitted = Preprocessing.model_validate(base | unnormalised | scaling)
    mean, std = (inherited.mean, inherited.std) if inherited and fits else survey.statistics(fitted)
    return fitted.model_copy(
        update={
            "mean": _per_channel(config.mean, channels, "mean") or _rounded(mean),
            "std": _per_channel(config.std, channels, "std") or _rounded(std),
        }
    )


def _channels(survey: Survey, inherited: Preprocessing | None) -> int:
    """The commonest count. Grey and colour count as one kind, which the weights or colour wins."""
    counts = survey.channel_counts
    has_colour = counts[3] > 0
    pictures = counts.pop(1, 0) + counts.pop(3, 0)
    if counts and counts.most_common(1)[0][1] > pictures:
        return counts.most_common(1)[0][0]
    return 3 if has_colour or (inherited is not None and inherited.channels == 3) else 1


def _range(
    source: Source,
    survey: Survey,
    config: DataConfig,
    nodata: float | None,
    inherited: Preprocessing | None,
) -> tuple[Values, Values] | tuple[None, None]:
    channels = survey.samples[0].shape[2]
    given_low = _per_channel(config.low, channels, "low")
    given_high = _per_channel(config.high, channels, "high")
    if given_low and given_high:
        if any(low >= high for low, high in zip(given_low, given_high, strict=True)):
            raise UserError("data.low must be below data.high in every channel. Correct them.")
        return given_low, given_high
    automatic = config.scaling == "auto"
    if config.scaling == "full" or (automatic and set(survey.types) == {"uint8"}):
        return None, None
    if automatic and inherited and inherited.full_range:  # its mean and std are for that scale
        return None, None
    if automatic and len(survey.types) > 1:
        if all(_fills_its_type(survey, name, nodata) for name in survey.types):
            return None, None
        examples = {
            s.dtype.name: name for s, name in zip(survey.samples, survey.names, strict=True)
        }
        raise UserError(
            f"{source.description} mixes depths that share no scale: "
            + ", ".join(f"{name} is {dtype}" for dtype, name in examples.items())
            + ". Convert them to one depth, or set data.scaling=full (each type's whole range) "
            "or data.scaling=estimate (one range for all)."
        )
    low, high = survey.value_range(nodata)
    if (fill := survey.likely_fill(nodata)) is not None:
        log.warning(
            f"{source.description}: many pixels hold {fill:.9g}, which is so far from the others "
            f"that they lose their contrast. If it marks missing data, set data.nodata={fill:.9g}."
        )
    if automatic and inherited and inherited.low and inherited.high:
        overlap = np.minimum(high, inherited.high) - np.maximum(low, inherited.low)
        union = np.maximum(high, inherited.high) - np.minimum(low, inherited.low)
        if np.all((overlap >= union / 2) | (low == high)):
            return inherited.low, inherited.high
    if channels == 3:  # one range, which keeps the colours' balance
        low, high = np.full(3, low.min()), np.full(3, high.max())
    high = np.where(low < high, high, low + np.maximum(1, np.abs(low)))
    return tuple(low.tolist()), tuple(high.tolist())


def _fills_its_type(survey: Survey, dtype: str, nodata: float | None) -> bool:
    values = np.ma.concatenate([sample for sample in survey.samples if sample.dtype == dtype])
    values = values[~missing(values, nodata)]
    low, high = assumed_range(values.dtype)
    inside = values.size > 0 and values.min() >= low and values.max() <= high
    return dtype == "uint8" or bool(inside and values.max() > high / 2)


def _per_channel(values: Values | None, channels: int, key: str) -> Values | None:
    if values is not None and len(values) not in (1, channels):
        raise UserError(
            f"data.{key} has {len(values)} values, and the images have {channels} channels. "
            f"Give one value or {channels}, or set data.channels, or data.{key}=null."
        )
    return None if values is None else values * (channels // len(values))


def _rounded(values: Any) -> Values:
    """Measured figures to six digits, so that they read well and agree between machines."""
    if isinstance(values, tuple):
        return values
    return tuple(float(f"{value:.6g}") for value in values)
