"""Opens parquet files, tar files and Hub datasets with `datasets`."""

import glob
import os
import re
from typing import Any

import datasets
import pyarrow.parquet

from mte.core.errors import UserError, suggest
from mte.data.config import DataConfig
from mte.data.sources.archives import tar_rows
from mte.data.sources.base import Source
from mte.data.sources.failures import reading
from mte.data.sources.files import probe_file
from mte.data.sources.streams import StreamSource
from mte.data.sources.tables import TableSource

_HUB_SPEC = re.compile(
    r"hf:(?P<path>[\w.-]+/[\w.-]+)(@(?P<revision>[^:#]+))?(:(?P<name>[^#]+))?(#(?P<split>.+))?"
)
_TAR_READER_VERSION = 2  # part of the key under which `datasets` keeps a converted tar file


def open_parquet(spec: str, files: list[str], config: DataConfig, streaming: bool) -> Source:
    lengths, layouts = {}, {}
    for file in files:
        with reading(file):
            metadata = pyarrow.parquet.read_metadata(file)
        lengths[file] = metadata.num_rows
        layouts[frozenset(metadata.schema.to_arrow_schema().names)] = file
    if len(layouts) > 1:
        first, second, *_ = layouts.values()
        raise UserError(f"{first} and {second} have different columns. Give them as two sources.")
    if (length := sum(lengths.values())) == 0:
        raise UserError(f"{spec} has no rows. Choose a file that holds images.")
    patterns = [glob.escape(os.path.abspath(file)) for file in files]
    with reading(spec):
        table = datasets.IterableDataset if streaming else datasets.Dataset
        rows = table.from_parquet(patterns)
    return _source(spec, rows, config, length, b"".join(map(probe_file, files)), lengths)


def open_tar(spec: str, files: list[str], config: DataConfig, streaming: bool) -> Source:
    files = [os.path.abspath(file) for file in files]
    identity = b"".join(map(probe_file, files))
    features = datasets.Features(image=datasets.Image(decode=False), label=datasets.Value("string"))
    arguments = {
        "files": files,
        "image_field": config.image_column,
        "label_field": config.label_column,
    }
    with reading(spec):
        if streaming:
            rows = datasets.IterableDataset.from_generator(tar_rows, features, arguments)
        elif next(tar_rows(files, config.image_column, config.label_column), None) is None:
            raise UserError(f"There are no images in {spec}. Check it, and data.image_column.")
        else:
            dates = [os.stat(file).st_mtime_ns for file in files]
            key = datasets.fingerprint.Hasher.hash(
                (_TAR_READER_VERSION, arguments, identity, dates)
            )
            rows = datasets.Dataset.from_generator(
                tar_rows, features, gen_kwargs=arguments, fingerprint=key
            )
    fields_chosen = config.model_copy(update={"image_column": None, "label_column": None})
    return _source(spec, rows, fields_chosen, None, identity, {})


def open_hub(spec: str, config: DataConfig, streaming: bool) -> Source:
    match = _HUB_SPEC.fullmatch(spec)
    if match is None:
        raise UserError(f"Write '{spec}' as hf:OWNER/NAME[@REVISION][:CONFIG][#SPLIT].")
    split = match["split"]
    with reading(spec, "Check the name, the network, and `hf auth login` for private data."):
        builder = datasets.load_dataset_builder(
            match["path"], match["name"], revision=match["revision"]
        )
        splits = [str(name) for name in builder.config.data_files or builder.info.splits or ()]
        if split is None and len(splits) > 1:
            raise UserError(f"{spec} has the splits {', '.join(splits)}. Add one as #SPLIT.")
        if split is not None and split not in splits:
            raise UserError(f"{spec}: there is no split '{split}'. {suggest(split, splits)}")
        split = split or splits[0]
        if streaming:
            rows = builder.as_streaming_dataset(split)
        else:
            builder.download_and_prepare()
            rows = builder.as_dataset(split)
    stated = (builder.info.splits or {}).get(split)
    return _source(spec, rows, config, stated.num_examples if stated else None, b"", {})


def _source(
    spec: str,
    rows: Any,
    config: DataConfig,
    length: int | None,
    identity: bytes,
    files: dict[str, int],
) -> Source:
    """`files` are the parquet files in order, with their numbers of rows."""
    if isinstance(rows, datasets.Dataset):
        return TableSource(spec, rows, config, identity, files)
    length = config.length or length
    if not length:
        raise UserError(f"{spec} does not state how many images it holds. Set data.length.")
    with reading(spec):
        return StreamSource(spec, rows, config, length, identity, list(files))
