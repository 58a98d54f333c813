import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageFile, ImageOps

from mte.data.decoding import decode
from mte.data.pixels import Unreadable
from tests.data.samples import encoded, photo

RED = Image.new("RGB", (8, 6), (255, 0, 0))
BANDS = np.random.default_rng(0).integers(0, 65536, (12, 10, 5), np.uint16)


def tiff(array, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, array, **options)
    return file.getvalue()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        *(("CMYK", format) for format in ("JPEG", "TIFF")),
        *(("RGBA", format) for format in ("PNG", "TIFF", "WEBP")),
        *(("P", format) for format in ("PNG", "TIFF", "GIF", "BMP")),
        *(("RGB", format) for format in ("PNG", "JPEG", "PPM", "JPEG2000")),
        ("YCbCr", "TIFF"),
    ],
)
def test_a_red_picture_is_red_however_it_was_saved(mode, format, tmp_path):
    path = tmp_path / "red.JPEG"
    path.write_bytes(encoded(RED.convert(mode), format))
    pixels = decode(path)
    assert pixels.shape == (6, 8, 3)
    assert np.abs(pixels - np.array([255, 0, 0])).max() <= 3


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_16_bit_png_keeps_its_depth_and_drops_its_alpha(channels):
    stored = np.ascontiguousarray(BANDS[..., :channels])
    pixels = decode(bytes(imagecodecs.png_encode(stored)))
    assert pixels.dtype == np.uint16
    np.testing.assert_array_equal(pixels, stored[..., : 1 if channels < 3 else 3])


@pytest.mark.parametrize(
    "content",
    [
        tiff(BANDS),
        tiff(BANDS, photometric="minisblack", planarconfig="contig", metadata=None),
        tiff(BANDS, photometric="minisblack", planarconfig="contig", compression="lzw"),
        tiff(BANDS.transpose(2, 0, 1), photometric="minisblack", planarconfig="separate"),
        tiff(BANDS.transpose(2, 0, 1), photometric="minisblack", metadata=None),
        tiff(BANDS.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"}),
        tiff(BANDS, byteorder=">", bigtiff=True),
        npy(BANDS),
        npy(BANDS.transpose(2, 0, 1)),
        npy(BANDS.astype(">u2")[None]),
    ],
    ids=range(10),
)
def test_five_bands_come_back_whatever_their_layout(content):
    pixels = decode(content)
    assert pixels.dtype == np.uint16
    np.testing.assert_array_equal(pixels, BANDS)


def test_a_fourth_band_that_a_tiff_calls_alpha_is_kept_unless_it_is_a_mask():
    infrared = tiff(BANDS[..., :4], photometric="rgb", extrasamples=["unassalpha"])
    np.testing.assert_array_equal(decode(infrared), BANDS[..., :4])
    np.testing.assert_array_equal(decode(infrared, channels=3), BANDS[..., :3])
    opaque = encoded(RED.convert("RGBA"), "TIFF")
    assert (decode(opaque).shape[2], decode(opaque, channels=4).shape[2]) == (3, 4)


def test_a_drawing_on_a_transparent_ground_is_not_black():
    drawing = np.zeros((4, 4, 4), np.uint8)
    drawing[1, :, 3] = 255
    assert decode(encoded(drawing))[:, 0, 0].tolist() == [255, 0, 255, 255]


def test_shallow_and_inverted_greys_span_black_to_white():
    stripes = np.array([[False, True] * 4] * 2)
    for content in (encoded(stripes), encoded(stripes, "TIFF"), npy(stripes)):
        assert decode(content)[0, :2, 0].tolist() == [0, 255]
    assert decode(tiff(stripes, photometric="miniswhite"))[0, :2, 0].tolist() == [255, 0]
    four_bits = tiff(stripes.astype(np.uint8) * 15, bitspersample=4)
    assert decode(four_bits)[0, :2, 0].tolist() == [0, 255]


def test_floats_and_signed_integers_are_kept():
    values = np.linspace(-1000, 3000, 24).reshape(4, 6)
    np.testing.assert_array_equal(decode(tiff(values))[..., 0], values.astype(np.float32))
    signed = values.astype(np.int16)
    np.testing.assert_array_equal(decode(tiff(signed))[..., 0], signed)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("mode", "format"), [("RGB", "JPEG"), ("RGB", "PNG"), ("RGB", "TIFF"), ("CMYK", "TIFF")]
)
def test_exif_orientation_is_applied_as_pillow_does(orientation, mode, format):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encoded(Image.fromarray(photo(size=(4, 8))).convert(mode), format, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB"))
    assert upright.shape[:2] == ((8, 4) if orientation > 4 else (4, 8))
    np.testing.assert_array_equal(decode(content), upright)


@pytest.mark.parametrize(
    "whole",
    [
        encoded(photo(size=(64, 64)), "JPEG"),
        encoded(photo()),
        bytes(imagecodecs.png_encode(np.ascontiguousarray(BANDS[..., :3]))),
        tiff(photo()),
        npy(photo()),
    ],
    ids=["jpeg", "png", "deep png", "tiff", "npy"],
)
def test_half_a_file_is_unreadable_even_if_pillow_was_told_to_accept_it(whole, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    with pytest.raises(Unreadable):
        decode(whole[: len(whole) // 2])
    assert ImageFile.LOAD_TRUNCATED_IMAGES


def png_header(side):
    fields = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    start = b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + fields + struct.pack(">I", zlib.crc32(fields))
    return start + b"\0\0\0\0IDAT"


def npy_header(side):
    file = io.BytesIO()
    header = {"descr": "<u2", "fortran_order": False, "shape": (side, side)}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue()


def tiff_header(side):
    file = io.BytesIO(tiff(np.zeros((4, 4), np.uint8), metadata=None, compression="zlib"))
    with tifffile.TiffFile(file) as opened:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            opened.pages[0].tags[tag].overwrite(side)
    return file.getvalue()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("header", [png_header, npy_header, tiff_header])
@pytest.mark.parametrize("side", [12_500, 60_000])
def test_an_image_past_the_limit_is_refused_from_its_header(header, side):
    with pytest.raises(Unreadable, match="limit of 150,000,000 pixels"):
        decode(header(side))


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not an image"),
        (npy(np.array([[{"a": 1}]])), "Object arrays"),
        (npy(np.zeros((100, 28, 28), np.uint8)), "not clearly one image"),
        (npy(np.zeros(7)), "not clearly one image"),
        (tiff(np.zeros((6, 8, 8), np.uint8), imagej=True, metadata={"axes": "ZYX"}), "stack"),
    ],
    ids=range(6),
)
def test_the_reason_is_given(content, reason):
    with pytest.raises(Unreadable, match=reason):
        decode(content)


def test_grey_and_colour_convert_and_other_counts_do_not():
    colour = photo()
    grey = np.asarray(Image.fromarray(colour).convert("L"))
    assert np.abs(decode(colour, 1)[..., 0].astype(int) - grey).max() <= 1
    np.testing.assert_array_equal(decode(grey, 3), np.dstack([grey] * 3))
    with pytest.raises(Unreadable, match="5 channels where 3"):
        decode(BANDS, 3)


def test_objects_from_python_give_the_same_pixels():
    colour = photo(size=(6, 9))
    for image in (Image.fromarray(colour), torch.from_numpy(colour).permute(2, 0, 1), colour):
        np.testing.assert_array_equal(decode(image), colour)


def test_reduced_decoding_keeps_the_side_asked_for():
    content = encoded(photo(size=(200, 320)), "JPEG")
    assert decode(content, least_side=40).shape == (50, 80, 3)
    assert decode(content).shape == (200, 320, 3)
