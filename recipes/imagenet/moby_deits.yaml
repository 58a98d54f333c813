# MoBY, DeiT-S, 300 epochs
base: _two_views.yaml
objective: {name: moby}
backbone: {drop_path: 0.2}
optimizer:
  lr: 1e-3
  lr_batch_size: 512
  final_lr: 5e-6
  warmup: 0.0166666667 # 5 epochs
  weight_decay: 0.05
  no_decay: [vector, embedding]
  clip: 5.0
train: {batch_size: 512}
