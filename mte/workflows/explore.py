"""`mte explore`: a page and tables that show what is in a set of images."""

import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mte.backbones.config import Model
from mte.core.errors import UserError
from mte.core.files import as_json, check_version, read_json, staged, write_text
from mte.core.messages import called_by_user
from mte.core.overrides import Overrides, configure
from mte.data.sources import open_source
from mte.engine.parallel.launch import on_main, start_processes
from mte.evaluation.duplicates import Contents
from mte.evaluation.exploration.findings import Findings
from mte.evaluation.features import ReadingConfig, extract_features
from mte.evaluation.task import named_exclusions
from mte.models.encoder import Encoder
from mte.models.fitting import load_for_images
from mte.report.content import Picture
from mte.report.exploration import render_exploration
from mte.report.pictures import read_picture
from mte.workflows.evaluate.results import new_file, report_exclusions, write_csv

logger = logging.getLogger(__name__)

FORMAT, FORMAT_VERSION = "mte-explore", 1
PAGE, RECORD = "index.html", "explore.json"
_FILES = (PAGE, "duplicates.csv", "outliers.csv", "labels.csv", "map.csv")
_WIDEST_FEATURES = 1024

Tables = dict[str, dict[str, list[Any]]]


@called_by_user()
def explore(
    model: Model,
    source: Any,
    overrides: Overrides = (),
    *,
    out: str | os.PathLike[str] | None = None,
    image_size: int | str | tuple[int, int] | None = None,
) -> dict[str, Any]:
    """The tables `duplicates`, `outliers`, `labels` and `map`, each as columns, and `excluded`.

    `out` is a folder for those tables as CSV files, and for `index.html`, which is `page`.
    """
    config = configure(ReadingConfig, overrides)
    data = config.read_once()
    device = start_processes(config.device).device
    folder = None if out is None else Path(out).expanduser()
    if folder is not None:
        on_main(partial(_check_destination, folder))
    images = open_source(source, data)
    encoder = load_for_images(model, images, data, image_size).to(device)
    logger.info(f"Reading {len(images):,} images.")
    contents = Contents(images)
    features = extract_features(encoder, images, config, _narrowed(encoder), contents)
    excluded = named_exclusions(images, features)
    report_exclusions(excluded, "the exploration")
    readable, all_labels = images.subset(features.indices), images.label_names()
    labels = [all_labels[place] if all_labels else None for place in features.indices.tolist()]

    def find_and_write() -> Tables:
        logger.info("Comparing them with each other.")
        findings = Findings.of(features.values, contents.subset(features.indices), labels, device)
        tables = _tables(findings, [readable.name(row) for row in range(len(readable))])
        doubts = f" Labels to check: {len(findings.doubts):,}." if all_labels else ""
        logger.info(f"Groups of near-duplicates: {len(findings.duplicates):,}.{doubts}")
        if folder is not None:

            def picture_of(row: int) -> Picture:
                return read_picture(encoder.preprocessing, readable, row, labels[row])

            names = encoder.name, images.description
            _write(folder, render_exploration(findings, picture_of, *names, excluded), tables)
            logger.info(f"Open {folder / PAGE} in a browser. The CSV files are beside it.")
        return tables

    page = None if folder is None else str(folder / PAGE)
    return {**on_main(find_and_write), "excluded": excluded, "page": page}


def _narrowed(encoder: Encoder) -> Callable[[Tensor], Tensor] | None:
    """A random projection keeps the cosines of wide features, such as pixels, in less memory."""
    if encoder.backbone.dim <= _WIDEST_FEATURES:
        return None
    shape, generator = (encoder.backbone.dim, _WIDEST_FEATURES), torch.Generator().manual_seed(0)
    projection = torch.randn(shape, generator=generator).to(encoder.device)
    return lambda images: encoder(images) @ projection


def _tables(findings: Findings, paths: list[str]) -> Tables:
    doubts, (x, y) = findings.doubts, findings.points.round(5).T.tolist()
    return {
        "duplicates": {
            "path": [paths[row] for rows in findings.duplicates for row in rows],
            "group": [number for number, rows in enumerate(findings.duplicates, 1) for _ in rows],
        },
        "outliers": {
            "path": [paths[row] for row in findings.oddest_first],
            "score": findings.oddness[findings.oddest_first].round(4).tolist(),
        },
        "labels": {
            "path": [paths[doubt.row] for doubt in doubts],
            "label": [findings.labels[doubt.row] for doubt in doubts],
            "suggested": [doubt.suggested for doubt in doubts],
            "share": [round(doubt.share, 4) for doubt in doubts],
        },
        "map": {"path": paths, "x": x, "y": y, "label": [name or "" for name in findings.labels]},
    }


def _check_destination(folder: Path) -> None:
    """A file may be replaced only if the record shows that it is still as `explore` wrote it."""
    record: dict[str, Any] = {}
    with suppress(UserError):
        record = read_json(folder / RECORD)
    own: set[str] = set()
    if record.get("format") == FORMAT and isinstance(digests := record.get("sha256"), dict):
        check_version(record, FORMAT_VERSION, folder / RECORD)
        own = {RECORD} | {
            name for name in _FILES if digests.get(name, "") == _digest(folder / name)
        }
    for path in (folder / name for name in (*_FILES, RECORD) if name not in own):
        if os.path.lexists(path):
            raise UserError(
                f"{path} is not from `mte explore`, or has been changed since. "
                "Move it away, or choose another --out."
            )
        new_file(path, [path.suffix])


def _write(folder: Path, page: bytes, tables: Tables) -> None:
    _check_destination(folder)  # again, as minutes may have passed
    with staged(folder / PAGE) as new:
        new.write_bytes(page)
    for name, columns in tables.items():
        write_csv(folder / f"{name}.csv", columns)
    digests = {name: _digest(folder / name) for name in _FILES}
    record = {"format": FORMAT, "format_version": FORMAT_VERSION, "sha256": digests}
    write_text(folder / RECORD, as_json(record))


def _digest(path: Path) -> str | None:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
    except OSError:
        return None
