"""Makes one source of every kind. Run as a script, it trains on each."""

import sys
from pathlib import Path

import numpy as np
import tifffile

import mte
from tests.data.samples import Images, encoded, photo, write, write_parquet, write_tar

PHOTOS = [photo(seed, (40, 36)) for seed in range(20)]
STREAM = {"data.streaming": True}
KINDS = {
    "folder": {"data.train": "folder"},
    "roots": {"data.train": "folder/0,folder/1"},
    "list": {"data.train": "list.csv"},
    "parquet": {"data.train": "hub/data/*.parquet"},
    "tar": {"data.train": "*.tar"},
    "hub": {"data.train": "hf:lab/scans@v1#train"},
    "python": {"data.train": Images(PHOTOS)},
    "bands": {"data.train": "bands"},
    "floats": {"data.train": "floats"},
    "broken": {"data.train": "folder,broken"},
    "streamed parquet": STREAM | {"data.train": "hub/data/*.parquet", "data.val": "folder"},
    "streamed tar": STREAM | {"data.train": "*.tar", "data.length": 20},
    "streamed hub": STREAM | {"data.train": "hf:lab/scans", "data.length": 20, "data.workers": 1},
}


def make_sources(root):
    files = {f"folder/{n // 10}/{n:02}.png": image for n, image in enumerate(PHOTOS)}
    write(root, files | {"list.csv": "\n".join(files).encode()})
    for shard, numbers in enumerate((range(13), range(13, 20))):
        members = {f"{n}.png": encoded(PHOTOS[n]) for n in numbers}
        write_tar(root / f"{shard}.tar", members)
        write_parquet(root / f"hub/data/train-0000{shard}-of-00002.parquet", members.values())
    whole = encoded(photo(size=(64, 64)), "JPEG")
    write(root, {"broken/cut.jpg": whole[: len(whole) // 2], "broken/empty.jpg": b""})
    for folder in ("bands", "floats"):
        (root / folder).mkdir()
    for number, image in enumerate(PHOTOS):
        bands = np.dstack([image, image[::-1, :, :2]]).astype(np.uint16) * 16
        tifffile.imwrite(root / "bands" / f"{number}.tif", bands)
        floats = bands.astype(np.float32) / 7 - 100
        floats[..., 3], floats[:9, :9] = 2.5, np.nan
        tifffile.imwrite(root / "floats" / f"{number}.tif", floats)


if __name__ == "__main__":
    import datasets

    datasets.config.USE_PARQUET_EXPORT = False  # which would ask a second host
    shared = {"train.steps": 3, "train.device": "cpu", "optimizer.eps": 1e-3}
    for kind, keys in KINDS.items():
        mte.pretrain("tiny/dino", shared | keys, out=Path(sys.argv[1], kind))
