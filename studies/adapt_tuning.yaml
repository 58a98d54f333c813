# mte study studies/adapt_tuning.yaml data.train=FASHION_TRAIN --out DIR
title: Ways to adapt DINOv2-S to Fashion-MNIST at 56 pixels, on held-out training images
recipe: adapt
held_out: 0.2
seeds: [10] # none of the final runs'
settings:
  mte: {enabled: true, cls_start_std: 0.02} # the narrow start, which the stored results had
  views: {preset: grey, size: 56, global_scale: [0.6, 1.0], blur: 0}
  optimizer: {lr: 3e-4, frozen_blocks: 8}
  teacher.momentum: 0.97 # so short a run needs a teacher that keeps up
  train: {steps: 150, checkpoint_every: 150}
  monitor: {every: 0, bank: 100, queries: 100}
arms:
  start:
    untrained: true
    objective: &dino {name: dino, hidden_dim: 1024, bottleneck_dim: 128, layers: 3, prototypes: 1024}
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
  # From here on the precision is bf16, which is quick only on a GPU or a CPU that has it.
  long_fast:
    objective: *moco
    views: *mild
    optimizer: {lr: 1.8e-3, frozen_blocks: 0, layer_decay: 0.85}
    train: {steps: 300, precision: bf16}
  # The plain arms are without MTE.
  plain_slow:
    objective: *moco
    views: *mild
    mte.enabled: false
    train.precision: bf16
    optimizer: {lr: 1e-4, frozen_blocks: 0, layer_decay: 0.85}
  plain_cold: &plain
    objective: {name: mocov3, hidden_dim: 1024, output_dim: 128, layers: 2, temperature: 0.07}
    views: *mild
    mte.enabled: false
    train.precision: bf16
    optimizer.lr: 6e-4
  plain_moby:
    <<: *plain
    objective: {name: moby, hidden_dim: 1024, output_dim: 128, queue_length: 1024, temperature: 0.1}
  plain_jitter: &jitter
    <<: *plain
    objective: *moco
    views: {global_scale: [0.8, 1.0], flip: 0, jitter: 1, jitter_strength: [0.9, 0.9, 0, 0]}
  plain_jitter_long: {<<: *jitter, train.steps: 300}
