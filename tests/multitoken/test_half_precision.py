import torch

from mte.multitoken.pooling import AdaptivePooling


def test_pooling_a_flat_image_stays_within_fp16():
    torch.manual_seed(0)
    pooling = AdaptivePooling(2, 8, 11)
    patches = (20 * torch.randn(8)).expand(1, 32 * 32, 8).clone().requires_grad_()
    exact = pooling(patches, (32, 32))
    with torch.autocast("cpu", torch.float16):
        half = pooling(patches, (32, 32))
    torch.testing.assert_close(half.float(), exact, rtol=0, atol=2e-3 * exact.abs().max().item())
    assert torch.autograd.grad(half.sum(), patches)[0].isfinite().all()
