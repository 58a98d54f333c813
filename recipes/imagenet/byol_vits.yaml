# BYOL, ViT-S/16, 300 epochs (our settings: BYOL's paper has no ViT)
base: _two_views.yaml
objective: {name: byol}
optimizer:
  lr: 1e-4
  final_lr: 0
  warmup: 0.1333333333 # 40 epochs
  weight_decay: 0.03
  freeze: {patch_embedding: 1}
train: {batch_size: 4096}
