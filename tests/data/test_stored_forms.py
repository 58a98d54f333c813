from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from mte.core.errors import UserError
from mte.data.config import DataConfig
from mte.data.decoding import decode
from mte.data.evaluation import preprocess
from mte.data.scaling import fit_preprocessing
from mte.data.sources import open_source
from tests.data.samples import (
    Images,
    encoded,
    flat,
    photo,
    unnormalised,
    write,
    write_parquet,
    write_tar,
)


def opened(spec, streaming):
    return open_source(spec, DataConfig(train=spec, streaming=streaming))


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_an_array_column_keeps_its_type(tmp_path, tables, streaming, nested):
    image = photo(size=(6, 8))
    lists = tables.Sequence(tables.Sequence(tables.Sequence(tables.Value("uint8"))))
    features = tables.Features(image=lists if nested else tables.Array3D(image.shape, "uint8"))
    tables.Dataset.from_dict({"image": [image.tolist()]}, features).to_parquet(tmp_path / "a.pq")
    np.testing.assert_array_equal(opened(tmp_path / "a.pq", streaming).read(0), image, strict=True)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_wide_integers_are_read_as_8_bit_or_need_a_range(dtype):
    image, plain = photo(size=(8, 8)), unnormalised(8)
    torch.testing.assert_close(preprocess(image.astype(dtype), plain), preprocess(image, plain))
    deep = image.astype(dtype) * 16
    with pytest.raises(UserError, match=r"data\.low"):
        preprocess(deep, plain)
    ranged = unnormalised(8, low=(0,) * 3, high=(255 * 16,) * 3)
    torch.testing.assert_close(preprocess(deep, ranged), preprocess(image, plain))


def test_further_training_keeps_a_full_range():
    source = open_source(Images([photo().astype(np.uint16) * 16]))
    first = fit_preprocessing(source, DataConfig(scaling="full"), (8, 8))
    assert fit_preprocessing(source, DataConfig(), (8, 8), first) == first


@pytest.mark.parametrize("streaming", [False, True])
def test_paths_are_relative_to_their_own_parquet_file(tmp_path, tables, streaming):
    for shade in (1, 2, 3):
        write(tmp_path / str(shade), {"a.png": encoded(flat(shade))})
        pq.write_table(pa.table({"path": ["a.png"] * shade}), tmp_path / str(shade) / "t.parquet")
    source = opened(tmp_path / "**" / "*.parquet", streaming)
    assert [source.read(index)[0, 0, 0] for index in range(6)] == [1, 2, 2, 3, 3, 3]


def test_a_tar_sample_is_one_image(tmp_path, tables):
    members = {"0.mask.png": encoded(flat(1)), "0.png": encoded(flat(2)), "0.cls": b"7"}
    path = write_tar(tmp_path / "a.tar", members)
    for column, shade in ((None, 2), ("mask.png", 1)):
        source = open_source(path, DataConfig(image_column=column))
        assert (len(source), source.read(0)[0, 0, 0]) == (1, shade)
    with pytest.raises(UserError, match=r"several images.*data\.image_column"):
        open_source(write_tar(tmp_path / "b.tar", members | {"0.jpg": encoded(flat(3))}))


def test_a_damaged_later_shard_of_a_stream_is_named(tmp_path, tables):
    write_parquet(tmp_path / "0.parquet", [encoded(flat(1))] * 300)
    damaged = write_parquet(tmp_path / "1.parquet", [encoded(photo())])
    content = damaged.read_bytes()
    damaged.write_bytes(content[:4] + b"\xff" * 64 + content[68:])
    source = opened(tmp_path / "*.parquet", streaming=True)
    with pytest.raises(UserError, match=r"Cannot read .*1\.parquet"):
        list(islice(source.endless(0, 1, 0), 400))


def test_alpha_shows_in_a_flat_grey_and_leaves_a_flat_colour_alone():
    alpha = np.uint8([[0, 128, 255]])
    red, black = (
        np.dstack([alpha * 0 + np.uint8(r), alpha * 0, alpha * 0, alpha]) for r in (255, 0)
    )
    assert decode(encoded(red)).tolist() == [[[255, 0, 0]] * 3]
    assert decode(encoded(black))[0, :, 0].tolist() == [255, 127, 0]
