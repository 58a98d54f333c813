# Continue from public weights on your images (downloads DINOv2-S unless backbone.weights is given)
objective: {name: mocov3, hidden_dim: 1024, output_dim: 128, layers: 2}
backbone: {weights: "hf:facebook/dinov2-small"}
mte: {enabled: false} # it doubled the time and gained nothing: see studies/adapt.yaml
views: {size: 224, global_scale: [0.4, 1.0]}
optimizer:
  lr: 2e-4
  lr_batch_size: null
  layer_decay: 0.7
  # The new heads learn alone at first, since their gradients start as noise.
  # The backbone then joins while the rate is still rising.
  freeze: {backbone: 0.1, patch_embedding: 1}
  warmup: 0.2
  clip: 1.0
teacher: {momentum: 0.99}
train: {steps: 2000, batch_size: 64, checkpoint_every: 200}
monitor: {every: 200, bank: 10000, queries: 2000}
