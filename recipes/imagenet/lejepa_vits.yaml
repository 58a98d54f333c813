# LeJEPA, ViT-S/16, 100 epochs (where the paper is open, as in lightly's benchmark)
objective: {name: lejepa}
backbone: {drop_path: 0.1}
mte: {enabled: false} # it harmed LeJEPA in a small ViT: see studies/baselines.yaml
views:
  size: 224
  global_scale: [0.3, 1.0]
  local_count: 6
  local_size: 96 # the paper's 98 suits patches of 14
  local_scale: [0.05, 0.3]
  blur: 0.5
  interpolation: bicubic
optimizer:
  lr: 5e-4
  lr_batch_size: null
  final_lr: 5e-7
  warmup: 0.01 # 1 epoch
  weight_decay: 0.05
  no_decay: []
train: {epochs: 100, batch_size: 512}
data:
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  framing: centre # the published protocol crops the centre
