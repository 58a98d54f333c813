# mte study studies/adapt.yaml data.train=FASHION_TRAIN data.val=FASHION_TEST --out DIR
title: DINOv2-S adapted to Fashion-MNIST at 56 pixels
recipe: adapt
settings:
  mte: {enabled: true, cls_start_std: 0.02} # the narrow start, which the stored results had
  # The garments are centred and face one way, so the views differ mostly in brightness and contrast.
  views:
    preset: grey
    size: 56
    global_scale: [0.8, 1.0]
    flip: 0
    blur: 0
    jitter: 1
    jitter_strength: [0.9, 0.9, 0, 0]
  optimizer: {lr: 6e-4, frozen_blocks: 8}
  teacher.momentum: 0.97 # so short a run needs a teacher that keeps up
  train: {steps: 300, checkpoint_every: 50}
  monitor: {every: 0, bank: 500, queries: 200}
arms:
  start: {untrained: true}
  without_mte: {mte.enabled: false}
  adapt: {mte.enabled: true, against: [start, without_mte]}
