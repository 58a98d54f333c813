# What `mte eval finetune` runs for a transformer on up to 5,000 images
base: finetune_small
views: {global_scale: [0.6, 1]}
optimizer:
  lr: 5e-5
  lr_batch_size: null
  lr_scale: {heads: 40}
  layer_decay: 0.85
  freeze: {backbone: 0.1} # while the new head's gradients are noise
  warmup: 0.2
  clip: 1.0
  freeze_statistics: true
train: {epochs: 16, batch_size: 32}
