from copy import deepcopy
from unittest.mock import patch

import torch
import torch.nn.functional as F
from timm.layers import BatchNormAct2d
from torch import nn

from mte.core.batchnorm import synchronised_batch_norm
from mte.engine.parallel.shared_batchnorm import shared_batch_norm


def test_a_large_mean_does_not_cancel_the_variance():
    x = (1000 + torch.randn(64, 3)).requires_grad_()
    exact, weights = x.detach().double().requires_grad_(), torch.randn(64, 3)
    ours = synchronised_batch_norm(x, None, None, 1e-5)[0]
    theirs = F.batch_norm(exact, None, None, training=True)
    for y in (ours, theirs):
        (y * weights).sum().backward()
    torch.testing.assert_close(
        (ours, x.grad), (theirs.float(), exact.grad.float()), atol=1e-3, rtol=0
    )


def test_on_a_gpu_torchs_own_layer_does_the_work_on_the_same_tensors():
    """Outside a launch, that layer normalises by the batch that it is given."""
    network = nn.Sequential(nn.BatchNorm2d(3), BatchNormAct2d(3, act_layer="tanh"))
    plain, x = deepcopy(network), torch.randn(4, 3, 2, 2)
    with (
        patch("mte.engine.parallel.shared_batchnorm.process_count", lambda: 2),
        patch.object(
            nn.SyncBatchNorm, "forward", autospec=True, side_effect=nn.SyncBatchNorm.forward
        ) as fused,
        shared_batch_norm([network], torch.device("cuda")),
    ):
        for each in (network, plain):
            each(x).square().sum().backward()
    assert fused.call_count == 2
    torch.testing.assert_close(network.state_dict(), plain.state_dict())
    torch.testing.assert_close(network[1].weight.grad, plain[1].weight.grad)
