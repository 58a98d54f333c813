# Adapt public weights to your images in minutes (downloads DINOv2-S unless backbone.weights is given)
base: _few_minutes.yaml
objective: {name: simclr, hidden_dim: 1024, temperature: 0.3}
backbone: {weights: "hf:facebook/dinov2-small"}
mte: {cls_entry: first_trained_block}
optimizer:
  lr: 3e-4
  lr_scale: {heads: 5, auxiliary: 5}
  frozen_blocks: auto
  freeze: {backbone: 0.05} # while the new head's gradients are noise
