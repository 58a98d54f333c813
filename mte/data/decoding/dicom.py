"""Single-frame DICOM files, in their modality's units and with bright values high."""

from functools import cache
from typing import Any

import numpy as np

from mte.data.decoding.arrays import check_size
from mte.data.pixels import Pixels, Unreadable

HEAD_BYTES = 132


def is_dicom(head: bytes) -> bool:
    return head[128:HEAD_BYTES] == b"DICM"


def from_dicom(file: Any) -> Pixels:
    from pydicom import dcmread, pixels

    _add_jpeg_decoder()
    scan = dcmread(file)
    has_pixels = any(key in scan for key in ("PixelData", "FloatPixelData", "DoubleFloatPixelData"))
    if not has_pixels or "Rows" not in scan:
        raise Unreadable("it is a DICOM file that holds no image, or is cut short")
    if (frames := int(scan.get("NumberOfFrames") or 1)) > 1:
        raise Unreadable(f"it is a DICOM volume or film of {frames} frames; save each as a file")
    check_size(scan.Rows * scan.Columns)
    values = pixels.pixel_array(scan)  # colours come as RGB
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        colours = pixels.apply_color_lut(values, scan)[..., :3]
        return colours if colours.dtype == np.uint8 else (colours >> 8).astype(np.uint8)
    return values if values.ndim == 3 else _grey(scan, values)[..., None]


def _grey(scan: Any, stored: Pixels) -> Pixels:
    """Floats unless it is plain 8-bit, so that files with and without a scaling have one type."""
    from pydicom.pixels import apply_modality_lut

    scaling = _scaling(scan)
    values = apply_modality_lut(stored, scaling).astype(np.float32)
    inverse = scan.get("PresentationLUTShape") == "INVERSE"
    if inverse or scan.PhotometricInterpretation == "MONOCHROME1":
        ends = np.zeros(2)
        if stored.dtype.kind != "f":
            lowest = -(2 ** (scan.BitsStored - 1)) if stored.dtype.kind == "i" else 0
            ends = apply_modality_lut(np.array([lowest, lowest + 2**scan.BitsStored - 1]), scaling)
        values = np.float32(ends.sum(dtype=np.float64)) - values
    unscaled = (scaling.get("RescaleSlope", 1), scaling.get("RescaleIntercept", 0)) == (1, 0)
    plain = stored.dtype == np.uint8 and unscaled and not scaling.get("ModalityLUTSequence")
    return values.astype(np.uint8) if plain else values


def _scaling(scan: Any) -> Any:
    """The part of the file that turns stored values into units. Enhanced files nest it."""
    for key in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        for group in scan.get(key) or ():
            if nested := group.get("PixelValueTransformationSequence"):
                return nested[0]
    for key in ("RescaleSlope", "RescaleIntercept"):
        if key in scan and scan[key].is_empty:  # as anonymisers leave them
            del scan[key]
    return scan


@cache
def _add_jpeg_decoder() -> None:
    from pydicom.pixels import get_decoder

    from mte.data.decoding import dicom_jpeg

    for syntax in dicom_jpeg.DECODER_DEPENDENCIES:
        get_decoder(syntax).add_plugin("mte", (dicom_jpeg.__name__, "decode_frame"))
