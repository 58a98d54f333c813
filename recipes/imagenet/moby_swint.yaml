# MoBY, Swin-T, 300 epochs
base: imagenet/moby_deits
backbone: {name: swin_tiny_patch4_window7_224}
