# What `mte eval finetune` runs: iBOT's published settings for ViT-S, without Mixup
objective: {name: supervised, label_smoothing: 0.1}
mte: {enabled: false}
backbone: {drop_path: 0.1}
views: {preset: supervised}
optimizer:
  lr: 4e-3
  lr_batch_size: 1024
  warmup: 0.1
  weight_decay: 0.05
  no_decay: [vector, embedding]
  layer_decay: 0.75
train: {epochs: 200, batch_size: 1024}
