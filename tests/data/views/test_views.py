import itertools
import random

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as TF
from PIL import Image
from scipy import ndimage, stats
from torchvision.transforms import RandomResizedCrop

from mte.core.config import parse_config
from mte.core.errors import UserError
from mte.data.views import photometric
from mte.data.views.config import ViewsConfig
from mte.data.views.crops import DRAWS_PER_BOX, Crops, as_tensor, resize
from tests.data.samples import PLAIN, first_batch, photo, unnormalised


def test_jitter_equals_torchvisions_in_every_order():
    orders = np.array(list(itertools.permutations(range(4))))
    amounts = np.random.default_rng(0).uniform((0.2, 0.2, 0, -0.5), (1.8, 1.8, 2, 0.5), (24, 4))
    images = torch.rand(24, 3, 6, 7)
    images[:, :, 0] = torch.tensor([0, 0.3, 0.5, 1, 1, 1, 1])  # greys, which have no hue
    images[:, 1, 1] = images[:, 2, 1]  # the line on which the hue wraps
    changes = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue)
    plan = torch.tensor(photometric.jitter_plan(amounts, orders)).float()
    jittered = photometric.jitter(images.clone(), plan)
    for result, image, amount, order in zip(jittered, images, amounts, orders, strict=True):
        for kind in order:
            image = changes[kind](image, amount[kind])
        torch.testing.assert_close(result, image, atol=5e-4, rtol=0)


def test_blur_is_gaussian_with_each_images_own_variance():
    images, sigmas = torch.rand(2, 2, 20, 31), torch.tensor([[2.0], [3.0]])
    for result, image, sigma in zip(photometric.blur(images, sigmas), images, sigmas, strict=True):
        expected = ndimage.gaussian_filter(image.numpy(), (0, *sigma.tolist() * 2), mode="reflect")
        np.testing.assert_allclose(result, expected, atol=0.01)
    points, sigmas = torch.zeros(3, 1, 1, 31), torch.tensor([[0.1], [0.5], [2.0]])
    points[..., 15] = 1
    variances = photometric.blur(points, sigmas).flatten(1) @ (torch.arange(31.0) - 15) ** 2
    np.testing.assert_allclose(variances, sigmas[:, 0] ** 2, atol=5e-4)


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
@pytest.mark.parametrize("size", [(12, 16), (48, 40)])
def test_both_ways_of_cropping_equal_pillows(interpolation, size):
    images = np.stack([photo(seed, (30, 40)) for seed in range(3)]) // 2 + 60  # nothing to clip
    crops = Crops(2, size, (0.1, 1), (3 / 4, 4 / 3), interpolation)
    draws = np.random.default_rng(0).random((3, 2, DRAWS_PER_BOX))
    together = crops.of_tiny_images(images, draws) * 255
    for row, view in itertools.product(range(3), range(2)):
        top, left, height, width = crops.boxes(30, 40, draws[row, view])
        crop = Image.fromarray(images[row, top : top + height, left : left + width])
        expected = TF.pil_to_tensor(
            crop.resize(size[::-1], Image.Resampling[interpolation.upper()])
        )
        assert (together[view, row] - expected).abs().max() < 1.3
        assert (crops.of_image(images[row], draws[row])[view].int() - expected).abs().max() <= 1


def test_resizing_keeps_the_channels_last():
    resized = resize(as_tensor(photo())[..., 3:20, 5:30], (8, 8), "bicubic")
    assert resized.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(("height", "width"), [(60, 100), (10, 200)])
def test_boxes_are_distributed_as_torchvisions(height, width):
    image, scale, aspect = torch.empty(1, height, width), (0.05, 1), (3 / 4, 4 / 3)
    theirs = np.array([RandomResizedCrop.get_params(image, scale, aspect) for _ in range(500)])
    draws = np.random.default_rng(0).random((5000, DRAWS_PER_BOX))
    ours = Crops(1, (8, 8), scale, aspect, "bicubic").boxes(height, width, draws)
    compared = [0, 1, 2, 3] if height > 10 else [0, 2, 3]  # theirs stay at a strip's centre
    assert stats.ks_2samp(ours, theirs, method="asymp").pvalue[compared].min() > 0.001
    assert stats.kstest(ours[:, 1] / (width - ours[:, 3] + 1), "uniform").statistic < 0.2


def descriptors(views):
    """Each view's mean colours, contrast, saturation, sharpness and left-right tilt."""
    grey = views.mean(1)
    return torch.stack(
        [
            *views.mean((2, 3)).T,
            grey.std((1, 2)),
            (views.amax(1) - views.amin(1)).mean((1, 2)).mul(50).round(),  # greys must tie
            grey.diff(dim=2).abs().mean((1, 2)),
            grey.chunk(2, dim=2)[0].mean((1, 2)) - grey.mean((1, 2)),
        ],
        1,
    ).numpy()


@pytest.mark.slow
def test_views_are_distributed_as_lightlys():
    from lightly.transforms import DINOTransform

    count, image = 1500, photo(3, (56, 72))
    random.seed(0)
    np.random.seed(0)
    sizes = {"global_crop_size": 32, "local_crop_size": 16}
    transform = DINOTransform(**sizes, n_local_views=1, normalize=None)
    theirs = zip(*(transform(Image.fromarray(image)) for _ in range(count)), strict=True)
    theirs = [descriptors(torch.stack(views)) for views in theirs]

    def distance(**changes):
        # lightly's blur is in pixels at any size, and ours in pixels at 224.
        keys = {"size": 32, "local_size": 16, "local_count": 1, "blur_sigma": (0.7, 14)}
        batch = first_batch([image] * count, count, views=keys | changes)
        ours = map(descriptors, (*batch.global_views, *batch.local_views))
        pairs = zip(ours, theirs, strict=True)
        return max(stats.ks_2samp(a, b, method="asymp").statistic.max() for a, b in pairs)

    # Samples of this size from one distribution pass 0.085 once in a thousand, over 21 comparisons.
    assert distance() < 0.085
    for change in ({"solarize": 0}, {"grey": 0}, {"flip": 0}, {"jitter": 0.4}, {"blur": 0.5}):
        assert distance(**change) > 0.085, change


def test_every_step_can_be_switched_off():
    image = photo()
    views = first_batch([image], 1, views=PLAIN | {"size": 32}).global_views
    torch.testing.assert_close(views[:, 0], TF.to_tensor(image).expand(2, -1, -1, -1))


def test_only_the_second_global_view_is_solarized_and_each_view_has_its_own_blur():
    image, keys = photo(), PLAIN | {"size": 32, "local_size": 32, "local_scale": (1, 1)}
    for change, changed in [({"solarize": 1}, 1), ({"blur": (1, 0, 0)}, 0), ({"blur": "0,0,1"}, 2)]:
        batch = first_batch(
            [image], 1, views=keys | change | {"local_count": 1, "blur_sigma": "7,7"}
        )
        errors = (torch.cat([batch.global_views, batch.local_views]) - TF.to_tensor(image)).abs()
        assert (errors.flatten(1).amax(1) > 0.01).tolist() == [i == changed for i in range(3)]


def test_blur_shrinks_in_proportion_to_the_view():
    image, keys = photo(), PLAIN | {"size": 32, "blur": 1, "blur_sigma": (7, 7)}
    expected = photometric.blur(TF.to_tensor(image)[None], torch.ones(1, 1))
    torch.testing.assert_close(first_batch([image], 1, views=keys).global_views[0], expected)


def test_the_aerial_preset_shows_all_eight_orientations_alike():
    views = first_batch(
        [photo(size=(8, 8))] * 400, 400, views=PLAIN | {"preset": "aerial", "flip": 0.5}
    )
    _, counts = (views.global_views.flatten(0, 1) * 255).round().unique(dim=0, return_counts=True)
    assert len(counts) == 8
    assert stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize("preset", ["natural", "grey", "aerial", "supervised"])
@pytest.mark.parametrize("channels", [1, 2, 5])
def test_views_work_for_any_channel_count(preset, channels):
    random = np.random.default_rng(0)
    images = [random.integers(0, 256, (s, 70, channels), np.uint8)[:, :s] for s in (9, 70) * 24]
    keys = {"preset": preset, "cutmix": 0, "erasing": 0}
    views = first_batch(
        images, 48, views=keys, preprocessing=unnormalised(8, channels)
    ).global_views
    assert views.shape[1:] == (48, channels, 8, 8)
    assert 0 <= views.min() < views.max() <= 1


def test_a_preset_yields_to_keys_and_survives_being_stored():
    views = parse_config(ViewsConfig, {"preset": "grey", "solarize": "0.1", "size": "96,128"})
    assert (views.grey, views.solarize, views.image_size) == (0, 0.1, (96, 128))
    assert parse_config(ViewsConfig, views.model_dump(mode="json")) == views


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"preset": "aerial", "size": "96,128"}, "square"),
        ({"cutmix": 1}, "supervised"),
        ({"global_scale": "1,0.4"}, "lower bound first"),
        ({"blur": "1,0"}, "or three"),
    ],
)
def test_impossible_views_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        parse_config(ViewsConfig, keys, "views")
