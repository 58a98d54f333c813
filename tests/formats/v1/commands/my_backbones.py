from torch import nn

import mte


class TwoConvolutions(mte.Backbone):
    def __init__(self, image_size, channels, width=32):
        super().__init__()
        self.dim = width
        self.layers = nn.Sequential(
            nn.Conv2d(channels, width, 4, stride=4),
            nn.GELU(),
            nn.Conv2d(width, width, 3, padding=1),
            nn.GroupNorm(1, width),
        )

    def grid(self, image_size):
        if min(image_size) < 4:
            raise mte.UserError("Images need sides of at least 4 pixels. Use 4 or more.")
        return image_size[0] // 4, image_size[1] // 4

    def encode(self, images, *, extra=None, mask=None, need_patches=True):
        maps = self.layers(images)
        patches = maps.flatten(2).transpose(1, 2)  # (batch, rows * columns, dim)
        return mte.Tokens(patches.mean(1), patches, tuple(maps.shape[2:]))
