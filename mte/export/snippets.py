"""The code that is printed for the user: to features, or from an image file to a class name."""

import math
import sys

from mte.core.preprocessing import Preprocessing
from mte.export.formats import Usage

_CLASSIFY = '''\
{imports}

{load}
{constants}


def read(path):
    """The stored values, (height, width, channels)."""
{read}


def prepare(pixels):
    """The model's input, (1, channels, height, width)."""
{scale}
    rows, columns = pixels.shape[:2]
    if (rows, columns) != ({height}, {width}):  # cover a slightly larger size, then crop the centre
        size = max({columns}, {rows} * columns // rows), max({rows}, {columns} * rows // columns)
        left, top = round((size[0] - {width}) / 2), round((size[1] - {height}) / 2)
        bands = [Image.fromarray(band) for band in pixels.transpose(2, 0, 1)]
        pixels = np.dstack([band.resize(size, Image.Resampling.{filter}) for band in bands])
        pixels = pixels[top : top + {height}, left : left + {width}]
    pixels = pixels / 255 if pixels.dtype == np.uint8 else pixels.clip(0, 1)
    return np.float32((pixels - mean) / std).transpose(2, 0, 1)[None]


def classify(path):
    images = prepare(read(path))
    {run}
    return classes[int(logits.argmax())]


if __name__ == "__main__":  # python classify.py IMAGE...
    for path in sys.argv[1:]:
        print(path, classify(path))'''

_READ_PICTURE = """\
    image = ImageOps.exif_transpose(Image.open(path))
    return np.atleast_3d(image if image.mode[0] in "IF" else image.convert("{mode}"))"""
_SCALE_PICTURE = """\
    if pixels.dtype != np.uint8:
        white = {"u": 65535, "i": 255, "f": 1}[pixels.dtype.kind]
        pixels = np.float32(pixels / white).clip(0, 1)"""

# Pillow keeps only 8 bits of a colour image, and reads no more than four bands.
_READ_MEASUREMENT = """\
    pixels = np.atleast_3d(imagecodecs.imread(path))
    bands_first = pixels.shape[0] == len(mean) != pixels.shape[2]
    return pixels.transpose(1, 2, 0) if bands_first else pixels"""
_RANGE_OF_TYPE = """\
    kind = pixels.dtype
    low, high = (0, 1) if kind.kind == "f" else (np.iinfo(kind).min, np.iinfo(kind).max)
"""
_SCALE_MEASUREMENT = """\
    pixels = np.float32(pixels)
    missing = ~np.isfinite(pixels){nodata}
    pixels = np.where(missing, mean, np.clip((pixels - low) / (high - low), 0, 1))"""


def snippet(usage: Usage, preprocessing: Preprocessing, classifies: bool) -> str:
    return (_to_class_name if classifies else _to_features)(usage, preprocessing)


def reads_pictures(preprocessing: Preprocessing) -> bool:
    """Ordinary grey or colour images, as against measurements with their own range or bands."""
    scaled = preprocessing.low or preprocessing.full_range or preprocessing.nodata is not None
    return preprocessing.channels in (1, 3) and not scaled


def listed(values: tuple[float, ...]) -> str:
    return "[" + ", ".join(f"{value:.9g}" for value in values) + "]"  # all that float32 holds


def _to_features(usage: Usage, preprocessing: Preprocessing) -> str:
    shape = (1, preprocessing.channels, *preprocessing.image_size)
    values = "stored values" if preprocessing.low else "0 to 1"
    per_channel = ".reshape(-1, 1, 1)"
    lines = [
        f"import numpy as np\n{usage.imports}\n\n{usage.load}\n",
        f"pixels = np.zeros({shape}, np.float32)  # your images, resized and cropped: {values}",
    ]
    if preprocessing.low:
        lines += _constants(preprocessing, ("low", "high"), per_channel)
        lines.append("pixels = np.clip((pixels - low) / (high - low), 0, 1)")
    lines += _constants(preprocessing, ("mean", "std"), per_channel)
    return "\n".join([*lines, "images = (pixels - mean) / std", usage.run, "print(features.shape)"])


def _to_class_name(usage: Usage, preprocessing: Preprocessing) -> str:
    height, width = preprocessing.image_size
    rows, columns = (
        max(side, math.floor(side / preprocessing.crop_fraction)) for side in (height, width)
    )
    imports = ["import sys", "import numpy as np", *usage.imports.splitlines()]
    if reads_pictures(preprocessing):
        imports.append("from PIL import Image, ImageOps")
        read = _READ_PICTURE.format(mode="RGB" if preprocessing.channels == 3 else "L")
        scale = _SCALE_PICTURE
    else:
        imports += ["import imagecodecs", "from PIL import Image"]
        read, nodata = _READ_MEASUREMENT, preprocessing.nodata
        marked = (
            f" | (pixels == np.float32({nodata!r}))"
            if nodata is not None and math.isfinite(nodata)
            else ""
        )
        scale = ("" if preprocessing.low else _RANGE_OF_TYPE) + _SCALE_MEASUREMENT.format(
            nodata=marked
        )
    return _CLASSIFY.format(
        imports=_tidy(imports),
        load=usage.load,
        constants="\n".join(_constants(preprocessing, ("low", "high", "mean", "std"))),
        read=read,
        scale=scale,
        height=height,
        width=width,
        rows=rows,
        columns=columns,
        filter=preprocessing.interpolation.upper(),
        run=usage.run,
    )


def _constants(
    preprocessing: Preprocessing, names: tuple[str, ...], shaping: str = ""
) -> list[str]:
    stated = {name: values for name in names if (values := getattr(preprocessing, name))}
    return [f"{name} = np.float32({listed(values)}){shaping}" for name, values in stated.items()]


def _tidy(imports: list[str]) -> str:
    """In the usual order, the standard library's first."""
    ordered = sorted(imports, key=lambda line: (line.startswith("from"), line.lower()))
    standard = [line for line in ordered if line.split()[1] in sys.stdlib_module_names]
    return "\n".join([*standard, "", *(line for line in ordered if line not in standard)])
