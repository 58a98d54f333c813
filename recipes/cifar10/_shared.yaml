# A one-block ViT with a convolutional stem, sized for minutes on two cores.
backbone: {stem: conv, patch_size: 8, dim: 64, depth: 1, heads: 2, mlp_ratio: 2, pool: mean}
views: {size: 32, global_scale: [0.5, 1.0], blur: 0, solarize: 0, interpolation: bilinear}
mte: {cls_tokens: 0} # in runs this short, the pooled tokens alone do best for their time
optimizer: {lr: 3e-3, lr_batch_size: null}
teacher: {momentum: 0.95}
train: {steps: 1200, batch_size: 128, checkpoint_every: 200}
