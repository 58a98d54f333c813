# A small ViT on the packaged Fashion-MNIST, in a few minutes on a laptop
data:
  train: builtin:fashion-mnist#train
  val: builtin:fashion-mnist#test
objective: {name: mocov3, hidden_dim: 128, output_dim: 64, layers: 2}
backbone: {stem: conv, patch_size: 4, dim: 64, depth: 1, heads: 2, mlp_ratio: 2, pool: mean}
views: {preset: grey, size: 28, global_scale: [0.8, 1.0], flip: 0, blur: 0, interpolation: bilinear}
optimizer: {lr: 8e-3, lr_batch_size: null}
teacher: {momentum: 0.93}
train: {steps: 1000, batch_size: 128}
report: true
