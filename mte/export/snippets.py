"""The code that is printed for the user: to features, or from an image file to a class name."""

import math
import sys

from mte.core.preprocessing import Preprocessing
from mte.export.formats import Usage
from mte.export.script import FRAMINGS, SCRIPT, WARNING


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
        f"pixels = np.zeros({shape}, np.float32)  # your images, framed as the card says: {values}",
    ]
    if preprocessing.low:
        lines += _constants(preprocessing, ("low", "high"), per_channel)
        lines.append("pixels = np.clip((pixels - low) / (high - low), 0, 1)")
    lines += _constants(preprocessing, ("mean", "std"), per_channel)
    return "\n".join([*lines, "images = (pixels - mean) / std", usage.run, "print(features.shape)"])


def _to_class_name(usage: Usage, preprocessing: Preprocessing) -> str:
    imports = ["import sys", "import numpy as np", "from PIL import Image"]
    constants = _constants(preprocessing, ("mean", "std"))
    constants += _constants(preprocessing, ("low", "high")) or ["low = high = None"]
    nodata = math.nan if preprocessing.nodata is None else preprocessing.nodata
    constants += [
        f'nodata = np.float32("{nodata}")',
        f"full_range, window = {preprocessing.full_range}, {preprocessing.may_clip}",
        "height, width = {}, {}".format(*preprocessing.image_size),
    ]
    return SCRIPT.format(
        imports=_tidy([*imports, *usage.imports.splitlines()]),
        load=usage.load,
        constants="\n".join(constants),
        framing=FRAMINGS[preprocessing.framing].format(*preprocessing.frame),
        filter=preprocessing.interpolation.upper(),
        run=usage.run + WARNING * bool(usage.distances),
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
