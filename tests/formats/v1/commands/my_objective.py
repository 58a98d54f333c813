import torch.nn.functional as F

import mte


class RegressionConfig(mte.Config):
    width: int = 64


class Regression(mte.Objective):
    """Regress the teacher's normalised projection of the other view."""

    config_type = RegressionConfig
    couples_images = True  # MlpHead has BatchNorm

    def head(self, copies):
        return mte.MlpHead(copies, [self.setting.dim, self.config.width, self.config.width])

    def predictor(self):
        return mte.MlpHead(1, [self.config.width] * 3)

    def target(self, output, batch, progress):
        return F.layer_norm(output, output.shape[-1:])  # (2, batch, width)

    def image_loss(self, output, target):
        return F.smooth_l1_loss(output[:2], target.flip(0))
