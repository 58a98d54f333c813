# MoCo v3, ViT-S/16, 300 epochs
base: _two_views.yaml
objective: {name: mocov3}
backbone: {heads: 12, position: sincos}
optimizer:
  lr: 1.5e-4
  final_lr: 0
  warmup: 0.1333333333 # 40 epochs
  weight_decay: 0.1
  no_decay: []
  freeze: {patch_embedding: 1}
train: {batch_size: 4096}
