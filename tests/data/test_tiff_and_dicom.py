import io

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image

from mte.data.config import DataConfig
from mte.data.decoding import decode
from mte.data.pixels import Unreadable, missing
from mte.data.scaling import fit_preprocessing
from mte.data.sources import open_source
from tests.data.samples import Images, dicom, encoded, photo, tiff

PAGES = np.random.default_rng(0).integers(0, 4096, (5, 12, 10), np.uint16)
HEIGHTS = np.random.default_rng(0).uniform(100, 900, (16, 16))
GAP = np.arange(16)[:, None].repeat(16, 1) < 4
PREVIEW = (PAGES[0, ::2, ::2], {"subfiletype": 1})


def nodata(text):
    return [(42113, "s", 0, text, True)]


def appended_by_imagej():
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        for page in PAGES:
            writer.write(page, metadata=None, description="ImageJ=1.53\n")
    return file.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        tiff(*PAGES),
        tiff(*PAGES, PREVIEW, compression="zlib"),
        tiff(PAGES[0], *((page, {"metadata": None}) for page in PAGES[1:])),
        tiff(PAGES[:2], PAGES[2:], photometric="minisblack"),
        appended_by_imagej(),
    ],
    ids=range(5),
)
def test_pages_that_were_written_one_at_a_time_are_bands(content):
    np.testing.assert_array_equal(decode(content), PAGES.transpose(1, 2, 0), strict=True)


def test_previews_are_no_bands():
    assert decode(tiff(PAGES[0], PREVIEW, PAGES[0, :3, :3])).shape == (12, 10, 1)


@pytest.mark.parametrize("mode", ["P", "CMYK", "RGB"])
def test_pages_that_cannot_be_bands_are_refused(mode):
    first, second = (Image.fromarray(photo(seed)).convert(mode) for seed in range(2))
    coloured = encoded(first, "TIFF", save_all=True, append_images=[second])
    for content in (coloured, tiff(photo(0), photo(1)), tiff(PAGES[0], PAGES[1, 1:])):
        with pytest.raises(Unreadable, match="save each"):
            decode(content)


def with_gap(fill, dtype="f4"):
    return np.where(GAP, fill, HEIGHTS).astype(dtype)


def with_alpha(dtype, opaque, bands=1):
    stack = np.dstack([*[with_gap(0)] * bands, np.where(GAP, 0, opaque)]).astype(dtype)
    extras = [0] * (bands - 1) + [2]
    return tiff(stack, photometric="minisblack", planarconfig="contig", extrasamples=extras)


MARKED = {
    "rounded": tiff(with_gap(np.finfo("f4").min), extratags=nodata("-3.40282e+38")),
    "rounded further": tiff(with_gap(np.finfo("f4").max), extratags=nodata("3.4e+38")),
    "seven digits": tiff(with_gap(9.969209968386869e36), extratags=nodata("9.969209e+36")),
    "decimal comma": tiff(with_gap(-9999, "i2"), extratags=nodata("-9999,0")),
    "mask band": tiff(with_gap(-9999), (~GAP, {"subfiletype": 4, "photometric": "mask"})),
    "float alpha": with_alpha("f4", 255),
    "shallow alpha": with_alpha("u2", 255),
    "signed alpha": with_alpha("i2", 32767),
    "sixth band alpha": with_alpha("u2", 65535, bands=5),
}


@pytest.mark.parametrize("way", MARKED)
def test_what_a_geotiff_marks_as_missing_is_missing(way):
    pixels = decode(MARKED[way])
    assert pixels.shape[2] == (5 if "sixth" in way else 1)
    assert (missing(pixels, None) == GAP[..., None]).all()
    np.testing.assert_allclose(np.asarray(pixels)[~GAP][:, 0], HEIGHTS[~GAP], atol=1)


@pytest.mark.parametrize("fill", [-9999, 65535, np.finfo("f4").min])
def test_an_unmarked_fill_is_warned_of_with_the_key_that_mends_it(fill, caplog):
    source = open_source(Images([with_gap(fill)]))
    fit_preprocessing(source, DataConfig(), (8, 8))
    advised = float(caplog.messages[0].partition("data.nodata=")[2].rstrip("."))
    fitted = fit_preprocessing(source, DataConfig(nodata=advised), (8, 8))
    assert 100 <= fitted.low[0] < fitted.high[0] <= 900
    assert len(caplog.messages) == 1


def test_a_ct_slice_is_read_in_hounsfield_units():
    scaling = {"RescaleSlope": 2, "RescaleIntercept": -1024}
    nested, group = pydicom.Dataset(), pydicom.Dataset()
    nested.update(scaling)
    group.PixelValueTransformationSequence = [nested]
    for tags in (scaling, {"SharedFunctionalGroupsSequence": [group]}):
        content = dicom(PAGES[0], **tags)
        for preamble in (b"", b"II*\0"):
            pixels = decode(preamble + content[len(preamble) :])
            np.testing.assert_array_equal(pixels[..., 0], 2.0 * PAGES[0] - 1024)


def test_an_x_ray_has_the_same_polarity_however_it_was_stored():
    for content in (
        dicom(PAGES[0], bits=12, RescaleSlope=None, RescaleIntercept=None),
        dicom(4095 - PAGES[0], "MONOCHROME1", 12),
        dicom(4095 - PAGES[0], "MONOCHROME1", 12, PresentationLUTShape="INVERSE"),
    ):
        np.testing.assert_array_equal(decode(content)[..., 0], PAGES[0].astype("f4"), strict=True)
    grey = photo()[..., :1]
    np.testing.assert_array_equal(
        decode(dicom(255 - grey[..., 0], "MONOCHROME1")), grey, strict=True
    )
    np.testing.assert_array_equal(decode(dicom(photo(), "RGB")), photo(), strict=True)


@pytest.mark.parametrize("syntax", [pydicom.uid.JPEGLosslessSV1, pydicom.uid.JPEGLSLossless])
def test_lossless_jpeg_keeps_signed_values(syntax):
    values, file = PAGES[0].astype(np.int16) - 2000, io.BytesIO()
    scan, stored = pydicom.dcmread(io.BytesIO(dicom(values))), values.view(np.uint16)
    if syntax == pydicom.uid.JPEGLSLossless:
        frame = imagecodecs.jpegls_encode(stored)
    else:
        frame = imagecodecs.jpeg8_encode(stored, lossless=True, bitspersample=16)
    scan.PixelData = pydicom.encaps.encapsulate([bytes(frame)])
    scan.file_meta.TransferSyntaxUID = syntax
    scan.save_as(file)
    np.testing.assert_array_equal(decode(file.getvalue())[..., 0], values)


def test_a_volume_and_half_a_slice_are_refused():
    with pytest.raises(Unreadable, match="volume or film of 5 frames"):
        decode(dicom(PAGES))
    with pytest.raises(Unreadable, match="less than expected"):
        decode(dicom(PAGES[0])[:-50])
