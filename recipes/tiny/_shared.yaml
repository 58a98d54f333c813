# A stock two-block ViT at 32 pixels that logs every step.
views: {size: 32, global_scale: [0.4, 1.0]}
backbone: {patch_size: 8, dim: 32, depth: 2, heads: 2}
optimizer: {lr: 1e-3, lr_batch_size: null}
teacher: {momentum: 0.97}
train: {steps: 20, batch_size: 8, log_every: 1, checkpoint_every: 10}
monitor: {every: 0, bank: 2000, queries: 1000}
