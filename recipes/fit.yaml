# What `mte fit` runs. It also chooses the small view's size and colours, the flips and the turns.
objective: {name: semisupervised, hidden_dim: 1024, temperature: 0.2}
backbone: {weights: "hf:facebook/dinov2-small"}
mte: {enabled: false}
views:
  size: auto
  preset: auto
  global_count: 1
  global_scale: [0.85, 1.0] # a class may lie in the size or the proportions
  local_count: 1
  local_scale: [0.3, 0.6]
  aspect: [0.95, 1.05]
  jitter_strength: [0.15, 0.15, 0.1, 0.03]
  grey: 0
  blur: 0
  solarize: 0
optimizer:
  lr: 1.2e-4
  lr_batch_size: null
  lr_scale: {heads: 16, auxiliary: 16}
  layer_decay: 0.85
  frozen_blocks: auto
  betas: [0.9, 0.99]
  weight_decay: 0.05
  clip: 3.0
  freeze_statistics: true
train:
  steps: auto
  batch_size: auto
  precision: fastest
  checkpoint_every: 50
  keep_checkpoints: 1
  log_every: 10
monitor: {every: 0}
