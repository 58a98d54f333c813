# mte study studies/adapt_tuning.yaml data.train=FASHION_TRAIN --out DIR
title: Ways to adapt DINOv2-S to Fashion-MNIST at 56 pixels, on held-out training images
recipe: adapt
held_out: 0.2
seeds: [10] # none of the final runs'
settings:
  views: {preset: grey, size: 56, global_scale: [0.6, 1.0], blur: 0}
  optimizer: {lr: 3e-4, frozen_blocks: 8}
  teacher.momentum: 0.97 # so short a run needs a teacher that keeps up
  train: {steps: 150, checkpoint_every: 150}
  monitor: {every: 0, bank: 100, queries: 100}
arms:
  start:
    untrained: true
    objective: &dino {name: dino, hidden_dim: 1024, bottleneck_dim: 128, prototypes: 1024}
  dino:
    objective: *dino
    # The demo's views: the garments are centred and face one way.
    views: &mild {global_scale: [0.8, 1.0], flip: 0, jitter: 1, jitter_strength: [0.6, 0.6, 0, 0]}
  moco:
    objective: &moco {name: mocov3, hidden_dim: 1024, output_dim: 128, layers: 2}
    views: *mild
  moco_fast: {objective: *moco, views: *mild, optimizer.lr: 1.5e-3}
  moco_crops: {objective: *moco, views.global_scale: [0.4, 1.0], optimizer.lr: 1.5e-3}
  moco_all_blocks:
    objective: *moco
    views: *mild
    optimizer: {lr: 6e-4, frozen_blocks: 0, layer_decay: 0.85}
