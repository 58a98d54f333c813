# A small ViT on the packaged Fashion-MNIST, in a few minutes on a laptop
data:
  train: builtin:fashion-mnist#train
  val: builtin:fashion-mnist#test
objective: {name: mocov3, hidden_dim: 128, output_dim: 64, layers: 2}
backbone: {stem: conv, patch_size: 4, dim: 32, depth: 1, heads: 2, mlp_ratio: 2, pool: mean}
# The garments are centred and face one way, so brightness and contrast teach more than geometry.
views:
  preset: grey
  size: 28
  global_scale: [0.8, 1.0]
  interpolation: bilinear
  flip: 0
  jitter: 1
  jitter_strength: [0.6, 0.6, 0, 0]
  blur: 0
optimizer: {lr: 8e-3, lr_batch_size: null}
teacher: {momentum: 0.93}
train: {steps: 1800, batch_size: 128, checkpoint_every: 200}
monitor: {every: 200}
report: true
