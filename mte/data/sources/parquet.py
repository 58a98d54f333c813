"""Hands one column of parquet files to `datasets`, whose own reader loads a whole row group."""

from collections.abc import Iterator
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
from datasets.builder import Key
from datasets.table import table_cast

_BATCH_BYTES, _MOST_ROWS, _BUFFER_BYTES = 16 << 20, 1000, 4 << 20


class ParquetColumn(datasets.ArrowBasedBuilder):
    """`features` names the column, and `key` its converted copy."""

    def __init__(self, files: list[str], features: Any, key: str) -> None:
        self.files = files
        super().__init__(info=datasets.DatasetInfo(features=features), config_id=key)

    def _info(self) -> Any:
        return self.info

    def _split_generators(self, dl_manager: Any) -> list[Any]:
        return [datasets.SplitGenerator("train", {"files": self.files})]

    def _generate_tables(self, files: list[str]) -> Iterator[tuple[Any, Any]]:
        features = self.info.features
        for shard, file in enumerate(files):
            with pq.ParquetFile(file, pre_buffer=False, buffer_size=_BUFFER_BYTES) as opened:
                batches = opened.iter_batches(_batch_rows(opened.metadata), columns=list(features))
                for number, batch in enumerate(batches):
                    table = table_cast(pa.Table.from_batches([batch]), features.arrow_schema)
                    yield Key(shard, number), table


def _batch_rows(metadata: Any) -> int:
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    row_bytes = max(
        (group.total_byte_size // max(1, group.num_rows) for group in groups), default=0
    )
    return min(_MOST_ROWS, 1 + _BATCH_BYTES // (1 + row_bytes))
