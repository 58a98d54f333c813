"""Makes the images, files and loaders that the tests of the data share."""

import io
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pydicom
import tifffile
from PIL import Image

from mte.core.batch import BatchSplit
from mte.core.preprocessing import Preprocessing
from mte.data.config import DataConfig
from mte.data.loader import TrainLoader
from mte.data.sources import open_source
from mte.data.views.config import ViewsConfig

# Switches off every random step, so that a view of a square image is the image.
PLAIN = {"global_scale": (1, 1), "aspect": (1, 1), "flip": 0, "jitter": 0, "grey": 0, "blur": 0}
PLAIN |= {"solarize": 0}


def photo(seed=0, size=(32, 32)):
    """Smooth colours with some fine grain, (height, width, 3) uint8."""
    random = np.random.default_rng(seed)
    coarse = Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8))
    smooth = np.asarray(coarse.resize(size[::-1], Image.Resampling.BICUBIC))
    return (smooth + random.normal(0, 12, smooth.shape)).clip(0, 255).astype(np.uint8)


def flat(value, side=8):
    return np.full((side, side, 3), value, np.uint8)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    picture = image if isinstance(image, Image.Image) else Image.fromarray(image)
    picture.save(file, format, **options)
    return file.getvalue()


def tiff(*arrays, **options):
    """Each array is written on its own. One given as (array, options) has options of its own."""
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        for array in arrays:
            array, own = array if isinstance(array, tuple) else (array, {})
            writer.write(array, **options | own)
    return file.getvalue()


def dicom(values, kind="MONOCHROME2", bits=None, **tags):
    scan, file = pydicom.Dataset(), io.BytesIO()
    scan.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    scan.set_pixel_data(values, kind, bits or 8 * values.itemsize)
    scan.update(tags)
    scan.save_as(file, enforce_file_format=True)
    return file.getvalue()


def write(root, files):
    """`files` maps paths to bytes or to arrays, or lists paths that get a grey image."""
    for name, content in (files if isinstance(files, dict) else dict.fromkeys(files)).items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = flat(128) if content is None else content
        path.write_bytes(content if isinstance(content, bytes) else encoded(content))
    return root


def write_parquet(path, images, column="image", **columns):
    cells = [{"bytes": i if isinstance(i, bytes) else encoded(i), "path": None} for i in images]
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({column: pa.array(cells, kind), **columns}), path)
    return path


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def shades_and_labels(source):
    """Of `flat` images."""
    labels = source.label_names() or [None] * len(source)
    return [(int(source.read(index)[0, 0, 0]), label) for index, label in enumerate(labels)]


class Images:
    def __init__(self, images, targets=None):
        self.images, self.targets = images, targets

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index]


def unnormalised(size, channels=3, **keys):
    return Preprocessing(image_size=(size, size), mean=(0,) * channels, std=(1,) * channels, **keys)


def loader(spec, split, *, views=None, data=None, preprocessing=None, process=0, **arguments):
    spec = Images(spec) if isinstance(spec, list) else spec
    views = ViewsConfig(**{"size": 8} | (views or {}))
    data = DataConfig(**{"train": spec, "workers": 0} | (data or {}))
    return TrainLoader(
        open_source(data.train, data),
        views,
        preprocessing or unnormalised(views.size[0]),
        data,
        split=BatchSplit(split) if isinstance(split, int) else split,
        process=process,
        **{"seed": 0, "device": "cpu", "with_labels": False} | arguments,
    )


def first_batch(*arguments, **keys):
    return next(loader(*arguments, **keys).batches(0, 1))


def shades(batch):
    """Which `flat` images a batch of PLAIN views shows."""
    return (batch.global_views[0].mean((1, 2, 3)) * 255).round().int().tolist()
