"""The same picture is recognised in any format, and a merely similar one is not."""

import io

import numpy as np
import pytest
from PIL import Image

from mte.data.decoding import decode
from mte.data.sources import open_source
from mte.evaluation.duplicates import also_in, signature, signatures


def smooth(seed, side=96):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC)


def encoded(picture, format="JPEG", **options):
    file = io.BytesIO()
    picture.save(file, format, **options)
    return file.getvalue()


def signed(*images):
    return np.stack([signature(decode(image)) for image in images])


def test_copies_are_found_across_formats_sizes_and_depths():
    grey = smooth(3).convert("L")
    originals = signed(smooth(0), smooth(1), smooth(2), grey)
    copies = signed(
        encoded(smooth(0), quality=75),
        encoded(smooth(1), "WEBP", lossless=True),
        encoded(smooth(2).resize((85, 85)), quality=85),
        encoded(grey.convert("RGB"), quality=90),
        np.asarray(grey, np.uint16) * 257,
        np.asarray(grey, np.float32) / 255,
    )
    assert also_in(originals, copies).all()


def test_look_alikes_are_kept_apart():
    picture = np.asarray(smooth(0)) // 2
    marked, tinted = picture.copy(), picture + np.uint8([30, 0, 0])
    marked[40:46, 40:46] += 60
    assert not also_in(signed(picture), signed(marked, tinted, picture + 8, picture[::-1])).any()
    noise = np.random.default_rng(0).integers(100, 104, (2, 128, 128), dtype=np.uint8)
    assert also_in(signed(noise[0]), signed(*noise)).tolist() == [True, False]
    faint = [np.asarray(smooth(seed).convert("L"), np.uint16) for seed in (0, 1)]
    assert also_in(signed(faint[0]), signed(*faint)).tolist() == [True, False]


def test_among_real_clothes_only_the_planted_copies_are_found():
    train, test = (open_source(f"builtin:fashion-mnist#{part}") for part in ("train", "test"))
    known = signatures(train.subset(np.arange(1500)), workers=0)
    assert not also_in(known, signatures(test.subset(np.arange(500)), workers=0)).any()
    copies = [encoded(Image.fromarray(train.read(i)[..., 0]), quality=75) for i in range(100)]
    assert also_in(known, signed(*copies)).all()


@pytest.mark.parametrize("workers", [0, 1])
def test_an_unreadable_image_matches_nothing_and_a_blank_one_its_like(tmp_path, workers):
    smooth(0).save(tmp_path / "a.png")
    (tmp_path / "b.png").write_bytes(b"no image")
    Image.new("L", (9, 9), 7).save(tmp_path / "c.png")
    rows = signatures(open_source(tmp_path), workers)
    assert also_in(rows, rows).tolist() == [True, False, True]
    assert not also_in(rows[1:2], rows).any()
    assert also_in(rows, rows[:0]).shape == (0,)


def test_missing_values_do_not_hide_a_copy():
    heights = np.asarray(smooth(0).convert("L"), np.float32) * 10
    heights[:5] = np.nan
    masked = np.ma.masked_less(np.asarray(smooth(1).convert("L"), np.int16), 60)[..., None]
    rows = np.stack([signature(heights[..., None]), signature(masked)])
    assert also_in(rows[:1], rows).tolist() == [True, False]
    assert also_in(rows[1:], rows).tolist() == [False, True]
