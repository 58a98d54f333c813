# A small ViT on the packaged Fashion-MNIST, in a few minutes on a laptop
data:
  train: builtin:fashion-mnist#train
  val: builtin:fashion-mnist#test
objective: {name: simclr, hidden_dim: 128, output_dim: 64, layers: 2, temperature: 0.2}
backbone: {stem: conv, patch_size: 4, dim: 48, depth: 1, heads: 3, mlp_ratio: 2, pool: mean}
mte: {cls_tokens: 0} # in runs this short, the pooled tokens alone do best for their time
# The garments are centred and face one way, so brightness and contrast teach more than geometry.
views:
  preset: grey
  size: 28
  global_scale: [0.95, 1.0]
  aspect: [0.9, 1.1]
  interpolation: bilinear
  flip: 0
  jitter: 1
  jitter_strength: [0.6, 0.6, 0, 0]
  blur: 0
optimizer: {lr: 2e-2, lr_batch_size: null, weight_decay: 0.15}
train: {steps: 1400, batch_size: 128, checkpoint_every: 200}
monitor: {every: 200}
report: true
