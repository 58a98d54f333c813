seed: 0
data:
  train: dotted.tar.gz
  val:
  image_column:
  label_column:
  channels:
  scaling: auto
  low:
  high:
  mean:
  std:
  nodata:
  streaming: false
  length:
  shuffle_buffer: 1000
  reduced_decoding: false
  max_unreadable: 0.1
  workers: 0
  cache_mb: 1024
views:
  preset: natural
  size:
  - 16
  global_count: 2
  global_scale:
  - 0.4
  - 1.0
  local_size:
  - 8
  local_count: 0
  local_scale:
  - 0.05
  - 0.4
  aspect:
  - 0.75
  - 1.3333333333333333
  interpolation: bicubic
  flip: 0.5
  vertical_flip: 0.0
  quarter_turn: 0.0
  jitter: 0.8
  jitter_strength:
  - 0.4
  - 0.4
  - 0.2
  - 0.1
  grey: 0.2
  blur:
  - 1.0
  - 0.1
  - 0.5
  blur_sigma:
  - 0.1
  - 2.0
  solarize: 0.2
  randaugment: 0.0
  cutmix: 0.0
  mixup: 0.0
  erasing: 0.0
backbone:
  name: vit
  weights:
  position:
  - learned
  pool: cls
  drop_path: 0.0
  args: {}
  patch_size: 4
  dim: 8
  depth: 1
  heads: 2
  mlp_ratio: 1.0
  registers: 0
  layer_scale:
  stem: linear
  norm_eps: 1e-06
position:
  learned:
    antialias: true
mte:
  enabled: true
  cls_tokens: 2
  mask: true
  ten: true
  ten_mlp_ratio: 1.0
  pooled_tokens: 2
  pooling: adaptive
  kernel_size:
  shared_heads: false
  distillation: true
  identical_start: false
objective:
  name: byol
  hidden_dim: 4
  output_dim: 4
  layers: 2
optimizer:
  name: adamw
  lr: 0.01
  lr_batch_size:
  final_lr: 1e-06
  warmup: 0.1
  weight_decay: 0.04
  final_weight_decay:
  no_decay:
  - vector
  betas:
  - 0.9
  - 0.999
  eps: 0.001
  lars_momentum: 0.9
  lars_trust: 0.001
  clip:
  clip_per: model
  layer_decay: 1.0
  freeze: {}
  frozen_blocks: 0
teacher:
  momentum: 0.5
  final_momentum: 1.0
train:
  steps: 4
  epochs:
  batch_size: 8
  device_batch_size:
  precision: auto
  device: cpu
  checkpoint_every: 2
  keep_checkpoints: 2
  log_every: 1
  max_skipped_steps: 10
  compile: false
  activation_checkpointing: false
monitor:
  every: 0
  bank: 2000
  queries: 1000
report: false
